"""Compiling a function, and running it over a batch, on any cores, devices and hosts."""

from jbayes._backend.compiling import (
    computed_once,
    fills_vectors,
    jit,
    prefers_batch_last,
    prefers_numpy,
    tight_loop,
    vmap_last,
)
from jbayes._backend.cpu.blas import one_blas_thread
from jbayes._backend.cpu.blocks import in_blocks
from jbayes._backend.cpu.lapack import in_small_batches
from jbayes._backend.cpu.options import Effort
from jbayes._backend.hosts import Hosts
from jbayes._backend.mapping import Shape, common_batch, map_problems, result_bytes
from jbayes._backend.mesh import device_mesh
from jbayes._backend.shards import OnThreads, Program, Shards, resident_shards
from jbayes._backend.slices import map_indices, map_slices, shard_bytes, shard_size
from jbayes._backend.workers import worker_devices

__all__ = [
    "Effort",
    "Hosts",
    "OnThreads",
    "Program",
    "Shape",
    "Shards",
    "common_batch",
    "computed_once",
    "device_mesh",
    "fills_vectors",
    "in_blocks",
    "in_small_batches",
    "jit",
    "map_indices",
    "map_problems",
    "map_slices",
    "one_blas_thread",
    "prefers_batch_last",
    "prefers_numpy",
    "resident_shards",
    "result_bytes",
    "shard_bytes",
    "shard_size",
    "tight_loop",
    "vmap_last",
    "worker_devices",
]
