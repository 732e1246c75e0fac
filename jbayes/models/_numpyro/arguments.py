"""The arguments of a NumPyro model, taken apart into arrays and a hashable form that puts them together again.

The model receives stand-ins for pandas objects, and for the arrays that it needs concretely.
"""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._core.inputs import as_array, is_key, is_tracer
from jbayes._tracing.fingerprints import Same
from jbayes.models._program import PREFIX, frozen, is_pandas


class Concrete(np.ndarray):
    """A NumPy array that also takes what a JAX array takes: a traced index, and ``at``."""

    def __getitem__(self, index: Any) -> Any:
        traced = any(map(is_tracer, jax.tree.leaves(index)))
        return jnp.asarray(self)[index] if traced else super().__getitem__(index)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if array.ndim == 0 else array.view(Concrete)

    @property
    def at(self) -> Any:
        return jnp.asarray(self).at


class _Table:
    """The ways from a pandas object to its numbers. A model that asks for more is given the object itself."""

    values: Any

    def __jax_array__(self) -> Any:
        return self.values

    def __len__(self) -> int:
        return len(self.values)

    def __matmul__(self, other: Any) -> Any:
        return self.values @ other

    def to_numpy(self, dtype: Any = None) -> Any:
        return jnp.asarray(self.values, dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


def _arithmetic(operation: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[Column, Any], Any]:
    def method(self: Column, other: Any) -> Any:
        pair = self.values, other.values if isinstance(other, Column) else other
        return Column(operation(*(pair[::-1] if reflected else pair)))

    return method


class Column(_Table):
    """A traced ``Series``. Its statistics are those of pandas: they skip NaN, and divide a variance by N - 1."""

    def __init__(self, values: Any) -> None:
        self.values = values

    def mean(self) -> Any:
        return jnp.nanmean(self.values)

    def std(self, ddof: int = 1) -> Any:
        return jnp.nanstd(self.values, ddof=ddof)

    def var(self, ddof: int = 1) -> Any:
        return jnp.nanvar(self.values, ddof=ddof)

    def __eq__(self, other: object) -> Any:
        return _arithmetic(operator.eq)(self, other)

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __ne__ = _arithmetic(operator.ne)


class Frame(_Table):
    """A traced ``DataFrame``. A column that does not hold numbers is None, and cannot be read."""

    def __init__(self, columns: dict[Any, Any]) -> None:
        self._columns = columns

    def __getitem__(self, name: Any) -> Any:
        if isinstance(name, list):
            return Frame({each: self[each] for each in name})
        if self._columns[name] is None:
            raise TypeError(f"The column {name!r} does not hold numbers")
        return self._columns[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._columns:
            raise AttributeError(name)
        return self[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(next(column for column in self._columns.values() if column is not None))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), len(self._columns)

    @property
    def values(self) -> Any:
        return jnp.stack([jnp.asarray(self[name]) for name in self], axis=1)


@dataclasses.dataclass(frozen=True)
class Constant:
    """A value that the model gets as it is. What the model makes of it is part of the compiled program."""

    content: Hashable
    value: Any = dataclasses.field(compare=False)

    @classmethod
    def of(cls, value: Any) -> Constant:
        if isinstance(value, np.ndarray | np.generic | jax.Array) and not is_key(value):
            value = frozen(value).view(Concrete) if value.ndim else frozen(value)[()]
        elif isinstance(value, list) or is_pandas(value, "Series", "DataFrame"):
            value = copy.deepcopy(value)
        return cls(repr(value) if isinstance(value, int | str | None) else Same(value), value)


class Numbers(NamedTuple):
    """An array, a series or a frame. ``columns`` pairs each name of a frame with whether that column holds numbers."""

    label: str
    series: bool = False
    columns: tuple[tuple[Hashable, bool], ...] | None = None

    @property
    def keys(self) -> list[str]:
        if self.columns is None:
            return [PREFIX + self.label]
        return [f"{PREFIX}{self.label}[{name!r}]" for name, numeric in self.columns if numeric]


class Container(NamedTuple):
    """A dict with its keys in their order, a list, a tuple, or any other pytree node."""

    kind: Any
    names: tuple[Hashable, ...] | None
    parts: tuple[Any, ...]


Form = Constant | Numbers | Container


def take_apart(label: str, value: Any, arrays: dict[str, Any], originals: dict[Numbers, Any]) -> Form:
    """The form of ``value``. Its arrays go into ``arrays``, and the objects that they came from into ``originals``."""

    def container(kind: Any, items: Any, named: bool = False) -> Container:
        parts = {name: take_apart(f"{label}[{name!r}]", part, arrays, originals) for name, part in items}
        return Container(kind, tuple(parts) if named else None, tuple(parts.values()))

    if isinstance(value, int | str | None):
        return Constant.of(value)
    if is_pandas(value, "DataFrame"):
        found = {name: _numbers(f"{label}[{name!r}]", column) for name, column in value.items()}
        form = Numbers(label, columns=tuple((name, array is not None) for name, array in found.items()))
        arrays.update(zip(form.keys, (array for array in found.values() if array is not None), strict=True))
    elif (array := _numbers(label, value)) is not None:
        form = Numbers(label, is_pandas(value, "Series"))
        arrays[form.keys[0]] = array
    elif isinstance(value, Mapping):
        return container(dict, value.items(), named=True)
    elif type(value) in (list, tuple):
        return container(type(value), enumerate(value))
    else:
        children, structure = jax.tree.flatten(value, is_leaf=lambda part: part is not value)
        leaf = len(children) == 1 and children[0] is value
        return Constant.of(value) if leaf else container(structure, enumerate(children))
    originals[form] = value
    return form


def _is_table_of_numbers(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    if all(isinstance(entry, int | float | np.number | np.bool_) for entry in value):
        return True
    return all(map(_is_table_of_numbers, value)) and len({np.shape(row) for row in value}) == 1


def _numbers(label: str, value: Any) -> Any:
    """A copy that the caller cannot change, with floats in float64; None for anything but numbers. NaN may stay."""
    if is_tracer(value):
        return value
    if is_pandas(value, "Series"):
        if value.dtype.kind not in "biuf":
            return None
        value = value.to_numpy(np.float64, na_value=np.nan) if value.hasnans else value.to_numpy()
    known = isinstance(value, float) or hasattr(value, "__array__") or _is_table_of_numbers(value)
    if not known or isinstance(value, type) or is_key(value) or np.asarray(value).dtype.kind not in "biuf":
        return None
    return frozen(as_array(label, value))


def numbers_in(form: Form) -> list[Numbers]:
    if isinstance(form, Container):
        return [found for part in form.parts for found in numbers_in(part)]
    return [form] if isinstance(form, Numbers) else []


def put_together(form: Form, data: Mapping[str, Any], static: Mapping[Numbers, Constant], bare: bool) -> Any:
    """The argument as the model sees it. With ``bare``, a series is a plain array."""
    if isinstance(form, Constant):
        return form.value
    if isinstance(form, Container):
        parts = [put_together(part, data, static, bare) for part in form.parts]
        if form.names is not None:
            return dict(zip(form.names, parts, strict=True))
        return form.kind(parts) if isinstance(form.kind, type) else form.kind.unflatten(parts)
    if form in static:
        value = static[form].value
        return value.copy() if hasattr(value, "copy") else value
    plain = bare or (form.columns is None and not form.series)
    arrays = (data[key] if plain else Column(data[key]) for key in form.keys)
    if form.columns is None:
        return next(arrays)
    return Frame({name: next(arrays) if numeric else None for name, numeric in form.columns})
