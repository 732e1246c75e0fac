"""What a function reads besides its arguments.

Compiled programs hold such values as constants, so a program is keyed by them: a model that reads a global array must
not find the program that was compiled for the array's earlier content.
"""

from __future__ import annotations

import dis
import functools
import hashlib
import inspect
import pickle
import sys
import sysconfig
import types
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from numpyro.primitives import Messenger

from jbayes._numerics.inputs import is_tracer

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_HOLDERS = (Messenger, types.SimpleNamespace)


class Same:
    """Equal to another only if both hold the very same object, which is kept alive so that its id is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def is_pandas(value: Any, *kinds: str) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, tuple(getattr(pandas, kind) for kind in kinds))


def fingerprint(value: Any) -> Hashable:
    """Equal for values with equal content."""
    return tuple(captured(value).items())


def captured(root: Any) -> dict[str, Hashable]:
    """A fingerprint of each global, closure variable, default and attribute that ``root`` can reach, by name."""
    found: dict[str, Hashable] = {}
    seen: dict[Same, int] = {}

    def note(name: str, value: Any) -> None:
        while name in found:
            name += " "
        found[name] = None
        found[name] = describe(value)

    def describe(value: Any) -> Any:
        if isinstance(value, int | float | complex | str | bytes | None):
            return type(value), repr(value)
        if _is_array(value):
            array = np.asarray(value)
            content = pickle.dumps(array.tolist()) if array.dtype == object else array.tobytes()
            return array.shape, array.dtype.str, hashlib.sha256(content).digest()
        if is_pandas(value, "Series", "Index", "Categorical"):
            labels = getattr(value, "index", None), getattr(value.dtype, "categories", None)
            return tuple(describe(None if part is None else np.asarray(part)) for part in (value, *labels))
        if Same(value) in seen:
            return seen[Same(value)]
        seen[Same(value)] = len(seen)
        if isinstance(value, Mapping) or is_pandas(value, "DataFrame"):
            return tuple((describe(key), describe(entry)) for key, entry in list(value.items()))
        if isinstance(value, list | tuple):
            return type(value), tuple(map(describe, value))
        if (parts := _parts(value)) is not None:
            for name, part in parts:
                note(name, part)
            return getattr(value, "__code__", type(value))
        leaves, structure = jax.tree.flatten(value)
        return Same(value) if len(leaves) == 1 and leaves[0] is value else (structure, describe(leaves))

    note("", root)
    return found


def _is_array(value: Any) -> bool:
    if isinstance(value, jax.Array):
        return not is_tracer(value) and not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    return isinstance(value, np.ndarray | np.generic)


def _parts(value: Any) -> list[tuple[str, Any]] | None:
    """The named values inside a function or object of the user's, and None for a library's."""
    if isinstance(value, functools.partial):
        return [("func", value.func), ("args", value.args), *value.keywords.items()]
    if isinstance(value, types.MethodType):
        return [(value.__name__, value.__func__), ("self", value.__self__)]
    if isinstance(value, types.FunctionType):
        code = value.__code__
        if code.co_filename.startswith(_LIBRARIES):
            return [(value.__name__, Same(value)), *_cells(value)] if hasattr(value, "__wrapped__") else None
        names = [name for name in dict.fromkeys(_global_names(code)) if name in value.__globals__]
        defaults = (f"a default of {value.__name__}", (value.__defaults__, value.__kwdefaults__))
        return [*_cells(value), *((name, value.__globals__[name]) for name in names), defaults]
    home = getattr(sys.modules.get(type(value).__module__), "__file__", None) or ""
    own = type(value).__module__ not in ("builtins", __name__) and not home.startswith(_LIBRARIES)
    if hasattr(value, "__dict__") and not isinstance(value, type) and (own or isinstance(value, _HOLDERS)):
        methods = inspect.getmembers_static(type(value), inspect.isfunction) if own else []
        return [*vars(value).items(), *(pair for pair in methods if pair[0] == "__call__" or "__" not in pair[0])]
    return None


def _cells(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():
            yield name, cell.cell_contents


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    own = [step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    inner = [name for part in code.co_consts if isinstance(part, types.CodeType) for name in _global_names(part)]
    return (*own, *inner)
