"""The search for modes that a run has missed, and where its chains start again.

R-hat compares chains with each other, so it cannot see a mode that none of them is in. Scouts are short chains of the
run's own kernel, and so of its compiled program, from starts that cover the prior. One that settles far from the draws,
at a density that could hold a share of the mass, has found such a mode.

Arrays lead with (chain,) for one target, or with (data set, chain).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.distributions import constraints

from jbayes.mcmc import Schedule
from jbayes.models import Target, Values
from jbayes.sampling._programs import Lengths
from jbayes.sampling._settings import Settings

MISSED = (
    "A search from other starts found a mode that the chains never visit and that may hold a share of the mass, so the "
    "draws describe only a part of the posterior. Start chains in each mode with init=, or rule all but one out."
)
UNSEARCHED = "The run was interrupted before the search for other modes had ended."
# With the four starts of a run, these miss one of two like modes once in 2¹⁵ data sets.
_FEWEST_SCOUTS = 12
# A scout need only settle, not tune well: it gets this share of the kernel's warm-up, within these bounds.
_WARMUP_SHARE, _LEAST_WARMUP = 1 / 3, 50
# How many draws tell where a scout is, and where a chain is.
_SCOUT_DRAWS, _CHAIN_DRAWS = 8, 32
# Chains this many sds from the draws, in some coordinate, are in another place.
_APART = 6.0
# A mode is negligible if its log mass is lower by this much, plus this much for each √dimension: a log density at a
# draw has an sd of √(d/2). In one dimension that is 0.7% of the mass.
_NEGLIGIBLE, _NOISE = 3.5, 1.5


class Places(NamedTuple):
    """Where each chain is: the ``mean`` and ``variance`` of each coordinate, its log density and its ``last`` values.

    A positive variable counts by its log, and an angle by its cosine and sine.
    """

    mean: np.ndarray
    variance: np.ndarray
    height: np.ndarray
    last: dict[str, np.ndarray]

    def join(self, other: Places) -> Places:
        return jax.tree.map(lambda *parts: np.concatenate(parts, self.height.ndim - 1), self, other)

    def pooled(self) -> Places:
        """As one chain."""
        mean, height = self.mean.mean(-2, keepdims=True), self.height.mean(-1, keepdims=True)
        return Places(mean, np.mean(self.variance + (self.mean - mean) ** 2, -2, keepdims=True), height, {})

    def best(self) -> Places:
        """The chain whose surroundings hold the most mass."""
        index = np.argmax(self.height + np.log(self.variance).sum(-1) / 2, -1)[..., None]
        return Places(_take(self.mean, index), _take(self.variance, index), _take(self.height, index), {})

    def apart_from(self, other: Places) -> np.ndarray:
        return np.any((self.mean - other.mean) ** 2 > _APART**2 * other.variance, -1)

    def negligible_beside(self, other: Places) -> np.ndarray:
        """By log mass, which is the log density plus the log of the volume.

        A short chain understates its volume. So a small one counts only against a far higher density, which it may
        explain: the neck of a funnel is high and holds nothing.
        """
        margin = _NEGLIGIBLE + _NOISE * math.sqrt(self.mean.shape[-1])
        higher, wider = self.height - other.height, np.sum(np.log(self.variance) - np.log(other.variance), -1) / 2
        return ~(higher + np.where(higher > margin, wider, np.maximum(wider, 0)) > -margin)


def _take(array: np.ndarray, chains: np.ndarray) -> np.ndarray:
    return np.take_along_axis(array, chains.reshape(*chains.shape, *[1] * (array.ndim - chains.ndim)), chains.ndim - 1)


def rounds(num_chains: int) -> int:
    """How many runs of this many chains make a search."""
    return -(-_FEWEST_SCOUTS // num_chains)


def scout_lengths(schedule: Schedule) -> Lengths:
    warmup = max(int(_WARMUP_SHARE * schedule.num_warmup), min(schedule.num_warmup, _LEAST_WARMUP))
    return Lengths(warmup, _SCOUT_DRAWS, schedule.thin)


def kept(target: Target, settings: Settings) -> tuple[str, ...]:
    """The variables that scouts record. The derived ones are those of the run, whose compiled program they share."""
    return (*target.latent, *(name for name in settings.kept(target) if name not in target.latent))


def places_of(target: Target, draws: Values, ends: Values, log_density: Callable[[Values], Any]) -> Places:
    """``ends`` are the first and last values of each chain, which stand in where ``draws`` lacks a variable."""
    name = target.latent[0]
    axis = ends[name].ndim - len(target.variables[name].shape) - 1
    draws = draws if all(name in draws for name in ends) else ends
    count = draws[name].shape[axis]
    rows = np.linspace(0, count - 1, min(count, _CHAIN_DRAWS)).astype(int)
    draws = {name: draws[name].take(rows, axis) for name in target.latent}
    ends = {name: value.take([0, -1], axis) for name, value in draws.items()}
    heights, columns, floors = np.array(log_density(ends), float), [], []
    with np.errstate(all="ignore"):
        for name, value in draws.items():
            variable, x = target.variables[name], value.reshape(*value.shape[: axis + 1], -1).astype(float)
            if variable.circular:
                x = np.concatenate([np.cos(x), np.sin(x)], -1)
            elif variable.support is constraints.positive:
                x = np.log(np.maximum(x, np.finfo(float).tiny))
                heights += x[..., [0, -1], :].sum(-1)
            columns.append(x)
            # A label that the draws never change may still change without a new mode. Fixed entries differ by rounding.
            rounding = 0.5 if variable.discrete else 16 * np.finfo(value.dtype).eps * (1e-100 + np.abs(x[..., 0, :]))
            floors.append(np.broadcast_to(np.square(rounding), x[..., 0, :].shape))
        x, last = np.concatenate(columns, -1), {name: value.take(1, axis) for name, value in ends.items()}
        height = np.nan_to_num(heights.mean(-1), nan=-np.inf, neginf=-np.inf)
        return Places(x.mean(-2), x.var(-2) + np.concatenate(floors, -1), height, last)


@np.errstate(all="ignore")
def found_elsewhere(scouts: Places, chains: Places) -> np.ndarray:
    """Which scouts are in a mode that counts and that the chains have missed."""
    whole = chains.pooled()
    return scouts.apart_from(whole) & ~scouts.negligible_beside(whole)


@np.errstate(all="ignore")
def stranded(chains: Places) -> np.ndarray:
    """Which chains have settled where there is next to no mass."""
    best = chains.best()
    return chains.apart_from(best) & chains.negligible_beside(best)


def in_turn(values: Values, flags: np.ndarray, count: int) -> dict[str, np.ndarray]:
    """For each of ``count`` chains, the values of the flagged ones in turn."""
    turns = np.arange(count) % np.maximum(flags.sum(-1, keepdims=True), 1)
    chosen = np.take_along_axis(np.argsort(~flags, -1, stable=True), turns, -1)
    return {name: _take(value, chosen) for name, value in values.items()}


def where(flags: np.ndarray, first: Values, second: Values) -> dict[str, np.ndarray]:
    return {
        name: np.where(flags.reshape(*flags.shape, *[1] * (value.ndim - flags.ndim)), value, np.asarray(second[name]))
        for name, value in first.items()
    }


def regrouped(starts: Values, lost: np.ndarray) -> dict[str, np.ndarray]:
    """The ``starts``, with the ``lost`` chains among the others."""
    return where(lost, in_turn(starts, ~lost, lost.shape[-1]), starts)


class Finds(NamedTuple):
    """Whether a search found a ``missed`` mode. If so, the ``starts`` of the next run, and of the next search."""

    missed: Any
    starts: dict[str, np.ndarray]
    scouts: dict[str, np.ndarray]

    def revisiting(self, fresh: Values) -> dict[str, np.ndarray]:
        """Half of the next scouts start at the finds. If they leave, that was no mode but a long tail."""
        count = next(iter(fresh.values())).shape[np.ndim(self.missed)]
        return where(np.asarray(self.missed)[..., None] & (np.arange(count) % 2 == 0), self.scouts, fresh)


def finds_of(runs: Sequence[Places], chains: Places) -> Finds:
    """Half of the chains move to the modes that the scouts found, or all if their own is negligible beside those."""
    scouts = functools.reduce(Places.join, runs)
    count, found = chains.height.shape[-1], found_elsewhere(scouts, chains)
    candidates = chains.join(scouts._replace(height=np.where(found, scouts.height, -np.inf)))
    lost = stranded(candidates)
    worthy = found & ~lost[..., count:]
    there = in_turn(scouts.last, np.where(worthy.any(-1, keepdims=True), worthy, found), count)
    moving = lost[..., :count] | (np.arange(count) >= count // 2)
    return Finds(found.any(-1), where(found.any(-1, keepdims=True) & moving, there, chains.last), there)
