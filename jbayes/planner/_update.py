"""What every update that the planner derives has in common."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import jax

from jbayes.mcmc._kernel import Info, Kernel, Targets
from jbayes.models import Target
from jbayes.models._program import Values
from jbayes.planner._nodes import Point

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


class Update(Kernel):
    """A block of a sweep that works on a graph, for all chains at once. By default its state is its own values."""

    @abc.abstractmethod
    def step_all(self, key: Array, targets: Targets, states: Any, tuning: Any) -> tuple[Any, Info]: ...

    @abc.abstractmethod
    def log_ratio(self, point: Point, values: Values) -> Array:
        """log p(values | rest) - log p(point | rest), by the same statistics that a step uses.

        The planner compares it with the joint density, as a guard on its proofs.
        """

    def step(self, key: Array, target: Target, state: Any, tuning: Any) -> tuple[Any, Info]:
        one_chain = jax.tree.map(lambda leaf: leaf[..., None], state)
        return jax.tree.map(lambda leaf: leaf[..., 0], self.step_all(key, Targets(target), one_chain, tuning))


def each_chain(function: Callable[..., T], targets: Targets, values: Values, *arguments: Any) -> T:
    """``function(point, *arguments)`` for each chain, where ``values`` are the block's own."""
    return targets.map(lambda target, own, *rest: function(Point({**target.data, **own}), *rest), values, *arguments)
