"""Sampling every data set of a batch: dealing out its waves, and gathering their results."""

from __future__ import annotations

import dataclasses
import threading
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jbayes import diagnostics
from jbayes._backend.workers import worker_devices
from jbayes._core import variates
from jbayes._core.inputs import warn
from jbayes._core.memory import release_memory
from jbayes._core.precision import float_dtype, tracing
from jbayes.diagnostics import Running, explained
from jbayes.errors import ConvergenceWarning
from jbayes.mcmc import Kernel
from jbayes.models import Batch, Values, blank, member_of, observe
from jbayes.planner import kernels_for
from jbayes.sampling._draws import Draws, Sequel, counts, naming
from jbayes.sampling._identity import identity
from jbayes.sampling._programs import Totals
from jbayes.sampling._record import Room, rows_of
from jbayes.sampling._run import run_chains
from jbayes.sampling._settings import Settings
from jbayes.sampling._starts import starter_for, starts_of_batch, superchains_for
from jbayes.sampling._verdict import warn_of_faults, warn_of_rounding
from jbayes.sampling._watch import Watch
from jbayes.sampling._waves import LADDER, Job, Waves

if TYPE_CHECKING:
    from jaxtyping import Array

_STARTLESS = "No start with a finite density was found or given. jb.sample(key, batch[{}]) names the cause."


def sample_batch(key: Array, batch: Batch, kernel: Kernel, init: Values | None, settings: Settings) -> Draws:
    member = member_of(batch)
    count, num_draws = settings.shape(member, kernels_for(kernel, member)[1].schedule(member), len(batch))
    settings.require_room(member, count, num_draws, len(batch))
    starts = None if init is None else starts_of_batch(batch, init, count)
    if tracing():
        return _traced(key, batch, kernel, starts, dataclasses.replace(settings, num_chains=count, num_draws=num_draws))
    skipped, superchains = np.isin(np.arange(len(batch)), list(batch.faults)), None if init else superchains_for(count)
    draws, found = run_waves(
        batch, kernel, Job(variates.as_key(key), settings, count, num_draws, superchains, starts, skipped)
    )
    draws = with_verdict(draws, found["converged"])
    batch._warn_of_faults({int(k): _STARTLESS.format(k) for k in np.flatnonzero(found["startless"])})
    warn_of_faults(draws)
    if (short := draws.converged & (found["shortfall"] > 1)).any():
        warn(
            f"In {batch._describe(short)}, ESS is below min_ess={settings.min_ess:g}. Raise num_draws.",
            ConvergenceWarning,
        )
    warn_of_rounding(batch, found["last"])
    return draws


def run_waves(batch: Batch, kernel: Kernel, job: Job) -> tuple[Draws, dict[str, Any]]:
    """Draws with no verdict yet, and the waves' results as whole arrays."""
    watch, gathered = Watch(job.settings, "data set"), _Gathered(batch)
    buckets = [Waves(job, bucket, kernel, len(worker_devices()) * watch.hosts.count) for bucket in batch._buckets]
    data, samplers = (batch._buckets, job.skipped), [(waves.member, waves.kernel) for waves in buckets]
    parts = job.key, data, samplers, job.init, job.settings, (job.num_chains, job.num_draws)
    layout = {"data sets": len(batch), "waves": [[waves.width, waves.size] for waves in buckets]}
    for waves, sizes in zip(buckets, watch.agree(lambda: identity(*parts), **layout)["waves"], strict=True):
        waves.width, waves.size = sizes
    tasks, checkpoint = [(waves, number) for waves in buckets for number in range(len(waves))], watch.checkpoint
    counted = set()

    def task(index: int) -> dict[str, Any] | None:
        (waves, number), name = tasks[index], f"wave{index:06}"
        result = checkpoint.read(name) if checkpoint else None
        if result is None and not watch.pressed:
            counted.add(index)
            result = waves.sample(number, watch, name, gathered.room)
            if checkpoint and result["whole"]:
                checkpoint.write(name, result)
                checkpoint.remove(f"{name}rung*")
        return result

    def receive(index: int, result: dict[str, Any] | None) -> None:
        gathered.add(result)
        watch.bar.update(len(result["index"]) if result and index not in counted else 0)
        if job.settings.max_memory:
            release_memory()

    watch.bar.total = len(batch)
    with watch.catching():
        watch.hosts.deal(task, len(tasks), receive)
    found = gathered.finish()
    if gathered.interrupted and not (found and found["totals"].any()):
        raise KeyboardInterrupt
    shortcut, factor = np.array([rung[:2] for rung in LADDER])[found["level"]].T
    options = job.settings.num_warmup, job.settings.thin, float_dtype().name
    draws = Draws(
        found["draws"],
        {name: Running(**figures) for name, figures in found["running"].items()},
        convergence=diagnostics.Convergence(False),
        superchains=job.superchains,
        _sequel=Sequel(np.asarray(jax.random.key_data(job.key)), factor, shortcut.astype(bool), *options, kernel),
        interrupted=gathered.interrupted,
        **counts(Totals(*found["totals"].swapaxes(0, 1))) | naming(batch, found["draws"]),
    )
    return draws, found


