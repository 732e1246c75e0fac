"""The one step that sorts. Eager calls on a CPU use NumPy's sort, which is many times faster than XLA's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._numerics.precision import array_module, tracing
from jbayes._numerics.records import record

if TYPE_CHECKING:
    from jaxtyping import Array, Float


@record
class Ranked:
    """Draws, with whichever of their sorted values, ranks, and ranks of distance from the median were asked for."""

    values: Float[Array, "component chain draw"]
    ordered: Float[Array, "component value"]
    bulk: Float[Array, "component chain half n"]
    folded: Float[Array, "component chain half n"]


def halves(x: Float[Array, "... draw"], least: int = 4) -> Float[Array, "... half n"]:
    """Cut each chain in two, without the middle one of an odd number of draws; in one if shorter than ``least``."""
    length, n = x.shape[-1], x.shape[-1] // 2
    if length < least:
        return x[..., None, :]
    if length % 2:
        return array_module().stack([x[..., :n], x[..., -n:]], axis=-2)
    return x.reshape(*x.shape[:-1], 2, n)


def quantile(ordered: Float[Array, "component value"], probability: float | Array) -> Float[Array, " component"]:
    """The linearly interpolated quantile of sorted values, which is exact among ties."""
    xp, last = array_module(), ordered.shape[-1] - 1
    place = probability * last
    below = xp.floor(place).astype(int)
    low, high = ordered[:, below], ordered[:, xp.minimum(below + 1, last)]
    return low + (place - below) * (high - low)


def sorted_ranks(ordered: Float[Array, "component value"]) -> Any:
    """The ranks, from 1, of values that are in order. Equal values share the mean of their ranks."""
    if tracing():
        below, up_to = (
            jax.vmap(lambda row, side=side: jnp.searchsorted(row, row, side))(ordered) for side in ("left", "right")
        )
        return (below.astype(ordered.dtype) + up_to.astype(ordered.dtype) + 1) / 2
    ranks = np.tile(np.arange(1, ordered.shape[1] + 1, dtype=ordered.dtype), len(ordered))
    repeats = np.zeros(ordered.shape, bool)
    np.equal(ordered[:, 1:], ordered[:, :-1], out=repeats[:, 1:])
    first, last = np.flatnonzero(np.diff(repeats.ravel(), append=False)).reshape(-1, 2).T
    ranks[first] += (last - first) / 2
    ranks[repeats.ravel()] = np.repeat(ranks[first], last - first)
    return ranks.reshape(ordered.shape)


def _ranks(x: Float[Array, "component ..."]) -> tuple[Float[Array, "component ..."], Float[Array, "component value"]]:
    """The rank of each value within its component, and the sorted values."""
    xp, flat = array_module(), x.reshape(len(x), -1)
    order = (xp.argsort(flat) + flat.shape[1] * xp.arange(len(x))[:, None]).ravel()
    ordered = flat.take(order).reshape(flat.shape)
    ranks: Any
    if tracing():
        ranks = jnp.zeros(x.size, x.dtype).at[order].set(sorted_ranks(ordered).ravel(), unique_indices=True)
    else:
        ranks = np.empty(x.size, x.dtype)
        ranks[order] = sorted_ranks(ordered).ravel()
    return ranks.reshape(x.shape), ordered


def rank(x: Float[Array, "component chain draw"], needs: tuple[str, ...], least: int = 4) -> Ranked:
    """Fill the fields named in ``needs``. Ranks are of the :func:`halves`."""
    xp, parts = array_module(), halves(x, least)
    ordered = bulk = folded = None
    if "bulk" in needs:
        bulk, ordered = _ranks(parts)
        if "folded" in needs:
            middle = ordered.shape[1] - 1
            median = (ordered[:, middle // 2] + ordered[:, -(-middle // 2)]) / 2
            folded, _ = _ranks(xp.abs(parts - median[:, None, None, None]))
    if "ordered" not in needs:
        ordered = None
    elif ordered is None or parts.size != x.size:
        ordered = xp.sort(x.reshape(len(x), -1))
    return Ranked(x, ordered, bulk, folded)  # type: ignore[arg-type]
