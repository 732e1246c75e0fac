"""What a NumPyro model receives in place of pandas objects, and of arrays that it needs concretely."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._core.inputs import is_tracer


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
