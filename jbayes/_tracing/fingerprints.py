"""What a user's function computes, as a key for compiled programs.

A compiled program holds whatever its function read from outside its arguments. So it is keyed on a digest of the
function's jaxpr and constants, which changes with such a value by whatever route the function reads it.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import hashlib
import re
import threading
import types
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from jbayes._core.conversions import explaining_conversions, require_true_conversions
from jbayes._core.inputs import is_key, is_tracer
from jbayes._tracing.jaxprs import equations, interpret, opened, subjaxprs

_LIBRARIES = tuple(
    str(Path(file).parent / "_")[:-1] for file in (jax.__file__, numpyro.__file__, Path(__file__).parent)
)
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
_ADDRESS = re.compile(r"0x[0-9a-f]+")

# JAX keeps the traces of `jit`, `scan` and the like by the function's identity, and apart for each value of this.
_TRACE_CACHE = jax.make_user_context(None)


class Same:
    """Any value as a key. Two are equal if their ``key``s are, or without those if both hold the very same object.

    The value is kept alive, so that no id in it is reused.
    """

    def __init__(self, value: Any, key: Hashable = None) -> None:
        self.value, self._key = value, key

    @property
    def _identity(self) -> Hashable:
        return id(self.value) if self._key is None else self._key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Equal for two functions that compute the same from arguments of the same types.

    ``digest`` is the same in any process. ``unseen`` is what has no content to digest: the tracers and the Python
    callbacks that the function holds. ``nested`` says that it hands a function of the user's to ``jit``, ``scan`` or
    the like, and ``folded`` that it was traced under ``jax.ensure_compile_time_eval``.
    """

    digest: str
    unseen: tuple[Hashable, ...]
    nested: bool
    folded: bool

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Where to call the function, so that JAX reuses no inner trace that was made from other values."""
        return _TRACE_CACHE(self.digest) if self.nested else contextlib.nullcontext()

    def contradicts(self, other: Fingerprint) -> bool:
        """Whether two traces of one function show that what it reads has changed between them."""
        return self.folded == other.folded and self.digest != other.digest

    def __reduce__(self) -> tuple[Any, ...]:
        return Fingerprint, (self.digest, (object(),) if self.unseen else (), self.nested, self.folded)


def trace_afresh(function: Callable[..., Any], *arguments: Any, nested: bool = False) -> tuple[Any, Any, Fingerprint]:
    """The jaxpr of ``function(*arguments)``, the shapes of its result, and its fingerprint.

    The structure of the result is part of the fingerprint. ``nested`` saves a trace where that is known to be so.
    """
    folded = []

    def anew(*given: Any) -> Any:
        folded.append(not is_tracer(jax.lax.neg(1.0)))
        return function(*given)

    with (
        _TRACE_CACHE(object()) if nested else contextlib.nullcontext(),
        jax.disable_jit(False),
        explaining_conversions(),
    ):
        program, shapes = jax.make_jaxpr(anew, return_shape=True)(*arguments)
    inner = [(equation.primitive.name, jaxpr) for equation in equations(program) for jaxpr in subjaxprs(equation)]
    if not nested and any(name == "custom_vjp_call" or not _of_a_library(jaxpr) for name, jaxpr in inner):
        return trace_afresh(function, *arguments, nested=True)
    reader = _Reader()
    parts = [reader.describe(program), str(jax.tree.structure((arguments, shapes)))]
    if any(name in _CUSTOM_DERIVATIVES and not _of_a_library(jaxpr) for name, jaxpr in inner):
        # A jaxpr does not show such a rule until it is used. A function that has no gradient has none to go stale.
        with contextlib.suppress(TypeError, ValueError, NotImplementedError), _TRACE_CACHE(object()):
            parts.append(reader.describe(_with_gradient(program)))
    require_true_conversions([array for array, _ in reader.arrays])
    digest = _hashed(parts)
    digest += f".{_LOANS.generation(digest, reader.arrays)}"
    return program, shapes, Fingerprint(digest, tuple(reader.unseen), nested, folded[0])


def _of_a_library(jaxpr: Any) -> bool:
    return (jaxpr.debug_info.func_filename or "").startswith(_LIBRARIES)


def _with_gradient(program: Any) -> Any:
    def total(*arrays: Any) -> Any:
        return sum(
            (out.sum() for out in jaxpr_as_fun(program)(*arrays) if jnp.issubdtype(out.dtype, jnp.floating)), 0.0
        )

    shapes = [jax.ShapeDtypeStruct(own.shape, own.dtype) for own in program.in_avals]
    floats = [place for place, own in enumerate(shapes) if jnp.issubdtype(own.dtype, jnp.floating)]
    return jax.make_jaxpr(jax.grad(total, floats))(*shapes)


def _hashed(parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _content(array: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()


class _Reader:
    """Digests a jaxpr as a Merkle graph, so that neither the order of its equations nor unused ones matter."""

    def __init__(self) -> None:
        self.unseen: list[Hashable] = []
        self.arrays: list[tuple[np.ndarray, str]] = []
        self._inner: dict[Same, str] = {}

    def describe(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [self.describe(part) for part in value]
        if hasattr(value, "eqns"):
            if Same(value) not in self._inner:
                self._inner[Same(value)] = self._program(value)
            return self._inner[Same(value)]
        if isinstance(value, np.ndarray | jax.Array):
            return self._constant(value)
        is_code = (callable(value) and not isinstance(value, type)) or hasattr(value, "call_wrapped")
        return type(value).__name__ if is_code else _ADDRESS.sub("", repr(value))

    def _program(self, program: Any) -> str:
        jaxpr, effects = opened(program), []

        def rule(equation: JaxprEqn, operands: list[str]) -> list[str]:
            if "callback" in equation.params:
                self.unseen.append(_callback(equation.params["callback"], ()))
            options = [(name, self.describe(value)) for name, value in sorted(equation.params.items())]
            own = _hashed((equation.primitive.name, options, operands))
            effects.extend([own] * bool(equation.effects))
            return [f"{own}{place}{_type(var.aval)}" for place, var in enumerate(equation.outvars)]

        unknown = [*jaxpr.constvars[len(getattr(program, "consts", ())) :], *jaxpr.invars]
        inputs = [f"{place}{_type(var.aval)}" for place, var in enumerate(unknown)]
        results = interpret(program, inputs, rule, lambda value, aval: _type(aval) + self._constant(value))
        return _hashed((inputs, results, effects))

    def _constant(self, value: Any) -> str:
        if is_tracer(value):
            self.unseen.append(Same(value))
            return f"tracer {len(self.unseen)}"
        if is_key(value):
            with jax.ensure_compile_time_eval():
                value = jax.random.key_data(value)
        array = np.asarray(value)
        content = _content(array)
        if array.flags.writeable and not isinstance(value, int | float | complex | np.generic):
            self.arrays.append((array, content))
        return f"{array.dtype}{array.shape}{content}"


def _type(aval: Any) -> str:
    return f" {getattr(aval, 'dtype', '')}{getattr(aval, 'shape', '')}"


def _callback(value: Any, within: tuple[Same, ...]) -> Hashable:
    """A callback by its code and what it holds, since a lambda is another object each time that its line runs."""
    if Same(value) in within:
        return None
    parts: Any
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        parts = value.__code__, Same(value.__globals__), value.__defaults__, value.__kwdefaults__, cells
    elif isinstance(value, functools.partial):
        parts = value.func, value.args, value.keywords
    elif hasattr(value, "callback_func"):
        parts = [value.callback_func]
    elif isinstance(value, tuple | list | dict):
        parts = value.items() if isinstance(value, dict) else value
    else:
        return value if isinstance(value, Hashable) and not isinstance(value, jax.Array) else Same(value)
    return tuple(_callback(part, (*within, Same(value))) for part in parts)


class _Loans:
    """The NumPy arrays that the traces with each digest have held.

    A trace holds such an array and no copy of it. Once the array has been changed in place, the traces that are cached
    under its digest no longer say what the digest does, so that digest goes on in a new generation.
    """

    def __init__(self) -> None:
        self._held: dict[str, dict[int, tuple[weakref.ref[np.ndarray], str]]] = {}
        self._generations: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()

    def generation(self, digest: str, arrays: list[tuple[np.ndarray, str]]) -> int:
        now = {}
        for array, content in arrays:
            owner = array
            while isinstance(owner.base, np.ndarray):
                owner = owner.base
            whole = (owner.shape, owner.strides, owner.dtype) == (array.shape, array.strides, array.dtype)
            if id(owner) not in now and not owner.dtype.hasobject:
                now[id(owner)] = weakref.ref(owner), content if whole else _content(owner)
        with self._lock:
            alive = [(held, *loan) for loan in self._held.pop(digest, {}).values() if (held := loan[0]()) is not None]
            if any(content != (now[id(held)][1] if id(held) in now else _content(held)) for held, _, content in alive):
                self._generations[digest] += 1
            else:
                now |= {id(held): (reference, content) for held, reference, content in alive}
            if now:
                self._held[digest] = now
            return self._generations[digest]


_LOANS = _Loans()
