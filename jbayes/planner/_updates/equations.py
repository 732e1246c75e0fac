"""The normal equations of a Gaussian block, with group effects kept sparse.

The unknowns are D dense weights, and k vectors of G group effects of which a row touches one group only. The groups are
eliminated first, each on its own, so the cost is linear in G.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jbayes._linalg.elimination import eliminate
from jbayes._linalg.rows import triangular_root
from jbayes.planner._analysis.indexing import Owners

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# With so few columns, products and sums that fuse beat a small matrix product for each chain.
_FEW_COLUMNS = 4
# A pivot that has lost all but this many roundings of its diagonal entry is not to be trusted.
_LEAST_PIVOT = 200
# Nor is a log integral whose rounding error may be larger than this.
_MOST_ROUNDING = 0.02


class Vector(NamedTuple):
    """A value for each unknown."""

    dense: Float[Array, " d"]
    groups: tuple[Float[Array, " g"], ...]


class Rows(NamedTuple):
    """Residuals that change by ``dense``ᵀ δw + Σᵢ ``groups[i]`` δuᵢ[owner]. None stands for zeros."""

    dense: Float[Array, "d n"] | None
    groups: tuple[Float[Array, " n"] | None, ...]
    residual: Float[Array, " n"]

    def moved_by(self, change: Vector) -> Rows:
        """For rows that have one group each, in order."""
        residual = self.residual if self.dense is None else self.residual + _project(change.dense, self.dense)
        products = (z * u for z, u in zip(self.groups, change.groups, strict=True) if z is not None)
        return self._replace(residual=sum(products, residual))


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


def compress(rows: Rows, owners: Owners | None) -> list[Rows]:
    """At most kG + D + 1 rows with the same sum of squares for any unknowns: a QR factorisation, group by group."""
    rest = rows.residual[None] if rows.dense is None else jnp.concatenate([rows.dense, rows.residual[None]])
    groups: list[Any] = list(rows.groups)
    parts = []

    def finish(matrix: Array, coefficients: list[Any]) -> Rows:
        return Rows(None if rows.dense is None else matrix[:-1], tuple(coefficients), matrix[-1])

    for index in [index for index, column in enumerate(groups) if column is not None]:
        assert owners is not None
        norm = jnp.sqrt(owners.sum(groups[index] ** 2))
        unit, groups[index] = groups[index] * owners.take(jnp.where(norm > 0, 1 / norm, 0)), None
        tops: list[Any] = [None if z is None else owners.sum(unit * z) for z in groups]
        groups = [None if z is None else z - unit * owners.take(top) for z, top in zip(groups, tops, strict=True)]
        top = owners.sum((unit * rest).T)
        rest, tops[index] = rest - unit * owners.take(top).T, norm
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


class Equations(NamedTuple):
    """log p(x + δ) = ``level`` + bᵀδ - ½ δᵀQδ. The parts of Q are named by the unknowns that they join.

    The dense unknowns' ``diagonal`` is kept apart and overrides that of ``dense_dense``, since most priors touch
    nothing else. ``group_group[i][j]`` is kept for j ≥ i.
    """

    level: Float[Array, ""]
    shift: Vector
    diagonal: Float[Array, " d"]
    dense_dense: Float[Array, "d d"]
    dense_group: tuple[Float[Array, "d g"], ...]
    group_group: tuple[dict[int, Float[Array, " g"]], ...]

    @staticmethod
    def zeros(dense: int, vectors: int, groups: int) -> Equations:
        blank = jnp.zeros(groups)
        return Equations(
            jnp.zeros(()),
            Vector(jnp.zeros(dense), (blank,) * vectors),
            jnp.zeros(dense),
            jnp.zeros((dense, dense)),
            (jnp.zeros((dense, groups)),) * vectors,
            tuple(dict.fromkeys(range(i, vectors), blank) for i in range(vectors)),
        )

    def plus(self, other: Equations) -> Equations:
        return jax.tree.map(operator.add, self, other)

    def of_rows(self, rows: Rows, owners: Owners | None, weight: Any) -> Equations:
        """The equations of -½ Σ weight · residual², with these zeros wherever the rows give nothing."""
        dense_dense, dense = self.dense_dense, self.shift.dense
        shifts, cross, pairs = list(self.shift.groups), list(self.dense_group), tuple(map(dict, self.group_group))
        if rows.dense is not None:
            dense_dense, dense = _products(rows.dense, weight, -rows.residual)
        for i, z in enumerate(rows.groups):
            if z is not None and owners is not None:
                shifts[i] = -owners.sum(weight * z * rows.residual)
                cross[i] = cross[i] if rows.dense is None else owners.sum((weight * z * rows.dense).T).T
                others = ((j, other) for j, other in enumerate(rows.groups) if j >= i and other is not None)
                pairs[i].update({j: owners.sum(weight * z * other) for j, other in others})
        level = -jnp.sum(weight * rows.residual**2) / 2
        return Equations(
            level, Vector(dense, tuple(shifts)), jnp.diagonal(dense_dense), dense_dense, tuple(cross), pairs
        )

    def scaled(self, multiplier: Any, columns: Vector) -> Equations:
        """The equations with every weight times ``multiplier``, and each unknown's column times its entry."""
        c, u = columns
        shift = jax.tree.map(operator.mul, self.shift, columns)
        cross = tuple(c[:, None] * part * scale for part, scale in zip(self.dense_group, u, strict=True))
        pairs = tuple({j: u[i] * part * u[j] for j, part in row.items()} for i, row in enumerate(self.group_group))
        whole = Equations(self.level, shift, c * c * self.diagonal, c[:, None] * self.dense_dense * c, cross, pairs)
        return jax.tree.map(lambda part: multiplier * part, whole)

    def at(self, change: Vector) -> Array:
        w, u = change
        value = self.level + w @ (self.shift.dense - self.matrix @ w / 2)
        for i, pairs in enumerate(self.group_group):
            coupled = sum(part * u[j] * (0.5 if j == i else 1) for j, part in pairs.items())
            value += u[i] @ (self.shift.groups[i] - w @ self.dense_group[i] - coupled)
        return value

    def log_integral(self) -> Array:
        """log ∫ p dδ up to a constant. NaN where rounding decides it, as when the peak is millions of sds away."""
        (w, u), value = self.solve(jax.tree.map(jnp.zeros_like, self.shift))
        size = jnp.abs(self.level) + w**2 @ self.diagonal + sum(x**2 @ self.group_group[i][i] for i, x in enumerate(u))
        eps = jnp.finfo(value.dtype).eps
        return jnp.where(eps * size < _MOST_ROUNDING + eps**0.5 * jnp.abs(value), value, jnp.nan)

    @property
    def matrix(self) -> Float[Array, "d d"]:
        return jnp.where(jnp.eye(len(self.diagonal), dtype=bool), self.diagonal, self.dense_dense)

    def solve(self, noise: Vector, eliminate: Any = eliminate) -> tuple[Vector, Array]:
        """δ drawn with this standard normal noise, and log ∫ p dδ up to a constant. NaN if Q is nearly singular."""
        (dense, shifts), dense_dense = (self.shift.dense, list(self.shift.groups)), self.matrix
        cross, pairs = list(self.dense_group), tuple(map(dict, self.group_group))
        log_integral, sound = self.level, jnp.bool(True)
        tolerance = _LEAST_PIVOT * jnp.finfo(dense.dtype).eps
        for i, row in enumerate(pairs):
            inverse = 1 / row[i]
            sound &= jnp.all(row[i] > tolerance * self.group_group[i][i])
            log_integral += jnp.sum(shifts[i] ** 2 * inverse - jnp.log(row[i])) / 2
            square, product = _products(cross[i], inverse, shifts[i])
            dense_dense, dense = dense_dense - square, dense - product
            for j in range(i + 1, len(pairs)):
                ratio = row[j] * inverse
                shifts[j], cross[j] = shifts[j] - ratio * shifts[i], cross[j] - ratio * cross[i]
                pairs[j].update({m: part - ratio * row[m] for m, part in pairs[j].items()})
        w, pivots, square = eliminate(dense_dense, dense, noise.dense)
        sound &= jnp.all(pivots > tolerance * self.diagonal)
        log_integral += (square - jnp.log(pivots).sum()) / 2
        u: dict[int, Array] = {}
        for i, row in reversed(list(enumerate(pairs))):
            known = sum((row[j] * value for j, value in u.items()), _project(w, cross[i]))
            u[i] = (shifts[i] + jnp.sqrt(row[i]) * noise.groups[i] - known) / row[i]
        result = Vector(w, tuple(u[i] for i in range(len(pairs)))), log_integral
        return jax.tree.map(lambda part: jnp.where(sound, part, jnp.nan), result)
