"""How a design's columns are made of basis functions and plain factors, which is all that its prior needs to know."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from formulaic import FactorValues, ModelSpec
from formulaic.parser.types import Factor
from formulaic.utils.cast import as_columns

from jbayes.interop._design.formulas import SHRUNK, Formula, placeholders

if TYPE_CHECKING:
    from jaxtyping import Float, Int


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """A term's columns, and its plain factors as they are before any coding.

    Those read the table's columns ``inputs``. ``cells`` numbers the combinations of their levels, and is None if none
    is a category. ``numbers`` has the products of the others.
    """

    name: str
    columns: list[int]
    inputs: frozenset[str]
    cells: Int[np.ndarray, " row"] | None
    numbers: Float[np.ndarray, "row product"]


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """The columns that are multiples of one basis function, or of one product of them. ``curve`` has its values.

    For the plain columns it is None. ``terms`` has the simplest first, each with its columns in this block.
    """

    curve: Float[np.ndarray, " row"] | None
    terms: list[Term]


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """Each column of the design is its block's curve times the same column of ``cofactors``."""

    terms: list[Term]
    blocks: list[Block]
    cofactors: Float[np.ndarray, "row column"]


def is_basis(factor: str) -> bool:
    return any(isinstance(node, ast.Name) and node.id in SHRUNK for node in ast.walk(ast.parse(factor, mode="eval")))


def without_bases(values: Mapping[str, Any]) -> dict[str, Any]:
    """The factors' values with 1 in place of every basis function."""

    def ones(value: Any) -> Any:
        columns = as_columns(value)
        found = (
            {k: np.ones(len(own)) for k, own in columns.items()} if isinstance(columns, dict) else np.ones(len(value))
        )
        return FactorValues(found, metadata=value.__formulaic_metadata__) if isinstance(value, FactorValues) else found

    return {factor: ones(value) if is_basis(factor) else value for factor, value in values.items()}


def structure_of(formula: Formula, spec: ModelSpec, values: Mapping[str, Any], cofactors: np.ndarray) -> Structure:
    """From the factors' ``values``, and the ``spec`` that formulaic has coded them by."""
    names, terms = spec.column_names[formula.intercept :], []
    bases = {factor: _labelled(value) for factor, value in values.items() if is_basis(factor)}
    members: dict[frozenset[tuple[str, str]], list[Term]] = {}
    for source, index in sorted(spec.term_indices.items(), key=lambda item: _complexity(item[0])):
        if not source.degree:
            continue
        factors, columns = [factor.expr for factor in source.factors], [k - formula.intercept for k in index]
        plain = {factor: values[factor] for factor in factors if factor not in bases}
        terms.append(_term(":".join(map(formula.show, factors)), columns, plain, spec, len(cofactors)))
        own: dict[frozenset[tuple[str, str]], list[int]] = {}
        for k in columns:
            found = ((f, re.search(rf"(?:^|:){re.escape(f)}(?:\[(\w+)\])?", names[k])) for f in factors if f in bases)
            own.setdefault(frozenset((factor, match[1] or "") for factor, match in found if match), []).append(k)
        for functions, part in own.items():
            members.setdefault(functions, []).append(dataclasses.replace(terms[-1], columns=part))
    blocks = [
        Block(np.prod([bases[factor][label] for factor, label in functions], axis=0) if functions else None, parts)
        for functions, parts in members.items()
    ]
    return Structure(terms, blocks, cofactors)


def _complexity(term: Any) -> tuple[int, int]:
    """This puts x before I(x**2), and both before x:z."""
    code = " ".join(factor.expr for factor in term.factors)
    return len(set(placeholders(code))), sum(not factor.expr.isidentifier() for factor in term.factors)


def _labelled(value: Any) -> dict[str, np.ndarray]:
    """The columns of a numeric factor, by what their names have in brackets."""
    columns = as_columns(value)
    items = columns.items() if isinstance(columns, dict) else [("", columns)]
    return {str(label): np.asarray(column, float) for label, column in items}


def _term(name: str, columns: list[int], plain: dict[str, Any], spec: ModelSpec, count: int) -> Term:
    coded = [factor for factor in plain if spec.encoder_state.get(factor, [None])[0] is Factor.Kind.CATEGORICAL]
    cells, numbers = np.zeros(count, int) if coded else None, np.broadcast_to(1.0, (count, 1))
    for factor in plain if coded else ():
        if factor in coded:
            codes, levels = pd.factorize(np.asarray(plain[factor], object))
            cells = pd.factorize(cells * len(levels) + codes)[0]  # type: ignore[operator]
        else:
            numbers = np.hstack([numbers * column[:, None] for column in _labelled(plain[factor]).values()])
    return Term(name, columns, frozenset(placeholders(" ".join(plain))), cells, numbers)
