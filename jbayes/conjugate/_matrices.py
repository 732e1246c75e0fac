"""Positive definite matrices, held as upper triangular roots R of RᵀR and updated without ever being formed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from jbayes._core.inputs import as_float, as_positive, is_tracer, label, require, require_finite
from jbayes._core.precision import array_module
from jbayes.conjugate._batched import operand
from jbayes.errors import DataError

if TYPE_CHECKING:
    from jaxtyping import Array, Float


def as_root(name: str, value: Any, size: int) -> Any:
    """The root of a matrix that is given whole, as its diagonal, or as a multiple of the identity."""
    xp, matrix = array_module(), as_float(name, value)
    if matrix.ndim == 0 or matrix.shape == (size,):
        return xp.sqrt(as_positive(name, matrix)) * xp.eye(size, dtype=matrix.dtype)
    matrix = operand(name, matrix, ("d", "d"), {"d": size}).array
    if is_tracer(matrix):
        return jnp.linalg.cholesky(matrix).mT
    require_finite(name, matrix)
    require(name, matrix, is_symmetric(matrix), "it differs from its mirror image. The matrix must be symmetric.")
    try:
        return np.linalg.cholesky((matrix + matrix.mT) / 2).mT
    except np.linalg.LinAlgError:
        scale = np.sqrt(abs(matrix.diagonal(0, -2, -1))) + np.finfo(matrix.dtype).tiny ** 0.5
        least = np.linalg.eigvalsh(matrix / scale[..., None] / scale[..., None, :])[..., 0]
        where = label(name, tuple(np.argwhere(least == least.min())[0]))
        raise DataError(f"{where} is not positive definite. All its eigenvalues must be above 0.") from None


def is_symmetric(matrix: Any) -> Any:
    """Whether each entry equals its mirror image, as nearly as inverting a matrix in single precision leaves it."""
    scale = abs(matrix.diagonal(0, -2, -1)) ** 0.5
    return abs(matrix - matrix.mT) <= 1e-5 * scale[..., None] * scale[..., None, :]


def square(root: Float[Array, "*batch d d"]) -> Float[Array, "*batch d d"]:
    return root.mT @ root


def invert(root: Float[Array, "d d"]) -> Float[Array, "d d"]:
    return solve_triangular(root, jnp.eye(len(root), dtype=root.dtype))


def divide(rows: Float[Array, "n d"], root: Float[Array, "d d"]) -> Float[Array, "n d"]:
    """rows R⁻¹, whose squared lengths are x(RᵀR)⁻¹xᵀ."""
    return solve_triangular(root, rows.T, trans="T").T


def color(noise: Float[Array, "n d"], root: Float[Array, "d d"]) -> Float[Array, "n d"]:
    """Turn standard normal rows into rows with the precision RᵀR."""
    return solve_triangular(root, noise.T).T


def half_log_det(root: Float[Array, "d d"]) -> Array:
    """½ log |RᵀR|."""
    return jnp.log(jnp.diag(root)).sum()


def _factor(rows: Float[Array, "n d"]) -> tuple[Float[Array, "n d"], Float[Array, "d d"]]:
    """QR of rows of full rank, with a positive diagonal."""
    q, root = jnp.linalg.qr(rows)
    signs = jnp.sign(jnp.diag(root))
    return q * signs, signs[:, None] * root


def add_rows(root: Float[Array, "d d"], rows: Float[Array, "n d"]) -> tuple[Float[Array, "d d"], Array]:
    """The root of RᵀR + rowsᵀ rows, and how much the log determinant grows, with all its digits if that is little."""
    whitened = divide(rows, root)
    factor = _factor(jnp.concatenate([whitened, jnp.eye(len(root), dtype=root.dtype)]))[1]
    lengths = (whitened**2).sum(0)
    # A column of the factor is as long as that of the stack, which gives its diagonal entry's square less 1.
    excess = jnp.where(lengths < 1, lengths - (jnp.triu(factor, 1) ** 2).sum(0), 0)
    return factor @ root, jnp.where(lengths < 1, jnp.log1p(excess), 2 * jnp.log(jnp.diag(factor))).sum()


def update_linear(
    location: Float[Array, " d"], root: Float[Array, "d d"], rows: Float[Array, "n d"], errors: Float[Array, " n"]
) -> tuple[Array, Array, Array, Array]:
    """Update w ~ N(location, (RᵀR)⁻¹) on y ~ N(rows w, I), given ``errors`` = y - rows location.

    This gives the new location and root; the misfit, min over δ of |errors - rows δ|² + |Rδ|²; and what the unknown w
    costs in evidence, ½ log(|old precision| / |new precision|).
    """
    q, new_root = _factor(jnp.concatenate([rows, root]))
    step = solve_triangular(new_root, errors @ q[: len(rows)])
    misfit = ((errors - rows @ step) ** 2).sum() + ((root @ step) ** 2).sum()
    return location + step, new_root, misfit, half_log_det(root) - half_log_det(new_root)
