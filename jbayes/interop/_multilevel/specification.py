"""What a formula's terms are on a table: their columns, groups and times, on the rows that can be used."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jbayes._tables import Column, Table, read_labels
from jbayes.errors import DataError, ModelError
from jbayes.interop._design import designs
from jbayes.interop._design.designs import Design
from jbayes.interop._design.formulas import Formula, parse_terms
from jbayes.interop._encoding import Encoding
from jbayes.interop._multilevel.families import Likelihood
from jbayes.interop._multilevel.responses import Response, ResponseReader
from jbayes.interop._multilevel.syntax import CallTerm, GroupTerm, Syntax, call_in, column_in, with_dot_expanded

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int


@dataclasses.dataclass(frozen=True, eq=False)
class Grouping:
    """A group term. ``codes`` has, for each row and each of its ``columns``, a position among that one's ``levels``."""

    slopes: Design
    intercept: bool
    correlated: bool
    columns: tuple[str, ...]
    levels: tuple[tuple[Any, ...], ...]
    codes: Int[np.ndarray, "row column"]

    @property
    def name(self) -> str:
        return ":".join(self.columns)


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """An offset, a spline or a latent series, with the value of its argument in each row."""

    term: CallTerm
    design: Design

    @property
    def values(self) -> Float[np.ndarray, " row"]:
        return self.design.x[:, 0]

    @property
    def encoding(self) -> Encoding:
        return self.design.encoding


@dataclasses.dataclass(frozen=True, eq=False)
class Specification:
    """One formula on ``table``, which has only the rows used. ``dropped`` has the others by reason.

    ``trials`` counts those of ``cbind`` in new rows. ``subsets`` has each row's label in the column ``by``.
    """

    text: str
    likelihood: Likelihood
    table: Table
    response: Response
    trials: Encoding | int | None
    fixed: Design
    intercept: bool
    groupings: list[Grouping]
    calls: list[Call]
    used: Bool[np.ndarray, " row"]
    dropped: dict[str, Int[np.ndarray, " dropped"]]
    notes: list[str]
    subsets: Any

    @property
    def learned(self) -> list[Design]:
        """The designs whose effects the data must tell, which an offset's is not."""
        calls = (call.design for call in self.calls if call.term.function != "offset")
        return [self.fixed, *(grouping.slopes for grouping in self.groupings), *calls]


def specify(table: Table, syntaxes: Sequence[Syntax], likelihood: Likelihood, by: str | None) -> list[Specification]:
    """Each formula, on the rows that all of them can use."""
    known: dict[str, Column] = {}
    parsed = [_Parsed(syntax, likelihood, table, known, by) for syntax in syntaxes]
    formulas = [formula for own in parsed for formula in own.formulas]
    columns = {name: column for formula in formulas for name, column in formula.columns.items()}
    labels = {f"labels of {column.name}": column for own in parsed for column in own.labels}
    subsets = {} if by is None else {"subsets": read_labels(table, table.find(by))}
    rows, dropped = designs.usable_rows(len(table), columns | labels | subsets, formulas, response=False)
    designs.require_rows(rows, dropped)
    frame = designs.frame_of(columns, rows)
    notes = designs.column_notes(columns.values(), rows)
    notes += [note for column in (labels | subsets).values() for note in column.notes]
    by_row = subsets["subsets"].values[rows] if subsets else None
    return [own.specification(frame, rows, dropped, notes, by_row) for own in parsed]


