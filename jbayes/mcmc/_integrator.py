"""The leapfrog integrator of Hamiltonian dynamics (Neal, 2011). Momenta are white, so their mass matrix is I."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp

from jbayes.mcmc._metric import Metric

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# An error in the energy above this is a divergence, as in Stan.
DIVERGENCE_THRESHOLD = 1000.0


class IntegratorState(NamedTuple):
    """A point of a trajectory of each chain. ``force`` is the gradient in white coordinates."""

    position: Float[Array, "size chain"]
    log_density: Float[Array, " chain"]
    gradient: Float[Array, "size chain"]
    force: Float[Array, "size chain"]
    momentum: Float[Array, "size chain"]


def leapfrog(
    density_and_gradient: Callable[[Array], tuple[Array, Array]],
    metric: Metric,
    state: IntegratorState,
    step_size: Float[Array, " chain"],
) -> IntegratorState:
    """Half a step of the momentum, a whole one of the position, and the other half."""
    momentum = state.momentum + step_size / 2 * state.force
    position = state.position + step_size * metric.displacement(momentum)
    log_density, gradient = density_and_gradient(position)
    # Any force that depends on the position alone gives a valid move, and a NaN would trap a chain.
    gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
    force = metric.whiten_gradient(gradient)
    return IntegratorState(position, log_density, gradient, force, momentum + step_size / 2 * force)
