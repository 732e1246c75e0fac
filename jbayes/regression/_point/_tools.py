"""What the solvers share: control flow that survives ``vmap``, implicit derivatives, and factors of a design."""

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


def only_if(needed: Array, compute: Callable[[], T], otherwise: T) -> T:
    """Like ``lax.cond``, but under ``vmap`` it still skips ``compute`` when no problem needs it."""
    return lax.while_loop(lambda state: state[0], lambda _: (jnp.bool_(False), compute()), (needed, otherwise))[1]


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


@in_small_batches
def invert_triangle(triangle: Float[Array, "m m"]) -> Float[Array, "m m"]:
    return Dense.of_root(triangle).inverse_root().T


def masked_triangle(rows: Float[Array, "n m"], keep: Bool[Array, " m"]) -> Float[Array, "m m"]:
    """The triangular root of the kept columns, with rows and columns of the identity for the others."""
    return triangle_of(jnp.concatenate([jnp.where(keep, rows, 0), jnp.diag((~keep).astype(rows.dtype))]))


def _gram_of(rows: Float[Array, "n m"]) -> Float[Array, "m m"]:
    """rowsᵀ rows. XLA's CPU product is twice as fast along the last axis, and would fold a bare transpose away."""
    columns = lax.optimization_barrier(rows.T)
    return columns @ columns.T


def reduce_rows(
    rows: Float[Array, "n m"], target: Float[Array, " n"]
) -> tuple[Float[Array, "k m"], Float[Array, " k"]]:
    """R and z with at most m rows, such that ‖z - Rb‖² and ‖target - rows b‖² differ by a constant.

    The Gram matrix is several times faster than QR but squares the condition number, so it serves only where that
    costs under a third of the digits.
    """
    if rows.shape[0] <= rows.shape[1]:
        return rows, target
    gram = _gram_of(rows)
    squares = jnp.diag(gram)
    root = in_small_batches(jnp.linalg.cholesky)(gram + jnp.diag(squares == 0)).T
    inverse = invert_triangle(root)
    inflation = jnp.max(squares * (inverse**2).sum(1), initial=0)

    def orthogonal() -> tuple[Array, Array]:
        q, r = in_small_batches(jnp.linalg.qr)(rows)
        return r, target @ q

    fast = jnp.where(squares == 0, 0, root), (target @ rows) @ inverse
    return only_if(~(inflation < epsilon(rows) ** -0.3), orthogonal, fast)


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
        error = jnp.linalg.norm(size[:, None] * invert_triangle(triangle + jnp.diag(singular)), axis=0)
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
