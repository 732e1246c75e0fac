"""Metropolis on the sufficient statistics of a scale, or of its log, whose prior is not conjugate."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Self

import jax.numpy as jnp

from jbayes._core import variates
from jbayes.mcmc import Info, Targets, metropolis
from jbayes.models import Values
from jbayes.planner._analysis.graph import Term
from jbayes.planner._analysis.nodes import Point, Unproved
from jbayes.planner._updates.base import each_chain
from jbayes.planner._updates.draft import Draft
from jbayes.planner._updates.natural_parameters import Statistics
from jbayes.planner._updates.scales import ScaleUpdate, log_kernel, scaled_children

if TYPE_CHECKING:
    from jaxtyping import Array

# The children alone may give no proper Gamma distribution, so the proposal's shape is at least this.
_LEAST_SHAPE = 0.5
# The random walk's step size is up to this many of the children's standard deviations. In case the prior is the
# narrower, it is shortened at random, by up to this on the log scale.
_STEP_SIZE, _MOST_SHORTENING = 3, 5


@dataclasses.dataclass(frozen=True, eq=False)
class ScaleMetropolis(ScaleUpdate):
    """An independence proposal from the children's Gamma kernel, and then a random walk on the log scale."""

    prior: Term

    @classmethod
    def derive(cls, draft: Draft, name: str) -> Self:
        if not (parts := scaled_children(draft, name)):
            raise Unproved(f"{name} has no child")
        largest = max(parts, key=lambda part: part.term.log_prob.size)
        return cls(name, tuple(parts), largest.exponent, draft.graph.terms[name])

    description = "Metropolis on sufficient statistics"

    @property
    def reason(self) -> str:
        alike = len({part.exponent for part in self.contributions}) == 1
        miss = f"{self.prior} is not conjugate" if alike else "they need different powers for an exact draw"
        return f"{super().reason}, but {miss}"

    def _log_prior(self, point: Point) -> Array:
        return point[self.prior.entries].ravel()

    def step_all(self, key: Array, targets: Targets, states: Values, tuning: None) -> tuple[Values, Info]:
        first_keys, old = variates.split(key, 2 + len(self.contributions)), states[self.name]
        sums, keys = self._log_scale_statistics(first_keys[2:], targets, states), variates.split(first_keys[1], 4)
        shape = jnp.maximum(sums[0.0] / self.exponent, _LEAST_SHAPE)
        proposal: Statistics = {0.0: shape * self.exponent, self.exponent: sums[self.exponent]}

        def visit(log: Array, value: Array | None = None) -> tuple[Array, Array, Array]:
            value = (log if self.logged else variates.exp_positive(log)) if value is None else value
            prior = each_chain(self._log_prior, targets, {**states, self.name: value.reshape(old.shape)})
            return log, value, log_kernel(sums, log) + prior

        drawn, flat = self._draw_log(first_keys[0], shape, sums), old.reshape(shape.shape)
        current, proposed = visit(self._log(flat), flat), visit(drawn)
        ratio = proposed[2] - current[2] + log_kernel(proposal, current[0]) - log_kernel(proposal, drawn)
        # An entry with no rows has no Gamma proposal. The walk alone moves it.
        current, independent = metropolis(keys[0], current, proposed, ratio)
        shortening = jnp.exp(-_MOST_SHORTENING * variates.uniform(keys[1], shape.shape) ** 3)
        step_size = _STEP_SIZE / (abs(self.exponent) * jnp.sqrt(shape)) * shortening
        proposed = visit(current[0] + step_size * variates.proposal_noise(keys[2], shape.shape))
        current, walk = metropolis(keys[3], current, proposed, proposed[2] - current[2])
        accepted = jnp.mean(independent.accepted | walk.accepted, axis=0, dtype=flat.dtype)
        return self._moved_to(states, current[1].reshape(old.shape)), Info(accepted, walk.undefined.sum(0))
