"""A precision that is block-diagonal with a dense border, as for group effects beside shared weights.

The unknowns are D dense weights, and k vectors of G group effects of which a row touches one group only. The groups are
eliminated first, each on its own, which leaves the border's Schur complement. So the cost is linear in G.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jbayes._core.records import record
from jbayes._linalg.diagonal import Diagonal
from jbayes._linalg.precision import Canonical, Elimination, Unfactored
from jbayes._linalg.rows import triangular_root
from jbayes._linalg.unrolled import eliminate

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# With so few columns, products and sums that fuse beat a small matrix product for each chain.
_FEW_COLUMNS = 4


class Vector(NamedTuple):
    """A value for each unknown."""

    dense: Float[Array, " d"]
    groups: tuple[Float[Array, " g"], ...]


def _project(vector: Float[Array, " d"], matrix: Float[Array, "d n"]) -> Float[Array, " n"]:
    if len(vector) > _FEW_COLUMNS:
        return vector @ matrix
    return sum(map(operator.mul, vector, matrix), jnp.zeros(matrix.shape[1], matrix.dtype))


def _products(matrix: Float[Array, "d n"], weight: Any, vector: Float[Array, " n"]) -> tuple[Array, Array]:
    """A diag(weight) Aᵀ and A diag(weight) vector."""
    weighted = matrix * weight
    if len(matrix) > _FEW_COLUMNS:
        return weighted @ matrix.T, matrix @ (weight * vector)
    return jnp.sum(weighted[:, None] * matrix, -1), jnp.sum(weighted * vector, -1)


@record
class Grouped(Unfactored):
    """The parts of Q are named by the unknowns that they join. ``group_group[i][j]`` is kept for j ≥ i.

    The border's diagonal is kept apart and overrides that of ``dense_dense``, since most priors touch nothing else.
    """

    dense_diagonal: Float[Array, " d"]
    dense_dense: Float[Array, "d d"]
    dense_group: tuple[Float[Array, "d g"], ...]
    group_group: tuple[dict[int, Float[Array, " g"]], ...]

    @property
    def border(self) -> Float[Array, "d d"]:
        return jnp.where(jnp.eye(len(self.dense_diagonal), dtype=bool), self.dense_diagonal, self.dense_dense)

    def diagonal(self) -> Vector:
        return Vector(self.dense_diagonal, tuple(row[i] for i, row in enumerate(self.group_group)))

    def quadratic(self, vector: Vector) -> Array:
        w, u = vector
        value = w @ self.border @ w
        for i, row in enumerate(self.group_group):
            coupled = sum(part * u[j] * (1 if j == i else 2) for j, part in row.items())
            value += u[i] @ (2 * w @ self.dense_group[i] + coupled)
        return value

    def scaled(self, columns: Vector) -> Grouped:
        c, u = columns
        cross = tuple(c[:, None] * part * scale for part, scale in zip(self.dense_group, u, strict=True))
        pairs = tuple({j: u[i] * part * u[j] for j, part in row.items()} for i, row in enumerate(self.group_group))
        return Grouped(c * c * self.dense_diagonal, c[:, None] * self.dense_dense * c, cross, pairs)

    def eliminate(self, shift: Vector, noise: Vector, differentiable: bool = False) -> Elimination:
        dense, shifts, border = shift.dense, list(shift.groups), self.border
        cross, pairs = list(self.dense_group), tuple(map(dict, self.group_group))
        squares = []
        for i, row in enumerate(pairs):
            inverse = 1 / row[i]
            squares.append(jnp.sum(shifts[i] ** 2 * inverse))
            square, product = _products(cross[i], inverse, shifts[i])
            border, dense = border - square, dense - product
            for j in range(i + 1, len(pairs)):
                ratio = row[j] * inverse
                shifts[j], cross[j] = shifts[j] - ratio * shifts[i], cross[j] - ratio * cross[i]
                pairs[j].update({m: part - ratio * row[m] for m, part in pairs[j].items()})
        w, pivots, square = eliminate(border, dense, noise.dense, differentiable)
        u: dict[int, Array] = {}
        for i, row in reversed(list(enumerate(pairs))):
            known = sum((row[j] * value for j, value in u.items()), _project(w, cross[i]))
            u[i] = Diagonal(row[i]).eliminate(shifts[i] - known, noise.groups[i]).draw
        draw = Vector(w, tuple(u[i] for i in range(len(pairs))))
        return Elimination(draw, Vector(pivots, tuple(row[i] for i, row in enumerate(pairs))), sum(squares, square))


def zero_gaussian(dense: int, vectors: int, groups: int) -> Canonical:
    """The constant log density 0 over D, k and G unknowns, to which terms are added."""
    blank = jnp.zeros(groups)
    cross = (jnp.zeros((dense, groups)),) * vectors
    pairs = tuple(dict.fromkeys(range(i, vectors), blank) for i in range(vectors))
    precision = Grouped(jnp.zeros(dense), jnp.zeros((dense, dense)), cross, pairs)
    return Canonical(jnp.zeros(()), Vector(jnp.zeros(dense), (blank,) * vectors), precision)


class Membership(Protocol):
    """The group that each row belongs to."""

    def sum(self, rows: Float[Array, "n ..."]) -> Float[Array, "g ..."]:
        """The sum of each group's rows."""

    def take(self, entries: Float[Array, "g ..."]) -> Float[Array, "#n ..."]:
        """Each row's entry."""


