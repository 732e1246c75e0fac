"""The summary of the rows that a stream has seen: adding to it, and the spectrum that follows from it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._core.precision import float_dtype
from jbayes._core.records import record
from jbayes._linalg.rows import RowSummary, center_rows, merge_summaries
from jbayes.regression._problem import Problem
from jbayes.regression._reduce import scatter_in_blocks
from jbayes.regression._spectrum import Design, Response, from_root, from_scatter

if TYPE_CHECKING:
    from jaxtyping import Array, Float


@record
class Seen:
    """The rows [φ(x), y] so far, measured from one of them so that a running mean loses no digits to their position.

    ``num_rows`` counts those of positive weight, and ``num_merges`` the times that rounding has touched the root.
    """

    origin: Float[Array, " m"]
    summary: RowSummary
    num_rows: Float[Array, ""]
    num_merges: Float[Array, ""]


def merge_seen(first: Seen, second: Seen) -> Seen:
    """Both sets of rows. The second's root may have any number of rows."""
    origin = jnp.where(first.summary.weight > 0, first.origin, second.origin)
    means = jnp.stack([part.summary.mean + (part.origin - origin) for part in (first, second)])
    weights = jnp.stack([first.summary.weight, second.summary.weight])
    summary = merge_summaries(weights, means, first.summary.root, second.summary.root)
    return Seen(origin, summary, first.num_rows + second.num_rows, first.num_merges + second.num_merges + 1)


def add_rows(seen: Seen, x: Array, y: Array, weights: Array | None) -> tuple[Seen, Array]:
    """The rows added, and whether they have spoilt a sound stream."""
    rows = jnp.column_stack([x, y])
    origin = rows[0 if weights is None else jnp.argmax(weights)]
    count = jnp.asarray(len(y) if weights is None else jnp.sum(weights > 0), y.dtype)
    merged = merge_seen(seen, Seen(origin, center_rows(rows - origin, weights), count, jnp.zeros_like(count)))
    return merged, jnp.isfinite(seen.summary.root).all() & ~jnp.isfinite(merged.summary.root).all()


def seen_by_gram(problem: Problem) -> Seen | None:
    """One concrete problem's rows from their Gram matrix, which is over twice as fast, or None if that loses digits."""
    scatter = jax.tree.map(np.asarray, scatter_in_blocks(problem))
    with np.errstate(all="ignore"):
        design, response, safe = from_scatter(scatter, True, True)
    if not safe:
        return None
    columns = design.root * design.scale
    root: Any = np.block([[columns, response.projection[:, None]], [0 * design.scale, np.sqrt(response.residual)]])
    count = float_dtype().type(len(problem.y) if problem.weights is None else np.count_nonzero(problem.weights))
    return Seen(scatter.mean, RowSummary(scatter.weight, 0 * scatter.mean, root), count, 0 * count)


def spectrum(seen: Seen, intercept: bool, standardize: bool, has_prior: bool) -> tuple[Design, Response, Array, Array]:
    """The spectrum, and stand-in rows [φ(x), y] with weights: pairs about the mean with the scatter of the real ones.

    For the prior, a row of zeros with a negligible weight stands in for no rows.
    """
    weight, mean, root = seen.summary
    empty, negligible = has_prior & (weight == 0), jnp.finfo(mean.dtype).eps ** 2
    weight, mean = jnp.where(empty, negligible, weight), jnp.where(empty, 0, seen.origin + mean)
    design, response = from_root(RowSummary(weight, mean, root), seen.num_rows, seen.num_merges, intercept, standardize)
    rows = mean + jnp.sqrt(len(root) / weight) * jnp.concatenate([root, -root])
    return design, response, rows, jnp.full(len(rows), weight / len(rows))
