"""The host loop over one compiled chunk, which serves progress, checkpoints and Ctrl-C."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jbayes._backend.hosts import Hosts
from jbayes._backend.workers import Workers
from jbayes._core.platform import on_cpu
from jbayes._core.precision import float_dtype
from jbayes.sampling import _programs
from jbayes.sampling._programs import Carry, Lengths, Piece, Stretch, Totals
from jbayes.sampling._record import Record

# A chunk grows until it takes about this long, which keeps progress and Ctrl-C prompt.
_CHUNK_SECONDS, _FEWEST_STEPS = 0.1, 1
_MOST_ROWS = 256


def buffer_bytes() -> int:
    """The most draws that a piece holds on its device, unless a single draw is larger."""
    return 1 << (22 if on_cpu() else 27)


class Run:
    """Pieces of ``size`` items in lockstep, on all cores, devices and ``hosts``.

    An item is a chain of one target, or a data set with all its chains. Spare items fill the last piece, and their
    draws are dropped. ``begin(i, device)`` makes piece ``i``. Its steps are numbered from ``first_step``.
    """

    def __init__(
        self,
        workers: Workers,
        hosts: Hosts,
        size: int,
        begin: Callable[[int, Any], tuple[Piece, Carry]],
        record: Record,
        lengths: Lengths,
        first_step: int = 0,
    ) -> None:
        self.workers, self.hosts, self.size, self.record = workers, hosts, size, record
        self.lengths, self.first_step, self.done = lengths, first_step, 0
        self.count = -(-record.leading[0] // size)
        self.own = range(hosts.rank, self.count, hosts.count)
        # A process with no piece of its own makes one all the same, to learn the structure of a carry.
        begun = workers.map(lambda k: begin((self.own or [0])[k], workers.device(k)), len(self.own) or 1)
        self.pieces = [piece for piece, _ in begun]
        self.carries = [begun[0][1]] * self.count
        for index, (_, carry) in zip(self.own, begun, strict=False):
            self.carries[index] = carry
        self.window_ends = np.cumsum(lengths.windows if jax.tree.leaves(begun[0][1].tuning) else [], dtype=int).tolist()
        self.rows = int(np.clip(buffer_bytes() // max(size * record.row_bytes // record.leading[0], 1), 1, _MOST_ROWS))
        self.steps_per_chunk, self._shared = 32.0, 0

    @property
    def drawn(self) -> int:
        """How many draws of each chain have been recorded."""
        return max(self.done - self.lengths.num_warmup, 0) // self.lengths.thin

    @property
    def totals(self) -> Totals:
        parts = (carry.totals for carry in self.carries)
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[: self.record.leading[0]], *parts)

    def advance(self, signals: Callable[[], Sequence[bool]]) -> list[bool]:
        """Take one chunk of steps, and end an adaptation window if it is due. Return what any host then ``signals``."""
        warm = self.done >= self.lengths.num_warmup
        thin = self.lengths.thin if warm else 1
        end = next(end for end in (*self.window_ends, self.lengths.num_warmup, self.lengths.total) if end > self.done)
        count = min((end - self.done) // thin, max(1, int(self.steps_per_chunk / thin)), self.rows if warm else end)
        numbers = self.first_step + self.done, count, thin, max(self.window_ends, default=0)
        stretch, began = Stretch(*map(np.int32, numbers), float_dtype().type(warm)), time.perf_counter()  # type: ignore[call-arg]
        self._update(functools.partial(self._chunk, stretch))
        seconds, *flags = np.max(self.hosts.gather([time.perf_counter() - began, *signals()]), axis=0)
        self.steps_per_chunk = max(count * thin * _CHUNK_SECONDS / (seconds + 1e-5), _FEWEST_STEPS)
        self.done += count * thin
        if self.done in self.window_ends and jax.tree.leaves(self.carries[0].statistics):
            self._retune(np.bool(self.done == self.window_ends[-1]))
        return [bool(flag) for flag in flags]

    def _update(self, task: Callable[[Piece, int], Carry]) -> None:
        carries = self.workers.map(lambda k: task(self.pieces[k], self.own[k]), len(self.own))
        self.carries[self.hosts.rank :: self.hosts.count] = carries

    def _items(self, index: int) -> slice:
        return slice(index * self.size, (index + 1) * self.size)

    def _chunk(self, stretch: Stretch, piece: Piece, index: int) -> Carry:
        carry, buffers = _programs.chunk(piece, self.carries[index], stretch, self.rows, self.record.derived)
        if stretch.kept:
            self.record.take(self._items(index), self.drawn, int(stretch.count), buffers)
        return carry

    def _retune(self, last: Any) -> None:
        """The chains of one target pool their statistics, and each data set of a batch keeps its own."""
        total = None
        if self.pieces[0].each is None:
            structure: Any = jax.tree.structure(self.carries[0].statistics)
            own = [(index, jax.tree.leaves(self.carries[index].statistics)) for index in self.own]
            parts = sorted((pair for pairs in self.hosts.gather(own) for pair in pairs), key=lambda pair: pair[0])
            total = structure.unflatten([np.sum(leaves, axis=0) for leaves in zip(*dict(parts).values(), strict=True)])

        def retune(piece: Piece, index: int) -> Carry:
            carry = self.carries[index]
            return _programs.retune(piece, carry, carry.statistics if total is None else total, last)

        self._update(retune)

    def leaves(self) -> list[np.ndarray]:
        """The arrays of the carries, with a leading axis of pieces."""
        return [np.stack(parts) for parts in zip(*map(jax.tree.leaves, self.carries), strict=True)]

    def set_leaves(self, leaves: Sequence[np.ndarray]) -> None:
        structure: Any = jax.tree.structure(self.carries[0])
        self.carries = [structure.unflatten([leaf[index] for leaf in leaves]) for index in range(self.count)]
        for k, index in enumerate(self.own):
            self.carries[index] = jax.device_put(self.carries[index], self.workers.device(k))

    def share(self) -> None:
        """Give every host the carries and the new draws of all pieces."""
        if self.hosts.count == 1:
            return
        structure: Any = jax.tree.structure(self.carries[0])
        views = [self.record.views(self._items(index), self._shared, self.drawn) for index in range(self.count)]
        own = [(index, jax.tree.leaves(self.carries[index]), views[index]) for index in self.own]
        for index, leaves, arrays in (part for parts in self.hosts.gather(own) for part in parts):
            if index not in self.own:
                self.carries[index] = structure.unflatten(leaves)
                jax.tree.map(np.copyto, views[index], arrays)
        self._shared = self.drawn

    def snapshot(self, first: int) -> dict[str, Any]:
        """The state, with the draws from ``first`` on. Snapshots that leave no gap :meth:`restore` a run."""
        arrays = self.record.views(slice(None), first, self.drawn)
        return {"steps": self.done, "first": first, "stop": self.drawn, "carries": self.leaves(), "record": arrays}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.done, self._shared = snapshot["steps"], snapshot["stop"]
        self.set_leaves(snapshot["carries"])
        jax.tree.map(np.copyto, self.record.views(slice(None), snapshot["first"], self.drawn), snapshot["record"])
