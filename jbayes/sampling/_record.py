"""Where draws go as they come off the device: into arrays on the host, or into running sums."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np

from jbayes.diagnostics import POWERS, block_of, num_blocks
from jbayes.models import Values, Variable

# From a variable's name, a shape and a dtype: an array for its draws.
Room = Callable[[str, tuple[int, ...], Any], np.ndarray]


def new_room(_: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return np.zeros(shape, dtype)


def rows_of(whole: np.ndarray, rows: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Room for draws that belong in these ``rows``: a view if it can be, since touching new memory is slow."""
    view = whole[rows[0] : rows[0] + len(rows)]
    return view if view.shape == shape and (np.diff(rows) == 1).all() else np.zeros(shape, whole.dtype)


class Record:
    """Arrays that lead with (chain,) or (data set, chain).

    ``draws`` holds the variables to ``keep``. For the other latent ones, ``sums`` holds the sums of powers of the
    distance from ``origins``, each chain's first draw, by block of draws. ``last`` holds the latest latent values.
    """

    def __init__(
        self,
        variables: Mapping[str, Variable],
        keep: Collection[str],
        leading: tuple[int, ...],
        num_draws: int,
        room: Room = new_room,
    ) -> None:
        self.leading, self.num_draws, self.blocks = leading, num_draws, num_blocks(leading[-1], num_draws)
        latent = [name for name, variable in variables.items() if variable.role == "latent"]
        self.derived = tuple(name for name in keep if name not in latent)

        def allocate(names: Collection[str], *axes: int, dtype: Any = None, room: Room = new_room) -> dict[str, Any]:
            kinds = {name: jax.dtypes.canonicalize_dtype(int if variables[name].discrete else float) for name in names}
            return {n: room(n, (*leading, *axes, *variables[n].shape), dtype or kind) for n, kind in kinds.items()}

        dropped = [name for name in latent if name not in keep]
        self.draws, self.last, self.origins = allocate(keep, num_draws, room=room), allocate(latent), allocate(dropped)
        self.sums = allocate(dropped, self.blocks, POWERS, dtype=np.float64)

    @property
    def row_bytes(self) -> int:
        """The size of one draw of all chains, as it leaves the device."""
        derived = (self.draws[name].nbytes // self.num_draws for name in self.derived)
        return sum(array.nbytes for array in self.last.values()) + sum(derived)

    @property
    def first(self) -> dict[str, np.ndarray]:
        """The latent values of each chain's first draw."""
        stored = {name: array[self._at(slice(None), 0)] for name, array in self.draws.items() if name in self.last}
        return stored | self.origins

    @property
    def ends(self) -> dict[str, np.ndarray]:
        """The latent values of each chain's first and last draw, along the axis of draws."""
        return {name: np.stack([first, self.last[name]], len(self.leading)) for name, first in self.first.items()}

    def _at(self, items: slice, *index: Any) -> tuple[Any, ...]:
        return (items, *[slice(None)] * (len(self.leading) - 1), *index)

    def take(self, items: slice, first: int, count: int, buffers: Values) -> None:
        """Store ``count`` rows of a piece's buffers as the draws from ``first`` on. Spare items are dropped."""
        real = slice(len(range(self.leading[0])[items]))
        for name, buffer in buffers.items():
            rows = np.asarray(buffer) if len(self.leading) == 1 else np.moveaxis(np.asarray(buffer), -1, 0)
            if name in self.draws:
                self.draws[name][self._at(items, slice(first, first + count))] = rows[self._at(real, slice(count))]
            if name in self.last:
                self.last[name][items] = rows[self._at(real, count - 1)]
            if name in self.sums and not first:
                self.origins[name][items] = rows[self._at(real, 0)]
            # One draw at a time, so that the rounding does not depend on how the run was cut into chunks.
            for row in range(count) if name in self.sums else ():
                block = block_of(first + row, self.blocks, self.num_draws)
                with np.errstate(all="ignore"):
                    power = distance = np.subtract(rows[self._at(real, row)], self.origins[name][items], dtype=float)
                    for order in range(POWERS):
                        self.sums[name][self._at(items, block, order)] += power
                        power = power * distance

    def views(self, items: slice, first: int, stop: int) -> dict[str, dict[str, np.ndarray]]:
        """All that the draws from ``first`` to ``stop`` have changed, for reading or writing."""
        if first == stop:
            return {}
        others = {"last": self.last, "origins": self.origins, "sums": self.sums}
        return {
            "draws": {name: array[self._at(items, slice(first, stop))] for name, array in self.draws.items()},
            **{kind: {name: array[items] for name, array in arrays.items()} for kind, arrays in others.items()},
        }
