"""The local devices as a mesh, over which ``jax.sharding`` spreads one program."""

from __future__ import annotations

import functools
from typing import Any

from jax.sharding import AxisType, Mesh

from jbayes._backend.workers import worker_devices

AXIS = "shard"


def device_mesh() -> Mesh | None:
    """The local devices along the axis ``"shard"``. None if there is only one, as there is inside a worker."""
    devices = tuple(dict.fromkeys(worker_devices()))
    return _mesh(devices) if len(devices) > 1 else None


@functools.cache
def _mesh(devices: tuple[Any, ...]) -> Mesh:
    return Mesh(devices, (AXIS,), axis_types=(AxisType.Auto,))
