"""Sparse arrays whose entries are affine in a field's unknowns, with coefficients that the hyperparameters set.

They are worked out once, in NumPy. An *atom* is one number that the hyperparameters give, such as a group's sd.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from jbayes._core.ragged import distinct_rows, runs
from jbayes.planner._analysis.nodes import Unproved

# A design of more terms than this takes too long to read and too much memory.
MOST_TERMS = 1 << 23
# More atoms in a term than this come from a loop whose whole past reaches each step.
_MOST_ATOMS = 16


def require_sparse(count: float) -> None:
    if count > MOST_TERMS:
        raise Unproved("its design is too dense")


@dataclasses.dataclass(frozen=True)
class Polynomials:
    """A vector of ``size`` entries, each the sum of its terms: constant · unknown · a product of atoms.

    The terms are sorted by ``rows``. Unknown 0 and atom 0 are the number 1, and atom 2k is 1 / atom (2k - 1).
    """

    size: int
    rows: np.ndarray
    constants: np.ndarray
    unknowns: np.ndarray
    atoms: np.ndarray

    @classmethod
    def of(cls, size: int, constants: object = 1.0, unknowns: object = 0, atoms: object = 0) -> Polynomials:
        """One term for each entry, unless its constant is 0."""
        rows = np.flatnonzero(np.broadcast_to(np.asarray(constants), size))
        numbers, *labels = (np.broadcast_to(np.asarray(x), size)[rows] for x in (constants, unknowns, atoms))
        return cls(size, rows, numbers.astype(float), labels[0], labels[1][:, None][:, : int(labels[1].any())])

    def terms(self, chosen: np.ndarray, rows: np.ndarray | None = None, size: int | None = None) -> Polynomials:
        """The chosen terms, which may be given other rows."""
        rows, size = self.rows[chosen] if rows is None else rows, self.size if size is None else size
        return Polynomials(size, rows, self.constants[chosen], self.unknowns[chosen], self.atoms[chosen])

    def _terms_of(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The terms of these entries, and for each its place in ``index``."""
        lengths = np.bincount(self.rows, minlength=self.size)
        require_sparse(lengths[index].sum())
        return runs((np.cumsum(lengths) - lengths)[index], lengths[index])

    def __getitem__(self, index: np.ndarray) -> Polynomials:
        return self.terms(*self._terms_of(index.ravel()), size=index.size)

    def summed(self, into: np.ndarray, size: int) -> Polynomials:
        """With entry k added to entry ``into[k]`` of a new vector, and like terms joined."""
        rows = into[self.rows]
        first, kinds = distinct_rows(rows, self.unknowns, *self.atoms.T)
        totals = np.bincount(kinds, self.constants, len(first))
        joined = dataclasses.replace(self.terms(first, rows[first], size), constants=totals)
        return joined.terms(np.flatnonzero(totals))

    def __add__(self, other: Polynomials) -> Polynomials:
        both = stacked([self, other])
        order = np.argsort(rows := both.rows % self.size, kind="stable")
        return both.terms(order, rows[order], self.size)

    def __neg__(self) -> Polynomials:
        return dataclasses.replace(self, constants=-self.constants)

    def times(self, other: Polynomials, index: np.ndarray | None = None) -> Polynomials:
        """Each term times the entry of ``other`` in its row, or at its place in ``index``. At most one has unknowns."""
        theirs, ours = other._terms_of(self.rows if index is None else index)
        atoms = np.sort(np.hstack([self.atoms[ours], other.atoms[theirs]]), axis=1)
        if atoms.any(0).sum() > _MOST_ATOMS:
            raise Unproved("its coefficients are products of too many factors")
        constants, unknowns = (
            self.constants[ours] * other.constants[theirs],
            self.unknowns[ours] + other.unknowns[theirs],
        )
        return Polynomials(self.size, self.rows[ours], constants, unknowns, atoms[:, atoms.any(0)])

    def reciprocal(self) -> Polynomials:
        """Of entries that have one term each, with no unknown."""
        if (np.diff(self.rows) == 0).any():
            raise Unproved("it is divided by a sum of matrices")
        atoms = np.sort(np.where(self.atoms % 2, self.atoms + 1, np.maximum(self.atoms - 1, 0)), axis=1)
        return dataclasses.replace(self, constants=1 / self.constants, atoms=atoms)

    def coefficients(self) -> Polynomials:
        return dataclasses.replace(self, unknowns=np.zeros_like(self.unknowns))

    def substituted(self, table: Polynomials) -> Polynomials:
        """With unknown k replaced by entry k of the table."""
        return self.coefficients().times(table, self.unknowns).summed(np.arange(self.size), self.size)


def stacked(parts: Sequence[Polynomials]) -> Polynomials:
    parts = [Polynomials.of(0), *parts]
    starts, width = np.cumsum([0, *(part.size for part in parts)]), max(part.atoms.shape[1] for part in parts)
    return Polynomials(
        int(starts[-1]),
        np.concatenate([part.rows + start for part, start in zip(parts, starts, strict=False)]),
        np.concatenate([part.constants for part in parts]),
        np.concatenate([part.unknowns for part in parts]),
        np.vstack([np.pad(part.atoms, [(0, 0), (width - part.atoms.shape[1], 0)]) for part in parts]),
    )
