"""The Gaussian that stands for a field given its hyperparameters, as sums that no longer run over the rows.

A *column* is an unknown times a product of atoms. With z the vector of all columns, log q = -zᵀ G z / 2, where the Gram
matrix G depends on the data alone. Column 0 is the number 1.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jbayes._core.precision import array_module
from jbayes._core.ragged import distinct_rows, padded
from jbayes._linalg.ordering import Ordering, minimum_degree
from jbayes._linalg.sparse import Entries, Sparse
from jbayes._linalg.tape import take
from jbayes.planner._analysis.nodes import Unproved
from jbayes.planner._fields.design import Design
from jbayes.planner._fields.polynomials import Polynomials, require_sparse, stacked

if TYPE_CHECKING:
    from jaxtyping import Array

# The diagonal is raised by this share for the unknowns of a constraint, without which it may be singular.
_RIDGE = 1e-8
# A factorisation may take this many products, and this many more for each unknown.
_FREE_PRODUCTS, _PRODUCTS_PER_UNKNOWN = 300_000, 800
# The Gram matrix may take this many products to work out.
_MOST_GRAM_PRODUCTS = 1 << 27


class Sites(NamedTuple):
    """For each entry η of the predictors, the quadratic slope · η - curvature · η² / 2 that stands for its terms."""

    slopes: Any
    curvatures: Any

    @classmethod
    def about(cls, center: Any, offsets: Any, slopes: Any) -> Sites:
        """With the mean slope and curvature over these offsets. By Stein's lemma, slopes give curvatures."""
        curvatures = array_module().fmax(-(slopes * offsets).sum(0) / (offsets**2).sum(0), 0)
        return cls(slopes.mean(0) + curvatures * center, curvatures)


def multiplied(atoms: Array, products: Any) -> Array:
    """The product of the atoms that each row lists."""
    return functools.reduce(jnp.multiply, take(atoms, products.T), jnp.ones((len(products), *atoms.shape[1:])))


class Sums(NamedTuple):
    """The constants of a data set's Gaussian: each term adds constant · a product of its own atoms to its owner."""

    owners: np.ndarray
    constants: np.ndarray
    products: np.ndarray

    @classmethod
    def of(cls, owners: np.ndarray, constants: np.ndarray, products: np.ndarray) -> tuple[Sums, np.ndarray]:
        """The distinct sums, as told apart by their values at random atoms, and which of them each owner has."""
        atoms = np.r_[1, 1 + np.random.default_rng(0).random(products.max(initial=0))]
        first, kinds = distinct_rows(np.bincount(owners, constants * atoms[products].prod(1)))
        kept = np.isin(owners, first)
        return cls(kinds[owners[kept]], constants[kept], products[kept][:, products.any(0)]), kinds

    def at(self, atoms: Array, count: int) -> Array:
        return jnp.zeros(count).at[self.owners].add(self.constants * multiplied(atoms, self.products))


def most_products(size: int) -> int:
    """What the factorisation for so many unknowns may take."""
    return _FREE_PRODUCTS + _PRODUCTS_PER_UNKNOWN * size


def ordering_of(pattern: Any) -> Ordering | None:
    """None if a factorisation would cost too much."""
    return minimum_degree(pattern, most_products(pattern.shape[0]))


