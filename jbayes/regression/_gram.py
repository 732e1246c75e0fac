"""The spectrum from the Gram matrix: the fast route, which halves the digits and so says where it is safe.

These functions take leading batch axes, and run in NumPy on a CPU and under ``jit`` elsewhere. They have no
derivatives.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jbayes._core.precision import array_module, tracing
from jbayes._core.records import record
from jbayes.regression._problem import column_scales
from jbayes.regression._spectrum import Design, Response

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

# OpenBLAS keeps a product of this many multiplications on the calling thread. Its own threads would compete with ours.
_TILE_WORK = 1 << 18
_TILE_WIDTH = 24
_LEAST_HEIGHT = 48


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
        lower[..., own, before] = (tiles[..., own].mT @ tiles[..., before]).sum(-3) + rest[..., own].mT @ rest[
            ..., before
        ]
    return np.tril(lower) + np.tril(lower, -1).mT


def merge_scatters(parts: Scatter) -> Scatter:
    between = scatter_of(parts.mean[:, :-1], parts.mean[:, -1], parts.weight)
    return Scatter(between.weight, between.mean, between.products + parts.products.sum(0))


def from_scatter(scatter: Scatter, intercept: bool, standardize: bool) -> tuple[Design, Response, Bool[Array, "*b"]]:
    """The spectrum from the eigenvalues of ΦᵀΦ, and whether it can be trusted."""
    xp, limits = array_module(), jnp.finfo(scatter.mean.dtype)
    weight, mean, products = scatter.weight[..., None], scatter.mean, scatter.products
    variance = products.diagonal(0, -2, -1) / weight
    scale, varies = column_scales(mean[..., :-1], variance[..., :-1], standardize)
    always = xp.ones_like(weight)
    kept, inverse = xp.concatenate([varies, always], -1), xp.concatenate([1 / scale, always], -1)
    products = products * _outer(kept * inverse)
    if not intercept:
        products += weight[..., None] * _outer(mean * inverse)
    finite = xp.isfinite(products).all((-2, -1))
    gram, cross, total = products[..., :-1, :-1], products[..., -1:, :-1], products[..., -1, -1]
    eigenvalues, rotation = xp.linalg.eigh(xp.where(finite[..., None, None], gram, 0))
    live = xp.arange(gram.shape[-1]) >= (gram.diagonal(0, -2, -1) == 0).sum(-1, keepdims=True)
    divisor = xp.where(live, eigenvalues, xp.inf)
    projection = (cross @ rotation)[..., 0, :] / xp.sqrt(divisor)
    residual = total - (projection**2).sum(-1)

    largest = eigenvalues[..., -1]
    conditioned = divisor.min(-1) > limits.eps**0.375 * largest
    # Rounding in the residual reaches the log evidence multiplied by N / 2.
    subtracted = total + largest * (projection**2 / divisor).sum(-1)
    rounding = xp.sqrt(limits.eps * scatter.weight) * subtracted
    safe = finite & conditioned & (residual > rounding + scatter.weight * (64 * limits.eps * mean[..., -1]) ** 2)
    # The squares of tiny values underflow, which a column that is constant at an ordinary size cannot be mistaken for.
    safe &= (variance + (limits.eps * mean) ** 2 > limits.tiny / limits.eps**2).all(-1)
    offset = mean * intercept
    design = Design(scatter.weight, offset[..., :-1], scale, rotation, xp.where(live, eigenvalues, 0), intercept)
    return design, Response(offset[..., -1], projection, residual), safe


def _outer(vector: Array) -> Array:
    return vector[..., :, None] * vector[..., None, :]
