"""The interface of a basis, and the three ways to combine bases."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jbayes._backend import common_batch, map_problems
from jbayes._core.inputs import as_count, as_float, as_weights, require, require_finite, require_some_weight
from jbayes._core.memory import require_memory
from jbayes._core.precision import entry_point, tracing
from jbayes._core.records import record, static
from jbayes.errors import DataError, ModelError

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float

MAX_COLUMNS = 100_000


class Basis:
    """A map from rows of inputs to rows of features. It is an immutable pytree whose leaves are its parameters.

    ``x`` is shaped (N,) or (..., N, D), where leading axes are separate problems. ``a + b`` puts two bases side by
    side, and ``a * b`` multiplies every function of one by every function of the other.

    Each problem of a batch learns its own parameters. Bounds, widths, periods and the like are one number, or one for
    each input column. A constant column gives constant features: its range has no length, so the size of its value, or
    1 for 0, stands in. An eager call refuses inputs and features that are not finite, and a design matrix that would
    not fit in memory.

    >>> basis = (jb.basis.polynomial(2).on(0) + jb.basis.identity().on(1)).learn([[1.0, 5.0], [3.0, 7.0]])
    >>> basis.names(["age", "dose"])
    ('age', 'age^2', 'dose')
    >>> basis([[4.0, 6.0]]), basis.outside([[4.0, 6.0]])
    (array([[2., 4., 6.]]), array([ True]))
    """

    @property
    def learned(self) -> bool:
        """Whether nothing is left to learn from data."""
        return True

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes of the data that it learned from."""
        return ()

    @entry_point
    def learn(self, x: ArrayLike, weights: ArrayLike | None = None) -> Basis:
        """The same basis with every parameter that was not given taken from ``x``. A weight repeats its row."""
        rows = self._as_rows(x)
        repeats = np.ones(rows.shape[-2], rows.dtype) if weights is None else as_weights(weights, rows.shape[-2])
        if weights is not None:
            require_some_weight(repeats)
        if self.learned:
            return self._keyed(rows.shape[-1])
        if rows.shape[-2] == 0:
            raise DataError("x has no rows, so the basis has nothing to learn from. Give at least one.")
        basis = self._keyed(rows.shape[-1]), self.batch_shape
        return map_problems(learned_from, basis=basis, x=(rows, rows.shape[:-2]), weights=(repeats, repeats.shape[:-1]))

    @entry_point
    def __call__(self, x: ArrayLike) -> Float[Array, "*batch n m"]:
        """The design matrix. A basis that has not learned yet learns from this ``x``."""
        rows = self._as_rows(x)
        item_bytes = rows.shape[-2] * self.size(rows.shape[-1]) * rows.dtype.itemsize
        problems = math.prod(common_batch(basis=self.batch_shape, x=rows.shape[:-2]))
        require_memory(problems * item_bytes, "The design matrix", "Use fewer functions, or pass the rows in parts.")
        basis = self._keyed(rows.shape[-1]) if self.learned else self.learn(rows)
        arguments = {"basis": (basis, basis.batch_shape), "x": (rows, rows.shape[:-2])}
        design = map_problems(type(basis)._evaluate, item_bytes=item_bytes, **arguments)
        if not tracing():
            values = np.asarray(design)
            require("basis(x)", values, np.isfinite(values), "the function overflows or is not defined at that row.")
        return design

    @entry_point
    def outside(self, x: ArrayLike) -> Bool[Array, "*batch n"]:
        """For each row, whether the basis extrapolates there, beyond the range that it learned or was given."""
        rows = self._as_rows(x)
        basis = self if self.learned else self.learn(rows)
        return map_problems(type(basis)._outside, basis=(basis, basis.batch_shape), x=(rows, rows.shape[:-2]))

    def size(self, num_inputs: int = 1) -> int:
        """The number of features that it makes of this many input columns."""
        size = self._size(as_count("num_inputs", num_inputs))
        if size > MAX_COLUMNS:
            count = f"{size:,}" if size < 10**15 else f"about 1e{math.log10(size):.0f}"
            raise ModelError(
                f"This basis makes {count} columns of {num_inputs} input(s), over the limit of {MAX_COLUMNS:,}. "
                "Lower its degree or count, leave out interactions, or restrict it to some inputs with .on(...)."
            )
        return size

    def names(self, columns: Sequence[str] = ("x",)) -> tuple[str, ...]:
        """A distinct name for each feature, given the names of the input columns."""
        inputs = (columns,) if isinstance(columns, str) else tuple(map(str, columns))
        self.size(len(inputs))
        seen: collections.Counter[str] = collections.Counter()
        names = []
        for name in self._names(inputs):
            seen[name] += 1
            names.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
        return tuple(names)

    def on(self, *columns: int) -> Basis:
        """The basis applied to these input columns only, counted from 0."""
        if not columns:
            raise DataError("on() needs at least one column, as in basis.on(0, 2).")
        return Restricted(self, tuple(as_count("A column of on()", column) for column in columns))

    def __add__(self, other: Basis) -> Basis:
        return _combine(Sum, self, other)

    def __mul__(self, other: Basis) -> Basis:
        return _combine(Product, self, other)

    def _as_rows(self, x: ArrayLike) -> Float[Array, "*batch n d"]:
        given = as_float("x", x)
        rows = as_rows(given)
        require_finite("x", given)
        self.size(rows.shape[-1])
        return rows

    def _keyed(self, num_inputs: int) -> Basis:
        """The basis with any function of the user's keyed on what it computes, ready to go into compiled code."""
        return self

    # Each kind of basis supplies the methods below, for one problem. The defaults suit one that learns nothing.

    def _size(self, num_inputs: int) -> int:
        """The number of features, or an error if the basis cannot take this many inputs."""
        raise NotImplementedError

    def _names(self, columns: tuple[str, ...]) -> Iterable[str]:
        raise NotImplementedError

    def _learn(self, x: Float[Array, "n d"], weights: Float[Array, " n"]) -> Basis:
        raise NotImplementedError

    def _evaluate(self, x: Float[Array, "n d"]) -> Float[Array, "n m"]:
        raise NotImplementedError

    def _outside(self, x: Float[Array, "n d"]) -> Bool[Array, " n"]:
        return jnp.zeros(len(x), bool)