@dataclasses.dataclass(frozen=True)
class Columns:
    """A design as sparse matrices over its columns, whose unknowns are numbered from 1 in the order of elimination.

    ``gram`` is the part of G that the quadratics give.
    """

    design: Design
    ordering: Ordering
    unknowns: np.ndarray
    atoms: np.ndarray
    left: Any
    right: Any
    predictors: Any
    values: Any
    gram: Any
    constraints: Any

    @classmethod
    def of(cls, design: Design, order: Callable[[Any], Ordering | None] = ordering_of) -> Columns | None:
        """None if the precision matrix would fill in too far."""
        parts = design.left, design.right, design.predictors, design.values, design.constraints
        whole = stacked([Polynomials.of(1), *parts])
        first, columns = distinct_rows(whole.unknowns, *whole.atoms.T)
        matrix = scipy.sparse.csr_array((whole.constants, (whole.rows, columns)), (whole.size, len(first)))
        ends = np.cumsum([1, *(part.size for part in parts)])
        left, right, predictors, values, constraints = (matrix[ends[k] : ends[k + 1]] for k in range(len(parts)))
        unknowns = whole.unknowns[first]

        lengths = [np.diff(x.indptr).astype(float) for x in (left, right, predictors)]
        if lengths[0] @ lengths[1] + lengths[2] @ lengths[2] > _MOST_GRAM_PRODUCTS:
            raise Unproved("its design is too dense")
        gram = -(half := left.T @ right) - half.T
        pattern = (abs(gram) + abs(predictors).T @ abs(predictors)).tocoo()
        require_sparse(pattern.nnz)
        size, pairs = design.size, (unknowns[pattern.row], unknowns[pattern.col])
        graph = scipy.sparse.csr_array((np.ones(pattern.nnz, bool), pairs), (size + 1, size + 1))[1:, 1:]
        if (ordering := order(graph)) is None:
            return None
        unknowns = np.r_[0, ordering.places + 1][unknowns]
        return cls(design, ordering, unknowns, whole.atoms[first], left, right, predictors, values, gram, constraints)

    def gram_with(self, sites: Sites) -> Any:
        slopes, count = self.predictors.T @ sites.slopes, len(self.unknowns)
        linear = scipy.sparse.csr_array((slopes, (np.zeros(count, int), np.arange(count))), (count, count))
        gram = self.gram + self.predictors.T @ (self.predictors * sites.curvatures[:, None]) - linear - linear.T
        constrained = np.isin(self.unknowns, self.unknowns[self.constraints.indices])
        return gram + scipy.sparse.diags_array(_RIDGE * constrained * gram.diagonal())

    def scaling(self, atoms: np.ndarray) -> Any:
        """The matrix that takes (1, w) to z, given the values of the atoms."""
        count = len(self.unknowns)
        entries = atoms[self.atoms].prod(1), self.unknowns, np.arange(count + 1)
        return scipy.sparse.csr_array(entries, (count, self.design.size + 1))

    def on_tapes(self, sites: Sites, invertible: bool, last: int | None) -> tuple[Sparse, np.ndarray, Sums | None]:
        """The Gaussian for compiled code, and for each of its inputs the atoms whose product that is.

        In a batch, the atoms after the ``last`` are a data set's own. The Gaussian's constants then only number
        the sums of those, which each data set works out once for a run.
        """
        gram, wide, values = self.gram_with(sites).tocoo(), self.constraints.tocoo(), self.values.tocoo()
        first, second = self.unknowns[gram.row], self.unknowns[gram.col]
        lower, side = (first >= second) & (second > 0), (first == 0) & (second > 0)
        groups = [
            (first[lower] - 1, gram.row[lower], gram.col[lower], gram.data[lower]),
            (0 * first[side], gram.row[side], gram.col[side], -gram.data[side]),
            (1 + wide.row, 0 * wide.col, wide.col, wide.data),
            (values.row, 0 * values.col, values.col, values.data),
        ]
        rows, others, columns, constants = map(np.concatenate, zip(*groups, strict=True))
        products, sums = np.sort(np.hstack([self.atoms[others], self.atoms[columns]]), axis=1), None
        group = np.repeat([0, 1, 1, 2], [len(own[0]) for own in groups])
        columns = (self.unknowns[columns] - 1) % (self.design.size + 1)
        if last is not None:
            own, products = np.maximum(products - last, 0), np.sort(products * (products <= last), axis=1)
            kept, owners = distinct_rows(group, rows, columns, *products.T)
            sums, constants = Sums.of(owners, constants, own)
            group, rows, columns, products = group[kept], rows[kept], columns[kept], products[kept]
        distinct, inputs = distinct_rows(0 * rows, *products.T)
        products = padded(products[distinct][:, products.any(0)])
        parts = (Entries(*(array[group == k] for array in (rows, columns, constants, inputs))) for k in range(3))
        gaussian = Sparse.of(self.ordering, len(products), next(parts), next(parts), next(parts), invertible)
        return gaussian, products, sums
