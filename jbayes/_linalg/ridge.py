"""The two numbers through which the evidence of y ~ N(0, I + tΦΦᵀ) depends on the data."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp

from jbayes._linalg.dense import Dense
from jbayes._linalg.rows import triangular_root

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# A sum of up to this many terms is written out, since it then vectorises across problems, and a reduction does not.
_WRITTEN_OUT = 12


class Terms(NamedTuple):
    """log |I + tΦᵀΦ|, and the misfit yᵀ(I + tΦΦᵀ)⁻¹y."""

    log_det: Array
    misfit: Array


def terms_by_spectrum(eigenvalues: Array, projection: Array, residual: Array, ratio: Array) -> Terms:
    """Σ log(1 + tλ) and residual + Σ c²/(1 + tλ), at one ratio t or at each of a vector of them.

    Here Φ = U √Λ Vᵀ, the projection is c = Uᵀy, and the residual is ‖y - Uc‖².
    """
    squares = projection**2
    if ratio.ndim == 0 and 0 < len(eigenvalues) <= _WRITTEN_OUT:
        growths = [1 + ratio * eigenvalue for eigenvalue in jnp.unstack(eigenvalues)]
        misfits = map(jnp.divide, jnp.unstack(squares), growths)
        return Terms(functools.reduce(jnp.add, map(jnp.log, growths)), sum(misfits, residual))
    growth = 1 + jnp.multiply.outer(eigenvalues, ratio)
    return Terms(jnp.log(growth).sum(0), residual + squares @ (1 / growth))


def terms_by_qr(rows: Float[Array, "n m"], y: Float[Array, " n"], ratios: Float[Array, " m"]) -> Terms:
    """With a ratio for each column, from a QR factorisation of [[Φ√t, y], [I, 0]], which always has a derivative."""
    stacked = jnp.concatenate([jnp.column_stack([rows * jnp.sqrt(ratios), y]), jnp.eye(len(ratios), len(ratios) + 1)])
    diagonal = jnp.diagonal(triangular_root(stacked)) ** 2
    return Terms(jnp.log(diagonal[:-1]).sum(), diagonal[-1])


class Solution(NamedTuple):
    """The terms, a root R of (I + tΦᵀΦ)⁻¹ = RRᵀ, and the ridge weights as R times ``coordinates``."""

    terms: Terms
    root: Float[Array, "m m"]
    coordinates: Float[Array, " m"]


def solve_preconditioned(
    rows: Float[Array, "n m"], y: Float[Array, " n"], axes: Float[Array, "m k"], gains: Float[Array, " k"], ratio: Array
) -> Solution:
    """The solution with derivatives for Φ, given the constant eigenvectors and eigenvalues of tΦᵀΦ at a nearby t.

    Eigenvectors have no derivative where eigenvalues coincide, as they do for every orthogonal or wide design. So they
    only precondition a Cholesky factorisation, which is then close to the identity and loses no digits.
    """
    preconditioner = axes / jnp.sqrt(1 + gains)
    if axes.shape[1] < len(axes):
        preconditioner = jnp.eye(len(axes)) + (preconditioner - axes) @ axes.T
    rotated = rows @ preconditioner
    precision = Dense.of(preconditioner.T @ preconditioner + ratio * (rotated.T @ rotated))
    root, cross = precision.whiten(preconditioner), precision.whiten(y @ rotated)
    direction = root @ cross
    misfit = jnp.sum((y - ratio * (rows @ direction)) ** 2) + ratio * jnp.sum(direction**2)
    return Solution(Terms(precision.logdet() + jnp.log1p(gains).sum(), misfit), root, ratio * cross)
