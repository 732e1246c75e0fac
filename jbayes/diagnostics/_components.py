"""Named arrays of draws seen as one list of scalar components, which is read in shards."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import jax.numpy as jnp
import numpy as np

from jbayes._backend import map_slices, one_blas_thread, shard_size
from jbayes._core.inputs import as_array, label
from jbayes._core.precision import array_module, float_dtype, tracing
from jbayes.errors import DataError

if TYPE_CHECKING:
    from jaxtyping import Array, Float

T = TypeVar("T")

# Data sets are judged in groups of about this many bytes, whose work outweighs the calls into NumPy.
_GROUP_BYTES = 1 << 23
# With fewer values than this each, threads spend longer waiting for Python's lock than they save.
_LEAST_VALUES = 1 << 17


def mean_direction(angles: Float[Array | np.ndarray, "chain draw *shape"]) -> Float[Array, "*shape"]:
    """atan2(Σ sin θ, Σ cos θ)."""
    xp = array_module()
    return xp.arctan2(xp.sin(angles).sum((0, 1)), xp.cos(angles).sum((0, 1)))


def unwrap(angles: Any, center: Any) -> Any:
    """The same directions, each within π of ``center``."""
    return angles - 2 * np.pi * array_module().round((angles - center) / (2 * np.pi))


def as_draws(name: str, value: Any) -> Any:
    """An array with at least one chain and one draw on its first two axes."""
    array = as_array(name, value)
    if array.ndim < 2 or 0 in array.shape[:2]:
        raise DataError(
            f"{name} has shape {array.shape}, but draws are shaped (chain, draw, ...) with at least one of each. "
            "For a single chain, add a leading axis."
        )
    return array


class Components:
    """The scalar components of several (chain, draw, ...) arrays, in order. Angles are unwrapped about their mean.

    With ``num_sets`` above 1, each array's third axis runs over that many separate data sets.
    """

    def __init__(self, arrays: Mapping[str, Any], circular: Iterable[str] = (), num_sets: int = 1) -> None:
        if not isinstance(arrays, Mapping) or not arrays:
            raise DataError(f"arrays must map names to (chain, draw, ...) arrays, but it is {arrays!r:.60}.")
        self.arrays = {name: as_draws(name, arrays[name]) for name in arrays}
        first = next(iter(self.arrays))
        self.num_chains, self.num_draws = self.arrays[first].shape[:2]
        for name, array in self.arrays.items():
            if array.shape[:2] != (self.num_chains, self.num_draws):
                raise DataError(
                    f"{name} has {array.shape[0]} chains of {array.shape[1]} draws, but {first} has "
                    f"{self.num_chains} of {self.num_draws}. Give arrays of one run, shaped (chain, draw, ...)."
                )
        angles = {circular} if isinstance(circular, str) else set(circular)
        for name in angles:
            if name not in self.arrays:
                raise DataError(f"circular names {name!r}, which is none of the variables {list(self.arrays)}.")
            with np.errstate(invalid="ignore"):
                radians = self.arrays[name].astype(float_dtype())
                center = mean_direction(radians)
                self.arrays[name] = unwrap(radians, array_module().nan_to_num(center))

        sizes = [math.prod(array.shape[2:]) for array in self.arrays.values()]
        self.count, self.num_sets = sum(sizes), num_sets
        if not self.count:
            raise DataError(f"The arrays {list(self.arrays)} hold no numbers.")
        self.discrete = np.repeat([array.dtype.kind != "f" for array in self.arrays.values()], sizes)
        self.circular = np.repeat([name in angles for name in self.arrays], sizes)
        self._starts = np.cumsum([0, *sizes])
        self._flat = [x.reshape(*x.shape[:2], size) for x, size in zip(self.arrays.values(), sizes, strict=True)]

    @property
    def length(self) -> int:
        """The number of values of each component."""
        return self.num_chains * self.num_draws

    def by_set(self, values: Any) -> Any:
        """Something of each component, shaped (data set, component of that data set, ...)."""
        xp = array_module()
        parts = xp.split(values, self._starts[1:-1].tolist())
        return xp.concatenate([x.reshape(self.num_sets, len(x) // self.num_sets, *x.shape[1:]) for x in parts], axis=1)

    def throughout_set(self, flags: Any) -> Any:
        """For each component, whether all those of its data set are flagged."""
        sizes = np.diff(self._starts) // self.num_sets
        return self.by_set(flags).all(1)[np.concatenate([np.repeat(np.arange(self.num_sets), size) for size in sizes])]

    def thinned(self, stride: int) -> Components:
        return Components({name: x[:, ::stride] for name, x in self.arrays.items()}, (), self.num_sets)

    def names(self) -> list[str]:
        return [label(name, index) for name, array in self.arrays.items() for index in np.ndindex(array.shape[2:])]

    def take(self, start: int, stop: int) -> Any:
        """A copy of components ``start`` to ``stop`` as floats, shaped (component, chain, draw)."""
        ranges = np.maximum(np.array([start, stop]) - self._starts[:-1, None], 0)
        views = [x[:, :, low:high].transpose(2, 0, 1) for x, (low, high) in zip(self._flat, ranges, strict=True)]
        if tracing():
            return jnp.concatenate(views, dtype=float_dtype())
        return np.concatenate(views, out=np.empty((stop - start, self.num_chains, self.num_draws), float_dtype()))

    def surely_finite(self) -> bool:
        """Whether the values have a finite sum, which is the quickest proof that each of them is finite."""
        with np.errstate(all="ignore"):
            return all(np.isfinite(x.sum()) for x in self._flat if x.dtype.kind == "f")

    def map(self, function: Callable[[Any], T], chosen: Sequence[int] | None = None) -> T:
        """``function`` of (component, chain, draw) shards of one shape, joined. ``chosen`` selects components."""
        if tracing():
            return function(self.take(0, self.count))
        count = self.count if chosen is None else len(chosen)
        # Ranks, scores and Fourier transforms take several times the memory of the draws.
        size = shard_size(count, 32 * self.length, least=max(1, _LEAST_VALUES // self.length))

        def task(rows: slice) -> T:
            if chosen is None:
                return function(self.take(rows.start, rows.stop))
            return function(np.concatenate([self.take(k, k + 1) for k in chosen[rows]]))

        with one_blas_thread():
            return map_slices(task, count, size, equal=True)


def is_batch(arrays: Any, batched: bool | None) -> bool:
    """The draws of a batch say themselves that they are."""
    return bool(getattr(arrays, "batched", False) if batched is None else batched)


def in_groups(arrays: Mapping[str, Any], circular: Iterable[str], function: Callable[[Components], T]) -> T:
    """``function`` of the components of groups of data sets, joined. The arrays are (data set, chain, draw, ...)."""
    if not isinstance(arrays, Mapping) or not arrays:
        raise DataError(f"arrays must map names to (data set, chain, draw, ...) arrays, but it is {arrays!r:.60}.")
    arrays = {name: as_array(name, arrays[name]) for name in arrays}
    angles = [circular] if isinstance(circular, str) else list(circular)
    if len({x.shape[:3] for x in arrays.values()}) > 1 or any(x.ndim < 3 or not len(x) for x in arrays.values()):
        shapes = ", ".join(f"{name} has {array.shape}" for name, array in arrays.items())
        raise DataError(f"The arrays of a batch must lead with the same (data set, chain, draw), but {shapes}.")
    count = len(next(iter(arrays.values())))
    size = max(1, _GROUP_BYTES * count // max(sum(array.nbytes for array in arrays.values()), 1))

    def task(rows: slice) -> T:
        views = {name: np.moveaxis(array[rows], 0, 2) for name, array in arrays.items()}
        if rows.stop - rows.start > 1:
            # The components of several data sets make one axis only in a copy, which may as well have the draws last.
            copies = {name: np.ascontiguousarray(np.moveaxis(x, (0, 1), (-2, -1))) for name, x in views.items()}
            views = {name: np.moveaxis(x, (-2, -1), (0, 1)) for name, x in copies.items()}
        return function(Components(views, angles, rows.stop - rows.start))

    return map_slices(task, count, size)
