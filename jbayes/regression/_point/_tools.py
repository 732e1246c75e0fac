"""What the solvers share: implicit derivatives, and factors of a design."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import jax.numpy as jnp
from jax import lax

from jbayes._backend import in_small_batches
from jbayes._linalg import Dense
from jbayes._linalg.rows import triangular_root

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

T = TypeVar("T")

triangle_of = in_small_batches(triangular_root)


def epsilon(array: Any) -> float:
    return float(jnp.finfo(array.dtype).eps)


def nonzero(value: Array) -> Array:
    """``value``, with 1 in place of 0, to divide by."""
    return jnp.where(value == 0, 1, value)


def implicit(equations: Callable[[T], T], solution: T, solve: Callable[[T], T]) -> T:
    """``solution``, with the derivatives that ``equations(solution) = 0`` implies, of any order.

    The equations' Jacobian is symmetric and ``solve`` applies its inverse. It runs only if a derivative is taken.
    """

    def tangent(jacobian: Callable[[T], T], right: T) -> T:
        return lax.custom_linear_solve(jacobian, right, lambda _, value: solve(value), symmetric=True)

    return lax.custom_root(equations, lax.stop_gradient(solution), lambda _, value: value, tangent)


@in_small_batches
def solve_gram(triangle: Float[Array, "m m"], right: Array) -> Array:
    """(TᵀT)⁻¹ right, for an upper triangular T."""
    return Dense.of_root(triangle).solve(right.T).T


def masked_triangle(rows: Float[Array, "n m"], keep: Bool[Array, " m"]) -> Float[Array, "m m"]:
    """The triangular root of the kept columns, with rows and columns of the identity for the others."""
    return triangle_of(jnp.concatenate([jnp.where(keep, rows, 0), jnp.diag((~keep).astype(rows.dtype))]))


def independent_columns(
    rows: Float[Array, "n m"], size: Float[Array, " m"], rank: Array | int
) -> tuple[Bool[Array, " m"], Float[Array, "m m"]]:
    """Which columns are not combinations of earlier ones, and their :func:`masked_triangle`.

    ``size`` is each column's norm before it was centred, which sets its rounding error, and ``rank`` is an upper bound.
    Column j is dependent if errors of that order could cancel what the earlier columns leave of it.
    """
    keep = (rows != 0).any(0)
    root = masked_triangle(rows, keep)

    def doubtful(keep: Array, triangle: Array) -> Array:
        # A zero pivot must not spread NaN to the columns before it.
        singular = jnp.diag(triangle) == 0
        inverse = in_small_batches(lambda upper: Dense.of_root(upper).inverse_root().T)(triangle + jnp.diag(singular))
        error = jnp.linalg.norm(size[:, None] * inverse, axis=0)
        return keep & (singular | ~(32 * epsilon(rows) * error < 1) | (jnp.cumsum(keep) > rank))

    def drop(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        keep, _, bad = state
        # The factor means nothing beyond the first dependent column, so they go one at a time.
        first = jnp.argmax(bad)
        index = jnp.arange(len(keep))
        keep &= jnp.where(jnp.cumsum(keep)[first] > rank, index < first, index != first)
        triangle = masked_triangle(root, keep)
        return keep, triangle, doubtful(keep, triangle)

    return lax.while_loop(lambda state: state[2].any(), drop, (keep, root, doubtful(keep, root)))[:2]
