"""Drawing from, and integrating over, a Gaussian given in canonical form, for many chains at once."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.scipy.linalg import solve_triangular

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# Above this size LAPACK, one matrix at a time, beats code that is vectorised across chains.
_LARGEST_VECTORIZED = 16


def eliminate(
    precision: Float[Array, "d d"], shift: Float[Array, " d"], noise: Float[Array, " d"]
) -> tuple[Float[Array, " d"], Float[Array, " d"], Float[Array, ""]]:
    """For Q = LLᵀ and b: the draw L⁻ᵀ(L⁻¹b + noise) from N(Q⁻¹b, Q⁻¹), the pivots Lᵢᵢ², and bᵀQ⁻¹b."""
    if len(shift) <= 1:
        pivots = precision.ravel()
        return (shift + jnp.sqrt(pivots) * noise) / pivots, pivots, jnp.sum(shift**2 / pivots)
    if len(shift) <= _LARGEST_VECTORIZED:
        return _written_out(precision, shift, noise)
    return eliminate_differentiably(precision, shift, noise)


def eliminate_differentiably(precision: Array, shift: Array, noise: Array) -> tuple[Array, Array, Array]:
    """:func:`eliminate`, with reverse-mode derivatives at any size."""
    if len(shift) <= 1:
        return eliminate(precision, shift, noise)
    factor = lax.linalg.cholesky(precision, symmetrize_input=False)
    white = solve_triangular(factor, shift, lower=True)
    return solve_triangular(factor, white + noise, lower=True, trans="T"), jnp.diagonal(factor) ** 2, white @ white


@custom_vmap
def _written_out(precision: Array, shift: Array, noise: Array) -> tuple[Array, Array, Array]:
    """Cholesky's method, written out. Any axes of chains are last. b is one more row, which ends as L⁻¹b."""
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


@_written_out.def_vmap
def _chains_last(count: int, batched: list[bool], *arrays: Array) -> tuple[Any, Any]:
    last = [
        jnp.moveaxis(array, 0, -1) if flag else jnp.broadcast_to(array[..., None], (*array.shape, count))
        for array, flag in zip(arrays, batched, strict=True)
    ]
    return tuple(jnp.moveaxis(result, -1, 0) for result in _written_out(*last)), (True, True, True)
