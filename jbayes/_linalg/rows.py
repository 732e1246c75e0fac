"""Summaries of the rows of a matrix that merge without loss: the sufficient statistics of Gaussian models."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from jbayes._backend.cpu.lapack import in_small_batches

if TYPE_CHECKING:
    from jaxtyping import Array, Float


class RowSummary(NamedTuple):
    """The total weight, the weighted mean, and a root R of the scatter: RᵀR = Σₙ wₙ(xₙ - mean)(xₙ - mean)ᵀ.

    A root keeps twice the digits of the scatter itself. It may have any number of rows.
    """

    weight: Float[Array, ""]
    mean: Float[Array, " m"]
    root: Float[Array, "n m"]

    def rows(self, centered: bool) -> Float[Array, "k m"]:
        """A root of the scatter about the mean, or else about 0, which takes one more row."""
        return self.root if centered else jnp.concatenate([self.root, jnp.sqrt(self.weight) * self.mean[None]])


def center_rows(rows: Float[Array, "n m"], weights: Float[Array, " n"] | None) -> RowSummary:
    """The summary whose root is the rows √wₙ(xₙ - mean). A constant column becomes exactly 0."""
    if len(rows) == 0:
        return RowSummary(jnp.zeros((), rows.dtype), jnp.zeros(rows.shape[1:], rows.dtype), rows)
    if weights is None:
        shifted = rows - rows[0]
        offset = shifted.mean(0)
        return RowSummary(jnp.asarray(len(rows), rows.dtype), rows[0] + offset, shifted - offset)
    total = weights.sum()
    origin = rows[jnp.argmax(weights)]
    shifted = rows - origin
    offset = (weights[:, None] * shifted).sum(0) / jnp.where(total > 0, total, 1)
    return RowSummary(total, origin + offset, safe_sqrt(weights)[:, None] * (shifted - offset))


def safe_sqrt(value: Array) -> Array:
    """The square root, with derivative 0 rather than ∞ at 0."""
    return jnp.where(value == 0, 0, jnp.sqrt(jnp.where(value == 0, 1, value)))


def triangular_root(rows: Float[Array, "n m"]) -> Float[Array, "m m"]:
    """An upper triangular R with RᵀR = rowsᵀ rows."""
    return jnp.linalg.qr(_tall(rows), mode="r")


def _tall(rows: Float[Array, "n m"]) -> Float[Array, "k m"]:
    return jnp.pad(rows, ((0, max(0, rows.shape[1] - len(rows))), (0, 0)))


@jax.custom_jvp
def compress_rows(rows: Float[Array, "n m"]) -> Float[Array, "m m"]:
    """:func:`triangular_root` with a derivative at any rank, for an R that is used only through RᵀR."""
    return in_small_batches(triangular_root)(rows)


@compress_rows.defjvp
def _compressed_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The triangular factor has no derivative at deficient rank. Qᵀ d(rows) gives RᵀR the right one."""
    q, root = jnp.linalg.qr(_tall(*primals))
    return root, q.T @ _tall(*tangents)


def merge_summaries(weights: Float[Array, " part"], means: Float[Array, "part m"], *roots: Array) -> RowSummary:
    """The summary of all the rows behind some parts. ``roots`` hold the rows of the parts' roots, in any grouping."""
    weight, mean, between = center_rows(means, weights)
    return RowSummary(weight, mean, compress_rows(jnp.concatenate([*roots, between])))
