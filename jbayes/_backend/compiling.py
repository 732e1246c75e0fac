"""``jit`` and ``vmap`` as suits the platform. This is where the CPU's special treatment is chosen."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jbayes._backend.cpu import batch_last, lapack, options
from jbayes._backend.cpu.options import Effort
from jbayes._core.platform import on_cpu
from jbayes._core.precision import tracing

T = TypeVar("T")

# So many problems fill the widest vector register of a CPU in float32.
VECTOR_WIDTH = 16


def jit(function: Callable[..., Any] | None = None, /, *, effort: Effort | None = None, **keywords: Any) -> Any:
    """``jax.jit`` for a program that may hold a batch of factorisations, as any with a user's model in it may.

    It cannot deadlock a CPU's thread pool. A reverse-mode derivative of such a batch must be taken inside ``function``.
    With an ``effort``, it is compiled with the options that suit that much work.
    """
    if function is None:
        return functools.partial(jit, effort=effort, **keywords)
    guarded = lapack.unblocked(function)
    return jax.jit(guarded, **keywords) if effort is None else _WithEffort(guarded, effort, keywords)


class _WithEffort:
    def __init__(self, function: Callable[..., Any], effort: Effort, keywords: dict[str, Any]) -> None:
        self._effort = effort
        self._jitted = functools.cache(lambda own: jax.jit(function, compiler_options=dict(own) or None, **keywords))

    def __call__(self, *arguments: Any) -> Any:
        return self._attempt(lambda jitted: jitted(*arguments))

    def compile(self, *arguments: Any) -> jax.stages.Compiled:
        """Do now what the first call with such arguments would."""
        return self._attempt(lambda jitted: jitted.lower(*arguments).compile())

    def _attempt(self, use: Callable[[Any], T]) -> T:
        while True:
            # Only the outermost program can have compiler options.
            chosen = options.for_effort(self._effort) if on_cpu() and not tracing() else ()
            try:
                return use(self._jitted(chosen))
            except jax.errors.JaxRuntimeError as error:
                if not options.drop_refused(chosen, error):
                    raise


def vmap_last(function: Callable[..., T], *arguments: Any) -> T:
    """``jax.vmap(function, -1, -1)(*arguments)``, up to rounding. Derivatives must be taken inside ``function``."""
    return batch_last.vmap(function, *arguments) if on_cpu() else jax.vmap(function, -1, -1)(*arguments)


def prefers_batch_last(count: int) -> bool:
    """Whether so many small problems run faster with their axis last, under :func:`vmap_last`."""
    return on_cpu() and count >= VECTOR_WIDTH


def prefers_numpy() -> bool:
    """Whether NumPy may do the work: it reads large inputs in place and compiles nothing, but uses no accelerator."""
    return on_cpu() and not tracing()
