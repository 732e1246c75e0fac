"""Means and intervals of predictive draws, in bounded memory.

An interval's ends are order statistics, so only the draws in the two tails are held, for a block of entries at a time.
The figures are exactly those of the draws that ``predict`` would return.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._backend import map_problems
from jbayes._core.inputs import as_positive, as_probability
from jbayes._core.memory import release_memory, working_limit
from jbayes._core.precision import tracing
from jbayes.errors import DataError, MemoryLimitError
from jbayes.models._axes import dimensions, dims_and_coords
from jbayes.models._conditioned import Conditioned
from jbayes.models._evaluate import working_bytes
from jbayes.models._labels import labels_of
from jbayes.models._predictor import Draw, Predictor, predicted
from jbayes.models._program import Values
from jbayes.models._row_labels import RowFinder

if TYPE_CHECKING:
    import pandas as pd
    from jaxtyping import Array

# The default budget. It holds the tails of a 95% interval of 4,000 draws for 100,000 entries.
_USUAL_BYTES = 1 << 29
_COLUMNS = ["mean", "sd", "lower", "upper"]


def interval_tables(
    fitted: Conditioned, inputs: Values, predictor: Predictor, given: Draw, level: Any, max_memory: Any
) -> dict[str, pd.DataFrame]:
    if tracing():
        raise DataError("predict_intervals returns pandas tables, so it cannot be traced. Use predict there.")
    if np.ndim(level):
        raise DataError("level is the probability of the interval, such as 0.95. Rename any input of that name.")
    if (count := given.number.size) < 2:
        raise DataError(f"An interval needs many draws, not {count}. For a single draw, use predict.")
    tail = math.floor((count - 1) * (1 - float(as_probability("level", level))) / 2 + 1e-9) + 1
    budget = min(_USUAL_BYTES, working_limit()) if max_memory is None else float(as_positive("max_memory", max_memory))
    if (room := int(budget // _bytes_per_entry(tail, tail))) < 1:
        raise MemoryLimitError(f"max_memory is in bytes, and must be at least {_bytes_per_entry(tail, tail):,}.")
    given = jax.tree.map(lambda array: array.reshape(count, *array.shape[given.number.ndim :]), given)
    target, tables, row_labels = predictor.target, {}, RowFinder(fitted, predictor.target, inputs)
    shapes = jax.eval_shape(predicted, predictor, jax.tree.map(lambda array: array[0], given))
    for names in _groups(target, {name: shapes[name].size for name in predictor.names}, room):
        sizes = [shapes[name].size for name in names]
        own, circular = dataclasses.replace(predictor, names=names), target.variables[names[0]].circular
        figures = _figures(own, given, sum(sizes), tail, budget, circular)
        for name, rows in zip(names, np.split(figures, np.cumsum(sizes)[:-1]), strict=True):
            tables[name] = _table(target, name, shapes[name].shape, rows, row_labels)
    release_memory()
    return {name: tables[name] for name in predictor.names}


def _bytes_per_entry(tail: int, chunk: int) -> int:
    """Each tail has room for a chunk of draws beside it, and the chunk itself is held too."""
    return 8 * (2 * tail + 3 * chunk)


def _groups(target: Conditioned, sizes: dict[str, int], room: int) -> list[tuple[str, ...]]:
    """Variables that fit in memory together share a program. A large one has its own, which computes nothing else."""
    shared: list[str] = []
    for name in sorted(sizes, key=sizes.__getitem__):
        if not target.variables[name].circular and sum(sizes[other] for other in (*shared, name)) <= room:
            shared.append(name)
    return [tuple(shared)] * bool(shared) + [(name,) for name in sizes if name not in shared]


def _figures(predictor: Predictor, given: Draw, size: int, tail: int, budget: float, circular: bool) -> np.ndarray:
    """A row of the table for each of the ``size`` entries of the predictor's results."""
    count, figures = len(given.number), np.empty((size, len(_COLUMNS)))
    if not size:
        return figures
    width = _even_part(size, int(budget // _bytes_per_entry(tail, tail)))
    chunk = _even_part(count, max(tail, int(budget / 8 / width - 2 * tail) // 3))
    item_bytes = working_bytes(predictor.target)

    def chunks(start: int) -> Iterator[np.ndarray]:
        for first in range(0, count, chunk):
            # The last chunk steps back to be as long as the others, so that it compiles nothing new.
            back = min(first, count - chunk)
            some = jax.tree.map(lambda array: array[back : back + chunk], given)  # noqa: B023
            arguments: Any = {"predictor": (predictor, ()), "start": (np.int64(start), ()), "given": (some, (chunk,))}
            yield np.asarray(map_problems(_entries, width, item_bytes=item_bytes, **arguments))[first - back :]

    for start in (min(start, size - width) for start in range(0, size, width)):
        summarise = _of_angles if circular else _of_numbers
        with np.errstate(invalid="ignore", over="ignore"):
            figures[start : start + width] = summarise(lambda: chunks(start), width, tail, chunk)  # noqa: B023
    return figures


def _even_part(whole: int, most: int) -> int:
    """The size of the fewest equal parts of at ``most`` that cover the ``whole``."""
    return -(-whole // -(-whole // most))


def _entries(predictor: Predictor, start: Array, given: Draw, width: int) -> Array:
    flat = jnp.concatenate([value.ravel().astype(float) for value in predicted(predictor, given).values()])
    return flat if width == len(flat) else lax.dynamic_slice_in_dim(flat, start, width)


class _Smallest:
    """The ``count`` smallest values so far of each entry."""

    def __init__(self, width: int, count: int, chunk: int) -> None:
        self.count, self.held = count, np.full((width, count + chunk), np.inf)

    def add(self, draws: np.ndarray, sign: float) -> None:
        part = self.held[:, : self.count + len(draws)]
        np.multiply(draws.T, sign, out=part[:, self.count :])
        part.partition(self.count - 1)

    @property
    def largest(self) -> np.ndarray:
        return self.held[:, self.count - 1]


def _of_numbers(chunks: Callable[[], Iterator[np.ndarray]], width: int, tail: int, chunk: int) -> np.ndarray:
    """The moments of the chunks are merged by the formulas of Chan, Golub and LeVeque."""
    low, high = _Smallest(width, tail, chunk), _Smallest(width, tail, chunk)
    count, total, squares = 0, np.zeros(width), np.zeros(width)
    for draws in chunks():
        low.add(draws, 1.0)
        high.add(draws, -1.0)
        mean, more = draws.mean(0), len(draws)
        draws -= mean
        squares += np.einsum("ij,ij->j", draws, draws)
        squares += (mean - total / max(count, 1)) ** 2 * count * more / (count + more)
        count, total = count + more, total + more * mean
        del draws
    figures = np.column_stack([total / count, np.sqrt(squares / (count - 1)), low.largest, -high.largest])
    return np.where(np.isnan(total)[:, None], np.nan, figures)


def _of_angles(chunks: Callable[[], Iterator[np.ndarray]], *sizes: int) -> np.ndarray:
    """As in a summary: the mean direction, and the figures of the draws unwrapped to within π of it."""
    center = np.arctan2(*sum(np.array([np.sin(draws).sum(0), np.cos(draws).sum(0)]) for draws in chunks()))  # type: ignore[misc]
    figures = _of_numbers(lambda: (center + (draws - center + np.pi) % math.tau - np.pi for draws in chunks()), *sizes)
    return np.column_stack([center, figures[:, 1:]])


def _table(target: Conditioned, name: str, shape: Sequence[int], rows: np.ndarray, finder: RowFinder) -> pd.DataFrame:
    """Each axis has its labels, its inputs' index or else positions. Each labelled input along the rows is a column."""
    import pandas as pd

    dims, coords = dims_and_coords(target)
    axes = dims.get(name, ()) if len(dims.get(name, ())) == len(shape) else (None,) * len(shape)
    levels = [
        pd.Index(coords[dim], name=dim) if dim else pd.RangeIndex(size) if own is None else own
        for dim, own, size in zip(axes, finder(name, shape), shape, strict=True)
    ]
    flat = [level.to_flat_index() for level in levels]
    index = pd.MultiIndex.from_product(flat) if len(levels) > 1 else next(iter(levels), None)
    table, labels = pd.DataFrame(rows, index, _COLUMNS), labels_of(target)
    for place, column in enumerate(own for own in dimensions(target).along.get(name, ()) if own not in _COLUMNS):
        table.insert(place, column, pd.Categorical.from_codes(target.data[column], pd.Index(labels[column].values)))
    return table
