"""Monte Carlo standard errors (Vehtari et al., 2021)."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import scipy.special

from jbayes._core.precision import array_module
from jbayes.diagnostics._ess import ess_of_draws, ess_of_quantile
from jbayes.diagnostics._ranks import sort

if TYPE_CHECKING:
    from jaxtyping import Array, Float


def standardize(x: Float[Array, "component chain draw"]) -> tuple[Float[Array, "component chain draw"], Array]:
    """Deviations from the mean in units of the largest, whose powers cannot overflow, and that unit."""
    xp, shifted = array_module(), x - x[:, :1, :1]
    deviation = shifted - shifted.mean((1, 2), keepdims=True)
    unit = xp.abs(deviation).max((1, 2))
    return deviation / xp.where(unit > 0, unit, 1)[:, None, None], unit


def mcse_of_mean(x: Float[Array, "component chain draw"], short: bool) -> Float[Array, " component"]:
    """sd / √ESS."""
    deviation, unit = standardize(x)
    return unit * deviation.std((1, 2), ddof=1) / array_module().sqrt(ess_of_draws(deviation, short))


def mcse_of_sd(x: Float[Array, "component chain draw"], short: bool) -> Float[Array, " component"]:
    """√(Var d² / (4 · ESS(d²) · E d²)) for deviations d from the mean: the delta method."""
    xp, (deviation, unit) = array_module(), standardize(x)
    squares = deviation**2
    variance = xp.where(unit > 0, squares.mean((1, 2)), 1)
    return unit * xp.sqrt(squares.var((1, 2)) / (4 * ess_of_draws(squares, short) * variance))


def _beta_quantile(a: Float[Array, " component"], b: Array, probability: float) -> Float[Array, " component"]:
    """A central quantile of Beta(a, b) for a, b ≥ 1, by Newton's method on a quadrature of the density of its logit.

    The usual continued fraction for the distribution function needs ever more terms as a and b grow. ``conjugate``'s
    quantile serves any tail, but takes a second to compile, whereas this one runs in NumPy in a millisecond.
    """
    xp = array_module()
    nodes, weights = (value.astype(a.dtype)[None] for value in np.polynomial.legendre.leggauss(48))
    a, b = a[:, None], b[:, None]
    mode, width = a / (a + b), xp.sqrt(1 / a + 1 / b)

    def density(t: Array) -> Array:
        return xp.exp(a * width * t - (a + b) * xp.log1p(mode * xp.expm1(width * t)))

    def integral(end: Array | float) -> Array:
        return (end / 2 * weights * density(end / 2 * (1 + nodes))).sum(-1, keepdims=True)

    wanted = (1 - probability) * integral(-24.0) + probability * integral(24.0)
    t = xp.full_like(a, scipy.special.ndtri(probability))
    for _ in range(4):
        t = t - (integral(t) - wanted) / density(t)
    return (1 / (1 + b / a * xp.exp(-width * t)))[:, 0]


def mcse_of_quantile(x: Array, probability: float | Array, short: bool) -> Float[Array, " component"]:
    """Half the distance between the draws at the 16% and 84% points of Beta(ESS·p + 1, ESS·(1 - p) + 1)."""
    xp, ordered = array_module(), sort(x)
    count, size = ordered.shape[1], ess_of_quantile(x, ordered, probability, short)
    ends = []
    for level, rounded in ((0.1586553, xp.floor), (0.8413447, xp.ceil)):
        place = _beta_quantile(size * probability + 1, size * (1 - probability) + 1, level) * count - 1
        index = rounded(xp.clip(xp.nan_to_num(place), 0, count - 1)).astype(int)
        ends.append(xp.take_along_axis(ordered, index[:, None], 1)[:, 0])
    return (ends[1] - ends[0]) / 2
