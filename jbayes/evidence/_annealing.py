"""The evidence of a latent Gaussian field, by annealed importance sampling (Neal, 2001).

The path leads from q(θ) N(u) to the posterior, where θ are the hyperparameters and u is the noise that the planner's
sparse Gaussian maps to the field. If that Gaussian is exact or nearly so, it has no steps, and is importance sampling.
"""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._backend import Effort, jit, map_slices, worker_devices
from jbayes._core import variates
from jbayes._core.failures import defined
from jbayes.evidence._crossed import by_crossed_field, require_affordable
from jbayes.evidence._defensive import Defended, defended, unless_cut_off
from jbayes.evidence._estimate import Estimate, efficiency, log_mean
from jbayes.evidence._importance import Proposal, from_weights
from jbayes.evidence._posterior import checked_draws, faults, require_inside
from jbayes.evidence._quadrature import NODES
from jbayes.evidence._reduced import Reduced
from jbayes.mcmc import acceptance_probability, choose, metropolis
from jbayes.models import Values
from jbayes.planner import (
    QUARTER_TURN,
    ROUNDING,
    CrossedField,
    Held,
    Whitening,
    field_kernels,
    has_large_integral,
    is_precise,
    kernels_for,
    space_of,
    tentative_plan,
    trajectory,
)
from jbayes.sampling import Settings, sample_with

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# So many chains step together. The pilot has so many lots of them, and an annealed run so many.
_CHAINS, _PILOT_LOTS, _ANNEALED_LOTS = 8, 32, 12
# All chains together may take this many steps, or as many as work through this many numbers.
_FEWEST_STEPS, _MOST_WORK = 8000, 1 << 29
# Plain importance sampling serves if this share of the pilot's draws is effective.
_EFFICIENT = 0.4
# The variance of an annealed log weight is about this many times the pilot's, over the number of steps.
_AUTOCORRELATION = 1.5
# The path gets enough steps to bring that variance to this, even at up to so many times the cost.
_VARIANCE, _MOST_OVERRUN = 0.5, 4
# Rounding must leave the factorisation precise at this share of the pilot's draws.
_LEAST_PRECISE = 0.99
# Annealed weights are trusted if this share of them is effective.
_LEAST_EFFICIENCY = 0.3
# Steps of HMC are shortened by this factor, up to so many times, until a short path accepts this share of them.
_SHORTER, _MOST_SHORTENINGS, _SHORT_PATH, _ACCEPTANCE = 1.5, 8, 10, 0.8


@jit(effort=Effort.SHORT)
def _lot(
    key: Array, whitening: Whitening, data: Values, proposal: Defended, probes: Array, steps: Array, step_size: Array
) -> Any:
    """The log weight of each chain, its last trajectory's acceptance probability, and whether its map is precise.

    Unless the ``probes`` are NaN, the chains stand at those with no noise, which gives Laplace's approximation.
    """
    drawn = jnp.isnan(probes[0, 0])

    def propose(key: Array, noise: Array) -> tuple[Array, Array, Held]:
        """The log weight, the proposal's log density, and what a chain would hold."""
        position = jnp.where(drawn, proposal.draw(key, _CHAINS), probes)
        values, factor = whitening.factor(data, {}, position.T)
        vector = whitening.gaussian.sample(factor, noise)
        weight = jnp.where(is_precise(factor), defined(whitening.log_weight(factor, values, vector, noise)), -jnp.inf)
        score = jnp.where(drawn, proposal.log_density(position), 0)
        return weight, score, Held(values, vector, is_precise(factor), factor, noise)

    def power(index: Array) -> Array:
        """It rises slowly at first, since a draw from the proposal's tails may have a tiny weight."""
        return (index / (steps + 1)) ** 1.5

    def step(index: Array, carry: Any) -> Any:
        (old, total, accepted), keys = carry, variates.split(variates.fold_in(key, index + 1), 3)
        new = propose(keys[0], old[2].noise)
        moved = metropolis(keys[1], old, new, power(index) * (new[0] - new[1] - old[0] + old[1]))[0]
        weight, log_proposal, held = choose(index == 0, new, moved)
        if whitening.field.predictors:
            sizes = jnp.full(_CHAINS, step_size)
            go = lambda: trajectory(keys[2], whitening, held, weight, sizes, power(index))  # noqa: E731
            held, weight, log_ratio = lax.cond(index > 0, go, lambda: (held, weight, jnp.zeros(_CHAINS)))
            accepted = acceptance_probability(log_ratio)
        return (
            (weight, log_proposal, held),
            total + (power(index + 1) - power(index)) * (weight - log_proposal),
            accepted,
        )

    noise, zeros = variates.normal(variates.fold_in(key, 0), (whitening.gaussian.size, _CHAINS)), jnp.zeros(_CHAINS)
    propose = jax.jit(propose)
    weight, log_proposal, held = jax.tree.map(jnp.zeros_like, jax.eval_shape(propose, key, noise))
    first = weight, log_proposal, held._replace(noise=drawn * noise)
    last, total, accepted = lax.fori_loop(0, steps + 1, step, (first, zeros, zeros))
    return total, accepted, last[2].precise


