"""One pass of Cholesky's method over a dense matrix for each chain, unrolled if it is small."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jbayes._linalg.dense import Dense
from jbayes._linalg.diagonal import Diagonal
from jbayes._linalg.precision import Elimination

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# Above this size LAPACK, one matrix at a time, beats code that is vectorised across chains.
_LARGEST_VECTORIZED = 16


def eliminate(
    matrix: Float[Array, "d d"], shift: Float[Array, " d"], noise: Float[Array, " d"], differentiable: bool = False
) -> Elimination:
    """The unrolled code has its own rule for ``vmap``, through which no reverse-mode derivative passes."""
    if len(shift) <= 1:
        return Diagonal(matrix.ravel()).eliminate(shift, noise)
    if len(shift) <= _LARGEST_VECTORIZED and not differentiable:
        return Elimination(*_unrolled(matrix, shift, noise))
    precision = Dense.of(matrix, symmetrize=False)
    white = precision.whiten(shift)
    return Elimination(precision.unwhiten(white + noise), precision.pivots, white @ white)


@custom_vmap
def _unrolled(precision: Array, shift: Array, noise: Array) -> tuple[Array, Array, Array]:
    """Any axes of chains are last. b is one more row, which ends as L⁻¹b."""
    columns: list[Array] = []
    for k in range(len(shift)):
        column = jnp.concatenate([precision[k, k:], shift[k, None]])
        for j, earlier in enumerate(columns):
            column -= earlier[k - j :] * earlier[k - j]
        columns.append(column / jnp.sqrt(column[0]))
    draw: list[Array] = []
    for k, column in reversed(list(enumerate(columns))):
        draw.insert(0, (column[-1] + noise[k] - sum(column[j] * x for j, x in enumerate(draw, 1))) / column[0])
    squares: Any = sum(column[-1] ** 2 for column in columns)
    return jnp.stack(draw), jnp.stack([column[0] for column in columns]) ** 2, squares


@_unrolled.def_vmap
def _chains_last(count: int, batched: list[bool], *arrays: Array) -> tuple[Any, Any]:
    last = [
        jnp.moveaxis(array, 0, -1) if flag else jnp.broadcast_to(array[..., None], (*array.shape, count))
        for array, flag in zip(arrays, batched, strict=True)
    ]
    return tuple(jnp.moveaxis(result, -1, 0) for result in _unrolled(*last)), (True, True, True)
