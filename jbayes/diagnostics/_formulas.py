"""R-hat, effective sample sizes and Monte Carlo errors (Vehtari et al. 2021; Margossian et al. 2024).

The formulas compile under a trace and also run as they are on NumPy arrays, which spares a verdict any compilation.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import scipy.special

from jbayes._core.precision import array_module, tracing
from jbayes.diagnostics._ranks import Ranked, halves, quantile

if TYPE_CHECKING:
    from jaxtyping import Array, Float

    from jbayes.diagnostics._superchains import Superchains

TAIL_PROBABILITIES = (0.05, 0.95)
# Geyer's sum needs five draws in a half-chain before it looks at any autocorrelation.
SHORT_CHAIN = 10
_FIRST_LAGS = 16


def moments(parts: Float[Array, "... n"]) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """The mean and variance along the last axis. Equal values, and a single one, have variance exactly 0."""
    xp, n, deviations = array_module(), parts.shape[-1], parts - parts[..., :1]
    mean = deviations.mean(-1)
    deviations -= mean[..., None]
    return parts[..., 0] + mean, xp.vecdot(deviations, deviations) / max(n - 1, 1)


def split_rhat(means: Float[Array, "component chain half"], variances: Array, n: int) -> Float[Array, " component"]:
    """√((n - 1)/n + B/W), with B the variance of the half-chains' means and W the mean of their variances."""
    between = moments(means.reshape(len(means), -1))[1]
    return array_module().sqrt((n - 1) / n + between / variances.mean((1, 2)))


def nested_rhat(
    means: Float[Array, "component chain half"], variances: Array, superchains: Superchains, drift: bool
) -> Float[Array, " component"]:
    """√(1 + B/W), with B the variance of the superchains' means and W the mean variance within a superchain.

    That is the variance of its half-chains' means plus the mean of their variances. With ``drift``, the first and the
    second halves of a superchain count as two.
    """
    xp, weight = array_module(), superchains.present.astype(means.dtype)
    size = weight.sum(1)[None, None] * (1 if drift else means.shape[2])

    def grouped(value: Array) -> Float[Array, "component half superchain member"]:
        return xp.take(value.swapaxes(1, 2), superchains.members, axis=2)

    def total(value: Array) -> Float[Array, "component #half superchain"]:
        sums = xp.einsum("khgm,gm->khg", value, weight)
        return sums if drift else sums.sum(1, keepdims=True)

    means = grouped(means - means[:, :1, :1])
    center = total(means) / size
    within = total((means - center[..., None]) ** 2) / xp.maximum(size - 1, 1) + total(grouped(variances)) / size
    return xp.sqrt(1 + center.var((1, 2), ddof=1) / within.mean((1, 2)))


def rhat_of_moments(
    means: Array, variances: Array, n: int, superchains: Superchains | None, drift: bool = True
) -> Float[Array, " component"]:
    """Nested R-hat where there are superchains, and split R-hat otherwise."""
    if superchains is None:
        return split_rhat(means, variances, n)
    return nested_rhat(means, variances, superchains, drift)


def rhat_of_scores(
    scores: Float[Array, "component chain half n"], superchains: Superchains | None, drift: bool = True
) -> Float[Array, " component"]:
    return rhat_of_moments(*moments(scores), scores.shape[-1], superchains, drift)