class Rows(NamedTuple):
    """Residuals that change by ``dense``ᵀ δw + Σᵢ ``groups[i]`` δuᵢ[group]. None stands for zeros."""

    dense: Float[Array, "d n"] | None
    groups: tuple[Float[Array, " n"] | None, ...]
    residual: Float[Array, " n"]

    def moved_by(self, change: Vector) -> Rows:
        """For rows that have one group each, in order."""
        residual = self.residual if self.dense is None else self.residual + _project(change.dense, self.dense)
        products = (z * u for z, u in zip(self.groups, change.groups, strict=True) if z is not None)
        return self._replace(residual=sum(products, residual))

    def gaussian(self, zeros: Canonical, members: Membership | None, weight: Any) -> Canonical:
        """-½ Σ weight · residual² as a function of δ, with these zeros wherever the rows give nothing."""
        border, dense, shifts = zeros.precision.dense_dense, zeros.shift.dense, list(zeros.shift.groups)
        cross, pairs = list(zeros.precision.dense_group), tuple(map(dict, zeros.precision.group_group))
        if self.dense is not None:
            border, dense = _products(self.dense, weight, -self.residual)
        for i, z in enumerate(self.groups):
            if z is not None and members is not None:
                shifts[i] = -members.sum(weight * z * self.residual)
                cross[i] = cross[i] if self.dense is None else members.sum((weight * z * self.dense).T).T
                others = ((j, other) for j, other in enumerate(self.groups) if j >= i and other is not None)
                pairs[i].update({j: members.sum(weight * z * other) for j, other in others})
        precision = Grouped(jnp.diagonal(border), border, tuple(cross), pairs)
        return Canonical(-jnp.sum(weight * self.residual**2) / 2, Vector(dense, tuple(shifts)), precision)


def compress(rows: Rows, members: Membership | None) -> list[Rows]:
    """At most kG + D + 1 rows with the same sum of squares for any unknowns: a QR factorisation, group by group."""
    rest = rows.residual[None] if rows.dense is None else jnp.concatenate([rows.dense, rows.residual[None]])
    groups: list[Any] = list(rows.groups)
    parts = []

    def finish(matrix: Array, coefficients: list[Any]) -> Rows:
        return Rows(None if rows.dense is None else matrix[:-1], tuple(coefficients), matrix[-1])

    for index in [index for index, column in enumerate(groups) if column is not None]:
        assert members is not None
        norm = jnp.sqrt(members.sum(groups[index] ** 2))
        unit, groups[index] = groups[index] * members.take(jnp.where(norm > 0, 1 / norm, 0)), None
        tops: list[Any] = [None if z is None else members.sum(unit * z) for z in groups]
        groups = [None if z is None else z - unit * members.take(top) for z, top in zip(groups, tops, strict=True)]
        top = members.sum((unit * rest).T)
        rest, tops[index] = rest - unit * members.take(top).T, norm
        parts.append(finish(top.T, tops))
    root = triangular_root(rest.T) if parts or rows.dense is None else _joint_root(rows.dense, rows.residual)
    return [*parts, finish(root.T, groups)]


@custom_vmap
def _joint_root(dense: Float[Array, "d n"], residual: Float[Array, " n"]) -> Float[Array, "d+1 d+1"]:
    return triangular_root(jnp.concatenate([dense, residual[None]]).T)


@_joint_root.def_vmap
def _joint_roots(count: int, batched: list[bool], dense: Array, residuals: Array) -> tuple[Array, bool]:
    """Data sets that share their columns share one factorisation, on which each residual is projected."""
    if batched[0] or dense.shape[1] <= len(dense):
        return jax.vmap(_joint_root.fun, [0 if flag else None for flag in batched])(dense, residuals), True
    q, r = jnp.linalg.qr(dense.T)
    top = residuals @ q
    last = jnp.concatenate([top, jnp.linalg.norm(residuals - top @ q.T, axis=1, keepdims=True)], axis=1)
    left = jnp.broadcast_to(jnp.pad(r, ((0, 1), (0, 0))), (count, len(r) + 1, len(r)))
    return jnp.concatenate([left, last[..., None]], axis=2), True
