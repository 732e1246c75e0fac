"""Where draws go as they come off the device: into arrays on the host, or into running sums."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from jbayes.diagnostics import POWERS, block_of, num_blocks
from jbayes.models import Target, Values

# From a variable's name, a shape and a dtype: an array for its draws.
Room = Callable[[str, tuple[int, ...], Any], np.ndarray]
# Some data sets, and some chains of each.
Tile = tuple[slice, slice]
EVERYTHING: Tile = slice(None), slice(None)


def new_room(_: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return np.zeros(shape, dtype)


def rows_of(whole: np.ndarray, rows: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Room for draws that belong in these ``rows``: a view if it can be, since touching new memory is slow."""
    view = whole[rows[0] : rows[0] + len(rows)]
    return view if view.shape == shape and (np.diff(rows) == 1).all() else np.zeros(shape, whole.dtype)


def allocate(
    target: Target, names: Collection[str], *axes: int, dtype: Any = None, room: Room = new_room
) -> dict[str, np.ndarray]:
    """An array for each of these variables, with ``axes`` before its own."""
    variables = target.variables
    kinds = {name: jax.dtypes.canonicalize_dtype(int if variables[name].discrete else float) for name in names}
    return {name: room(name, (*axes, *variables[name].shape), dtype or kind) for name, kind in kinds.items()}


class Record:
    """Arrays that lead with (data set, chain), for a ``shape`` that also counts the draws of each chain.

    ``draws`` holds the variables to ``keep``. For the other latent ones, ``sums`` holds the sums of powers of the
    distance from ``origins``, each chain's first draw, by block of draws. ``last`` holds the latest latent values.
    """

    def __init__(
        self, target: Target, keep: Collection[str], shape: tuple[int, int, int], room: Room = new_room
    ) -> None:
        self.num_sets, self.num_chains, self.num_draws = shape
        self.blocks = num_blocks(self.num_chains, self.num_draws)
        self.derived = tuple(name for name in keep if name not in target.latent)
        dropped = [name for name in target.latent if name not in keep]
        self.draws = allocate(target, keep, *shape, room=room)
        self.last, self.origins = (allocate(target, names, *shape[:2]) for names in (target.latent, dropped))
        self.sums = allocate(target, dropped, *shape[:2], self.blocks, POWERS, dtype=np.float64)

    @property
    def draw_bytes(self) -> int:
        """The size of one draw of one chain, as it leaves the device."""
        derived = (self.draws[name][0, 0, :1] for name in self.derived)
        return sum(array.nbytes for array in (*(last[0, :1] for last in self.last.values()), *derived))

    @property
    def first(self) -> dict[str, np.ndarray]:
        """The latent values of each chain's first draw."""
        return {name: array[:, :, 0] for name, array in self.draws.items() if name in self.last} | self.origins

    def latent_draws(self) -> dict[str, np.ndarray]:
        """The draws of the latent variables. If any was not kept, only each chain's first and last."""
        if self.sums:
            return {name: np.stack([first, self.last[name]], 2) for name, first in self.first.items()}
        return {name: self.draws[name] for name in self.last}

    def take(self, tile: Tile, first: int, count: int, buffers: Values) -> None:
        """Store ``count`` rows of a shard's buffers as the draws from ``first`` on. Its spare chains are dropped."""
        sets, chains = len(range(self.num_sets)[tile[0]]), len(range(self.num_chains)[tile[1]])
        for name, buffer in buffers.items():
            rows = np.moveaxis(np.asarray(buffer), -1, 0)[:sets, :chains]
            if name in self.draws:
                self.draws[name][*tile, first : first + count] = rows[:, :, :count]
            if name in self.last:
                self.last[name][tile] = rows[:, :, count - 1]
            if name in self.sums and not first:
                self.origins[name][tile] = rows[:, :, 0]
            # One draw at a time, so that the rounding does not depend on how the run was cut into chunks.
            for row in range(count) if name in self.sums else ():
                block = block_of(first + row, self.blocks, self.num_draws)
                with np.errstate(all="ignore"):
                    power = distance = np.subtract(rows[:, :, row], self.origins[name][tile], dtype=float)
                    for order in range(POWERS):
                        self.sums[name][*tile, block, order] += power
                        power = power * distance

    def views(self, tile: Tile, first: int, stop: int) -> dict[str, dict[str, np.ndarray]]:
        """All that the draws from ``first`` to ``stop`` have changed, for reading or writing."""
        if first == stop:
            return {}
        others = {"last": self.last, "origins": self.origins, "sums": self.sums}
        return {
            "draws": {name: array[*tile, first:stop] for name, array in self.draws.items()},
            **{kind: {name: array[tile] for name, array in arrays.items()} for kind, arrays in others.items()},
        }
