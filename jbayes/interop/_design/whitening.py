"""The coordinates in which a formula's weights are independent and alike a priori.

Each function gives a matrix T such that coef = T w. The prior of ``jb.regression`` is then put on w, whose columns are
XT. No origin, unit or baseline changes the prior that this puts on the curve.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jbayes._core.memory import require_memory
from jbayes.interop._design.blocks import Structure, Term

if TYPE_CHECKING:
    from jaxtyping import Float

_EPS = np.finfo(float).eps
# What is left of a column, once simpler terms are taken out, counts as their rounding below this fraction of its size.
_NEGLIGIBLE = 1e-10


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """The rows of a design that are fitted, and their weights, which are positive and sum to 1."""

    index: Any
    weights: Float[np.ndarray, " row"]

    def mean(self, columns: np.ndarray) -> np.ndarray:
        """Taken about the first row, so that a constant column is its own mean exactly."""
        return columns[0] + self.weights @ (columns - columns[0])

    def scale(self, columns: np.ndarray) -> np.ndarray:
        """As in ``jb.regression``: the sd, or for a constant column its size, or else 1."""
        mean = self.mean(columns)
        return _unit(_norms(self.rooted(columns - mean)), mean)

    def rooted(self, columns: np.ndarray) -> np.ndarray:
        """Columns whose inner products are the weighted means of the products of these."""
        return np.sqrt(self.weights)[:, None] * columns


class Root(NamedTuple):
    """``seen`` maps the weights that the data speak of. ``unseen`` maps the rest, whose columns in XT are 0."""

    seen: Float[np.ndarray, "column weight"]
    unseen: Float[np.ndarray, "column other"]


def prior_root(
    x: np.ndarray, structure: Structure, rows: Rows, intercept: bool, sparse: bool, left_out: Collection[int] = ()
) -> Root:
    """T for the columns of ``x`` but those ``left_out``, whose rows in it are 0.

    The plain columns are whitened, which makes the prior a mixture of Zellner's g-priors (Zellner and Siow, 1980). A
    basis function is divided by its sd, and whatever it multiplies is whitened. Where there are columns of both kinds,
    each kind has half of the prior variance of the curve, so that a large basis does not crowd out a few plain columns.
    """
    require_memory(32 * x.shape[1] ** 2, f"The prior on {x.shape[1]:,} columns", "Use fewer levels or interactions.")
    plain, curved, unseen = [np.zeros((x.shape[1], 0))], [np.zeros((x.shape[1], 0))], [np.zeros((x.shape[1], 0))]
    for block in structure.blocks:
        terms = [dataclasses.replace(t, columns=[k for k in t.columns if k not in left_out]) for t in block.terms]
        if not (index := [k for term in terms for k in term.columns]):
            continue
        centered, own = intercept and block.curve is None, structure.cofactors[:, index][rows.index]
        found = _block_root(own, [term for term in terms if term.columns], rows, centered, sparse)
        scale = 1 if block.curve is None else rows.scale(block.curve[rows.index, None])
        for target, part in zip((plain if block.curve is None else curved, unseen), found, strict=True):
            target.append(np.zeros((x.shape[1], part.shape[1])))
            target[-1][index] = part / scale
    first, second = np.hstack(plain), np.hstack(curved)
    if first.size and second.size:
        spread = np.sum(rows.rooted((x[rows.index] - intercept * rows.mean(x[rows.index])) @ second) ** 2)
        first *= np.sqrt(max(spread, 1) / first.shape[1])
    return Root(np.hstack([first, second]), np.hstack(unseen))


def standardizing_root(x: np.ndarray, rows: Rows) -> Root:
    """T for the prior of ``jb.regression`` on the columns as they are."""
    return Root(np.diag(1 / rows.scale(x[rows.index])), np.zeros((x.shape[1], 0)))


def _block_root(columns: np.ndarray, terms: list[Term], rows: Rows, centered: bool, sparse: bool) -> Root:
    """Columns that can fit any response are not whitened: every direction would be alike, and signal like noise."""
    mean = rows.mean(columns) * centered
    rooted = rows.rooted(columns - mean)
    size = _norms(rooted)
    scale = _unit(size, mean)
    rounding = _EPS * (2 * np.abs(mean) + 4 * max(columns.shape) ** 0.5 * size) / scale
    found = None if sparse else _whiten(rooted / scale, rounding)
    if found is None or found.seen.shape[1] >= len(columns) - centered:
        found = _term_by_term(rooted / scale, rounding, terms, rows, centered)
    return Root(found.seen / scale[:, None], found.unseen / scale[:, None])


def _whiten(columns: np.ndarray, rounding: np.ndarray) -> Root:
    """With X = U S Vᵀ, the matrix V S⁻¹ Vᵀ, whose kth weight is as like the kth coefficient as whitening allows.

    Where X lacks full rank it is V S⁻¹, without the directions that ``rounding`` in each column could have made.
    """
    _, singular, right = np.linalg.svd(np.linalg.qr(columns, mode="r"))
    singular = np.pad(singular, (0, len(right) - len(singular)))
    real = singular > np.linalg.norm(right * rounding, axis=1)
    seen = right[real].T / singular[real]
    return Root(seen @ right if real.all() else seen, right[~real].T)


def _term_by_term(columns: np.ndarray, rounding: np.ndarray, terms: list[Term], rows: Rows, centered: bool) -> Root:
    """Weights that each mean something alone, as a prior that prunes them needs.

    A number has one weight, and a category has one for each level, the baseline included. A term's columns lose what
    the simpler terms of the same inputs explain, so that x:z and I(x**2) do not depend on where x is 0.
    """
    count, ends = columns.shape[1], np.cumsum([len(term.columns) for term in terms])
    spans, seen, unseen = np.split(np.arange(count), ends[:-1]), [], []
    for number, (term, own) in enumerate(zip(terms, spans, strict=True)):
        mapping = np.zeros((count, len(own)))
        mapping[own], residual = np.eye(len(own)), columns[:, own]
        if simpler := [k for j in range(number) if terms[j].inputs <= term.inputs for k in spans[j]]:
            inverse = _whiten(columns[:, simpler], rounding[simpler]).seen
            below = columns[:, simpler] @ inverse
            mapping[simpler] = -inverse @ (below.T @ residual)
            residual = residual + columns[:, simpler] @ mapping[simpler]
        white = _whiten(residual, rounding[own] + _NEGLIGIBLE * bool(simpler))
        levels = residual if term.cells is None else _indicators(term, rows, centered)
        seen.append(mapping @ white.seen @ _directions(residual @ white.seen, levels))
        unseen.append(mapping @ white.unseen)
    return Root(np.hstack(seen), np.hstack(unseen))


def _indicators(term: Term, rows: Rows, centered: bool) -> np.ndarray:
    """The term's columns with no level left out."""
    assert term.cells is not None
    cells, numbers = np.unique(term.cells[rows.index], return_inverse=True)[1], term.numbers[rows.index]
    full = np.hstack([(cells[:, None] == np.arange(cells.max() + 1)) * column[:, None] for column in numbers.T])
    return rows.rooted(full - centered * rows.mean(full))


def _directions(orthonormal: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The coordinates of the columns' projections, as unit vectors. Of those that differ only in sign, one is kept."""
    found = orthonormal.T @ columns
    found = found[:, _norms(found) > _NEGLIGIBLE * _norms(columns)]
    found /= _norms(found)
    return found[:, ~np.triu(np.abs(found.T @ found) > 1 - _NEGLIGIBLE, 1).any(axis=0)]


def _unit(sd: np.ndarray, mean: np.ndarray) -> np.ndarray:
    return np.where(sd > 4 * _EPS * np.abs(mean), sd, np.where(mean == 0, 1, np.abs(mean)))


def _norms(columns: np.ndarray) -> np.ndarray:
    """In units of its largest entry, no column's squares overflow or underflow."""
    unit = np.abs(columns).max(axis=0, initial=0)
    return unit * np.linalg.norm(columns / np.where(unit > 0, unit, 1), axis=0)
