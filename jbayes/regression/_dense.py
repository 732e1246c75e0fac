"""The posterior in a form that can be differentiated with respect to the design.

Eigenvectors have no derivative where eigenvalues coincide, as they do for every orthogonal or wide design. So under a
trace the spectrum only finds the optimum and serves as a fixed preconditioner for a Cholesky factorisation, which is
then close to the identity and loses no digits.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jbayes.regression._evidence import Terms
from jbayes.regression._spectrum import Design

if TYPE_CHECKING:
    from jaxtyping import Array, Float


class Dense(NamedTuple):
    """The terms of the evidence, a root R of (I + tΦᵀΦ)⁻¹ = RRᵀ, and the posterior mean as R times ``coordinates``."""

    terms: Terms
    root: Float[Array, "m m"]
    coordinates: Float[Array, " m"]


def solve_dense(rows: Float[Array, "n m"], y: Float[Array, " n"], design: Design, near: Array, ratio: Array) -> Dense:
    """The solution at ``ratio``, preconditioned for the constant ratio ``near``."""
    gain, rotation = near * design.eigenvalues, design.rotation
    preconditioner = rotation / jnp.sqrt(1 + gain)
    if rotation.shape[1] < len(rotation):
        preconditioner = jnp.eye(len(rotation)) + (preconditioner - rotation) @ rotation.T
    rotated = rows @ preconditioner
    factor = jnp.linalg.cholesky(preconditioner.T @ preconditioner + ratio * (rotated.T @ rotated))
    root = solve_triangular(factor, preconditioner.T, lower=True).T
    cross = solve_triangular(factor, y @ rotated, lower=True)
    direction = root @ cross
    misfit = jnp.sum((y - ratio * (rows @ direction)) ** 2) + ratio * jnp.sum(direction**2)
    log_det = 2 * jnp.log(jnp.diagonal(factor)).sum() + jnp.log1p(gain).sum()
    return Dense(Terms(log_det, misfit), root, ratio * cross)
