"""Sufficient statistics: all that an update needs of the data, in a form that merges."""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._core.precision import array_module, entry_point
from jbayes._core.records import format_table
from jbayes._linalg.rows import center_rows, compress_rows, safe_sqrt
from jbayes.conjugate._batched import Batched, apply
from jbayes.errors import DataError

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float


class Statistics(Batched):
    """A summary of data that ``update`` takes in their place. Summaries of shards merge with ``+``, in any order.

    It holds nothing of the prior. ``count`` is the number of observations, or their total weight.

    >>> prior = jb.conjugate.GaussianGamma(0.0, 1.0, 1.0, 1.0)
    >>> merged = prior.statistics([1.0, 2.0]) + prior.statistics([6.0])
    >>> float(merged.count), float(prior.update(merged).location)
    (3.0, 2.25)
    """

    count: Float[Array, " *batch"]
    # The model of the data, so that summaries of different models are never mixed.
    _kind: Any

    def _merge(self, other: Self) -> Self:
        raise NotImplementedError

    def _compact(self) -> Self:
        """The same statistics in a size that does not depend on the number of observations."""
        return self

    @property
    def valid(self) -> Bool[Array, " *batch"]:
        """False for each problem whose data were invalid."""
        return ~array_module().isnan(self.count)

    @entry_point
    def merge(self, *others: Self) -> Self:
        """The statistics of all the data behind these and ``others``."""
        for other in others:
            if not isinstance(other, Statistics):
                raise DataError(f"Statistics merge with statistics, not with {type(other).__name__}. Summarise first.")
            other._require_kind(self._kind)
        return functools.reduce(functools.partial(apply, type(self)._merge), others, self)

    def _require_kind(self, kind: Any) -> None:
        if self._kind != kind:
            raise DataError(f"These are statistics of {self._kind}, not of {kind}. Make them with the same model.")

    def __add__(self, other: Self) -> Self:
        return self.merge(other)

    def __radd__(self, other: Any) -> Self:
        # The built-in sum starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __repr__(self) -> str:
        if not isinstance(self.count, np.generic):
            return f"Statistics({self._kind}, batch_shape={np.shape(self.count)})"
        rows = [(name, np.array2string(vars(self)[name].ravel(), precision=5, threshold=8)) for name in self._axes]
        return format_table(["Statistics", str(self._kind)], rows)


class Sums(Statistics):
    """The weighted sums of the sufficient statistic T(x), and of log h(x), the part free of the parameters."""

    total: Float[Array, "*batch k"]
    log_base: Float[Array, " *batch"]

    def _merge(self, other: Self) -> Self:
        return jax.tree.map(operator.add, self, other)


def sums(weights: Float[Array, " n"], terms: Float[Array, "n k"], log_base: Float[Array, " n"] | float = 0.0) -> Sums:
    # A row of weight 0 is absent, even if its term is -∞.
    terms = jnp.where((weights[:, None] == 0) & jnp.isinf(terms), 0, terms)
    total = (weights[:, None] * terms).sum(0)
    return Sums._of(count=weights.sum(), total=total, log_base=(weights * log_base).sum(), _kind=None)


class Scatter(Statistics):
    """The weighted mean, and a root R of the scatter about it: RᵀR = Σₙ wₙ(xₙ - mean)(xₙ - mean)ᵀ."""

    mean: Float[Array, "*batch d"]
    root: Float[Array, "*batch r d"]

    def _compact(self) -> Self:
        # One column needs no factorisation, which would be a LAPACK call for each problem of a batch.
        single = self.root.shape[1] == 1
        return self._replace(root=safe_sqrt((self.root**2).sum(keepdims=True)) if single else compress_rows(self.root))

    def _merge(self, other: Self) -> Self:
        count, mean, between = center_rows(jnp.stack([self.mean, other.mean]), jnp.stack([self.count, other.count]))
        return self._replace(count=count, mean=mean, root=jnp.concatenate([self.root, other.root, between]))._compact()

    def _rows_about(self, location: Array | float, weight: Array | None = None) -> Float[Array, "rows d"]:
        """A root of scatter + weight (mean - location)(mean - location)ᵀ: by default the scatter about location."""
        offset = safe_sqrt(self.count if weight is None else weight) * (self.mean - location)
        return jnp.concatenate([offset[None], self.root])


def scatter(weights: Float[Array, " n"], rows: Float[Array, "n d"]) -> Scatter:
    """The centred rows are themselves a root of their scatter."""
    count, mean, centered = center_rows(rows, weights)
    return Scatter._of(count=count, mean=mean, root=centered, _kind=None)
