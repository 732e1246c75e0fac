"""HMC where the density is finite and its gradient is not. Only the data's values show that, so each run checks."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._backend import Effort, jit
from jbayes._tracing.cotangents import with_finite_cotangents
from jbayes.errors import ModelError
from jbayes.mcmc._hmc import Hamiltonian
from jbayes.mcmc._kernel import Kernel
from jbayes.mcmc._random_walk import random_walk
from jbayes.models import Target, Values, observe, unconstrained

if TYPE_CHECKING:
    from jaxtyping import Array

# The gradient is checked at this many starts of a target.
_POINTS = 4
# Up to this many dimensions, a random walk converges in its default run.
_MOST_FOR_A_WALK = 20
# A directional derivative is right if it is within this share of a central difference.
_TOLERANCE = 0.02


def _block(names: tuple[str, ...], target: Target, values: Values) -> tuple[Any, Array]:
    """The unconstrained log density of these variables given the others, and their position."""
    given = observe(target, {name: value for name, value in values.items() if name not in names})
    return functools.partial(unconstrained.log_density, given), unconstrained.to_vector(given, values)


@jit(effort=Effort.ONCE, static_argnums=0)
def _undefined(names: tuple[str, ...], shared: Target, each: Values, points: Values) -> Array:
    """For each point, with the data of its own, the coordinates in which a finite density has no gradient."""

    def one(own: Values, values: Values) -> Array:
        density, position = _block(names, observe(shared, own), values)
        value, gradient = jax.value_and_grad(density)(position)
        return jnp.isfinite(value) & ~jnp.isfinite(gradient)

    return jax.vmap(one)(each, points)


@jit(effort=Effort.ONCE, static_argnums=0)
def _is_mended(names: tuple[str, ...], target: Target, points: Values, directions: Array) -> Array:
    """For each point, whether the gradient with finite cotangents agrees with a central difference."""

    def one(values: Values, direction: Array) -> Array:
        density, position = _block(names, target, values)
        eps = jnp.finfo(position.dtype).eps
        step = eps ** (1 / 3) * direction * jnp.maximum(jnp.abs(position), 1)
        ahead, behind = jax.vmap(density)(position + jnp.stack([step, -step]))
        change = 2 * jax.grad(with_finite_cotangents(density))(position) @ step
        return jnp.abs(ahead - behind - change) <= _TOLERANCE * jnp.abs(change) + 16 * eps * jnp.abs(ahead)

    return jax.vmap(one)(points, directions)


def with_usable_gradients(kernel: Kernel, target: Target, starts: Values) -> Kernel:
    """``kernel``, with each HMC block whose gradient is not finite at the ``starts`` mended or replaced."""

    def mend(block: Hamiltonian, names: tuple[str, ...]) -> Kernel:
        rows = np.linspace(0, len(starts[names[0]]) - 1, _POINTS).astype(int)
        points = {name: np.asarray(value)[rows] for name, value in starts.items()}
        if block.finite_cotangents or not (undefined := np.asarray(_undefined(names, target, {}, points))).any():
            return block
        directions = undefined * np.random.default_rng(0).uniform(0.5, 1, undefined.shape)
        if np.asarray(_is_mended(names, target, points, directions))[undefined.any(1)].any():
            return dataclasses.replace(block, finite_cotangents=True)
        if undefined.shape[1] <= _MOST_FOR_A_WALK:
            return random_walk()
        ordered = [name for name in target.latent if name in names]
        owners = np.repeat(ordered, [target.variables[name].unconstrained_size or 0 for name in ordered])
        raise ModelError(
            f"The log density is finite, but its gradient in {', '.join(dict.fromkeys(owners[undefined.any(0)]))} is "
            f"NaN or infinite, and {undefined.shape[1]:,} dimensions are too many to sample without it. Look for an "
            "operation with no derivative at these data, such as the eigenvectors of equal eigenvalues, or a NaN that "
            "a matrix product meets before jnp.where hides it. kernel=jb.mcmc.random_walk() needs no gradient."
        )

    return kernel._map_hmc(mend, target.latent)


def with_finite_gradients(kernel: Kernel, shared: Target, each: Values, starts: Values) -> Kernel:
    """The same for data sets that step together, with one start each. No data set's fault may stop the others."""

    def mend(block: Hamiltonian, names: tuple[str, ...]) -> Kernel:
        return dataclasses.replace(block, finite_cotangents=bool(np.any(_undefined(names, shared, each, starts))))

    return kernel._map_hmc(mend, tuple(starts))
