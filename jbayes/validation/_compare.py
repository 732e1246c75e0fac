"""Differences between two sets of draws, in units of their combined Monte Carlo error."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import stdtrit

from jbayes._backend import map_slices, shard_size
from jbayes._core.records import record
from jbayes.diagnostics import MIN_ESS, Components, ess_of_draws, has_ess, is_short, mean_direction, unwrap

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

STATISTICS = ("mean", "sd", "q5", "median", "q95")
# Agreement rules out a shift of this many sds, and a ratio of sds this far from 1.
SHIFT, SCALE = 0.2, 0.2

_PROBABILITIES = (0.05, 0.5, 0.95)
# The probability that any comparison of right draws is called a difference.
_FALSE_ALARM = 0.01
# An error is ruled out if it is this many standard errors from the one seen, which is wrong one time in a hundred.
_SURE = 2.33
# Values this many interquartile ranges beyond a quartile, 7.4 sds for a Gaussian, mark a heavy tail.
_FENCE = 5.0
# With this many chains, the variance of their means gives a standard error well enough, in linear time.
_MANY_CHAINS = 128
# A rare state has too few visits to tell its Monte Carlo error, so a discrete component's is at least this. Its shift
# is measured in an sd of at least the second figure, and its spread has to be resolved only from an sd of 1 on.
_LEAST_ERROR, _LEAST_SD = 0.004, 0.25


@record
class Comparison:
    """For each component: the statistics on both sides, their z-scores, and the |z| that counts as a difference.

    ``shift`` and ``scale`` are the largest errors in location (in sds) and in log spread that are not ruled out.
    ``ess`` is the smallest effective sample size behind a statistic.
    """

    ours: Float[np.ndarray, "component statistic"]
    theirs: Float[np.ndarray, "component statistic"]
    z: Float[np.ndarray, "component statistic"]
    limit: Float[np.ndarray, "component statistic"]
    shift: Float[np.ndarray, " component"]
    scale: Float[np.ndarray, " component"]
    ess: Float[np.ndarray, " component"]
    their_ess: Float[np.ndarray, " component"]
    heavy: Bool[np.ndarray, " component"]

    @property
    def unresolved(self) -> Float[np.ndarray, " component"]:
        """Above 1 where the errors that agreement has to rule out are not ruled out."""
        return np.nan_to_num(np.maximum(self.shift / SHIFT, self.scale / math.log1p(SCALE)), nan=np.inf)


def is_constant(x: Float[np.ndarray, "component chain draw"]) -> Bool[np.ndarray, " component"]:
    """Constant to rounding, as the diagonal of a correlation matrix is."""
    return np.ptp(x, (1, 2)) <= 1e-14 * np.abs(x).max((1, 2))


def _ess(values: Any) -> Any:
    chains, draws = values.shape[1:]
    if not has_ess(chains, draws):
        return np.ones(len(values))
    return ess_of_draws(values, chains >= _MANY_CHAINS or is_short(chains, draws))


def _errors(
    variances: Float[np.ndarray, "2 component statistic"], sizes: Float[np.ndarray, "2 component statistic"]
) -> tuple[Any, Any]:
    """The standard error of a difference of two means, and its degrees of freedom.

    error² = V (1/ESS₁ + 1/ESS₂). The variance V is pooled, as a sample that misses a tail also underrates its own.
    The degrees of freedom are Welch's, with an ESS taken to be known as well as a variance from ESS/10 values.
    """
    dof = (1 / sizes).sum(0) ** 2 / (1 / sizes**2 / np.clip(sizes / 10, 2, 100)).sum(0)
    return np.sqrt(np.average(variances, axis=0, weights=sizes) * (1 / sizes).sum(0)), dof


def _quantiles(x: Any, probabilities: Any) -> Any:
    return np.quantile(x, probabilities, axis=(1, 2), keepdims=True)


def _describe(x: Any, circular: Any) -> Float[np.ndarray, "component statistic"]:
    mean = x.mean((1, 2))
    mean[circular] = mean_direction(x[circular].transpose(1, 2, 0))
    return np.stack([mean, x.std((1, 2)), *_quantiles(x, _PROBABILITIES)[..., 0, 0]], axis=1)


def _spread(x: Any, heavy: Any, discrete: Any) -> Any:
    center = np.where(discrete, 0, np.where(heavy, _quantiles(x, 0.5), x.mean((1, 2), keepdims=True)))
    return np.where(heavy, np.abs(x - center), (x - center) ** 2)


def _compare(ours: Any, theirs: Any, circular: Any, discrete: Any, comparisons: int) -> Comparison:
    """Each statistic is compared as the mean of a function of the draws, whose landmarks come from ``theirs``.

    With a heavy tail the mean and sd have no usable standard error. Then values are clipped at the fences, and the mean
    distance from the median stands for the sd. A discrete component's spread is taken about a fixed point, as the
    variance of a fair coin does not move to first order.
    """
    center = mean_direction(theirs[circular].transpose(1, 2, 0))[:, None, None]
    ours[circular], theirs[circular] = unwrap(ours[circular], center), unwrap(theirs[circular], center)
    shown, constant = [_describe(x, circular) for x in (ours, theirs)], is_constant(theirs) & ~discrete
    matches = np.isclose(ours, theirs[:, :1, :1], rtol=1e-5, atol=1e-8).all((1, 2))

    low, median, high = _quantiles(theirs, (0.25, 0.5, 0.75))
    unit = np.where(high > low, high - low, 1)
    ours, theirs = ((x - median) / unit for x in (ours, theirs))
    low, high = _quantiles(theirs, (0.25, 0.75)) + np.reshape([-_FENCE, _FENCE], (2, 1, 1, 1))
    heavy = ((theirs < low) | (theirs > high)).any((1, 2), keepdims=True)
    clipped = [np.where(heavy, np.clip(x, low, high), x) for x in (ours, theirs)]
    spreads = [_spread(x, heavy, discrete[:, None, None]) for x in clipped]
    # A higher quantile leaves fewer draws below the landmark, so the fraction above it has the right sign.
    above = (((x > mark).astype(float) for x in (ours, theirs)) for mark in _quantiles(theirs, _PROBABILITIES))
    found = [[(x.mean((1, 2)), x.var((1, 2)), _ess(x)) for x in pair] for pair in (clipped, spreads, *above)]
    (first, second), variances, sizes = np.transpose(found, (2, 1, 3, 0))
    lengths = np.reshape([ours[0].size, theirs[0].size], (2, 1, 1))
    sizes = np.where(discrete[:, None] & (variances == 0), lengths, sizes)
    variances = np.where(discrete[:, None], variances.max(0), variances)
    # Chains that mix poorly may never have seen a tail, and then its own ESS looks large.
    least = sizes.min(2, keepdims=True)
    error, dof = _errors(variances, np.where(least < MIN_ESS, least, sizes))
    error = np.where(discrete[:, None], np.hypot(error, _LEAST_ERROR), error)

    # Clipped values do not follow a shift or a change of scale, which shrinks the difference that one would make.
    inside = clipped[1] == theirs
    sd = np.maximum(theirs.std((1, 2)), discrete * _LEAST_SD / unit[:, 0, 0])
    shift = (np.abs(first - second) + _SURE * error)[:, 0] / (sd * inside.mean((1, 2)))
    response = np.where(heavy[:, 0, 0], (spreads[1] * inside).mean((1, 2)) / second[:, 1], 2)
    scale = (np.abs(np.log(first / second)) + _SURE * error / second)[:, 1] / response
    return Comparison(
        ours=shown[0],
        theirs=shown[1],
        z=np.where(constant[:, None], np.where(matches, 0, np.inf)[:, None], (first - second) / error),
        limit=-stdtrit(dof, _FALSE_ALARM / (2 * comparisons)),
        shift=np.where(constant, 0, shift),
        scale=np.where(constant | (discrete & (shown[1][:, 1] < 1)), 0, scale),
        ess=least[0, :, 0],
        their_ess=np.where(constant, np.inf, least[1, :, 0]),
        heavy=heavy[:, 0, 0] & ~constant,
    )


def compare(ours: Components, theirs: Components) -> Comparison:
    """Compare the components of two runs, with Bonferroni's allowance for the number of comparisons."""
    count = theirs.count
    size = shard_size(count, 32 * (ours.length + theirs.length))

    def task(rows: slice) -> Comparison:
        draws = ours.take(rows.start, rows.stop), theirs.take(rows.start, rows.stop)
        return _compare(*draws, theirs.circular[rows], theirs.discrete[rows], count * len(STATISTICS))

    return map_slices(task, count, size)
