"""One pass over the draws that leaves a few sums for each chain.

In place of a draw's rank it uses the bounded, increasing s = u / (1 + |u|), where u is the draw less its component's
median, over a scale. Both come from a small subsample. |s| stands in for the rank of the distance from the median.
"""

from __future__ import annotations

import itertools
import math
import operator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jbayes._backend import map_indices, worker_devices
from jbayes._core.precision import array_module, float_dtype, tracing
from jbayes._core.records import record
from jbayes.diagnostics._components import Components
from jbayes.diagnostics._ess import SHORT_CHAIN
from jbayes.diagnostics._ranks import sorted_scores

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

# A chain that never enters this much of the draws, those nearest the median, is a straggler.
CENTRAL_MASS = 0.8
# The subsample places the 5% quantile to about 1%, and costs little beside the pass.
_SUBSAMPLE = 512
# A component is faithful if s explains this fraction of the variance of the subsample's normal scores.
_FAITHFUL = 0.85
# Near the limits of ESS, this many batches are each about as long as the autocorrelation time, so Geyer's sum over
# their means is close to that over the draws. A half-chain needs the second figure for it to see a few lags.
_BATCHES, _BATCHES_IN_A_HALF = 256, 8
# From this many chains on, their halves are batches enough.
_MANY_CHAINS = 64
# A tile of this many numbers stays in cache through all the steps of the pass.
_TILE = 1 << 17
# Components that lie side by side in memory are read together, up to two cache lines of them.
_TILE_WIDTH = 16


@record
class Landmarks:
    """How each component is squashed, and landmarks of its squashed values."""

    center: Float[Array, " component"]
    scale: Float[Array, " component"]
    tails: Float[Array, "component tail"]
    central: Float[Array, " component"]
    faithful: Bool[Array, " component"]
    discrete: Bool[Array, " component"]


@record
class Scan:
    """The means of s, |s|, s² and the tail indicators over batches of each half-chain, and two figures of each chain.

    ``nearest`` is above the central landmark only if every |s| of the chain is. A draw that is not finite makes
    ``nearest`` or ``square`` NaN.
    """

    location: Float[Array, "component chain half batch"]
    spread: Float[Array, "component chain half batch"]
    square: Float[Array, "component chain half batch"]
    tails: tuple[Float[Array, "component chain half batch"], ...]
    nearest: Float[Array, "component chain"]
    moves: Float[Array, "component chain"]


def _squash(u: Array) -> Array:
    return u / (1 + array_module().abs(u))


