"""The sweep operator (Goodnight, 1979): how a fit changes when a column enters, leaves or is penalised, in O(M²).

A tableau starts as [Φ y]ᵀ[Φ y]. With some columns in, it holds -S for those, their coefficients in the last row, and
the misfit in the corner, where S = (ΦᵀΦ + diag(1/t))⁻¹. A column's ratio t is 0 if it is out, and ∞ if it is free.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp

if TYPE_CHECKING:
    from jaxtyping import Array, Float


def leverages(tableau: Float[Array, "m+1 m+1"], ratios: Float[Array, " m"]) -> tuple[Array, Array]:
    """For each column, s = φᵀC⁻¹φ and q = φᵀC⁻¹y, where C = I + Σ t φφᵀ runs over the other columns."""
    diagonal, cross, inside = jnp.diagonal(tableau)[:-1], tableau[-1, :-1], ratios > 0
    return jnp.where(inside, -1 / diagonal - 1 / ratios, diagonal), jnp.where(inside, -cross / diagonal, cross)


def reweigh(tableau: Float[Array, "m+1 m+1"], column: Array, old: Array, new: Array) -> Float[Array, "m+1 m+1"]:
    """The tableau once a column's ratio has gone from ``old`` to ``new``."""
    row = tableau[column]
    own = row[column]
    s, vector = jnp.where(old > 0, -1 / own - 1 / old, own), jnp.where(old > 0, -row / own, row)
    before, after = jnp.where(old > 0, -own, 0), jnp.where(new > 0, 1 / (s + 1 / new), 0)
    here = jnp.arange(len(row)) == column
    row = jnp.where(new > 0, jnp.where(here, -1, vector) * after, jnp.where(here, s, vector))
    rest = tableau + (before - after) * vector * vector[:, None]
    return jnp.where(here, row[:, None], jnp.where(here[:, None], row, rest))
