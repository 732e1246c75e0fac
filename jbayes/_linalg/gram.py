"""The scatter of rows as a Gram matrix, which on tall data is 4 to 6 times faster than QR and has half its digits.

These functions take leading batch axes, and run in NumPy on a CPU and under ``jit`` elsewhere. They have no
derivatives.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jbayes._core.precision import array_module, tracing
from jbayes._core.records import record

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# OpenBLAS keeps a product of this many multiplications on the calling thread. Its own threads would compete with ours.
_TILE_WORK = 1 << 18
# A tile has this many columns. With fewer rows than the least height, the tiles would be too many to pay.
_TILE_WIDTH, _LEAST_HEIGHT = 24, 48


@record
class Scatter:
    """The total weight, the means, and the centred cross products of the columns of x and, last, y."""

    weight: Float[Array, "*batch"]
    mean: Float[Array, "*batch m+1"]
    products: Float[Array, "*batch m+1 m+1"]


def scatter_of(x: Float[Array, "*b n m"], y: Float[Array, "*b n"], weights: Float[Array, "*b n"] | None) -> Scatter:
    """Centring starts from one of the rows, so a constant column becomes exactly 0."""
    xp = array_module()
    rows = _side_by_side(x, y)
    repeats = (xp.ones_like(y) if weights is None else weights)[..., None, :]
    total = repeats.sum(-1, keepdims=True)
    origin = rows[..., :1, :].copy() if weights is None else xp.take_along_axis(rows, repeats.argmax(-1)[..., None], -2)
    rows -= origin
    offset = repeats @ rows / xp.where(total > 0, total, 1)
    rows -= offset
    if weights is not None:
        rows *= xp.sqrt(weights)[..., None]
    return Scatter(total[..., 0, 0], (origin + offset)[..., 0, :], _cross_products(rows))


def _side_by_side(x: Float[Array, "*b n m"], y: Float[Array, "*b n"]) -> Any:
    """A copy with y as the last column. On the host it is stored by columns, which gives NumPy long inner loops."""
    if tracing():
        return jnp.concatenate([x, y[..., None]], axis=-1)
    *batch, count, width = x.shape
    return np.concatenate([x, y[..., None]], axis=-1, out=np.empty((*batch, width + 1, count), y.dtype).mT)


def _cross_products(rows: Float[Array, "*b n m"]) -> Float[Array, "*b m m"]:
    """rowsᵀ rows. On the host, tall rows go through in tiles too small for BLAS to start threads of its own."""
    *batch, count, width = rows.shape
    height = _TILE_WORK // (_TILE_WIDTH * width)
    if tracing() or height < _LEAST_HEIGHT or count * width**2 <= _TILE_WORK or count < height:
        return rows.mT @ rows
    tiles, rest = rows[..., count % height :, :].reshape(*batch, -1, height, width), rows[..., : count % height, :]
    lower: Any = np.zeros((*batch, width, width), rows.dtype)
    for start in range(0, width, _TILE_WIDTH):
        own, before = slice(start, start + _TILE_WIDTH), slice(start + _TILE_WIDTH)
        lower[..., own, before] = (tiles[..., own].mT @ tiles[..., before]).sum(-3)
        lower[..., own, before] += rest[..., own].mT @ rest[..., before]
    return np.tril(lower) + np.tril(lower, -1).mT


def merge_scatters(parts: Scatter) -> Scatter:
    between = scatter_of(parts.mean[:, :-1], parts.mean[:, -1], parts.weight)
    return Scatter(between.weight, between.mean, between.products + parts.products.sum(0))
