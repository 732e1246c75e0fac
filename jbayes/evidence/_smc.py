"""Tempered sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006), from the prior to the posterior.

A pilot population chooses the temperatures and tunes the kernel at each. Independent populations then follow that fixed
path. Each gives an unbiased estimate of the evidence, so their spread is an honest error. The pilot and the others
share one compiled loop over the temperatures.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp
from numpyro.distributions import Unit, constraints

from jbayes import mcmc
from jbayes._backend import jit, map_indices
from jbayes._core import variates
from jbayes._core.failures import defined
from jbayes.errors import ModelError
from jbayes.evidence._defensive import defended, unless_cut_off
from jbayes.evidence._estimate import Estimate, efficiency, log_mean
from jbayes.evidence._reduced import Reduced
from jbayes.evidence._reference import draw_reference, log_reference
from jbayes.mcmc import Targets, choose, gradient_fault, states_of, stepwise
from jbayes.models import Program, Target, Values, Visitor, flat, with_own_pseudo_priors

if TYPE_CHECKING:
    from jaxtyping import Array

# No variable or input can have these names.
_VECTOR, _POWER, _LEAF = "\0vector", "\0power", "\0leaf "
# So many populations are run first, and that many in all if their error is above the tolerance.
_PARTICLES, _POPULATIONS, _MOST_POPULATIONS = 512, 24, 96
# Each step of temperature keeps this fraction of the particles effective. A proper posterior needs far fewer steps.
_EFFICIENCY, _MOST_STAGES = 0.7, 500
# A step is sought by so many bisections of its log, from this least one up.
_BISECTIONS, _LEAST_LOG_STEP = 24, -700.0
# The pilot's rounds of moves, in which its tuning catches up: at the first temperature, at each other, and at the end.
_FIRST_ROUNDS, _ROUNDS, _LAST_ROUNDS = 7, 2, 12
# The adaptation is always told that warm-up is this far along: past its start, where it holds some moves back.
_PROGRESS = 0.4
# The tunings of one compiled run take at most this much memory. A longer path is cut into several runs.
_PATH_BYTES = 1 << 24
# Up to this many states, trying each costs no more than a walk among them.
_FEW_STATES = 8
# HMC serves beyond this many dimensions.
_FEW_DIMENSIONS = 8
# If the populations' log estimates have a larger sd, a few of them decide the mean, and its error is not known.
_WIDEST_SPREAD = 0.7
_INTEGERS = constraints.integer_greater_than(-(2**31) + 1)


@dataclasses.dataclass(frozen=True)
class _Tempered(Program):
    """reference^(1 - power) · density^power. ``structure`` is that of the reduced target."""

    structure: Any
    discrete: tuple[str, ...]

    @property
    def random_names(self) -> Collection[str]:
        return _VECTOR, *self.discrete

    def run(self, data: Values, visit: Visitor) -> dict[str, Array]:
        reduced = self.structure.unflatten(data[f"{_LEAF}{k}"] for k in range(self.structure.num_leaves))
        point = {_VECTOR: visit(_VECTOR, flat(reduced.size))} if reduced.size else {}
        for name in self.discrete:
            variable = reduced.graph.variables[name]
            point[name] = visit(name, flat(variable.shape, variable.support if _is_few(variable) else _INTEGERS))
        reference, gain = _logs(reduced, point)
        visit("the tempered density", Unit(jnp.where(gain > -jnp.inf, reference + data[_POWER] * gain, -jnp.inf)))
        return {}


def _is_few(variable: Any) -> bool:
    return (states := states_of(variable)) is not None and len(states) <= _FEW_STATES


def _logs(reduced: Reduced, point: Values) -> tuple[Array, Array]:
    """The log reference density, and what the target adds to it."""
    vector, states = point.get(_VECTOR, jnp.zeros(0)), {name: point[name] for name in reduced.discrete}
    reference = log_reference(reduced, vector, states)
    return reference, defined(reduced.log_density(vector, states) - reference)


def _tempered(reduced: Reduced, power: Any) -> Target:
    leaves, structure = jax.tree.flatten(reduced)
    data = {_POWER: power, **{f"{_LEAF}{k}": leaf for k, leaf in enumerate(leaves)}}
    return Target(_Tempered(structure, reduced.discrete), data=dict(sorted(data.items())))


def _kernel(reduced: Reduced) -> tuple[mcmc.Kernel, int]:
    """The moves, and how many to make at each temperature."""
    variables, blocks, moves = reduced.graph.variables, {}, 3
    if reduced.size:
        given = reduced.given({name: np.zeros(variables[name].shape, int) for name in reduced.discrete})
        uses_hmc = reduced.size > _FEW_DIMENSIONS and not (gradient_fault(given) or stepwise(given))
        blocks[_VECTOR] = mcmc.hmc(max_steps=32) if uses_hmc else mcmc.independence()
        moves = 3 if uses_hmc else min(4 + 3 * reduced.size, 200)
    for name in reduced.discrete:
        if reduced.graph.terms[name].log_prob.size < variables[name].size and not _is_few(variables[name]):
            raise ModelError(f"The entries of {name} are tied together, so tempering cannot move them. Sum {name} out.")
        blocks[name] = mcmc.enumeration() if _is_few(variables[name]) else mcmc.integer_walk()
    return mcmc.gibbs(blocks) if len(blocks) > 1 else next(iter(blocks.values())), moves


class _Population(NamedTuple):
    """The particles lie along the last axis. ``gains`` is each one's log density less its log reference density."""

    key: Array
    points: Values
    gains: Array
    power: Array
    log_evidence: Array


