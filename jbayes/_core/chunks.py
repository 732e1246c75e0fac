"""Reading data that come in chunks."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from jbayes.errors import DataError

T = TypeVar("T")


def fold_chunks(add: Callable[..., T], state: T, chunks: Iterable[Any]) -> T:
    """``state = add(state, ...)`` for each chunk: a tuple of arguments, a dict of them, or the only one."""
    if not isinstance(chunks, Iterable) or isinstance(chunks, str | Mapping) or hasattr(chunks, "shape"):
        raise DataError(f"chunks must be a list or an iterator of chunks, not a {type(chunks).__name__}. Use update.")
    first, signature = None, inspect.signature(add)
    for number, chunk in enumerate(chunks):
        data, named = ((), chunk) if isinstance(chunk, dict) else (chunk if isinstance(chunk, tuple) else (chunk,), {})
        try:
            signature.bind(state, *data, **named)
        except TypeError as error:
            raise DataError(f"Chunk {number} must be a tuple or a dict of the arguments of update: {error}.") from None
        columns = [list(part.columns) for part in (*data, *named.values()) if hasattr(part, "columns")]
        if (first := first or columns) != columns and columns:
            raise DataError(f"Chunk {number} has the columns {columns}, but earlier ones had {first}. Keep one order.")
        try:
            state = add(state, *data, **named)
        except DataError as error:
            raise DataError(f"In chunk {number}: {error}") from error
    return state
