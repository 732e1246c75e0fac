"""What may be remembered until control goes back to the user, who can then change what a function reads."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

_memory: contextvars.ContextVar[dict[Hashable, Any] | None] = contextvars.ContextVar("memory", default=None)


@contextlib.contextmanager
def one_call(*, new: bool) -> Iterator[None]:
    """The span of a call of jbayes on this thread. Unless it is ``new``, it joins one that is in progress."""
    outer = _memory.get()
    token = _memory.set({} if new or outer is None else outer)
    try:
        yield
    finally:
        _memory.reset(token)


def once_a_call(key: Hashable, compute: Callable[[], T]) -> T:
    """``compute()``, or what it gave for this key earlier in the same call."""
    if (memory := _memory.get()) is None:
        return compute()
    if key not in memory:
        memory[key] = compute()
    return memory[key]
