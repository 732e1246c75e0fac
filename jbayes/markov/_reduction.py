"""The stationary distribution by state reduction (Grassmann, Taksar and Heyman, 1985).

States are removed one at a time, and the paths through each are added to the chain on the others. Nothing is ever
subtracted, so every probability keeps its relative accuracy, however small it is and however slowly the chain mixes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import logsumexp

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

# The paths through this many states are added by one matrix product, which is three times as fast at 1,000 states.
_BLOCK = 32


def generator(matrix: Float[Array, "s s"]) -> Float[Array, "s s"]:
    """P - I, with the diagonal made from the other entries, which keep their digits when Pᵢᵢ is nearly 1."""
    moves = jnp.where(jnp.eye(len(matrix), dtype=bool), 0, matrix)
    return moves - jnp.diag(moves.sum(1))


def _remove_states(matrix: Float[Array, "s s"]) -> tuple[Float[Array, "s s"], Float[Array, " s"]]:
    """Remove k = 0, 1, ... by Pᵢⱼ += Pᵢₖ Pₖⱼ / eₖ for i, j > k, where eₖ = Σⱼ₌ₖ₊₁ Pₖⱼ.

    Returns Pᵢₖ at [k, i], and eₖ. Where eₖ = 0, state k is the last of a closed class. It is then given an exit to an
    added last state, so that the states which lead into the class are not taken for closed themselves.
    """
    states = len(matrix)
    block = min(_BLOCK, states)
    count = -(-states // block)
    index = jnp.arange(count * block + 1)
    sink = (index == index[-1]).astype(matrix.dtype)

    def remove_block(matrix: Array, first: Array) -> tuple[Array, tuple[Array, Array]]:
        def remove(panels: tuple[Array, Array], offset: Array) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
            rows, columns = panels
            out, into = (jnp.where(index > first + offset, panel[offset], 0) for panel in panels)
            escape = out.sum()
            out = jnp.where(escape == 0, sink, out / escape)
            rows += jnp.outer(lax.dynamic_slice_in_dim(into, first, block), out)
            columns += jnp.outer(lax.dynamic_slice_in_dim(out, first, block), into)
            return (rows, columns), (into, out, escape)

        panels = lax.dynamic_slice_in_dim(matrix, first, block), lax.dynamic_slice_in_dim(matrix, first, block, 1).T
        into, out, escape = lax.scan(remove, panels, jnp.arange(block))[1]
        return matrix + jnp.matmul(into.T, out, precision="highest"), (into, escape)

    into, escape = lax.scan(remove_block, jnp.pad(matrix, (0, len(index) - states)), block * jnp.arange(count))[1]
    return into.reshape(-1, len(index))[:states, :states], escape.ravel()[:states]


def log_stationary(matrix: Float[Array, "s s"]) -> tuple[Float[Array, " s"], Bool[Array, " s"]]:
    """A stationary distribution in logs, from πₖ eₖ = Σᵢ₌ₖ₊₁ πᵢ Pᵢₖ, and a mark on one state of each closed class."""
    into, escape = _remove_states(matrix)

    def restore(logs: Array, k: Array) -> tuple[Array, None]:
        value = jnp.where(escape[k] == 0, 0, logsumexp(logs + jnp.log(into[k])) - jnp.log(escape[k]))
        return logs.at[k].set(value), None

    logs = lax.scan(restore, jnp.full_like(escape, -jnp.inf), jnp.arange(len(matrix)), reverse=True)[0]
    return jax.nn.log_softmax(logs), escape == 0


@jax.custom_jvp
def solve_stationary(matrix: Float[Array, "s s"]) -> tuple[Float[Array, " s"], Float[Array, " s"]]:
    """The stationary distribution, NaN unless it is unique, and a 1 at one state of each closed class."""
    logs, closed = log_stationary(matrix)
    return jnp.where(closed.sum() == 1, jnp.exp(logs), jnp.nan), closed.astype(matrix.dtype)


@solve_stationary.defjvp
def _stationary_tangent(primals: tuple[Array], tangents: tuple[Array]) -> Any:
    """With G = P - I, πG = 0 and Σπ = 1 give dπ (c 1π - G) = π dG for any c > 0; c is taken on the scale of G."""
    probabilities, closed = solve_stationary(*primals)
    rates = generator(*primals)
    size = jnp.abs(rates).max()
    system = jnp.where(size > 0, size, 1) * probabilities - rates
    change = jnp.linalg.solve(system.T, probabilities @ generator(*tangents))
    return (probabilities, closed), (change, jnp.zeros_like(closed))
