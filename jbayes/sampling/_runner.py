"""The runner: from a job to its results, on every core, device and host.

It cuts the data sets into groups, and takes each through :class:`Group`. Many groups are dealt out to the hosts and
their threads. The shards of a lone group's chains are spread over them instead.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jbayes._backend import Hosts, device_mesh, resident_shards
from jbayes._core.memory import release_memory
from jbayes._core.precision import float_dtype
from jbayes.sampling._data_sets import DataSets, Sampler
from jbayes.sampling._group import Group
from jbayes.sampling._identity import identity
from jbayes.sampling._job import SERVED_BY, Job, ResumeState
from jbayes.sampling._layout import Layout
from jbayes.sampling._record import Room, new_room
from jbayes.sampling._results import Gathered, Results
from jbayes.sampling._watch import Watch


class Finished(NamedTuple):
    results: Results
    state: ResumeState
    interrupted: bool


def run(job: Job) -> Finished:
    watch = Watch(job.settings, None if job.lone else len(job.skipped))
    samplers = [Sampler(job, bucket, watch.hosts.count) for bucket in job.buckets]
    job = _agree_on_layout(job, samplers, watch)
    key, options = np.asarray(jax.random.key_data(job.key)), (job.settings.num_warmup, job.settings.thin)
    with watch.catching(not job.quiet):
        if job.lone:
            group = _run_group(samplers[0], 0, watch.hosts, watch, "", new_room)
            results = group.results
        else:
            results = _deal_groups(job, samplers, watch)
    interrupted = not results["finished"].all()
    if interrupted and not results["drawn"].any():
        raise KeyboardInterrupt
    each = (results[name][0] if job.lone else results[name] for name in SERVED_BY)
    missed = (results["missed"], results["modes"]) if results["missed"].any() else None
    state = ResumeState(key, *each, *options, float_dtype().name, missed, job.kernel)  # type: ignore[call-arg]
    if job.lone:
        (carries, steps), size = group.resume, samplers[0].layout.chains_per_shard
        state = dataclasses.replace(state, kernel=samplers[0].kernel, carries=carries, size=size, next_step=steps)
    return Finished(results, state, interrupted)


def _agree_on_layout(job: Job, samplers: list[Sampler], watch: Watch) -> Job:
    """All hosts, and all runs of one checkpoint, keep to the first layout, and to the first limit on the draws."""
    if watch.checkpoint and callable(job.starts):
        # A call that finds no start must not claim the folder.
        job.starts()
    kernels, shape = [(sampler.member, sampler.kernel) for sampler in samplers], (job.num_chains, job.num_draws)
    given = None if callable(job.starts) else job.starts
    parts = job.key, (job.buckets, job.skipped), kernels, given, job.settings, shape
    layout = {"data sets": 0 if job.lone else len(job.skipped), "shards": [list(each.layout) for each in samplers]}
    agreed = watch.agree(lambda: identity(*parts), **layout, memory=job.memory)
    job = dataclasses.replace(job, memory=agreed["memory"])
    for sampler, shards in zip(samplers, agreed["shards"], strict=True):
        sampler.job, sampler.layout = job, Layout(*shards)
    return job


def _rows_of_group(sampler: Sampler, number: int) -> np.ndarray:
    size = sampler.layout.sets_per_group
    return np.arange(number * size, min((number + 1) * size, len(sampler.bucket.index)))


def _run_group(sampler: Sampler, number: int, hosts: Hosts, watch: Watch, name: str, room: Room) -> Group:
    rows = _rows_of_group(sampler, number)
    with resident_shards(len(sampler.layout.own_tiles(hosts))) as shards:
        group = Group(DataSets(sampler, rows, shards, hosts, watch, name), rows, room)
        group.run()
    return group


def _deal_groups(job: Job, samplers: list[Sampler], watch: Watch) -> Results:
    gathered, checkpoint, counted = Gathered(job), watch.checkpoint, set()
    counts = (-(-len(sampler.bucket.index) // sampler.layout.sets_per_group) for sampler in samplers)
    groups = [(sampler, number) for sampler, count in zip(samplers, counts, strict=True) for number in range(count)]

    def task(index: int) -> Any:
        (sampler, number), name = groups[index], f"group{index:06}"
        if checkpoint and (results := checkpoint.read(name)):
            return results
        counted.add(index)
        room = gathered.room(sampler.bucket.index[_rows_of_group(sampler, number)])
        results = _run_group(sampler, number, Hosts(), watch, name, room).results
        if checkpoint and results["finished"].all():
            checkpoint.write(name, results)
            checkpoint.remove(f"{name}run*")
        return results

    def receive(index: int, results: Results) -> None:
        gathered.add(results)
        watch.count_finished(0 if index in counted else len(results["index"]))
        if job.settings.max_memory:
            release_memory()

    watch.hosts.deal(task, len(groups), receive, alone=device_mesh() is not None)
    return gathered.results
