"""What jbayes needs of a NumPyro distribution, whatever NumPyro's validation switch says."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution, biject_to, constraints, transforms

from jbayes._core import variates
from jbayes._core.angles import wrap
from jbayes._core.inputs import as_float
from jbayes._core.special import LOG_2PI
from jbayes.errors import DataError, ModelError
from jbayes.models.distributions._censoring import CENSORED, Limits, censored_log_prob, limits_of
from jbayes.models.distributions._stable import STABLE_LOG_PROBS

if TYPE_CHECKING:
    from jaxtyping import Array

# Types are matched exactly, since a subclass may have another density.
_WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)
_SYMMETRIC = (dist.Normal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.Logistic)


class Weighted(dist.Distribution):
    """A distribution whose log density counts ``weight`` times. :func:`unwrap` stops here, so no rule mistakes it."""

    pytree_data_fields = ("base_dist", "weight")

    def __init__(self, base_dist: Any, weight: Any) -> None:
        shape = jnp.broadcast_shapes(base_dist.batch_shape, jnp.shape(weight))
        self.base_dist, self.weight = base_dist.expand(shape), weight
        super().__init__(shape, base_dist.event_shape, validate_args=False)

    support = property(lambda self: self.base_dist.support)
    mean = property(lambda self: self.base_dist.mean)
    variance = property(lambda self: self.base_dist.variance)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        return draw(key, self.base_dist, self.shape(sample_shape))

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        return jnp.where(self.weight == 0, 0.0, self.weight * log_prob(self.base_dist, value))


def flat(shape: int | tuple[int, ...] = (), support: Any = constraints.real) -> dist.Distribution:
    """The improper prior with density 1 on ``support``.

    >>> model = jb.Model(mu=jb.flat(), sigma=jb.flat(support=dist.constraints.positive))
    >>> float(model.condition().log_density({"mu": 5.0, "sigma": 2.0}))
    0.0
    """
    return dist.ImproperUniform(support, (), (shape,) if isinstance(shape, int) else tuple(shape))


def unwrap(distribution: Any) -> Any:
    """The distribution inside any ``expand``, ``to_event`` and ``mask``."""
    while type(distribution) in _WRAPPERS:
        distribution = distribution.base_dist
    return distribution


def _layers(distribution: Any) -> list[Any]:
    """A distribution, and all that lie inside it through ``expand``, ``to_event``, ``mask`` and scales."""
    wrapped = type(distribution) in (*_WRAPPERS, Weighted)
    return [distribution, *(_layers(distribution.base_dist) if wrapped else ())]


def core(distribution: Any) -> Any:
    """The distribution inside any wrapper and scale. It is the one that :func:`draw` draws from."""
    return _layers(distribution)[-1]


def unscaled(distribution: Any) -> Any:
    """The distribution with its masks, and without its scales."""
    if type(distribution) is Weighted:
        return unscaled(distribution.base_dist)
    if type(distribution) in _WRAPPERS:
        distribution = copy.copy(distribution)
        distribution.base_dist = unscaled(distribution.base_dist)
    return distribution


def base_support(distribution: Any) -> Any:
    """The constraint on one entry (or one vector or matrix) of a value."""
    inner = core(distribution)
    support = limits_of(inner) if type(inner) in CENSORED else inner.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if support is None or constraints.is_dependent(support):
        raise ModelError(
            f"The distribution {type(inner).__name__} does not say which values it takes. Give its class a support, "
            "such as `support = numpyro.distributions.constraints.real`."
        )
    return support


def is_censored(distribution: Any) -> bool:
    return isinstance(base_support(distribution), Limits)


def is_circle(support: Any) -> bool:
    return type(support) is type(constraints.circular)


def is_circular(distribution: Any) -> bool:
    return is_circle(base_support(distribution))


def feasible_value(distribution: Any) -> Array:
    """Some point of the support."""
    return cast(base_support(distribution).feasible_like(jnp.zeros(distribution.shape())), distribution)


def mask_of(masked: dist.MaskedDistribution) -> Any:
    """NumPyro has no public name for it."""
    return masked._mask


def _event_mask(masked: dist.MaskedDistribution) -> Array:
    return jnp.reshape(mask_of(masked), jnp.shape(mask_of(masked)) + (1,) * masked.event_dim)


def _masks(distribution: Any) -> list[Any]:
    return [layer for layer in _layers(distribution) if type(layer) is dist.MaskedDistribution]


def is_masked(distribution: Any) -> bool:
    return bool(_masks(distribution))


def is_scaled(distribution: Any) -> bool:
    return any(type(layer) is Weighted for layer in _layers(distribution))


def is_switched_off(distribution: Any) -> bool:
    """Whether it has ``mask(False)``."""
    return any(mask_of(layer) is False for layer in _masks(distribution))


def is_improper(distribution: Any) -> bool:
    return is_switched_off(distribution) or isinstance(core(distribution), dist.ImproperUniform)


def kept_entries(distribution: Any) -> Array:
    """Which entries of a value no mask hides."""
    kept = jnp.ones(distribution.shape(), bool)
    for layer in _masks(distribution):
        kept &= _event_mask(layer)
    return kept


def fill_hidden(distribution: Any, value: Array) -> Array:
    """``value`` with a point of the support in each entry that a mask hides, which may hold anything, even NaN."""
    if not is_masked(distribution):
        return value
    filling = base_support(distribution).feasible_like(jnp.zeros(value.shape))
    return jnp.where(kept_entries(distribution), value, filling)


def in_support(support: Any, value: Array) -> Array:
    """Whether each entry belongs to an event in the support."""
    inside = True if is_circle(support) else support(value * 1)
    return jnp.broadcast_to(jnp.reshape(inside, jnp.shape(inside) + (1,) * support.event_dim), value.shape)


def bijection(distribution: Any) -> Any:
    """The map from real numbers onto the support."""
    support = base_support(distribution)
    if isinstance(support, Limits) and not support.paired:
        support = support.base
    return transforms.IdentityTransform() if is_circular(distribution) else biject_to(support)


def constrain(distribution: Any, free: Array) -> Array:
    return wrap(free) if is_circular(distribution) else bijection(distribution)(free)


def unconstrained_size(distribution: Any) -> int | None:
    """How many real numbers a value takes; None if there is no :func:`bijection`."""
    try:
        return math.prod(bijection(distribution).inverse_shape(distribution.shape()))
    except NotImplementedError:
        return None


def log_prob(distribution: Any, value: Array) -> Array:
    """The log density of each event in ``value``: -∞ outside the support, and NaN under invalid parameters."""
    if type(distribution) is dist.MaskedDistribution:
        inner = distribution.base_dist
        value = jnp.where(
            _event_mask(distribution), value, base_support(inner).feasible_like(value).astype(value.dtype)
        )
        return jnp.where(mask_of(distribution), log_prob(inner, value), 0.0)
    if isinstance(distribution, Weighted):
        return distribution.log_prob(value)
    if type(distribution) is dist.Independent:
        return log_prob(distribution.base_dist, value).sum(tuple(range(-distribution.reinterpreted_batch_ndims, 0)))
    if type(distribution) is dist.ExpandedDistribution:
        inner = log_prob(distribution.base_dist, value)
        return jnp.broadcast_to(inner, jnp.broadcast_shapes(inner.shape, distribution.batch_shape))
    if type(distribution) in CENSORED:
        return censored_log_prob(distribution, value, log_prob)
    value = wrap(value) if is_circular(distribution) else value
    if stable := STABLE_LOG_PROBS.get(type(distribution)):
        result = stable(distribution, value)
    elif type(distribution) is dist.FoldedDistribution:
        result = _folded_log_prob(distribution.base_dist, value)
    elif type(distribution) is dist.MultivariateNormal and vars(distribution).get("precision_matrix") is not None:
        result = _log_prob_by_precision(distribution.precision_matrix, value - distribution.loc)
    elif type(distribution) is dist.Beta:
        # One that was built outside the precision scope works from a float32 copy of its parameters.
        rebuilt = dist.Beta(distribution.concentration1, distribution.concentration0, validate_args=False)
        result = rebuilt.log_prob(value)
    else:
        # The support is checked below. Without a choice for each entry, XLA sums the terms in one vectorised pass.
        unchecked = copy.copy(distribution)
        unchecked._validate_args = False
        result = unchecked.log_prob(value)
    for name, constraint in distribution.arg_constraints.items():
        # A real parameter cannot be invalid, and a bad matrix already makes its factor NaN.
        if name in vars(distribution) and _worth_checking(constraint):
            valid = constraint(getattr(distribution, name))
            fits = jnp.ndim(valid) <= len(distribution.batch_shape)
            result = result + jnp.where(valid if fits else jnp.all(valid), 0.0, jnp.nan)
    if base_support(distribution) is constraints.real:
        return result
    return jnp.where(distribution.support(value), result, -jnp.inf)


def _folded_log_prob(base: Any, value: Array) -> Array:
    """This is how NumPyro spells the half-t. Its sum over both signs would cost more than the rest of a horseshoe."""
    inner = unwrap(base)
    if type(inner) in _SYMMETRIC and not isinstance(inner.loc, jax.Array) and not np.any(inner.loc):
        return log_prob(base, value) + math.log(2)
    return jnp.logaddexp(log_prob(base, value), log_prob(base, -value))


def _log_prob_by_precision(precision: Array, residual: Array) -> Array:
    """NumPyro inverts the matrix, which loses its zeros, and puts a factorisation in each gradient for the value."""
    root = jnp.diagonal(jnp.linalg.cholesky(precision), axis1=-2, axis2=-1)
    squares = jnp.sum(residual * jnp.matvec(precision, residual), axis=-1)
    return jnp.log(root).sum(-1) - (squares + root.shape[-1] * LOG_2PI) / 2


def _worth_checking(constraint: Any) -> bool:
    unknown = constraints.is_dependent(constraint)
    return not unknown and constraint not in (constraints.real, constraints.real_vector) and constraint.event_dim < 2


def cast(value: Any, distribution: Any) -> Array:
    """A value in the number type that its distribution works in."""
    if not base_support(distribution).is_discrete:
        return jnp.asarray(as_float("value", value))
    # The censoring limit of a count need not be a whole number.
    return jnp.asarray(value) if is_censored(distribution) else jnp.asarray(value).astype(int)


def require_shape(name: str, value: Array, distribution: Any) -> None:
    own_shape = tuple(distribution.shape())
    if not repeats(value.shape, own_shape, distribution.event_dim):
        raise DataError(
            f"{name} has shape {value.shape}, but its distribution has shape {own_shape}. "
            f"Reshape {name} to match, or mend the shapes of its parameters."
        )


def repeats(shape: tuple[int, ...], own: tuple[int, ...], event_dim: int) -> bool:
    """Whether ``shape`` holds independent repeats of a distribution of shape ``own``, with no entry used twice."""
    pairs = enumerate(zip(reversed(own), reversed(shape), strict=False))
    return len(shape) >= len(own) and all(a == b or (a == 1 and axis >= event_dim) for axis, (a, b) in pairs)


def draw(key: Array, distribution: Any, shape: tuple[int, ...]) -> Array:
    """A draw of the given shape, to which the distribution's own broadcasts.

    The Gamma family is drawn in logs, so that a vague prior gives no zero precision and no NaN.
    """
    base = core(distribution)
    kind = type(base)
    if kind is dist.IntervalCensoredDistribution:
        # NumPyro draws the uncensored value alone. As a record, that is an interval of no width.
        return jnp.stack([base.expand(shape[:-1]).sample(key)] * 2, -1)
    if kind in (dist.Gamma, dist.Chi2):
        return variates.gamma(key, base.concentration, shape, base.rate)
    if kind is dist.InverseGamma:
        return variates.exp_positive(jnp.log(base.rate) - variates.log_gamma(key, base.concentration, shape))
    if kind is dist.Dirichlet:
        return variates.dirichlet(key, base.concentration, shape)
    if kind is dist.Beta:
        return variates.beta(key, base.concentration1, base.concentration0, shape)
    return base.expand(shape[: len(shape) - base.event_dim]).sample(key)


def is_users(node: Any) -> bool:
    """Whether it is a distribution or a constraint of a user's own class."""
    package = type(node).__module__.partition(".")[0]
    return isinstance(node, Distribution | constraints.Constraint) and package not in ("numpyro", "jbayes")


def parameters(tree: Any) -> list[Any]:
    """Like ``jax.tree.leaves``. As a pytree, a user's class shows only the fields it declares, so ``vars`` is read."""
    found: list[Any] = []
    for leaf in jax.tree.leaves(tree, is_users):
        found += filter(_is_array, parameters(vars(leaf))) if is_users(leaf) else [leaf]
    return found


def map_parameters(function: Callable[[Any], Any], tree: Any) -> Any:
    """Like ``jax.tree.map``, in the order of :func:`parameters`."""

    def one(node: Any) -> Any:
        if not is_users(node):
            return function(node)
        twin = copy.copy(node)
        vars(twin).update(map_parameters(lambda leaf: function(leaf) if _is_array(leaf) else leaf, vars(node)))
        return twin

    return jax.tree.map(one, tree, is_leaf=is_users)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)
