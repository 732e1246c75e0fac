"""Shards of one shape, whose state stays on its device from one compiled program to the next.

On one device they go to threads, and on several ``jax.shard_map`` spreads them over a mesh. Each runs the same program
either way, and none exchanges anything with another, so the devices change no result beyond rounding.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from jbayes._backend.compiling import jit
from jbayes._backend.cpu.options import Effort
from jbayes._backend.mesh import AXIS, device_mesh
from jbayes._backend.workers import Workers

# Takes a shard's number, and what its program put out for the host.
Receive = Callable[[int, Any], None]


class Program(NamedTuple):
    """``function(state, common, own, *static)`` of one shard gives its next state, and an output for the host."""

    function: Callable[..., tuple[Any, Any]]
    effort: Effort
    static: tuple[Hashable, ...] = ()


class OnThreads:
    """Shards on one device. What they hold is a list, with a pytree for each."""

    at_once = 1

    def __init__(self, workers: Workers) -> None:
        self._workers, self._device = workers, workers.device(0)

    def replicate(self, common: Any) -> Any:
        return jax.device_put(common, self._device)

    def put(self, parts: Sequence[Any]) -> Any:
        return jax.device_put(list(parts), self._device)

    def send(self, parts: Sequence[Any]) -> Any:
        """:meth:`put` for the inputs of one call, which moves small arrays faster itself."""
        return list(parts)

    def zip(self, *held: Any) -> Any:
        return list(zip(*held, strict=True))

    def structure(self, held: Any) -> Any:
        """That of one shard's pytree."""
        return jax.tree.structure(held[0])

    def get(self, held: Any, select: Callable[[Any], Any]) -> list[Any]:
        return [jax.tree.map(np.array, select(part)) for part in held]

    def compile_ahead(self, program: Program, states: Any, common: Any, own: Any) -> Any:
        """Begin to compile for :meth:`run`. The result has the shapes of the next states, and may stand for them."""
        shapes = _compiled(program, None).compile_ahead(states and states[0], common, own[0]).out_info[0]
        placed = make_single_device_sharding(self._device)
        return [jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=placed), shapes)]

    def run(self, program: Program, states: Any, common: Any, own: Any, receive: Receive | None = None) -> Any:
        """The next states. The old ones are donated, and may be None."""
        compiled = _compiled(program, None)

        def task(index: int) -> Any:
            state, output = compiled(states and states[index], common, own[index])
            if receive:
                receive(index, output)
            return state

        return self._workers.map(task, len(own))


class OnMesh:
    """Shards on several devices. What they hold is one pytree, whose arrays have a leading axis across the mesh."""

    def __init__(self, mesh: Mesh, count: int) -> None:
        self._count = count
        self._mesh = Mesh(mesh.devices[:count], mesh.axis_names, axis_types=mesh.axis_types)
        # How many shards' outputs a device holds at once. Spare shards fill the last device.
        self.at_once = -(-count // self._mesh.size)

    def replicate(self, common: Any) -> Any:
        return jax.device_put(common, NamedSharding(self._mesh, PartitionSpec()))

    def put(self, parts: Sequence[Any]) -> Any:
        filled = (parts[index % self._count] for index in range(self.at_once * self._mesh.size))
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *filled)
        return jax.device_put(stacked, NamedSharding(self._mesh, PartitionSpec(AXIS)))

    send = put

    def zip(self, *held: Any) -> Any:
        return held

    def structure(self, held: Any) -> Any:
        return jax.tree.structure(held)

    def get(self, held: Any, select: Callable[[Any], Any]) -> list[Any]:
        whole = jax.tree.map(np.array, select(held))
        return [jax.tree.map(lambda leaf: leaf[index], whole) for index in range(self._count)]  # noqa: B023

    def run(self, program: Program, states: Any, common: Any, own: Any, receive: Receive | None = None) -> Any:
        states, outputs = _compiled(program, self._mesh)(states, common, own)
        if receive:
            for index, output in enumerate(self.get(outputs, lambda output: output)):
                receive(index, output)
        return jax.block_until_ready(states)


Shards = OnThreads | OnMesh


@contextlib.contextmanager
def resident_shards(count: int) -> Iterator[Shards]:
    """Room for ``count`` shards on this host's cores or devices."""
    mesh = device_mesh()
    with Workers(alone=count == 1) as workers:
        yield OnThreads(workers) if mesh is None or count == 1 else OnMesh(mesh, count)


@functools.lru_cache(maxsize=256)
def _compiled(program: Program, mesh: Mesh | None) -> Any:
    def one(state: Any, common: Any, own: Any) -> tuple[Any, Any]:
        return program.function(state, common, own, *program.static)

    def on_device(states: Any, common: Any, own: Any) -> tuple[Any, Any]:
        return lax.map(lambda part: one(part[0], common, part[1]), (states, own))

    one.__name__ = on_device.__name__ = program.function.__name__
    if mesh is None:
        return jit(one, effort=program.effort, donate_argnums=0)
    split, whole = PartitionSpec(AXIS), PartitionSpec()
    # The check would refuse a loop whose carry starts alike on every device, and then comes to differ.
    mapped = jax.shard_map(jit(on_device), mesh=mesh, in_specs=(split, whole, split), out_specs=split, check_vma=False)
    return jit(mapped, effort=program.effort, donate_argnums=0)
