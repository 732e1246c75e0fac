"""What the sums of one pass say of each component: estimates of R-hat and ESS, and faults of single chains."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from jbayes._backend import map_slices
from jbayes._core.precision import array_module, tracing
from jbayes._core.records import record
from jbayes.diagnostics._components import Components
from jbayes.diagnostics._ess import MIN_ESS, SHORT_CHAIN, TAIL_PROBABILITIES, effective_sample_size
from jbayes.diagnostics._figures import Figures
from jbayes.diagnostics._rhat import (
    MAX_RHAT,
    Superchains,
    has_rhat,
    least_to_split,
    moments_of_batches,
    potential_scale_reduction,
)
from jbayes.diagnostics._scan import CENTRAL_MASS, Scan, batching, landmarks, scan

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

# The probability, over all chains and components, that a good run has a chain called frozen or a straggler.
_FALSE_ALARM = 1e-3
# The estimates decide only if ESS, and R-hat² - 1, are this many times to one side of their limits.
_MARGIN = 2.0
# Geyer's sum now and then runs on through noise, so an estimate of ESS errs further downward than upward.
_FAILING_ESS_MARGIN = 3.0
# Chains whose means differ by less than this share of the variance are in one region.
_REGION_SHARE = 0.02
# Components are screened in groups that leave at most about this many figures of each kind.
_GROUP = 1 << 19


@record
class Suspects:
    """How many chains have a fault in each component, and the first of them."""

    count: Int[Array, " component"]
    first: Int[Array, " component"]


@record
class Screen:
    """Findings for each component. ``separation`` is the share of its variance that lies between regions, or 0.

    ``hint`` marks a sign of a faulty chain that is too weak to count, but that draws between these ones could confirm.
    """

    estimates: Figures
    passes: Bool[Array, " component"]
    fails: Bool[Array, " component"]
    readable: Bool[Array, " component"]
    varies: Bool[Array, " component"]
    move_rate: Float[Array, " component"]
    frozen: Suspects
    stragglers: Suspects
    separation: Float[Array, " component"]
    drift: Float[Array, " component"]
    hint: Bool[Array, " component"]


def _suspects(flags: Bool[Array, "component chain"], counts: Bool[Array, " component"]) -> Suspects:
    return Suspects(flags.sum(1) * counts, flags.argmax(1))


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
    """The share (V - D)/(V + W) of the variance between regions, whether it is shown, and a typical chain's ESS, W/D.

    W is the variance within a chain. D, the mean of (first half's mean - second half's)²/4, is the variance that a
    chain's mean would have if all chains explored one region. Where W ≥ 8D each chain has settled, and the variance V
    of the chains' means must not exceed 2D + 0.02W by four standard errors.
    """
    xp, chains = array_module(), means.shape[1]
    wander = (means[..., 0] - means[..., 1]) ** 2 / 4
    within = (variances[..., 0] + variances[..., 1]) / 2 + wander
    middle = (means[..., 0] + means[..., 1]) / 2
    between = (middle - middle.mean(1, keepdims=True)) ** 2 * (chains / (chains - 1))
    excess = between - 2 * wander - _REGION_SHARE * within
    d, w, v = wander.mean(1), within.mean(1), between.mean(1)
    apart = (w >= 8 * d) & (excess.mean(1) > 4 * xp.sqrt((excess.var(1) + 10 * d**2) / chains))
    return (v - d) / (v + w), apart, w / d


def _estimate(
    sums: Scan, moments: list[tuple[Array, Array]], n: int, superchains: Superchains | None, comparable: bool
) -> tuple[Figures, Array, Array]:
    """Estimates of the rank-based figures, and whether they clearly pass or clearly fail."""
    xp, axes, batches = array_module(), (1, 2, 3), sums.square.shape[3]
    missing = xp.full(len(sums.square), xp.nan, sums.square.dtype)
    location, spread = (potential_scale_reduction(*pair, n, superchains) if comparable else missing for pair in moments)
    # An indicator is its own square.
    series, squares = xp.concatenate([sums.location, *sums.tails]), xp.concatenate([sums.square, *sums.tails])
    variance = squares.mean(axes) - series.mean(axes) ** 2
    sizes = effective_sample_size(series, variance, n // batches, independent=2 * batches < SHORT_CHAIN)
    bulk, *tails = sizes.reshape(-1, len(missing))
    tail = xp.minimum(*tails) if tails else xp.full_like(missing, xp.inf)
    figures = Figures(location, spread, bulk, tail)

    # Split R-hat² - 1 is a difference of two noisy terms, each near 1/n.
    noise = math.sqrt(2 / math.prod(sums.square.shape[1:3])) / n if superchains is None else 0
    excess, limit = figures.rhat**2 - 1, MAX_RHAT**2 - 1
    passes = (excess + noise < limit / _MARGIN) & (figures.ess > _MARGIN * MIN_ESS)
    # A few draws that s sets far apart can inflate the spread of a skewed or discrete component, so it needs more.
    excess = xp.fmax(location**2 - 1, (spread**2 - 1) / _MARGIN)
    return figures, passes, (excess - 2 * noise > limit * _MARGIN) | (bulk < MIN_ESS / _FAILING_ESS_MARGIN)


def _screen_group(components: Components, rows: slice, superchains: Superchains | None, for_ess: bool) -> Screen:
    xp, chains, draws, start, stop = array_module(), components.num_chains, components.num_draws, rows.start, rows.stop
    shape, integer = batching(chains, draws, least_to_split(superchains), for_ess), components.discrete[rows]
    # Each chain is worth at least one draw, so that with enough chains the tails need no estimate.
    about = landmarks(components, start, stop, TAIL_PROBABILITIES if for_ess and chains < _MARGIN * MIN_ESS else ())
    n = shape[1] * shape[2]
    sums = scan(components, start, stop, about, shape)
    moments = [moments_of_batches(batches, sums.square, n) for batches in (sums.location, sums.spread)]
    estimates, passes, fails = _estimate(sums, moments, n, superchains, has_rhat(chains, draws, superchains))

    mean_square = sums.square.mean((1, 2, 3))
    readable = xp.isfinite(mean_square + sums.nearest.sum(1))
    move_rate = sums.moves.mean(1) / max(draws - 1, 1)
    varies = (move_rate > 0) | (mean_square > 0)
    implausible = math.log(_FALSE_ALARM / (chains * components.count // components.num_sets))

    separation = drift = xp.zeros(stop - start, move_rate.dtype)
    astray = xp.zeros(stop - start, bool)
    unmoved, away = sums.moves == 0, sums.nearest > about.central[:, None]
    hint = unmoved.any(1)
    if shape[0] == 2:
        means = moments[0][0]
        drift = (means[..., 0] - means[..., 1]).mean(1) ** 2 / 4 / (mean_square - means.mean((1, 2)) ** 2)
    if chains > 1 and draws >= SHORT_CHAIN:
        shares, apart, sizes = (xp.stack(both) for both in zip(*(_regions(*pair) for pair in moments), strict=True))
        separation = xp.where(apart, shares, 0).max(0)
        # An independent draw stays outside with probability 0.2, and a diffusion with about exp(-2) for each effective
        # draw. The allowance of exp(-1/2) leaves room for tails that mix more slowly than the bulk.
        chain_ess = xp.minimum(xp.fmin(*sizes), draws)
        astray = math.log(1 - CENTRAL_MASS) - chain_ess / 2 < implausible
        # Where neighbouring draws are much alike, those between them would add nothing.
        hint = hint | ((chain_ess > draws / 4) & (away.any(1) | (shares > _REGION_SHARE).any(0)))

    stuck = ~integer & ~varies & (chains > 1)
    if draws > 1:
        # One state may hold a chain far longer than the rest do, which the move rate hides and the chains' ESS shows.
        unlikely = _log_probability_to_stay(sums.moves, draws - 1, about.discrete) < implausible
        stuck = (~integer & (move_rate == 0)) | (unlikely & (astray | ~about.discrete))

    trusted = about.faithful & readable
    return Screen(
        estimates=estimates,
        passes=trusted & passes,
        fails=trusted & fails & varies,
        readable=readable,
        varies=varies,
        move_rate=move_rate,
        frozen=_suspects(unmoved, stuck),
        stragglers=_suspects(away & ~(unmoved & stuck[:, None]), astray),
        separation=separation,
        drift=drift,
        hint=hint,
    )


def screen(components: Components, superchains: Superchains | None, for_ess: bool = True) -> Screen:
    """Screen every component, in time linear in the number of draws. Unless ``for_ess``, that estimate is too rough."""
    if tracing():
        return _screen_group(components, slice(0, components.count), superchains, for_ess)
    size = max(1, _GROUP // max(components.num_chains, 256))
    return map_slices(lambda rows: _screen_group(components, rows, superchains, for_ess), components.count, size)
