"""A target's density over one flat vector of real numbers."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._core.inputs import as_float
from jbayes._core.precision import entry_point
from jbayes._core.records import record
from jbayes.errors import DataError, ModelError
from jbayes.models import _evaluate
from jbayes.models._conditioned import Conditioned
from jbayes.models._program import Values
from jbayes.models.distributions import bijection, constrain

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# From a variable's name, its distribution, its entries of the vector and their values: new values.
Move = Callable[[str, Any, slice, "Array"], "Array"]


@record
class Unconstrained:
    """The latent variables, each mapped to real numbers, flattened and joined in the order of ``target.latent``.

    An angle stays an angle: the density has period 2π along its coordinate. Every method takes leading axes.

    >>> space = jb.Model(rate=dist.Exponential(1.0)).condition().unconstrained
    >>> float(space.to_values([0.0])["rate"]), float(space.log_density([0.0]))
    (1.0, -1.0)
    """

    target: Conditioned

    @property
    def size(self) -> int:
        """The length of the vector."""
        return len(self.angles)

    @property
    def angles(self) -> np.ndarray:
        """Which coordinates are angles."""
        variables = self.target.variables
        sizes = _sizes(self.target)
        return np.repeat([variables[name].circular for name in sizes], list(sizes.values())).astype(bool)

    @entry_point
    def to_vector(self, values: Values) -> Float[Array, "*draws size"]:
        return _evaluate.over_draws(to_vector, self.target, values)

    @entry_point
    def to_values(self, vector: Float[Array, "*draws size"]) -> dict[str, Array]:
        return self._over_vectors(to_values, vector)

    @entry_point
    def log_density(self, vector: Float[Array, "*draws size"]) -> Float[Array, "*draws"]:
        """log p(T(u)) + log |det T′(u)|, where T is ``to_values``."""
        return self._over_vectors(log_density, vector)

    def _over_vectors(self, function: Any, vector: Any) -> Any:
        array = as_float("vector", vector)
        if array.shape[-1:] != (self.size,):
            raise DataError(f"vector has shape {array.shape}, but its last axis must have length {self.size}.")
        return _evaluate.over_leading(function, self.target, array, array.shape[:-1])


def _sizes(target: Conditioned) -> dict[str, int]:
    sizes = {}
    for name in target.latent:
        variable = target.variables[name]
        if variable.unconstrained_size is None:
            problem = "is discrete" if variable.discrete else "has a support that NumPyro cannot map to real numbers"
            raise ModelError(f"{name} {problem}. Condition on it, or give it its own block in jb.mcmc.gibbs.")
        sizes[name] = variable.unconstrained_size
    return sizes


def to_vector(target: Conditioned, values: Values) -> Array:
    parts = dict.fromkeys(_sizes(target), jnp.zeros(0))

    def choose(name: str, distribution: Any) -> Array:
        parts[name] = jnp.ravel(bijection(distribution).inv(values[name]))
        return values[name]

    _evaluate.run(target, choose)
    return jnp.concatenate([jnp.zeros(0), *parts.values()])


def _run(target: Conditioned, vector: Array, move: Move | None = None) -> tuple[_evaluate.Trace, Array]:
    """The trace at a vector, and the log Jacobian. A support may depend on variables that come earlier."""
    sizes = _sizes(target)
    parts = dict(zip(sizes, jax.lax.split(vector, list(sizes.values())) if sizes else [], strict=True))
    log_jacobians, ends = [], dict(zip(sizes, itertools.accumulate(sizes.values()), strict=True))

    def choose(name: str, distribution: Any) -> Array:
        transform = bijection(distribution)
        free = parts[name].reshape(transform.inverse_shape(distribution.shape()))
        if move:
            free = move(name, distribution, slice(ends[name] - sizes[name], ends[name]), free)
        value = constrain(distribution, free)
        batch_shape = free.shape[: free.ndim - transform.domain.event_dim]
        log_jacobians.append(jnp.broadcast_to(transform.log_abs_det_jacobian(free, value), batch_shape).sum())
        return value

    trace = _evaluate.run(target, choose)
    return trace, sum(log_jacobians, jnp.zeros(()))


def to_values(target: Conditioned, vector: Array) -> dict[str, Array]:
    values = _run(target, vector)[0].values
    return {name: values[name] for name in target.latent}


def log_density(target: Conditioned, vector: Array, move: Move | None = None) -> Array:
    """At the vector, or where ``move`` takes it. The Jacobian of the move is left to the caller."""
    trace, log_jacobian = _run(target, vector, move)
    return trace.log_density() + log_jacobian
