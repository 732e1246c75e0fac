"""Conditionals whose natural parameters are sums, to which each term adds its share."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, Self

import jax

from jbayes.mcmc import Schedule
from jbayes.models import Target, Values
from jbayes.planner._analysis.graph import Graph, Term
from jbayes.planner._analysis.indexing import Owners, owners
from jbayes.planner._analysis.nodes import Point
from jbayes.planner._analysis.powers import Power, power_of
from jbayes.planner._updates.base import Unproved, Update

if TYPE_CHECKING:
    from jaxtyping import Array

Statistics = dict[Hashable, Any]


def require_plain_prior(graph: Graph, name: str) -> Term:
    """A variable's own term, if it has a constant support and does not feed on the variable."""
    if graph.variables[name].support is None:
        raise Unproved(f"{name} is masked, or its support depends on other values")
    if name in graph.terms[name].parents:
        raise Unproved(f"the entries of {name} depend on each other")
    return graph.terms[name]


class Share(abc.ABC):
    """What one term adds to the conditional of the variable ``name``, which has ``size`` entries."""

    # Whether the share needs the term's mixing precisions.
    mixed = False

    def __init__(self, graph: Graph, name: str, term: Term) -> None:
        self.name, self.size, self.term = name, graph.variables[name].size, term

    def prove_power(self, role: str, logged: bool = False) -> Power:
        """The form of the one parameter in which the variable may be."""
        if others := self.term.uses(self.name) - {role, *(["scale_tril"] if role.endswith("_matrix") else [])}:
            raise Unproved(f"{self.name} is in the {min(others)} of {self.term.name}")
        self.node = self.term.nodes[role]
        try:
            self.power = power_of(self.node, self.name, logged)
        except Unproved as error:
            raise Unproved(f"the {role} of {self.term.name} {error}") from None
        return self.power

    def owners(self, point: Point) -> Owners:
        return owners(self.node, self.power.route, self.name, self.size, point)

    @abc.abstractmethod
    def statistics(self, point: Point, summary: Any, precision: Any) -> Statistics:
        """The share, which does not depend on the variable's value at ``point``."""

    @property
    def is_constant(self) -> bool:
        return not self.mixed and self.term.log_prob.depends <= {self.name}

    @property
    def source(self) -> Any:
        """What summarises the data for this share."""
        return self

    def summarize(self, data: Values) -> Statistics | None:
        return _constant_statistics(self, data) if self.is_constant and self.term.name != self.name else None

    @property
    def work(self) -> int:
        return self.size if self.is_constant else self.term.nodes["value"].size


@functools.partial(jax.jit, static_argnums=0)
def _constant_statistics(share: Share, data: Values) -> Statistics:
    return share.statistics(Point(data), None, 1.0)


def _add(parts: Iterable[Statistics]) -> Statistics:
    total: Statistics = {}
    for part in parts:
        total.update({key: total[key] + value if key in total else value for key, value in part.items()})
    return total


@dataclasses.dataclass(frozen=True, eq=False)
class FromShares(Update):
    """An update of one variable. Shares that no other variable changes are computed once."""

    name: str
    shares: tuple[Share, ...]
    summaries: dict[str, Any] = dataclasses.field(default_factory=dict, kw_only=True)

    def summarized(self, summary_of: Callable[[Any], Any]) -> Self:
        return dataclasses.replace(self, summaries={s.term.name: summary_of(s.source) for s in self.shares})

    def statistics(self, point: Point, precisions: Values | None = None) -> Statistics:
        def one(share: Share) -> Statistics:
            summary = self.summaries.get(share.term.name)
            if summary is not None and share.source is share:
                return summary
            return share.statistics(point, summary, (precisions or {}).get(share.term.name, 1.0))

        return _add(map(one, self.shares))

    def schedule(self, target: Target) -> Schedule:
        return Schedule(num_warmup=100, work=sum(share.work for share in self.shares) or 1)


def all_entries(array: Array) -> Array:
    """For each chain, whether all entries are true."""
    return array.reshape(-1, array.shape[-1]).all(0)
