"""Rank normalisation, the one step that sorts. On a CPU, NumPy's sort is many times faster than XLA's."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from jbayes._core.precision import array_module, tracing
from jbayes._core.records import record
from jbayes.diagnostics._rhat import moments

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# Up to this many values, their positions fit in the last bits of the values and seldom change their order.
_MOST_PACKED = 1 << 17


@record
class Ranked:
    """The sorted draws, the normal scores of their :func:`halves`, and those of the distance from the median.

    ``moments`` has the means and variances of both kinds of scores, by half-chain. ``distances`` are sorted, and
    ``nearest`` is the least of each chain.
    """

    ordered: Float[Array, "component value"]
    bulk: Float[Array, "component chain half n"]
    folded: Float[Array, "component chain half n"]
    moments: tuple[tuple[Array, Array], tuple[Array, Array]]
    distances: Float[Array, "component value"]
    nearest: Float[Array, "component chain"]


def halves(x: Float[Array, "... draw"], least: int = 4) -> Float[Array, "... half n"]:
    """Cut each chain in two, without the middle one of an odd number of draws; in one if shorter than ``least``."""
    length, n = x.shape[-1], x.shape[-1] // 2
    if length < least:
        return x[..., None, :]
    if length % 2:
        return array_module().stack([x[..., :n], x[..., -n:]], axis=-2)
    return x.reshape(*x.shape[:-1], 2, n)


def sort(x: Float[Array, "component chain draw"]) -> Float[Array, "component value"]:
    return array_module().sort(x.reshape(len(x), -1))


def quantile(ordered: Float[Array, "component value"], probability: float | Array) -> Float[Array, " component"]:
    """The linearly interpolated quantile of sorted values, which is exact among ties."""
    xp, last = array_module(), ordered.shape[-1] - 1
    place = probability * last
    below = xp.floor(place).astype(int)
    low, high = ordered[:, below], ordered[:, xp.minimum(below + 1, last)]
    return low + (place - below) * (high - low)


def _score_of_rank(ranks: Any, count: int) -> Any:
    """Φ⁻¹((rank - 3/8) / (count + 1/4))."""
    return (jax.scipy if tracing() else scipy).special.ndtri((ranks - 0.375) / (count + 0.25))


@functools.lru_cache(maxsize=4)
def _score_table(count: int) -> np.ndarray:
    """The normal score of each rank, at twice the rank."""
    return _score_of_rank(np.arange(2 * count + 1) / 2, count)


def _sorted_scores(ordered: Float[Array, "component value"]) -> Any:
    """The normal scores of values that are in order. Equal values share the mean of their ranks."""
    count = ordered.shape[1]
    if tracing():
        below, up_to = (
            jax.vmap(lambda row, side=side: jnp.searchsorted(row, row, side))(ordered) for side in ("left", "right")
        )
        return _score_of_rank((below.astype(ordered.dtype) + up_to.astype(ordered.dtype) + 1) / 2, count)

    def at(doubled: np.ndarray) -> np.ndarray:
        return _score_table(count)[doubled] if count <= _MOST_PACKED else _score_of_rank(doubled / 2, count)

    scores, repeats = np.empty(ordered.shape, ordered.dtype), np.zeros(ordered.shape, bool)
    scores[:] = at(np.arange(2, 2 * count + 1, 2))
    np.equal(ordered[:, 1:], ordered[:, :-1], out=repeats[:, 1:])
    later = np.flatnonzero(repeats)
    starts = np.flatnonzero(np.diff(later, prepend=-1) != 1)
    first, lengths = later[starts] - 1, np.diff(starts, append=len(later))
    scores.ravel()[first] = shared = at(2 * (first % count + 1) + lengths)
    scores.ravel()[later] = np.repeat(shared, lengths)
    return scores


def _argsort(x: Float[Array, "component value"]) -> tuple[Any, Any]:
    """The flat positions that sort each row, and the sorted rows.

    NumPy sorts numbers three times as fast as it finds their order, so each position rides in its value's last bits.
    A row that this leaves out of order is sorted again.
    """
    xp, count = array_module(), x.shape[1]
    offsets = count * xp.arange(len(x))[:, None]
    if tracing() or count > _MOST_PACKED:
        order = xp.argsort(x) + offsets
        return order, x.take(order)
    bits, mask = np.asarray(x, np.float64).view(np.int64), (1 << (count - 1).bit_length()) - 1
    # Integers whose order is that of the floats.
    order = np.right_shift(bits, 63, order="C")
    order &= np.iinfo(np.int64).max
    order ^= bits
    order &= ~mask
    order |= np.arange(count)
    order.sort()
    order &= mask
    order += offsets
    ordered = x.take(order)
    # Two values lie about equally far from the median, so one pair is often the wrong way round.
    falls = np.flatnonzero(ordered.ravel()[1:] < ordered.ravel()[:-1])
    falls = falls[(falls + 1) % count > 0]
    pairs = falls[np.diff(falls, prepend=-2) > 1] + np.array([[0], [1]])
    for flat in (order.ravel(), ordered.ravel()):
        flat[pairs] = flat[pairs[::-1]]
    rows = np.union1d(falls // count, np.flatnonzero(np.isnan(ordered[:, 0])))
    if len(wrong := rows[~(ordered[rows, 1:] >= ordered[rows, :-1]).all(1)]):
        order[wrong] = np.argsort(x[wrong]) + offsets[wrong]
        ordered[wrong] = x.take(order[wrong])
    return order, ordered


def normal_scores(
    x: Float[Array, "component ..."],
) -> tuple[Float[Array, "component ..."], Float[Array, "component value"]]:
    """The normal score of each value within its component, and the sorted values."""
    order, ordered = _argsort(x.reshape(len(x), -1))
    scores: Any
    if tracing():
        scores = jnp.zeros(x.size, x.dtype).at[order.ravel()].set(_sorted_scores(ordered).ravel(), unique_indices=True)
    else:
        scores = np.empty(x.size, x.dtype)
        scores[order.ravel()] = _sorted_scores(ordered).ravel()
    return scores.reshape(x.shape), ordered


def rank(x: Float[Array, "component chain draw"], least: int = 4) -> Ranked:
    parts = halves(x, least)
    bulk, ordered = normal_scores(parts)
    middle = ordered.shape[1] - 1
    median = (ordered[:, middle // 2] + ordered[:, -(-middle // 2)]) / 2
    distance = array_module().abs(parts - median[:, None, None, None])
    folded, distances = normal_scores(distance)
    ordered = ordered if parts.size == x.size else sort(x)
    return Ranked(ordered, bulk, folded, (moments(bulk), moments(folded)), distances, distance.min((2, 3)))
