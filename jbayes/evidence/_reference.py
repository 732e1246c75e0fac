"""A proper, wide distribution over what is left of a target: its prior, with a Student-t for each improper part."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

from jbayes._numerics import variates
from jbayes._numerics.special import student_log_density
from jbayes.errors import ModelError
from jbayes.evidence._reduced import Reduced
from jbayes.models import _evaluate
from jbayes.models._distributions import Weighted, bijection, constrain, draw, is_improper, is_masked, unwrap
from jbayes.models._program import Values

if TYPE_CHECKING:
    from jaxtyping import Array, Float

_SPREAD, _DOF = 4.0, 2.0


def _is_stated(distribution: Any) -> bool:
    """Whether a variable's term is the density from which it would be drawn."""
    return not (is_improper(distribution) or is_masked(distribution) or type(unwrap(distribution)) is Weighted)


def _frame(reduced: Reduced, name: str, distribution: Any) -> tuple[Any, Any]:
    """The centre and scale of the Student-t, on the unconstrained scale."""
    if reduced.graph.variables[name].unconstrained_size is None:
        raise ModelError(f"{name} has no proper prior, which the evidence of such a variable needs. Give it one.")
    if name not in reduced.target.starts or reduced.graph.variables[name].circular:
        return 0.0, _SPREAD
    center, spread = reduced.target.starts[name]
    return bijection(distribution).inv(center), _SPREAD * spread


def draw_reference(key: Array, reduced: Reduced) -> tuple[Float[Array, " size"], dict[str, Array]]:
    """Integrated variables are drawn too, so the draw is from the prior even where they are parents."""
    target = _evaluate.observe(reduced.target, reduced.held)
    keys = {name: variates.fold_in(key, index) for index, name in enumerate(target.latent)}
    free = {}

    def choose(name: str, distribution: Any) -> Array:
        shape = target.variables[name].shape
        if _is_stated(distribution):
            return draw(keys[name], distribution, shape)
        (center, scale), u = _frame(reduced, name, distribution), bijection(distribution).inverse_shape(shape)
        # The quantile function of Student's t with 2 degrees of freedom.
        p = 2 * variates.uniform(keys[name], u) - 1
        free[name] = center + scale * p * jnp.sqrt(2 / (1 - p * p))
        return constrain(distribution, free[name])

    stated = {name: key for name, key in keys.items() if not target.variables[name].improper}
    vector, states = reduced.locate(_evaluate.run(target, choose, stated).values)
    # The way to the support and back would wrap an angle, and round what is far out.
    parts = _split(reduced, vector) | {name: free[name].ravel() for name in reduced.continuous if name in free}
    return jnp.concatenate([jnp.zeros(0), *parts.values()]), states


def _split(reduced: Reduced, vector: Array) -> dict[str, Array]:
    parts, start = {}, 0
    for name in reduced.continuous:
        size = reduced.graph.variables[name].unconstrained_size or 0
        parts[name], start = vector[start : start + size], start + size
    return parts


def log_reference(reduced: Reduced, vector: Float[Array, " size"], states: Values) -> Array:
    """The density of :func:`draw_reference`, where no integrated variable is a parent of one that is left."""
    parts, terms = _split(reduced, vector), {}

    def choose(name: str, distribution: Any) -> Array:
        transform = bijection(distribution)
        free = parts[name].reshape(transform.inverse_shape(distribution.shape()))
        value = constrain(distribution, free)
        if _is_stated(distribution):
            shape = free.shape[: free.ndim - transform.domain.event_dim]
            terms[name] = jnp.broadcast_to(transform.log_abs_det_jacobian(free, value), shape)
        else:
            center, scale = _frame(reduced, name, distribution)
            terms[name] = student_log_density((free - center) / scale, jnp.asarray(_DOF)) - jnp.log(scale)
        return value

    trace = _evaluate.run(reduced.given(states), choose)
    stated = [name for name in (*reduced.continuous, *reduced.discrete) if _is_stated(trace.distributions[name])]
    return sum((part.sum() for part in (*terms.values(), *map(trace.log_probs.__getitem__, stated))), jnp.zeros(()))
