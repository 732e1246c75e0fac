"""The effective sample size (Vehtari et al., 2021), of draws, of their normal scores or of the means of batches."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from scipy.fft import next_fast_len

from jbayes._core.precision import array_module, tracing
from jbayes.diagnostics._ranks import halves, quantile
from jbayes.diagnostics._rhat import moments

if TYPE_CHECKING:
    from jaxtyping import Array, Float

MIN_ESS = 400
TAIL_PROBABILITIES = (0.05, 0.95)
# Geyer's sum needs five draws in a half-chain before it looks at any autocorrelation.
SHORT_CHAIN = 10
# This many lags end the sum of a chain that mixes well, and cost less than a Fourier transform.
_FIRST_LAGS = 16


def is_short(num_chains: int, num_draws: int) -> bool:
    """Whether effective sample sizes come from the variance between chains."""
    return num_chains > 1 and num_draws < SHORT_CHAIN


def has_ess(num_chains: int, num_draws: int) -> bool:
    return num_chains > 1 or num_draws >= SHORT_CHAIN


def _ess(count: int, time: Any, constant: Any) -> Float[Array, " component"]:
    """count / τ, at most count · log₁₀ count, with τ the autocorrelation time. A constant has ESS = count."""
    xp = array_module()
    return xp.where(constant, count, count / xp.maximum(time, 1 / math.log10(max(count, 2))))


def ess_of_batches(means: Float[Array, "component ..."], variance: Any, batch_size: int) -> Float[Array, " component"]:
    """From the means of independent batches of draws with this variance, by τ = batch_size · Var(means) / variance."""
    flat = means.reshape(len(means), -1)
    return _ess(batch_size * flat.shape[1], batch_size * moments(flat)[1] / variance, variance <= 0)


def _autocovariance(parts: Float[Array, "component part n"]) -> Float[Array, "component n"]:
    """The mean over the parts of Σₜ (xₜ - mean)(xₜ₊ₗ - mean) / n at each lag l."""
    xp, n = array_module(), parts.shape[-1]
    padded = next_fast_len(2 * n, real=True)
    spectrum = xp.fft.rfft(parts - parts.mean(-1, keepdims=True), padded)
    return xp.fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(1), padded)[:, :n] / n


def _autocorrelation_time(parts: Float[Array, "component part n"]) -> Float[Array, " component"]:
    """On the host, the first few lags are summed directly, and only where they do not end the sum are all needed."""
    count, n = parts.shape[1:]
    means = parts.mean(-1)
    if tracing():
        return _geyer(_autocovariance(parts), means, n)[0]
    # With zeros between the parts, one long product for each lag serves them all.
    lags = min(n, _FIRST_LAGS)
    spaced = np.zeros((len(parts), count, n + lags), parts.dtype)
    np.subtract(parts, means[..., None], out=spaced[..., :n])
    joined = spaced.reshape(len(parts), -1)
    lagged = np.lib.stride_tricks.sliding_window_view(joined, joined.shape[1] - lags + 1, axis=1)
    time, ended = _geyer(np.vecdot(lagged, lagged[:, :1]) / (count * n), means, n)
    if lags < n and not ended.all():
        time[~ended] = _geyer(_autocovariance(parts[~ended]), means[~ended], n)[0]
    return time


def _geyer(covariance: Any, means: Array, n: int) -> tuple[Any, Any]:
    """τ = -1 + 2 Σⱼ (ρ₂ⱼ + ρ₂ⱼ₊₁), over Geyer's (1992) initial positive sequence made monotone, plus the next ρ.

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


def ess_of_halves(parts: Float[Array, "component chain half n"], short: bool) -> Float[Array, " component"]:
    """Each of ``short`` chains is one batch."""
    flat = parts.reshape(len(parts), -1)
    if short:
        return ess_of_batches(parts.mean((2, 3)), moments(flat)[1], math.prod(parts.shape[2:]))
    time = _autocorrelation_time(parts.reshape(len(parts), -1, parts.shape[-1]))
    return _ess(flat.shape[1], time, flat.max(1) == flat.min(1))


def ess_of_draws(x: Float[Array, "component chain draw"], short: bool) -> Float[Array, " component"]:
    return ess_of_halves(x[:, :, None] if short else halves(x), short)


def ess_of_quantile(x: Array, ordered: Array, probability: float | Array, short: bool) -> Float[Array, " component"]:
    """The ESS of the indicator that a draw is at most this quantile. ``ordered`` holds the sorted draws."""
    return ess_of_draws((x <= quantile(ordered, probability)[:, None, None]).astype(x.dtype), short)


def ess_of_tails(x: Array, ordered: Array, short: bool) -> Float[Array, " component"]:
    return array_module().minimum(*(ess_of_quantile(x, ordered, p, short) for p in TAIL_PROBABILITIES))
