"""Immutable pytrees whose arrays share leading batch axes, and the way from one problem to a batch of them."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import jax
import numpy as np

from jbayes._backend import Shape, common_batch, map_problems, result_bytes
from jbayes._core.inputs import as_float, describe_indices, warn
from jbayes._core.memory import memory_limit, require_memory
from jbayes._core.precision import array_module, float_dtype, tracing
from jbayes.errors import DataError, FitWarning

T = TypeVar("T")


class Batched:
    """A pytree that is declared by its annotations.

    A field whose shape starts with ``*batch`` is an array, and the names after that are its own axes. Any other field
    is static. Unlike a dataclass it is rebuilt without ``__init__``, which is therefore free to check and convert.
    """

    _axes: ClassVar[dict[str, tuple[str, ...]]] = {}
    _static: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        cls._axes, cls._static = {}, ()
        for base in reversed(cls.__mro__):
            for name, text in inspect.get_annotations(base).items():
                if own := re.search(r"\*batch([\w ]*)", text):
                    cls._axes[name] = tuple(own[1].split())
                elif not text.startswith("ClassVar"):
                    cls._static += (name,)
        names = (*cls._axes, *cls._static)

        def flatten(node: Batched) -> tuple[list[Any], tuple[Hashable, ...]]:
            # An entry point flattens its arguments, and the ``self`` of ``__init__`` has no fields yet.
            return [vars(node).get(name) for name in cls._axes], tuple(map(vars(node).get, cls._static))

        def flatten_with_keys(node: Batched) -> tuple[list[Any], tuple[Hashable, ...]]:
            arrays, static = flatten(node)
            return list(zip(map(jax.tree_util.GetAttrKey, cls._axes), arrays, strict=True)), static

        def unflatten(static: Any, arrays: Any) -> Batched:
            node = object.__new__(cls)
            vars(node).update(zip(names, (*arrays, *static), strict=True))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    @classmethod
    def _of(cls, **fields: Any) -> Self:
        """An instance with these fields, unchecked."""
        node = object.__new__(cls)
        vars(node).update(fields)
        return node

    def _replace(self, **fields: Any) -> Self:
        return self._of(**(vars(self) | fields))

    def _store(self, **fields: Any) -> None:
        """Finish ``__init__``: check that the arrays fit together, and give them one batch shape."""
        sizes: dict[str, int] = {}
        operands = [operand(name, fields[name], axes, sizes) for name, axes in self._axes.items()]
        batch = common_batch(**{each.name: each.batch_shape for each in operands if each.batch_shape})
        for name, array, rank in operands:
            # This copies, as the caller may write to an array later.
            fields[name] = array_module().full(batch + array.shape[array.ndim - rank :], array)[()]
        vars(self).update(fields)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable. Build a new one.")

    @property
    def batch_shape(self) -> Shape:
        """The leading axes, whose entries are separate problems."""
        name, axes = next(iter(self._axes.items()))
        shape = np.shape(vars(self)[name])
        return shape[: len(shape) - len(axes)]

    def _sizes(self) -> dict[str, int]:
        """The length of each named axis."""
        skip = len(self.batch_shape)
        shapes = [(axes, vars(self)[name].shape[skip:]) for name, axes in self._axes.items() if axes]
        return {axis: size for axes, shape in shapes for axis, size in zip(axes, shape, strict=True)}

    def _blank(self) -> Self:
        """One problem with the same axes and static fields."""
        skip = len(self.batch_shape)
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape[skip:], leaf.dtype), self) if skip else self

    def _in_scope(self) -> Self:
        """A result that left a float32 ``jit`` is float64 again in an eager call."""
        fields, dtype = vars(self), float_dtype()
        if all(fields[name].dtype == dtype for name in self._axes):
            return self
        return self._replace(**{name: as_float(name, fields[name]) for name in self._axes})

    def __getitem__(self, index: Any) -> Self:
        """The problems at ``index``, which counts along the batch axes only."""
        if not self.batch_shape:
            raise TypeError(f"This {type(self).__name__} is one problem, with no batch axes to index.")
        index = index if isinstance(index, tuple) else (index,)
        return self._replace(
            **{name: vars(self)[name][(*index, *[slice(None)] * len(axes))] for name, axes in self._axes.items()}
        )


class Operand(NamedTuple):
    """An argument whose last ``rank`` axes belong to one problem."""

    name: str
    array: Any
    rank: int = 0

    @property
    def batch_shape(self) -> Shape:
        return self.array.shape[: self.array.ndim - self.rank]


def operand(name: str, value: Any, axes: tuple[str, ...], sizes: dict[str, int]) -> Operand:
    """``value`` as an array that ends in the named ``axes``. Lengths are checked against ``sizes``, or put there."""
    array = as_float(name, value)
    own = array.shape[max(0, array.ndim - len(axes)) :]
    if len(own) < len(axes) or any(
        sizes.setdefault(a, size) != size or not size for a, size in zip(axes, own, strict=True)
    ):
        wanted = ", ".join(["...", *(str(sizes.get(axis) or axis) for axis in axes)])
        raise DataError(f"{name} has shape {array.shape}, but it must be shaped ({wanted}).")
    return Operand(name, array, len(axes))


def apply(
    function: Callable[..., T], *arguments: Batched | Operand, options: tuple[Hashable, ...] = (), work: int = 0
) -> T:
    """``function(*arguments, *options)``, compiled, for each problem. ``work`` is how many numbers one handles."""
    named: dict[str, tuple[Any, Shape]] = {}
    for argument in arguments:
        name, tree = argument[:2] if isinstance(argument, Operand) else (type(argument).__name__, argument._in_scope())
        named[name + "'" * (name in named)] = tree, argument.batch_shape
    if tracing() or not any(shape for _, shape in named.values()):
        return map_problems(function, *options, **named)
    batch = common_batch(**{name: shape for name, (_, shape) in named.items() if shape})
    item_bytes = 8 * work + 2 * sum(_problem_bytes(tree, shape) for tree, shape in named.values())
    if item_bytes * math.prod(batch) > memory_limit():
        result = result_bytes(function, *options, **named)
        require_memory(result, f"The result for a batch of shape {batch}", "Check the leading axes, or split them.")
    return map_problems(function, *options, item_bytes=item_bytes, **named)


def _problem_bytes(tree: Any, batch: Shape) -> int:
    return sum(math.prod(leaf.shape[len(batch) :]) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def report(failed: Any, problem: str) -> None:
    """Raise if a lone problem failed, and warn by index of those that failed in a batch."""
    if not failed.any():
        return
    if not failed.ndim:
        raise DataError(problem)
    warn(f"The results of these problems are NaN: {describe_indices(failed)}. {problem}", FitWarning)
