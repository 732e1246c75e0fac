"""Text and categorical inputs: the model gets codes, and the target remembers their labels."""

from __future__ import annotations

import dataclasses
import datetime
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jbayes._core.inputs import is_tracer, label
from jbayes.errors import DataError
from jbayes.models._conditioned import Conditioned, T
from jbayes.models._program import is_pandas

# Starts the key, among a target's constants, of an input's labels.
_LABELS = "the labels of "


@dataclasses.dataclass(frozen=True)
class Labels:
    """The label of each code."""

    values: tuple[Any, ...]

    @functools.cached_property
    def codes(self) -> dict[Any, int]:
        return {value: code for code, value in enumerate(self.values)}

    def __hash__(self) -> int:
        # A constant is hashed at every call of a compiled program.
        return len(self.values)

    def joined(self, others: Iterable[Any]) -> Labels:
        """These labels, and after them any others."""
        return Labels(tuple(dict.fromkeys([*self.values, *others])))


@dataclasses.dataclass(frozen=True)
class Column:
    """An input as ``codes`` of its ``labels``."""

    codes: np.ndarray
    labels: Labels

    def under(self, labels: Labels) -> np.ndarray:
        """Its codes among more labels."""
        return np.asarray(np.array([labels.codes.get(value, -1) for value in self.labels.values], int)[self.codes])

    @property
    def used(self) -> list[Any]:
        return [self.labels.values[code] for code in np.unique(self.codes)]


def count_name(name: str) -> str:
    """The input that gets the number of labels."""
    return f"num_{name}"


def labels_of(target: Conditioned) -> dict[str, Labels]:
    return {key.removeprefix(_LABELS): value for key, value in target.constants if key.startswith(_LABELS)}


def relabelled(target: T, labels: Mapping[str, Labels | None]) -> T:
    """The target with these inputs' labels, or without them where they are None."""
    constants = dict(target.constants) | {_LABELS + name: own for name, own in labels.items()}
    kept = (pair for pair in constants.items() if pair[1] is not None or not pair[0].startswith(_LABELS))
    return dataclasses.replace(target, constants=tuple(sorted(kept)))


def is_text(value: Any) -> bool:
    """Whether it is an array or a column of text, or a categorical one."""
    if is_tracer(value) or isinstance(value, str | Mapping | None):
        return False
    if is_pandas(getattr(value, "dtype", None), "CategoricalDtype"):
        return True
    if getattr(getattr(value, "dtype", None), "kind", "O") not in "OUT":
        return False
    if isinstance(value, list | tuple):
        return any(isinstance(part, str) or (np.ndim(part) > 0 and is_text(part)) for part in _first_few(value))
    array = np.asarray(value if hasattr(value, "__array__") else ())
    return array.dtype.kind in "OUT" and any(isinstance(part, str) for part in array.flat)


def _first_few(values: Sequence[Any]) -> list[Any]:
    """Enough of a list to tell text from numbers. NaN and None may stand for either."""
    return next(([part] for part in values if part is not None and not (isinstance(part, float) and part != part)), [])


def as_column(name: str, value: Any) -> Column:
    """A categorical column keeps the order of its categories, and those that do not occur. Others are sorted."""
    import pandas as pd

    if is_tracer(value):
        raise DataError(f"{name} takes labels, which cannot be traced. Give them from outside jit and vmap.")
    if is_pandas(getattr(value, "dtype", None), "CategoricalDtype"):
        column = pd.Categorical(value)
        codes, values = np.asarray(column.codes, int), column.categories
    elif type(getattr(value, "dtype", None)).__name__ == "Enum":
        # This is Polars's name for categories in a stated order.
        return as_column(name, pd.Categorical(value.to_list(), value.dtype.categories.to_list()))
    else:
        array = np.asarray(value).astype(object) if hasattr(value, "dtype") else np.asarray(value, object)
        hidden = np.ma.getmaskarray(value) if np.ma.isMaskedArray(value) else False
        codes, values = pd.factorize(np.where(hidden, None, array).ravel(), sort=True)  # type: ignore[call-overload]
        codes = codes.reshape(array.shape)
    if (codes < 0).any():
        place = label(name, tuple(np.argwhere(codes < 0)[0]))
        raise DataError(f"{place} has no label. Drop such rows, or give them a label of their own.")
    return Column(codes, Labels(tuple(map(_plain, values))))


def _plain(value: Any) -> Any:
    """A label that can be saved. An interval or a period becomes its text."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, str | int | float | datetime.date | datetime.time) else str(value)
