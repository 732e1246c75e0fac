"""The search for modes that a run has missed.

R-hat compares chains with each other, so it cannot see a mode that none of them is in. The search runs short chains of
the run's own kernel, and so of its compiled program, from starts that cover the prior. One that settles far from the
draws, at a density that could hold a share of the mass, has found such a mode.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jbayes.models import Values
from jbayes.sampling._chains import Span
from jbayes.sampling._data_sets import DataSets
from jbayes.sampling._modes import (
    Locations,
    all_joined,
    arrived_late,
    found_elsewhere,
    in_turn,
    locations_of,
    stuck,
    where,
)
from jbayes.sampling._programs import Lengths
from jbayes.sampling._record import Record
from jbayes.sampling._settings import affordable_chains

# With the four starts of a run, this many short chains miss one of two like modes once in 2¹⁵ data sets.
_FEWEST_CHAINS = 12
# One target gets as many as work through this many numbers in a step, in up to so many runs of its own chains.
_MOST_WORK, _MOST_RUNS = 1 << 17, 8
# It may stop once all have come to the run's own mode, if they are this many or work through this many numbers.
_ENOUGH_CHAINS, _ENOUGH_WORK = 32, 1 << 15
# Any further chains of a run share these starts.
_MOST_STARTS = 256
# A short chain need only settle, not tune well: it gets this share of the kernel's warm-up, or at least these steps.
_WARMUP_SHARE, _LEAST_WARMUP = 1 / 3, 50
# How many draws tell where it is.
_DRAWS = 8
# An attempt has this many streams of random numbers: the first for its own chains, and the others for its search.
# Each of those has as many for its starts.
STREAMS = 32


class Found(NamedTuple):
    """Whether each data set has ``missed`` a mode; if so, ``starts`` for its next run, and starts in the ``modes``."""

    missed: np.ndarray
    starts: dict[str, np.ndarray]
    modes: dict[str, np.ndarray]


def locate(sets: DataSets, rows: np.ndarray, record: Record, during: slice = slice(None)) -> Locations:
    draws = {name: value[:, :, during] for name, value in record.latent_draws().items()}
    return locations_of(sets.member, draws, functools.partial(sets.log_density, rows))


def any_arrived_late(sets: DataSets, rows: np.ndarray, record: Record) -> np.ndarray:
    """For each data set, by the second half of its draws."""
    half = next(iter(record.latent_draws().values())).shape[2] // 2
    first, later = (locate(sets, rows, record, during) for during in (slice(1), slice(half, None)))
    return np.asarray(arrived_late(first, later).any(1))


def search(
    sets: DataSets, planned: bool, rows: np.ndarray, streams: np.ndarray, chains: Locations, before: Found
) -> Found | None:
    """What the ``chains`` of these data sets have missed, or None if Ctrl-C comes first.

    Half of the first short chains start at what was found ``before``. If they leave, that was no mode but a long tail.
    """
    job, member, schedule = sets.job, sets.member, sets.sampler.schedule(planned)
    warmup = max(int(_WARMUP_SHARE * schedule.num_warmup), min(schedule.num_warmup, _LEAST_WARMUP))
    lengths = Lengths(0, _DRAWS, 1) if schedule.finds_mode else Lengths(warmup, _DRAWS, schedule.thin)
    # The derived variables are those of the run, so that the compiled program is too.
    keep = dict.fromkeys((*member.latent, *job.settings.kept(member)))

    def settle(among: np.ndarray, number: int, starts: Values, lengths: Lengths) -> Locations | None:
        record = Record(member, keep, (int(among.sum()), job.num_chains, _DRAWS))
        sets.run(planned, rows[among], streams[among] + number, starts, record, Span(lengths), kind="search")
        return None if sets.watch.stopped else locate(sets, rows[among], record)

    runs: list[Locations] = []
    count, everyone = -(-_FEWEST_CHAINS // job.num_chains), np.ones(len(rows), bool)
    enough = max(affordable_chains(member, schedule, _ENOUGH_WORK), _ENOUGH_CHAINS)
    if job.lone:
        count = max(count, min(affordable_chains(member, schedule, _MOST_WORK) // job.num_chains, _MOST_RUNS))
    for number in range(count):
        if number * job.num_chains >= enough and all(all_joined(settled, chains) for settled in runs):
            break
        starts = _starts(sets, rows, streams + 1 + number)
        if not number:
            starts = where(before.missed[:, None] & (np.arange(job.num_chains) % 2 == 0), before.modes, starts)
        if (settled := settle(everyone, 1 + number, starts, lengths)) is None:
            return None
        runs.append(settled)
    found = _found(runs, chains)
    if not (doubtful := found.missed.copy()).any():
        return found

    # A short chain may only have been slow to leave. Letting it go on costs far less than another run.
    modes = {name: value[doubtful] for name, value in found.modes.items()}
    longer = Lengths(schedule.num_warmup, _DRAWS, schedule.thin)
    if (settled := settle(doubtful, 1 + count, modes, longer)) is None:
        return None
    jax.tree.map(lambda whole, part: whole.__setitem__(doubtful, part), found, _found([settled], chains.of(doubtful)))
    return found


def _starts(sets: DataSets, rows: np.ndarray, numbers: np.ndarray) -> Values:
    """A start for each chain, drawn in lots of the size that the first starts have compiled."""
    count, made = sets.job.num_chains, 0
    lots: list[Values] = []
    while made < min(count, _MOST_STARTS):
        lots.append(sets.dispersed_starts(rows, numbers * STREAMS + len(lots))[0])
        made += next(iter(lots[0].values())).shape[1]
    return {name: np.concatenate([lot[name] for lot in lots], 1)[:, np.arange(count) % made] for name in lots[0]}


def _found(runs: Sequence[Locations], chains: Locations) -> Found:
    """Half of the chains move to the modes that were found, or all if their own is negligible beside those."""
    short = functools.reduce(Locations.join, runs)
    count, found = chains.log_density.shape[-1], found_elsewhere(short, chains)
    lost = stuck(chains.join(short._replace(log_density=np.where(found, short.log_density, -np.inf))))
    worthy = found & ~lost[..., count:]
    there = in_turn(short.last, np.where(worthy.any(-1, keepdims=True), worthy, found), count)
    moving = lost[..., :count] | (np.arange(count) >= count // 2)
    return Found(np.any(found, -1), where(found.any(-1, keepdims=True) & moving, there, chains.last), there)