class _Gathered:
    """The results of waves in whole arrays, which have room for the largest data set."""

    def __init__(self, batch: Batch) -> None:
        variables = [bucket.member(0).variables for bucket in batch._buckets]
        self.shapes = {
            name: tuple(map(max, zip(*(own[name].shape for own in variables), strict=True))) for name in variables[0]
        }
        self.count, self.interrupted, self._lock = len(batch), False, threading.RLock()
        self._arrays: dict[str, Any] = {}
        self._draws: dict[str, np.ndarray] = {}
        self._missing = np.ones(len(batch), bool)

    def _empty(self, name: str | None, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """Left empty, so that the lanes share the cost of touching new memory."""
        own = self.shapes[name] if name is not None else ()
        return np.empty((self.count, *shape[1 : len(shape) - len(own)], *own), dtype)

    def _draws_of(self, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        with self._lock:
            if name not in self._draws:
                self._draws[name] = self._empty(name, shape, dtype)
            return self._draws[name]

    def _allocate(self, path: tuple[Any, ...], part: np.ndarray) -> np.ndarray:
        if path[0].key == "draws":
            return self._draws_of(path[1].key, part.shape, part.dtype)
        return self._empty(path[1].key if len(path) > 1 else None, part.shape, part.dtype)

    def room(self, index: np.ndarray) -> Room:
        return lambda name, shape, dtype: rows_of(self._draws_of(name, shape, dtype), index, shape)

    def add(self, result: dict[str, Any] | None) -> None:
        if result is None or not result["whole"]:
            self.interrupted = True
        if result is not None:
            parts = {name: value for name, value in result.items() if name not in ("index", "whole")}
            with self._lock:
                self._arrays = self._arrays or jax.tree.map_with_path(self._allocate, parts)
            for whole, part in zip(jax.tree.leaves(self._arrays), jax.tree.leaves(parts), strict=True):
                if part.shape[1:] != whole.shape[1:]:
                    whole[result["index"]] = blank(whole.dtype)
                if not np.may_share_memory(whole, part):
                    whole[(result["index"], *map(slice, part.shape[1:]))] = part
            self._missing[result["index"]] = False

    def finish(self) -> dict[str, Any]:
        """The arrays, blank for the data sets of waves that did not run."""
        for path, whole in jax.tree.leaves_with_path(self._arrays):
            whole[self._missing] = 0 if path[0].key in ("totals", "level") else blank(whole.dtype)
        return self._arrays


def with_verdict(draws: Draws, converged: Any) -> Draws:
    judged = dataclasses.replace(draws, convergence=diagnostics.Convergence(converged))
    reasons = explained(converged | (draws._steps[:, 0] == 0), lambda k: judged.at(k).convergence.reasons).reasons
    return dataclasses.replace(draws, convergence=diagnostics.Convergence(converged, reasons))


def _traced(key: Array, batch: Batch, kernel: Kernel, starts: Values | None, settings: Settings) -> Draws:
    bucket = batch._only_bucket()
    kernel = kernels_for(kernel, bucket.member(0))[1]

    def one(key: Array, own: Values, init: Values | None) -> Draws:
        target = observe(bucket.shared, own)
        draws = run_chains(key, target, kernel, starter_for(target, init), settings, nested=init is None)
        return dataclasses.replace(draws, target=None, superchains=None)

    draws = jax.vmap(one)(variates.split(variates.as_key(key), len(batch)), bucket.each, starts)
    superchains = None if starts else superchains_for(settings.num_chains or 0)
    return dataclasses.replace(draws, superchains=superchains, **naming(batch, draws._stored))
