"""An order in which to eliminate the unknowns of a sparse symmetric matrix, and where that fills it in.

Each round takes unknowns of low degree that are not neighbours, as in multiple minimum degree (Liu, 1985). They can be
eliminated side by side. For group effects that is level by level, and for a path it is cyclic reduction.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

# A round may take any unknown whose degree is among this share of the lowest, which keeps the rounds few.
_SHARE = 0.2


class Ordering(NamedTuple):
    """``order`` lists the unknowns, and round k eliminates those from ``rounds[k]`` up to ``rounds[k + 1]``.

    ``rows`` and ``columns`` are the places of the Cholesky factor's entries below its diagonal, in that order.
    """

    order: np.ndarray
    rounds: np.ndarray
    rows: np.ndarray
    columns: np.ndarray

    @property
    def places(self) -> np.ndarray:
        """Where each unknown stands in the order."""
        return np.argsort(self.order)


def minimum_degree(pattern: Any, most_products: float) -> Ordering | None:
    """The ordering for a sparse matrix's nonzeros, or None if a factorisation would take more products than this."""
    size = pattern.shape[0]
    graph = (scipy.sparse.csr_array(pattern, dtype=bool) + scipy.sparse.eye_array(size, dtype=bool)).tocsr()
    # Ties are broken in a scrambled order. In their own, only the end of a path would be lower than its neighbours.
    left, ties, products = np.arange(size), np.random.default_rng(0).random(size), 0.0
    taken, rows, columns = [], [], []
    while len(left):
        degrees = np.diff(graph.indptr)
        ranks = degrees + ties[left]
        low = degrees <= max(degrees.min() + 1, np.partition(degrees, k := int(_SHARE * len(left)))[k])
        chosen = low & (ranks == np.minimum.reduceat(ranks[graph.indices], graph.indptr[:-1]))
        products += np.sum(degrees[chosen].astype(float) ** 2) / 2
        if products > most_products:
            return None
        rest = graph[:, ~chosen]
        block, graph = rest[chosen], rest[~chosen]
        graph = (graph + block.T @ block).tocsr()
        taken.append(left[chosen])
        rows.append((left := left[~chosen])[block.indices])
        columns.append(np.repeat(taken[-1], np.diff(block.indptr)))
    places = np.argsort(order := np.concatenate(taken))
    rounds = np.cumsum([0, *map(len, taken)])
    return Ordering(order, rounds, places[np.concatenate(rows)], places[np.concatenate(columns)])
