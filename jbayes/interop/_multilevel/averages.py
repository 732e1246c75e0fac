"""What a column does to the expected response, averaged over the rows of a table."""

from __future__ import annotations

import ast
import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jbayes._tables import Column, Table, read_like
from jbayes.errors import DataError
from jbayes.interop._design.formulas import placeholders
from jbayes.interop._design.new_rows import inputs_of, parsed
from jbayes.interop._multilevel.effects import Series
from jbayes.interop._multilevel.posterior import Points, Posterior
from jbayes.interop._multilevel.rows import Reader
from jbayes.models import suggest

if TYPE_CHECKING:
    from jaxtyping import Float

# The step of a central difference, as a share of the column's sd or of the value itself.
_STEP = 1e-4
# A curve has this many points, and averages over at most so many evenly spaced rows.
_CURVE_POINTS, _CURVE_ROWS = 40, 200


class Averages:
    """Of the column ``name``, over the rows of a table that count as often as their ``weights`` say.

    Each row keeps its own groups and its other columns. A binomial response has one trial.
    """

    def __init__(self, posterior: Posterior, table: Table, weights: np.ndarray | None, name: str | None) -> None:
        self.posterior, self.name = posterior, _input_named(posterior, name)
        complete = ~Reader(posterior, table, trials=False).points.lacking
        if not complete.any():
            raise DataError("No row has all the formula's inputs, so there is nothing to average over.")
        self.table, self.weights = table.take(complete), (np.ones(len(table)) if weights is None else weights)[complete]
        self.effects = [effect for effect in posterior.effects if self.name in inputs_of(effect.encoding).values()]
        kinds = [e.encoding.kinds[k] for e in self.effects for k, n in inputs_of(e.encoding).items() if n == self.name]
        self.levels = next((kind for kind in kinds if not isinstance(kind, str)), None)
        self.kind = kinds[0]

    def marginal_effects(self) -> pd.DataFrame:
        """The mean slope, or the mean difference of each level from the first."""
        if self.levels is not None:
            if len(self.levels) < 2:
                raise DataError(f"{self.name!r} has one level, so there is nothing to contrast.")
            first, *others = (self._mean(self._at(level), self.weights) for level in self.levels)
            names = [f"{self.name}[T.{level}]" for level in self.levels[1:]]
            return self._frame(np.stack(others, axis=1) - first[:, None], pd.Index(names, name="term"))
        self._require_smooth()
        x = self._numbers()
        spread = x.std() or np.abs(x).max() or 1
        # A positive column may be under a logarithm, where a step must be small beside each value.
        step = _STEP * (np.clip(x, 1e-6 * spread, spread) if x.min() > 0 else spread)
        # Some splines end with the data, so the differences at the ends are one-sided.
        low, high = (np.clip(x + d, x.min(), x.max()) if np.ptp(x) else x + d for d in (-step, step))
        below, above, shares = self._at(low), self._at(high), self.weights / self.weights.sum() / (high - low)
        if (undefined := below.lacking | above.lacking).any():
            place = self.table.where(int(np.argmax(undefined)))
            raise DataError(f"The terms have no slope in {self.name!r} on {place}.")
        slope = self._sum(above, shares) - self._sum(below, shares)
        return self._frame(slope[:, None], pd.Index([self.name], name="term"))

    def curve(self) -> pd.DataFrame:
        """The mean of the expected response if the column had each level, or each of some values across its range."""
        values: Any = self.levels
        if values is None:
            values = np.unique(np.linspace(self._numbers().min(), self._numbers().max(), _CURVE_POINTS))
            for series in (e for e in self.effects if isinstance(e, Series) and "(" not in e.encoding.formula):
                values = series.times
        rows = np.unique(np.linspace(0, len(self.table) - 1, _CURVE_ROWS).round().astype(int))
        if len(rows) < len(self.table):
            # Evenly spaced rows could keep in step with the layout of a balanced table.
            rows = np.random.default_rng(0).choice(len(self.table), len(rows), replace=False)
        some = self.table.take(rows)
        means = [self._mean(self._at(value, some), self.weights[rows]) for value in values]
        labels = pd.to_datetime(values, unit="D") if self.kind == "dates" else list(values)
        return self._frame(np.stack(means, axis=1), pd.Index(labels, name=self.name))

    def _numbers(self) -> np.ndarray:
        return read_like(self.table, self.name, self.kind).values

    def _at(self, value: Any, table: Table | None = None) -> Points:
        def change(column: Column) -> Column:
            if column.name != self.name:
                return column
            return dataclasses.replace(column, values=np.full(len(column.values), value, column.values.dtype))

        return Reader(self.posterior, self.table if table is None else table, change, trials=False).points

    def _sum(self, points: Points, shares: np.ndarray) -> Float[np.ndarray, "draw *category"]:
        chunks = self.posterior.chunks(points)
        return np.sum([np.tensordot(self.posterior.expected(points[k]), shares[k], (1, 0)) for k in chunks], axis=0)

    def _mean(self, points: Points, weights: np.ndarray) -> Float[np.ndarray, "draw *category"]:
        """It is NaN if a term is not finite at some row."""
        return self._sum(points, np.where(points.lacking, np.nan, weights / weights.sum()))

    def _frame(self, draws: np.ndarray, index: pd.Index) -> pd.DataFrame:
        if not (levels := self.posterior.levels):
            return self.posterior.table(draws, index)
        frame = self.posterior.table(draws, index.repeat(len(levels)))
        frame.insert(0, "category", list(levels) * len(index))
        return frame

    def _require_smooth(self) -> None:
        for effect in self.effects:
            if isinstance(effect, Series):
                raise DataError(f"{effect.name} has no slope in {self.name!r}. See average_predictions({self.name!r}).")
            formula = parsed(effect.encoding)
            for factor in (factor for term in formula.factors for factor in term):
                for node in (node for node in ast.walk(ast.parse(factor)) if _jumps(node)):
                    if self.name in map(formula.show, placeholders(ast.unparse(node))):
                        raise DataError(
                            f"{formula.show(factor)} jumps, so it has no slope in {self.name!r}. Make it a column of "
                            f"its own, or see average_predictions({self.name!r})."
                        )


def _jumps(node: ast.AST) -> bool:
    rounds = isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv | ast.Mod)
    return rounds or isinstance(node, ast.Compare) or (isinstance(node, ast.Call) and ast.unparse(node.func) == "C")


def _input_named(posterior: Posterior, name: Any) -> str:
    names = list(dict.fromkeys(own for effect in posterior.effects for own in inputs_of(effect.encoding).values()))
    if name is None and len(names) != 1:
        raise DataError(f"Name the column whose effect you want. The terms read: {', '.join(names) or 'none'}.")
    name = names[0] if name is None else name
    if found := [own for own in names if own == name] or [
        own for own in names if own.casefold() == f"{name}".casefold()
    ]:
        return found[0]
    if groups := [effect.name for effect in posterior.groups if name in effect.columns]:
        raise DataError(f"{name!r} labels groups. For their effects, see group_effects({groups[0]!r}).")
    raise DataError(f"No term reads a column {name!r}. {suggest(str(name), names)}")
