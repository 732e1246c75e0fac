"""The interface of kernels and of their adaptation.

Wherever arrays hold all chains, the chains are on the last axis, which lets a CPU vectorise across them.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._backend import fills_vectors, vmap_last
from jbayes._core import variates
from jbayes._core.records import record
from jbayes.models import Target, Values, observe

if TYPE_CHECKING:
    from jaxtyping import Array

T = TypeVar("T")
HmcMap = Callable[[Any, tuple[str, ...]], "Kernel"]
_ARRAYS = (np.ndarray, np.floating, jax.Array)


class Info(NamedTuple):
    """What one step did: the fraction of its proposals that it accepted, and how many had no defined density.

    ``parts`` holds the same for each block of a sweep. ``divergent`` counts trajectories whose energy blew up.
    """

    accepted: Any = 1.0
    undefined: Any = 0
    parts: tuple[Info, ...] = ()
    divergent: Any = 0


class Schedule(NamedTuple):
    """The defaults that suit a kernel.

    ``work`` is how many numbers one step of one chain works through, if not as many as the target's variables hold.
    A kernel that ``finds_mode`` takes each chain to one as it starts.
    """

    num_warmup: int = 1000
    thin: int = 1
    work: int | None = None
    finds_mode: bool = False


@record
class Targets:
    """The target of each chain: one that all share, conditioned further on values that differ by chain."""

    shared: Target
    given: dict[str, Any] = dataclasses.field(default_factory=dict)

    def map(self, function: Callable[..., T], *arguments: Any) -> T:
        """``function(target, *arguments)`` for each chain."""
        return jax.vmap(lambda given, *rest: function(observe(self.shared, given), *rest), -1, -1)(
            self.given, *arguments
        )

    def evaluate(self, function: Callable[[Target, Array], T], position: Array) -> T:
        """:meth:`map` of a density or its gradient, which takes longer to trace and runs up to three times as fast."""
        if not fills_vectors(position.shape[-1]):
            return self.map(function, position)
        return vmap_last(lambda given, own: function(observe(self.shared, given), own), self.given, position)


class Adaptation:
    """How a kernel's tuning is learned during warm-up. This one learns nothing.

    Warm-up is cut into windows. The statistics that ``update`` returns are summed over a window's steps and over all
    shards of chains, wherever they run, and handed to ``retune``. After the last window the tuning is frozen.
    """

    def init(self, target: Target, state: Any, num_chains: int) -> Any:
        """The first tuning for ``num_chains`` chains, given one chain's state."""
        return None

    def update(self, tuning: Any, states: Any, info: Info, progress: Array) -> tuple[Any, Any]:
        """After each step: the tuning, and statistics summed over these chains. ``progress`` goes from 0 to 1."""
        return tuning, None

    def retune(self, tuning: Any, statistics: Any, last: Array) -> Any:
        """After each window: the tuning for the next, which must be the same for all chains if this was the last."""
        return tuning


class Kernel(abc.ABC):
    """A Markov transition that leaves its target's distribution unchanged. Write ``step`` for one chain.

    Every subclass is a pytree: its array attributes are arguments of the compiled program, and its other attributes,
    which must be hashable, are constants. Inside a Gibbs sweep the target is the block's conditional distribution.

    >>> class Flip(jb.mcmc.Kernel):
    ...     def step(self, key, target, state, tuning):
    ...         flipped = {"x": -state["x"]}
    ...         odds = target.log_density(flipped) - target.log_density(state)
    ...         accept = jax.random.uniform(key) < jax.nn.sigmoid(odds)
    ...         return {"x": jnp.where(accept, flipped["x"], state["x"])}, jb.mcmc.Info(accept)
    """

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, _flatten, lambda structure, arrays: _unflatten(cls, structure, arrays))

    def prepare(self, target: Target) -> Kernel:
        """This kernel, holding whatever it computes from the data once for a run. It sees the whole target."""
        return self

    def _sees(self, target: Target) -> Target:
        """What the steps get of the target. Data that ``prepare`` has summarised for good can stay where they are."""
        return target

    def _map_hmc(self, function: HmcMap, names: tuple[str, ...]) -> Kernel:
        """This kernel of the variables ``names``, with ``function(block, its names)`` in place of each HMC block."""
        return self

    def init(self, target: Target, values: Values) -> Any:
        """The state of a chain at these values of the latent variables. By default, the values themselves."""
        return values

    @abc.abstractmethod
    def step(self, key: Array, target: Target, state: Any, tuning: Any) -> tuple[Any, Info]:
        """One transition of one chain."""

    def values(self, target: Target, state: Any) -> Values:
        """The latent variables in a state."""
        return state

    def step_all(self, key: Array, targets: Targets, states: Any, tuning: Any) -> tuple[Any, Info]:
        """One transition of all chains. Override it where that can be done faster than chain by chain."""
        keys = variates.split(key, jax.tree.leaves(states)[0].shape[-1])
        return targets.map(lambda target, key, state: self.step(key, target, state, tuning), keys, states)

    @property
    def adaptation(self) -> Adaptation:
        return Adaptation()

    def schedule(self, target: Target) -> Schedule:
        return Schedule()


def _flatten(kernel: Kernel) -> tuple[list[Any], Any]:
    attributes = dict(vars(kernel))
    # JAX also fills the slots of arrays with placeholders of its own, so a rebuilt kernel remembers which they are.
    known_structure, known_slots = attributes.pop("_layout", (None, ()))
    leaves, structure = jax.tree.flatten(attributes)
    empty = {index for index, slot in enumerate(known_slots) if not slot and known_structure == structure}
    slots = tuple(() if index in empty or isinstance(x, _ARRAYS) else (x,) for index, x in enumerate(leaves))
    return [leaf for leaf, slot in zip(leaves, slots, strict=True) if not slot], (structure, slots)


def _unflatten(cls: type[Kernel], layout: Any, arrays: Any) -> Kernel:
    (structure, slots), rest = layout, iter(arrays)
    kernel, leaves = object.__new__(cls), [slot[0] if slot else next(rest) for slot in slots]
    vars(kernel).update(jax.tree.unflatten(structure, leaves), _layout=layout)
    return kernel


class VectorizedKernel(Kernel):
    """A kernel that is written for all chains at once, and steps one chain as the only one of many."""

    def step(self, key: Array, target: Target, state: Any, tuning: Any) -> tuple[Any, Info]:
        states, info = self.step_all(key, Targets(target), jax.tree.map(lambda leaf: leaf[..., None], state), tuning)
        return jax.tree.map(lambda leaf: leaf[..., 0] if jnp.ndim(leaf) else leaf, (states, info))

    @abc.abstractmethod
    def step_all(self, key: Array, targets: Targets, states: Any, tuning: Any) -> tuple[Any, Info]:
        """One transition of all chains."""
