"""Gibbs sweeps: a kernel made of kernels."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._core import variates
from jbayes.errors import DataError, ModelError
from jbayes.mcmc._acceptance import choose
from jbayes.mcmc._kernel import Adaptation, HmcMap, Info, Kernel, Schedule, Targets, VectorizedKernel
from jbayes.mcmc._user_moves import conditional
from jbayes.models import Target, Values, observe, suggest

if TYPE_CHECKING:
    from jaxtyping import Array

Update = Kernel | Callable[..., Any]


def gibbs(blocks: Mapping[Any, Update], *, order: str = "systematic") -> Kernel:
    """A sweep that updates each block in turn, given the current values of the others.

    ``blocks`` maps a name, or a tuple of names, to any kernel or to a function for :func:`conditional`. Every latent
    variable must be in a block. With ``order="random"``, each sweep takes the blocks in a new random order.

    >>> model = jb.Model(a=dist.Normal(0.0, 1.0), b=lambda a: dist.Normal(a, 1.0))
    >>> kernel = jb.mcmc.gibbs({"a": jb.mcmc.random_walk(), "b": lambda a: dist.Normal(a, 1.0)})
    >>> round(float(jb.sample(jax.random.key(0), model.condition(), kernel=kernel)["b"].var()))
    2
    """
    if not isinstance(blocks, Mapping) or not blocks:
        raise ModelError('gibbs takes a dict of blocks, such as {"a": jb.mcmc.random_walk(), ("b", "c"): ...}.')
    names = tuple((name,) if isinstance(name, str) else tuple(name) for name in blocks)
    kernels = tuple(update if isinstance(update, Kernel) else conditional(update) for update in blocks.values())
    return Gibbs(names, kernels, is_random(order))


def is_random(order: str) -> bool:
    if order not in ("systematic", "random"):
        raise DataError(f'order must be "systematic" or "random", not {order!r}.')
    return order == "random"


class State(NamedTuple):
    """The values, and each block's state as its last update left it, which its adaptation reads."""

    values: Values
    blocks: tuple[Any, ...]


def _split(values: Values, names: tuple[str, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A block's own values, and the others."""
    return {name: values[name] for name in names}, {name: v for name, v in values.items() if name not in names}


@dataclasses.dataclass(frozen=True, eq=False)
class Gibbs(VectorizedKernel):
    names: tuple[tuple[str, ...], ...]
    kernels: tuple[Kernel, ...]
    random: bool

    def _check(self, target: Target) -> None:
        covered = [name for names in self.names for name in names]
        for name in covered:
            if name not in target.latent:
                raise ModelError(f"A block names {name!r}, which is not latent here. {suggest(name, target.latent)}")
        if missing := [name for name in target.latent if name not in covered]:
            raise ModelError(f"No block updates {', '.join(missing)}. Add one, or condition on a value.")

    def prepare(self, target: Target) -> Kernel:
        return dataclasses.replace(self, kernels=tuple(kernel.prepare(target) for kernel in self.kernels))

    def _map_hmc(self, function: HmcMap, names: tuple[str, ...]) -> Kernel:
        blocks = zip(self.kernels, self.names, strict=True)
        return dataclasses.replace(self, kernels=tuple(kernel._map_hmc(function, own) for kernel, own in blocks))

    def init(self, target: Target, values: Values) -> State:
        self._check(target)
        parts = (_split(values, names) for names in self.names)
        blocks = (
            kernel.init(observe(target, rest), own) for kernel, (own, rest) in zip(self.kernels, parts, strict=True)
        )
        return State(values, tuple(blocks))

    def values(self, target: Target, state: State) -> Values:
        return state.values

    def step_all(self, key: Array, targets: Targets, states: State, tuning: Any) -> tuple[State, Info]:
        count = len(self.kernels)
        keys = variates.split(key, count + 1)

        def update(index: int, carry: tuple[State, tuple[Info, ...]]) -> tuple[State, tuple[Info, ...]]:
            (values, blocks), infos = carry
            kernel, (own, rest) = self.kernels[index], _split(values, self.names[index])
            conditionals = Targets(targets.shared, {**targets.given, **rest})
            block, info = kernel.step_all(keys[index], conditionals, conditionals.map(kernel.init, own), tuning[index])
            # The way to a block's state and back may round, which would hide a chain that never moves.
            moved = choose(info.accepted > 0, conditionals.map(kernel.values, block), own)
            return State({**rest, **moved}, _replace(blocks, index, block)), _replace(infos, index, info)

        def sweep() -> tuple[State, tuple[Info, ...]]:
            return functools.reduce(
                lambda carry, index: update(index, carry), range(count), (states, (Info(),) * count)
            )

        if self.random:
            # Any order leaves the target unchanged, so one random order may serve all chains.
            blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(sweep)[1])
            order, branches = (
                jnp.argsort(variates.uniform(keys[count], (count,))),
                [functools.partial(update, i) for i in range(count)],
            )
            states, infos = lax.fori_loop(
                0, count, lambda i, carry: lax.switch(order[i], branches, carry), (states, blank)
            )
        else:
            states, infos = sweep()
        accepted = sum(1.0 * info.accepted for info in infos) / count
        undefined, divergent = sum(1 * info.undefined for info in infos), sum(1 * info.divergent for info in infos)
        return states, Info(accepted, undefined, infos, divergent)

    @property
    def adaptation(self) -> Adaptation:
        return _EachBlock(self.names, tuple(kernel.adaptation for kernel in self.kernels))

    def schedule(self, target: Target) -> Schedule:
        self._check(target)
        variables = target.variables
        blanks = {n: np.zeros(variables[n].shape, int if variables[n].discrete else float) for n in target.latent}
        conditionals = (observe(target, _split(blanks, names)[1]) for names in self.names)
        parts = [kernel.schedule(given) for kernel, given in zip(self.kernels, conditionals, strict=True)]
        works = [part.work for part in parts]
        work = None if None in works else max(filter(None, works), default=1)
        return Schedule(max(part.num_warmup for part in parts), max(part.thin for part in parts), work)


def _replace(items: tuple[Any, ...], index: int, item: Any) -> tuple[Any, ...]:
    return (*items[:index], item, *items[index + 1 :])


@dataclasses.dataclass(frozen=True, eq=False)
class _EachBlock(Adaptation):
    names: tuple[tuple[str, ...], ...]
    parts: tuple[Adaptation, ...]

    def init(self, target: Target, state: State, num_chains: int) -> Any:
        return tuple(
            part.init(observe(target, _split(state.values, names)[1]), block, num_chains)
            for part, names, block in zip(self.parts, self.names, state.blocks, strict=True)
        )

    def update(self, tuning: Any, states: State, info: Info, progress: Array) -> tuple[Any, Any]:
        blocks = zip(self.parts, tuning, states.blocks, info.parts, strict=True)
        tunings, statistics = zip(
            *(part.update(own, state, i, progress) for part, own, state, i in blocks), strict=True
        )
        return tunings, statistics

    def retune(self, tuning: Any, statistics: Any, last: Array) -> Any:
        return tuple(
            part.retune(own, sums, last) for part, own, sums in zip(self.parts, tuning, statistics, strict=True)
        )
