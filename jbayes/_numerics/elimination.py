"""Drawing from, and integrating over, a Gaussian given in canonical form, for many chains at once."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.scipy.linalg import solve_triangular

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# Above this size LAPACK, one matrix at a time, beats a loop that is vectorised across chains.
_LARGEST_VECTORIZED = 16


def eliminate(
    precision: Float[Array, "d d"], shift: Float[Array, " d"], noise: Float[Array, " d"]
) -> tuple[Float[Array, " d"], Float[Array, " d"], Float[Array, ""]]:
    """For Q = LLᵀ and b: the draw L⁻ᵀ(L⁻¹b + noise) from N(Q⁻¹b, Q⁻¹), the pivots Lᵢᵢ², and bᵀQ⁻¹b."""
    if len(shift) <= 1:
        pivots = precision.ravel()
        return (shift + jnp.sqrt(pivots) * noise) / pivots, pivots, jnp.sum(shift**2 / pivots)
    if len(shift) <= _LARGEST_VECTORIZED:
        return _gauss_jordan(precision, shift, noise)
    factor = lax.linalg.cholesky(precision, symmetrize_input=False)
    white = solve_triangular(factor, shift, lower=True)
    return solve_triangular(factor, white + noise, lower=True, trans="T"), jnp.diagonal(factor) ** 2, white @ white


@custom_vmap
def _gauss_jordan(precision: Array, shift: Array, noise: Array) -> tuple[Array, Array, Array]:
    """Any axes of chains are last. A row's noise reaches only the rows above it, as in back substitution."""
    rows = jnp.arange(len(shift)).reshape(-1, *[1] * (shift.ndim - 1))

    def sweep(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        matrix, right, pivots, square = carry
        # Without the barrier these slices would fuse into the update, and the whole matrix would be copied for it.
        row, column, top = lax.optimization_barrier((matrix[index], matrix[:, index], right[index]))
        pivot = row[index]
        multiples = jnp.where(rows == index, 0, column) / pivot
        noisy = top + jnp.sqrt(pivot) * noise[index]
        right = jnp.where(rows == index, noisy, right - multiples * jnp.where(rows < index, noisy, top))
        pivots = jnp.where(rows == index, pivot, pivots)
        return matrix - multiples[:, None] * row, right, pivots, square + top * top / pivot

    carry = precision, shift, jnp.zeros_like(shift), jnp.zeros_like(shift[0])
    _, right, pivots, square = lax.fori_loop(0, len(shift), sweep, carry)
    return right / pivots, pivots, square


@_gauss_jordan.def_vmap
def _chains_last(count: int, batched: list[bool], *arrays: Array) -> tuple[Any, Any]:
    last = [
        jnp.moveaxis(array, 0, -1) if flag else jnp.broadcast_to(array[..., None], (*array.shape, count))
        for array, flag in zip(arrays, batched, strict=True)
    ]
    return tuple(jnp.moveaxis(result, -1, 0) for result in _gauss_jordan(*last)), (True, True, True)
