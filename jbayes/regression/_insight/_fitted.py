"""Reading a fit, and meeting it again with the data that it does not keep.

Values come from a singular value decomposition, which keeps its digits and its limits at α = ∞ and β = ∞ but has no
derivative. Derivatives come from the textbook formulas, through ``with_slope``.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jbayes._backend import in_small_batches
from jbayes._core.inputs import as_float, describe_indices, warn
from jbayes._core.lazy import in_scope
from jbayes._core.precision import float_dtype, tracing
from jbayes._linalg.rows import RowSummary, center_rows, safe_sqrt
from jbayes.errors import DataError, FitWarning
from jbayes.regression._fit import Fit
from jbayes.regression._posterior import Conditional
from jbayes.regression._problem import Problem, as_problem
from jbayes.regression._spectrum import Design, Factors, decompose

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float


def as_fit(fit: Any) -> tuple[Fit, float]:
    """The fit in the precision of the current scope, and the rounding unit of the coarser of that and its own."""
    if not isinstance(fit, Fit):
        raise DataError(
            f"fit must be a result of jb.regression.fit, which has one alpha and one beta, not {type(fit).__name__}."
        )
    eps = float(max(np.finfo(fit.coef.dtype).eps, np.finfo(float_dtype()).eps))
    return fit if fit.coef.dtype == float_dtype() else in_scope(fit), eps


def as_training_problem(fit: Fit, x: Any, y: Any, weights: Any) -> Problem:
    """The checked data, with the fit's basis applied. Where only x matters, ``y`` is ``None``."""
    inputs = as_float("x", x)
    rows, columns = inputs.shape[-2:] if inputs.ndim > 1 else (inputs.size, 1)
    if columns != fit._num_inputs:
        raise DataError(
            f"x has shape {inputs.shape}, but the fit has {fit._num_inputs} input(s). Pass the x that was fitted."
        )
    return as_problem(inputs, np.zeros(rows) if y is None else y, weights, fit.basis)


def shrinkage_penalty(given: Conditional) -> Array:
    """α/β, which is 0 where β = ∞, whatever α is."""
    return jnp.where(given.noise_variance == 0, 0, given.noise_variance / given.prior_variance)


def gains(design: Design, given: Conditional) -> Float[Array, " k"]:
    """The eigenvalues 1/(α/β + λ) of βS, and 0 where the data say nothing."""
    return jnp.where(design.eigenvalues == 0, 0, 1 / (shrinkage_penalty(given) + design.eigenvalues))


def rounding(design: Design, eps: float) -> Array:
    """A bound on the error that rounding leaves in a typical scaled row."""
    spread = jnp.sqrt(design.eigenvalues.sum() / design.weight)
    return 64 * eps * (spread + jnp.linalg.norm(design.offset / design.scale))


def centered_like(design: Design, rows: Float[Array, "n m"], weights: Float[Array, " n"]) -> RowSummary:
    """:func:`center_rows` if there is an intercept, and otherwise the same about 0."""
    if design.intercept:
        return center_rows(rows, weights)
    return RowSummary(weights.sum(), jnp.zeros_like(rows[0]), safe_sqrt(weights)[:, None] * rows)


def factorize_again(design: Design, x: Float[Array, "n m"], weights: Float[Array, " n"]) -> Factors:
    """The decomposition of these rows under the fit's column scales, with one left vector entry for each row."""
    weight, mean, rows = centered_like(design, x, weights)
    solve = in_small_batches(lambda *arrays: decompose(RowSummary(*arrays[:3]), arrays[3], design.intercept, False))
    factors = solve(weight, mean / design.scale, rows / design.scale, jnp.sum(weights > 0))
    left = factors.left[: len(x)]
    if design.intercept:
        # Rounding tilts the vectors of small singular values towards the intercept's own.
        unit = jnp.sqrt(weights / weight)
        left -= unit[:, None] * (unit @ left)
    return Factors(dataclasses.replace(factors.design, offset=mean, scale=design.scale), left, factors.saturated)


def tolerance(eps: float) -> float:
    """The relative difference beyond which two routes to one number cannot have had the same data."""
    return eps**0.4


def same_design(design: Design, found: Design, eps: float) -> Bool[Array, ""]:
    """Whether the total weight, the column means and the singular values agree."""

    def singular_values(one: Design) -> Array:
        padded = jnp.pad(one.eigenvalues, (0, len(one.scale) - len(one.eigenvalues)))
        return jnp.sqrt(jnp.sort(padded) / one.weight)

    expected = singular_values(design)
    allowed = tolerance(eps) * jnp.linalg.norm(expected) + rounding(design, eps)
    differences = jnp.concatenate([singular_values(found) - expected, (found.offset - design.offset) / design.scale])
    return jnp.all(jnp.abs(differences) <= allowed) & (jnp.abs(found.weight / design.weight - 1) <= tolerance(eps))


def report_other_data(fit: Fit, problem: Problem, same: Any, names: str) -> None:
    """Raise an error if one problem's data are not the fit's; warn of those in a batch. ``fit`` reported its own."""
    if tracing() or not np.any(other := ~np.asarray(same) & ~np.isnan(fit.log_evidence)):
        return
    remedy = "A fit does not keep its data: pass exactly what was given to fit."
    if other.ndim:
        where = describe_indices(other)
        warn(f"In problems {where}, {names} are not those that were fitted. The results are NaN. {remedy}", FitWarning)
    else:
        problem.report_failures(not (np.isfinite(problem.design).all() and np.isfinite(problem.y).all()))
        raise DataError(f"These {names} are not those that were fitted. {remedy}")
