"""Local searches from several starts: which points to start from, the searches, and which of their ends differ."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.spatial import KDTree

from jbayes._backend import map_indices
from jbayes._core.failures import defined
from jbayes._core.precision import tracing

if TYPE_CHECKING:
    from jaxtyping import Float, Int

T = TypeVar("T")

# A point is a peak if it is higher than so many of its nearest neighbours.
_NEIGHBORS = 8


def select_starts(
    points: Float[np.ndarray, "n size"], values: Float[np.ndarray, " n"], peaks: int, each: int = 1, total: int = 0
) -> Float[np.ndarray, "start size"]:
    """Up to so many ``peaks`` among the points, best first, ``each`` with its nearest neighbours up to that number.

    Other points follow as they come, up to ``total``, and those without a value last. This is the topographical method
    of Törn and Viitanen (1992). Distances are in ranks, so no unit affects them.
    """
    values = defined(values)
    # scipy.stats, which has rankdata, takes half a second to import.
    ranks, order = np.stack([np.searchsorted(np.sort(x), x) for x in points.T], 1), np.argsort(-values)
    # Only the higher quarter is examined, since the peaks that matter lie there.
    higher, places = order[: -(-len(order) // 4)], 1 + np.arange(min(1 + _NEIGHBORS, len(order)))
    nearest = KDTree(ranks).query(ranks[higher], places)[1]
    picked = nearest[values[nearest[:, 0]] >= values[nearest].max(1)][:peaks, :each].ravel()
    rest = np.argsort(values == -np.inf, kind="stable")
    return points[list(dict.fromkeys([*picked, *rest]))[: max(total, len(picked))]]


def search_from(search: Callable[[Any], T], starts: Sequence[Any] | np.ndarray, parallel: bool = False) -> T:
    """``search(start)`` for each start, stacked. It is not under ``vmap``, where each would wait for the slowest.

    Long searches are worth running in ``parallel``, one to a core or device.
    """
    if tracing():
        return lax.map(search, jnp.asarray(starts))
    if parallel:
        return map_indices(lambda index: search(starts[index]), len(starts))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *map(search, starts))


def distinct(
    scores: Float[np.ndarray, "end *block"],
    positions: Float[np.ndarray, "end *block size"],
    roots: Float[np.ndarray, "end *block size size"],
    radius: float,
    margin: float = np.inf,
) -> tuple[Int[np.ndarray, "optimum *block"], Int[np.ndarray, "optimum *block"]]:
    """The indices of the distinct ends, best first, and how many ends each stands for. A score of -∞ does not count.

    An end is the same as a better one if it is lower by no more than ``margin``, and within ``radius`` sds by that
    one's root of a covariance. Each block has ends of its own. One with fewer optima repeats its best, with no visits.
    """
    left, blocks = scores > -np.inf, np.indices(scores.shape[1:])
    indices: list[np.ndarray] = []
    visits: list[np.ndarray] = []
    while left.any() or not indices:
        best = np.where(left.any(0), np.where(left, scores, -np.inf).argmax(0), scores.argmax(0))
        white = np.linalg.solve(roots[best, *blocks], np.moveaxis(positions - positions[best, *blocks], 0, -1))
        near = np.moveaxis(np.sum(white**2, -2), -1, 0) <= radius**2
        same = left & near & (scores >= scores[best, *blocks] - margin)
        left &= ~same
        left[best, *blocks] = False
        indices.append(best)
        visits.append(same.sum(0))
    return np.array(indices), np.array(visits)
