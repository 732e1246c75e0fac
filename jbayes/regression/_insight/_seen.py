"""The summary of the rows that a stream has seen: adding to it, and the spectrum that follows from it."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._backend import in_small_batches
from jbayes._core.precision import float_dtype
from jbayes._core.records import record
from jbayes._core.slopes import with_slope
from jbayes._linalg.rows import RowSummary, center_rows
from jbayes.regression import _fit, _gram, _spectrum
from jbayes.regression._fit import Fit
from jbayes.regression._problem import Problem
from jbayes.regression._reduce import scatter_in_blocks
from jbayes.regression._spectrum import Design, Factors, Response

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


def _compress(rows: Float[Array, "n m"]) -> Float[Array, "m m"]:
    """R from rows = QR. Only RᵀR matters, so Qᵀd(rows) serves as its first derivative, and exists at any rank."""
    q, r = in_small_batches(jnp.linalg.qr)(lax.stop_gradient(rows))
    return with_slope(r, q.T @ rows)


def merge_seen(first: Seen, second: Seen) -> Seen:
    """Both sets of rows. The second's root may have any number of rows."""
    origin = jnp.where(first.summary.weight > 0, first.origin, second.origin)
    means = jnp.stack([part.summary.mean + (part.origin - origin) for part in (first, second)])
    weight, mean, between = center_rows(means, jnp.stack([first.summary.weight, second.summary.weight]))
    root = _compress(jnp.concatenate([first.summary.root, second.summary.root, between]))
    counts = first.num_rows + second.num_rows, first.num_merges + second.num_merges + 1
    return Seen(origin, RowSummary(weight, mean, root), *counts)


def add_rows(seen: Seen, x: Array, y: Array, weights: Array | None) -> tuple[Seen, Array]:
    """The rows added, and whether they have spoilt a sound stream."""
    rows = jnp.column_stack([x, y])
    origin = rows[0 if weights is None else jnp.argmax(weights)]
    count = jnp.asarray(len(y) if weights is None else jnp.sum(weights > 0), y.dtype)
    merged = merge_seen(
        seen, Seen(origin, RowSummary(*center_rows(rows - origin, weights)), count, jnp.zeros_like(count))
    )
    return merged, jnp.isfinite(seen.summary.root).all() & ~jnp.isfinite(merged.summary.root).all()


def seen_by_gram(problem: Problem) -> Seen | None:
    """One concrete problem's rows from their Gram matrix, which is many times faster, or None if that loses digits."""
    scatter = jax.tree.map(np.asarray, scatter_in_blocks(problem))
    with np.errstate(all="ignore"):
        design, response, safe = _gram.from_scatter(scatter, True, True)
    if not safe:
        return None
    columns = np.sqrt(design.eigenvalues)[:, None] * design.rotation.T * design.scale
    root: Any = np.block([[columns, response.projection[:, None]], [0 * design.scale, np.sqrt(response.residual)]])
    count = float_dtype().type(len(problem.y) if problem.weights is None else np.count_nonzero(problem.weights))
    return Seen(scatter.mean, RowSummary(scatter.weight, 0 * scatter.mean, root), count, 0 * count)


def _moments(seen: Seen, has_prior: bool) -> tuple[Array, Array, Array]:
    """The weight, mean and root. For the prior, a row of zeros with a negligible weight stands in for no rows."""
    weight, mean = seen.summary.weight, seen.origin + seen.summary.mean
    empty = has_prior & (weight == 0)
    return jnp.where(empty, jnp.finfo(mean.dtype).eps ** 2, weight), jnp.where(empty, 0, mean), seen.summary.root


def _spectrum_of(
    weight: Array, mean: Array, root: Array, num_rows: Array, num_merges: Array, intercept: bool, standardize: bool
) -> tuple[Design, Response]:
    factors = _spectrum.decompose((weight, mean[:-1], root[:, :-1]), num_rows, intercept, standardize)
    # Each merge rounds the root anew. That gives dependent columns an eigenvalue, and an exact fit a residual.
    rounding = num_merges * (4 * jnp.finfo(root.dtype).eps) ** 2
    factors = _without_rounding(factors, rounding)
    response = _spectrum.project(factors, (weight, mean[-1:], root[:, -1:]))
    exact = response.residual <= rounding * response.total
    return factors.design, dataclasses.replace(response, residual=jnp.where(exact, 0, response.residual))


def _without_rounding(factors: Factors, rounding: Array) -> Factors:
    """Drop each direction that errors of this relative variance in the columns could have made."""
    design, shares = factors.design, factors.design.rotation**2
    lost = design.eigenvalues <= rounding * (shares @ design.eigenvalues) @ shares
    saturated = factors.saturated & ~(lost & (design.eigenvalues > 0)).any()
    design = dataclasses.replace(design, eigenvalues=jnp.where(lost, 0, design.eigenvalues))
    return dataclasses.replace(factors, design=design, left=jnp.where(lost, 0, factors.left), saturated=saturated)


def spectrum(seen: Seen, intercept: bool, standardize: bool, has_prior: bool) -> tuple[Design, Response]:
    solve = in_small_batches(functools.partial(_spectrum_of, intercept=intercept, standardize=standardize))
    return solve(*_moments(seen, has_prior), seen.num_rows, seen.num_merges)


def fit_differentiably(
    seen: Seen, alpha: Any, beta: Any, optimizer: Any, intercept: bool, standardize: bool, has_prior: bool
) -> tuple[Fit, Design]:
    """The fit to stand-in rows, in pairs about the mean, that have the weight and the scatter of the real ones."""
    weight, mean, root = _moments(seen, has_prior)
    design, response = _spectrum_of(weight, mean, root, seen.num_rows, seen.num_merges, intercept, standardize)
    rows = mean + jnp.sqrt(len(root) / weight) * jnp.concatenate([root, -root])
    data = rows[:, :-1], rows[:, -1], jnp.full(len(rows), weight / len(rows))
    return _fit._solve_differentiably(design, response, alpha, beta, *data, optimizer, standardize)
