"""A sparse precision that is block-diagonal but for a large border, as for crossed group effects. It is in SciPy.

    Q = [[A, B], [Bᵀ, C]] = L Lᵀ,  where  L = [[R, 0], [Wᵀ, S]],  R Rᵀ = A,  W = R⁻¹ B  and  S Sᵀ = C - Wᵀ W

Only the Schur complement C - Wᵀ W is dense.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse.csgraph import connected_components

if TYPE_CHECKING:
    from jaxtyping import Float

# A product of sparse matrices takes as long as about so many of LAPACK's multiplications for each of its own.
_SPARSE_COST = 150


class Draw(NamedTuple):
    """``log_volume`` is log |∂vector/∂noise|, and ``error`` is about how many sds rounding may have moved it."""

    vector: Float[np.ndarray, " size"]
    log_volume: float
    error: float


def draw(precision: Any, shift: Float[np.ndarray, " size"], count: int, noise: Float[np.ndarray, " size"]) -> Draw:
    """L⁻ᵀ (L⁻¹ shift + noise), where A has ``count`` rows. It is NaN unless Q is positive definite."""
    try:
        inverse = _inverse_root(precision[:count, :count])
        cross = inverse @ precision[:count, count:]
        dense = cross.toarray() if _dense_products(cross) < _sparse_products(cross) else None
        complement = precision[count:, count:].toarray()
        complement -= (cross.T @ cross).toarray() if dense is None else dense.T @ dense
        root = scipy.linalg.cholesky(complement.T, lower=True, overwrite_a=True, check_finite=False)
    except np.linalg.LinAlgError:
        return Draw(np.full(len(shift), np.nan), np.nan, np.inf)

    def solve(side: np.ndarray, trans: int) -> np.ndarray:
        return scipy.linalg.solve_triangular(root, side, trans, lower=True, check_finite=False)

    first = inverse @ shift[:count]
    mean = np.r_[first, solve(shift[count:] - cross.T @ first, 0)]
    border = solve((white := mean + noise)[count:], 1)
    sds = np.r_[inverse.diagonal(), 1 / np.diagonal(root)]
    error = np.finfo(float).eps * np.max(precision.diagonal() * sds**2) * (len(sds) + np.abs(mean).max())
    return Draw(np.r_[inverse.T @ (white[:count] - cross @ border), border], np.log(sds).sum(), error)


def work_of(precision: Any, count: int) -> float:
    """About how many of LAPACK's multiplications take as long as a draw. Only the pattern of nonzeros is read."""
    cross = precision[:count, count:]
    forming = min(_dense_products(cross), _sparse_products(cross))
    return cross.shape[1] ** 3 / 6 + forming + _SPARSE_COST * 10 * precision.nnz


def _dense_products(cross: Any) -> float:
    return cross.shape[0] * cross.shape[1] ** 2 / 2


def _sparse_products(cross: Any) -> float:
    return _SPARSE_COST * np.sum(np.diff(cross.indptr).astype(float) ** 2)


def _inverse_root(matrix: Any) -> Any:
    """R⁻¹, from all the blocks at once. The smaller ones are padded with the identity."""
    count, labels = connected_components(matrix, directed=False)
    order, sizes = np.argsort(labels, kind="stable"), np.bincount(labels)
    places = np.argsort(order) - (np.cumsum(sizes) - sizes)[labels]
    blocks, members = np.tile(np.eye(sizes.max()), (count, 1, 1)), np.full((count, sizes.max()), -1)
    entries, members[labels, places] = matrix.tocoo(), np.arange(len(labels))
    blocks[labels, places, places] = 0
    blocks[labels[entries.row], places[entries.row], places[entries.col]] = entries.data
    inverses = np.linalg.inv(np.linalg.cholesky(blocks))
    block, row, column = np.nonzero(np.tri(sizes.max(), dtype=bool) & (members >= 0)[:, :, None])
    places = members[block, row], members[block, column]
    return scipy.sparse.csr_array((inverses[block, row, column], places), matrix.shape)