def _autocovariance(parts: Float[Array, "component part n"]) -> Float[Array, "component n"]:
    """The mean over the parts of Σₜ (xₜ - mean)(xₜ₊ₗ - mean) / n at each lag l."""
    xp, n = array_module(), parts.shape[-1]
    padded = min(factor << (-(-2 * n // factor) - 1).bit_length() for factor in (1, 3, 5, 9))
    spectrum = xp.fft.rfft(parts - parts.mean(-1, keepdims=True), padded)
    return xp.fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(1), padded)[:, :n] / n


def _autocorrelation_time(parts: Float[Array, "component part n"]) -> Float[Array, " component"]:
    """On the host, the first few lags are summed directly, and only where they do not end the sum are all needed."""
    count, n = parts.shape[1:]
    means = parts.mean(-1)
    if tracing() or n < 2 * _FIRST_LAGS:
        return _geyer(_autocovariance(parts), means, n)[0]
    # With zeros between the parts, one long product for each lag serves them all.
    spaced = np.zeros((len(parts), count, n + _FIRST_LAGS), parts.dtype)
    np.subtract(parts, means[..., None], out=spaced[..., :n])
    joined = spaced.reshape(len(parts), -1)
    lagged = np.lib.stride_tricks.sliding_window_view(joined, joined.shape[1] - _FIRST_LAGS + 1, axis=1)
    covariance = np.vecdot(lagged, lagged[:, :1]) / (count * n)
    time, ended = _geyer(covariance, means, n)
    if not ended.all():
        time[~ended] = _geyer(_autocovariance(parts[~ended]), means[~ended], n)[0]
    return time


def _geyer(covariance: Any, means: Array, n: int) -> tuple[Any, Any]:
    """τ = -1 + 2 Σⱼ (ρ₂ⱼ + ρ₂ⱼ₊₁), over Geyer's initial positive sequence made monotone, plus the next ρ.

    It also says whether that sequence ended within the given lags, of which the last two are not read.
    """
    xp, pooled = array_module(), covariance[:, :1] + means.var(-1, ddof=1, keepdims=True)
    rho = 1 - (covariance[:, :1] * n / (n - 1) - covariance) / pooled
    last = max(0, (covariance.shape[1] - 3) // 2)
    index = np.arange(last + 1)[None]
    even = xp.where(index == 0, 1, rho[:, 0 : 2 * last + 1 : 2])
    pairs = even + rho[:, 1 : 2 * last + 2 : 2]
    stop = xp.where(pairs > 0, last, index).min(-1, keepdims=True)
    monotone = jax.lax.cummin(pairs, axis=1) if tracing() else np.minimum.accumulate(pairs, axis=1)
    following = xp.where((index == stop) & ((even > 0) | (pairs >= 0)), even, 0)
    return xp.where(index < stop, 2 * monotone, following).sum(-1) - 1, (pairs <= 0).any(-1)


def ess(parts: Float[Array, "component chain half n"], short: bool) -> Float[Array, " component"]:
    """count / τ, at most count · log₁₀ count; a constant has ESS = count.

    For ``short`` chains, τ = draws per chain × variance of the chains' means / variance of all draws.
    """
    xp, count, axes = array_module(), math.prod(parts.shape[1:]), (1, 2, 3)
    if short:
        time = count / parts.shape[1] * parts.mean((2, 3)).var(1, ddof=1) / parts.var(axes, ddof=1)
    else:
        time = _autocorrelation_time(parts.reshape(len(parts), -1, parts.shape[-1]))
    return xp.where(parts.max(axes) == parts.min(axes), count, count / xp.maximum(time, 1 / math.log10(count)))


def ess_of_draws(x: Float[Array, "component chain draw"], short: bool) -> Float[Array, " component"]:
    return ess(x[:, :, None] if short else halves(x), short)


def ess_quantile(ranked: Ranked, probability: float | Array, short: bool) -> Float[Array, " component"]:
    """The ESS of the indicator that a draw is at most this quantile."""
    below = ranked.values <= quantile(ranked.ordered, probability)[:, None, None]
    return ess_of_draws(below.astype(ranked.values.dtype), short)


def ess_tail(ranked: Ranked, short: bool) -> Float[Array, " component"]:
    return array_module().minimum(*(ess_quantile(ranked, p, short) for p in TAIL_PROBABILITIES))


def standardize(x: Float[Array, "component chain draw"]) -> tuple[Float[Array, "component chain draw"], Array]:
    """Deviations from the mean in units of the largest, whose powers cannot overflow, and that unit."""
    xp, shifted = array_module(), x - x[:, :1, :1]
    deviation = shifted - shifted.mean((1, 2), keepdims=True)
    unit = xp.abs(deviation).max((1, 2))
    return deviation / xp.where(unit > 0, unit, 1)[:, None, None], unit


def mcse_mean(x: Float[Array, "component chain draw"], short: bool) -> Float[Array, " component"]:
    """sd / √ESS."""
    deviation, unit = standardize(x)
    return unit * deviation.std((1, 2), ddof=1) / array_module().sqrt(ess_of_draws(deviation, short))


def mcse_sd(x: Float[Array, "component chain draw"], short: bool) -> Float[Array, " component"]:
    """√(Var d² / (4 · ESS(d²) · E d²)) for deviations d from the mean: the delta method."""
    xp, (deviation, unit) = array_module(), standardize(x)
    squares = deviation**2
    variance = xp.where(unit > 0, squares.mean((1, 2)), 1)
    return unit * xp.sqrt(squares.var((1, 2)) / (4 * ess_of_draws(squares, short) * variance))


def _beta_quantile(a: Float[Array, " component"], b: Array, probability: float) -> Float[Array, " component"]:
    """A central quantile of Beta(a, b) for a, b ≥ 1, by Newton's method on a quadrature of the density of its logit.

    The usual continued fraction for the distribution function needs ever more terms as a and b grow.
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


def mcse_quantile(ranked: Ranked, probability: float | Array, short: bool) -> Float[Array, " component"]:
    """Half the distance between the draws at the 16% and 84% points of Beta(ESS·p + 1, ESS·(1 - p) + 1)."""
    xp, count = array_module(), ranked.ordered.shape[1]
    size = ess_quantile(ranked, probability, short)
    ends = []
    for level, rounded in ((0.1586553, xp.floor), (0.8413447, xp.ceil)):
        place = _beta_quantile(size * probability + 1, size * (1 - probability) + 1, level) * count - 1
        index = rounded(xp.clip(xp.nan_to_num(place), 0, count - 1)).astype(int)
        ends.append(xp.take_along_axis(ranked.ordered, index[:, None], 1)[:, 0])
    return (ends[1] - ends[0]) / 2
