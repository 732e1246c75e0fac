"""Checks of transition matrices and of weights on states."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jbayes._core.inputs import as_float, is_tracer, require
from jbayes.errors import DataError

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float


def _row_tolerance(dtype: Any) -> float:
    """Wide enough for probabilities that were once held in single precision."""
    return 1e-6 if dtype == np.float64 else 1e-4


def as_stochastic(name: str, value: ArrayLike) -> Float[Array, "*batch s s"]:
    """Square matrices whose rows are probability distributions."""
    matrix = as_float(name, value)
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2] or matrix.shape[-1] == 0:
        raise DataError(f"{name} must be a square matrix with one row per state, not of shape {matrix.shape}.")
    if is_tracer(matrix):
        return matrix
    require(name, matrix, (matrix >= 0) & (matrix < np.inf), "probabilities must be finite and not negative.")
    sums, tolerance = matrix.sum(-1), _row_tolerance(matrix.dtype)
    if not np.all(good := np.abs(sums - 1) <= tolerance):
        transposed = np.all(np.abs(matrix.sum(-2) - 1) <= tolerance)
        remedy = "The columns do, so transpose it." if transposed else "Divide each row by its sum."
        require(f"The sum of {name}", sums, good, f"every row must sum to 1. {remedy}")
    return matrix


def normalize_rows(matrix: Float[Array, "s s"]) -> Float[Array, "s s"]:
    """Remove the rounding in the row sums. A traced matrix that :func:`as_stochastic` would refuse becomes NaN."""
    sums = matrix.sum(-1, keepdims=True)
    valid = (matrix >= 0).all() & (jnp.abs(sums - 1) <= 2 * _row_tolerance(matrix.dtype)).all()
    return jnp.where(valid, matrix / sums, jnp.nan)


def as_weights(value: ArrayLike, log: bool, num_axes: int | None = 1) -> Array:
    """Unnormalised probabilities, or their logs, of the states that the last ``num_axes`` axes hold (or all axes)."""
    weights = as_float("weights", value)
    axes = weights.ndim if num_axes is None else num_axes
    if not 1 <= axes <= weights.ndim or 0 in weights.shape[-axes:]:
        raise DataError(f"weights has shape {weights.shape}, but needs {axes or 1} axis or more that hold the states.")
    if log:
        require("weights", weights, weights < np.inf, "a log weight must be finite, or -inf.")
    else:
        problem = "weights must be finite and not negative. For log weights, pass log=True."
        require("weights", weights, (weights >= 0) & (weights < np.inf), problem)
    largest = weights.max(tuple(range(-axes, 0)))
    require("The largest of weights", largest, largest > (-np.inf if log else 0), "some state must be possible.")
    return weights


def require_same_states(weights: Array, name: str, matrix: Array) -> None:
    if weights.shape[-1] != matrix.shape[-1]:
        raise DataError(
            f"weights has {weights.shape[-1]} states, but {name} has {matrix.shape[-1]}. "
            "Give one weight per row, and flatten the weights of a grid."
        )


def log_or_minus_inf(value: Array) -> Array:
    """The log, with derivative 0 rather than ∞ at 0."""
    return jnp.where(value == 0, -jnp.inf, jnp.log(jnp.where(value == 0, 1, value)))


def log_of_weights(weights: Array, log: bool) -> Array:
    """The logs of one problem's weights, less the largest. Traced weights that are invalid all become NaN."""
    if log:
        return weights - weights.max()
    # The ratio keeps more digits than a difference of logs, unless it underflows.
    ratio = weights / weights.max()
    logs = jnp.where(ratio > 0, log_or_minus_inf(ratio), log_or_minus_inf(weights) - jnp.log(weights.max()))
    return jnp.where((weights >= 0).all(), logs, jnp.nan)
