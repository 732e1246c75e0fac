"""A regression fitted from a formula. It can be loaded without pandas or formulaic."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes._numerics.inputs import describe_indices, warn
from jbayes._numerics.records import format_table
from jbayes.errors import DataError, FitWarning
from jbayes.results import Evidence, Prediction

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, eq=False)
class Encoding:
    """All that a formula learned from a table with this ``header``, as plain data.

    ``kinds`` has, for each placeholder, ``"numbers"``, ``"dates"`` or the levels. ``transforms`` and ``levels`` are the
    states of formulaic's transforms and of its categorical factors. ``names`` are those of the design's columns.
    """

    formula: str
    header: tuple[str, ...]
    kinds: dict[str, Any]
    transforms: dict[str, Any]
    levels: dict[str, list[Any]]
    names: tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FormulaFit:
    """``result`` is the regression on the formula's columns. ``notes`` says what to beware of in the data."""

    response: str
    result: Any
    num_rows: int
    notes: tuple[str, ...]
    _encoding: Encoding

    @property
    def formula(self) -> str:
        return self._encoding.formula

    @property
    def coef(self) -> pd.Series:
        """The posterior mean of each coefficient, by name."""
        return self.summary()["mean"].rename(self.response)

    @property
    def intercept(self) -> float:
        return float(self.result.intercept)

    @property
    def evidence(self) -> Evidence:
        """As ``jb.evidence.compare`` reads it."""
        if not hasattr(self.result, "evidence"):
            raise DataError("A sampled fit has no evidence. Use jb.evidence.compute on jb.regression.target.")
        return self.result.evidence

    def summary(self) -> pd.DataFrame:
        """The posterior mean and sd of each coefficient."""
        import pandas as pd

        columns = {"mean": self.result.coef, "sd": np.sqrt(np.diagonal(self.result.covariance))}
        return pd.DataFrame(columns, index=pd.Index(self._encoding.names, name="term"))

    def design(self, data: Any) -> pd.DataFrame:
        """The formula's columns for these rows, as they were encoded in the fit. A row that lacks an input is NaN."""
        import pandas as pd

        from jbayes.interop._frames import table_of
        from jbayes.interop._new_rows import new_design

        x, index = new_design(self._encoding, table_of(data))[0], data.index if isinstance(data, pd.DataFrame) else None
        return pd.DataFrame(x, index=index, columns=list(self._encoding.names))

    def predict(self, data: Any) -> Prediction:
        """The predictive distribution of the response, with any transform of it, for each row of a data frame."""
        x = self.design(data).to_numpy()
        if (lacking := np.isnan(x).any(1)).any():
            warn(
                f"Rows {describe_indices(lacking)} lack an input or a finite term. Their predictions are NaN.",
                FitWarning,
            )
        found = self.result.predict(np.nan_to_num(x))
        return dataclasses.replace(found, location=np.where(lacking[:, None], np.nan, found.location))

    def __repr__(self) -> str:
        rows = [("intercept", self.intercept, "")] * bool(self.intercept) + list(self.summary().itertuples())
        title = f"{self.formula}, on {self.num_rows:,} rows"
        return "\n".join([title, format_table(["term", "mean", "sd"], rows), *self.notes])


@dataclasses.dataclass(frozen=True, eq=False)
class GroupFits:
    """What ``jbayes fit --by`` saves: a fit for each label in the column ``by``."""

    by: str
    fits: dict[Any, FormulaFit]
