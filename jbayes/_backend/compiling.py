"""``jit`` and ``vmap`` as suits the platform. This is where the CPU's special treatment is chosen."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jbayes._backend.cpu import batch_last, lapack, loops, options, rewriting
from jbayes._backend.cpu.options import Effort
from jbayes._core.platform import on_cpu
from jbayes._core.precision import float_dtype, precision_scope, tracing

T = TypeVar("T")

# So many problems fill the widest vector register of a CPU in float32, and so many one of AVX2 in float64.
VECTOR_WIDTH, _NARROWEST_VECTOR = 16, 4
_RULES: dict[Effort | None, list[rewriting.Rule]] = {
    Effort.SHORT: [rewriting.widened_sum],
    Effort.ONE_CORE: [rewriting.vectorized_log],
}


def jit(function: Callable[..., Any] | None = None, /, *, effort: Effort | None = None, **keywords: Any) -> Any:
    """``jax.jit`` for a program that may hold a batch of factorisations, as any with a user's model in it may.

    It cannot deadlock a CPU's thread pool. A reverse-mode derivative of such a batch must be taken inside ``function``.
    With an ``effort``, it is compiled with the options that suit that much work.
    """
    if function is None:
        return functools.partial(jit, effort=effort, **keywords)
    guarded = rewriting.rewritten(function, [lapack.unblocked, *_RULES.get(effort, ())])
    return jax.jit(guarded, **keywords) if effort is None else _WithEffort(guarded, effort, keywords)


class _WithEffort:
    def __init__(self, function: Callable[..., Any], effort: Effort, keywords: dict[str, Any]) -> None:
        self._effort = effort
        self._pending: list[threading.Thread] = []
        self._jitted = functools.cache(lambda own: jax.jit(function, compiler_options=dict(own) or None, **keywords))

    def __call__(self, *arguments: Any) -> Any:
        for thread in tuple(self._pending):
            thread.join()
        while True:
            try:
                return self._jitted(chosen := self._options())(*arguments)
            except jax.errors.JaxRuntimeError as error:
                if not options.drop_refused(chosen, error):
                    raise

    def compile_ahead(self, *arguments: Any) -> jax.stages.Lowered:
        """Trace for such arguments now, and compile on another thread, which XLA does without Python's lock."""
        lowered, dtype = self._jitted(self._options()).lower(*arguments), float_dtype()

        def compile() -> None:
            # The call will meet the same error.
            with contextlib.suppress(jax.errors.JaxRuntimeError), precision_scope(dtype):
                lowered.compile()

        (thread := threading.Thread(target=compile)).start()
        self._pending = [*(other for other in self._pending if other.is_alive()), thread]
        return lowered

    def _options(self) -> tuple[tuple[str, Any], ...]:
        """Only the outermost program can have any."""
        return options.for_effort(self._effort) if on_cpu() and not tracing() else ()


def vmap_last(function: Callable[..., T], *arguments: Any) -> T:
    """``jax.vmap(function, -1, -1)(*arguments)``, up to rounding. Derivatives must be taken inside ``function``."""
    return batch_last.vmap(function, *arguments) if on_cpu() else jax.vmap(function, -1, -1)(*arguments)


def tight_loop(function: Callable[..., T], *arguments: Any) -> T:
    """``function(*arguments)``, which is a long loop of a few gathers and entrywise operations, with one result.

    The arguments must be no constants of the program, on which XLA's CPU compiler aborts.
    """
    return loops.as_one_kernel(function, *arguments) if on_cpu() else function(*arguments)


def computed_once(function: Callable[..., T], *arguments: Any) -> T:
    """``function(*arguments)``, stored. On a CPU, XLA otherwise compiles and computes it again for each use."""
    return loops.unfused(function, *arguments) if on_cpu() else function(*arguments)


def prefers_batch_last(count: int) -> bool:
    """Whether so many small problems run faster with their axis last, under :func:`vmap_last`."""
    return on_cpu() and count >= VECTOR_WIDTH


def fills_vectors(count: int) -> bool:
    """Whether a loop over so many chains fills whole vector registers of a CPU, or so many that the rest is nothing."""
    return count % _NARROWEST_VECTOR == 0 or count >= VECTOR_WIDTH


def prefers_numpy() -> bool:
    """Whether NumPy may do the work: it reads large inputs in place and compiles nothing, but uses no accelerator."""
    return on_cpu() and not tracing()
