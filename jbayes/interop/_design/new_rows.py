"""The design of new rows, under the encoding that a fit learned."""

from __future__ import annotations

import ast
import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from jbayes._tables import Column, Table, excerpt, read_like
from jbayes.errors import DataError, StorageError
from jbayes.interop._design.designs import design_matrix, factor_values, usable_rows
from jbayes.interop._design.factors import as_number, evaluate
from jbayes.interop._design.formulas import (
    BASES,
    Formula,
    has_response,
    inputs_among,
    parse_formula,
    parse_terms,
    placeholders,
)
from jbayes.interop._encoding import Encoding
from jbayes.regression import widened
from jbayes.results import FAR


def parsed(encoding: Encoding) -> Formula:
    """The formula, checked like one that was typed, since it may come from a file."""
    empty = Table(list(encoding.header), [np.zeros(0)] * len(encoding.header), np.zeros(0, int))
    text = encoding.formula
    found = parse_formula(text, empty, {}) if has_response(text) else parse_terms(text, empty, {}, text)
    return dataclasses.replace(found, logical=encoding.logical)


def inputs_of(encoding: Encoding) -> dict[str, str]:
    """The name of each column that the terms read, by its placeholder."""
    formula = parsed(encoding)
    return {name: formula.show(name) for name in placeholders(str(formula.terms))}


class NewRows:
    """A table's rows as a fit sees them. ``dropped`` has, by reason, those that have no design.

    ``change`` may replace each column once it is read. ``numbers`` has those of numbers or dates, by name.
    """

    def __init__(self, encoding: Encoding, table: Table, change: Callable[[Column], Column] | None = None) -> None:
        self.encoding, self.table, self.formula = encoding, table, parsed(encoding)
        self.states = copy.deepcopy(encoding.transforms)
        kinds, exact = encoding.kinds, encoding.exact_levels
        columns = {name: read_like(table, own, kinds[name], exact) for name, own in inputs_of(encoding).items()}
        columns = columns if change is None else {name: change(column) for name, column in columns.items()}
        for name, column in columns.items():
            if column.is_categorical:
                known = np.flatnonzero(~column.missing)
                require_seen(column.name, column.values[known], kinds[name], table, known)
        self.numbers = {column.name: column.values for column in columns.values() if not column.is_categorical}
        # What was assumed in reading the columns of numbers.
        self.notes = [note for column in columns.values() for note in column.notes]
        self.rows, self.dropped = usable_rows(len(table), columns, [self.formula], response=False)
        self.frame = pd.DataFrame({name: own.series(self.rows, kinds[name]) for name, own in columns.items()})

    def _value(self, node: ast.expr) -> Any:
        return evaluate(self.formula, ast.unparse(node), self.frame, self.states)

    @functools.cached_property
    def design(self) -> np.ndarray:
        """A row for each of the table's, which is NaN if it is dropped."""
        encoding, formula, frame = self.encoding, self.formula, self.frame
        x = np.full((len(self.table), len(encoding.names)), np.nan)
        if not (self.rows.any() and encoding.names):
            return x
        for factor, levels in encoding.levels.items():
            if isinstance(node := ast.parse(factor, mode="eval").body, ast.Call) and node.args:
                values = np.asarray(self._value(node.args[0]), object)
                require_seen(formula.show(factor), values, levels, self.table, np.flatnonzero(self.rows))
        found, names, _ = design_matrix(formula, factor_values(formula, frame, self.states), frame, encoding.levels)
        if tuple(names) != encoding.names:
            raise StorageError(f"{formula.text!r} no longer gives the columns that it was fitted with. Fit it again.")
        x[self.rows] = found
        return x

    @functools.cached_property
    def beyond_range(self) -> np.ndarray | None:
        """Two rows of flags: where a basis, spline or ``poly`` extrapolates, and where it does so far.

        None if the formula has none of them.
        """
        states, rows = self.encoding.transforms, self.rows
        nodes = (node for term in self.formula.factors for factor in term for node in ast.walk(ast.parse(factor)))
        calls = {ast.unparse(node): node for node in nodes if isinstance(node, ast.Call)}
        curves = {code: node for code, node in calls.items() if {"basis", "lower_bound"} & states.get(code, {}).keys()}
        flags = np.zeros((2, len(self.table)), bool)
        for code, node in curves.items() if rows.any() else ():
            x, state = inputs_among([as_number(self._value(part)) for part in node.args]), states[code]
            if ast.unparse(node.func) in BASES:
                flags[:, rows] |= [basis.outside(x) for basis in (state["basis"], widened(state["basis"]))]
            elif not state.get("cyclic"):
                low, high = state["lower_bound"], state["upper_bound"]
                flags[:, rows] |= np.maximum(low - x[:, 0], x[:, 0] - high) > np.array([[0], [FAR * (high - low)]])
        return flags if curves else None


def require_seen(name: str, values: np.ndarray, levels: Any, table: Table, rows: np.ndarray) -> None:
    """formulaic would code a new level as the baseline."""
    known = set(levels)
    for row, value in ((row, value) for row, value in zip(rows, values, strict=True) if value not in known):
        shown = ", ".join(repr(str(level)) for level in levels[:8]) + ", ..." * (len(levels) > 8)
        raise DataError(
            f"{name!r} has {excerpt(str(value))} on {table.where(row)}, a level that the fit has not seen. Its levels "
            f"are {shown}. Mend the value, or fit again with such rows."
        )
