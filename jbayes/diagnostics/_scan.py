"""One pass over the draws that leaves a few sums for each chain.

In place of a draw's rank it uses the bounded, increasing s = u / (1 + |u|), where u is the draw less its component's
median, over a scale. Both come from a small subsample. |s| stands in for the rank of the distance from the median.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes._numerics.pieces import Workers
from jbayes._numerics.precision import array_module, float_dtype, tracing
from jbayes._numerics.records import record
from jbayes.diagnostics._components import Components, join
from jbayes.diagnostics._formulas import TAIL_PROBABILITIES, normal_scores
from jbayes.diagnostics._ranks import sorted_ranks

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

CENTRAL_MASS = 0.8
_SUBSAMPLE = 512
_BATCHES = 128
# A tile of this many numbers stays in cache through all the steps of the pass.
_TILE = 1 << 17
# Components that lie side by side in memory are read together, up to two cache lines of them.
_TILE_WIDTH = 16


@record
class Frame:
    """How each component is squashed, and landmarks of its squashed values."""

    center: Float[Array, " component"]
    scale: Float[Array, " component"]
    tails: Float[Array, "component 2"]
    central: Float[Array, " component"]
    faithful: Bool[Array, " component"]


@record
class Scan:
    """Means over batches of each half-chain of s, |s| and the two tail indicators, and other figures of each chain."""

    location: Float[Array, "component chain half batch"]
    spread: Float[Array, "component chain half batch"]
    lower: Float[Array, "component chain half batch"]
    upper: Float[Array, "component chain half batch"]
    square: Float[Array, "component chain half"]
    nearest: Float[Array, "component chain"]
    moves: Float[Array, "component chain"]


def _squash(u: Array) -> Array:
    return u / (1 + array_module().abs(u))


def frame(components: Components, start: int, stop: int) -> Frame:
    """The median, and twice the median of the nonzero distances from it, of values spread over chains and draws.

    A component is ``faithful`` if s explains 85% of the variance of the normal scores of that subsample.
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
    scores = normal_scores(sorted_ranks(ordered))
    covariance = (s * scores).mean(1) - s.mean(1) * scores.mean(1)
    faithful = xp.where(constant, components.discrete[start:stop], covariance**2 >= 0.85 * s.var(1) * scores.var(1))
    # The margins keep tied values on one side of a landmark, however they are rounded.
    tails = s[:, np.array([int(p * size) for p in TAIL_PROBABILITIES])] + 1e-6
    central = _squash(distance[:, int(CENTRAL_MASS * size)] / scale) + 1e-6
    return Frame(center, scale, tails.astype(np.float32), central, faithful)


def batching(num_chains: int, num_draws: int, least: int) -> tuple[int, int, int]:
    """The parts of a chain, the batches of a part, and the draws of a batch. Draws left over lie mid-chain."""
    parts = 2 if num_draws >= least else 1
    batches = max(1, min(-(-_BATCHES // (parts * num_chains)), num_draws // parts // 16))
    return parts, batches, num_draws // parts // batches


def _sums(s: Array, size: Array, moved: Array, tails: Array, shape: tuple[int, int, int]) -> Scan:
    xp, (parts, batches, n) = array_module(), shape

    def pieces(x: Array) -> list[Array]:
        ends = (x[..., : batches * n], x[..., -batches * n :])[:parts]
        return [end.reshape(*x.shape[:2], batches, n) for end in ends]

    def means(x: Array) -> Array:
        return xp.stack([xp.einsum("kcbn->kcb", part) for part in pieces(x)], axis=2) / n

    square = xp.stack([xp.einsum("kcbn,kcbn->kcb", part, part).sum(-1) for part in pieces(s)], axis=2) / (batches * n)
    lower, upper = (means((s <= tails[:, side, None, None]).astype(s.dtype)) for side in (0, 1))
    return Scan(means(s), means(size), lower, upper, square, size.min(-1), xp.einsum("kcn->kc", moved.astype(s.dtype)))


def _scan_tile(views: list[tuple[slice, Any]], about: Frame, rows: slice, shape: tuple[int, int, int]) -> Scan:
    """The pass on NumPy arrays, in place, and in single precision once the centre and scale are out."""
    count, (chains, draws) = views[-1][0].stop, views[0][1].shape[1:]
    # NumPy is fast along the axis that is contiguous, so that has to be a long one.
    x = np.empty((count, chains, draws)) if draws >= chains else np.empty((count, draws, chains)).swapaxes(1, 2)
    for place, view in views:
        x[place] = view
    moved = x[..., 1:] != x[..., :-1]
    x -= about.center[rows, None, None]
    s = np.multiply(x, 1 / about.scale[rows, None, None], out=np.empty_like(x, np.float32), casting="same_kind")
    size = np.abs(s)
    size += 1
    s /= size
    return _sums(s, np.abs(s, out=size), moved, about.tails[rows], shape)  # type: ignore[arg-type]


def scan(components: Components, start: int, stop: int, about: Frame, shape: tuple[int, int, int]) -> Scan:
    """Sums of components ``start`` to ``stop``. A value that is not finite makes ``nearest`` NaN for its chain."""
    if tracing():
        x = components.take(start, stop)
        s = _squash((x - about.center[:, None, None]) / about.scale[:, None, None])
        return _sums(s, abs(s), x[..., 1:] != x[..., :-1], about.tails.astype(s.dtype), shape)

    count, draws = stop - start, components.num_draws
    widest = max(_TILE // components.length, min(_TILE_WIDTH, 8 * _TILE // draws), 1)
    width = -(-count // -(-count // widest))
    height = max(1, _TILE // (width * draws))
    down = -(-components.num_chains // height)

    def task(index: int) -> Scan:
        first, chain = index // down * width, index % down * height
        rows = slice(first, min(first + width, count))
        views = [(at, x[:, chain : chain + height]) for at, x in components.views(start + first, start + rows.stop)]
        with np.errstate(all="ignore"):
            return _scan_tile(views, about, rows, shape)

    with Workers() as workers:
        tiles = workers.map(task, -(-count // width) * down)
    return join([join(tiles[first : first + down], axis=1) for first in range(0, len(tiles), down)])
