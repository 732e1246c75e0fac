"""A proper, wide distribution over what is left of a target: its prior, with a Student-t for each improper part.

A prior is drawn without its masks and scales, inside a scan and outside, so it is scored without them too.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from numpyro.distributions import Distribution

from jbayes._core import variates
from jbayes._core.special import student_log_density
from jbayes.errors import ModelError
from jbayes.evidence._reduced import Reduced
from jbayes.mcmc import states_of
from jbayes.models import Values, Variable, evaluate
from jbayes.models.distributions import (
    bijection,
    constrain,
    core,
    draw,
    draw_standard,
    has_standard,
    log_prob,
    own_log_prob,
    standard_log_prob,
)

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# The Student-t is so many times as wide as the starts are, and has tails too heavy for a variance.
_SPREAD, _DOF = 4.0, 2.0


def _is_uniform(variable: Variable) -> bool:
    """A masked or flat variable can take states that its own distribution rules out."""
    return (variable.masked or variable.improper) and states_of(variable) is not None


def _from_prior(variable: Variable, distribution: Any) -> bool:
    drawable = type(core(distribution)).sample is not Distribution.sample
    return drawable and not (variable.improper or variable.censored or _is_uniform(variable))


def _placement(reduced: Reduced, name: str, distribution: Any) -> tuple[Any, Any]:
    """The centre and scale of the Student-t, on the unconstrained scale."""
    if reduced.graph.variables[name].unconstrained_size is None:
        raise ModelError(f"{name} has no proper prior, which the evidence of such a variable needs. Give it one.")
    if name not in reduced.target.starts or reduced.graph.variables[name].circular:
        return 0.0, _SPREAD
    center, spread = reduced.target.starts[name]
    return bijection(distribution).inv(center), _SPREAD * spread


def draw_reference(key: Array, reduced: Reduced) -> tuple[Float[Array, " size"], dict[str, Array]]:
    """Integrated variables are drawn too, so the draw is from the prior even where they are parents."""
    target = evaluate.observe(reduced.target, reduced.held)
    keys = {name: variates.fold_in(key, index) for index, name in enumerate(target.latent)}
    priors, free = evaluate.run_anywhere(target).distributions, {}
    drawn = {name: key for name, key in keys.items() if _from_prior(target.variables[name], priors[name])}

    def choose(name: str, distribution: Any) -> Array:
        shape = target.variables[name].shape
        if name in drawn:
            return draw(keys[name], distribution, shape)
        if _is_uniform(target.variables[name]):
            return draw_standard(keys[name], distribution, shape)
        (center, scale), u = _placement(reduced, name, distribution), bijection(distribution).inverse_shape(shape)
        # The quantile function of Student's t with 2 degrees of freedom.
        p = 2 * variates.uniform(keys[name], u) - 1
        free[name] = center + scale * p * jnp.sqrt(2 / (1 - p * p))
        return constrain(distribution, free[name])

    trace = evaluate.run(target, choose, drawn)
    values = dict(trace.values)
    for name in (*reduced.continuous, *reduced.discrete):
        if name in drawn and target.variables[name].masked:
            values[name] = _mended(variates.fold_in(keys[name], 2**31 - 1), trace.distributions[name], values[name])
    vector, states = reduced.locate(values)
    # The way to the support and back would wrap an angle, and round what is far out.
    parts = _split(reduced, vector) | {name: free[name].ravel() for name in reduced.continuous if name in free}
    return jnp.concatenate([jnp.zeros(0), *parts.values()]), states


def _mended(key: Array, distribution: Any, value: Array) -> Array:
    """A draw from :func:`own_log_prob`, given one that is of no use where the parameters are invalid."""
    if not has_standard(distribution):
        return value
    invalid = jnp.isnan(log_prob(core(distribution), value))
    invalid = jnp.expand_dims(invalid, range(invalid.ndim, value.ndim))
    return jnp.where(invalid, draw_standard(key, distribution, value.shape), value)


def _split(reduced: Reduced, vector: Array) -> dict[str, Array]:
    parts, start = {}, 0
    for name in reduced.continuous:
        size = reduced.graph.variables[name].unconstrained_size or 0
        parts[name], start = vector[start : start + size], start + size
    return parts


def log_reference(reduced: Reduced, vector: Float[Array, " size"], states: Values) -> Array:
    """The density of :func:`draw_reference`, where no integrated variable is a parent of one that is left."""
    parts, variables, terms = _split(reduced, vector), reduced.graph.variables, []

    def choose(name: str, distribution: Any) -> Array:
        transform = bijection(distribution)
        free = parts[name].reshape(transform.inverse_shape(distribution.shape()))
        value = constrain(distribution, free)
        if _from_prior(variables[name], distribution):
            shape = free.shape[: free.ndim - transform.domain.event_dim]
            terms.append(jnp.broadcast_to(transform.log_abs_det_jacobian(free, value), shape))
        else:
            center, scale = _placement(reduced, name, distribution)
            terms.append(student_log_density((free - center) / scale, jnp.asarray(_DOF)) - jnp.log(scale))
        return value

    trace = evaluate.run(reduced.given(states), choose)
    for name in (*reduced.continuous, *reduced.discrete):
        distribution, value = trace.distributions[name], trace.values[name]
        if _from_prior(variables[name], distribution):
            masked = variables[name].masked
            terms.append(own_log_prob(distribution, value) if masked else log_prob(core(distribution), value))
        elif _is_uniform(variables[name]):
            terms.append(standard_log_prob(distribution, value))
    return sum((term.sum() for term in terms), jnp.zeros(()))
