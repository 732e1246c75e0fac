"""The error for an index that is out of range, which names the entry of the input that it came from."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from jbayes._core.inputs import label
from jbayes.errors import DataError, ModelError
from jbayes.models._arguments import PREFIX, is_pandas
from jbayes.models._lookups import COPY, Labels, Lookup, lookups
from jbayes.models._outline import COUNT, UNBOUNDED, Point
from jbayes.models._program import Values
from jbayes.models._traced import Traced, outside_values

_REMEDY = 'If that is intended, say what should happen, as with .at[index].get(mode="clip").'


def index_error(jaxpr: Any, lookup: Lookup, index: int, program: Traced, data: Values) -> Exception:
    """For a ``lookup`` of this jaxpr of the program that strays to ``index``."""
    # JAX has already added the size to a negative index.
    value = index - lookup.size if index < 0 else index
    problem = f"out of range for an axis of size {lookup.size}{f' at {lookup.source}' if lookup.source else ''}."
    if counts := sorted(name.removeprefix(COUNT) for name in lookup.labels if name.startswith(COUNT)):
        reach = "has no upper bound, so it can be" if abs(value) > UNBOUNDED // 2 else f"can be {value}, which is"
        return ModelError(
            f"An index that depends on the latent variable {' and '.join(counts)} {reach} {problem} "
            f"Make its support fit the array. {_REMEDY}"
        )
    held = dict(_held_arrays(program))
    arrays = {name.removeprefix(PREFIX): data[name] for name, *_ in program.signature.arrays}
    labels = _labels(jaxpr, lookup, list(arrays), held)
    # A Python integer is part of the program, so only its value can point to it.
    copied = [name for name in (*arrays, *held) if COPY + name in labels]
    copied += [name for name, array in held.items() if lookup.single and not labels and _is_integer(array)]
    for name in copied:
        array = np.asarray({**held, **arrays}[name])
        if len(places := np.argwhere(array == value)):
            hint = f"Codes must lie between 0 and {lookup.last}, and a new group needs an entry of its own."
            if value == lookup.last + 1 == array.max() and array.ndim and array.min() == 1:
                hint = f"The codes in {name} start at 1, but indices start at 0: subtract 1."
            return DataError(f"{label(name, tuple(places[0]))} is {value}, which is {problem} {hint} {_REMEDY}")
    hint = "Indices start at 0. If the codes start at 1, subtract 1. " * (value == lookup.size) + _REMEDY
    if names := [name for name in (*arrays, *held) if name in labels] or list(program.static_arrays):
        return DataError(f"An index computed from {' and '.join(names)} is {value}, which is {problem} {hint}")
    return ModelError(f"An index that the model computes is {value}, which is {problem} {hint}")


def _labels(jaxpr: Any, lookup: Lookup, inputs: list[str], held: Values) -> Labels:
    """What the lookup depends on and is a copy of, with the constants that equal a ``held`` array named after it."""
    known = [next((name for name, own in held.items() if _equal(own, constant)), None) for constant in jaxpr.consts]
    names = [*known, *inputs, *[None] * len(Point._fields)]
    found = lookups(jaxpr, [Labels([name, COPY + name] if name else []) for name in names])
    return next(own.labels for own in found if (own.path, own.component) == (lookup.path, lookup.component))


def _equal(array: np.ndarray, constant: Any) -> bool:
    return (
        array.shape == np.shape(constant)
        and array.dtype.kind == getattr(constant.dtype, "kind", "")
        and np.array_equal(array, constant)
    )


def _is_integer(array: np.ndarray) -> bool:
    return not array.ndim and array.dtype.kind in "iu"


def _held_arrays(program: Traced) -> Iterator[tuple[str, np.ndarray]]:
    """The numbers that are constants of the program and have a name: globals, and inputs that are not traced."""
    given = {**dict(program.signature.constants), **program.inner.static_values}
    others = {name: value for name, value in outside_values(program.inner.functions).items() if name not in given}
    for name, value in {**given, **others}.items():
        framed = is_pandas(value, "DataFrame")
        for own, column in ((f"{name}[{key!r}]", part) for key, part in value.items()) if framed else [(name, value)]:
            if (array := np.asarray(column)).dtype.kind in "iuf":
                yield own, array
