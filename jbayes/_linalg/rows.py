"""Summaries of the rows of a matrix that merge without loss: the sufficient statistics of Gaussian models."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp

from jbayes._core.records import record

if TYPE_CHECKING:
    from jaxtyping import Array, Float


@record
class RowSummary:
    """The total weight, the weighted mean, and a root R of the scatter: RᵀR = Σₙ wₙ(xₙ - mean)(xₙ - mean)ᵀ.

    A root keeps twice the digits of the scatter itself.
    """

    weight: Float[Array, ""]
    mean: Float[Array, " m"]
    root: Float[Array, "m m"]


def center_rows(
    rows: Float[Array, "n m"], weights: Float[Array, " n"] | None
) -> tuple[Float[Array, ""], Float[Array, " m"], Float[Array, "n m"]]:
    """The total weight, the weighted mean, and the rows √wₙ(xₙ - mean). A constant column becomes exactly 0."""
    if len(rows) == 0:
        return jnp.zeros((), rows.dtype), jnp.zeros(rows.shape[1:], rows.dtype), rows
    if weights is None:
        shifted = rows - rows[0]
        offset = shifted.mean(0)
        return jnp.asarray(len(rows), rows.dtype), rows[0] + offset, shifted - offset
    total = weights.sum()
    origin = rows[jnp.argmax(weights)]
    shifted = rows - origin
    offset = (weights[:, None] * shifted).sum(0) / jnp.where(total > 0, total, 1)
    return total, origin + offset, safe_sqrt(weights)[:, None] * (shifted - offset)


def safe_sqrt(value: Array) -> Array:
    """The square root, with derivative 0 rather than ∞ at 0."""
    return jnp.where(value == 0, 0, jnp.sqrt(jnp.where(value == 0, 1, value)))


def triangular_root(rows: Float[Array, "n m"]) -> Float[Array, "m m"]:
    """An upper triangular R with RᵀR = rowsᵀ rows."""
    missing = max(0, rows.shape[1] - rows.shape[0])
    return jnp.linalg.qr(jnp.pad(rows, ((0, missing), (0, 0))), mode="r")


def summarize_rows(rows: Float[Array, "n m"], weights: Float[Array, " n"] | None = None) -> RowSummary:
    weight, mean, centered = center_rows(rows, weights)
    return RowSummary(weight, mean, triangular_root(centered))


def merge_summaries(parts: RowSummary) -> RowSummary:
    """The summary of all the rows behind ``parts``, which has a leading axis over the parts."""
    weight, mean, between = center_rows(parts.mean, parts.weight)
    return RowSummary(weight, mean, triangular_root(jnp.concatenate([parts.root.reshape(-1, mean.size), between])))
