"""A user's function as a static argument of compiled code that cannot go stale."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jbayes._core.calls import once_a_call
from jbayes._core.conversions import on_fresh_views
from jbayes._core.precision import float_dtype, precision_scope
from jbayes._tracing.fingerprints import Fingerprint, Same, trace_afresh
from jbayes.errors import ModelError


@dataclasses.dataclass(frozen=True)
class Keyed:
    """A function, which is equal to itself only for as long as it computes the same. After that it refuses to run."""

    function: Callable[..., Any]
    fingerprint: Fingerprint
    # What it was traced on, and what an error calls it.
    example: tuple[Any, Any, Any] = dataclasses.field(compare=False)
    what: str = dataclasses.field(compare=False)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        now = once_a_call(Same(self), lambda: _fingerprint(self.function, self.example, self.fingerprint.nested))
        if now.contradicts(self.fingerprint):
            raise ModelError(
                f"{self.what} reads a value from outside its arguments, and that has changed since it was first used "
                "here. Put the value back, or build this again."
            )
        with self.fingerprint.scope():
            return on_fresh_views(self.function)(*arguments, **keywords)


def keyed(what: str, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Keyed:
    """The function as it is now, traced on arrays of these shapes and types. It raises whatever that trace raises."""
    shapes = jax.tree.map(_abstract, (arguments, keywords))
    example = shapes[0], shapes[1], float_dtype()
    return Keyed(plain(function), _fingerprint(plain(function), example, False), example, what)


def plain(function: Any) -> Any:
    """The user's own function."""
    return function.function if isinstance(function, Keyed) else function


def _abstract(value: Any) -> jax.ShapeDtypeStruct:
    own = value if isinstance(value, jax.ShapeDtypeStruct) else jax.typeof(value)
    return jax.ShapeDtypeStruct(own.shape, own.dtype)


def _fingerprint(function: Callable[..., Any], example: tuple[Any, Any, Any], nested: bool) -> Fingerprint:
    def arrays(arguments: Any, keywords: Any) -> list[Any]:
        return jax.tree.leaves(on_fresh_views(function)(*arguments, **keywords))

    with precision_scope(example[2]), jax.default_matmul_precision(None):
        return trace_afresh(arrays, *example[:2], nested=nested)[2]