def learned_from(basis: Basis, x: Array, weights: Array) -> Basis:
    return basis if basis.learned else basis._learn(x, weights)


def as_rows(x: Any) -> Float[Array, "*batch n d"]:
    rows = as_float("x", x)
    if rows.ndim == 0:
        raise DataError("x must be shaped (N,) or (..., N, D), not a single number. Wrap it in a list.")
    return rows[:, None] if rows.ndim == 1 else rows


def _combine(kind: type[Pair], left: Basis, right: Any) -> Basis:
    if not isinstance(right, Basis):
        return NotImplemented
    if left.batch_shape != right.batch_shape:
        raise ModelError(
            f"These bases learned from batches of shapes {left.batch_shape} and {right.batch_shape}. "
            "Combine them first, then call learn."
        )
    return kind(left, right)


@record
class Pair(Basis):
    """Two bases that read the same inputs."""

    left: Basis
    right: Basis

    @property
    def learned(self) -> bool:
        return self.left.learned and self.right.learned

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.left.batch_shape

    def _keyed(self, num_inputs: int) -> Basis:
        left, right = self.left._keyed(num_inputs), self.right._keyed(num_inputs)
        return self if left is self.left and right is self.right else type(self)(left, right)

    def _learn(self, x: Array, weights: Array) -> Basis:
        return type(self)(learned_from(self.left, x, weights), learned_from(self.right, x, weights))

    def _outside(self, x: Array) -> Array:
        return self.left._outside(x) | self.right._outside(x)


@record
class Sum(Pair):
    """The features of ``left``, then those of ``right``."""

    def _size(self, num_inputs: int) -> int:
        return self.left._size(num_inputs) + self.right._size(num_inputs)

    def _names(self, columns: tuple[str, ...]) -> Iterable[str]:
        return [*self.left._names(columns), *self.right._names(columns)]

    def _evaluate(self, x: Array) -> Array:
        return jnp.concatenate([self.left._evaluate(x), self.right._evaluate(x)], axis=1)

    def __repr__(self) -> str:
        return f"{self.left!r} + {self.right!r}"


@record
class Product(Pair):
    """φᵢ(x) ψⱼ(x) for every i and j, with j running fastest."""

    def _size(self, num_inputs: int) -> int:
        return self.left._size(num_inputs) * self.right._size(num_inputs)

    def _names(self, columns: tuple[str, ...]) -> Iterable[str]:
        seconds = list(self.right._names(columns))
        return [f"{first}:{second}" for first in self.left._names(columns) for second in seconds]

    def _evaluate(self, x: Array) -> Array:
        products = self.left._evaluate(x)[:, :, None] * self.right._evaluate(x)[:, None, :]
        return products.reshape(len(x), math.prod(products.shape[1:]))

    def __repr__(self) -> str:
        return " * ".join(f"({part!r})" if isinstance(part, Sum) else repr(part) for part in (self.left, self.right))


@record
class Restricted(Basis):
    """A basis that reads only some of the input columns."""

    basis: Basis
    columns: tuple[int, ...] = static()

    @property
    def learned(self) -> bool:
        return self.basis.learned

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.basis.batch_shape

    def _size(self, num_inputs: int) -> int:
        if max(self.columns) >= num_inputs:
            raise DataError(
                f"The basis reads column {max(self.columns)}, but x has {num_inputs} column(s). They count from 0."
            )
        return self.basis._size(len(self.columns))

    def _names(self, columns: tuple[str, ...]) -> Iterable[str]:
        return self.basis._names(tuple(columns[index] for index in self.columns))

    def _keyed(self, num_inputs: int) -> Basis:
        basis = self.basis._keyed(len(self.columns))
        return self if basis is self.basis else dataclasses.replace(self, basis=basis)

    def _select(self, x: Array) -> Array:
        return x[:, np.array(self.columns)]

    def _learn(self, x: Array, weights: Array) -> Basis:
        return dataclasses.replace(self, basis=self.basis._learn(self._select(x), weights))

    def _evaluate(self, x: Array) -> Array:
        return self.basis._evaluate(self._select(x))

    def _outside(self, x: Array) -> Array:
        return self.basis._outside(self._select(x))

    def __repr__(self) -> str:
        inner = f"({self.basis!r})" if isinstance(self.basis, Pair) else repr(self.basis)
        return f"{inner}.on({', '.join(map(str, self.columns))})"
