"""A dense precision by its Cholesky factor. Rows are added to it by QR, which keeps the digits that squaring loses."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular

from jbayes._core.records import record
from jbayes._core.special import LOG_2PI
from jbayes._linalg.precision import Precision
from jbayes._linalg.rows import triangular_root

if TYPE_CHECKING:
    from jaxtyping import Array, Float


@record
class Dense(Precision):
    """Q = LLᵀ, where L is ``factor``, lower triangular. ``logdet`` needs its diagonal positive. Vectors are rows."""

    factor: Float[Array, "d d"]

    @classmethod
    def of(cls, matrix: Float[Array, "d d"], symmetrize: bool = True) -> Dense:
        """NaN unless the matrix is positive definite. Without ``symmetrize``, only its lower triangle is read."""
        return cls(lax.linalg.cholesky(matrix, symmetrize_input=symmetrize))

    @classmethod
    def of_root(cls, root: Float[Array, "d d"]) -> Dense:
        """Q = RᵀR, for an upper triangular R."""
        return cls(root.mT)

    @classmethod
    def of_covariance_rows(cls, rows: Float[Array, "n d"]) -> Dense:
        """Q = (rowsᵀ rows)⁻¹. Reversing the columns makes the inverse of their root a lower factor."""
        factor = cls.of_root(triangular_root(rows[:, ::-1])).inverse_root().T[::-1, ::-1]
        return cls(factor * jnp.sign(jnp.diagonal(factor)))

    @property
    def root(self) -> Float[Array, "d d"]:
        return self.factor.mT

    @property
    def matrix(self) -> Float[Array, "d d"]:
        return self.factor @ self.root

    @property
    def pivots(self) -> Float[Array, " d"]:
        return jnp.diagonal(self.factor) ** 2

    def solve(self, shift: Float[Array, "*n d"]) -> Float[Array, "*n d"]:
        return cho_solve((self.factor, True), shift.T).T

    def logdet(self) -> Array:
        return 2 * jnp.log(jnp.diagonal(self.factor)).sum()

    def sample(self, noise: Float[Array, "*n d"]) -> Float[Array, "*n d"]:
        return self.unwhiten(noise)

    def whiten(self, shift: Float[Array, "*n d"]) -> Float[Array, "*n d"]:
        """L⁻¹b, whose squared length is bᵀQ⁻¹b."""
        return solve_triangular(self.factor, shift.T, lower=True).T

    def unwhiten(self, white: Float[Array, "*n d"]) -> Float[Array, "*n d"]:
        """L⁻ᵀz, the other half of a solve."""
        return solve_triangular(self.factor, white.T, lower=True, trans="T").T

    def inverse_root(self) -> Float[Array, "d d"]:
        """W = L⁻¹, so that Q⁻¹ = WᵀW."""
        return self.whiten(jnp.eye(len(self.factor), dtype=self.factor.dtype)).T

    def inverse(self) -> Float[Array, "d d"]:
        root = self.inverse_root()
        return root.T @ root

    def quadratic(self, vectors: Float[Array, "*n d"]) -> Array:
        """xᵀQx, summed over the vectors."""
        return jnp.sum((vectors @ self.factor) ** 2)

    def log_density(self, errors: Float[Array, "*n d"], count: Array | float = 1) -> Array:
        """That of ``count`` draws from N(0, Q⁻¹) whose scatter is that of ``errors``."""
        return (count * (self.logdet() - len(self.factor) * LOG_2PI) - self.quadratic(errors)) / 2

    def add_rows(self, rows: Float[Array, "n d"]) -> tuple[Dense, Array]:
        """Q + rowsᵀ rows, and how much the log determinant grows, with all its digits if that is little."""
        white = self.whiten(rows)
        root = _positive_qr(jnp.concatenate([white, jnp.eye(len(self.factor), dtype=white.dtype)]))[1]
        lengths = (white**2).sum(0)
        # A column of the root is as long as that of the stack, which gives its diagonal entry's square less 1.
        excess = jnp.where(lengths < 1, lengths - (jnp.triu(root, 1) ** 2).sum(0), 0)
        growth = jnp.where(lengths < 1, jnp.log1p(excess), 2 * jnp.log(jnp.diagonal(root))).sum()
        return Dense.of_root(root @ self.root), growth

    def condition(self, rows: Float[Array, "n d"], y: Float[Array, " n"]) -> tuple[Dense, Float[Array, " d"], Array]:
        """Update x ~ N(0, Q⁻¹) on y ~ N(rows x, I): the precision, the mean, and min over x of |y - rows x|² + xᵀQx."""
        q, root = _positive_qr(jnp.concatenate([rows, self.root]))
        posterior = Dense.of_root(root)
        mean = posterior.unwhiten(y @ q[: len(rows)])
        return posterior, mean, jnp.sum((y - rows @ mean) ** 2) + self.quadratic(mean)


def _positive_qr(rows: Float[Array, "n d"]) -> tuple[Float[Array, "n d"], Float[Array, "d d"]]:
    """QR of rows of full rank, with a positive diagonal."""
    q, root = jnp.linalg.qr(rows)
    signs = jnp.sign(jnp.diagonal(root))
    return q * signs, signs[:, None] * root
