"""The exact draw of a positive variable whose prior and children are all Gamma kernels in one power of it."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from numpyro.distributions import constraints

from jbayes._core import variates
from jbayes.conjugate import Family, gamma_evidence
from jbayes.mcmc import Info, Targets, accept_finite, choose
from jbayes.models import Values
from jbayes.planner._analysis.conjugacy import prior_family
from jbayes.planner._analysis.nodes import Point, Unproved
from jbayes.planner._updates.base import ExactDraw
from jbayes.planner._updates.draft import Draft
from jbayes.planner._updates.scale_contributions import GammaKernel, HalfCauchyPrior
from jbayes.planner._updates.scales import ScaleUpdate, scaled_children

if TYPE_CHECKING:
    from jaxtyping import Array

# A flat prior on either of these contributes nothing.
_HALF_LINE = constraints.positive, constraints.nonnegative


@dataclasses.dataclass(frozen=True, eq=False)
class GammaDraw(ScaleUpdate, ExactDraw):
    """x = s^exponent is Gamma. The evidence may first integrate out ``spent`` Gaussian numbers that s scales."""

    spent: int = 0

    @classmethod
    def derive(cls, draft: Draft, name: str) -> Self:
        graph, prior, parts = draft.graph, draft.graph.terms[name], scaled_children(draft, name)
        if prior.kind is dist.HalfCauchy:
            parts.append(HalfCauchyPrior(graph, name, prior))
        elif prior_family(graph, name) is Family.GAMMA:
            parts.append(GammaKernel(graph, name, prior, logged=False))
        elif not parts or prior.kind is not dist.ImproperUniform or prior.support not in _HALF_LINE:
            raise Unproved(f"{prior} is not conjugate" if parts else f"{name} has no child")
        if len(exponents := {part.exponent for part in parts}) != 1:
            raise Unproved(f"the terms of {name} need different powers of it")
        return cls(name, tuple(parts), exponents.pop())

    @property
    def description(self) -> str:
        return f"exact Gamma draw of {self.name}{'' if self.exponent == 1 else f'^{self.exponent:g}'}"

    def step_all(self, key: Array, targets: Targets, states: Values, tuning: None) -> tuple[Values, Info]:
        keys, old = variates.split(key, 2 + len(self.contributions)), states[self.name]
        sums = self._log_scale_statistics(keys[2:], targets, states)
        log = self._draw_log(keys[0], sums[0.0] / self.exponent, sums)
        info = accept_finite(log, log)[1]
        new = choose(info.accepted, variates.exp_positive(log).reshape(old.shape), old)
        return self._moved_to(states, new), info

    @property
    def is_integrable(self) -> bool:
        return not (self.interwoven or any(part.mixed for part in self.contributions))

    @property
    def replaces(self) -> tuple[str, ...]:
        return self.names

    def _parameters(self, point: Point) -> tuple[Array, Array, Array, Array]:
        """The prior's shape and rate in x, and the children's count and exposure."""
        (prior, children), q = self.prior_and_likelihood(point), self.exponent
        return (prior[0.0] + 1) / q, prior[q], children[0.0] / q - self.spent / 2, children[q]

    def typical(self, point: Point) -> Values:
        shape, rate, count, exposure = self._parameters(point)
        return {self.name: (((shape + count) / (rate + exposure)) ** (1 / self.exponent)).reshape(self.shape)}

    def excess(self, point: Point) -> Array:
        shape, rate, count, exposure = self._parameters(point)
        log_x = self.exponent * jnp.log(point.inputs[self.name]).ravel()
        if any(part.is_prior for part in self.contributions):
            whole = gamma_evidence(shape, rate, count, exposure)
        else:
            whole = gammaln(shape + count) - (shape + count) * jnp.log(exposure) - np.log(abs(self.exponent))
        return jnp.sum(jnp.where(shape + count > 0, whole, jnp.nan) - count * log_x + exposure * jnp.exp(log_x))
