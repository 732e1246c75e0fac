"""More draws of the chains of a finished run."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np

from jbayes._backend.workers import Workers
from jbayes._core import variates
from jbayes._core.inputs import as_count
from jbayes._core.precision import precision_scope, to_numpy, tracing
from jbayes.errors import DataError
from jbayes.mcmc import Kernel
from jbayes.models import member_of, trimmed
from jbayes.planner import ready
from jbayes.sampling._batch import run_waves, with_verdict
from jbayes.sampling._draws import Draws, Sequel, counts, totals_of
from jbayes.sampling._run import Chains, joined, retries_for
from jbayes.sampling._settings import Settings
from jbayes.sampling._verdict import diverged, judge_each, warn_of_faults
from jbayes.sampling._waves import Job


def extend(draws: Draws, num_draws: int, options: dict[str, Any]) -> Draws:
    sequel, num_draws = draws._sequel, as_count("num_draws", num_draws, 1)
    if sequel is None or tracing():
        raise DataError("Only the draws of an eager call of jb.sample can be extended, whole, and outside any trace.")
    if draws.target is None:
        raise DataError("Loaded draws need their model to be extended. Use jb.load(path, target=target).")
    if draws._running:
        raise DataError(f"The draws of {min(draws._running)} were not kept, so the run cannot be extended.")
    settings = Settings(num_warmup=sequel.num_warmup, thin=sequel.thin, keep=tuple(draws._stored), **options)
    count, made = next(iter(draws._stored.values())).shape[draws.batched : draws.batched + 2]
    member = member_of(draws.target)
    last = {name: draws._stored[name].take(-1, axis=1 + draws.batched) for name in member.latent}
    with precision_scope(sequel.dtype):
        # Joining old draws to new ones holds each twice.
        settings.require_room(member, count, 2 * (made + num_draws), len(draws.target) if draws.batched else None)
        kernel = ready(sequel.kernel, draws.target)
        key = variates.fold_in(variates.as_key(sequel.key), 2**32 - made)
        longer = (_of_batch if draws.batched else _of_target)(key, draws, sequel, kernel, settings, last, num_draws)
        warn_of_faults(longer)
        return to_numpy(longer)


def _after(draws: Draws, more: Draws) -> Draws:
    """For ``more`` that had a warm-up, and so totals, of their own."""
    return dataclasses.replace(joined(draws, more), **counts(jax.tree.map(np.add, totals_of(draws), totals_of(more))))


def _of_target(
    key: Any, draws: Draws, sequel: Sequel, kernel: Kernel, settings: Settings, last: Any, num_draws: int
) -> Draws:
    with Workers() as workers:
        chains = Chains(workers, draws.target, kernel, settings, last, draws.superchains, draws.superchains is not None)
        chains.start_anew(retries_for(sequel.factor))
        chains.searched = bool(draws.converged)
        chains.size = sequel.size or chains.size
        chains.agree(key, last, num_draws)
        with chains.watch.catching():
            if sequel.carries is not None and chains.size == sequel.size:
                longer = chains.further("more", draws, num_draws)
            else:
                lengths = settings.lengths(chains.schedule, num_draws, int(sequel.factor))
                more = chains.run("more", key, last, lengths, sequel.factor)
                longer = draws if more is None else _after(draws, more)
        return dataclasses.replace(chains.judged(longer), interrupted=chains.watch.stopped)


def _of_batch(
    key: Any, draws: Draws, sequel: Sequel, kernel: Kernel, settings: Settings, last: Any, num_draws: int
) -> Draws:
    skipped, count = draws._steps[:, 0] == 0, draws._steps.shape[1]
    job = Job(key, settings, count, num_draws, draws.superchains, last, skipped, sequel)
    more, found = run_waves(draws.target, kernel, job)
    independent = draws.converged & sequel.shortcut & found["independent"]
    longer, converged = _after(draws, more), np.zeros(len(skipped), bool)
    for bucket in draws.target._buckets:
        member, rows = bucket.member(0), slice(None) if len(bucket.index) == len(skipped) else bucket.index
        stored = {name: trimmed(member, name, longer._stored[name][rows]) for name in member.latent}
        converged[rows] = judge_each(member, stored, {}, draws.superchains, None)[0]
    sound = (more._steps[:, 0] > 0) & ~diverged(longer) & (draws.converged | ~found["missed"])
    return with_verdict(longer, (converged | independent) & sound)
