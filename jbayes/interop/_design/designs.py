"""Design matrices for formulas whose evidences are to be compared: one response, on the same rows."""

from __future__ import annotations

import ast
import dataclasses
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec, SimpleFormula
from formulaic.parser.types import Factor, Term

from jbayes._core.inputs import first_few
from jbayes._core.memory import require_memory
from jbayes._tables import Column, Table, level_index, quoted, read_labels
from jbayes.errors import DataError, ModelError
from jbayes.interop._design.blocks import Structure, is_basis, structure_of, without_bases
from jbayes.interop._design.factors import as_number, computing, evaluate
from jbayes.interop._design.formulas import Formula, parse_formula, placeholders
from jbayes.interop._encoding import Encoding

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

MIN_ROWS = 3
# With more levels than this for each row, a category mostly names the rows.
_CROWDED = 0.75
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.I)


@dataclasses.dataclass(frozen=True, eq=False)
class Design:
    """One formula's columns and their names. The intercept is not among them.

    ``numbers`` has, by name, the table's columns of numbers or dates that the terms read.
    """

    formula: str
    x: Float[np.ndarray, "row column"]
    names: list[str]
    encoding: Encoding
    structure: Structure
    numbers: dict[str, Float[np.ndarray, " row"]]


@dataclasses.dataclass(frozen=True, eq=False)
class Designs:
    """What the formulas are fitted to. ``dropped`` maps each reason to its rows of the table, each under one reason.

    ``groups`` has the label of each row that is used, if the table has a column of them.
    """

    response: str
    y: Float[np.ndarray, " row"]
    intercept: bool
    designs: list[Design]
    dropped: dict[str, Int[np.ndarray, " dropped"]]
    notes: list[str]
    groups: Any = None

    def used(self, count: int) -> Bool[np.ndarray, " row"]:
        """Which of the table's ``count`` rows are not dropped."""
        return ~np.isin(np.arange(count), np.concatenate([np.zeros(0, int), *self.dropped.values()]))


def build_designs(table: Table, texts: Sequence[str], by: str | None = None) -> Designs:
    """The response and a design for each formula, on the rows that all of them can use."""
    known: dict[str, Column] = {}
    formulas = [parse_formula(text, table, known) for text in texts]
    _require_comparable(formulas)
    columns = {name: column for formula in formulas for name, column in formula.columns.items()}
    groups = {} if by is None else {"groups": read_labels(table, table.find(by))}
    rows, dropped = usable_rows(len(table), columns | groups, formulas)
    require_rows(rows, dropped)

    frame, first = frame_of(columns, rows), formulas[0]
    y = _response(first, frame)
    notes = column_notes((columns | groups).values(), rows)
    if rows[-1]:
        notes += _totals(table, first.columns[placeholders(first.response)[0]])
    designs = []
    for formula in formulas:
        notes += check_levels(formula, frame)
        designs.append(design_of(formula, frame, table))
        notes += dependence(designs[-1], first.intercept)
    labels = groups["groups"].values[rows] if groups else None
    return Designs(first.show(first.response), y, first.intercept, designs, dropped, list(dict.fromkeys(notes)), labels)


def require_rows(rows: Bool[np.ndarray, " row"], dropped: Mapping[str, np.ndarray]) -> None:
    if rows.sum() < MIN_ROWS:
        causes = "".join(f"; {reason} in {len(found):,}" for reason, found in dropped.items())
        raise DataError(f"{rows.sum()} of {len(rows):,} rows can be used, and a fit needs {MIN_ROWS}{causes}.")


def column_notes(columns: Iterable[Column], rows: Bool[np.ndarray, " row"]) -> list[str]:
    return [note for column in columns for note in (*column.notes, *_lost_levels(column, rows))]


def _require_comparable(formulas: list[Formula]) -> None:
    first, seen = formulas[0], dict[Any, Formula]()
    for formula in formulas:
        both = f"{first.text!r} and {formula.text!r}"
        if formula.response != first.response:
            raise ModelError(
                f"{both} have different responses. An evidence is a density of the response, so only those of the same "
                "response under the same transform compare. Fit them separately."
            )
        if formula.intercept != first.intercept:
            raise ModelError(
                f"{both} differ in having an intercept. Its flat prior puts an arbitrary constant in the evidence, "
                "which cancels only if all formulas have one, or none has. Fit them separately."
            )
        twin = seen.setdefault(frozenset(map(frozenset, formula.factors)), formula)
        if twin is not formula:
            raise ModelError(f"{twin.text!r} and {formula.text!r} are one model, which would count twice. Give one.")
        predictors = {formula.show(name) for name in placeholders(str(formula.terms))}
        if predictors >= {formula.show(name) for name in placeholders(formula.response)}:
            raise ModelError(f"{formula.text!r} predicts the response from itself. Take it out of the terms.")


