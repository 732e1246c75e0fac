"""Tempered sequential Monte Carlo, from the prior to the posterior.

A pilot population chooses the temperatures and tunes the kernel at each. Independent populations then follow that fixed
path. Each gives an unbiased estimate of the evidence, so their spread is an honest error.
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
from jbayes._backend import Workers, jit
from jbayes._core import variates
from jbayes._core.precision import float_dtype
from jbayes.errors import ModelError
from jbayes.evidence._estimate import Estimate, log_mean
from jbayes.evidence._reduced import Reduced
from jbayes.evidence._reference import draw_reference, log_reference
from jbayes.mcmc import Targets, gradient_fault, states_of, stepwise
from jbayes.models import Program, Target, Values, Visitor, flat, with_own_pseudo_priors
from jbayes.planner import usable

if TYPE_CHECKING:
    from jaxtyping import Array

# No variable or input can have these names.
_VECTOR, _POWER, _LEAF = "\0vector", "\0power", "\0leaf "
_PARTICLES, _POPULATIONS, _MOST_POPULATIONS, _MOST_STAGES = 512, 24, 96, 500
# Each step of temperature keeps this share of the particles effective.
_EFFICIENCY = 0.7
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
    return reference, usable(reduced.log_density(vector, states) - reference)


def _tempered(reduced: Reduced, power: Any) -> Target:
    leaves, structure = jax.tree.flatten(reduced)
    data = {_POWER: power, **{f"{_LEAF}{k}": leaf for k, leaf in enumerate(leaves)}}
    return Target(_Tempered(structure, reduced.discrete), data=dict(sorted(data.items())))


def _kernel(reduced: Reduced) -> tuple[mcmc.Kernel, int]:
    """The moves, and how many to make at each temperature."""
    variables, blocks, moves = reduced.graph.variables, {}, 3
    if reduced.size:
        given = reduced.given({name: np.zeros(variables[name].shape, int) for name in reduced.discrete})
        flows = reduced.size > _FEW_DIMENSIONS and not (gradient_fault(given) or stepwise(given))
        blocks[_VECTOR] = mcmc.hmc(max_steps=32) if flows else mcmc.independence()
        moves = 3 if flows else min(4 + 3 * reduced.size, 200)
    for name in reduced.discrete:
        if reduced.graph.terms[name].log_prob.size < variables[name].size and not _is_few(variables[name]):
            raise ModelError(f"The entries of {name} are tied together, so tempering cannot move them. Sum {name} out.")
        blocks[name] = mcmc.enumeration() if _is_few(variables[name]) else mcmc.integer_walk()
    return mcmc.gibbs(blocks) if len(blocks) > 1 else next(iter(blocks.values())), moves


class _Population(NamedTuple):
    """The particles lie along the last axis. ``gains`` is each one's log density less its log reference density."""

    points: Values
    gains: Array
    log_evidence: Array


def _gains(reduced: Reduced, points: Values) -> Array:
    return jax.vmap(lambda point: _logs(reduced, point)[1], -1)(points)


@jit
def _begin(key: Array, reduced: Reduced) -> _Population:
    vectors, states = jax.vmap(draw_reference, (0, None), -1)(variates.split(key, _PARTICLES), reduced)
    points = {**({_VECTOR: vectors} if reduced.size else {}), **states}
    return _Population(points, _gains(reduced, points), jnp.zeros((), float_dtype()))


@jit
def _first_tuning(kernel: mcmc.Kernel, reduced: Reduced, population: _Population) -> Any:
    target = _tempered(reduced, jnp.asarray(1e-12))
    point = jax.tree.map(lambda leaf: leaf[..., jnp.argmax(population.gains)], population.points)
    tuning = kernel.adaptation.init(target, kernel.init(target, point), _PARTICLES)
    return jax.tree.map(lambda leaf: lax.convert_element_type(leaf, leaf.dtype), tuning)


