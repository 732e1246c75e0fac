"""What the sums of one pass say of each component: estimates of R-hat and ESS, and faults of single chains."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from jbayes._numerics.precision import array_module, float_dtype, tracing
from jbayes._numerics.records import record
from jbayes.diagnostics._components import Components, join
from jbayes.diagnostics._figures import MAX_RHAT, MIN_ESS, Figures, has_rhat, least_to_split
from jbayes.diagnostics._formulas import SHORT_CHAIN, rhat_of_moments
from jbayes.diagnostics._scan import CENTRAL_MASS, Scan, batching, frame, scan

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

    from jbayes.diagnostics._superchains import Superchains

# The chance, over all chains and components, that a good run has a chain called frozen or a straggler.
_FALSE_ALARM = 1e-3
# The estimates decide only if ESS, and R-hat² - 1, are this many times to one side of their limits.
_MARGIN = 2.0
# Components are screened in groups that leave at most about this many figures of each kind.
_GROUP = 1 << 19


@record
class Suspects:
    """How many chains have a fault in each component, and the first of them."""

    count: Int[Array, " component"]
    first: Int[Array, " component"]


@record
class Screen:
    """For each component. ``separation`` is the share of its variance that lies between regions, or 0."""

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


def _suspects(flags: Bool[Array, "component chain"], counts: Bool[Array, " component"]) -> Suspects:
    return Suspects(flags.sum(1) * counts, flags.argmax(1))


def _log_chance_to_stay(moves: Float[Array, "component chain"], steps: int, discrete: np.ndarray) -> Array:
    """log P(a chain never moves) = steps · log(1 - rate) · log φ / (φ - 1), as for a negative binomial count.

    Moves come in bursts, so φ is the variance of the moving chains' counts over the binomial variance, and at least 2,
    or 4 for a discrete state, which is entered and left.
    """
    xp, moving = array_module(), moves > 0
    active = xp.maximum(moving.sum(1), 1).astype(moves.dtype)
    mean = moves.sum(1) / active
    variance = xp.where(moving, (moves - mean[:, None]) ** 2, 0).sum(1) / xp.maximum(active - 1, 1)
    dispersion = xp.maximum(variance / (mean * (1 - mean / steps) + 1), np.where(discrete, 4, 2))
    return steps * xp.log1p(-moves.mean(1) / steps) * xp.log(dispersion) / (dispersion - 1)


def _regions(means: Float[Array, "component chain 2"], variances: Array) -> tuple[Array, Array]:
    """The share of the variance that lies between regions (0 if not shown), and the ESS W/D of a typical chain.

    W is the variance within a chain. D, the mean of (first half's mean - second half's)²/4, is the variance that a
    chain's mean would have if all chains explored one region. Where W ≥ 8D each chain has settled, and the variance V
    of the chains' means must not exceed 2D + W/50 by four standard errors.
    """
    xp, chains = array_module(), means.shape[1]
    wander = (means[..., 0] - means[..., 1]) ** 2 / 4
    within = (variances[..., 0] + variances[..., 1]) / 2 + wander
    middle = (means[..., 0] + means[..., 1]) / 2
    between = (middle - middle.mean(1, keepdims=True)) ** 2 * (chains / (chains - 1))
    excess = between - 2 * wander - within / 50
    d, w, v = wander.mean(1), within.mean(1), between.mean(1)
    apart = (w >= 8 * d) & (excess.mean(1) > 4 * xp.sqrt((excess.var(1) + 10 * d**2) / chains))
    return xp.where(apart, (v - d) / (v + w), 0), w / d


def _batch_ess(batches: Float[Array, "component chain half batch"], variance: Array) -> tuple[Array, Array]:
    """ESS = variance of a draw / variance of the overall mean, by batch means, and a lower figure.

    The lower one counts offsets between half-chains twice, as the sum of autocorrelations does.
    """
    xp, axes = array_module(), (1, 2, 3)
    error = batches.var(axes) / max(math.prod(batches.shape[1:]) - 1, 1)
    wider = error
    if batches.shape[3] > 1:
        parts = batches.mean(3)
        wider = xp.maximum(error, 2 * parts.var((1, 2)) / max(math.prod(parts.shape[1:]) - 1, 1) - error)
    return xp.where(variance > 0, variance / error, xp.inf), xp.where(variance > 0, variance / wider, xp.inf)


def _half_moments(batches: Array, square: Array, n: int) -> tuple[Array, Array]:
    means = batches.mean(3) if batches.shape[3] > 1 else batches[..., 0]
    return means, array_module().maximum(square - means**2, 0) * (n / (n - 1) if n > 1 else 0)


def _estimate(
    sums: Scan, moments: list[tuple[Array, Array]], n: int, superchains: Superchains | None, comparable: bool
) -> tuple[Figures, Array, Array]:
    """Estimates of the rank-based figures, and whether they clearly pass or clearly fail."""
    xp, axes = array_module(), (1, 2, 3)
    missing = xp.full(len(sums.square), xp.nan, sums.square.dtype)
    location, spread = (rhat_of_moments(*pair, n, superchains) if comparable else missing for pair in moments)
    bulk, least = _batch_ess(sums.location, sums.square.mean((1, 2)) - sums.location.mean(axes) ** 2)
    lower, upper = (_batch_ess(side, side.mean(axes) * (1 - side.mean(axes))) for side in (sums.lower, sums.upper))
    figures = Figures(location, spread, bulk, xp.minimum(lower[0], upper[0]))
    least = xp.minimum(least, xp.minimum(lower[1], upper[1]))

    # Split R-hat² - 1 is a difference of two noisy terms, each near 1/n.
    noise = math.sqrt(2 / math.prod(sums.square.shape[1:])) / n if superchains is None else 0
    excess, limit = figures.rhat**2 - 1, MAX_RHAT**2 - 1
    passes = (excess + noise < limit / _MARGIN) & (least > _MARGIN * MIN_ESS)
    # A few draws that s sets far apart can inflate the spread of a skewed or discrete component, so it needs more.
    excess = xp.fmax(location**2 - 1, (spread**2 - 1) / _MARGIN)
    return figures, passes, (excess - 2 * noise > limit * _MARGIN) | (bulk < MIN_ESS / _MARGIN)


def _screen_group(components: Components, start: int, stop: int, superchains: Superchains | None) -> Screen:
    xp, chains, draws = array_module(), components.num_chains, components.num_draws
    shape, discrete = batching(chains, draws, least_to_split(superchains)), components.discrete[start:stop]
    about, n = frame(components, start, stop), shape[1] * shape[2]
    sums = scan(components, start, stop, about, shape)
    moments = [_half_moments(batches, sums.square, n) for batches in (sums.location, sums.spread)]
    estimates, passes, fails = _estimate(sums, moments, n, superchains, has_rhat(chains, draws, superchains))

    readable = xp.isfinite(sums.nearest).all(1)
    move_rate = sums.moves.mean(1) / max(draws - 1, 1)
    firsts = xp.concatenate([view[:, :, 0].astype(float_dtype()) for _, view in components.views(start, stop)])
    varies = (move_rate > 0) | (firsts != firsts[:, :1]).any(1)
    implausible = math.log(_FALSE_ALARM / (chains * components.count))

    stuck = ~discrete & ~varies & (chains > 1)
    if draws > 1:
        stuck = (~discrete & (move_rate == 0)) | (_log_chance_to_stay(sums.moves, draws - 1, discrete) < implausible)

    separation = drift = xp.zeros(stop - start, move_rate.dtype)
    astray = xp.zeros(stop - start, bool)
    if shape[0] == 2:
        means = moments[0][0]
        drift = (means[..., 0] - means[..., 1]).mean(1) ** 2 / 4 / (sums.square.mean((1, 2)) - means.mean((1, 2)) ** 2)
    if chains > 1 and draws >= SHORT_CHAIN:
        (by_location, location_ess), (by_spread, spread_ess) = (_regions(*pair) for pair in moments)
        separation = xp.where(varies, xp.maximum(by_location, by_spread), 0)
        # Independent draws stay outside with chance 0.2 each, and a diffusion with about exp(-2) per effective draw.
        # The allowance of exp(-1/2) leaves room for tails that mix more slowly than the bulk.
        chain_ess = xp.minimum(xp.fmin(location_ess, spread_ess), draws)
        astray = math.log(1 - CENTRAL_MASS) - chain_ess / 2 < implausible

    trusted = about.faithful & readable
    return Screen(
        estimates=estimates,
        passes=trusted & passes,
        fails=trusted & fails & varies,
        readable=readable,
        varies=varies,
        move_rate=move_rate,
        frozen=_suspects(sums.moves == 0, stuck),
        stragglers=_suspects((sums.nearest > about.central[:, None]) & (sums.moves > 0), astray),
        separation=separation,
        drift=drift,
    )


def screen(components: Components, superchains: Superchains | None) -> Screen:
    """Screen every component, in time linear in the number of draws."""
    count = components.count
    if tracing():
        return _screen_group(components, 0, count, superchains)
    size = max(1, _GROUP // max(components.num_chains, 256))
    with np.errstate(all="ignore"):
        return join([_screen_group(components, k, min(k + size, count), superchains) for k in range(0, count, size)])