@dataclasses.dataclass
class _Runs:
    """Each lot of chains that it runs has a key of its own."""

    key: Array
    arguments: tuple[Whitening, Values]
    proposal: Defended
    made: int = 0

    def __call__(self, lots: int, steps: int, step_size: float) -> np.ndarray:
        return self._from(np.full((lots, _CHAINS, len(self.proposal.offsets)), np.nan), steps, step_size)

    def at(self, points: Float[np.ndarray, "n size"]) -> Float[np.ndarray, " n"]:
        """Laplace's approximation to the log density of θ, or NaN where rounding spoils it."""
        probes = np.resize(points, (-(-len(points) // _CHAINS), _CHAINS, points.shape[1]))
        logs, _, precise = self._from(probes, 0, QUARTER_TURN)[:, : len(points)]
        return np.where(precise, logs, np.nan)

    def _from(self, probes: Float[np.ndarray, "lot chain size"], steps: int, step_size: float) -> np.ndarray:
        lots, arguments = len(probes), jax.device_put((*self.arguments, self.proposal))
        keys = variates.fold_in(self.key, np.arange(self.made, self.made + lots))
        words, self.made = np.asarray(jax.random.key_data(keys)), self.made + lots

        def some(own: slice) -> np.ndarray:
            sizes = np.int32(steps), np.float64(step_size)
            return np.array([_lot(variates.as_key(words[k]), *arguments, probes[k], *sizes) for k in range(lots)[own]])

        found = map_slices(some, lots, -(-lots // len(worker_devices())))
        return found.transpose(1, 0, 2).reshape(3, -1)


def by_field(key: Array, reduced: Reduced, draws: Any, tolerance: float) -> Estimate | None:
    """None unless the target has a field, and the exact integrals leave too much for quadrature."""
    target = reduced.target
    if reduced.held or reduced.discrete or (reduced.size <= max(NODES) and not has_large_integral(reduced.integrals)):
        return None
    if not (kernels := field_kernels(kernels_for(plan := tentative_plan(target), target, ())[0])):
        return None
    whitening, keys = kernels[0].whitening, variates.split(key)
    if crossed := None if whitening.field.is_whole else CrossedField.of(target, reduced.dropped):
        require_affordable(crossed)
    field = (crossed or whitening).field
    if draws is None:
        draws = sample_with(keys[0], target, plan, Settings(distributed=False, progress=False), quiet=True)
    values, shape = checked_draws(reduced, draws, field.hyperparameters)
    require_inside(positions := np.asarray(space_of(field, target.data).unconstrained.to_vector(values)))
    if crossed:
        found = by_crossed_field(keys[1], crossed, positions, tolerance)
    else:
        density = dataclasses.replace(whitening.density, dropped=reduced.dropped)
        arguments = jax.device_put((dataclasses.replace(whitening, density=density), dict(target.data)))
        run = _Runs(keys[1], arguments, Defended.of(Proposal.fit(positions)))
        run.proposal, hidden = defended(positions, run.at)
        found = unless_cut_off(_annealed(run, whitening, tolerance), hidden)
    return found._replace(reasons=(*faults(draws, positions.reshape(*shape, -1)), *found.reasons))


def _annealed(run: _Runs, whitening: Whitening, tolerance: float) -> Estimate:
    """Pilots set the effort, and take no part in the estimate."""
    budget, (pilot, _, precise) = max(_FEWEST_STEPS, _MOST_WORK // whitening.work), run(_PILOT_LOTS, 0, QUARTER_TURN)
    if precise.mean() < _LEAST_PRECISE:
        return Estimate(*log_mean(pilot), "importance", (ROUNDING,))
    if (fraction := efficiency(pilot)) > _EFFICIENT or not whitening.field.predictors:
        wanted = np.clip(np.nan_to_num(1.3 * (1 / fraction - 1) / tolerance**2, nan=0), 16 * len(pilot), budget)
        return from_weights(run(math.ceil(wanted / _CHAINS), 0, QUARTER_TURN)[0])
    step_size, count = QUARTER_TURN, _ANNEALED_LOTS * _CHAINS
    for _ in range(_MOST_SHORTENINGS):
        if run(2, _SHORT_PATH, step_size)[1].mean() > _ACCEPTANCE:
            break
        step_size /= _SHORTER
    spread = _AUTOCORRELATION * np.nan_to_num(np.subtract(*np.quantile(pilot, [0.84, 0.16])) ** 2 / 4, nan=budget)
    steps = max(min(spread / tolerance**2, budget) / count, min(spread / _VARIANCE, _MOST_OVERRUN * budget / count))
    logs = run(_ANNEALED_LOTS, math.ceil(steps), step_size)[0]
    if (fraction := efficiency(logs)) > _LEAST_EFFICIENCY:
        return Estimate(*log_mean(logs), "importance")
    reason = f"The annealed weights are too uneven to trust: {fraction:.0%} of the chains are effective."
    return Estimate(*log_mean(logs), "importance", (reason,))
