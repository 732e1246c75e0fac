"""A variable with missing entries as two: the entries that were seen, and the others given those."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from numpyro.distributions import constraints

from jbayes.models.distributions._conditionals import completed, seen_factor
from jbayes.models.distributions._densities import (
    Weighted,
    base_support,
    core,
    draw,
    feasible_value,
    log_prob,
    map_parameters,
    mask_of,
    parameters,
)
from jbayes.models.distributions._stacking import PARAMETERS

if TYPE_CHECKING:
    from jaxtyping import Array

Shape = tuple[int, ...]


class _SeenMarginal(dist.Distribution):
    """A multivariate normal whose density is the marginal one of the ``seen`` entries."""

    pytree_data_fields = ("base_dist", "seen")
    support = constraints.real_vector

    def __init__(self, base_dist: Any, seen: Array) -> None:
        self.base_dist, self.seen = base_dist, seen
        super().__init__(seen.shape[:-1], seen.shape[-1:], validate_args=False)

    def sample(self, key: Any, sample_shape: Shape = ()) -> Any:
        return draw(key, self.base_dist, self.shape(sample_shape))

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        factor, deviation = seen_factor(self.base_dist, self.seen), jnp.where(self.seen, value - self.base_dist.loc, 0)
        whitened = solve_triangular(factor, deviation[..., None], lower=True)[..., 0]
        terms = whitened**2 / 2 + jnp.log(jnp.diagonal(factor, axis1=-2, axis2=-1))
        return -(terms + self.seen * math.log(2 * math.pi) / 2).sum(-1)


class UnseenGivenSeen(dist.Distribution):
    """The entries at the flat ``index`` of a multivariate normal, given the ``seen`` ones of ``whole``."""

    pytree_data_fields = ("base_dist", "whole", "seen", "index")
    support = constraints.real_vector

    def __init__(self, base_dist: Any, whole: Array, seen: Array, index: Array) -> None:
        self.base_dist, self.whole, self.seen, self.index = base_dist, whole, seen, index
        super().__init__((), index.shape, validate_args=False)

    # These only place the starts of chains, for which the marginal moments serve.
    mean = property(lambda self: _picked(self.base_dist.mean, self.whole.shape, self.index, 0))
    variance = property(lambda self: _picked(self.base_dist.variance, self.whole.shape, self.index, 0))

    def sample(self, key: Any, sample_shape: Shape = ()) -> Any:
        whole, seen = (jnp.broadcast_to(x, sample_shape + x.shape) for x in (self.whole, self.seen))
        return completed(key, self.base_dist, whole, seen).reshape(*sample_shape, -1)[..., self.index]

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        whole = self.whole.ravel().at[self.index].set(value).reshape(self.whole.shape)
        return (log_prob(self.base_dist, whole) - _SeenMarginal(self.base_dist, self.seen).log_prob(whole)).sum()


class _SomeEvents(dist.Distribution):
    """The events at the flat ``index`` of any distribution, which is first broadcast to the batch shape ``batch``."""

    pytree_data_fields = ("base_dist", "index", "_support")
    pytree_aux_fields = ("batch",)

    def __init__(self, base_dist: Any, batch: Shape, index: Array) -> None:
        self.base_dist, self.batch, self.index = base_dist, batch, index
        support = base_support(base_dist)
        extra = base_dist.event_dim - support.event_dim
        if parameters(support):
            support = map_parameters(lambda bound: _picked(bound, batch, index, extra), support)
        self._support = constraints.independent(support, extra) if extra else support
        super().__init__(index.shape, base_dist.event_shape, validate_args=False)

    support = property(lambda self: self._support)

    def sample(self, key: Any, sample_shape: Shape = ()) -> Any:
        whole = draw(key, self.base_dist, sample_shape + self.batch + self.event_shape)
        return jnp.take(whole.reshape(*sample_shape, -1, *self.event_shape), self.index, len(sample_shape))

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        if value.ndim > len(self.shape()):
            return jax.vmap(self.log_prob)(jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, self.shape())))
        whole = jnp.broadcast_to(feasible_value(self.base_dist), self.batch + self.event_shape).astype(value.dtype)
        whole = whole.reshape(-1, *self.event_shape).at[self.index].set(value).reshape(whole.shape)
        return log_prob(self.base_dist, whole).ravel()[self.index]


def _picked(array: Any, batch: Shape, index: Array, event_dim: int) -> Any:
    """A parameter at the flat ``index`` of the batch. One that all events share stays as it is."""
    if jnp.ndim(array) <= event_dim:
        return array
    event = array.shape[array.ndim - event_dim :]
    return jnp.broadcast_to(array, batch + event).reshape(-1, *event)[index]


def _by_event(layer: Any, array: Any) -> Any:
    """The mask or the weight of a layer, with an axis for each that ``to_event`` has taken from the batch inside it."""
    extra = layer.event_dim - core(layer).event_dim
    return jnp.reshape(array, jnp.shape(array) + (1,) * extra) if jnp.ndim(array) else array


def whole_of(distribution: Any) -> Any:
    """The innermost distribution, also of one that :func:`seen_part` made."""
    base = core(distribution)
    return base.base_dist if isinstance(base, _SeenMarginal) else base


def seen_part(distribution: Any, seen: Array, partial: bool) -> Any:
    """The distribution in which only the ``seen`` entries count. With ``partial``, an event may be seen in part."""
    kind, base = type(distribution), core(distribution)
    if distribution is base and partial:
        return _SeenMarginal(base, seen).mask(seen.any(-1))
    if distribution is base:
        return base.mask(seen[(..., *[0] * base.event_dim)])
    inner = seen_part(distribution.base_dist, seen, partial)
    if kind is dist.Independent:
        return dist.Independent(inner, distribution.reinterpreted_batch_ndims)
    if kind is Weighted:
        return Weighted(inner, distribution.weight)
    return inner.mask(mask_of(distribution)) if kind is dist.MaskedDistribution else inner


def some_events(distribution: Any, batch: Shape, index: Array) -> Any:
    """The events of the innermost distribution at the flat ``index`` of ``batch``, with their masks and scales."""
    kind = type(distribution)
    if distribution is not core(distribution):
        inner = some_events(distribution.base_dist, batch, index)
        if kind is Weighted:
            return Weighted(inner, _picked(_by_event(distribution, distribution.weight), batch, index, 0))
        if kind is dist.MaskedDistribution:
            return inner.mask(_picked(_by_event(distribution, mask_of(distribution)), batch, index, 0))
        return inner
    if kind not in PARAMETERS:
        return _SomeEvents(distribution, batch, index)
    axes = {name: kind.arg_constraints[name].event_dim for name in PARAMETERS[kind]}
    own = {name: _picked(getattr(distribution, name), batch, index, count) for name, count in axes.items()}
    return kind(**own).expand(index.shape)
