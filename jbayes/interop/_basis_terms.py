"""The bases of jbayes as functions of formulas, such as ``bspline(x, 8)``."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from formulaic.transforms import stateful_transform

from jbayes import basis


def inputs_among(arguments: Sequence[Any]) -> np.ndarray:
    """The leading arguments of a call, which are columns, side by side."""
    columns = itertools.takewhile(lambda value: hasattr(value, "shape"), arguments)
    return np.column_stack([np.asarray(column * 1.0, float) for column in columns])


def _term(factory: Callable[..., basis.Basis]) -> Any:
    """The leading arguments are columns, and the rest are the factory's. The state holds the learned basis."""

    @stateful_transform
    def term(*arguments: Any, _state: Any = None, **options: Any) -> dict[int, np.ndarray]:
        x = inputs_among(arguments)
        if "basis" not in _state:
            _state["basis"] = factory(*arguments[x.shape[1] :], **options).learn(x)
        return dict(enumerate(np.asarray(_state["basis"](x)).T))

    return term


BASES = {
    name: _term(getattr(basis, name)) for name in ("bspline", "fourier", "gaussian", "polynomial", "sigmoid", "wavelet")
}
