"""The coordinates in which NumPyro samples a target: one real vector, and a state for each discrete entry."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from jbayes._core.records import record, static
from jbayes.errors import ModelError
from jbayes.models import Target, Values, evaluate, unconstrained
from jbayes.models.distributions import base_support

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# NumPyro evaluates the whole density for each state of each entry, in each of some 20,000 sweeps.
_MOST_STATES = 20_000
# An unbounded count is tried at least this far beyond the range of its draws.
_LEAST_MARGIN = 4


@record
class Space:
    """A discrete variable takes the ``counts`` values from ``lowest`` on, and its *state* is its distance from there.

    A target with no continuous variable gets one standard normal coordinate, so that NUTS has something to move.
    """

    target: Target
    lowest: dict[str, Any]
    counts: tuple[tuple[str, int], ...] = static()

    @property
    def _real(self) -> np.ndarray:
        return evaluate.observe(self.target, self.lowest).unconstrained.angles

    @property
    def dimension(self) -> int:
        """The number of the target's own real coordinates."""
        return len(self._real)

    @property
    def angles(self) -> np.ndarray:
        """Which coordinates are angles."""
        return self._real if self.dimension else np.zeros(1, bool)

    def _numbers(self, states: Values) -> dict[str, Array]:
        return {name: lowest + states[name] for name, lowest in self.lowest.items()}

    def log_density(self, vector: Float[Array, " size"], states: Values) -> Array:
        own, spare = vector[: self.dimension], vector[self.dimension :]
        given = evaluate.observe(self.target, self._numbers(states))
        return unconstrained.log_density(given, own) - jnp.sum(spare**2) / 2

    def locate(self, values: Values, count: int) -> tuple[Float[np.ndarray, "count size"], dict[str, np.ndarray]]:
        """The vectors and states of ``count`` points."""
        states = {name: np.clip(values[name] - self.lowest[name], 0, n - 1).astype(int) for name, n in self.counts}
        if not self.dimension:
            return np.linspace(-2, 2, count)[:, None], states
        real = {name: value for name, value in values.items() if name not in states}
        return evaluate.over_leading(_to_vector, self.target, (real, self._numbers(states)), (count,)), states

    def values(self, vectors: Float[np.ndarray, "chain draw size"], states: Values) -> dict[str, Any]:
        numbers = self._numbers(states)
        if not self.dimension:
            return numbers
        return evaluate.over_leading(_to_values, self.target, (vectors, numbers), vectors.shape[:2]) | numbers


def _to_vector(target: Target, point: tuple[Values, Values]) -> Array:
    return unconstrained.to_vector(evaluate.observe(target, point[1]), point[0])


def _to_values(target: Target, point: tuple[Array, Values]) -> dict[str, Array]:
    return unconstrained.to_values(evaluate.observe(target, point[1]), point[0])


def space_of(target: Target, draws: Values) -> Space:
    """Raise an error for a variable that NumPyro cannot sample."""
    discrete = [name for name in target.latent if target.variables[name].discrete]
    for name in target.latent:
        if name not in discrete and target.variables[name].unconstrained_size is None:
            raise ModelError(f"NumPyro cannot map the support of {name} to real numbers. Condition on it.")
    if discrete:
        jax.eval_shape(_require_free_entries, target)
    ranges = {name: _range_of(target.variables[name].support, np.asarray(draws[name], int)) for name in discrete}
    states = {name: lowest.size * count for name, (lowest, count) in ranges.items()}
    if sum(states.values()) > _MOST_STATES:
        name = max(states, key=states.__getitem__)
        raise ModelError(
            f"The entries of {name} have {states[name]:,} values to try in each sweep, and NumPyro's Gibbs sampler is "
            f"too slow beyond {_MOST_STATES:,} in all. Sum {name} out, or check the model on fewer data."
        )
    return Space(target, {name: r[0] for name, r in ranges.items()}, tuple((name, r[1]) for name, r in ranges.items()))


def _require_free_entries(target: Target) -> None:
    distributions = evaluate.run_anywhere(target).distributions
    for name in target.latent:
        if target.variables[name].discrete and base_support(distributions[name]).event_dim:
            raise ModelError(
                f"The entries of {name} are tied by its support, so NumPyro cannot change them one at a time. "
                "Sum it out, or condition on it."
            )


def _range_of(support: Any, draws: np.ndarray) -> tuple[np.ndarray, int]:
    """Each entry's lowest value, and how many to try: all of a fixed, finite support, or twice the draws' range."""
    if support is constraints.boolean:
        return np.zeros(draws.shape[2:], int), 2
    if isinstance(support, constraints.integer_interval):
        lowest = np.broadcast_to(support.lower_bound, draws.shape[2:]).astype(int)
        return lowest, max(2, int(np.max(support.upper_bound - lowest)) + 1)
    low, high = draws.min((0, 1)), draws.max((0, 1))
    margin = np.maximum((high - low) // 2, _LEAST_MARGIN)
    lowest = np.maximum(low - margin, getattr(support, "lower_bound", low - margin)).astype(int)
    # A power of two lets similar draws share a compiled program.
    return np.asarray(lowest), 1 << int(np.max(high + margin - lowest)).bit_length()
