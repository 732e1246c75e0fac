"""Sharing work among the processes that ``jax.distributed`` has joined. All must make the same calls in turn."""

from __future__ import annotations

import dataclasses
import io
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jbayes._backend.workers import Workers
from jbayes._core import archive
from jbayes.errors import DataError

_LARGEST_MESSAGE = 1 << 24
# Results are exchanged after each worker has had this many tasks.
_TASKS_PER_EXCHANGE = 8


@dataclasses.dataclass(frozen=True)
class Hosts:
    """This process's ``rank`` among the ``count`` that share a job. Task ``i`` belongs to rank ``i % count``."""

    rank: int = 0
    count: int = 1

    @classmethod
    def of(cls, distributed: bool) -> Hosts:
        return cls(jax.process_index(), jax.process_count()) if distributed else cls()

    def gather(self, value: Any) -> list[Any]:
        """Each process's ``value``, which is made of arrays, numbers, text, lists, tuples and dicts."""
        if self.count == 1:
            return [value]
        from jax.experimental.multihost_utils import process_allgather

        archive.dump(file := io.BytesIO(), "message", value)
        payload = np.frombuffer(file.getbuffer(), np.uint8)
        sizes = process_allgather(np.array(divmod(len(payload), 1 << 30), np.int32)) @ np.array([1 << 30, 1], np.int64)
        # Few lengths of message mean few compilations.
        length = min(_LARGEST_MESSAGE, 4 << int(sizes.max()).bit_length() // 2 * 2)
        parts = (payload[start : start + length] for start in range(0, sizes.max(), length))
        whole = np.concatenate([process_allgather(np.pad(part, (0, length - len(part)))) for part in parts], axis=1)
        files = (io.BytesIO(row[:size]) for row, size in zip(whole, sizes, strict=True))
        return [archive.parse(file, "A message from another host", "message") for file in files]

    def require_same(self, identity: dict[str, Any]) -> None:
        others = self.gather(identity)
        if differing := [name for name in identity if any(other[name] != identity[name] for other in others)]:
            raise DataError(
                f"The processes share this call, but they differ in {', '.join(differing)}. Make the same call in "
                "each, or pass distributed=False to let each do its own."
            )

    def deal(
        self, task: Callable[[int], Any], count: int, receive: Callable[[int, Any], None], alone: bool = False
    ) -> None:
        """Call ``receive(i, task(i))`` in every process for each ``i``, with each task run once, by some worker.

        A task that runs ``alone`` has all of its host's devices to itself.
        """
        with Workers(alone) as workers:
            if self.count == 1:
                workers.map(lambda index: receive(index, task(index)), count)
                return
            step = _TASKS_PER_EXCHANGE * self.count * max(self.gather(len(workers.devices)))
            for start in range(0, count, step):
                own = range(start + self.rank, min(start + step, count), self.count)
                results = workers.map(lambda number: (own[number], task(own[number])), len(own))  # noqa: B023
                for index, result in (pair for pairs in self.gather(results) for pair in pairs):
                    receive(index, result)