def frame_of(columns: dict[str, Column], rows: Bool[np.ndarray, " row"]) -> pd.DataFrame:
    return pd.DataFrame({name: column.series(rows) for name, column in columns.items()}, range(rows.sum()))


def usable_rows(
    count: int, columns: dict[str, Column], formulas: list[Formula], response: bool = True
) -> tuple[Bool[np.ndarray, " row"], dict[str, Int[np.ndarray, " dropped"]]]:
    """Rows are dropped before anything is learned from them: one log 0 would spoil all of scale(log(x))."""
    rows, dropped = np.ones(count, dtype=bool), {}

    def drop(reason: str, found: np.ndarray) -> None:
        if len(found := found[rows[found]]):
            dropped[reason], rows[found] = found, False

    for column in columns.values():
        drop(f"{column.name} is missing", np.flatnonzero(column.missing))
    frame, complete = frame_of(columns, rows), np.flatnonzero(rows)
    for formula in formulas if len(complete) else []:
        for code in formula.pointwise_parts(response):
            values = evaluate(formula, code, frame)
            if pd.api.types.is_float_dtype(values):
                drop(f"{formula.show(code)} is not finite", complete[~np.isfinite(np.asarray(values))])
    return rows, dropped


def require_finite(formula: Formula, name: str, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise DataError(
            f"In {formula.text!r}, {name} is not finite in {np.sum(~np.isfinite(values)):,} of the rows used. Check "
            "for a constant column under scale or poly, a logarithm of centred values, or overflow."
        )


def _response(formula: Formula, frame: pd.DataFrame) -> Float[np.ndarray, " row"]:
    name, values = formula.show(formula.response), np.asarray(as_number(evaluate(formula, formula.response, frame)))
    if values.dtype.kind not in "biuf" or values.shape != (len(frame),) or formula.response.startswith("C("):
        raise DataError(f"The response {name!r} must be one column of numbers, not text or categories.")
    require_finite(formula, name, y := values.astype(float))
    if np.ptp(y) == 0:
        raise DataError(f"The response {name!r} is {y[0]:g} in every row used, so there is nothing to explain.")
    return y


def _lost_levels(column: Column, rows: Bool[np.ndarray, " row"]) -> list[str]:
    lost = sorted(set(column.values[~rows]) - set(column.values[rows]) - {None}) if column.is_categorical else []
    shown = first_few(lost, repr)
    return [f"These levels of {column.name!r} occur only in dropped rows, and are left out: {shown}."] * bool(lost)


def _totals(table: Table, column: Column) -> list[str]:
    """Refuse a last row that is labelled as the total and is one. Without the label, that may be chance."""
    if column.is_categorical:
        return []
    above, last = column.values[:-1][np.isfinite(column.values[:-1])], column.values[-1]
    if last == 0 or not math.isclose(above.sum(), last, rel_tol=1e-3):
        return []
    found = f"{column.name!r} on {table.where(-1)} is the sum of the rows above"
    if any(_TOTAL.fullmatch(str(cells[-1])) for cells in table.columns):
        raise DataError(f"{found}, so that is a row of totals and no observation. Delete it.")
    return [f"{found}. If that is a row of totals, delete it."] * bool(np.count_nonzero(above) > 2)


def _count_levels(formula: Formula, factor: str, frame: pd.DataFrame) -> int | None:
    """The number of levels of a factor, or None if it is numeric."""
    node = ast.parse(factor, mode="eval").body
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "C" and node.args:
        return len(pd.unique(np.ravel(evaluate(formula, ast.unparse(node.args[0]), frame))))
    return frame[factor].nunique() if factor in frame and formula.columns[factor].is_categorical else None


def check_levels(formula: Formula, frame: pd.DataFrame) -> list[str]:
    levels = {factor: _count_levels(formula, factor, frame) for term in formula.factors for factor in term}
    notes = []
    for factor, count in levels.items():
        name = formula.show(factor)
        if count == 1:
            notes.append(f"{name!r} has one level in the rows used, so it explains nothing.")
        elif count and count > _CROWDED * len(frame):
            found = f"{name!r} has {count:,} levels in {len(frame):,} rows, so it can hardly be told from the noise."
            if factor in frame:
                raise DataError(f"{found} Leave it out, or write C({quoted(name)}) if you do mean it.")
            notes.append(found)
    width = sum(math.prod(levels[factor] or 1 for factor in term) for term in formula.factors)
    require_memory(32 * len(frame) * width, f"The design of {formula.text!r}", "Use fewer levels or interactions.")
    return notes


def design_of(formula: Formula, frame: pd.DataFrame, table: Table) -> Design:
    states: dict[str, Any] = {}
    values = factor_values(formula, frame, states)
    x, names, spec = design_matrix(formula, values, frame, {})
    cofactors = design_matrix(formula, without_bases(values), frame, {})[0] if any(map(is_basis, values)) else x
    kinds = {
        name: tuple(frame[name].cat.categories.tolist()) if column.is_categorical else column.kind
        for name, column in formula.columns.items()
    }
    coded = {factor: state for factor, (_, state) in spec.encoder_state.items() if "categories" in state}
    levels = {factor: pd.Index(state["categories"], dtype=object).tolist() for factor, state in coded.items()}
    text = formula.text if formula.part is None else formula.part
    encoding = Encoding(text, tuple(table.names), kinds, _plain(states), levels, tuple(names))
    read = {name: formula.columns[name] for name in placeholders(str(formula.terms))}
    numbers = {column.name: frame[name].to_numpy() for name, column in read.items() if not column.is_categorical}
    return Design(text, x, names, encoding, structure_of(formula, spec, values, cofactors), numbers)


def ranges_of(designs: Iterable[Design], rows: Any) -> dict[str, tuple[float, float]]:
    """The least and the greatest value, in these rows, of each of the designs' ``numbers``."""
    columns = {name: values[rows] for design in designs for name, values in design.numbers.items()}
    return {name: (float(values.min()), float(values.max())) for name, values in columns.items()}


def factor_values(formula: Formula, frame: pd.DataFrame, states: dict[str, Any]) -> dict[str, Any]:
    """By each factor's code. ``states`` is that of :func:`evaluate`."""
    factors = dict.fromkeys(factor for term in formula.factors for factor in term)
    return {factor: evaluate(formula, factor, frame, states) for factor in factors}


def design_matrix(
    formula: Formula, values: Mapping[str, Any], frame: pd.DataFrame, levels: Mapping[str, list[Any]]
) -> tuple[np.ndarray, list[str], ModelSpec]:
    """The columns without the intercept, their names, and how formulaic has coded the factors' ``values``.

    A category that is not among ``levels`` gets those that it has in these rows.
    """
    terms = [
        Term(Factor(f.expr, eval_method="lookup") if f.expr in values else f for f in t.factors) for t in formula.terms
    ]
    coders = {factor: (Factor.Kind.CATEGORICAL, {"categories": level_index(own)}) for factor, own in levels.items()}
    with computing(formula, str(formula.terms)):
        spec = ModelSpec(SimpleFormula(terms), encoder_state=coders)
        matrix = spec.get_model_matrix(frame, context=values, na_action="ignore", output="numpy")
        x = np.asarray(matrix, dtype=float)[:, formula.intercept :]
    names = [formula.show(name) for name in matrix.model_spec.column_names[formula.intercept :]]
    for name, column in zip(names, x.T, strict=True):
        require_finite(formula, name, column)
    return np.ascontiguousarray(x), names, matrix.model_spec


def _plain(state: Any) -> Any:
    """Without the subclasses and wrappers that formulaic's transforms leave in their states."""
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    if isinstance(state, list):
        return [_plain(value) for value in state]
    return np.array(state)[()] if hasattr(state, "__array__") else state


def dependence(design: Design, intercept: bool) -> list[str]:
    """A note if the data cannot tell the coefficients apart."""
    x = design.x - design.x[0] * intercept
    size = np.abs(x).max(axis=0)
    if (size == 0).any():
        found = f"{design.names[int(np.argmin(size))]} is the same in every row used"
    elif x.size and np.linalg.matrix_rank(x / size) < x.shape[1]:
        found = "some columns are combinations of others"
    else:
        return []
    return [f"In {design.formula!r}, {found}, so the prior alone settles some coefficients."]
