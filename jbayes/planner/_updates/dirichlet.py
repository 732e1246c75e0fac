"""Exact draws of probabilities: Beta and Dirichlet priors with counted children."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from jbayes.mcmc import Info, Targets, accept_finite
from jbayes.models import Values
from jbayes.models.distributions import draw
from jbayes.planner._analysis.graph import Graph, Term
from jbayes.planner._analysis.indexing import Owners
from jbayes.planner._analysis.nodes import Point, literal
from jbayes.planner._updates.base import Block, Unproved, each_chain
from jbayes.planner._updates.natural_parameters import FromShares, Share, Statistics, require_plain_prior
from jbayes.planner._updates.scale_mixtures import kept

if TYPE_CHECKING:
    from jaxtyping import Array

_TRIALS = (dist.BernoulliProbs, dist.BinomialProbs, dist.GeometricProbs)
_CATEGORIES = (dist.CategoricalProbs, dist.MultinomialProbs)


def has_proportion_prior(term: Term) -> bool:
    if term.kind is dist.Uniform:
        return (literal(term.nodes["low"]), literal(term.nodes["high"])) == (0, 1)
    return term.kind in (dist.Beta, dist.Dirichlet)


def proportion_block(graph: Graph, name: str) -> Block:
    prior = require_plain_prior(graph, name)
    simplex = prior.kind is dist.Dirichlet
    shares = [_Counts(graph, name, term, _CATEGORIES if simplex else _TRIALS) for term in graph.children(name)]
    kernel = Proportions(name, (_Prior(graph, name, prior), *shares), simplex)
    reason = (
        f"it is the probability of {', '.join(str(share.term) for share in shares)}" if shares else "it has no child"
    )
    return Block((name,), kernel, f"exact {'Dirichlet' if simplex else 'Beta'} draw", reason)


class _Prior(Share):
    def statistics(self, point: Point, summary: None, precision: Any) -> Statistics:
        if self.term.kind is dist.Uniform:
            return {"hits": jnp.ones(self.size), "misses": jnp.ones(self.size)}
        roles = {"concentration": "hits", "concentration1": "hits", "concentration0": "misses"}
        return {key: point[self.term.nodes[role]].ravel() for role, key in roles.items() if role in self.term.nodes}


class _Counts(Share):
    def __init__(self, graph: Graph, name: str, term: Term, kinds: tuple[type, ...]) -> None:
        super().__init__(graph, name, term)
        if term.kind not in kinds or not term.nodes:
            raise Unproved(f"{term} is not conjugate to {graph.terms[name]}")
        if not self.prove_power("probs").bare:
            raise Unproved(f"the probs of {term.name} are not just entries of {name}")

    def statistics(self, point: Point, summary: None, precision: Any) -> Statistics:
        term, found = self.term, self.owners(point)
        value = point[term.nodes["value"]]
        if term.kind is dist.CategoricalProbs:
            index = jnp.arange(self.node.size) % self.size if found.index is None else found.index
            chosen = jnp.take_along_axis(index.reshape(self.node.shape), value[..., None], -1, mode="clip")
            found, counts = Owners(chosen.ravel(), self.size), {"hits": jnp.ones(value.shape)}
        elif term.kind is dist.MultinomialProbs:
            counts = {"hits": value}
        elif term.kind is dist.GeometricProbs:
            counts = {"hits": jnp.ones(value.shape), "misses": value}
        else:
            trials = point[term.nodes["total_count"]] if term.kind is dist.BinomialProbs else 1
            counts = {"hits": value, "misses": trials - value}
        return {key: found.sum(kept(term, point, count).astype(float).ravel()) for key, count in counts.items()}


@dataclasses.dataclass(frozen=True, eq=False)
class Proportions(FromShares):
    simplex: bool

    def step_all(self, key: Array, targets: Targets, states: Values, tuning: None) -> tuple[Values, Info]:
        old = states[self.name]
        sums = each_chain(self.statistics, targets, states)
        first = {key: jnp.moveaxis(value.reshape(old.shape), -1, 0) for key, value in sums.items()}
        if self.simplex:
            conditional = dist.Dirichlet(first["hits"], validate_args=False)
        else:
            conditional = dist.Beta(first["hits"], first["misses"], validate_args=False)
        new = jnp.moveaxis(draw(key, conditional, first["hits"].shape), 0, -1)
        return accept_finite({self.name: old}, {self.name: new})

    def log_ratio(self, point: Point, values: Values) -> Array:
        sums = self.statistics(point)
        new, old = jax.tree.map(jnp.ravel, (values[self.name], point.inputs[self.name]))
        misses = 0 if self.simplex else (sums["misses"] - 1) * (jnp.log1p(-new) - jnp.log1p(-old))
        return jnp.sum((sums["hits"] - 1) * (jnp.log(new) - jnp.log(old)) + misses)
