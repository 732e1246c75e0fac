"""What a formula learned from its table. It can be loaded without pandas or formulaic."""

from __future__ import annotations

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True, eq=False)
class Encoding:
    """All that a formula learned from a table with this ``header``, as plain data.

    ``kinds`` has, for each placeholder, the kind of its numbers or its levels. ``transforms`` and ``levels`` are the
    states of the learned calls and of the categorical factors. ``names`` are those of the design's columns.

    The last two fields keep a saved fit to the columns that it was fitted to. Without ``exact_levels``, whole-number
    levels were rounded to float64. With ``logical``, arithmetic on booleans was NumPy's, where + is a logical or.
    """

    formula: str
    header: tuple[str, ...]
    kinds: dict[str, Any]
    transforms: dict[str, Any]
    levels: dict[str, list[Any]]
    names: tuple[str, ...]
    exact_levels: bool = True
    logical: bool = False
