"""Letting one NumPy array be used in both precisions.

JAX remembers what it converted a NumPy array to for as long as a traced program holds the result. It goes by the
array's identity, and notes neither the precision nor a change in place. So data that NUTS has read in float32 would
come to jbayes in float32 too, and the other way round. A new view has an identity of its own, and costs nothing.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import operator
import re
import sys
import types
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jbayes.errors import ModelError

T = TypeVar("T")

# A user's arrays are not among the globals of these packages, or inside their objects, apart from the `_HOLDERS`.
_LIBRARIES = {"jax", "jaxlib", "jbayes", "numpy", "numpyro", "pandas", "scipy", *sys.stdlib_module_names}
_HOLDERS = types.SimpleNamespace, jax.custom_jvp, jax.custom_vjp
_JITTED = type(jax.jit(abs))
# The search for arrays is repeated at every trace. It follows so many references, and passes over longer containers.
_DEPTH, _LONGEST = 6, 1000
_MIXED = re.compile(r"(float|int)32.*(float|int)64|(float|int)64.*(float|int)32")
_REMEDY = "Pass it as an argument, or write array.copy() where it is read."


class WrongConversion(ModelError):
    """A trace holds what JAX wrongly remembers of an array. No other way of tracing may be tried in its place."""


def _depends_on_precision(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in (np.float64, np.int64, np.uint64, np.complex128)


def fresh(value: T) -> T:
    """A new view of a NumPy array, and anything else as it is."""
    return value.view() if _depends_on_precision(value) else value  # type: ignore[attr-defined]


def fresh_leaves(tree: Any, always: bool = True) -> Any:
    """A pytree with new views of its arrays. Unless ``always``, it stays itself if JAX can remember none of them."""
    if type(tree) is dict:
        # JAX would sort the keys, and fail on those of mixed types.
        parts = {key: fresh_leaves(part, always) for key, part in tree.items()}
        return tree if all(map(operator.is_, parts.values(), tree.values())) else parts
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, np.ndarray))
    return jax.tree.map(fresh, tree) if any(always or weakref.getweakrefcount(own) for own in arrays) else tree


def on_fresh_views(function: T) -> T:
    """A copy of a user's function that reads new views of the arrays outside its arguments; itself if there are none.

    They are found through globals, closures, defaults, containers, attributes, modules and other functions.
    """
    return _Copier().copy(function, _DEPTH)


class _Copier:
    """Copies only what leads to an array, and changes nothing of the user's."""

    def __init__(self) -> None:
        self.copies: dict[int, tuple[int, Any, Any]] = {}

    def copy(self, value: Any, depth: int, names: Collection[str] = ()) -> Any:
        """Of a module, only the attributes with these ``names`` are searched."""
        if isinstance(value, int | float | str | type | jax.Array | None) or depth < 0:
            return value
        if isinstance(value, types.ModuleType):
            own = {name: vars(value)[name] for name in names if name in vars(value) and _is_users(value.__name__)}
            if changes := self._changes(own, depth, names):
                value, whole = types.ModuleType(value.__name__), vars(value) | changes
                vars(value).update(whole)
            return value
        if id(value) not in self.copies or self.copies[id(value)][0] < depth:
            # What refers to itself meets the original, which is also kept so that its id is not used again.
            self.copies[id(value)] = depth, value, value
            self.copies[id(value)] = depth, value, self._copy(value, depth)
        return self.copies[id(value)][2]

    def _changes(self, parts: dict[Any, Any], depth: int, names: Collection[str] = ()) -> dict[Any, Any]:
        copies = {key: self.copy(part, depth - 1, names) for key, part in parts.items() if len(parts) <= _LONGEST}
        return {key: part for key, part in copies.items() if part is not parts[key]}

    def _copy(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if isinstance(value, np.ndarray):
            return fresh(value)
        if kind.__module__.startswith("pandas") and kind.__name__ in ("Series", "DataFrame"):
            # Before version 3, pandas hands out the same array for a column each time.
            return value.iloc[0:]
        if kind is types.FunctionType:
            return self._function(value, depth)
        if kind is _JITTED:
            # Within a trace, jit changes no result.
            inner = self.copy(value.__wrapped__, depth)
            return value if inner is value.__wrapped__ else inner
        if isinstance(value, dict):
            if changes := self._changes(value, depth):
                value = copy.copy(value)
                value.update(changes)
            return value
        if kind in (list, tuple) or (isinstance(value, tuple) and hasattr(kind, "_make")):
            return self._rebuilt(value, value, getattr(kind, "_make", kind), depth)
        if kind is types.MethodType:
            return self._rebuilt(value, (value.__func__, value.__self__), lambda parts: kind(*parts), depth + 1)
        if kind is functools.partial:
            parts = value.func, value.args, value.keywords
            return self._rebuilt(value, parts, lambda parts: kind(parts[0], *parts[1], **parts[2]), depth + 1)
        # NumPyro's handlers and distributions hold what the user gave them.
        holds = isinstance(value, _HOLDERS) or _is_users(kind.__module__) or kind.__module__.startswith("numpyro.")
        if holds and (changes := self._changes(dict(getattr(value, "__dict__", ())), depth)):
            value = copy.copy(value)
            vars(value).update(changes)
        return value

    def _rebuilt(self, value: Any, parts: Sequence[Any], build: Any, depth: int) -> Any:
        changes = self._changes(dict(enumerate(parts)), depth) if len(parts) <= _LONGEST else {}
        return build([changes.get(place, part) for place, part in enumerate(parts)]) if changes else value

    def _function(self, function: types.FunctionType, depth: int) -> Any:
        space, cells, names = function.__globals__, function.__closure__ or (), _names_in(function.__code__)
        named = {name: space[name] for name in names if name in space and _is_users(space.get("__name__", ""))}
        held = {place: cell.cell_contents for place, cell in enumerate(cells) if cell != types.CellType()}
        defaults = {name: getattr(function, name) for name in ("__defaults__", "__kwdefaults__")}
        named, held, changed = (self._changes(parts, depth, names) for parts in (named, held, defaults))
        if not (named or held or changed):
            return function
        closure = tuple(types.CellType(held[place]) if place in held else cell for place, cell in enumerate(cells))
        twin = types.FunctionType(function.__code__, space | named if named else space, closure=closure)
        for name, value in (defaults | changed).items():
            setattr(twin, name, value)
        return functools.update_wrapper(twin, function)


def _is_users(module: str) -> bool:
    return module == "__main__" or module.partition(".")[0] not in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> frozenset[str]:
    """The globals and attributes that a function names, with those of the functions that it defines."""
    return frozenset(code.co_names).union(*(_names_in(c) for c in code.co_consts if isinstance(c, types.CodeType)))


def require_true_conversions(constants: Sequence[np.ndarray]) -> None:
    """Raise an error if one of the constants of a trace is a conversion that JAX remembers wrongly.

    That takes an array which :func:`on_fresh_views` does not find, such as one that a class holds.
    """
    # Single whole numbers of 32 bits are common in JAX's own code, and in single precision so are single floats.
    if jax.enable_x64.value:
        suspects = [own for own in constants if own.dtype == np.float32 or (own.dtype == np.int32 and own.ndim)]
    else:
        suspects = [own for own in constants if own.ndim]
    for found in _wrong_conversions({own.shape for own in suspects}) if suspects else ():
        if any(np.may_share_memory(found, own) for own in suspects):
            raise WrongConversion(
                f"A function of yours reads a NumPy array of shape {found.shape} from outside its arguments, and JAX "
                f"remembers that array in {found.dtype}, as an earlier computation saw it. {_REMEDY}"
            )


@contextlib.contextmanager
def explaining_conversions() -> Iterator[None]:
    """Add to an error about mixed precisions that JAX's memory may be the cause, if it holds a wrong conversion."""
    try:
        yield
    except (TypeError, ModelError) as error:
        if _MIXED.search(str(error)) and (found := next(_wrong_conversions(None), None)) is not None:
            error.add_note(
                "The cause may be a NumPy array that is read from outside the arguments, if JAX remembers that array "
                f"in {found.dtype}, as an earlier computation saw it. {_REMEDY}"
            )
        raise


def _wrong_conversions(shapes: Collection[tuple[int, ...]] | None) -> Iterator[np.ndarray]:
    """What JAX would wrongly take arrays of these shapes, or of any, to be. It knows an array by a weak reference."""
    held: list[Any] = [own() for own in gc.get_objects() if type(own) is weakref.ref]
    for array in held:
        if _depends_on_precision(array) and (shapes is None or array.shape in shapes):
            program: Any = jax.make_jaxpr(lambda array=array: array)()
            found = np.asarray(program.consts[0] if program.consts else program.jaxpr.outvars[0].val)
            true = np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype))
            if found.dtype != true.dtype or not np.array_equal(found, true, equal_nan=True):
                yield found
