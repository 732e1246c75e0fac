"""What every update that the planner derives has in common."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, TypeVar

from jbayes.mcmc import Kernel, Targets, VectorizedKernel
from jbayes.models import Target, Values
from jbayes.planner._analysis.nodes import Point

if TYPE_CHECKING:
    from jaxtyping import Array

T = TypeVar("T")


class Unproved(Exception):
    """An update's conditions could not be proved. The message says why, for the plan to print."""


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """One step of a plan: the variables that it updates, its kernel, what that does and why it was chosen."""

    names: tuple[str, ...]
    kernel: Kernel
    update: str
    reason: str


class Update(VectorizedKernel):
    """A block of a sweep that works on a graph, for all chains at once. By default its state is its own values."""

    def prepare(self, target: Target) -> Kernel:
        return self.summarized(functools.cache(lambda source: source.summarize(target.data)))

    def summarized(self, summary_of: Callable[[Any], Any]) -> Self:
        """This update, holding the summaries of the data that it needs. The blocks of a plan share them."""
        return self

    def reachable(self, point: Point, values: Values) -> Values:
        """Values that a step from ``point`` could give, made from any others."""
        return values

    @abc.abstractmethod
    def log_ratio(self, point: Point, values: Values) -> Array:
        """log p(values | rest) - log p(point | rest), by the same statistics that a step uses.

        The planner compares it with the joint density, as a guard on its proofs.
        """


def each_chain(function: Callable[..., T], targets: Targets, values: Values, *arguments: Any) -> T:
    """``function(point, *arguments)`` for each chain, where ``values`` are the block's own."""
    return targets.map(lambda target, own, *rest: function(Point({**target.data, **own}), *rest), values, *arguments)
