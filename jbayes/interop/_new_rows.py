"""The design of new rows, under the encoding that a fit learned."""

from __future__ import annotations

import ast
import copy
import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from jbayes.errors import DataError, StorageError
from jbayes.interop._basis_terms import BASES, inputs_among
from jbayes.interop._columns import Column, categorical, read_like
from jbayes.interop._designs import design_matrix, factor_values, usable_rows
from jbayes.interop._factors import as_number, evaluate
from jbayes.interop._fitted import Encoding
from jbayes.interop._formulas import Formula, parse_formula, placeholders
from jbayes.interop._tables import Table, excerpt
from jbayes.regression import widened
from jbayes.results import FAR


def parsed(encoding: Encoding) -> Formula:
    """The formula, checked like one that was typed, since it may come from a file."""
    empty = Table(list(encoding.header), [np.zeros(0)] * len(encoding.header), np.zeros(0, int))
    return dataclasses.replace(parse_formula(encoding.formula, empty, {}), logical=encoding.logical)


def inputs_of(encoding: Encoding) -> dict[str, str]:
    """The name of each column that the terms read, by its placeholder."""
    formula = parsed(encoding)
    return {name: formula.show(name) for name in placeholders(str(formula.terms))}


def new_design(encoding: Encoding, table: Table) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """A row for each of the table's, and by reason the rows that are NaN."""
    formula, states = parsed(encoding), copy.deepcopy(encoding.transforms)
    frame, rows, dropped = _usable(encoding, formula, table)
    x = np.full((len(table), len(encoding.names)), np.nan)
    if not (rows.any() and encoding.names):
        return x, dropped
    for factor, levels in encoding.levels.items():
        if isinstance(node := ast.parse(factor, mode="eval").body, ast.Call) and node.args:
            values = evaluate(formula, ast.unparse(node.args[0]), frame, states)
            require_seen(formula.show(factor), np.asarray(values, object), levels, table, np.flatnonzero(rows))
    found, names, _ = design_matrix(formula, factor_values(formula, frame, states), frame, encoding.levels)
    if tuple(names) != encoding.names:
        raise StorageError(f"{encoding.formula!r} no longer gives the columns that it was fitted with. Fit it again.")
    x[rows] = found
    return x, dropped


def beyond_range(encoding: Encoding, table: Table) -> tuple[np.ndarray, np.ndarray] | None:
    """For each row, whether a basis, spline or ``poly`` extrapolates there, and whether it does so far.

    None if the formula has none of them.
    """
    formula, states = parsed(encoding), copy.deepcopy(encoding.transforms)
    nodes = (node for term in formula.factors for factor in term for node in ast.walk(ast.parse(factor)))
    calls = {ast.unparse(node): node for node in nodes if isinstance(node, ast.Call)}
    curves = {code: node for code, node in calls.items() if {"basis", "lower_bound"} & states.get(code, {}).keys()}
    if not curves:
        return None
    frame, rows, _ = _usable(encoding, formula, table)
    flags = np.zeros((2, len(table)), bool)
    for code, node in curves.items() if rows.any() else ():
        x = inputs_among([as_number(evaluate(formula, ast.unparse(part), frame, states)) for part in node.args])
        if ast.unparse(node.func) in BASES:
            flags[:, rows] |= [basis.outside(x) for basis in (states[code]["basis"], widened(states[code]["basis"]))]
        elif not states[code].get("cyclic"):
            low, high = states[code]["lower_bound"], states[code]["upper_bound"]
            flags[:, rows] |= np.maximum(low - x[:, 0], x[:, 0] - high) > np.array([[0], [FAR * (high - low)]])
    return flags[0], flags[1]


def _usable(encoding: Encoding, formula: Formula, table: Table) -> tuple[pd.DataFrame, np.ndarray, dict[str, Any]]:
    """The inputs in the rows that can be used, which rows those are, and by reason the others."""
    kinds, exact = encoding.kinds, encoding.exact_levels
    columns = {name: read_like(table, own, kinds[name], exact) for name, own in inputs_of(encoding).items()}
    for name, column in columns.items():
        if column.is_categorical:
            known = np.flatnonzero(~column.missing)
            require_seen(column.name, column.values[known], kinds[name], table, known)
    rows, dropped = usable_rows(len(table), columns, [formula], response=False)
    return pd.DataFrame({name: _series(column, rows, kinds[name]) for name, column in columns.items()}), rows, dropped


def _series(column: Column, rows: np.ndarray, levels: Any) -> Any:
    return categorical(column.values[rows], levels) if column.is_categorical else column.values[rows]


def require_seen(name: str, values: np.ndarray, levels: Any, table: Table, rows: np.ndarray) -> None:
    """formulaic would code a new level as the baseline."""
    known = set(levels)
    for row, value in ((row, value) for row, value in zip(rows, values, strict=True) if value not in known):
        shown = ", ".join(repr(str(level)) for level in levels[:8]) + ", ..." * (len(levels) > 8)
        raise DataError(
            f"{name!r} has {excerpt(str(value))} on {table.where(row)}, a level that the fit has not seen. Its levels "
            f"are {shown}. Mend the value, or fit again with such rows."
        )
