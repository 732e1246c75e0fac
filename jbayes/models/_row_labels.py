"""Carrying the index of pandas inputs to the tables of predictions, so that those line up with the frame's rows."""

from __future__ import annotations

import dataclasses
import re
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jbayes._core.inputs import is_tracer
from jbayes.models._axes import arrays_along
from jbayes.models._conditioned import Conditioned, RowLabels, T
from jbayes.models._program import PREFIX, Values, is_pandas

if TYPE_CHECKING:
    import pandas as pd


def with_row_labels(target: T, values: Values) -> T:
    """The target, which has just been given these ``values``, with the index of each that has one."""
    known = {name: own for name, own in target.row_labels.of.items() if name not in values}
    known |= {name: (index, _checksum(target, name)) for name, index in _indexes(values).items()}
    return dataclasses.replace(target, row_labels=RowLabels(known)) if known or target.row_labels.of else target


class RowFinder:
    """Which index, if any, runs along each axis of what the ``fitted`` target predicts as ``new``, at ``inputs``."""

    def __init__(self, fitted: Conditioned, new: Conditioned, inputs: Values) -> None:
        # A compiled function returns the labels of the first target that it saw, so they count only with their data.
        known = {name: own for name, (own, check) in fitted.row_labels.of.items() if check == _checksum(fitted, name)}
        known, given = {name: own for name, own in known.items() if name not in inputs}, _indexes(inputs)
        renewed = any(not isinstance(value, int | float | str | None) for value in inputs.values())
        self.fitted, self.latest = fitted, list((given if renewed else known).values())
        self.by_key = {key: index for name, index in (known | given).items() for key in _keys(new, name)}
        self.along = arrays_along(new) if self.by_key else {}

    def __call__(self, name: str, shape: Sequence[int]) -> list[pd.Index | None]:
        """An axis has the index that all the inputs along it share."""
        along = own if len(own := self.along.get(name, ())) == len(shape) else ((),) * len(shape)
        found = [[self.by_key[key] for key in keys if key in self.by_key] for keys in along]
        variable = self.fitted.variables.get(name)
        if not any(found) and shape and variable and variable.role == "observed":
            # The model may reach its observations by steps that cannot be followed, or read no input at all.
            found[0] = self.latest
        found = [[index for index in own if len(index) == size] for own, size in zip(found, shape, strict=True)]
        return [own[0] if own and all(map(own[0].equals, own)) else None for own in found]


def _indexes(values: Values) -> dict[str, pd.Index]:
    return {name: value.index for name, value in values.items() if is_pandas(value, "Series", "DataFrame")}


def _keys(target: Conditioned, name: str) -> list[str]:
    """Those of an input's arrays. A frame has one for each column."""
    pattern = re.compile(rf"({PREFIX})?{re.escape(name)}([\[.].*)?", re.S)
    return sorted(filter(pattern.fullmatch, target.data))


def _checksum(target: Conditioned, name: str) -> tuple[int, ...]:
    arrays = (target.data[key] for key in _keys(target, name))
    return tuple(zlib.crc32(np.asarray(array, float).tobytes()) for array in arrays if not is_tracer(array))
