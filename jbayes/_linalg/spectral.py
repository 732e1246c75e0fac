"""A precision by its eigenvectors, along which a new multiple of the identity or of the data costs O(M) to take in."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

from jbayes._core.records import record
from jbayes._linalg.dense import Dense
from jbayes._linalg.precision import Precision
from jbayes._linalg.rows import safe_sqrt

if TYPE_CHECKING:
    from jaxtyping import Array, Float


@record
class Complement:
    """The covariance ``variance`` (I - VVᵀ), across k orthonormal ``axes`` V. Where k = M, every result is 0."""

    axes: Float[Array, "m k"]
    variance: Float[Array, "*n"]

    @property
    def is_empty(self) -> bool:
        return self.axes.shape[1] >= len(self.axes)

    def _part(self, vectors: Float[Array, "... m"]) -> Float[Array, "... m"]:
        return vectors - (vectors @ self.axes) @ self.axes.T

    def times(self, vectors: Float[Array, "... m"]) -> Any:
        return 0 if self.is_empty else self.variance * self._part(vectors)

    def matrix(self) -> Any:
        return self.times(jnp.eye(len(self.axes), dtype=self.axes.dtype))

    def variances_of(self, rows: Float[Array, "p m"]) -> Any:
        """The variance of each row's product with a draw, shaped (p, *n)."""
        return 0 if self.is_empty else jnp.multiply.outer(jnp.sum(self._part(rows) ** 2, axis=1), self.variance)

    def sample(self, noise: Any) -> Any:
        return 0 if self.is_empty else safe_sqrt(self.variance)[..., None] * self._part(noise)


@record
class Spectral(Precision):
    """Q⁻¹ = V diag(``variances``) Vᵀ + ``rest`` (I - VVᵀ), with V the ``axes``. Several vectors are given as rows.

    It holds variances, so that a direction may be certain. For draws and for ``variances_of``, leading axes may run
    over several matrices with one V. A square V need be orthonormal only for ``logdet``.
    """

    axes: Float[Array, "m k"]
    variances: Float[Array, "*n k"]
    rest: Float[Array, "*n"]

    @classmethod
    def of_covariance(cls, matrix: Float[Array, "m m"]) -> Spectral:
        """It may have any rank. An eigenvalue that rounding has made negative is 0."""
        variances, axes = jnp.linalg.eigh(matrix)
        return cls(axes, jnp.maximum(variances, 0), jnp.zeros((), matrix.dtype))

    @property
    def complement(self) -> Complement:
        return Complement(self.axes, self.rest)

    def solve(self, shift: Float[Array, "*p m"]) -> Float[Array, "*p m"]:
        return (shift @ self.axes * self.variances) @ self.axes.T + self.complement.times(shift)

    def logdet(self) -> Array:
        spare = len(self.axes) - self.axes.shape[1]
        return -jnp.log(self.variances).sum(-1) - (spare * jnp.log(self.rest) if spare else 0)

    def sample(self, noise: Float[Array, "*n k"], across: Any = None, mean: Any = 0) -> Float[Array, "*n m"]:
        """``noise`` and ``mean`` lie along the axes. If there is a complement, ``across`` is M more normal numbers."""
        return (mean + safe_sqrt(self.variances) * noise) @ self.axes.T + self.complement.sample(across)

    def inverse(self) -> Float[Array, "m m"]:
        return self.axes * self.variances @ self.axes.T + self.complement.matrix()

    def variances_of(self, rows: Float[Array, "p m"]) -> Float[Array, "p *n"]:
        """xᵀQ⁻¹x for each row."""
        return (rows @ self.axes) ** 2 @ self.variances.T + self.complement.variances_of(rows)


def diagonalize(whole: Float[Array, "m m"], part: Float[Array, "m m"]) -> tuple[Float[Array, " m"], Array]:
    """The generalised eigenproblem: λ and V such that Vᵀ ``whole`` V = I and Vᵀ ``part`` V = diag(λ)."""
    root = Dense.of(whole).inverse_root()
    eigenvalues, axes = jnp.linalg.eigh(jnp.nan_to_num(root @ part @ root.T))
    return eigenvalues, root.T @ axes
