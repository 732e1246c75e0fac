"""The arguments that every regression takes: checked, expanded by the basis, and scaled."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._backend import Shape, common_batch
from jbayes._core.inputs import as_float, as_weights, describe_indices, require_finite, require_some_weight, warn
from jbayes._core.precision import array_module, tracing
from jbayes.basis import Basis, Family, as_rows, from_function
from jbayes.errors import DataError, FitWarning
from jbayes.results import FAR, warn_if_far

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float


@dataclasses.dataclass(frozen=True)
class Problem:
    """One regression or a batch of them. The arrays keep their own batch axes, which broadcast.

    A batch is not searched for NaN up front, which would cost as much as solving it. A solver flags the problems that
    give no finite answer and calls :meth:`report_failures`.
    """

    design: Float[Array, "*#batch n m"]
    y: Float[Array, "*#batch n"]
    weights: Float[Array, "*#batch n"] | None
    basis: Basis | None
    num_inputs: int
    labels: tuple[str, ...] = ()

    @property
    def arguments(self) -> dict[str, tuple[Any, Shape]]:
        """The design, y and weights, as ``map_problems`` takes them."""
        weights = (self.weights, () if self.weights is None else self.weights.shape[:-1])
        return {"x": (self.design, self.design.shape[:-2]), "y": (self.y, self.y.shape[:-1]), "weights": weights}

    @functools.cached_property
    def batch(self) -> Shape:
        return common_batch(**{name: shape for name, (_, shape) in self.arguments.items()})

    def report_failures(
        self, failed: Any, problem: str = "NaN or infinite data, or values too extreme to square"
    ) -> None:
        """Raise an error for a single problem that ``failed``; warn of those in a batch."""
        if tracing() or not np.any(failed):
            return
        if np.ndim(failed) == 0:
            require_finite("x", self.design)
            require_finite("y", self.y)
            raise DataError(f"The problem has {problem}. Check x, y and the weights, and rescale huge or tiny values.")
        warn(f"Problems {describe_indices(failed)} have {problem}. Their results are NaN.", FitWarning)


def as_problem(x: Any, y: Any, weights: Any, basis: Any) -> Problem:
    inputs, targets = as_rows(x), as_float("y", y)
    count = inputs.shape[-2]
    if targets.shape[-1:] != (count,):
        raise DataError(
            f"y has shape {targets.shape}, but x has shape {np.shape(x)}, so y's last axis must have length {count}. "
            "x is (N,) or (..., N, D) and y is (..., N): flatten a column with y.ravel(), and transpose several."
        )
    if count == 0:
        raise DataError("x and y have no rows. Give at least one.")
    if weights is not None:
        weights = as_weights(weights, count)
    problem = Problem(inputs, targets, weights, None, inputs.shape[-1], labels_of(x))
    if not problem.batch and weights is not None:
        require_some_weight(weights)
    if basis is None:
        return problem
    if not callable(basis):
        raise DataError(f"basis must come from jb.basis, such as jb.basis.polynomial(3), not {basis!r:.60}.")
    return _expand(problem, basis if isinstance(basis, Basis) else from_function(basis))


def _expand(problem: Problem, basis: Basis) -> Problem:
    inputs: Any = problem.design
    weights: Any = problem.weights
    spoilt: Any = np.False_
    if problem.batch and not tracing():
        # A basis refuses bad data outright, so a batch's bad problems show it harmless data and get NaN afterwards.
        if inputs.ndim > 2 and (spoilt := ~np.isfinite(inputs).all((-2, -1), keepdims=True)).any():
            inputs = np.where(spoilt, 0.0, inputs)
        if weights is not None:
            weights = np.where(weights.any(-1, keepdims=True), weights, 1.0)
    basis = basis.learn(inputs, weights)
    design: Any = np.where(spoilt, np.nan, basis(inputs)) if spoilt.any() else basis(inputs)
    return dataclasses.replace(problem, design=design, basis=basis)


def warn_of(flags: Any, message: str, category: type[Warning] = FitWarning) -> None:
    """Warn if any problem is flagged. In a batch, ``{where}`` in the message lists them."""
    if not tracing() and np.any(flags):
        warn(message.replace("{where}", f" in problems {describe_indices(flags)}" if np.ndim(flags) else ""), category)


def labels_of(x: Any) -> tuple[str, ...]:
    """The column names of a data frame."""
    return tuple(map(str, getattr(x, "columns", ())))


def input_names(labels: tuple[str, ...], count: int) -> tuple[str, ...]:
    return labels or (("x",) if count == 1 else tuple(f"x{index}" for index in range(count)))


def new_design(
    x: Any, basis: Basis | None, num_inputs: int, labels: tuple[str, ...] = (), *, warns: bool = False
) -> tuple[Float[Array, "*b p m"], Bool[Array, "*b p"] | None]:
    """The design at new inputs, and where the basis extrapolates. With one input column, x may be a single number."""
    if labels and (given := labels_of(x)) not in ((), labels):
        raise DataError(
            f"x has the columns {list(given)!s:.200}, but the fit has {list(labels)!s:.200}. "
            "Select those, in that order."
        )
    inputs = as_float("x", x)
    inputs = as_rows(inputs.reshape(1) if inputs.ndim == 0 else inputs)
    if inputs.shape[-1] != num_inputs:
        raise DataError(
            f"x has shape {np.shape(x)}, but the fit has {num_inputs} input(s). Shape it (P, {num_inputs})."
        )
    require_finite("x", inputs)
    if basis is None:
        return inputs, None
    outside = basis.outside(inputs)
    if warns and not tracing() and outside.any():
        warn_if_far(jax.tree.map(widened, basis, is_leaf=lambda part: isinstance(part, Family)).outside(inputs))
    return basis(inputs), outside


def widened(family: Family) -> Family:
    margin = FAR * (family.high - family.low)
    return dataclasses.replace(family, low=family.low - margin, high=family.high + margin)


def column_scales(
    mean: Float[Array, " m"], variance: Float[Array, " m"], standardize: bool
) -> tuple[Float[Array, " m"], Bool[Array, " m"]]:
    """What each column is divided by, and whether it varies by more than rounding.

    The scale is the weighted sd (ddof 0). For a constant column it is that constant's size, or 1 if that is 0.
    """
    xp = array_module()
    varies = ~(xp.sqrt(variance) <= 4 * jnp.finfo(variance.dtype).eps * xp.abs(mean))
    scale = xp.where(varies, xp.sqrt(xp.where(varies, variance, 1)), xp.where(mean == 0, 1, xp.abs(mean)))
    return scale if standardize else xp.ones_like(scale), varies
