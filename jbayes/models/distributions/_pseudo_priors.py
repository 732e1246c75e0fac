"""Densities for the entries of a latent variable that a mask hides, so that each of them integrates to 1.

NumPyro gives such an entry the log density 0 everywhere. Then K states sum to K, and a real number drifts for ever.
jbayes adds a pseudo-prior (Carlin and Chib, 1995), which leaves the posterior of all else as the model means it.

- Among finitely many states it is uniform.
- Otherwise it is a standard one or, where latent variables move the mask, the variable's own distribution, so that the
  entry is ready to be switched on.
- But where another term reads the entry, the mask stands for a flat prior, and nothing is added.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from numpyro.distributions import constraints

from jbayes._core import variates
from jbayes._core.inputs import is_tracer
from jbayes.models.distributions._censoring import Limits
from jbayes.models.distributions._densities import (
    base_support,
    bijection,
    core,
    is_circle,
    kept_entries,
    log_prob,
    unconstrained_size,
)

if TYPE_CHECKING:
    from jaxtyping import Array

# The key, among a target's constants, of its masked latent variables, each with the kind of its pseudo-prior.
# A kernel holds some of them fixed as if they were data, so this is what tells them from masked observations.
MASKED = "the masked latent variables"

Kind = Literal["standard", "own", "flat"]


class PseudoPrior(dist.Unit):
    """The pseudo-prior of the masked entries of a latent variable."""


def masked_latents(constants: Iterable[tuple[str, Any]]) -> dict[str, Kind]:
    return dict(dict(constants).get(MASKED, ()))


def flat_key(name: str) -> str:
    """The key, in a target's data, of the flags of a variable's masked entries that another term reads."""
    return f"the flat entries of {name}"


def has_flat_entries(data: Mapping[str, Any], name: str) -> bool:
    """Whether a target's data are known to flag any."""
    flags = data.get(flat_key(name), False)
    return not is_tracer(flags) and bool(np.any(flags))


def hidden_events(distribution: Any) -> Array:
    """Which events of the innermost distribution a mask hides."""
    return ~kept_entries(distribution)[(..., *[0] * core(distribution).event_dim)]


def is_finite(support: Any) -> bool:
    return support is constraints.boolean or isinstance(support, constraints.integer_interval | constraints.multinomial)


def is_normalised(distribution: Any) -> bool:
    """Whether the innermost distribution integrates to 1."""
    return not (isinstance(core(distribution), dist.ImproperUniform) or isinstance(base_support(distribution), Limits))


def has_standard(distribution: Any) -> bool:
    """Whether :func:`standard_log_prob` knows the support."""
    support = base_support(distribution)
    counts = isinstance(support, constraints.integer_greater_than)
    return is_finite(support) or counts or unconstrained_size(distribution) is not None


def pseudo_prior(distribution: Any, value: Array, kind: Kind, flat: Array | None) -> PseudoPrior:
    """``flat`` flags the events that keep a flat prior."""
    hidden, support = hidden_events(distribution), base_support(distribution)
    # A mask lifts the support too, and no map from real numbers keeps a discrete variable within it.
    bounds = _by_event(distribution, value, jnp.where(support(value), 0.0, -jnp.inf)) if support.is_discrete else 0.0
    if kind == "flat":
        return PseudoPrior(jnp.where(hidden, bounds, 0.0))
    own = kind == "own" and is_normalised(distribution) and not is_finite(support)
    term = (own_log_prob if own or not has_standard(distribution) else standard_log_prob)(distribution, value)
    return PseudoPrior(jnp.where(hidden, term if flat is None else jnp.where(flat, bounds, term), 0.0))


def _by_event(distribution: Any, value: Array, term: Array) -> Array:
    return term.sum(tuple(range(value.ndim - core(distribution).event_dim, term.ndim)))


def own_log_prob(distribution: Any, value: Array) -> Array:
    """The log density without masks and scales. A mask may hide invalid parameters, and the standard serves there."""
    term = log_prob(core(distribution), value)
    if not has_standard(distribution):
        return term
    return jnp.where(jnp.isnan(term), standard_log_prob(distribution, value), term)


def standard_log_prob(distribution: Any, value: Array) -> Array:
    """Uniform over finitely many states, Geometric(½) over counts, or N(0, 1) on the unconstrained scale."""
    support = base_support(distribution)
    if support.is_discrete:
        counts = isinstance(support, constraints.integer_greater_than)
        term = -math.log(2) * (1.0 + value - support.lower_bound) if counts else -_log_states(support, value)
        term = jnp.where(support(value), term, -jnp.inf)
    else:
        transform = bijection(distribution)
        free = transform.inv(value)
        term = _standard_on(support).log_prob(free).sum(tuple(range(-transform.domain.event_dim, 0)))
        term -= transform.log_abs_det_jacobian(free, value)
    return _by_event(distribution, value, term)


def _standard_on(support: Any) -> Any:
    """An angle has a periodic density, and one turn to integrate over."""
    if is_circle(support):
        return dist.VonMises(0.0, 1.0, validate_args=False)
    return dist.Normal(validate_args=False)


def _log_states(support: Any, value: Array) -> Any:
    if isinstance(support, constraints.multinomial):
        total, parts = 1.0 * support.upper_bound, float(value.shape[-1])
        return gammaln(total + parts) - gammaln(total + 1) - gammaln(parts)
    return math.log(2) if support is constraints.boolean else jnp.log(support.upper_bound - support.lower_bound + 1.0)


def draw_standard(key: Array, distribution: Any, shape: tuple[int, ...]) -> Array:
    """A draw from :func:`standard_log_prob`, for any support but a multinomial one."""
    support = base_support(distribution)
    if not support.is_discrete:
        transform = bijection(distribution)
        return transform(_standard_on(support).sample(key, transform.inverse_shape(shape)))
    uniform, lowest = variates.uniform(key, shape), getattr(support, "lower_bound", 0)
    steps = uniform * (getattr(support, "upper_bound", 1) - lowest + 1) if is_finite(support) else -jnp.log2(uniform)
    return lowest + steps.astype(int)
