"""How the grid of (data set, chain) is cut into shards, which fit the cache and the memory budget."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from jbayes._backend import Hosts, device_mesh, shard_bytes, worker_devices
from jbayes._core.platform import on_cpu
from jbayes.sampling._record import Tile

# On a CPU, n chains of a data set form shards of about 16√n, so that more chains both fill more cores and vectorise
# better. A costly model's are smaller, to fit the cache, but one of fewer than 4 chains tunes badly. A lone data
# set's chains are halved for a second core.
_SHARD_PER_ROOT, _SMALLEST_SHARD = 16, 4
# An accelerator takes a share of a lone data set's chains if that is at least this many.
_FEWEST_ON_A_DEVICE = 8
# The most chains of all its data sets in a shard on a CPU, and the most shards in a group.
_CPU_CHAINS, _SHARDS_PER_GROUP = 256, 16
# Shards are not cut to fewer data sets than this merely to occupy more workers.
_FEWEST_SETS = 8


class Layout(NamedTuple):
    """A shard has ``chains_per_shard`` chains of each of ``sets_per_shard`` data sets.

    ``sets_at_once`` data sets step together. A group of ``sets_per_group`` shares its kernels' preparation, and is what
    a worker or a host is dealt. A shard holds ``buffer_bytes`` of draws on its device, unless a single draw is larger.
    """

    chains_per_shard: int
    shards_per_set: int
    sets_per_shard: int
    sets_at_once: int
    sets_per_group: int
    buffer_bytes: int

    def tiles(self) -> list[Tile]:
        """Where each shard lies in the grid."""
        width, size = self.sets_per_shard, self.chains_per_shard
        rows, columns = range(0, self.sets_at_once, width), range(0, self.shards_per_set * size, size)
        return [(slice(row, row + width), slice(column, column + size)) for row in rows for column in columns]

    def own_tiles(self, hosts: Hosts) -> range:
        """The shards of this host. One that has none repeats the first, so that it takes part in every exchange."""
        return range(hosts.rank, len(self.tiles()), hosts.count) or range(1)


class Costs(NamedTuple):
    """The bytes that a step of one ``chain`` takes, and those that a data set takes while it is ``waiting``.

    ``cheap`` draws cost so little that the cost of each call counts.
    """

    chain: int
    waiting: int
    cheap: bool


def chains_per_shard(num_chains: int, chain_bytes: int, budget: float, lone: bool, num_hosts: int) -> int:
    """On a CPU it does not depend on the cores, devices or hosts, and so neither do the draws."""
    if on_cpu():
        full = _SHARD_PER_ROOT * math.sqrt(num_chains)
        halved = lone and num_chains >= 2 * _SMALLEST_SHARD
        count = max(1 << max(int(num_chains // full).bit_length() - 1, 0), 1 + halved)
    else:
        count = max(1, min(len(worker_devices()) * num_hosts if lone else 1, num_chains // _FEWEST_ON_A_DEVICE))
    largest = max(1, int(min(max(shard_bytes() // chain_bytes, _SMALLEST_SHARD), budget // chain_bytes)))
    while -(-num_chains // count) > largest:
        count *= 2
    return -(-num_chains // count)


def layout_for(num_sets: int, num_chains: int, size: int, costs: Costs, budget: float, num_hosts: int) -> Layout:
    """For shards of ``size`` chains, and a ``budget`` of bytes for each worker."""
    across, workers = -(-num_chains // size), len(worker_devices()) * num_hosts
    stepping, share = size * costs.chain, -(-num_sets // workers)
    most = int(max(1, min(shard_bytes() // stepping, budget // (stepping + costs.waiting))))
    width = min(most, share)
    if on_cpu():
        # With a power of two, a data set meets the same instructions wherever it lies in its shard.
        width = 1 << (min(most, 2 * share - 1, max(_CPU_CHAINS * (1 + costs.cheap) // size, 1)).bit_length() - 1)
        # Whole shards round a share up, which could leave a worker with nothing.
        while width > _FEWEST_SETS and (share + -share % width) * (workers - 1) >= num_sets:
            width //= 2
    fitting = int(np.clip((budget - width * stepping) // (width * costs.waiting), 1, _SHARDS_PER_GROUP))
    shards = -(-share // width)
    # Threads each take a group of their own, whereas the devices of a mesh share one.
    devices = 1 if (mesh := device_mesh()) is None else min(mesh.size, -(-num_sets // width))
    group = devices * width * math.ceil(shards / math.ceil(shards / fitting))
    return Layout(size, across, width, devices * width, group, 1 << (22 if on_cpu() else 27))