def landmarks(components: Components, start: int, stop: int, tail_probabilities: tuple[float, ...]) -> Landmarks:
    """The median, and twice the median of the nonzero distances from it, of values spread over chains and draws.

    A component is ``discrete`` if it holds integers or if a tenth of the subsample are repeats.
    """
    xp, size = array_module(), min(_SUBSAMPLE, max(components.length // 16, min(components.length, 64)))
    step = np.arange(size)
    # The golden ratio spreads the picks evenly over the draws, whatever the number of chains.
    chain = step * components.num_chains // size
    draw = (step * (math.sqrt(5) - 1) / 2 % 1 * components.num_draws).astype(int)
    picks = [view[:, chain, draw].astype(float_dtype()) for _, view in components.views(start, stop)]
    ordered = xp.sort(xp.concatenate(picks))

    center = ordered[:, size // 2]
    distance = xp.sort(xp.abs(ordered - center[:, None]))
    middle = (size + (distance == 0).sum(1, keepdims=True)) // 2
    scale = 2 * xp.take_along_axis(distance, xp.minimum(middle, size - 1), 1)[:, 0]
    constant = scale == 0
    scale = xp.where(constant, 1, scale)

    s = _squash((ordered - center[:, None]) / scale[:, None])
    scores = sorted_scores(ordered)
    covariance = (s * scores).mean(1) - s.mean(1) * scores.mean(1)
    integer = components.discrete[start:stop]
    faithful = xp.where(constant, integer, covariance**2 >= _FAITHFUL * s.var(1) * scores.var(1))
    # The margins keep tied values on one side of a landmark, however they are rounded.
    tails = s[:, np.array([int(p * size) for p in tail_probabilities], int)] + 1e-6
    central = _squash(distance[:, int(CENTRAL_MASS * size)] / scale) + 1e-6
    discrete = ((ordered[:, 1:] == ordered[:, :-1]).sum(1) > size / 10) | integer
    return Landmarks(center, scale, tails.astype(np.float32), central, faithful, discrete)


def batching(num_chains: int, num_draws: int, least: int, for_ess: bool) -> tuple[int, int, int]:
    """The parts of a chain, the batches of a part, and the draws of a batch. Draws left over lie mid-chain."""
    parts = 2 if num_draws >= least else 1
    wanted = max(_BATCHES // (parts * num_chains), _BATCHES_IN_A_HALF) if for_ess and num_chains < _MANY_CHAINS else 1
    size = max(num_draws // parts // wanted, 1)
    return parts, num_draws // parts // size, size


def _batch_means(shape: tuple[int, int, int], *factors: Array) -> Float[Array, "component chain half batch"]:
    """The mean of the product of ``factors`` over each batch."""
    xp, (parts, batches, n) = array_module(), shape
    subscripts = ",".join(["kcbn"] * len(factors)) + "->kcb"
    ends = (slice(batches * n), slice(-batches * n, None))[:parts]
    sums = [xp.einsum(subscripts, *(x[..., end].reshape(*x.shape[:2], batches, n) for x in factors)) for end in ends]
    return xp.stack(sums, axis=1).swapaxes(1, 2) / n


def _scan_traced(x: Array, about: Landmarks, shape: tuple[int, int, int]) -> Scan:
    s = _squash((x - about.center[:, None, None]) / about.scale[:, None, None])
    below = [(s <= about.tails[:, side, None, None]).astype(s.dtype) for side in range(about.tails.shape[1])]
    return Scan(
        location=_batch_means(shape, s),
        spread=_batch_means(shape, abs(s)),
        square=_batch_means(shape, s, s),
        tails=tuple(_batch_means(shape, flags) for flags in below),
        nearest=abs(s).min(-1),
        moves=(x[..., 1:] != x[..., :-1]).sum(-1).astype(s.dtype),
    )


def _scan_tile(views: list[tuple[slice, Any]], about: Landmarks, shape: tuple[int, int, int], space: list[Any]) -> Scan:
    """:func:`_scan_traced` in place in ``space``, and in single precision once the centre and scale are out."""
    count, (chains, draws) = views[-1][0].stop, views[0][1].shape[1:]
    flat = [buffer[: count * chains * draws] for buffer in space]
    # NumPy is fast along the axis that is contiguous, so that has to be a long one.
    if draws >= min(chains, 64):
        step, (x, s, work, flags) = 1, (buffer.reshape(count, chains, draws) for buffer in flat)
    else:
        step, (x, s, work, flags) = chains, (buffer.reshape(count, draws, chains).swapaxes(1, 2) for buffer in flat)
    for place, view in views:
        x[place] = view

    np.not_equal(flat[0][step:], flat[0][:-step], out=flat[3][step:])
    work[...] = flags
    moves = np.einsum("kcn->kc", work[..., 1:])
    x -= about.center[:, None, None]
    np.multiply(x, 1 / about.scale[:, None, None], out=s, casting="same_kind")
    np.abs(s, out=work)
    work += 1
    s /= work
    spread = _batch_means(shape, np.abs(s, out=work))
    # A central draw or batch mean shows at little cost that a chain has been there.
    used = shape[1] * shape[2]
    leftover = work[..., used : draws - used * (shape[0] - 1)]
    nearest = np.minimum(spread.min((2, 3)), leftover.min(-1, initial=1))
    if draws >= SHORT_CHAIN:
        far = np.nonzero(nearest > about.central[:, None])
        nearest[far] = work[far].min(-1)
    tails = []
    for side in range(about.tails.shape[1]):
        work[...] = np.less_equal(s, about.tails[:, side, None, None], out=flags)
        tails.append(_batch_means(shape, work))
    return Scan(_batch_means(shape, s), spread, _batch_means(shape, s, s), tuple(tails), nearest, moves)


def scan(components: Components, start: int, stop: int, about: Landmarks, shape: tuple[int, int, int]) -> Scan:
    """The sums of components ``start`` to ``stop``."""
    if tracing():
        return _scan_traced(components.take(start, stop), about, shape)

    count, chains, draws = stop - start, components.num_chains, components.num_draws
    widest = max(_TILE // components.length, min(_TILE_WIDTH, 8 * _TILE // draws), 1)
    width = -(-count // -(-count // widest))
    height = min(chains, max(1, _TILE // (width * draws)))
    corners = list(itertools.product(range(0, count, width), range(0, chains, height)))

    def batched() -> Any:
        return np.empty((count, *shape[:2], chains), np.float32).transpose(0, 3, 1, 2)

    tails = tuple(batched() for _ in range(about.tails.shape[1]))
    result = Scan(batched(), batched(), batched(), tails, *np.empty((2, count, chains), np.float32))
    wholes = jax.tree.leaves(result)

    def worker(index: int) -> None:
        # Fresh arrays for each step would cost more in page faults than the arithmetic does.
        space = [np.empty(width * height * draws, dtype) for dtype in (np.float64, np.float32, np.float32, bool)]
        for first, chain in corners[index::num_workers]:
            rows, columns = slice(first, min(first + width, count)), slice(chain, chain + height)
            views = [(place, x[:, columns]) for place, x in components.views(start + first, start + rows.stop)]
            with np.errstate(all="ignore"):
                tile = _scan_tile(views, jax.tree.map(operator.itemgetter(rows), about), shape, space)
            for whole, part in zip(wholes, jax.tree.leaves(tile), strict=True):
                whole[rows, columns] = part

    num_workers = max(1, min(len(worker_devices()), len(corners) // 2))
    map_indices(worker, num_workers)
    return result
