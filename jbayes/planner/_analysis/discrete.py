"""What is known of a discrete variable: its states, and which of its entries the terms of the density join."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
import numpyro.distributions as dist

from jbayes.mcmc import states_of
from jbayes.planner._analysis.graph import Graph, Term
from jbayes.planner._analysis.locality import Locality
from jbayes.planner._analysis.nodes import Node, ancestry

# A walk finds its way among more counts than this sooner than they are all tried.
_MOST_COUNTS = 32
# Other ordered states may have several modes, and are enumerated up to this many numbers for each chain and sweep.
MOST_WORK = 2**20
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


class Discrete:
    """``logs`` are the log densities that change with the variable, and the ``joining`` terms couple its entries."""

    def __init__(self, graph: Graph, name: str) -> None:
        terms, variable = graph.touching([name]), graph.variables[name]
        self.name, self.shape, self.size, self.prior = name, variable.shape, variable.size, graph.terms[name]
        self.states = states_of(dataclasses.replace(variable, support=self.prior.support))
        self.logs = tuple(term.log_prob for term in terms)
        inputs = (node for node in ancestry(self.logs, lambda node: name in node.depends) if node.op == "input")
        unused = Node("input", variable.shape, jax.dtypes.canonicalize_dtype(int), frozenset([name]), name)
        self.locality = Locality(name, next(inputs, unused))
        self.joining = [term for term in terms if not self.locality[term.log_prob].is_single]
        self.largest = max(self.size, *(node.size for node in self.logs))

    @property
    def few_states(self) -> range:
        """The states, or none if they are not worth enumerating."""
        states = self.states or range(0)
        if len(states) <= _MOST_COUNTS or self.prior.kind in _UNORDERED:
            return states
        too_many = self.prior.kind in _COUNTS or len(states) * max(node.size for node in self.logs) > MOST_WORK
        return range(0) if too_many else states

    def time_axis(self, terms: Sequence[Term]) -> int | None:
        """The axis along which the entries that these terms join are neighbours, if there is one."""
        reaches = [self.locality[term.log_prob] for term in terms]
        if not reaches or any(reach.is_wide or reach.high.max() >= self.size for reach in reaches):
            return None
        pairs = np.concatenate([np.stack(reach)[:, reach.low < reach.high] for reach in reaches], axis=1)
        gaps = np.diff(np.unravel_index(pairs, self.shape), axis=1)[:, 0]
        axes = np.flatnonzero(gaps.any(1))
        return int(axes[0]) if len(axes) == 1 and np.all(gaps[axes[0]] == 1) else None

    @property
    def dependence(self) -> str:
        """In words, that the entries are independent, or why they were not proved to be, nor to be a chain."""
        if not self.joining:
            return "it has one entry" if self.size == 1 else "its entries are independent given the rest"
        term = next((term for term in self.joining if self.time_axis([term]) is None), self.joining[-1])
        if not self.locality[term.log_prob].is_wide:
            chain = " that form no chain" if self.time_axis(self.joining) is None else ""
            return f"{term.name} joins its entries in pairs{chain}"
        op = self.locality.first_to_mix(term.log_prob).op
        through = _OPERATIONS.get(op, repr(op))
        return f"{term.name} may depend on three or more of its entries at once, through {through}"


discrete_facts = functools.lru_cache(maxsize=256)(Discrete)


def has_few_states(graph: Graph, name: str) -> bool:
    return graph.variables[name].discrete and bool(discrete_facts(graph, name).few_states)


def is_separable(graph: Graph, name: str) -> bool:
    """Whether a variable is discrete, with entries that are independent given the rest."""
    return graph.variables[name].discrete and not discrete_facts(graph, name).joining


def is_enumerable(graph: Graph, name: str) -> bool:
    return is_separable(graph, name) and has_few_states(graph, name)


def has_fixed_sum(graph: Graph, name: str) -> bool:
    return graph.terms[name].kind in (dist.MultinomialProbs, dist.MultinomialLogits, dist.DirichletMultinomial)
