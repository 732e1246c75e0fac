"""Sampling a wave: data sets of one bucket, which one core or device takes from their starts to their verdicts."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._backend import Workers, shard_bytes, worker_devices
from jbayes._backend.cpu.lapack import unblocked
from jbayes._backend.hosts import Hosts
from jbayes._core import variates
from jbayes._core.platform import on_cpu
from jbayes.diagnostics import MIN_ESS, Running
from jbayes.mcmc import ACCEPTANCES, Kernel, with_finite_gradients, with_smaller_steps
from jbayes.models import Bucket, Target, Values, blank, joint, observe, trimmed, without_padding, working_bytes
from jbayes.planner import graph_of, is_exact, is_log_concave, kernels_for
from jbayes.sampling import _modes, _programs
from jbayes.sampling._draws import Sequel
from jbayes.sampling._programs import Carry, Lengths, Piece
from jbayes.sampling._record import Record, Room, new_room, rows_of
from jbayes.sampling._run import ATTEMPTS, retries_for
from jbayes.sampling._runner import Run
from jbayes.sampling._settings import Settings, step_bytes
from jbayes.sampling._starts import is_usable, restarts, spread_starts
from jbayes.sampling._verdict import judge_each, running_figures, too_divergent
from jbayes.sampling._watch import Watch

if TYPE_CHECKING:
    from jaxtyping import Array

# The most chains in a piece on a CPU, and the most pieces in a wave.
_CPU_CHAINS, _PIECES = 256, 16
# Pieces are not cut to fewer data sets than this merely to occupy more lanes.
_NARROWEST = 8


class Rung(NamedTuple):
    """The shortcut or the plan, run so many times as long. It follows a shortfall of up to ``most``."""

    shortcut: bool
    factor: int
    most: float = np.inf


LADDER = (
    Rung(True, 1),
    Rung(True, 2, 4),
    Rung(False, 1),
    # Among thousands of data sets some fail by chance, and those fall short by little.
    Rung(False, 2, 2),
    *(Rung(False, *attempt) for attempt in ATTEMPTS),
)
_PLAN, _FINISHED = LADDER.index(Rung(False, 1)), len(LADDER)
# The shortfall that sends a data set which diverged, or missed a mode, to the next rung.
_RETRY = 2.0

# Takes a run to its end, under the name of its stage.
Drive = Callable[[Run, str], None]


@dataclasses.dataclass(frozen=True)
class Job:
    """What all waves share. ``init`` leads with (data set, chain). Draws that go on ``after`` others are not judged."""

    key: Array
    settings: Settings
    num_chains: int
    num_draws: int
    superchains: Any
    init: Values | None
    skipped: Any
    after: Sequel | None = None


_fold_in = jax.jit(variates.fold_in)


@jax.jit
@unblocked
def _prepared(kernel: Kernel, shared: Target, each: Values) -> Kernel:
    """Whatever is computed from the shared data alone is computed once."""
    return jax.vmap(lambda own: kernel.prepare(observe(shared, own)))(each)


@functools.partial(jax.jit, static_argnums=4)
@unblocked
def _dispersed(key: Array, shared: Target, each: Values, index: Array, count: int, search: Any) -> tuple[Values, Array]:
    def one(own: Values, k: Array) -> tuple[Values, Array]:
        return spread_starts(variates.fold_in(key, k), observe(shared, own), count, search)

    return jax.vmap(one)(each, index)


@jax.jit
@unblocked
def _log_densities(shared: Target, each: Values, draws: Values) -> Array:
    """For each (data set, chain, draw)."""
    return jax.vmap(lambda own, x: jax.vmap(jax.vmap(functools.partial(joint, observe(shared, own))))(x))(each, draws)


@jax.jit
@unblocked
def _usable(shared: Target, each: Values, starts: Values) -> Array:
    return jax.vmap(lambda own, values: jnp.all(jax.vmap(is_usable, (None, 0))(observe(shared, own), values)))(
        each, starts
    )


class Waves:
    """The waves of one bucket. Each has ``size`` data sets, which run in pieces of ``width``, one after another."""

    def __init__(self, job: Job, bucket: Bucket, kernel: Kernel, num_lanes: int) -> None:
        self.job, self.bucket, self.member = job, bucket, bucket.member(0)
        shortcut, self.kernel = kernels_for(kernel, self.member)
        self.has_one_mode = is_log_concave(graph_of(self.member))
        # The shortcut goes straight to a mode, so it would not use given starts as they are.
        self.shortcut = shortcut if job.init is None or job.after else None
        (stepping, waiting), share = self._bytes(), -(-len(bucket.index) // num_lanes)
        budget = job.settings.budget(stepping + waiting, "One data set") // len(worker_devices())
        most = int(max(1, min(shard_bytes() // stepping, budget // (stepping + waiting))))
        self.width = min(most, share)
        if on_cpu():
            # Exact draws are so cheap that the cost of each call counts.
            chains = _CPU_CHAINS * (2 if is_exact(self.shortcut) else 1)
            # With a power of two, a data set meets the same instructions wherever it lies in its piece.
            self.width = 1 << (min(most, 2 * share - 1, max(chains // job.num_chains, 1)).bit_length() - 1)
            # Whole pieces round a share up, which could leave a lane with nothing.
            while self.width > _NARROWEST and (share + -share % self.width) * (num_lanes - 1) >= len(bucket.index):
                self.width //= 2
        fitting = max(1, min(_PIECES, (budget - self.width * stepping) // (self.width * waiting)))
        pieces = -(-share // self.width)
        self.size = self.width * math.ceil(pieces / math.ceil(pieces / fitting))

    def _bytes(self) -> tuple[int, int]:
        """What one data set takes while it steps, and what it takes for as long as its wave lasts."""
        job, member, own = self.job, self.member, {key: value[0] for key, value in self.bucket.each.items()}
        step = max(step_bytes(member, kernel.schedule(member)) for kernel in (self.kernel, self.shortcut) if kernel)
        held = jax.tree.leaves((own, jax.eval_shape(self.kernel.prepare, member)))
        inputs = sum(leaf.size * leaf.dtype.itemsize for leaf in held) + job.num_chains * working_bytes(member)
        return job.num_chains * step, 2 * (inputs + job.settings.result_bytes(member, job.num_chains, job.num_draws))

    def __len__(self) -> int:
        return -(-len(self.bucket.index) // self.size)

    def sample(self, number: int, watch: Watch, stage: str, room: Callable[[np.ndarray], Room]) -> dict[str, Any]:
        """The results of one wave, with its draws in ``room(index)``. A data set whose ``totals`` are 0 has none."""
        rows = np.arange(len(self.bucket.index))[number * self.size : (number + 1) * self.size]
        wave = _Wave(self, rows, room(self.bucket.index[rows]))
        watch.bar.update(np.count_nonzero(wave.level[: len(rows)] == _FINISHED))
        for step in range(len(LADDER)):
            pending, pace = np.flatnonzero(wave.level == step), 0.0
            for first in (first for first in range(0, len(pending), self.width) if not watch.pressed):
                run = wave.begin(step, own := pending[first : first + self.width])
                run.steps_per_chunk = pace or run.steps_per_chunk
                watch.drive(run, name := f"{stage}rung{step}piece{first}", whole=False)
                pace = run.steps_per_chunk
                wave.take(step, own, run, functools.partial(watch.drive, whole=False), name)
                watch.bar.update(np.count_nonzero(wave.level[own] == _FINISHED))
        for array in wave.result["draws"].values():
            array[~wave.result["totals"].any((1, 2))] = blank(array.dtype)
        draws = {name: without_padding(self.bucket, rows, name, x) for name, x in wave.result["draws"].items()}
        return wave.result | {"draws": draws, "whole": bool((wave.level == _FINISHED).all())}


class _Wave:
    """``level`` is the rung that each data set has yet to take. A short wave repeats data sets to keep its shape."""

    def __init__(self, waves: Waves, rows: np.ndarray, room: Room) -> None:
        self.waves, self.job, self.member, bucket = waves, waves.job, waves.member, waves.bucket
        self.workers, padded = Workers(alone=True), np.resize(rows, waves.size)
        self.shared = jax.device_put(bucket.shared, self.workers.device(0))
        self.index, self.each = bucket.index[padded], {key: value[padded] for key, value in bucket.each.items()}
        self.prepared: dict[bool, Kernel] = {}
        self.keys: dict[int, Array] = {}
        self.starts, usable = self._starts()
        # How often each data set has diverged; the starts of the scouts of each round; what they found.
        self.retries = (
            np.zeros(waves.size, int) if (after := self.job.after) is None else retries_for(after.factor[self.index])
        )
        self.scouts: dict[int, Values] = {}
        self.finds = _modes.Finds(np.zeros(waves.size, bool), {}, jax.tree.map(np.copy, self.starts))
        wanted = (np.arange(waves.size) < len(rows)) & ~self.job.skipped[self.index]
        self.level = np.where(wanted & usable, self._first_levels(), _FINISHED)
        self.result = self._no_result(len(rows), room) | {"startless": (wanted & ~usable)[: len(rows)]}

    def _starts(self) -> tuple[Values, np.ndarray]:
        job = self.job
        if job.init is not None:
            starts = {name: trimmed(self.member, name, value[self.index]) for name, value in job.init.items()}
            return starts, np.asarray(_usable(self.shared, self.each, starts))
        return self._dispersed(job.key, False)

    def _dispersed(self, key: Array, search: bool) -> tuple[Values, np.ndarray]:
        groups = np.arange(self.job.num_chains) if self.job.superchains is None else self.job.superchains
        starts, found = jax.device_get(_dispersed(key, self.shared, self.each, self.index, int(groups[-1]) + 1, search))
        return {name: value[:, groups] for name, value in starts.items()}, found

    def _record(self, count: int, room: Room) -> Record:
        job, member = self.job, self.member
        return Record(member.variables, job.settings.kept(member), (count, job.num_chains), job.num_draws, room)

    def _room(self, rows: np.ndarray) -> Room:
        """A run draws straight into the result, unless that holds draws which must outlast its failure."""
        if self.result["totals"][rows].any():
            return new_room
        return lambda name, shape, _: rows_of(self.result["draws"][name], rows, shape)

    def _no_result(self, count: int, room: Room) -> dict[str, Any]:
        record, fields = self._record(count, room), [field.name for field in dataclasses.fields(Running)]
        for array in record.last.values():
            array.fill(blank(array.dtype))
        shapes = {name: (count, *self.member.variables[name].shape) for name in record.sums}
        return {
            "index": self.index[:count],
            "draws": record.draws,
            "last": record.last,
            "running": {name: {field: np.full(shape, np.nan) for field in fields} for name, shape in shapes.items()},
            "totals": np.zeros((count, 4, self.job.num_chains)),
            "converged": np.zeros(count, bool),
            "independent": np.zeros(count, bool),
            "missed": np.zeros(count, bool),
            "shortfall": np.full(count, np.inf),
            "level": np.full(count, _PLAN),
        }

    def _first_levels(self) -> Any:
        if (after := self.job.after) is None:
            return 0 if self.waves.shortcut else _PLAN
        shortcut, factor = after.shortcut[self.index] & (self.waves.shortcut is not None), after.factor[self.index]
        return np.argmin([np.where(shortcut == r.shortcut, abs(factor - r.factor), np.inf) for r in LADDER], axis=0)

    def _kernel(self, step: int) -> Any:
        return self.waves.shortcut if LADDER[step].shortcut else self.waves.kernel

    def _key(self, step: int, search_round: int = 0) -> Array:
        if (number := step + _FINISHED * search_round) not in self.keys:
            key = _fold_in(self.job.key, np.uint32(2**31 + number))
            self.keys[number] = jax.device_put(key, self.workers.device(0))
        return self.keys[number]

    def begin(self, step: int, rows: np.ndarray) -> Run:
        job, rung = self.job, LADDER[step]
        lengths = job.settings.lengths(self._kernel(step).schedule(self.member), job.num_draws, rung.factor)
        record = self._record(len(rows), self._room(rows))
        return self._run(step, rows, self._key(step), self.starts, record, lengths)

    def _run(self, step: int, rows: np.ndarray, key: Array, starts: Values, record: Record, lengths: Lengths) -> Run:
        kernel, shortcut = self._kernel(step), LADDER[step].shortcut
        if shortcut not in self.prepared:
            first = {name: value[:, 0] for name, value in starts.items()}
            kernel = with_finite_gradients(kernel, self.shared, self.each, first)
            self.prepared[shortcut] = jax.device_get(_prepared(kernel, self.shared, self.each))
        arrays = with_smaller_steps(self.prepared[shortcut], self.retries), self.each, self.index, starts
        filled = np.resize(rows, self.waves.width)
        prepared, each, index, starts = jax.tree.map(lambda array: array[filled], arrays)
        # Exact draws seldom leave a data set to run again, and are faster in one block.
        live = None if is_exact(kernel) else np.int32(len(rows))

        def begin(_: int, device: Any) -> tuple[Piece, Carry]:
            piece = jax.device_put(Piece(prepared, self.shared, each, live), device)
            return piece, _programs.begin(piece, key, index, starts, None)

        return Run(self.workers, Hosts(), len(filled), begin, record, lengths)

    def _places(self, rows: np.ndarray, record: Record) -> _modes.Places:
        filled = np.arange(self.waves.width) % len(rows)

        def log_density(values: Values) -> Any:
            each, values = jax.tree.map(lambda x: x[rows[filled]], self.each), jax.tree.map(lambda x: x[filled], values)
            return np.asarray(_log_densities(self.shared, each, values))[: len(rows)]

        return _modes.places_of(self.member, record.draws, record.ends, log_density)

    def _scout(self, step: int, rows: np.ndarray, drive: Drive, stage: str) -> list[_modes.Places] | None:
        """Where the scouts of these data sets settle; None if Ctrl-C came first."""
        job, member = self.job, self.member
        places: list[_modes.Places] = []
        lengths, keep = _modes.scout_lengths(self._kernel(step).schedule(member)), _modes.kept(member, job.settings)
        for number in range(1, 1 + _modes.rounds(job.num_chains)):
            if number not in self.scouts:
                self.scouts[number] = self._dispersed(_fold_in(job.key, np.uint32(2**32 - number)), True)[0]
            starts = self.scouts[number] if places else self.finds.revisiting(self.scouts[number])
            record = Record(member.variables, keep, (len(rows), job.num_chains), lengths.num_draws)
            drive(
                run := self._run(step, rows, self._key(step, number), starts, record, lengths), f"{stage}search{number}"
            )
            if run.drawn < lengths.num_draws:
                return None
            places.append(self._places(rows, record))
        return places

    def take(self, step: int, rows: np.ndarray, run: Run, drive: Drive, stage: str) -> None:
        """Judge a run, and keep its results. One that Ctrl-C cut short is kept only where there is nothing else."""
        job, record, totals = self.job, run.record, run.totals
        if not run.drawn:
            return
        sound = ~(LADDER[step].shortcut & totals.divergent.any(1))
        exact = LADDER[step].shortcut and is_exact(self.waves.shortcut)
        running, starts = running_figures(record, run.drawn, job.superchains), None
        converged, shortfall, missed = np.zeros(len(rows), bool), np.ones(len(rows)), np.zeros(len(rows), bool)
        if run.drawn < job.num_draws:
            sound &= ~self.result["totals"][rows].any((1, 2))
            for array in record.draws.values():
                array[:, :, run.drawn :] = blank(array.dtype)
        else:
            least = job.settings.min_ess
            if exact and job.num_chains * job.num_draws >= max(MIN_ESS, least or 0):
                # Each is worth one draw. R-hat could only raise false alarms, in one data set of a hundred.
                converged = sound
            elif job.after is None:
                converged, shortfall = judge_each(self.member, record.draws, running, job.superchains, least)
            divergent = sound & too_divergent(totals.divergent, totals.steps)
            converged, again = converged & ~divergent, divergent & (self.retries[rows] + 1 < len(ACCEPTANCES))
            self.retries[rows] += again
            searched = True
            if not exact and not self.waves.has_one_mode:
                wanted = sound & (converged | (job.after is not None))
                searched, missed, starts = self._search(step, rows, record, wanted, drive, stage)
            converged &= searched & ~missed
            if job.after is None:
                shortfall = np.where(again | (missed & (job.init is None)), np.fmax(shortfall, _RETRY), shortfall)
            if searched:
                self.level[rows] = np.where(sound, self._next_levels(step, shortfall), _PLAN)

        def assign(whole: np.ndarray, part: np.ndarray) -> None:
            if not np.may_share_memory(whole, part):
                whole[rows[sound]] = part if sound.all() else part[sound]

        found = dict(draws=record.draws, last=record.last, converged=converged, shortfall=shortfall, missed=missed)
        found["running"] = {name: vars(figures) for name, figures in running.items()}
        found |= dict(totals=np.stack(totals, axis=1), level=np.full(len(rows), step), independent=sound & exact)
        jax.tree.map(assign, {name: self.result[name] for name in found}, found)
        if (self.level[rows] < _FINISHED).any():
            jax.tree.map(assign, self.starts, starts or restarts(record))

    def _search(
        self, step: int, rows: np.ndarray, record: Record, wanted: np.ndarray, drive: Drive, stage: str
    ) -> tuple[bool, np.ndarray, Values]:
        """Whether a search of the ``wanted`` data sets was finished, which missed a mode, and where all start again."""
        chains, missed, starts = self._places(rows, record), np.zeros(len(rows), bool), restarts(record)
        if self.job.init is None:
            starts = _modes.regrouped(starts, _modes.stranded(chains))
        if not wanted.any():
            return True, missed, starts
        if (scouts := self._scout(step, rows[wanted], drive, stage)) is None:
            return False, wanted, starts
        finds = _modes.finds_of(scouts, jax.tree.map(lambda array: array[wanted], chains))
        self.finds.missed[rows[wanted]] = missed[wanted] = finds.missed
        for name in starts:
            self.finds.scouts[name][rows[wanted]] = finds.scouts[name]
            if self.job.init is None:
                starts[name][missed] = finds.starts[name][finds.missed]
        return True, missed, starts

    def _next_levels(self, step: int, shortfall: np.ndarray) -> np.ndarray:
        """The first longer rung that is likely to do. What the shortcut cannot do goes to the plan."""
        job, rung = self.job, LADDER[step]
        level = np.full(len(shortfall), _PLAN if rung.shortcut else _FINISHED)
        if job.settings.may_lengthen and job.num_chains * job.num_draws >= MIN_ESS:
            for later in (k for k in range(_FINISHED - 1, step, -1) if LADDER[k].shortcut == rung.shortcut):
                level[shortfall <= LADDER[later].most] = later
        return np.where(shortfall <= 1, _FINISHED, level)
