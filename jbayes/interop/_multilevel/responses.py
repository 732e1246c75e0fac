"""Reading a formula's response as its family needs it, and naming what does not fit."""

from __future__ import annotations

import dataclasses
import re
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jbayes._tables import Column, Table, excerpt, quoted, read_labels, read_like
from jbayes.errors import DataError, ModelError
from jbayes.interop._design.designs import require_finite
from jbayes.interop._design.factors import as_number, evaluate
from jbayes.interop._design.formulas import Formula, parse_terms
from jbayes.interop._multilevel.families import FAMILIES
from jbayes.interop._multilevel.syntax import Syntax, call_in, column_in, literal

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int


@dataclasses.dataclass(frozen=True, eq=False)
class Response:
    """``y`` has numbers, or the positions of categories among ``levels``. ``trials`` are those of ``cbind``."""

    name: str
    y: Float[np.ndarray, " row"] | Int[np.ndarray, " row"]
    trials: Int[np.ndarray, " row"] | None = None
    levels: tuple[Any, ...] = ()
    notes: tuple[str, ...] = ()


class ResponseReader:
    """The response is parsed before the usable rows are known, since its ``formulas`` and ``columns`` decide them."""

    def __init__(self, syntax: Syntax, family: str, table: Table, known: dict[str, Column]) -> None:
        self.text, self.name, self.family, self.table = syntax.text, syntax.response.replace("`", ""), family, table
        self.function, self.arguments = call_in(syntax.response)
        self.formulas: list[Formula] = []
        self.labels: Column | None = None
        if self.function == "cbind":
            self._require(family == "binomial", "cbind is for counts of successes and failures: give family='binomial'")
            self._require(len(self.arguments) == 2 and all(self.arguments), "cbind takes successes and failures")
            self.formulas = [self._parsed(f"I({argument})", known) for argument in self.arguments]
        elif self.function == "ordered":
            self._require(family == "ordinal", "ordered is for family='ordinal'")
            self.labels = self._in_given_order()
        elif family in ("ordinal", "categorical") and (name := column_in(syntax.response)):
            self.labels = read_labels(table, table.find(name))
        else:
            self.formulas = [self._parsed(syntax.response, known)]

    @property
    def columns(self) -> list[Column]:
        return [self.labels] if self.labels else [c for formula in self.formulas for c in formula.columns.values()]

    @property
    def trials(self) -> str | int | None:
        """The number of trials, or an expression for it. For ``cbind(y, n - y)`` it is n, so new rows need no y."""
        if self.function != "cbind":
            return None
        successes, failures = self.arguments
        whole = re.fullmatch(rf"(.+?) ?- ?{re.escape(successes)}", failures)
        if not (whole and column_in(successes)):
            return f"({successes}) + ({failures})"
        return int(whole[1]) if whole[1].isdecimal() else whole[1]

    def read(self, frame: pd.DataFrame, rows: Bool[np.ndarray, " row"]) -> Response:
        """``frame`` has the ``rows`` of the table that are used."""
        places = np.flatnonzero(rows)
        if self.labels is not None:
            return self._categories(self.labels.values[rows], self.labels.levels(rows))
        values = [np.asarray(as_number(evaluate(own, own.factors[0][0], frame))) for own in self.formulas]
        if self.family == "binomial" and values[0].dtype.kind not in "biuf" and self.function != "cbind":
            return self._two_labels(values[0], self.columns[0].levels(rows))
        if any(own.dtype.kind not in "biuf" or own.shape != places.shape for own in values):
            raise DataError(
                f"The response {self.name!r} must be numbers for the {self.family} family. For categories, give "
                "family='binomial', 'ordinal' or 'categorical'."
            )
        for formula, own in zip(self.formulas, values, strict=True):
            require_finite(formula, self.name, own)
        if self.function == "cbind":
            return self._counts(values[0], values[1], places)
        y, entry = values[0].astype(float), FAMILIES[self.family]
        if self.family in ("ordinal", "categorical"):
            return self._categories(y, [int(level) if level % 1 == 0 else level for level in np.unique(y).tolist()])
        self._require_all(
            entry.support(y), y, places, repr(self.name), f"The {self.family} family takes {entry.allowed}"
        )
        return Response(self.name, y.astype(int) if entry.discrete else y)

    def _require(self, holds: Any, remedy: str) -> None:
        if not holds:
            raise ModelError(f"In {self.text!r}, {remedy}.")

    def _require_all(self, holds: np.ndarray, values: np.ndarray, places: np.ndarray, what: str, remedy: str) -> None:
        if not holds.all():
            first, more = np.argmin(holds), np.count_nonzero(~holds) - 1
            others = f", and {more:,} more row(s) do not fit either" * bool(more)
            raise DataError(f"{what} is {values[first]:.15g} on {self.table.where(places[first])}{others}. {remedy}.")

    def _parsed(self, code: str, known: dict[str, Column]) -> Formula:
        formula = parse_terms(f"0 + {code}", self.table, known, self.text)
        self._require(list(map(len, formula.factors)) == [1], "one response must stand before the ~, such as I(a + b)")
        return formula

    def _in_given_order(self) -> Column:
        name, levels = column_in(self.arguments[0]), [literal(code, self.text) for code in self.arguments[1:]]
        usable = {type(level) for level in levels} in ({str}, {int}, {float}, {int, float})
        usage = "ordered takes a column and then each level once, as in ordered(y, 'low', 'middle', 'high')"
        self._require(name and usable and len(set(levels)) == len(levels), usage)
        column = read_like(self.table, str(name), levels)
        for row in (row for row, value in enumerate(column.values) if value is not None and value not in levels):
            found = f"{column.name!r} has {excerpt(str(column.values[row]))} on {self.table.where(row)}"
            raise DataError(f"{found}, which is not among the levels of {self.name}.")
        return dataclasses.replace(column, order=tuple(levels))

    def _counts(self, successes: np.ndarray, failures: np.ndarray, places: np.ndarray) -> Response:
        first, second = (f"In {self.name}, {argument.replace('`', '')}" for argument in self.arguments)
        whole = "Successes and failures are whole numbers from 0 up"
        self._require_all(FAMILIES["poisson"].support(successes), successes, places, first, whole)
        self._require_all(failures >= 0, failures, places, second, "That is more successes than trials")
        self._require_all(FAMILIES["poisson"].support(failures), failures, places, second, whole)
        return Response(self.name, successes.astype(int), (successes + failures).astype(int))

    def _two_labels(self, values: np.ndarray, levels: list[Any]) -> Response:
        if len(levels) != 2:
            raise DataError(
                f"The response {self.name!r} has {len(levels):,} level(s), and the binomial family takes two. For "
                f"more, give family='categorical' or 'ordinal', or write I({self.name} == {excerpt(str(levels[0]))})."
            )
        note = f"A success is {self.name} = {levels[1]!r}, and a failure is {levels[0]!r}."
        return Response(self.name, (values == levels[1]).astype(int), notes=(note,))

    def _categories(self, values: np.ndarray, levels: list[Any]) -> Response:
        if len(levels) < 2 or 2 * len(levels) > max(len(values), 6):
            raise DataError(
                f"The response {self.name!r} has {len(levels):,} level(s) in {len(values):,} rows. The {self.family} "
                "family takes two or more categories that recur."
            )
        notes: tuple[str, ...] = ()
        if self.family == "ordinal" and isinstance(levels[0], str):
            self._require_order(levels)
            notes = (f"The order of the response is {' < '.join(levels)}.",)
        positions = {level: k for k, level in enumerate(levels)}
        return Response(self.name, np.array([positions[value] for value in values]), None, tuple(levels), notes)

    def _require_order(self, levels: list[str]) -> None:
        """Labels that only happen to be sorted have none."""
        assert self.labels is not None
        declared = self.function == "ordered" or self.table.find(self.labels.name) in self.table.ordered
        if not declared and len(levels) > 2 and levels == sorted(levels):
            listed = ", ".join(map(repr, levels[:8])) + ", ..." * (len(levels) > 8)
            raise DataError(
                f"The response {self.name!r} has no order. Make it an ordered category, or write "
                f"ordered({quoted(self.labels.name)}, {listed}) with its levels from lowest to highest."
            )
