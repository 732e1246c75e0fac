"""The functions that tie a response's mean to the linear predictor η."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special


def _libraries(eta: Any) -> tuple[Any, Any]:
    """A model computes in JAX, and a prediction in NumPy."""
    return (np, scipy.special) if isinstance(eta, np.ndarray) else (jnp, jax.scipy.special)


def _mills_ratio(x: Any) -> Any:
    """Φ(-x) / φ(x), to within 105 / x⁸ of itself."""
    r = 1 / (x * x)
    return (1 - r * (1 - r * (3 - 15 * r))) / x


def _probit_log_odds(eta: Any) -> Any:
    """From the smaller tail, which past its underflow follows Mills's series. JAX's log Φ takes twice as long."""
    xp, special = _libraries(eta)
    sign = xp.where(eta < 0, -1, 1).astype(eta.dtype)
    edge = 30.0 if eta.dtype == np.float64 else 10.0
    inside = sign * eta < edge
    tail, far = special.erfc(xp.where(inside, sign * eta, edge) * 0.5**0.5) / 2, xp.where(inside, edge, sign * eta)
    return sign * ((far**2 - edge**2) / 2 - xp.log(tail / (1 - tail) * _mills_ratio(far) / _mills_ratio(edge)))


def _cloglog_log_odds(eta: Any) -> Any:
    xp = _libraries(eta)[0]
    hazard = xp.exp(eta)
    return hazard + xp.log(-xp.expm1(-hazard))


@dataclasses.dataclass(frozen=True)
class Link:
    """``forward`` maps a mean to η. ``inverse`` maps η to the mean or, for a probability, to its log odds.

    ``unit`` is a change of η that is large but not absurd. The default priors take it as their scale.
    """

    unit: float
    forward: Callable[[Any], Any]
    inverse: Callable[[Any], Any]


# A unit multiplies a mean by e, or takes a probability of ½ to about 0.93.
LINKS = {
    "identity": Link(0.0, lambda mean: mean, lambda eta: eta),
    "log": Link(1.0, np.log, lambda eta: _libraries(eta)[0].exp(eta)),
    "logit": Link(2.5, scipy.special.logit, lambda eta: eta),
    "probit": Link(1.5, scipy.special.ndtri, _probit_log_odds),
    "cloglog": Link(1.5, lambda p: np.log(-np.log1p(-p)), _cloglog_log_odds),
}


def log_share(link: str, eta: Any, cutpoints: Any, category: Any) -> Any:
    """log P(y = category), where P(y ≤ k) is the inverse link of cutpoints[k] - η.

    For log odds a < b, σ(b) - σ(a) = σ(b) σ(-a) (1 - exp(a - b)), which loses no digits in either tail.
    """
    xp, count = _libraries(eta)[0], cutpoints.shape[-1]
    first, last = category == 0, category == count
    # A sum picks each row's two cutpoints, since the derivative of a lookup is slow. An end category has only one.
    picked = (xp.clip(index, 0, count - 1)[..., None] == np.arange(count) for index in (category - 1, category))
    a, b = (LINKS[link].inverse(xp.einsum("...k,...k->...", 1.0 * flags, cutpoints) - eta) for flags in picked)
    between = xp.log(-xp.expm1(xp.where(first | last, -1, a - b)))
    logs = (-xp.logaddexp(0, a), first), (-xp.logaddexp(0, -b), last), (between, first | last)
    return sum(xp.where(absent, 0, log) for log, absent in logs)


def log_shares(link: str, eta: Any, cutpoints: Any) -> Any:
    """:func:`log_share` of each category, along a last axis."""
    return log_share(link, eta[..., None], cutpoints[..., None, :], np.arange(cutpoints.shape[-1] + 1))
