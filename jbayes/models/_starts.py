"""Where chains start."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax
from numpyro.distributions import constraints

from jbayes._numerics import variates
from jbayes._numerics.lapack import unblocked
from jbayes.models import _evaluate
from jbayes.models._distributions import base_support, bijection, constrain, draw, unwrap
from jbayes.models._program import Values

if TYPE_CHECKING:
    from jaxtyping import Array

    from jbayes.models._target import Target

# The default run of a small model takes this many starts. Whatever asks for as many shares its compilation.
USUAL_COUNT = 16
_ATTEMPTS = 100
# A vague prior would scatter starts to where the likelihood overflows.
_WIDEST = 2.5


@functools.partial(jax.jit, static_argnums=2)
@unblocked
def dispersed_starts(key: Array, target: Target, count: int) -> tuple[dict[str, Array], Array]:
    """``count`` starts, along a leading axis, and whether each has a finite density.

    Parents first, each variable is uniform within two spreads of a centre, on the unconstrained scale. The centre is
    the target's own or else the prior's. A start with no finite density is drawn again, in ever narrower and ever
    wider ranges by turns.
    """

    def attempt(carry: tuple[Array, Values, Array]) -> tuple[Array, Values, Array]:
        number, values, found = carry
        reach = 2.0 ** (jnp.maximum(number - 10, 0) * jnp.where(number % 2, 0.125, -0.5))
        keys = variates.split(variates.fold_in(key, number), count)
        new, log_density = jax.vmap(scatter, (0, None, None))(keys, target, reach)
        keep = jax.vmap(lambda flag, old, new: jax.tree.map(functools.partial(jnp.where, flag), old, new))
        return number + 1, keep(found, values, new), found | jnp.isfinite(log_density)

    variables = target.variables
    empty = {n: jnp.zeros((count, *variables[n].shape), int if variables[n].discrete else float) for n in target.latent}
    carry: Any = (jnp.int32(0), empty, jnp.zeros(count, bool))
    return lax.while_loop(lambda carry: (carry[0] < _ATTEMPTS) & ~carry[2].all(), attempt, carry)[1:]


def scatter(key: Array, target: Target, reach: Array) -> tuple[dict[str, Array], Array]:
    """One start, and its log density."""
    keys = {name: variates.fold_in(key, number) for number, name in enumerate(target.latent)}

    def choose(name: str, distribution: Any) -> Array:
        variable, own_key = target.variables[name], keys[name]
        if variable.unconstrained_size is None:
            if name in target.starts:
                return target.starts[name][0]
            if variable.improper:
                return distribution.support.feasible_like(jnp.zeros(variable.shape))
            return draw(own_key, distribution, variable.shape)
        transform = bijection(distribution)
        if name in target.starts:
            center, spread = transform.inv(target.starts[name][0]), target.starts[name][1]
        else:
            center, spread = _prior(distribution)
        jitter = 4 * variates.uniform(own_key, transform.inverse_shape(variable.shape)) - 2
        center = jnp.where(jnp.isfinite(center), center, 0.0)
        return constrain(distribution, center + reach * jnp.where(spread > 0, spread, 1.0) * jitter)

    unmapped = (name for name in keys if target.variables[name].unconstrained_size is None)
    trace = _evaluate.run(
        target, choose, {name: keys[name] for name in unmapped if not target.variables[name].improper}
    )
    return {name: trace.values[name] for name in target.latent}, trace.log_density()


def _prior(distribution: Any) -> tuple[Any, Any]:
    """The prior's rough centre and spread on the unconstrained scale. Either is NaN where the prior does not tell."""
    # With Python numbers, a moment that does not exist would raise ZeroDivisionError.
    base, support = jax.tree.map(jnp.asarray, unwrap(distribution)), base_support(distribution)
    if support.event_dim > 0:
        return 0.0, 1.0
    try:
        mean, variance = jnp.asarray(base.mean, float), jnp.asarray(base.variance, float)
    except NotImplementedError:
        mean = variance = jnp.asarray(jnp.nan)
    if support is constraints.real:
        return jnp.where(jnp.isfinite(mean), mean, getattr(base, "loc", 0.0)), jnp.minimum(jnp.sqrt(variance), _WIDEST)
    if support is constraints.positive or support is constraints.nonnegative:
        # The log-normal distribution with the same mean and variance.
        log_variance = jnp.log1p(variance / mean**2)
        return jnp.log(mean) - log_variance / 2, jnp.minimum(jnp.sqrt(log_variance), 1.0)
    return bijection(distribution).inv(mean), 1.0
