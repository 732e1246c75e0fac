"""What the updates of scales, precisions, variances and rates have in common: their sufficient statistics."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

from jbayes._core import variates
from jbayes.mcmc import Schedule, Targets
from jbayes.models import Target, Values
from jbayes.planner._analysis.conjugacy import require_plain_prior
from jbayes.planner._analysis.graph import is_real
from jbayes.planner._analysis.nodes import Point, Unproved
from jbayes.planner._updates.base import each_chain
from jbayes.planner._updates.draft import Draft
from jbayes.planner._updates.interweaving import Interweaving
from jbayes.planner._updates.natural_parameters import NaturalUpdate, Statistics
from jbayes.planner._updates.scale_contributions import GammaKernel, ScaleContribution
from jbayes.planner._updates.scale_mixtures import draw_precision, excess_over_gaussian

if TYPE_CHECKING:
    from jaxtyping import Array

# Local scales of latent variables, as in the horseshoe, change slowly.
LOCAL_SCHEDULE = Schedule(num_warmup=400, thin=4)


def scaled_children(draft: Draft, name: str) -> list[ScaleContribution]:
    """The contributions to a positive variable, or to a real one that is the log of a scale, apart from its prior's."""
    graph, logged = draft.graph, is_real(draft.graph, name)
    if require_plain_prior(graph, name).entries.size != graph.variables[name].size:
        raise Unproved(f"{name} is no scale")
    factors = [factor for system in draft.systems for factor in system.factors]
    try:
        return [GammaKernel(graph, name, term, logged, factors) for term in graph.children(name)]
    except Unproved:
        for other in () if logged else (other for system in draft.systems for other in system.layout.names):
            with contextlib.suppress(Unproved):
                return [Interweaving(graph, name, graph.terms[other])]
        raise


def log_kernel(sums: Statistics, log: Array) -> Array:
    return sums[0.0] * log - sum(rate * jnp.exp(q * log) for q, rate in sums.items() if q)  # type: ignore[operator]


@dataclasses.dataclass(frozen=True, eq=False)
class ScaleUpdate(NaturalUpdate):
    """An update that draws s^``exponent`` from a Gamma distribution, for all entries at once."""

    contributions: tuple[ScaleContribution, ...]
    exponent: float

    @property
    def logged(self) -> bool:
        return self.contributions[0].logged

    @property
    def interwoven(self) -> list[Interweaving]:
        return [part for part in self.contributions if isinstance(part, Interweaving)]

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *(part.term.name for part in self.interwoven)

    @property
    def reason(self) -> str:
        if self.interwoven:
            return f"it only multiplies {self.names[1]}, so it is interwoven: drawn with their product held fixed"
        return f"its powers scale {', '.join(map(str, self.children))}" if self.children else "it has no child"

    def _log(self, value: Array) -> Array:
        return value if self.logged else jnp.log(value)

    def _log_scale_statistics(self, keys: Array, targets: Targets, states: Values) -> Statistics:
        """The statistics of log s in each chain, given mixing precisions drawn with a key for each contribution."""
        precisions = {
            part.term.name: draw_precision(keys[index], part.term, *each_chain(part.mixing, targets, states))
            for index, part in enumerate(self.contributions)
            if part.mixed
        }
        sums = each_chain(self.statistics, targets, states, precisions)
        # On the log scale, the Jacobian adds 1 to A.
        sums[0.0] += not self.logged
        return sums

    def _draw_log(self, key: Array, shape: Array, sums: Statistics) -> Array:
        return (variates.log_gamma(key, shape) - jnp.log(sums[self.exponent])) / self.exponent

    def _moved_to(self, values: Values, new: Array) -> Values:
        """The block's values once the scale is ``new``."""
        others = {p.term.name: p.rescaled(values[p.term.name], new / values[self.name]) for p in self.interwoven}
        return {self.name: new, **others}

    def reachable(self, point: Point, values: Values) -> Values:
        return self._moved_to(point.inputs, values[self.name])

    def _log_prior(self, point: Point) -> Any:
        """The part of the log density that is not among the contributions."""
        return 0.0

    def log_ratio(self, point: Point, values: Values) -> Array:
        sums = self.statistics(point)

        def log_density(point: Point) -> Array:
            log = self._log(point.inputs[self.name]).ravel()
            total = jnp.sum(log_kernel(sums, log) + self._log_prior(point))
            total += sum(excess_over_gaussian(c.term, *c.mixing(point)) for c in self.contributions if c.mixed)
            return total + sum(part.log_jacobian(log) for part in self.interwoven)

        return log_density(point.replace(values)) - log_density(point)

    def schedule(self, target: Target) -> Schedule:
        local = any(
            part.size > 1 and not part.is_prior and part.term.log_prob.size == part.size and part.exponent < 0
            for part in self.contributions
        )
        return (LOCAL_SCHEDULE if local else Schedule(num_warmup=100))._replace(work=super().schedule(target).work)
