"""The host loop over one compiled chunk, between whose calls lie progress, checkpoints and Ctrl-C."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jbayes._backend import Effort, Hosts, OnThreads, Program, Shards, one_blas_thread, prefers_batch_last
from jbayes._core.precision import float_dtype
from jbayes.models import Values
from jbayes.planner import MANY_CHAINS
from jbayes.sampling import _programs
from jbayes.sampling._layout import Layout
from jbayes.sampling._programs import Carry, Chunk, Lengths, Shard, Totals
from jbayes.sampling._record import EVERYTHING, Record

if TYPE_CHECKING:
    from jaxtyping import Array

# A chunk grows until it takes about this long, which keeps progress and Ctrl-C prompt.
_CHUNK_SECONDS, _FEWEST_STEPS = 0.1, 1
_MOST_ROWS = 256


class Span(NamedTuple):
    """The steps to take, numbered from ``first_step``. Their draws follow the ``kept`` ones that a record holds."""

    lengths: Lengths
    first_step: int = 0
    kept: int = 0


def _chunk(first: int, count: int, thin: int, adapt_until: int, warm: bool) -> Chunk:
    return Chunk(np.int32(first), np.int32(count), np.int32(thin), np.int32(adapt_until), float_dtype().type(warm))


class Chains:
    """The chains of a ``record``, as shards that step together on all of this job's cores, devices and ``hosts``.

    Shards tile the grid of (data set, chain). Spare data sets and chains fill the last ones, and their draws are
    dropped. On the host, the arrays of carries lead with (data set, shard of its chains).
    """

    def __init__(self, shards: Shards, hosts: Hosts, layout: Layout, shard: Shard, record: Record, span: Span) -> None:
        """``shard`` describes all of ``layout.sets_at_once`` data sets."""
        self.shards, self.hosts, self.layout, self.record = shards, hosts, layout, record
        self.lengths, self.first_step, self.kept = span
        self.tiles, self.own = layout.tiles(), layout.own_tiles(hosts)
        self.done, self.steps_per_chunk, self._shared = 0, 32.0, self.kept
        draw_bytes = shards.at_once * layout.sets_per_shard * layout.chains_per_shard * record.draw_bytes
        self.rows = int(np.clip(layout.buffer_bytes // max(draw_bytes, 1), 1, _MOST_ROWS))

        def fields(sets: slice) -> dict[str, Any]:
            if shard.each is None:
                return {}
            live = None if shard.live is None else np.int32(len(range(shard.live)[sets]))
            return jax.tree.map(lambda array: array[sets], dict(kernel=shard.kernel, each=shard.each)) | {"live": live}

        self._common = shards.replicate(shard if shard.each is None else Shard(None, shard.target))
        self._fields = shards.put([fields(self.tiles[index][0]) for index in self.own])

    def _program(self, function: Callable[..., Any], *static: Any) -> Program:
        """The effort follows from the number of chains and not their length, so a longer run compiles nothing."""
        if prefers_batch_last(self.layout.sets_per_shard):
            return Program(function, Effort.ONE_CORE, static)
        if self.layout.sets_at_once * self.record.num_chains >= MANY_CHAINS:
            return Program(function, Effort.LONG if function is _programs.advance else Effort.SHORT, static)
        return Program(function, Effort.SHORT if function is _programs.advance else Effort.ONCE, static)

    def compile_ahead(self, key: Array) -> None:
        """Let few chains' programs compile on idle cores, while the caller finds their starts."""
        shards, zeros = self.shards, np.zeros(self.layout.sets_at_once, int)
        advance = self._program(_programs.advance, self.rows, self.record.derived)
        if not isinstance(shards, OnThreads):
            return
        inputs = self._first_inputs(key, zeros, zeros, self.record.last)
        carries = shards.compile_ahead(self._program(_programs.init), None, *inputs)
        shards.compile_ahead(advance, carries, (self._common, _chunk(0, 0, 1, 0, warm=False)), self._fields)
        statistics = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), carries[0].statistics)
        if jax.tree.leaves(statistics):
            own = [(self._fields[0], statistics if self.layout.shards_per_set > 1 else None)]
            shards.compile_ahead(self._program(_programs.retune), carries, (self._common, np.False_), own)

    def _first_inputs(self, key: Array, streams: np.ndarray, index: np.ndarray, starts: Values) -> tuple[Any, Any]:
        across, inputs = self.layout.shards_per_set, []
        for number in self.own:
            sets, chains = self.tiles[number]
            columns = np.arange(chains.start, chains.stop) % self.record.num_chains
            numbers = np.stack([streams[sets], index[sets] * across + number % across], 1).astype(np.uint32)
            first = {name: value[sets, 0] for name, value in starts.items()} if across > 1 else None
            inputs.append((numbers, {name: value[sets][:, columns] for name, value in starts.items()}, first))
        return (self._common, self.shards.replicate(key)), self.shards.zip(self._fields, self.shards.send(inputs))

    def start(self, key: Array, streams: np.ndarray, index: np.ndarray, starts: Values) -> None:
        """Each data set has a number for its stream of random numbers, its ``index`` in the job, and its starts."""
        common, own = self._first_inputs(key, streams, index, starts)
        self._carries = self.shards.run(self._program(_programs.init), None, common, own)
        self._structure: Any = self.shards.structure(self._carries)
        _, _, tuning, statistics, _ = self._structure.children()
        self._window_ends = np.cumsum(self.lengths.windows if tuning.num_leaves else [], dtype=int).tolist()
        self._has_statistics = statistics.num_leaves > 0

    @property
    def drawn(self) -> int:
        """How many draws of each chain the record holds."""
        return self.kept + max(self.done - self.lengths.num_warmup, 0) // self.lengths.thin

    def advance(self, signals: Callable[[], Sequence[bool]]) -> list[bool]:
        """Take one chunk of steps, and end an adaptation window if it is due. Return what any host then ``signals``."""
        warm, ends = self.done >= self.lengths.num_warmup, self._window_ends
        thin = self.lengths.thin if warm else 1
        end = next(end for end in (*ends, self.lengths.num_warmup, self.lengths.total) if end > self.done)
        count = min((end - self.done) // thin, max(1, int(self.steps_per_chunk / thin)), self.rows if warm else end)
        chunk = _chunk(self.first_step + self.done, count, thin, max(ends, default=0), warm)
        began = time.perf_counter()

        def store(position: int, buffers: Values) -> None:
            self.record.take(self.tiles[self.own[position]], self.drawn, count, buffers)

        program, common = self._program(_programs.advance, self.rows, self.record.derived), (self._common, chunk)
        self._carries = self.shards.run(program, self._carries, common, self._fields, store if warm else None)
        seconds, *flags = np.max(self.hosts.gather([time.perf_counter() - began, *signals()]), axis=0)
        self.steps_per_chunk = max(count * thin * _CHUNK_SECONDS / (seconds + 1e-5), _FEWEST_STEPS)
        self.done += count * thin
        if self.done in ends and self._has_statistics:
            self._retune(np.bool(self.done == ends[-1]))
        return [bool(flag) for flag in flags]

    def _retune(self, last: Any) -> None:
        """All the chains of a data set learn from the sum of their statistics."""
        pooled: list[Any] = [None] * len(self.own)
        if self.layout.shards_per_set > 1:
            totals = jax.tree.map(lambda leaf: leaf.sum(1, leaf.dtype), self._collect(lambda carry: carry.statistics))
            pooled = [jax.tree.map(lambda leaf: leaf[self.tiles[k][0]], totals) for k in self.own]  # noqa: B023
        own = self.shards.zip(self._fields, self.shards.send(pooled))
        with one_blas_thread():
            self._carries = self.shards.run(self._program(_programs.retune), self._carries, (self._common, last), own)

    def _collect(self, select: Callable[[Carry], Any]) -> Any:
        """This part of the carries of every host."""
        parts, across = self.shards.get(self._carries, select), self.layout.shards_per_set
        own = [(index, jax.tree.leaves(part)) for index, part in zip(self.own, parts, strict=True)]
        found = dict(pair for pairs in reversed(self.hosts.gather(own)) for pair in pairs)

        def join(*arrays: np.ndarray) -> np.ndarray:
            return np.concatenate([np.stack(arrays[k : k + across], 1) for k in range(0, len(arrays), across)])

        structure: Any = jax.tree.structure(parts[0])
        return structure.unflatten(map(join, *(found[index] for index in range(len(self.tiles)))))

    def totals(self) -> Totals:
        """Each is shaped (data set, chain)."""
        sets, chains = self.record.num_sets, self.record.num_chains
        return Totals(*(x.reshape(len(x), -1)[:sets, :chains] for x in self._collect(lambda carry: carry.totals)))

    def carries(self) -> list[np.ndarray]:
        return self._collect(jax.tree.leaves)

    def set_carries(self, leaves: Sequence[np.ndarray]) -> None:
        places = ((self.tiles[index][0], index % self.layout.shards_per_set) for index in self.own)
        self._carries = self.shards.put([self._structure.unflatten([np.array(x[at]) for x in leaves]) for at in places])

    def share(self) -> None:
        """Give every host the new draws of all shards."""
        if self.hosts.count > 1:
            views = [self.record.views(tile, self._shared, self.drawn) for tile in self.tiles]
            for parts in reversed(self.hosts.gather([(index, views[index]) for index in self.own])):
                for index, arrays in parts:
                    jax.tree.map(np.copyto, views[index], arrays)
        self._shared = self.drawn

    def snapshot(self, first: int) -> dict[str, Any]:
        """The state, with the draws from ``first`` on. Snapshots that leave no gap :meth:`restore` a run."""
        arrays = self.record.views(EVERYTHING, first, self.drawn)
        return {"steps": self.done, "first": first, "stop": self.drawn, "carries": self.carries(), "record": arrays}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.done, self._shared = snapshot["steps"], snapshot["stop"]
        self.set_carries(snapshot["carries"])
        jax.tree.map(np.copyto, self.record.views(EVERYTHING, snapshot["first"], self.drawn), snapshot["record"])
