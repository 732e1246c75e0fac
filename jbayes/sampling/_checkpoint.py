"""A folder of files that are each written once, whole, and from which a run goes on.

A run is a fixed sequence of stages, and what each computes depends only on the call. So every file stays true, however
many runs wrote to the folder, and whatever is missing is computed again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jbayes._backend.hosts import Hosts
from jbayes._core import archive
from jbayes.errors import StorageError
from jbayes.models import join
from jbayes.sampling._chains import Chains

_KIND, _CALL = "checkpoint", "call"


class Checkpoint:
    def __init__(self, folder: Any) -> None:
        self.folder = Path(folder)

    def claim(self, identity: dict[str, str], layout: dict[str, Any], hosts: Hosts) -> dict[str, Any]:
        """Tie the folder to this call. Return the ``layout`` of the work that its first run had."""
        with self._errors():
            self.folder.mkdir(parents=True, exist_ok=True)
            for path in self.folder.glob(f"jbayes-*{archive.UNFINISHED}"):
                path.unlink(missing_ok=True)
        call = self.read(_CALL)
        if call is None and self._names("*"):
            raise StorageError(
                f"{self._path(_CALL)} is missing, so the checkpoint is of no known call. Use a new folder."
            )
        if call is not None and (others := [name for name in identity if call["identity"].get(name) != identity[name]]):
            # Other data or versions also change the model's digest.
            raise StorageError(
                f"The checkpoint in {self.folder} is of another call: it differs in {others[0]}. Repeat that call, or "
                "use a new folder. jb.load reads the draws that it holds."
            )
        # No host may write before all have tidied the folder.
        layout = hosts.gather(layout if call is None else call["layout"])[0]
        if call is None:
            self.write(_CALL, {"identity": identity, "layout": layout})
        return layout

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = str(error) if isinstance(error, StorageError) else f"{error.filename}: {error.strerror}."
            raise StorageError(f"{cause} The checkpoint is as it was: mend that, and repeat the call.") from error

    def _path(self, name: str) -> Path:
        return self.folder / f"jbayes-{name}.npz"

    def _names(self, pattern: str) -> list[str]:
        return sorted(path.stem.removeprefix("jbayes-") for path in self.folder.glob(self._path(pattern).name))

    def read(self, name: str) -> Any:
        """What was written under this name, or None."""
        try:
            return archive.read(self._path(name), _KIND)
        except FileNotFoundError:
            return None
        except StorageError as error:
            remedy = "Use a new folder." if name == _CALL else "Delete that file to go on from the last good state."
            raise StorageError(f"{error} {remedy}") from None

    def write(self, name: str, value: Any) -> None:
        with self._errors():
            archive.write(self._path(name), _KIND, value)

    def remove(self, pattern: str, but_last: int = 0) -> None:
        for name in self._names(pattern)[: -but_last or None]:
            self._path(name).unlink(missing_ok=True)

    def save(self, run: Chains, stage: str, first: int) -> None:
        """Write a run's state, and its draws from ``first`` on. Of warm-up, the last two states are kept."""
        snapshot = run.snapshot(first)
        if not run.hosts.rank:
            self.write(f"{stage}-{int(run.drawn > 0)}-{run.done:010}", snapshot)
            self.remove(f"{stage}-0-*", but_last=2)

    def _snapshots(self, stage: str) -> Iterator[dict[str, Any]]:
        """In order, those that leave no gap in the draws."""
        drawn = 0
        for snapshot in map(self.read, self._names(f"{stage}-*")):
            if snapshot["first"] <= drawn:
                drawn = snapshot["stop"]
                yield snapshot

    def restore(self, run: Chains, stage: str) -> None:
        for snapshot in self._snapshots(stage):
            run.restore(snapshot)

    def draws(self) -> dict[str, np.ndarray]:
        """The draws so far: of each finished group of a batch, or of one target's last stage that has any.

        Before format version 3 a group was a "wave", one target's draws had no axis of data sets, and stages named
        "more" held only the draws that they added.
        """
        if (call := self.read(_CALL)) is None:
            raise StorageError(f"{self.folder} is a folder that holds no checkpoint.")
        if count := call["layout"].get("data sets"):
            groups = [self.read(name) for name in self._names("group??????") + self._names("wave??????")]
            names = groups[0]["draws"] if groups else ()
            parts = {name: [(group["index"], group["draws"][name]) for group in groups] for name in names}
            return {name: join(count, own, np.zeros(count, bool)) for name, own in parts.items()}
        blocks: list[dict[str, np.ndarray]] = []
        only = 0 if "shards" in call["layout"] else ...
        for stage in sorted({name.split("-")[0] for name in self._names("*-1-*") if "search" not in name}):
            own, drawn = [], 0
            for snapshot in (snapshot for snapshot in self._snapshots(stage) if snapshot["stop"] > drawn):
                new = drawn - snapshot["first"]
                own.append({name: x[only][:, new:] for name, x in snapshot["record"]["draws"].items()})
                drawn = snapshot["stop"]
            blocks = own if own and not stage.startswith("more") else blocks + own
        return {name: np.concatenate([block[name] for block in blocks], 1) for name in (blocks or [{}])[0]}
