"""The best update for one discrete variable."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import lax

from jbayes._core import variates
from jbayes.mcmc import Info, Schedule, Targets, states_of
from jbayes.models import Target, Values
from jbayes.planner._analysis.graph import Graph, Term
from jbayes.planner._analysis.locality import Locality
from jbayes.planner._analysis.nodes import Node, Point, ancestry
from jbayes.planner._updates.base import Block, Update, each_chain
from jbayes.planner._updates.forward_backward import Links, Paths, time_axis
from jbayes.planner._updates.integer_walk import Walk, WalkInTurn
from jbayes.planner._updates.potentials import Potentials, add_logs, at_states, pick, usable

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# A walk finds its way among more counts than this sooner than they are all tried.
_MOST_COUNTS = 32
# Other ordered states may have several modes, and are enumerated up to this many numbers for each chain and sweep.
_MOST_WORK = 2**20
_COUNTS = (dist.BinomialProbs, dist.BinomialLogits, dist.BetaBinomial)
_UNORDERED = (dist.CategoricalProbs, dist.CategoricalLogits)
_OPERATIONS = {
    "dot_general": "a matrix product",
    "reduce_sum": "a sum",
    "cumsum": "a running sum",
    "gather": "an index",
    "scatter-add": "a sum by index",
    "scan": "a scan that carries its state from step to step",
    "while": "a loop",
}


@functools.lru_cache(maxsize=256)
def discrete_block(graph: Graph, name: str) -> Block:
    """Enumeration where the states are few and Metropolis where not, of as many entries at once as can be proved."""
    terms, variable = graph.touching([name]), graph.variables[name]
    logs = tuple(term.log_prob for term in terms)
    inputs = (node for node in ancestry(logs, lambda node: name in node.depends) if node.op == "input")
    unused = Node("input", variable.shape, jax.dtypes.canonicalize_dtype(int), frozenset([name]), name)
    locality = Locality(name, next(inputs, unused))
    joining = [term for term in terms if not locality[term.log_prob].is_single]
    apart = "it has one entry" if variable.size == 1 else "its entries are independent given the rest"

    def block(kernel: Update, update: str, reason: str) -> Block:
        return Block((name,), kernel, update, reason)

    support = graph.terms[name].support
    if graph.terms[name].kind in (dist.MultinomialProbs, dist.MultinomialLogits, dist.DirichletMultinomial):
        return block(WalkInTurn(locality, logs, True), "integer walk in pairs", "its counts have a fixed sum")
    states = states_of(dataclasses.replace(variable, support=support))
    if states is None or _are_too_many(states, graph.terms[name], max(node.size for node in logs)):
        why = (
            "it has no fixed, finite set of values" if states is None else f"{len(states):,} states are too many to try"
        )
        if joining:
            reason = f"{why}, and {_obstacle(locality, joining)}"
            return block(WalkInTurn(locality, logs, False), "integer walk, entry by entry", reason)
        return block(Walk(locality, logs), "integer walk", f"{why}, and {apart}")

    count, pairs = f"it has {len(states):,} states", [term.log_prob for term in joining]
    if not joining:
        return block(Labels(name, Potentials(locality, logs, states)), "enumeration", f"{count}, and {apart}")
    if (axis := time_axis(locality, pairs)) is not None and (links := Links(locality, pairs, states, axis)).work <= (
        _MOST_WORK * len(states)
    ):
        kernel = Paths(name, Potentials(locality, [node for node in logs if node not in pairs], states), links)
        along = f" along axis {axis}" if len(variable.shape) > 1 else ""
        return block(kernel, "forward filtering, backward sampling", f"{count}, and forms a Markov chain{along}")
    return block(
        LabelsInTurn(name, logs, states), "enumeration, entry by entry", f"{count}, but {_obstacle(locality, joining)}"
    )


def _are_too_many(states: range, prior: Term, size: int) -> bool:
    if len(states) <= _MOST_COUNTS or prior.kind in _UNORDERED:
        return False
    return prior.kind in _COUNTS or len(states) * size > _MOST_WORK


def _obstacle(locality: Locality, joining: list[Term]) -> str:
    """Why the entries were not proved to be independent, or a chain."""
    term = next((term for term in joining if time_axis(locality, [term.log_prob]) is None), joining[-1])
    if not locality[term.log_prob].is_wide:
        return f"{term.name} joins its entries in pairs" + (
            " that form no chain" if time_axis(locality, [term.log_prob for term in joining]) is None else ""
        )
    op = locality.first_to_mix(term.log_prob, wide=True).op
    return f"{term.name} may depend on three or more of its entries at once, through {_OPERATIONS.get(op, repr(op))}"


@dataclasses.dataclass(frozen=True, eq=False)
class Labels(Update):
    """An exact draw of all entries at once, each from its own weights."""

    name: str
    potentials: Potentials

    def step_all(self, key: Array, targets: Targets, states: Values, tuning: None) -> tuple[Values, Info]:
        old, logs = states[self.name], each_chain(self.potentials, targets, states)
        chosen, possible = pick(variates.uniform(key, logs.shape[1:]), usable(logs))
        new = jnp.where(possible.reshape(old.shape), chosen.reshape(old.shape) + self.potentials.states.start, old)
        return {self.name: new.astype(old.dtype)}, Info()

    def log_ratio(self, point: Point, values: Values) -> Array:
        logs, states = self.potentials(point), self.potentials.states
        new, old = (at_states(logs, states, jnp.ravel(given[self.name])) for given in (values, point.inputs))
        return jnp.sum(new - old)

    def schedule(self, target: Target) -> Schedule:
        return Schedule(num_warmup=200, work=self.potentials.work)


@dataclasses.dataclass(frozen=True, eq=False)
class LabelsInTurn(Update):
    """An exact draw of each entry in turn, from the terms that touch the variable."""

    name: str
    terms: tuple[Node, ...]
    states: range

    def _log(self, point: Point) -> Float[Array, ""]:
        return usable(add_logs(point[term].sum().astype(float) for term in self.terms))

    def step_all(self, key: Array, targets: Targets, states: Values, tuning: None) -> tuple[Values, Info]:
        old, lowest, count = states[self.name], self.states.start, len(self.states)
        flat = old.reshape(-1, old.shape[-1])
        uniforms = variates.uniform(key, flat.shape)

        def log_at(entries: Array) -> Array:
            return each_chain(self._log, targets, {self.name: entries.reshape(old.shape)})

        def visit(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            entries, log = carry
            # States are counted round from the present one, whose weight is known.
            values = lowest + (entries[index] - lowest + jnp.arange(count, dtype=flat.dtype)[:, None]) % count
            others = lax.map(lambda value: log_at(entries.at[index].set(value)), values[1:])
            logs = jnp.concatenate([log[None], others])
            chosen = pick(uniforms[index], logs)[0][None]
            value, log = (jnp.take_along_axis(array, chosen, 0)[0] for array in (values, logs))
            return entries.at[index].set(value), log

        return {self.name: lax.fori_loop(0, len(flat), visit, (flat, log_at(flat)))[0].reshape(old.shape)}, Info()

    def log_ratio(self, point: Point, values: Values) -> Array:
        return self._log(point.replace(values)) - self._log(point)

    def schedule(self, target: Target) -> Schedule:
        return Schedule(num_warmup=300, work=max(target.variables[self.name].size, *(t.size for t in self.terms)))
