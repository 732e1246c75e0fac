"""Draws of a variable given some of its entries: the first ones, or any that were seen."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.linalg import cho_solve, solve_triangular
from numpyro.distributions import transforms

from jbayes.errors import ModelError
from jbayes.models.distributions._densities import core, draw, log_prob

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

Shape = tuple[int, ...]


class _Innovations(NamedTuple):
    """A sequence as ``forward`` of a draw from ``noise``, where each entry reads only the noise up to its own."""

    noise: Any
    forward: Callable[[Array], Array]
    inverse: Callable[[Array], Array]


def _of_walk(walk: Any) -> _Innovations:
    noise = dist.Normal(0.0, jnp.expand_dims(walk.scale, -1)).expand(walk.shape())
    return _Innovations(noise, lambda steps: jnp.cumsum(steps, -1), lambda x: jnp.diff(x, prepend=0.0))


def _of_gaussian(gaussian: Any) -> _Innovations:
    def inverse(x: Array) -> Array:
        factor = jnp.broadcast_to(gaussian.scale_tril, (*x.shape, x.shape[-1]))
        return solve_triangular(factor, (x - gaussian.loc)[..., None], lower=True)[..., 0]

    noise = dist.Normal(0.0, 1.0).expand(gaussian.shape())
    return _Innovations(noise, lambda z: gaussian.loc + (gaussian.scale_tril @ z[..., None])[..., 0], inverse)


def _of_transformed(transformed: Any) -> _Innovations:
    whole = transforms.ComposeTransform(transformed.transforms)
    return _Innovations(transformed.base_dist, whole, whole.inv)


# Types are matched exactly, since a subclass may tie its entries together in another way.
_SEQUENCES: dict[type, Callable[[Any], _Innovations]] = {
    dist.GaussianRandomWalk: _of_walk,
    dist.GaussianStateSpace: _of_transformed,
    dist.LowRankMultivariateNormal: _of_gaussian,
    dist.MultivariateNormal: _of_gaussian,
    dist.TransformedDistribution: _of_transformed,
}


def _innovations(name: str, base: Any, axis: int) -> _Innovations | None:
    """None if the entries along ``axis``, which counts from the end, are independent already."""
    if -axis > base.event_dim:
        return None
    found = _SEQUENCES[type(base)](base) if type(base) in _SEQUENCES else None
    if found is None or found.noise.shape() != base.shape():
        raise ModelError(
            f"{name} cannot be lengthened: a {type(base).__name__} ties its entries together, and does not say how "
            "further ones would follow. Write it with independent entries, a scan, a GaussianRandomWalk or a "
            "MultivariateNormal."
        )
    return found


def is_sequence(distribution: Any) -> bool:
    """Whether it may be lengthened within an event."""
    return type(core(distribution)) in _SEQUENCES


def grown_axis(old: Shape, new: Shape) -> int:
    """The last axis along which the shapes differ, counted from the end; beyond the first if there is none."""
    return next((axis for axis in range(-1, -len(new) - 1, -1) if old[axis] != new[axis]), -len(new) - 1)


def leading(shape: Shape) -> tuple[slice, ...]:
    """The index of the first entries of a larger array."""
    return tuple(map(slice, shape))


def lengthened(name: str, key: Array, distribution: Any, shape: Shape, first: Array) -> Array:
    """A draw of this shape whose first entries are ``first``, and whose others follow given those."""
    base, block = core(distribution), leading(first.shape)
    fresh = draw(key, base, shape)
    value = fresh.at[block].set(first.astype(fresh.dtype))
    if (sequence := _innovations(name, base, grown_axis(first.shape, shape))) is None:
        return value
    noise = lengthened(name, key, sequence.noise, shape, sequence.inverse(value)[block])
    return sequence.forward(noise).at[block].set(first)


def stepwise_log_prob(name: str, distribution: Any, value: Array, axis: int) -> Array:
    """For each entry, the log density of its innovation along ``axis``, without masks, scales and Jacobians.

    Two distributions give their first entries one marginal distribution if these agree there.
    """
    base = core(distribution)
    if (sequence := _innovations(name, base, axis)) is not None:
        return stepwise_log_prob(name, sequence.noise, sequence.inverse(value), axis)
    terms = log_prob(base, value)
    return jnp.broadcast_to(terms.reshape(terms.shape + (1,) * (value.ndim - terms.ndim)), value.shape)


def seen_factor(gaussian: Any, seen: Bool[Array, "*batch d"]) -> Float[Array, "*batch d d"]:
    """The Cholesky factor of the covariance of the seen entries, with the identity in the place of the others."""
    both = seen[..., :, None] & seen[..., None, :]
    return jnp.linalg.cholesky(jnp.where(both, gaussian.covariance_matrix, jnp.eye(seen.shape[-1])))


def completed(key: Array, distribution: Any, value: Array, seen: Array) -> Array:
    """``value`` with draws in the entries that were not ``seen``, given those that were.

    Only a multivariate normal may have events that were seen in part. A draw x of it becomes one of the conditional as
    x + Σ[:, s] Σ[s, s]⁻¹ (value - x)[s], which is Matheron's rule.
    """
    base = core(distribution)
    fresh = draw(key, base, value.shape)
    if type(base) is dist.MultivariateNormal:
        weights = cho_solve((seen_factor(base, seen), True), jnp.where(seen, value - fresh, 0.0)[..., None])
        fresh += (base.covariance_matrix @ weights)[..., 0]
    return jnp.where(seen, value, fresh)
