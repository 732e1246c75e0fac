"""Exact draws of probabilities: Beta and Dirichlet priors with counted children."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from jbayes._core import variates
from jbayes.conjugate import Family, dirichlet_evidence
from jbayes.mcmc import Info, Targets, accept_finite
from jbayes.models import Values
from jbayes.planner._analysis.indexing import Owners
from jbayes.planner._analysis.nodes import Point
from jbayes.planner._updates.base import each_chain
from jbayes.planner._updates.natural_parameters import ConjugateDraw, Statistics, Tabled
from jbayes.planner._updates.scale_mixtures import kept

if TYPE_CHECKING:
    from jaxtyping import Array, Float


class _Counts(Tabled):
    """Under the key 0, the hits of each entry. For a Beta prior, the misses are under the key 1."""

    def statistics(self, point: Point, summary: None, precision: Any) -> Statistics:
        term, node, value, found = self.term, self.proof.node, self.term.nodes["value"], self.owners(point)
        if term.kind is dist.CategoricalProbs:
            index = jnp.arange(node.size) % self.size if found.index is None else found.index
            chosen = jnp.take_along_axis(index.reshape(node.shape), point[value][..., None], -1, mode="clip")
            found = Owners(chosen.ravel(), self.size)
        counts = (jnp.broadcast_to(count, value.shape) for count in self.proof.statistics(point))
        return {key: found.sum(kept(term, point, count).astype(float).ravel()) for key, count in enumerate(counts)}


@dataclasses.dataclass(frozen=True, eq=False)
class DirichletDraw(ConjugateDraw):
    """p ~ Dirichlet(concentration + counts). A Beta distribution is that of hits and misses."""

    contribution = _Counts

    @property
    def reason(self) -> str:
        return f"it is the probability of {', '.join(map(str, self.children))}" if self.children else "it has no child"

    def step_all(self, key: Array, targets: Targets, states: Values, tuning: None) -> tuple[Values, Info]:
        old, sums = states[self.name], each_chain(self.statistics, targets, states)
        counts = [sums[side].reshape(old.shape) for side in range(len(sums))]
        if self.family is Family.BETA:
            new = variates.beta(key, counts[0], counts[1], old.shape)
        else:
            new = jnp.moveaxis(variates.dirichlet(key, jnp.moveaxis(counts[0], -1, 0)), 0, -1)
        return accept_finite({self.name: old}, {self.name: new})

    def _rows(self, hits: Array, misses: Any = None) -> Float[Array, "vector category"]:
        """A row for each probability vector."""
        return jnp.stack([hits, misses], -1) if self.family is Family.BETA else hits.reshape(-1, self.shape[-1])

    def _logs(self, values: Values) -> Float[Array, "vector category"]:
        p = jnp.ravel(values[self.name])
        return self._rows(jnp.log(p), jnp.log1p(-p))

    def log_ratio(self, point: Point, values: Values) -> Array:
        counts = self._rows(*self.statistics(point).values())
        return jnp.sum((counts - 1) * (self._logs(values) - self._logs(point.inputs)))

    @property
    def replaces(self) -> tuple[str, ...]:
        return self.names

    def typical(self, point: Point) -> Values:
        total = 1 + self._rows(*self.prior_and_likelihood(point)[1].values())
        mean = total / total.sum(-1, keepdims=True)
        return {self.name: (mean[:, 0] if self.family is Family.BETA else mean).reshape(self.shape)}

    def excess(self, point: Point) -> Array:
        concentration, counts = (self._rows(*sums.values()) for sums in self.prior_and_likelihood(point))
        return jax.vmap(dirichlet_evidence)(concentration, counts).sum() - jnp.sum(counts * self._logs(point.inputs))
