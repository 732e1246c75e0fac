"""What the point estimators return."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes._backend import common_batch
from jbayes._core.inputs import describe_indices, warn
from jbayes._core.precision import array_module, entry_point, tracing
from jbayes._core.records import format_cell, format_table, record, static
from jbayes.errors import ModelCheckWarning
from jbayes.regression._problem import new_design

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float

    from jbayes.basis import Basis


@record
class PointEstimate:
    """Coefficients in the caller's units, the objective that they minimise, and the evidence that they do.

    ``optimality`` is the largest violation of the optimality conditions, relative to the size of their terms.
    ``converged`` says that the solver ended by itself, with that below the square root of the machine precision.
    """

    coef: Float[Array, "*batch m"]
    intercept: Float[Array, "*batch"]
    objective: Float[Array, "*batch"]
    optimality: Float[Array, "*batch"]
    converged: Bool[Array, "*batch"]
    basis: Basis | None
    inputs: tuple[str, ...] = static()
    _labelled: bool = static(default=False, kw_only=True)

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each coefficient."""
        return self.inputs if self.basis is None else self.basis.names(self.inputs)

    @property
    def _path_axes(self) -> int:
        return int(getattr(self, "path", False))

    @entry_point
    def predict(self, x: ArrayLike) -> Float[Array, "*batch point"]:
        """The fitted curve at ``x``, shaped (P,) or (..., P, D). It warns where a basis extrapolates."""
        design, outside = new_design(x, self.basis, len(self.inputs), self.inputs if self._labelled else ())
        common_batch(fit=self.coef.shape[: self.coef.ndim - 1 - self._path_axes], x=design.shape[:-2])
        if outside is not None and not tracing() and outside.any():
            rows = describe_indices(np.asarray(outside))
            warn(f"Rows {rows} of x lie beyond the range of the basis, so the curve extrapolates.", ModelCheckWarning)
        xp = array_module()
        design = design[..., None, :, :] if self._path_axes else design
        return xp.matmul(design, self.coef[..., None])[..., 0] + xp.asarray(self.intercept)[..., None]

    def _table(self) -> str:
        return format_table(["", "coef"], [("intercept", self.intercept), *zip(self.names, self.coef, strict=True)])

    def _notes(self) -> dict[str, Any]:
        return {"objective": self.objective, "optimality": self.optimality, "converged": self.converged}

    def __repr__(self) -> str:
        if not isinstance(self.coef, np.ndarray) or self.coef.ndim != 1 + self._path_axes:
            return f"{type(self).__name__}(coef shaped {np.shape(self.coef)})"
        return f"{self._table()}\n" + ", ".join(f"{name} {format_cell(value)}" for name, value in self._notes().items())


@record
class LadEstimate(PointEstimate):
    """``dependent`` marks the columns that were left out. ``noise_scale`` is the ML Laplace scale, Σ w|r| / Σ w."""

    dependent: Bool[Array, "*batch m"]
    noise_scale: Float[Array, "*batch"]

    def _notes(self) -> dict[str, Any]:
        return {"noise_scale": self.noise_scale, "converged": self.converged}


@record
class LeastSquaresEstimate(PointEstimate):
    """``noise_std`` is the ML noise √(RSS / N), and ``residual_std`` is √(RSS / dof), which the standard errors use.

    ``covariance`` leaves out the intercept. ``dependent`` marks the columns that were left out, and ``exact`` says that
    the residuals are no more than rounding error.
    """

    dependent: Bool[Array, "*batch m"]
    covariance: Float[Array, "*batch m m"]
    coef_se: Float[Array, "*batch m"]
    intercept_se: Float[Array, "*batch"]
    noise_std: Float[Array, "*batch"]
    residual_std: Float[Array, "*batch"]
    dof: Float[Array, "*batch"]
    exact: Bool[Array, "*batch"]

    def _table(self) -> str:
        rows = zip(self.names, self.coef, self.coef_se, strict=True)
        return format_table(["", "coef", "se"], [("intercept", self.intercept, self.intercept_se), *rows])

    def _notes(self) -> dict[str, Any]:
        return {"noise_std": self.noise_std, "dof": self.dof, "converged": self.converged}


@record
class MapEstimate(PointEstimate):
    """For a path, every array has an axis over ``penalty`` after the batch axes, and so has a prediction."""

    penalty: Float[Array, "*batch"]
    path: bool = static()

    def _table(self) -> str:
        if not self.path:
            return super()._table()
        rows = zip(map(format_cell, self.penalty), np.count_nonzero(self.coef, axis=1), self.objective, strict=True)
        return format_table(["penalty", "nonzero", "objective"], rows)

    def _notes(self) -> dict[str, Any]:
        if not self.path:
            return {"penalty": self.penalty, **super()._notes()}
        return {"optimality": self.optimality.max(), "converged": self.converged.all()}
