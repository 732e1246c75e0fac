"""Nested values as JSON and arrays in one ``.npz`` file. Reading one runs no code from it."""

from __future__ import annotations

import json
import math
import os
import uuid
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np

from jbayes.errors import JbayesError, StorageError

VERSION = 3
# What a file is called until it is whole.
UNFINISHED = ".unfinished"

# From an object of another type, its name and its fields; and the way back.
TakeApart = Callable[[Any], tuple[str, Mapping[str, Any]]]
PutTogether = Callable[[str, dict[str, Any]], Any]


def _encode(value: Any, arrays: dict[str, Any], take_apart: TakeApart | None) -> Any:
    def inner(part: Any) -> Any:
        return _encode(part, arrays, take_apart)

    if isinstance(value, np.ndarray | np.generic | jax.Array):
        if not isinstance(value.dtype, np.dtype) or value.dtype.hasobject:
            raise StorageError(f"An array of type {value.dtype} cannot be saved. Turn it into numbers or a list.")
        arrays[name := f"array{len(arrays)}"] = np.asarray(value)
        return {"array": name}
    if isinstance(value, int | str | None):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": repr(value)}
    if type(value) is list:
        return [inner(part) for part in value]
    if type(value) is tuple:
        return {"tuple": [inner(part) for part in value]}
    if type(value) is dict:
        return {"dict": [[inner(key), inner(part)] for key, part in value.items()]}
    assert take_apart is not None, type(value)
    kind, fields = take_apart(value)
    return {"type": kind, "fields": {name: inner(part) for name, part in fields.items()}}


def _decode(node: Any, arrays: Mapping[str, np.ndarray], put_together: PutTogether | None) -> Any:
    def inner(part: Any) -> Any:
        return _decode(part, arrays, put_together)

    match node:
        case list():
            return [inner(part) for part in node]
        case {"array": name}:
            return arrays[name][()]
        case {"float": text}:
            return float(text)
        case {"tuple": parts}:
            return tuple(map(inner, parts))
        case {"dict": pairs}:
            return {inner(key): inner(part) for key, part in pairs}
        case {"type": kind, "fields": fields} if put_together:
            return put_together(kind, {name: inner(part) for name, part in fields.items()})
        case dict():
            raise ValueError(f"it has an unknown entry with the keys {', '.join(node)}")
    return node


def dump(file: IO[bytes], kind: str, value: Any, take_apart: TakeApart | None = None) -> None:
    arrays: dict[str, Any] = {}
    header = {"format": f"jbayes {kind}", "version": VERSION, "value": _encode(value, arrays, take_apart)}
    np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), allow_pickle=False, **arrays)


def parse(file: IO[bytes], name: str, kind: str, put_together: PutTogether | None = None) -> Any:
    """The zip format's checksums show any damage."""
    try:
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            header = json.loads(arrays["header"].tobytes())
            if header["format"] != f"jbayes {kind}":
                raise StorageError(f"{name} is a {header['format']}, not a jbayes {kind}.")
            if header["version"] > VERSION:
                raise StorageError(f"{name} has format version {header['version']}. Upgrade jbayes to read it.")
            return _decode(header["value"], arrays, put_together)
    except JbayesError:
        raise
    except (zipfile.BadZipFile, OSError, EOFError, LookupError, ValueError, TypeError, RuntimeError) as error:
        raise StorageError(f"{name} is damaged, or is no jbayes {kind} ({error}).") from None


def write(path: Path, kind: str, value: Any, take_apart: TakeApart | None = None) -> None:
    """Whenever this is stopped, ``path`` is either as it was or whole."""
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}{UNFINISHED}")
    try:
        try:
            with partial.open("xb") as file:
                dump(file, kind, value, take_apart)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except JbayesError:
        raise
    except OSError as error:
        raise StorageError(f"{path} cannot be written: {error.strerror or error}.") from error


def read(path: Path, kind: str, put_together: PutTogether | None = None) -> Any:
    with path.open("rb") as file:
        return parse(file, str(path), kind, put_together)
