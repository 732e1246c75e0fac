"""What every update that the planner derives has in common."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from jbayes._core.records import record, static
from jbayes.mcmc import Kernel, Targets, VectorizedKernel
from jbayes.models import Target, Values
from jbayes.planner._analysis.nodes import Point

if TYPE_CHECKING:
    from jaxtyping import Array

T = TypeVar("T")
K = TypeVar("K", bound=Kernel)


class Update(VectorizedKernel):
    """A block of a sweep that works on a graph, for all chains at once. By default its state is its own values."""

    @property
    @abc.abstractmethod
    def names(self) -> tuple[str, ...]:
        """The variables that it updates."""

    @property
    @abc.abstractmethod
    def description(self) -> str:
        """What it does, as a plan prints it."""

    @property
    @abc.abstractmethod
    def reason(self) -> str:
        """What was proved that allows it, in the user's names."""

    @abc.abstractmethod
    def log_ratio(self, point: Point, values: Values) -> Array:
        """log p(values | rest) - log p(point | rest), by the same statistics that a step uses.

        The planner compares it with the joint density, as a guard on its proofs.
        """

    @property
    def may_round_badly(self) -> bool:
        """Whether it does on some data, for which ``log_ratio`` is NaN. The guard then checks each target anew."""
        return False

    def prepare(self, target: Target) -> Kernel:
        return summarized([self], target)[0]

    def summarized(self, summary_of: Callable[[Any], Any]) -> Self:
        """This update, holding the summaries of the data that it needs. The blocks of a plan share them."""
        return self

    def reachable(self, point: Point, values: Values) -> Values:
        """Values that a step from ``point`` could give, made from any others."""
        return values


class ExactDraw(Update):
    """A draw from a full conditional whose normaliser is known, so that the evidence can integrate the block out.

    At any value b of the block, ∫ p db = p(b) / p(b | rest), as in Chib (1995). So the model's own terms are evaluated
    at a ``typical`` b, and the ``excess`` is added to them. Where it ``replaces`` a prior's term, the excess holds that
    too, in a form that does not cancel under a strong prior.
    """

    @property
    def is_integrable(self) -> bool:
        """False if the draw rests on auxiliary variables."""
        return True

    @property
    def replaces(self) -> tuple[str, ...]:
        return ()

    @abc.abstractmethod
    def typical(self, point: Point) -> Values:
        """Values of high conditional density, which do not depend on the block's own at ``point``."""

    @abc.abstractmethod
    def excess(self, point: Point) -> Array:
        """-log p(b | rest), plus the log densities that it replaces."""


@record
class Block:
    """One step of a plan: the variables that it updates, its kernel, what that does and why it was chosen."""

    names: tuple[str, ...] = static()
    kernel: Kernel = dataclasses.field()
    update: str = static()
    reason: str = static()

    @classmethod
    def of(cls, update: Update) -> Self:
        return cls(update.names, update, update.description, update.reason)


def summarized(kernels: Sequence[K], target: Target) -> tuple[K, ...]:
    """The kernels with the summaries of the data that the updates among them need, each computed once."""
    summary_of = functools.cache(lambda source: source.summarize(target.data))
    return tuple(kernel.summarized(summary_of) if isinstance(kernel, Update) else kernel for kernel in kernels)


def each_chain(function: Callable[..., T], targets: Targets, values: Values, *arguments: Any) -> T:
    """``function(point, *arguments)`` for each chain, where ``values`` are the block's own."""
    return targets.map(lambda target, own, *rest: function(Point({**target.data, **own}), *rest), values, *arguments)