class _Parsed:
    """The ordinary formulas and the columns of labels that make up one formula."""

    def __init__(
        self, syntax: Syntax, likelihood: Likelihood, table: Table, known: dict[str, Column], by: str | None
    ) -> None:
        if not syntax.response:
            raise ModelError(
                f"{syntax.text!r} needs a response, one ~ and the terms. Write it as in 'y ~ x + (1 | g)'."
            )
        self.syntax, self.likelihood, self.table, self.known = syntax, likelihood, table, known
        self.response = ResponseReader(syntax, likelihood.family, table, known)
        self.trials = self._number(trials) if isinstance(trials := self.response.trials, str) else trials
        self.slopes = [self._terms(term.slopes) for term in syntax.groups]
        self.factors = {name: read_labels(table, table.find(name)) for term in syntax.groups for name in term.columns}
        self.arguments = [self._number(call.argument) for call in syntax.calls]
        self.labels = [*self.factors.values(), *filter(None, [self.response.labels])]
        inputs = [*self.factors.values(), *(column for own in self.arguments for column in own.columns.values())]
        self.fixed = self._fixed({column.name for column in (*inputs, *self.response.columns)} | {by or ""})
        terms = [self.fixed, *self.slopes, *self.arguments]
        self.formulas = [*self.response.formulas, *terms]
        inputs += [column for formula in terms for column in formula.columns.values()]
        if {column.name for column in inputs} >= {column.name for column in self.response.columns}:
            raise ModelError(f"{syntax.text!r} predicts the response from itself. Take it out of the terms.")

    def _terms(self, terms: str) -> Formula:
        return parse_terms(terms, self.table, self.known, self.syntax.text)

    def _number(self, code: str) -> Formula:
        formula = self._terms(f"0 + {_as_factor(code)}")
        if (column := formula.columns.get(formula.factors[0][0] if formula.factors else "")) and column.is_categorical:
            raise DataError(f"In {self.syntax.text!r}, {column.name!r} must hold numbers or dates, not categories.")
        return formula

    def _fixed(self, taken: set[str]) -> Formula:
        """A spline's straight part is an ordinary term. A dot stands for the columns that nothing else uses."""
        terms = with_dot_expanded(self.syntax.fixed, [name for name in self.table.names if name and name not in taken])
        lines = (_as_factor(call.argument) for call in self.syntax.calls if call.function == "s")
        return self._terms(" + ".join([terms, *lines]))

    def specification(
        self, frame: pd.DataFrame, rows: np.ndarray, dropped: dict[str, Any], notes: list[str], subsets: Any
    ) -> Specification:
        response, notes = self.response.read(frame, rows), list(notes)
        for formula in (self.fixed, *self.slopes):
            notes += designs.check_levels(formula, frame)
        fixed = dataclasses.replace(designs.design_of(self.fixed, frame, self.table), formula=self.syntax.text)
        notes += [*response.notes, *designs.dependence(fixed, self.fixed.intercept)]
        groupings = [self._grouping(*own, frame, rows) for own in zip(self.syntax.groups, self.slopes, strict=True)]
        columns = [self._column(formula, frame) for formula in self.arguments]
        calls = [Call(term, own) for term, own in zip(self.syntax.calls, columns, strict=True)]
        trials = self._column(self.trials, frame).encoding if isinstance(self.trials, Formula) else self.trials
        head = self.syntax.text, self.likelihood, self.table.take(rows), response, trials, fixed, self.fixed.intercept
        return Specification(*head, groupings, calls, rows, dropped, list(dict.fromkeys(notes)), subsets)

    def _column(self, formula: Formula, frame: pd.DataFrame) -> Design:
        design = designs.design_of(formula, frame, self.table)
        if len(design.names) != 1 or design.encoding.levels:
            raise DataError(f"In {self.syntax.text!r}, {design.structure.terms[0].name} must be one column of numbers.")
        return design

    def _grouping(self, term: GroupTerm, slopes: Formula, frame: pd.DataFrame, rows: np.ndarray) -> Grouping:
        columns = [self.factors[name] for name in term.columns]
        levels = tuple(tuple(column.levels(rows)) for column in columns)
        codes = np.column_stack([column.series(rows).cat.codes.astype(int) for column in columns])
        design, names = designs.design_of(slopes, frame, self.table), tuple(column.name for column in columns)
        if not (slopes.intercept or design.names):
            raise ModelError(f"In {self.syntax.text!r}, the term of {':'.join(names)} has no effect. Write (1 | g).")
        return Grouping(design, slopes.intercept, term.correlated, names, levels, codes)


def _as_factor(code: str) -> str:
    """An expression as one factor of a formula."""
    return code if column_in(code) or call_in(code)[0] else f"I({code})"
