"""The types that a file may hold, under names that never change. Nothing else is ever built from a file."""

from __future__ import annotations

import dataclasses
from typing import Any

from jbayes import basis, circular, conjugate, diagnostics, evidence, gp, interop, regression, results, sampling
from jbayes.conjugate import Batched
from jbayes.interop import Encoding, FormulaFit, GaussianPrediction, GroupFits, ResponsePrediction
from jbayes.sampling import Draws, ResumeState

_PACKAGES = basis, circular, conjugate, diagnostics, evidence, gp, interop, regression, results, sampling
TYPES: dict[str, Any] = {name: kind for package in _PACKAGES for name, kind in package.SAVED_TYPES.items()}
NAMES = {kind: name for name, kind in TYPES.items()}
# Code, data, and states whose layout may change. They have defaults, or None.
_NOT_SAVED = {
    Draws: ("target",),
    FormulaFit: ("_source",),
    GaussianPrediction: ("_index",),
    ResponsePrediction: ("_index",),
    ResumeState: ("kernel", "carries", "size", "next_step"),
}
# The fields that a type has gained, each with the value that stands for it in a file that lacks it.
_ADDED: dict[Any, dict[str, Any]] = {
    Draws: {"_dims": (), "_coords": ()},
    Encoding: {"exact_levels": False, "logical": True},
    FormulaFit: {"_priors": None, "_ranges": None},
    ResponsePrediction: {"new_groups": {}},
    GroupFits: {"notes": ()},
    gp.Fit: {"_learned": None},
    ResumeState: {"retries": 0, "missed": None, "nuts": False},
}


def fields_of(kind: Any) -> tuple[str, ...]:
    if issubclass(kind, Batched):
        return (*kind._axes, *kind._static)
    names = kind._fields if issubclass(kind, tuple) else [field.name for field in dataclasses.fields(kind)]
    return tuple(name for name in names if name not in _NOT_SAVED.get(kind, ()))


def build(kind: Any, fields: dict[str, Any]) -> Any:
    fields = _ADDED.get(kind, {}) | fields
    if kind is ResumeState and "factor" in fields:
        # In format versions 1 and 2, one factor lengthens both the thinning and the warm-up.
        fields = {"warmup": fields["factor"]} | fields
    if fields.keys() != {*fields_of(kind)}:
        raise ValueError(f"its {NAMES[kind]} has the fields {', '.join(fields)}")
    if issubclass(kind, Batched):
        return kind._of(**fields)
    return kind(**fields, target=None) if kind is Draws else kind(**fields)
