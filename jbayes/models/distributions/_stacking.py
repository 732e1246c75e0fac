"""One distribution over all the steps of a scan, from the distribution of a step.

A distribution that leaves ``vmap`` keeps its old batch shape. So its arrays are taken out inside, and it is built anew
outside, where they have a leading axis of steps.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import constraints

from jbayes._core import variates
from jbayes._core.inputs import is_tracer
from jbayes.models.distributions._densities import (
    Weighted,
    base_support,
    draw,
    log_prob,
    map_parameters,
    mask_of,
    parameters,
)

if TYPE_CHECKING:
    from jaxtyping import Array

Builder = Callable[[list["Array"]], Any]

# The families that are rebuilt from their parameters alone, and so keep their type. Any other becomes `Steps`.
PARAMETERS: dict[type, tuple[str, ...]] = {
    getattr(dist, name): tuple(getattr(dist, name).arg_constraints)
    for name in """BernoulliLogits BernoulliProbs Beta BetaBinomial BinomialLogits BinomialProbs CategoricalLogits
    CategoricalProbs Cauchy Chi2 Dirichlet Exponential Gamma GammaPoisson GeometricLogits GeometricProbs Gumbel
    HalfCauchy HalfNormal InverseGamma Laplace Logistic LogNormal Normal Pareto Poisson StudentT Uniform VonMises
    Weibull""".split()  # noqa: SIM905
} | {dist.MultivariateNormal: ("loc", "scale_tril")}


class Steps(dist.Distribution):
    """The distributions ``of_step(arrays at step t)``, along a first batch axis."""

    pytree_data_fields = ("arrays", "_support")
    pytree_aux_fields = ("of_step",)

    def __init__(self, of_step: Builder, arrays: list[Array], support: Any, batch_shape: Any, event_shape: Any) -> None:
        self.of_step, self.arrays, self._support = of_step, arrays, support
        super().__init__(batch_shape, event_shape, validate_args=False)

    support = property(lambda self: self._support)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        def one(key: Array, arrays: list[Array]) -> Array:
            return draw(key, self.of_step(arrays), sample_shape + self.shape()[1:])

        return jax.vmap(one, out_axes=len(sample_shape))(variates.split(key, self.batch_shape[0]), self.arrays)

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        value = jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, self.shape()))
        axis = value.ndim - len(self.shape())
        each = jax.vmap(lambda arrays, value: log_prob(self.of_step(arrays), value), (0, axis), axis)
        return each(self.arrays, value)


def stack(distribution: Any, length: int, arrays: list[Array], rank: int | None = None) -> Builder:
    """Append the arrays of a step's ``distribution`` to ``arrays``, and return what builds the whole from them.

    The whole has the batch shape (length, 1, ..., 1, *batch_shape), with ``rank`` axes after the first.
    """
    rank = len(distribution.batch_shape) if rank is None else rank
    batch = (length, *_padded(distribution.batch_shape, rank))
    kind, event = type(distribution), tuple(distribution.event_shape)

    def keep(array: Any, axes: int | None = None) -> Builder:
        if not is_tracer(array):
            return lambda _: array
        arrays.append(array if axes is None else array.reshape(_padded(array.shape, axes)))
        place = len(arrays) - 1
        return lambda stacked: stacked[place]

    if kind is dist.Unit:
        term = keep(distribution.log_factor)
        return lambda stacked: dist.Unit(jnp.broadcast_to(term(stacked), batch))
    if kind is dist.Independent:
        count = distribution.reinterpreted_batch_ndims
        inner = stack(distribution.base_dist, length, arrays, rank + count)
        return lambda stacked: dist.Independent(inner(stacked), count)
    if kind in (dist.ExpandedDistribution, dist.MaskedDistribution, Weighted):
        inner = stack(distribution.base_dist, length, arrays, rank)
        if kind is dist.ExpandedDistribution:
            return lambda stacked: inner(stacked).expand(batch)
        extra = keep(distribution.weight if kind is Weighted else mask_of(distribution), rank)
        return lambda stacked: kind(inner(stacked), extra(stacked))
    if kind in PARAMETERS:
        axes = {name: rank + kind.arg_constraints[name].event_dim for name in PARAMETERS[kind]}
        parts = {name: keep(getattr(distribution, name), axes[name]) for name in axes}
        return lambda stacked: kind(**{name: part(stacked) for name, part in parts.items()}).expand(batch)

    base = base_support(distribution)
    kept_bounds = [keep(bound, rank + len(event) - base.event_dim) for bound in parameters(base)]

    def support(stacked: list[Array]) -> Any:
        return _rebuilt(base, kept_bounds, stacked) if kept_bounds else base

    if kind is dist.ImproperUniform:
        return lambda stacked: dist.ImproperUniform(support(stacked), batch, event)
    kept_leaves = [keep(leaf) for leaf in parameters(distribution)]

    def of_step(step: list[Array]) -> Any:
        return _rebuilt(distribution, kept_leaves, step)

    def whole(stacked: list[Array]) -> Any:
        extra = len(event) - base.event_dim
        joined = constraints.independent(support(stacked), extra) if extra else support(stacked)
        return Steps(of_step, stacked, joined, batch, event)

    return whole


def _rebuilt(template: Any, leaves: list[Builder], arrays: list[Array]) -> Any:
    rest = iter(leaves)
    return map_parameters(lambda _: next(rest)(arrays), template)


def _padded(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(shape)) + tuple(shape)
