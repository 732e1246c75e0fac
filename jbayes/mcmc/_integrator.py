"""Integrators of Hamiltonian dynamics (Neal, 2011). Momenta are white, so their mass matrix is I.

A force in single precision would keep HMC exact, but on a CPU it saves a third or less of a large model's step.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import lax

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# An error in the energy above this is a divergence, as in Stan.
DIVERGENCE_THRESHOLD = 1000.0


class Metric(Protocol):
    """The linear map from white coordinates to positions, and its transpose."""

    def displacement(self, white: Array) -> Array: ...

    def whiten_gradient(self, gradient: Array) -> Array: ...


class IntegratorState(NamedTuple):
    """A point of a trajectory of each chain, or of each group in it. ``force`` is the gradient in white coordinates.

    The integrator only carries ``log_density``, so that may be a pytree of all that is found with the density.
    """

    position: Float[Array, "size *chain"]
    log_density: Any
    gradient: Float[Array, "size *chain"]
    force: Float[Array, "size *chain"]
    momentum: Float[Array, "size *chain"]


def finite_or_zero(gradient: Array) -> Array:
    """Any force that depends on the position alone gives a valid move, and a NaN would trap a chain."""
    return jnp.where(jnp.isfinite(gradient), gradient, 0)


def leapfrog(
    density_and_gradient: Callable[[Array], tuple[Any, Array]],
    metric: Metric,
    state: IntegratorState,
    step_size: Float[Array, "*chain"],
) -> IntegratorState:
    """Half a step of the momentum, a whole one of the position, and the other half."""
    momentum = state.momentum + step_size / 2 * state.force
    position = state.position + step_size * metric.displacement(momentum)
    log_density, gradient = density_and_gradient(position)
    gradient = finite_or_zero(gradient)
    force = metric.whiten_gradient(gradient)
    return IntegratorState(position, log_density, gradient, force, momentum + step_size / 2 * force)


def split_steps(
    force: Callable[[Array], Array], position: Array, momentum: Array, step_size: Any, count: Any
) -> tuple[Array, Array]:
    """Split HMC (Shahbaba, Lan, Johnson and Neal, 2014) for a standard normal density times another factor.

    The normal's dynamics are a rotation, which is exact. So only the ``force``, the gradient of the factor's log, needs
    steps. It returns the last position and momentum.
    """
    cos, sin = jnp.cos(step_size / 2), jnp.sin(step_size / 2)

    def rotate(position: Array, momentum: Array) -> tuple[Array, Array]:
        return cos * position + sin * momentum, cos * momentum - sin * position

    def step(_: Array, point: tuple[Array, Array]) -> tuple[Array, Array]:
        position, momentum = rotate(*point)
        return rotate(position, momentum + step_size * force(position))

    return lax.fori_loop(0, count, step, (position, momentum))
