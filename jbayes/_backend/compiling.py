"""``jit`` and ``vmap`` as suits the platform. This is where the CPU's special treatment is chosen."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jbayes._backend.cpu import batch_last, lapack, options
from jbayes._core.platform import on_cpu
from jbayes._core.precision import tracing

T = TypeVar("T")

# So many problems fill the widest vector register of a CPU in float32.
VECTOR_WIDTH = 16


def jit(function: Callable[..., Any] | None = None, /, **keywords: Any) -> Any:
    """``jax.jit`` for a program that may hold a batch of factorisations, as any with a user's model in it may.

    It cannot deadlock a CPU's thread pool. A reverse-mode derivative of such a batch must be taken inside ``function``.
    """
    return functools.partial(jit, **keywords) if function is None else jax.jit(lapack.unblocked(function), **keywords)


def jit_loop(function: Callable[..., Any], /, *, one_core: bool = False, **keywords: Any) -> Any:
    """:func:`jit` for a program that runs for long. It is cached, so ask for it where it is called.

    ``one_core`` says that every core has a program of its own, so that work which XLA split up would only wait.
    """
    # Only the outermost program can have compiler options.
    chosen = options.for_loop(one_core) if on_cpu() and not tracing() else {}
    return _with_options(function, tuple(chosen.items()), **keywords)


@functools.cache
def _with_options(function: Callable[..., Any], chosen: tuple[tuple[str, Any], ...], **keywords: Any) -> Any:
    return jit(function, compiler_options=dict(chosen) or None, **keywords)


def vmap_last(function: Callable[..., T], *arguments: Any) -> T:
    """``jax.vmap(function, -1, -1)(*arguments)``, up to rounding. Derivatives must be taken inside ``function``."""
    return batch_last.vmap(function, *arguments) if on_cpu() else jax.vmap(function, -1, -1)(*arguments)


def prefers_batch_last(count: int) -> bool:
    """Whether so many small problems run faster with their axis last, under :func:`vmap_last`."""
    return on_cpu() and count >= VECTOR_WIDTH


def prefers_numpy() -> bool:
    """Whether NumPy may do the work: it reads large inputs in place and compiles nothing, but uses no accelerator."""
    return on_cpu() and not tracing()
