"""A diagonal precision, which is what any other becomes along its eigenvectors."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp

from jbayes._core.records import record
from jbayes._linalg.precision import Elimination, Unfactored

if TYPE_CHECKING:
    from jaxtyping import Array


@record
class Diagonal(Unfactored):
    """``entries`` may have any shape. A draw is made entry by entry, so they may hold many chains side by side."""

    entries: Array

    def diagonal(self) -> Array:
        return self.entries

    def quadratic(self, vector: Array) -> Array:
        return jnp.sum(self.entries * vector**2)

    def scaled(self, columns: Array) -> Diagonal:
        return Diagonal(columns * self.entries * columns)

    def eliminate(self, shift: Array, noise: Array, differentiable: bool = False) -> Elimination:
        entries = self.entries
        return Elimination((shift + jnp.sqrt(entries) * noise) / entries, entries, jnp.sum(shift**2 / entries))
