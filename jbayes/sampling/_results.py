"""What the runner finds for each data set, as arrays that lead with data sets, and how groups' results are joined."""

from __future__ import annotations

import dataclasses
import threading
from typing import Any

import jax
import numpy as np

from jbayes.diagnostics import Running
from jbayes.models import Target, blank
from jbayes.sampling._job import Job
from jbayes.sampling._record import Room, allocate, rows_of

# A dict of arrays, so that it can be written to a checkpoint and sent to another host.
Results = dict[str, Any]


def no_results(job: Job, member: Target, index: np.ndarray, room: Room) -> Results:
    """For the data sets at ``index``, of which ``member`` is one. Their draws are undefined beyond ``drawn``."""
    count, kept = len(index), job.settings.kept(member)
    shapes = {name: (count, *member.variables[name].shape) for name in member.latent if name not in kept}
    figures = [field.name for field in dataclasses.fields(Running)]
    last = allocate(member, member.latent, count, job.num_chains)
    for array in last.values():
        array.fill(blank(array.dtype))
    return {
        "index": index,
        "draws": allocate(member, kept, count, job.num_chains, job.num_draws, room=room),
        "last": last,
        # Where the chains have missed a mode, the search's next chains start at these.
        "missed": np.zeros(count, bool),
        "modes": allocate(member, member.latent, count, job.num_chains),
        "running": {name: {field: np.full(shape, np.nan) for field in figures} for name, shape in shapes.items()},
        "totals": np.zeros((count, 4, job.num_chains)),
        "ess": np.zeros(count),
        **{name: np.ones(count, int) for name in ("factor", "warmup")},
        **{name: np.zeros(count, bool) for name in ("shortcut", "nuts")},
        **{name: np.zeros(count, int) for name in ("drawn", "retries")},
        # A data set is "searched" once no search for other modes is owed, or one has found none.
        **{name: np.zeros(count, bool) for name in ("finished", "converged", "searched", "startless")},
    }


class Gathered:
    """The results of all groups in whole arrays, which have room for the largest data set."""

    def __init__(self, job: Job) -> None:
        variables = [bucket.member(0).variables for bucket in job.buckets]
        self._shapes = {
            name: tuple(map(max, zip(*(own[name].shape for own in variables), strict=True))) for name in variables[0]
        }
        self._count, self._lock = len(job.skipped), threading.Lock()
        self._arrays: dict[tuple[str, ...], np.ndarray] = {}

    def _whole(self, path: tuple[str, ...], shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """Left empty, so that the workers share the cost of touching new memory."""
        own = self._shapes[path[1]] if len(path) > 1 else ()
        with self._lock:
            if path not in self._arrays:
                self._arrays[path] = np.empty((self._count, *shape[1 : len(shape) - len(own)], *own), dtype)
            return self._arrays[path]

    def room(self, index: np.ndarray) -> Room:
        return lambda name, shape, dtype: rows_of(self._whole(("draws", name), shape, dtype), index, shape)

    def add(self, results: Results) -> None:
        def store(path: tuple[Any, ...], part: np.ndarray) -> np.ndarray:
            whole = self._whole(tuple(step.key for step in path), part.shape, part.dtype)
            if part.shape[1:] != whole.shape[1:]:
                whole[results["index"]] = blank(whole.dtype)
            if not np.may_share_memory(whole, part):
                whole[(results["index"], *map(slice, part.shape[1:]))] = part
            return whole

        self.results: Results = jax.tree.map_with_path(store, results)
