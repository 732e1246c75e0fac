"""What all figures share."""

from __future__ import annotations

from typing import Any

import numpy as np

from jbayes._core.extras import optional
from jbayes._core.inputs import as_array, require_finite
from jbayes.errors import DataError

_POINTS = 256
# A legend with more entries than this would hide the figure.
MOST_LABELS = 12


def axes(ax: Any, **options: Any) -> Any:
    if ax is not None:
        return ax
    pyplot = optional("matplotlib.pyplot", "plot", "jb.plot")
    return pyplot.subplots(layout="constrained", subplot_kw=options)[1]


def literal(text: Any) -> str:
    """Text that matplotlib shows as it is, and never reads as mathematics."""
    return str(text).replace("$", r"\$")


def legend(ax: Any, lines: Any, labels: Any, **options: Any) -> None:
    """Given apart from their lines, labels may start with an underscore."""
    if 0 < len(labels) <= MOST_LABELS:
        ax.legend(lines, [literal(label) for label in labels], frameon=False, **options)


def column(name: str, value: Any) -> np.ndarray:
    array = np.asarray(as_array(name, value), float)
    if array.ndim not in (1, 2) or array.size != len(array) or not array.size:
        raise DataError(f"{name} has shape {array.shape}, but this figure needs one column of numbers.")
    require_finite(name, array)
    return array.ravel()


def grid(x: Any) -> np.ndarray:
    """Even points over the range of ``x``."""
    values = column("x", x)
    return np.linspace(values.min(), values.max(), _POINTS)


def name_of(value: Any, default: str) -> str:
    """That of a pandas or Polars series."""
    return literal(getattr(value, "name", None) or default)


def require_single(array: Any, axes: int, what: str) -> None:
    if np.ndim(array) != axes:
        raise DataError(f"This figure is of one {what}, not of a batch. Pick one problem.")
