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


def _probit_log_odds(eta: Any) -> Any:
    """The smaller tail gives the larger one without loss, and log Φ is most of a probit model's cost."""
    xp, special = _libraries(eta)
    sign = xp.where(eta < 0, -1, 1).astype(eta.dtype)
    smaller = special.log_ndtr(-sign * eta)
    return sign * (xp.log1p(-xp.exp(smaller)) - smaller)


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


def log_shares(link: str, eta: Any, cutpoints: Any) -> Any:
    """log P(y = k) along a last axis, where P(y ≤ k) is the inverse link of cutpoints[k] - η.

    For log odds a < b, σ(b) - σ(a) = σ(b) σ(-a) (1 - exp(a - b)), which loses no digits in either tail.
    """
    xp = _libraries(eta)[0]
    odds = LINKS[link].inverse(cutpoints - eta[..., None])
    below, above = -xp.logaddexp(0, -odds), -xp.logaddexp(0, odds)
    between = below[..., 1:] + above[..., :-1] + xp.log(-xp.expm1(odds[..., :-1] - odds[..., 1:]))
    return xp.concatenate([below[..., :1], between, above[..., -1:]], axis=-1)
