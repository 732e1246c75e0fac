"""Powers and Legendre polynomials, with interactions."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._core.inputs import as_count, as_positive
from jbayes._core.precision import entry_point
from jbayes._core.records import record, static
from jbayes._linalg.rows import center_rows, safe_sqrt
from jbayes.basis._base import Basis
from jbayes.basis._family import Family, as_bounds, as_per_column, nonzero_length, side_by_side
from jbayes.errors import DataError

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float

MAX_DEGREE = 500

# The (column, power) of each factor.
Term = tuple[tuple[int, int], ...]


@entry_point
def polynomial(
    degree: int,
    *,
    interactions: bool = True,
    orthogonal: bool = False,
    constant: bool = False,
    center: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    bounds: ArrayLike | None = None,
) -> Basis:
    """The powers z, z², ..., z^degree of z = (x - center) / scale, by default with the mean and sd of each column.

    Several columns give every product up to that total degree, or with ``interactions=False`` only each column's own
    powers. ``constant=True`` puts a column of ones first. ``orthogonal=True`` replaces zᵏ by √(2k + 1) Pₖ(z), with Pₖ
    the Legendre polynomial and the range mapped to [-1, 1]: the same functions are spanned, stably at high degree.

    The orthogonal form is orthonormal for inputs spread evenly over the range, and less well conditioned for skewed
    ones. A prior on its weights is a different prior on curves. For the textbook's powers from x⁰ on, pass
    ``center=0.0, scale=1.0, constant=True``.

    >>> jb.basis.polynomial(2, center=0.0, scale=1.0, constant=True)([2.0, 3.0])
    array([[1., 2., 4.],
           [1., 3., 9.]])
    >>> jb.basis.polynomial(2).names(["a", "b"])
    ('a', 'b', 'a^2', 'a:b', 'b^2')
    """
    degree = as_count("degree", degree)
    if degree > MAX_DEGREE:
        raise DataError(f"degree must be at most {MAX_DEGREE}, not {degree}. For more detail, use splines.")
    return Polynomial(
        *as_bounds(bounds),
        num_inputs=None,
        center=as_per_column("center", center),
        scale=as_per_column("scale", scale, as_positive),
        degree=degree,
        interactions=bool(interactions),
        orthogonal=bool(orthogonal),
        constant=bool(constant),
    )


@record
class Polynomial(Family):
    center: Any
    scale: Any
    degree: int = static()
    interactions: bool = static()
    orthogonal: bool = static()
    constant: bool = static()

    _per_column = ("center", "scale")

    def _count(self, num_inputs: int) -> int:
        varying = math.comb(num_inputs + self.degree, self.degree) - 1
        return self.constant + (varying if self.interactions else num_inputs * self.degree)

    def _terms(self, num_inputs: int) -> list[Term]:
        """The terms in order of total degree."""
        terms: list[Term] = [()] if self.constant else []
        for total in range(1, self.degree + 1):
            if self.interactions:
                choices = itertools.combinations_with_replacement(range(num_inputs), total)
                terms += [tuple(collections.Counter(choice).items()) for choice in choices]
            else:
                terms += [((column, total),) for column in range(num_inputs)]
        return terms

    def _names(self, columns: tuple[str, ...]) -> Iterable[str]:
        def factor(name: str, power: int) -> str:
            return f"P{power}({name})" if self.orthogonal else name if power == 1 else f"{name}^{power}"

        return [":".join(factor(columns[c], k) for c, k in term) or "1" for term in self._terms(len(columns))]

    def _defaults(self, x: Array, weights: Array) -> dict[str, Array]:
        if self.orthogonal:
            return {"center": self.low + (self.high - self.low) / 2, "scale": self._span() / 2}
        total, mean, deviations = center_rows(x, weights)
        # In units of the range, squares neither overflow nor vanish.
        sd = self._span() * safe_sqrt(((deviations / self._span()) ** 2).sum(0) / total)
        return {"center": mean, "scale": nonzero_length(sd, mean)}

    def _evaluate(self, x: Array) -> Array:
        z = (x - self.center) / self.scale
        table = side_by_side(_legendre(z, self.degree) if self.orthogonal else _powers(z, self.degree))
        terms = self._terms(x.shape[1])
        if not any(terms):
            return jnp.ones((len(x), len(terms)), x.dtype)
        # Short terms are padded with entry 0 of the table, which is 1.
        factors = itertools.zip_longest(*([c * (self.degree + 1) + k for c, k in term] for term in terms), fillvalue=0)
        return functools.reduce(jnp.multiply, (table[:, np.array(entries)] for entries in factors))

    def __repr__(self) -> str:
        flags = {"orthogonal": self.orthogonal, "constant": self.constant}
        first = self.degree if self.interactions else f"{self.degree}, interactions=False"
        return self._describe("polynomial", first, **flags, center=self.center, scale=self.scale)


def _powers(z: Float[Array, "n d"], degree: int) -> Float[Array, "n d k"]:
    return jnp.stack([z**power for power in range(degree + 1)], axis=-1)


def _legendre(z: Float[Array, "n d"], degree: int) -> Float[Array, "n d k"]:
    """√(2k + 1) Pₖ(z) for k = 0, ..., degree, from (k + 1) Pₖ₊₁ = (2k + 1) z Pₖ - k Pₖ₋₁."""

    def step(last: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], Array]:
        before, current = last
        return (current, ((2 * k + 1) * z * current - k * before) / (k + 1)), jnp.sqrt(2 * k + 1) * current

    _, values = lax.scan(step, (jnp.zeros_like(z), jnp.ones_like(z)), jnp.arange(degree + 1, dtype=z.dtype))
    return jnp.moveaxis(values, 0, -1)
