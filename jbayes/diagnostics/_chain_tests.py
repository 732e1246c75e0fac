"""Tests for what R-hat misses among many chains: one that is frozen, one that keeps away, and separate regions."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from jbayes._core.precision import array_module
from jbayes._core.records import record
from jbayes.diagnostics._ess import SHORT_CHAIN
from jbayes.diagnostics._ranks import Ranked, quantile

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

# The probability, over all chains and components, that a good run has a chain called frozen or a straggler.
_FALSE_ALARM = 1e-3
# A chain that never enters this much of the draws, those nearest the median, is a straggler.
_CENTRAL_MASS = 0.8
# Chains whose means differ by less than this fraction of the variance are in one region.
_ONE_REGION = 0.02
# Repeats are counted among every so many draws, which a chain's rejections seldom tie, within these limits in number.
_SPACING, _FEWEST_PICKS, _MOST_PICKS = 16, 64, 512


@record
class Suspects:
    """How many chains have a fault in each component, and the first of them."""

    count: Int[Array, " component"]
    first: Int[Array, " component"]


@record
class ChainTests:
    """``separation`` and ``drift`` are the fractions of the variance between regions (or 0) and between half-chains.

    ``hint`` marks a sign of a faulty chain that is too weak to count, but that draws between these ones could confirm.
    """

    move_rate: Float[Array, " component"]
    frozen: Suspects
    stragglers: Suspects
    separation: Float[Array, " component"]
    drift: Float[Array, " component"]
    hint: Bool[Array, " component"]


def _suspects(flags: Bool[Array, "component chain"], significant: Bool[Array, " component"]) -> Suspects:
    return Suspects(flags.sum(1) * significant, flags.argmax(1))


def _is_discrete(x: Float[Array, "component chain draw"]) -> Bool[Array, " component"]:
    """Whether a tenth of some draws, spread evenly over the run by the golden ratio, are repeats."""
    _, chains, draws = x.shape
    step = np.arange(size := min(max(chains * draws // _SPACING, _FEWEST_PICKS), _MOST_PICKS, chains * draws))
    picks = array_module().sort(x[:, step * chains // size, (step * (math.sqrt(5) - 1) / 2 % 1 * draws).astype(int)])
    return (picks[:, 1:] == picks[:, :-1]).sum(1) > size / 10


def _log_probability_to_stay(moves: Float[Array, "component chain"], steps: int, discrete: Array) -> Array:
    """log P(a chain never moves) = steps · log(1 - rate) · log φ / (φ - 1), as for a negative binomial count.

    Moves come in bursts, so φ is the variance of the moving chains' counts over the binomial variance, and at least 2,
    or 4 for a discrete state, which is entered and left.
    """
    xp, moving = array_module(), moves > 0
    active = xp.maximum(moving.sum(1), 1).astype(moves.dtype)
    mean = moves.sum(1) / active
    variance = xp.where(moving, (moves - mean[:, None]) ** 2, 0).sum(1) / xp.maximum(active - 1, 1)
    dispersion = xp.maximum(variance / (mean * (1 - mean / steps) + 1), xp.where(discrete, 4, 2))
    return steps * xp.log1p(-moves.mean(1) / steps) * xp.log(dispersion) / (dispersion - 1)


def _regions(means: Float[Array, "component chain 2"], variances: Array) -> tuple[Array, Array, Array]:
    """The part (V - D)/(V + W) of the variance between regions, whether it is shown, and a typical chain's ESS, W/D.

    W is the variance within a chain. D, the mean of (first half's mean - second half's)²/4, is the variance that a
    chain's mean would have if all chains explored one region. Where W ≥ 8D each chain has settled, and the variance V
    of the chains' means must not exceed 2D + 0.02W by four standard errors. Nor may it exceed W: a few chains far from
    the rest inflate that error.
    """
    xp, chains = array_module(), means.shape[1]
    wander = (means[..., 0] - means[..., 1]) ** 2 / 4
    within = (variances[..., 0] + variances[..., 1]) / 2 + wander
    middle = (means[..., 0] + means[..., 1]) / 2
    between = (middle - middle.mean(1, keepdims=True)) ** 2 * (chains / (chains - 1))
    excess = between - 2 * wander - _ONE_REGION * within
    d, w, v = wander.mean(1), within.mean(1), between.mean(1)
    shown = (excess.mean(1) > 4 * xp.sqrt((excess.var(1) + 10 * d**2) / chains)) | (v > w)
    return (v - d) / (v + w), (w >= 8 * d) & shown, w / d


def chain_tests(x: Float[Array, "component chain draw"], ranked: Ranked, num_components: int) -> ChainTests:
    """``num_components`` counts all those of the run, over which Bonferroni's bound spreads the false alarms."""
    xp, (count, chains, draws) = array_module(), x.shape
    implausible, steps = math.log(_FALSE_ALARM / (chains * num_components)), max(draws - 1, 1)
    moves = xp.count_nonzero(x[..., 1:] != x[..., :-1], axis=-1).astype(x.dtype)
    unmoved, away = moves == 0, ranked.nearest > quantile(ranked.distances, _CENTRAL_MASS)[:, None]

    means, variances = ranked.moments[0]
    drift = (means[..., 0] - means[..., -1]).mean(1) ** 2 / 4 / (variances.mean((1, 2)) + means.var((1, 2)))

    separation, astray, hint = xp.zeros(count, x.dtype), xp.zeros(count, bool), unmoved.any(1)
    if chains > 1 and draws >= SHORT_CHAIN:
        parts, apart, sizes = map(xp.stack, zip(*(_regions(*pair) for pair in ranked.moments), strict=True))
        separation = xp.where(apart, parts, 0).max(0)
        # An independent draw stays outside with probability 0.2, and a diffusion with about exp(-2) for each effective
        # draw. The allowance of exp(-1/2) leaves room for tails that mix more slowly than the bulk.
        chain_ess = xp.minimum(xp.fmin(*sizes), draws)
        astray = math.log(1 - _CENTRAL_MASS) - chain_ess / 2 < implausible
        # Where neighbouring draws are much alike, those between them would add nothing.
        hint = hint | ((chain_ess > draws / 4) & (away.any(1) | (parts > _ONE_REGION).any(0)))

    # One state may hold a chain far longer than the rest do, which the move rate hides and the chains' ESS shows.
    discrete = _is_discrete(x)
    stuck = (_log_probability_to_stay(moves, steps, discrete) < implausible) & (astray | ~discrete)
    stragglers = _suspects(away & ~(unmoved & stuck[:, None]), astray)
    return ChainTests(moves.mean(1) / steps, _suspects(unmoved, stuck), stragglers, separation, drift, hint)
