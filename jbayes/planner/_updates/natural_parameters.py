"""Conditionals in an exponential family, whose natural parameters are the sum of a contribution from each term."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jbayes.conjugate import Family
from jbayes.mcmc import Schedule
from jbayes.models import Target, Values
from jbayes.planner._analysis.conjugacy import prior_family, prove_conjugate, require_plain_prior
from jbayes.planner._analysis.graph import Graph, Term
from jbayes.planner._analysis.indexing import Owners, owners
from jbayes.planner._analysis.nodes import Point, Unproved
from jbayes.planner._updates.base import ExactDraw, Update
from jbayes.planner._updates.draft import Draft

Statistics = dict[Hashable, Any]


class Contribution(abc.ABC):
    """What one term adds to the natural parameters of the variable ``name``, which has ``size`` entries."""

    # Whether it needs the term's mixing precisions.
    mixed = False

    def __init__(self, graph: Graph, name: str, term: Term) -> None:
        self.name, self.term = name, term
        self.shape, self.size = graph.variables[name].shape, graph.variables[name].size

    @abc.abstractmethod
    def statistics(self, point: Point, summary: Any, precision: Any) -> Statistics:
        """The contribution, which does not depend on the variable's value at ``point``."""

    @property
    def is_prior(self) -> bool:
        return self.term.name == self.name

    @property
    def is_constant(self) -> bool:
        return not self.mixed and self.term.log_prob.depends <= {self.name}

    @property
    def source(self) -> Any:
        """What summarises the data for it."""
        return self

    def summarize(self, data: Values) -> Statistics | None:
        return _constant_statistics(self, data) if self.is_constant and not self.is_prior else None

    @property
    def work(self) -> int:
        return self.size if self.is_constant else self.term.nodes["value"].size


class Tabled(Contribution):
    """The contribution of a term that is proved to fit a row of the table of conjugate pairs."""

    def __init__(self, graph: Graph, name: str, term: Term, family: Family, logged: bool = False) -> None:
        super().__init__(graph, name, term)
        self.proof = prove_conjugate(term, name, family, logged)

    def owners(self, point: Point) -> Owners:
        return owners(self.proof.node, self.proof.power.route, self.name, self.size, point)


@functools.partial(jax.jit, static_argnums=0)
def _constant_statistics(contribution: Contribution, data: Values) -> Statistics:
    return contribution.statistics(Point(data), None, 1.0)


@dataclasses.dataclass(frozen=True, eq=False)
class NaturalUpdate(Update):
    """An update of one variable from its natural parameters. What no other variable changes is computed once."""

    name: str
    contributions: tuple[Contribution, ...]
    summaries: dict[str, Any] = dataclasses.field(default_factory=dict, kw_only=True)

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.contributions[0].shape

    @property
    def children(self) -> list[Term]:
        return [part.term for part in self.contributions if not part.is_prior]

    def summarized(self, summary_of: Callable[[Any], Any]) -> Self:
        return dataclasses.replace(self, summaries={c.term.name: summary_of(c.source) for c in self.contributions})

    def statistics(self, point: Point, precisions: Values | None = None) -> Statistics:
        return self._sum(self.contributions, point, precisions or {})

    def prior_and_likelihood(self, point: Point) -> tuple[Statistics, Statistics]:
        """What the prior gives, and what the children give, with zeros where either gives nothing."""
        sides = ([part for part in self.contributions if part.is_prior == side] for side in (True, False))
        prior, children = (self._sum(parts, point, {}) for parts in sides)
        zeros = jax.tree.map(jnp.zeros_like, prior | children)
        return zeros | prior, zeros | children

    def _sum(self, parts: Iterable[Contribution], point: Point, precisions: Values) -> Statistics:
        total: Statistics = {}
        for part in parts:
            own = self.summaries.get(part.term.name)
            if own is None or part.source is not part:
                own = part.statistics(point, own, precisions.get(part.term.name, 1.0))
            total |= {key: total[key] + value if key in total else value for key, value in own.items()}
        return total

    def schedule(self, target: Target) -> Schedule:
        return Schedule(num_warmup=100, work=sum(part.work for part in self.contributions) or 1)


@dataclasses.dataclass(frozen=True, eq=False)
class ConjugateDraw(NaturalUpdate, ExactDraw):
    """The draw of a variable whose children are all kernels of its prior's ``family``."""

    family: Family
    contribution: ClassVar[type[Tabled]]

    @classmethod
    def derive(cls, draft: Draft, name: str) -> Self:
        graph = draft.graph
        if (family := prior_family(graph, name)) is None:
            raise Unproved(f"{graph.terms[name]} is not conjugate")
        terms = require_plain_prior(graph, name), *graph.children(name)
        return cls(name, tuple(cls.contribution(graph, name, term, family) for term in terms), family)

    @property
    def description(self) -> str:
        return f"exact {self.family} draw"
