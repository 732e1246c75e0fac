"""Where chains have settled, and whether two of them are in different modes. Arrays lead with (data set, chain)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.distributions import constraints

from jbayes.models import Target, Values

# How many draws tell where a chain is.
_DRAWS = 32
# Chains this many sds from the draws, in some coordinate, are in another place.
_APART = 6.0
# A mode is negligible if its log mass is lower by this much, plus this much for each √dimension: a log density at a
# draw has an sd of √(d/2). In one dimension that is 0.7% of the mass.
_NEGLIGIBLE, _NOISE = 3.5, 1.5


class Locations(NamedTuple):
    """Where each chain is: the ``mean`` and ``variance`` of each coordinate, its log density and its ``last`` values.

    A positive variable counts by its log, and an angle by its cosine and sine.
    """

    mean: np.ndarray
    variance: np.ndarray
    log_density: np.ndarray
    last: dict[str, np.ndarray]

    @property
    def margin(self) -> float:
        return _NEGLIGIBLE + _NOISE * math.sqrt(self.mean.shape[-1])

    def join(self, other: Locations) -> Locations:
        return jax.tree.map(lambda *parts: np.concatenate(parts, self.log_density.ndim - 1), self, other)

    def of(self, sets: np.ndarray) -> Locations:
        return jax.tree.map(lambda array: array[sets], self)

    def pooled(self) -> Locations:
        """As one chain."""
        mean, height = self.mean.mean(-2, keepdims=True), self.log_density.mean(-1, keepdims=True)
        return Locations(mean, np.mean(self.variance + (self.mean - mean) ** 2, -2, keepdims=True), height, {})

    def best(self) -> Locations:
        """The chain whose surroundings hold the most mass."""
        index = np.argmax(self.log_density + np.log(self.variance).sum(-1) / 2, -1)[..., None]
        return Locations(_take(self.mean, index), _take(self.variance, index), _take(self.log_density, index), {})

    def apart_from(self, other: Locations) -> np.ndarray:
        return np.any((self.mean - other.mean) ** 2 > _APART**2 * other.variance, -1)

    def negligible_beside(self, other: Locations) -> np.ndarray:
        """By log mass, which is the log density plus the log of the volume.

        A short chain understates its volume. So a small one counts only against a far higher density, which it may
        explain: the neck of a funnel is high and holds nothing.
        """
        higher, wider = (
            self.log_density - other.log_density,
            np.sum(np.log(self.variance) - np.log(other.variance), -1) / 2,
        )
        return ~(higher + np.where(higher > self.margin, wider, np.maximum(wider, 0)) > -self.margin)


def _take(array: np.ndarray, chains: np.ndarray) -> np.ndarray:
    return np.take_along_axis(array, chains.reshape(*chains.shape, *[1] * (array.ndim - chains.ndim)), chains.ndim - 1)


def locations_of(target: Target, draws: Values, log_density: Callable[[Values], Any]) -> Locations:
    """``log_density`` is given the first and the last draw of each chain."""
    count = draws[target.latent[0]].shape[2]
    rows = np.linspace(0, count - 1, min(count, _DRAWS)).astype(int)
    draws = {name: draws[name].take(rows, 2) for name in target.latent}
    ends = {name: value.take([0, -1], 2) for name, value in draws.items()}
    heights, columns, floors = np.array(log_density(ends), float), [], []
    with np.errstate(all="ignore"):
        for name, value in draws.items():
            variable, x = target.variables[name], value.reshape(*value.shape[:3], -1).astype(float)
            if variable.circular:
                x = np.concatenate([np.cos(x), np.sin(x)], -1)
            elif variable.support is constraints.positive:
                x = np.log(np.maximum(x, np.finfo(float).tiny))
                heights += x[..., [0, -1], :].sum(-1)
            columns.append(x)
            # A label that the draws never change may still change without a new mode. Fixed entries differ by rounding.
            rounding = 0.5 if variable.discrete else 16 * np.finfo(value.dtype).eps * (1e-100 + np.abs(x[..., 0, :]))
            floors.append(np.broadcast_to(np.square(rounding), x[..., 0, :].shape))
        x, last = np.concatenate(columns, -1), {name: value[:, :, 1] for name, value in ends.items()}
        height = np.nan_to_num(heights.mean(-1), nan=-np.inf, neginf=-np.inf)
        return Locations(x.mean(-2), x.var(-2) + np.concatenate(floors, -1), height, last)


@np.errstate(all="ignore")
def found_elsewhere(others: Locations, chains: Locations) -> np.ndarray:
    """Which of the ``others`` are in a mode that counts and that the chains have missed."""
    whole = chains.pooled()
    return others.apart_from(whole) & ~others.negligible_beside(whole)


@np.errstate(all="ignore")
def all_joined(others: Locations, chains: Locations) -> bool:
    """Whether every one of the ``others`` has come to where the chains are."""
    return not others.apart_from(chains.pooled()).any()


@np.errstate(all="ignore")
def stuck(chains: Locations) -> np.ndarray:
    """Which chains have settled where there is next to no mass."""
    best = chains.best()
    return chains.apart_from(best) & chains.negligible_beside(best)


@np.errstate(all="ignore")
def arrived_late(first: Locations, later: Locations) -> np.ndarray:
    """Which chains kept their ``first`` draw where there is next to no mass, and have left since.

    R-hat works on ranks, and passes a few such draws however far they move a mean. A funnel's log density varies far
    more than a Gaussian's, so its range among the ``later`` draws adds to the margin.
    """
    whole, spread = later.pooled(), np.ptp(later.log_density, -1, keepdims=True)
    return first.apart_from(whole) & (first.log_density < whole.log_density - first.margin - spread)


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
