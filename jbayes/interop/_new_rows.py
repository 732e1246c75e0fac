"""The design of new rows, under the encoding that a fit learned."""

from __future__ import annotations

import ast
import copy
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec
from formulaic.parser.types import Factor

from jbayes.errors import DataError, StorageError
from jbayes.interop._columns import Column, read_like
from jbayes.interop._designs import design_matrix, evaluate, usable_rows
from jbayes.interop._fitted import Encoding
from jbayes.interop._formulas import Formula, parse_formula, placeholders
from jbayes.interop._tables import Table, excerpt


def parsed(encoding: Encoding) -> Formula:
    """The formula, checked like one that was typed, since it may come from a file."""
    empty = Table(list(encoding.header), [np.zeros(0)] * len(encoding.header), np.zeros(0, int))
    return parse_formula(encoding.formula, empty, {})


def inputs_of(encoding: Encoding) -> dict[str, str]:
    """The name of each column that the terms read, by its placeholder."""
    formula = parsed(encoding)
    return {name: formula.show(name) for name in placeholders(str(formula.terms))}


def new_design(encoding: Encoding, table: Table) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """A row for each of the table's, and by reason the rows that are NaN."""
    formula = parsed(encoding)
    columns = {name: read_like(table, own, encoding.kinds[name]) for name, own in inputs_of(encoding).items()}
    for name, column in columns.items():
        if column.is_categorical:
            known = np.flatnonzero(~column.missing)
            require_seen(column.name, column.values[known], encoding.kinds[name], table, known)
    rows, dropped = usable_rows(len(table), columns, [formula], response=False)
    x = np.full((len(table), len(encoding.names)), np.nan)
    if not (rows.any() and encoding.names):
        return x, dropped
    frame = pd.DataFrame({name: _series(column, rows, encoding.kinds[name]) for name, column in columns.items()})
    for factor, levels in encoding.levels.items():
        if isinstance(node := ast.parse(factor, mode="eval").body, ast.Call) and node.args:
            values = evaluate(formula, ast.unparse(node.args[0]), frame)
            require_seen(formula.show(factor), np.asarray(values, object), levels, table, np.flatnonzero(rows))
    coders = {factor: (Factor.Kind.CATEGORICAL, {"categories": levels}) for factor, levels in encoding.levels.items()}
    spec = ModelSpec(formula.terms, transform_state=copy.deepcopy(encoding.transforms), encoder_state=coders)
    found, names, _ = design_matrix(formula, spec, frame)
    if tuple(names) != encoding.names:
        raise StorageError(f"{encoding.formula!r} no longer gives the columns that it was fitted with. Fit it again.")
    x[rows] = found
    return x, dropped


def _series(column: Column, rows: np.ndarray, levels: Any) -> Any:
    return pd.Categorical(column.values[rows], list(levels)) if column.is_categorical else column.values[rows]


def require_seen(name: str, values: np.ndarray, levels: Any, table: Table, rows: np.ndarray) -> None:
    """formulaic would code a new level as the baseline."""
    known = set(levels)
    for row, value in ((row, value) for row, value in zip(rows, values, strict=True) if value not in known):
        shown = ", ".join(repr(str(level)) for level in levels[:8]) + ", ..." * (len(levels) > 8)
        raise DataError(
            f"{name!r} has {excerpt(str(value))} on {table.where(row)}, a level that the fit has not seen. Its levels "
            f"are {shown}. Mend the value, or fit again with such rows."
        )
