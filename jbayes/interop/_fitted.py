"""A regression fitted from a formula. It can be loaded without pandas or formulaic."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes._core.inputs import describe_indices, warn
from jbayes._core.records import format_table
from jbayes.basis import Linear
from jbayes.errors import DataError, FitWarning
from jbayes.evidence import compute
from jbayes.interop._encoding import Encoding
from jbayes.interop._priors import Priors
from jbayes.results import Evidence, Prediction, warn_if_far

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FormulaFit:
    """``result`` is the regression on the formula's columns. ``notes`` says what to beware of in the data."""

    response: str
    result: Any
    num_rows: int
    notes: tuple[str, ...]
    _encoding: Encoding
    _priors: Priors | None = None
    # The key and the regression of a sampled fit, from which its evidence can be estimated.
    _source: tuple[Any, Any] | None = None

    @property
    def formula(self) -> str:
        return self._encoding.formula

    @property
    def coef(self) -> pd.Series:
        """The posterior mean of each coefficient, by name."""
        import pandas as pd

        mean = self._to_columns(self.result.coef)
        return pd.Series(mean, pd.Index(self._encoding.names, name="term"), name=self.response)

    def _to_columns(self, weights: np.ndarray) -> np.ndarray:
        """Under ``ard``, the result's weights may be those of combinations of the columns."""
        basis = getattr(self.result, "basis", None)
        return basis.matrix @ weights if isinstance(basis, Linear) else weights

    @property
    def intercept(self) -> float:
        return float(self.result.intercept)

    @property
    def converged(self) -> bool:
        """Whether the quadrature, the optimiser or the chains converged."""
        return bool(self.result.converged)

    @property
    def priors(self) -> Priors:
        """Each prior in the data's units, by name. It prints as a table."""
        if self._priors is None:
            raise DataError("This fit was saved without its priors, which were those of priors='independent'.")
        return self._priors

    @functools.cached_property
    def evidence(self) -> Evidence:
        """As ``jb.evidence.compare`` reads it. That of a sampled fit is estimated when it is first asked for."""
        if hasattr(self.result, "evidence"):
            return self.result.evidence
        if self._source is None:
            raise DataError("A sampled fit needs its data for an evidence, and a file has none. Save fit.evidence too.")
        key, regression = self._source
        return compute(key, regression.target())

    def summary(self) -> pd.DataFrame:
        """The posterior mean and sd of each coefficient."""
        covariance = self._to_columns(self._to_columns(self.result.covariance).T)
        return self.coef.to_frame("mean").assign(sd=np.sqrt(np.diagonal(covariance)))

    def _new_rows(self, data: Any) -> Any:
        from jbayes._tables import table_of
        from jbayes.interop._design.new_rows import NewRows

        return NewRows(self._encoding, table_of(data))

    def design(self, data: Any) -> pd.DataFrame:
        """The formula's columns for these rows, as they were encoded in the fit. A row that lacks an input is NaN."""
        import pandas as pd

        x, index = self._new_rows(data).design, data.index if isinstance(data, pd.DataFrame) else None
        return pd.DataFrame(x, index=index, columns=list(self._encoding.names))

    def predict(self, data: Any) -> Prediction:
        """The predictive distribution of the response, with any transform of it, for each row of a data frame.

        ``extrapolated`` flags the rows beyond the range of a basis, a spline or a ``poly``. Far beyond it, it warns.
        """
        rows = self._new_rows(data)
        x, (outside, far) = rows.design, (None, None) if rows.beyond_range is None else rows.beyond_range
        if far is not None:
            warn_if_far(far)
        if (lacking := np.isnan(x).any(1)).any():
            warn(
                f"Rows {describe_indices(lacking)} lack an input or a finite term. Their predictions are NaN.",
                FitWarning,
            )
        found = self.result.predict(np.nan_to_num(x))
        location = np.where(lacking[:, None], np.nan, found.location)
        # The bands of an optimised fit are computed only if they are read.
        fields: Any = location, None, None, None, found.weight, outside
        return Prediction(*fields)._with_scales(lambda: (found.latent_scale, found.noise_scale, found.dof))

    def __repr__(self) -> str:
        rows = [("intercept", self.intercept, "")] * bool(self.intercept) + list(self.summary().itertuples())
        title = f"{self.formula}, on {self.num_rows:,} rows"
        return "\n".join([title, format_table(["term", "mean", "sd"], rows), *self.notes])


@dataclasses.dataclass(frozen=True, eq=False)
class GroupFits:
    """What ``jbayes fit --by`` saves: a fit for each label in the column ``by``."""

    by: str
    fits: dict[Any, FormulaFit]