@jit
def _advance(
    key: Array,
    kernel: Any,
    reduced: Reduced,
    population: _Population,
    tuning: Any,
    powers: Any,
    moves: Any,
    adapts: Any,
) -> tuple[Any, ...]:
    """Reweight from one power to the next, resample and move.

    It gives the next key, the population, the tuning to go on with, and that tuning frozen.
    """
    key, next_key = variates.split(variates.fold_in(key, 2**31 - 1))
    targets, adaptation = Targets(_tempered(reduced, powers[1])), kernel.adaptation
    logs = jnp.where(population.gains > -jnp.inf, (powers[1] - powers[0]) * population.gains, -jnp.inf)
    total = logsumexp(logs)
    marks = (jnp.arange(_PARTICLES) + variates.uniform(variates.fold_in(key, 0))) / _PARTICLES
    running = jnp.cumsum(jnp.exp(logs - total))
    chosen = jnp.minimum(jnp.searchsorted(running, marks * running[-1]), _PARTICLES - 1)
    states = targets.map(kernel.init, jax.tree.map(lambda leaf: leaf[..., chosen], population.points))

    def step(index: Array, states: Any, tuning: Any) -> tuple[Any, Any, Any]:
        new, info = kernel.step_all(variates.fold_in(key, index + 1), targets, states, tuning)
        adapted, statistics = adaptation.update(tuning, new, jax.tree.map(lambda x: 1.0 * x, info), jnp.asarray(0.4))
        return new, jax.tree.map(lambda a, b: jnp.where(adapts, a, b), adapted, tuning), statistics

    def move(index: Array, carry: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        states, tuning, statistics = step(index, *carry[:2])
        return states, tuning, jax.tree.map(jnp.add, carry[2], statistics)

    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(step, 0, states, tuning)[2])
    states, tuning, statistics = lax.fori_loop(0, moves, move, (states, tuning, zeros))
    points = targets.map(kernel.values, states)
    population = _Population(points, _gains(reduced, points), population.log_evidence + total - np.log(_PARTICLES))
    both = lax.map(lambda last: adaptation.retune(tuning, statistics, last), jnp.array([False, True]))
    return next_key, population, *(jax.tree.map(lambda leaf, k=k: leaf[k], both) for k in (0, 1))


def _next_power(gains: np.ndarray, power: float) -> float:
    gains = gains[np.isfinite(gains)]
    low, high = -700.0, np.log(1 - power)

    def is_gentle(log_step: float) -> bool:
        weights = np.exp(np.exp(log_step) * (gains - gains.max()))
        return bool(weights.mean() ** 2 > _EFFICIENCY * np.mean(weights**2))

    if is_gentle(high):
        return 1.0
    for _ in range(24):
        low, high = (middle, high) if is_gentle(middle := (low + high) / 2) else (low, middle)
    return power + float(np.exp(low))


def by_tempering(key: Array, reduced: Reduced, tolerance: float) -> Estimate:
    """``reduced`` must keep its prior."""
    reduced = dataclasses.replace(reduced, target=with_own_pseudo_priors(reduced.target))
    (kernel, moves), real = _kernel(reduced), float_dtype().type
    path: list[Any] = []
    faults: list[str] = []

    def advance(key: Array, population: _Population, tuning: Any, powers: tuple[float, float], adapts: bool) -> Any:
        return _advance(key, kernel, reduced, population, tuning, tuple(map(real, powers)), moves, adapts)

    def pilot(_: int) -> str | None:
        own, power = variates.fold_in(key, 0), 0.0
        population = _begin(own, reduced)
        tuning = _first_tuning(kernel, reduced, population)
        while power < 1:
            if len(path) == _MOST_STAGES or not np.isfinite(population.gains).any():
                return "Tempering did not reach the posterior. The prior may be too vague, or the posterior improper."
            powers = power, _next_power(np.asarray(population.gains), power)
            # Further rounds at one temperature let the tuning catch up, most of all at first.
            for step in [powers] + [powers[1:] * 2] * (1 if path else 6):
                own, population, tuning, frozen = advance(own, population, tuning, step, True)
            path.append((powers, jax.device_get(frozen)))
            power = powers[1]
        before = np.asarray(population.gains)
        for _ in range(12):
            own, population, tuning, _ = advance(own, population, tuning, (1.0, 1.0), True)
        if abs(np.mean(population.gains) - before.mean()) > 0.5 + before.std() / 2:
            faults.append("The particles still drift at the posterior, which may be improper.")
        return None

    def follow(first: int, index: int) -> Array:
        own = variates.fold_in(key, 1 + first + index)
        population = _begin(own, reduced)
        for powers, tuning in path:
            own, population = advance(own, population, tuning, powers, False)[:2]
        return population.log_evidence

    with Workers() as workers:
        if fault := workers.map(pilot, 1)[0]:
            return Estimate(np.float64(np.nan), np.float64(np.nan), "smc", (fault,))
        logs = np.array(workers.map(functools.partial(follow, 0), _POPULATIONS))
        if not log_mean(logs)[1] < tolerance:
            more = workers.map(functools.partial(follow, _POPULATIONS), _MOST_POPULATIONS - _POPULATIONS)
            logs = np.r_[logs, more]
    logs = np.nan_to_num(logs, nan=-np.inf, neginf=-np.inf)
    spread = logs.std() if np.isfinite(logs).all() else np.inf
    if not spread < _WIDEST_SPREAD:
        faults.append(f"The populations' log estimates have an sd of {spread:.2g}, so the error may be far larger.")
    return Estimate(*log_mean(logs), "smc", tuple(faults))
