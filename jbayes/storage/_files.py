"""``jb.save`` and ``jb.load``."""

from __future__ import annotations

import dataclasses
import datetime
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jbayes._core import archive
from jbayes._core.precision import tracing
from jbayes._tracing.keyed import plain
from jbayes.basis import Function
from jbayes.errors import DataError, StorageError
from jbayes.models import Batch, Target, member_of
from jbayes.planner import require_target
from jbayes.sampling import Checkpoint, Draws, digest, naming
from jbayes.storage._types import NAMES, TYPES, build, fields_of

_KIND = "result"
# Labels of data sets may be times. A datetime is also a date, so it comes first.
_TIMES: dict[str, Any] = {"datetime": datetime.datetime, "date": datetime.date, "time": datetime.time}


@dataclasses.dataclass(frozen=True)
class _Gap:
    """Where a basis had a function: the ``number``-th different one."""

    number: int
    name: str


def save(path: str | os.PathLike[str], result: Any) -> None:
    """Write draws, a fit, an evidence, a conjugate posterior or a stream to a file; or a dict or list of them.

    An existing file is replaced only once the new one is whole. Code is never saved: draws leave out their target, and
    with it the derived quantities of over 20 components, and a basis ``from_function`` leaves out its function.
    """
    if tracing():
        raise DataError("save writes a file, so it cannot be traced. Call it outside jit, vmap and grad.")
    functions: list[Any] = []

    def take_apart(value: Any) -> tuple[str, dict[str, Any]]:
        if isinstance(value, _Gap):
            return "function", vars(value)
        for name, kind in _TIMES.items():
            if isinstance(value, kind):
                return name, {"text": value.isoformat()}
        if type(value) not in NAMES:
            hint = " The path comes first." if isinstance(value, os.PathLike) else ""
            raise StorageError(f"A {type(value).__name__} cannot be saved, as it is no result or holds code.{hint}")
        if isinstance(value, Function):
            own = plain(value.function)
            functions.extend([own] * (own not in functions))
            value = dataclasses.replace(value, function=_Gap(functions.index(own), value._name))  # type: ignore[arg-type]
        value = _detached(value) if isinstance(value, Draws) else value
        return NAMES[type(value)], {name: getattr(value, name) for name in fields_of(type(value))}

    archive.write(_as_path(path), _KIND, result, take_apart)


def load(
    path: str | os.PathLike[str], *, target: Target | Batch | None = None, functions: Sequence[Callable[..., Any]] = ()
) -> Any:
    """What :func:`save` wrote. No code in the file is run. Of a checkpoint's folder, a dict of the draws so far.

    Args:
        path: A file, or the folder of a checkpoint.
        target: What saved draws were drawn from. With it they have all their derived quantities, and can be extended.
        functions: The functions of any basis ``from_function``, each once, in the order in which the basis has them.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jb.save(f"{folder}/fit.npz", jb.regression.fit(np.arange(6), [1.1, 2.9, 5.2, 6.8, 9.1, 10.9]))
    ...     jb.load(f"{folder}/fit.npz").predict([2.5]).mean.round(2)
    array([6.])
    """
    file, given = _as_path(path), [functions] if callable(functions) else list(functions)
    if target is not None:
        require_target(member_of(target), "load")

    def put_together(name: str, fields: dict[str, Any]) -> Any:
        if name in _TIMES:
            return _TIMES[name].fromisoformat(fields["text"])
        if name == "function":
            if fields["number"] >= len(given):
                raise StorageError(f"{file} has a basis made of the function {fields['name']}. Pass it in functions=.")
            return given[fields["number"]]
        if name not in TYPES:
            raise StorageError(f"{file} holds a {name!r:.60}, which this jbayes does not know. Upgrade it.")
        value = build(TYPES[name], fields)
        return _attached(value, target, file) if isinstance(value, Draws) and target is not None else value

    return Checkpoint(file).draws() if file.is_dir() else archive.read(file, _KIND, put_together)


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or (not Path(path).name and not Path(path).is_dir()):
        raise DataError(f"path must be the path of a file, not {path!r:.60}. It is the first argument.")
    return Path(path)


def _data_digest(target: Target | Batch) -> str:
    """Of the data as they were given, which does not depend on how a batch is sorted into buckets."""
    return digest((target._base.data, target._columns) if isinstance(target, Batch) else target.data)


def _detached(draws: Draws) -> Draws:
    if draws.target is None:
        return draws
    stored = {name: draws[name] for name in draws._shown if name in draws}
    return dataclasses.replace(draws, _stored=stored, _names=tuple(stored), _digest=_data_digest(draws.target))


def _attached(draws: Draws, target: Target | Batch, file: Path) -> Draws:
    member = member_of(target)
    shapes = {name: value.shape[2 + draws.batched :] for name, value in draws._stored.items()}
    shapes |= {name: figures.mean.shape[draws.batched :] for name, figures in draws._running.items()}
    fitting = {*member.latent} <= shapes.keys() <= member.variables.keys() and isinstance(
        target, Batch
    ) == draws.batched
    if not (fitting and all(shapes[name] == member.variables[name].shape for name in member.latent)):
        raise StorageError(f"The draws in {file} are of other variables than the target's. Pass their own target.")
    if draws._digest != _data_digest(target):
        raise StorageError(f"The draws in {file} are of other data than the target's. Pass their own target.")
    return dataclasses.replace(draws, **naming(target, draws._stored))
