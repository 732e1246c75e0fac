"""Finding the small groups of coordinates that are independent once the other, shared ones are given.

Which coordinates each summand of the log density changes with is found by trial, since it may rest on the data, as with
a matrix of group indicators. The groups are then tested on points that played no part in finding them.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from jbayes._core.records import record
from jbayes._tracing.summands import summands
from jbayes.evidence._reduced import Reduced, in_chunks
from jbayes.models import evaluate, unconstrained

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

# The nodes of a product rule grow as a power of a group's size.
LARGEST_GROUP = 3
# More shared coordinates than this are left to chains. So many more are worth sharing, to make the groups smaller.
_MOST_SHARED, _SPARE = 100, 2
# The points about which each coordinate is moved, the trials of the groups found, and the coordinates moved at once.
_PROBES, _TRIALS, _AT_ONCE = 3, 32, 256


@record
class Groups:
    """A row of ``members`` lists a group's coordinates, padded with the size of the vector. ``owners`` gives the group
    of each summand, or their number if it belongs to none."""

    shared: Int[np.ndarray, " shared"]
    members: Int[np.ndarray, "group width"]
    owners: Int[np.ndarray, " summand"]

    def sums(self, terms: Float[Array, " summand"]) -> Float[Array, " group+1"]:
        return jax.ops.segment_sum(terms, self.owners, len(self.members) + 1)


@jax.jit
def terms_of(vector: Float[Array, " size"], whole: Reduced) -> Float[Array, " summand"]:
    """The summands of a density in which nothing is integrated out."""

    def total(vector: Array) -> Array:
        trace, log_jacobian = unconstrained._run(whole.given({}), vector)
        terms = evaluate.run_at(whole.target, trace.values).log_probs
        return sum((term.sum() for name, term in terms.items() if name not in whole.dropped), log_jacobian)

    return summands(total, vector)


def find_groups(rng: np.random.Generator, whole: Reduced, points: Float[np.ndarray, "n size"]) -> Groups | None:
    """Two or more groups, or None. ``points`` are dispersed, and have a finite density."""
    probes = []
    for pair in itertools.pairwise(points[: _PROBES + 1]):
        if (probe := _uses(whole, *pair)) is None:
            return None
        probes.append(probe)
    uses = sum(probes[1:], probes[0])
    links = sparse.csr_array(uses.T @ uses > 0, dtype=np.int32)
    options = [_partition(links, largest) for largest in range(1, LARGEST_GROUP + 1)]
    labels = next(labels for labels in options if np.sum(labels < 0) <= np.sum(options[-1] < 0) + _SPARE)
    if (count := labels.max() + 1) < 2:
        return None
    grouped = np.argsort(labels, kind="stable")[np.sum(labels < 0) :]
    places = np.arange(len(grouped)) - np.searchsorted(labels[grouped], labels[grouped])
    members = np.full((count, places.max() + 1), whole.size)
    members[labels[grouped], places] = grouped
    owners, (rows, columns) = np.full(uses.shape[0], count), uses[:, grouped].nonzero()
    owners[rows] = labels[grouped][columns]
    groups = Groups(np.flatnonzero(labels < 0), members, owners)
    return groups if _are_independent(rng, whole, labels, owners, points) else None


def _differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    margin = np.finfo(first.dtype).eps ** 0.75
    return ~np.isclose(first, second, rtol=margin, atol=margin, equal_nan=True)


def _uses(whole: Reduced, base: np.ndarray, other: np.ndarray) -> Any:
    """A sparse table of which summands change when each coordinate of ``base`` is replaced by that of ``other``.

    It is None as soon as one summand uses too many.
    """
    columns, counts = [], 0
    for first in range(0, whole.size, _AT_ONCE):
        moved = np.arange(whole.size) == np.r_[-1, first : min(first + _AT_ONCE, whole.size)][:, None]
        terms = in_chunks(terms_of, whole, np.where(moved, other, base), 1 + _AT_ONCE)
        columns.append(sparse.csc_array(_differ(terms[1:], terms[:1]).T, dtype=np.float32))
        if np.max(counts := counts + columns[-1].sum(1)) > _MOST_SHARED + LARGEST_GROUP:
            return None
    return sparse.hstack(columns, format="csc")


def _partition(links: Any, largest: int) -> np.ndarray:
    """Each coordinate's group, or -1. While some group is too large, its most linked coordinate becomes shared."""
    free, result = np.ones(links.shape[0], bool), np.full(links.shape[0], -1)
    while np.sum(~free) <= _MOST_SHARED:
        kept = np.flatnonzero(free)
        own = links[kept][:, kept]
        labels = connected_components(own, directed=False)[1]
        large = np.bincount(labels)[labels] > largest
        if not large.any():
            result[kept] = labels
            break
        order = np.argsort(-own.sum(1), kind="stable")
        order = order[large[order]]
        free[kept[order[np.unique(labels[order], return_index=True)[1]]]] = False
    return result


def _are_independent(
    rng: np.random.Generator, whole: Reduced, labels: np.ndarray, owners: np.ndarray, points: np.ndarray
) -> bool:
    """Whether moving a random half of the groups leaves every summand that they do not own as it was."""
    before, other = points[rng.integers(len(points), size=(2, _TRIALS))]
    # The last column stands for no group, and so for both the shared coordinates and their summands.
    moved = np.c_[rng.random((_TRIALS, labels.max() + 1)) < 0.5, np.zeros(_TRIALS, bool)]
    terms = in_chunks(terms_of, whole, np.r_[before, np.where(moved[:, labels], other, before)], 1 + _AT_ONCE)
    return not np.any(_differ(terms[:_TRIALS], terms[_TRIALS:]) & ~moved[:, owners])