class _Path(NamedTuple):
    """The power and the frozen tuning of each stage, of which the first ``length`` count."""

    powers: Any
    tunings: Any
    length: Any


def _gains(reduced: Reduced, points: Values) -> Array:
    return jax.vmap(lambda point: _logs(reduced, point)[1], -1)(points)


@jit
def _begin(key: Array, index: Array, reduced: Reduced) -> _Population:
    first, rest = variates.split(variates.fold_in(key, index))
    vectors, states = jax.vmap(draw_reference, (0, None), -1)(variates.split(first, _PARTICLES), reduced)
    points = {**({_VECTOR: vectors} if reduced.size else {}), **states}
    return _Population(rest, points, _gains(reduced, points), jnp.zeros(()), jnp.zeros(()))


@jit
def _first_tuning(kernel: mcmc.Kernel, reduced: Reduced, population: _Population) -> tuple[Any, _Path]:
    """The tuning to start from, and an empty path with as much room as memory allows."""
    target = _tempered(reduced, jnp.asarray(1e-12))
    point = jax.tree.map(lambda leaf: leaf[..., jnp.argmax(population.gains)], population.points)
    tuning = jax.tree.map(jnp.asarray, kernel.adaptation.init(target, kernel.init(target, point), _PARTICLES))
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tuning))
    room = int(np.clip(_PATH_BYTES // max(size, 1), 1, _MOST_STAGES))
    tunings = jax.tree.map(lambda leaf: jnp.zeros((room, *leaf.shape), leaf.dtype), tuning)
    return tuning, _Path(jnp.zeros(room), tunings, jnp.int32(room))


def _next_power(population: _Population) -> Array:
    """The highest that keeps enough of the particles effective, among those that have any weight."""
    alive, rest = population.gains > -jnp.inf, jnp.log1p(-population.power)

    def is_gentle(log_step: Array) -> Array:
        return efficiency(jnp.where(alive, jnp.exp(log_step) * population.gains, -jnp.inf)) > _EFFICIENCY * alive.mean()

    def bisect(_: Array, ends: Array) -> Array:
        return ends.at[jnp.where(is_gentle(ends.mean()), 0, 1)].set(ends.mean())

    log_step = lax.fori_loop(0, _BISECTIONS, bisect, jnp.array([_LEAST_LOG_STEP, rest]))[0]
    return jnp.where(is_gentle(rest), 1, population.power + jnp.exp(log_step))


def _advance(
    kernel: Any, reduced: Reduced, population: _Population, tuning: Any, power: Array, moves: Array, adapts: Array
) -> tuple[_Population, Any, Any]:
    """Reweight to this power, resample systematically, and move. It also gives the next tuning, and that frozen."""
    key, next_key = variates.split(population.key)
    targets, adaptation = Targets(_tempered(reduced, power)), kernel.adaptation
    logs = jnp.where(population.gains > -jnp.inf, (power - population.power) * population.gains, -jnp.inf)
    total = logsumexp(logs)
    marks = (jnp.arange(_PARTICLES) + variates.uniform(variates.fold_in(key, 0))) / _PARTICLES
    running = jnp.cumsum(jnp.exp(logs - total))
    chosen = jnp.minimum(jnp.searchsorted(running, marks * running[-1]), _PARTICLES - 1)
    states = targets.map(kernel.init, jax.tree.map(lambda leaf: leaf[..., chosen], population.points))

    @jax.jit
    def step(index: Array, states: Any, tuning: Any) -> tuple[Any, Any, Any]:
        new, info = kernel.step_all(variates.fold_in(key, index + 1), targets, states, tuning)
        adapted, statistics = adaptation.update(
            tuning, new, jax.tree.map(lambda x: 1.0 * x, info), jnp.array(_PROGRESS)
        )
        return new, choose(adapts, adapted, tuning), statistics

    def move(index: Array, carry: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        states, tuning, statistics = step(index, *carry[:2])
        return states, tuning, jax.tree.map(jnp.add, carry[2], statistics)

    zeros = jax.tree.map(jnp.zeros_like, step.eval_shape(moves, states, tuning)[2])
    states, tuning, statistics = lax.fori_loop(np.int32(0), moves, move, (states, tuning, zeros))
    points, log_evidence = targets.map(kernel.values, states), population.log_evidence + total - np.log(_PARTICLES)

    def retune(last: Array, both: tuple[Any, Any]) -> tuple[Any, Any]:
        return both[1], adaptation.retune(tuning, statistics, last == 1)

    adapted, frozen = lax.fori_loop(0, 2 * adapts, retune, (tuning, tuning))
    return _Population(next_key, points, _gains(reduced, points), power, log_evidence), adapted, frozen


@jit
def _temper(
    kernel: Any, reduced: Reduced, population: _Population, tuning: Any, path: _Path, adapts: Array, moves: Array
) -> tuple[_Population, Any, _Path]:
    """Follow the path. A pilot, which ``adapts``, writes it instead, until it is full or at the posterior.

    A pilot stops too once no particle has any weight. One that starts at the posterior makes one long stage there.
    """

    def unfinished(carry: tuple[Any, ...]) -> Array:
        index, population, *_ = carry
        goes_on = (population.gains > -jnp.inf).any() & ((population.power < 1) | (index == 0))
        return (index < path.length) & (goes_on | ~adapts)

    def stage(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        index, population, tuning, stages = carry
        planned = jax.tree.map(lambda leaf: leaf[index], stages)
        power, tuning = lax.cond(adapts, lambda: (_next_power(population), tuning), lambda: planned)
        rounds = jnp.where(population.power == 0, _FIRST_ROUNDS, jnp.where(population.power < 1, _ROUNDS, _LAST_ROUNDS))

        def one_round(_: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            return _advance(kernel, reduced, carry[0], carry[1], power, moves, adapts)

        population, tuning, frozen = lax.fori_loop(
            0, jnp.where(adapts, rounds, 1), one_round, (population, tuning, tuning)
        )
        return index + 1, population, tuning, jax.tree.map(lambda a, b: a.at[index].set(b), stages, (power, frozen))

    length, population, tuning, stages = lax.while_loop(unfinished, stage, (np.int32(0), population, tuning, path[:2]))
    return population, tuning, _Path(*stages, length)


def by_tempering(key: Array, reduced: Reduced, tolerance: float) -> Estimate:
    """``reduced`` must keep its prior."""
    reduced = dataclasses.replace(reduced, target=with_own_pseudo_priors(reduced.target))
    kernel, moves = _kernel(reduced)
    temper = functools.partial(_temper, kernel, reduced, moves=np.int32(moves))
    paths: list[_Path] = []
    faults: list[str] = []

    def pilot() -> _Population | None:
        population = _begin(key, np.uint32(0), reduced)
        tuning, empty = jax.device_get(_first_tuning(kernel, reduced, population))
        while float(population.power) < 1:
            room = empty._replace(length=np.int32(min(empty.length, _MOST_STAGES - sum(p.length for p in paths))))
            population, tuning, path = temper(population, jax.device_get(tuning), room, np.True_)
            paths.append(jax.device_get(path))
            if not paths[-1].length:
                return None
        before, after = np.asarray(population.gains), temper(population, jax.device_get(tuning), empty, np.True_)
        if abs(np.asarray(after[0].gains).mean() - before.mean()) > 0.5 + before.std() / 2:
            faults.append("The particles still drift at the posterior, which may be improper.")
        return population

    def follow(first: int, index: int) -> Array:
        population = _begin(key, np.uint32(1 + first + index), reduced)
        for path in paths:
            population = temper(population, jax.tree.map(lambda leaf: leaf[0], path.tunings), path, np.False_)[0]
        return population.log_evidence

    if (arrived := pilot()) is None:
        fault = "Tempering did not reach the posterior. The prior may be too vague, or the posterior improper."
        return Estimate(np.float64(np.nan), np.float64(np.nan), "smc", (fault,))
    logs = map_indices(functools.partial(follow, 0), _POPULATIONS)
    if not log_mean(logs)[1] < tolerance:
        more = map_indices(functools.partial(follow, _POPULATIONS), _MOST_POPULATIONS - _POPULATIONS)
        logs = np.r_[logs, more]
    logs = np.nan_to_num(logs, nan=-np.inf, neginf=-np.inf)
    spread = logs.std() if np.isfinite(logs).all() else np.inf
    if not spread < _WIDEST_SPREAD:
        faults.append(f"The populations' log estimates have an sd of {spread:.2g}, so the error may be far larger.")
    found = Estimate(*log_mean(logs), "smc", tuple(faults))
    return found if faults else unless_cut_off(found, _lost_to_rounding(reduced, arrived))


def _lost_to_rounding(reduced: Reduced, population: _Population) -> float:
    """About how much of the posterior lies where a Gaussian integral fails, as seen from one particle's states."""
    if not (reduced.may_round and reduced.size):
        return 0.0
    points, best = jax.device_get(population.points), np.argmax(population.gains)

    def log_densities(vectors: np.ndarray) -> np.ndarray:
        states = {name: np.stack([points[name][..., best]] * len(vectors)) for name in reduced.discrete}
        return reduced.unless_invalid(vectors.astype(reduced.center.dtype), states)

    return defended(points[_VECTOR].T, log_densities)[1]
