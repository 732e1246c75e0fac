"""Sampling a wave: data sets of one bucket, which one core or device takes from their starts to their verdicts."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._numerics import variates
from jbayes._numerics.hosts import Hosts
from jbayes._numerics.lapack import unblocked
from jbayes._numerics.pieces import Workers, lanes, on_cpu, piece_bytes
from jbayes.diagnostics._figures import MIN_ESS
from jbayes.diagnostics._running import Running
from jbayes.mcmc import Kernel, _programs
from jbayes.mcmc._programs import Carry, Piece
from jbayes.mcmc._record import Record
from jbayes.mcmc._runner import Run
from jbayes.models import Target
from jbayes.models._blanks import blank, trimmed, without_padding
from jbayes.models._buckets import Bucket
from jbayes.models._evaluate import observe, working_bytes
from jbayes.models._program import Values
from jbayes.planner._plan import kernels_for
from jbayes.sampling._draws import Sequel
from jbayes.sampling._run import ATTEMPTS
from jbayes.sampling._settings import Settings, step_bytes
from jbayes.sampling._starts import is_usable, spread_starts
from jbayes.sampling._verdict import judge_each, running_figures
from jbayes.sampling._watch import Watch

if TYPE_CHECKING:
    from jaxtyping import Array

# The most chains in a piece on a CPU, and the most pieces in a wave.
_CPU_CHAINS, _PIECES = 64, 8


class Rung(NamedTuple):
    """The shortcut or the plan, run so many times as long. It follows a shortfall of up to ``most``."""

    shortcut: bool
    factor: int
    most: float = np.inf


LADDER = (Rung(True, 1), Rung(True, 3, 6), Rung(False, 1), *(Rung(False, *attempt) for attempt in ATTEMPTS))
_PLAN, _FINISHED = LADDER.index(Rung(False, 1)), len(LADDER)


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


@jax.jit
@unblocked
def _prepared(kernel: Kernel, shared: Target, each: Values) -> Kernel:
    """Whatever is computed from the shared data alone is computed once."""
    return jax.vmap(lambda own: kernel.prepare(observe(shared, own)))(each)


@functools.partial(jax.jit, static_argnums=4)
@unblocked
def _dispersed(key: Array, shared: Target, each: Values, index: Array, count: int) -> tuple[Values, Array]:
    return jax.vmap(lambda own, k: spread_starts(variates.fold_in(key, k), observe(shared, own), count))(each, index)


@jax.jit
@unblocked
def _usable(shared: Target, each: Values, starts: Values) -> Array:
    return jax.vmap(lambda own, values: jnp.all(jax.vmap(is_usable, (None, 0))(observe(shared, own), values)))(
        each, starts
    )


class Waves:
    """The waves of one bucket. Each has ``size`` data sets, which run in pieces of ``width``."""

    def __init__(self, job: Job, bucket: Bucket, kernel: Kernel, num_lanes: int) -> None:
        self.job, self.bucket, self.member = job, bucket, bucket.member(0)
        shortcut, self.kernel = kernels_for(kernel, self.member)
        # The shortcut goes straight to a mode, so it would not use given starts as they are.
        self.shortcut = shortcut if job.init is None or job.after else None
        kernels, first = [self.kernel, *filter(None, [self.shortcut])], jax.tree.map(lambda x: x[:1], bucket.each)
        stepping = job.num_chains * max(step_bytes(self.member, own.schedule(self.member)) for own in kernels)
        held = jax.tree.leaves(
            (
                first,
                jax.eval_shape(
                    lambda own: self.kernel.prepare(observe(bucket.shared, own)), jax.tree.map(lambda x: x[0], first)
                ),
            )
        )
        # A wave holds its data and kernels, the search for starts, and its draws as made, as judged and as handed in.
        waiting = 2 * sum(leaf.size * leaf.dtype.itemsize for leaf in held) + 2 * job.num_chains * working_bytes(
            self.member
        )
        waiting += 3 * job.settings.result_bytes(self.member, job.num_chains, job.num_draws)
        budget = job.settings.budget(stepping + waiting, "One data set") / len(lanes())
        share = -(-len(bucket.index) // num_lanes)
        most = min(
            piece_bytes() // stepping,
            budget // (stepping + waiting),
            _CPU_CHAINS // job.num_chains if on_cpu() else share,
        )
        # With a power of two on a CPU, a data set meets the same instructions wherever it lies in its piece.
        self.width = 1 << (int(max(min(most, 2 * share - 1), 1)).bit_length() - 1) if on_cpu() else int(max(most, 1))
        fitting = (budget - self.width * stepping) // (self.width * waiting)
        self.size = self.width * int(max(1, min(_PIECES, fitting, -(-share // self.width))))

    def __len__(self) -> int:
        return -(-len(self.bucket.index) // self.size)

    def sample(self, number: int, watch: Watch, stage: str) -> dict[str, Any]:
        """The results of one wave, as plain arrays. A data set that took no ``steps`` has none."""
        job, rows = self.job, np.arange(len(self.bucket.index))[number * self.size : (number + 1) * self.size]
        # The last wave repeats data sets to keep its shape.
        padded = np.resize(rows, self.size)
        index, each = self.bucket.index[padded], {key: value[padded] for key, value in self.bucket.each.items()}
        first, usable = self._starts(each, index)
        starts, result = jax.tree.map(np.array, first), self._no_result(index[: len(rows)])
        wanted = (np.arange(self.size) < len(rows)) & ~job.skipped[index]
        result["startless"] = (wanted & ~usable)[: len(rows)]
        level = np.where(wanted & usable, self._first_levels(index), _FINISHED)
        prepared = functools.cache(lambda kernel: jax.device_get(_prepared(kernel, self.bucket.shared, each)))

        for step, rung in enumerate(LADDER):
            if not len(pending := np.flatnonzero(level == step)) or watch.pressed:
                continue
            kernel: Any = self.shortcut if rung.shortcut else self.kernel
            run = self._begin(step, kernel, prepared(kernel), (each, index, starts), pending)
            watch.drive(run, f"{stage}rung{step}", whole=False)
            if run.done < run.lengths.total:
                break
            record, totals = run.record, np.stack(run.totals, axis=1)
            running = running_figures(record, job.num_draws, job.superchains)
            converged, shortfall = np.zeros(len(pending), bool), np.ones(len(pending))
            if job.after is None:
                converged, shortfall = judge_each(
                    self.member, record.draws, running, job.superchains, job.settings.min_ess
                )
            sound = ~(rung.shortcut & run.totals.divergent.any(1))
            found = dict(draws=record.draws, last=record.last, totals=totals, converged=converged, shortfall=shortfall)
            found["running"] = {name: vars(figures) for name, figures in running.items()}
            for name, value in found.items():
                jax.tree.map(functools.partial(_assign, pending, sound), result[name], value)
            result["level"][pending[sound]] = step
            # Chains go on from where they are, so that any separate modes that they have found stay in sight.
            jax.tree.map(functools.partial(_assign, pending, sound), starts, record.last)
            level[pending] = np.where(sound, self._next_levels(step, shortfall), _PLAN)
        result["whole"] = bool((level == _FINISHED).all())
        result["draws"] = {name: without_padding(self.bucket, rows, name, x) for name, x in result["draws"].items()}
        return result

    def _starts(self, each: Values, index: np.ndarray) -> tuple[Values, np.ndarray]:
        job = self.job
        if job.init is not None:
            starts = {name: trimmed(self.member, name, value[index]) for name, value in job.init.items()}
            return starts, np.asarray(_usable(self.bucket.shared, each, starts))
        groups = np.arange(job.num_chains) if job.superchains is None else job.superchains
        starts, found = jax.device_get(_dispersed(job.key, self.bucket.shared, each, index, int(groups[-1]) + 1))
        return {name: value[:, groups] for name, value in starts.items()}, found

    def _no_result(self, index: np.ndarray) -> dict[str, Any]:
        job, count, variables = self.job, len(index), self.member.variables
        record = Record(variables, job.settings.kept(self.member), (count, job.num_chains), job.num_draws)
        for array in jax.tree.leaves((record.draws, record.last)):
            array.fill(blank(array.dtype))
        fields = [field.name for field in dataclasses.fields(Running)]
        return {
            "index": index,
            "draws": record.draws,
            "last": record.last,
            "running": {
                n: {field: np.full((count, *variables[n].shape), np.nan) for field in fields} for n in record.sums
            },
            "totals": np.zeros((count, 4, job.num_chains)),
            "converged": np.zeros(count, bool),
            "shortfall": np.full(count, np.inf),
            "level": np.full(count, _PLAN),
        }

    def _first_levels(self, index: np.ndarray) -> Any:
        if (after := self.job.after) is None:
            return 0 if self.shortcut else _PLAN
        shortcut = after.shortcut[index] & (self.shortcut is not None)
        gaps = [np.where(shortcut == rung.shortcut, abs(after.factor[index] - rung.factor), np.inf) for rung in LADDER]
        return np.argmin(gaps, axis=0)

    def _next_levels(self, step: int, shortfall: np.ndarray) -> np.ndarray:
        """What the shortcut cannot do goes to the plan."""
        job, rung, following = self.job, LADDER[step], LADDER[min(step + 1, _FINISHED - 1)]
        hopeful = job.settings.may_lengthen and job.num_chains * job.num_draws >= MIN_ESS
        longer = hopeful & (following.factor > rung.factor) & (shortfall <= following.most)
        return np.where(shortfall <= 1, _FINISHED, np.where(longer, step + 1, _PLAN if rung.shortcut else _FINISHED))

    def _begin(self, step: int, kernel: Kernel, prepared: Kernel, arrays: Any, pending: np.ndarray) -> Run:
        job, key = self.job, variates.fold_in(self.job.key, 2**31 + step)

        def begin(number: int, device: Any) -> tuple[Piece, Carry]:
            rows = np.resize(pending[number * self.width : (number + 1) * self.width], self.width)
            own, (each, index, starts) = jax.tree.map(lambda array: array[rows], (prepared, arrays))
            piece = jax.device_put(Piece(own, shared[device], each), device)
            return piece, _programs.begin(piece, jax.device_put(key, device), index, starts, None)

        record = Record(
            self.member.variables, job.settings.kept(self.member), (len(pending), job.num_chains), job.num_draws
        )
        lengths = job.settings.lengths(kernel.schedule(self.member), job.num_draws, LADDER[step].factor)
        workers = Workers(alone=True)
        shared = {device: jax.device_put(self.bucket.shared, device) for device in workers.devices}
        return Run(workers, Hosts(), self.width, begin, record, lengths)


def _assign(rows: np.ndarray, chosen: np.ndarray, whole: np.ndarray, part: np.ndarray) -> None:
    whole[rows[chosen]] = part if chosen.all() else part[chosen]
