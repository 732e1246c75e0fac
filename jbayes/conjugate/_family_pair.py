"""The conjugate prior of an exponential family, and its predictive distribution."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from jbayes._core import variates
from jbayes._core.failures import nan_unless
from jbayes._core.precision import entry_point, tracing
from jbayes._core.records import format_table
from jbayes._linalg.rows import safe_sqrt
from jbayes.conjugate._batched import Operand, report
from jbayes.conjugate._distribution import Distribution
from jbayes.conjugate._natural_form import NaturalForm
from jbayes.conjugate._observations import Rule, finite, observed
from jbayes.conjugate._pair import Conjugate
from jbayes.conjugate._quadrature import Grid, grid_size, make_grid
from jbayes.conjugate._statistics import Sums, sums
from jbayes.errors import DataError, ModelError
from jbayes.models import Target, from_log_density

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float


class _Integrated(Distribution):
    """A distribution that rests on the integral of exp(η · total - count A(η))."""

    total: Float[Array, "*batch k"]
    count: Float[Array, " *batch"]
    family: NaturalForm

    def _grid(self, first: int | None = None) -> Grid:
        return make_grid(self.family, self.total, self.count, first)

    def _log_integral(self, total: Array, count: Array) -> Array:
        return make_grid(self.family, total, count).integrate()[2]

    def _log_ratio(self, total: Array, count: Array) -> Array:
        """Of the integral at other parameters to its own. One copy of the quadrature serves both."""
        own, other = jax.vmap(self._log_integral)(jnp.stack([self.total, total]), jnp.stack([self.count, count]))
        return other - own

    def _apply(self, function: Callable[..., Any], *arguments: Operand, options: Any = (), work: int = 0) -> Any:
        result = super()._apply(function, *arguments, options=options, work=work + 8 * grid_size(self.family.init.size))
        if not tracing():
            rank = max([len(self.batch_shape), *(len(argument.batch_shape) for argument in arguments)])
            missing = np.isnan(np.asarray(jax.tree.leaves(result)[0]))
            report(
                missing.any(tuple(range(rank, missing.ndim))) & ~np.isnan(self.count),
                "Quadrature could not normalise the distribution of the natural parameter. It is improper unless "
                "total / count is a possible mean of the statistic. If it is one, give the family its lower and upper "
                "bounds, raise the prior's count, or draw with jb.sample(key, posterior.target()).",
            )
        return result

    def __repr__(self) -> str:
        # A table of moments would need the quadrature, which may be refused.
        if not self._is_concrete() or self.batch_shape:
            return super().__repr__()
        return format_table(
            [type(self).__name__, ""], [("count", self.count), *((f"total[{i}]", x) for i, x in enumerate(self.total))]
        )


class FamilyPrior(Conjugate, _Integrated):
    """p(η) ∝ exp(η · total - count A(η)), from :meth:`ExponentialFamily.prior`.

    Data: ``update(x)``. It adds Σ T(x) to ``total`` and n to ``count``. That and :meth:`target` work in any dimension.
    All else needs the normaliser, which quadrature gives for up to three natural parameters.
    """

    # The evidence is the ratio of two integrals, which are left until it is asked for.
    _first_total: Float[Array, "*batch k"]
    _first_count: Float[Array, " *batch"]

    _variables: ClassVar[dict[str, tuple[str, ...]]] = {"natural": ("k",)}

    def __init__(self, family: NaturalForm, total: Array, count: Array) -> None:
        self._store(family=family, total=total, count=count, _first_total=total, _first_count=count)

    def _kind(self) -> NaturalForm:
        return self.family

    def _restart(self) -> Self:
        return super()._restart()._replace(_first_total=self.total, _first_count=self.count)

    def _observations(self, x: ArrayLike) -> list[Operand]:
        sizes = self.family._event_sizes()
        return [observed("x", x, tuple(sizes), sizes)]

    def _rules(self, *data: Any) -> list[Rule]:
        x, shape = data[0], self.family.event_shape
        possible = jax.vmap(self.family._is_possible)(x.reshape(-1, *shape))
        holds = jnp.broadcast_to(possible.reshape(x.shape[: x.ndim - len(shape)] + (1,) * len(shape)), x.shape)
        return [finite("x", x), Rule("x", x, holds, "it is outside the support, as T(x) or log h(x) is not finite.")]

    def _statistics(self, weights: Array, x: Array) -> Sums:
        return sums(weights, *jax.vmap(self.family._terms)(x))

    def _update(self, statistics: Sums) -> tuple[Self, Array]:
        posterior = self._replace(total=self.total + statistics.total, count=self.count + statistics.count)
        return posterior, nan_unless(jnp.isfinite(posterior.total).all(), statistics.log_base)

    def _log_likelihood(self, value: Array, statistics: Sums) -> Array:
        kernel = self.family._kernel(value, statistics.total, statistics.count)
        return nan_unless(self.family._within(value), statistics.log_base + kernel)

    @property
    @entry_point
    def log_evidence(self) -> Float[Array, " *batch"]:
        """Σ log h(x), plus the log of the ratio of the normalisers of this distribution and of the first prior."""
        return self._apply(FamilyPrior._log_evidence)

    def _log_evidence(self) -> Array:
        return self._evidence - self._log_ratio(self._first_total, self._first_count)

    def _moments(self) -> tuple[Array, Array]:
        points, mass, _ = self._grid().integrate()
        mean = mass @ points
        return mean, jnp.sqrt(mass @ (points - mean) ** 2)

    def _quantile(self, probability: Array) -> Array:
        return jnp.stack([self._grid(first).quantile(probability) for first in range(len(self.total))])

    def _draw(self, key: Array, count: int) -> Array:
        return self._grid().draw(key, count)

    def _log_density(self, value: Array) -> Array:
        return self.family._kernel(value, self.total, self.count) - self._log_integral(self.total, self.count)

    def predictive(self) -> FamilyPredictive:
        """The distribution of a new observation."""
        return FamilyPredictive._of(total=self.total, count=self.count, family=self.family)

    @entry_point
    def target(self) -> Target:
        """This distribution as a target for ``jb.sample``, whose variable is ``"natural"``. It is not normalised."""
        if self.batch_shape:
            raise ModelError(f"A target is one problem, not a batch of shape {self.batch_shape}. Index it first.")
        family = self.family
        try:
            mode = family._natural(family._vector("mean", self.total / self.count).array, True)
        except DataError:
            raise DataError("The distribution is improper: total / count is not a possible mean of T(x).") from None
        return from_log_density(
            family._log_target,
            {"natural": mode},
            data={"total": self.total, "count": self.count},
            supports={"natural": _support(family.lower, family.upper)},
        )


def _support(lower: np.ndarray, upper: np.ndarray) -> Any:
    """A constraint holds one kind of bound for all entries. With mixed kinds, the density alone keeps them."""
    below, above = np.isfinite(lower).all(), np.isfinite(upper).all()
    if below and above:
        return constraints.interval(lower, upper)
    return constraints.greater_than(lower) if below else constraints.less_than(upper) if above else constraints.real


class FamilyPredictive(_Integrated):
    """p(x) = h(x) Z(total + T(x), count + 1) / Z(total, count), where Z is the normaliser of the conjugate prior.

    A family knows x only through T(x), so ``mean`` and ``std`` are those of T(x), and quantiles need draws.
    """

    def _entries(self) -> int:
        return math.prod(self.family.event_shape)

    def _point(self, value: Any) -> list[Operand]:
        return [self.family._observation(value)]

    def _moments(self) -> tuple[Array, Array]:
        """E[T] = E[∇A] and Var[T] = E[∇²A] + Var[∇A]."""
        points, mass, _ = self._grid().integrate()
        means = jax.vmap(self.family._mean)(points)
        variances = jax.vmap(self.family._information)(points).diagonal(0, 1, 2)
        mean = mass @ means
        # Weighting by the root first keeps the squares finite at nodes far out.
        terms = mass[:, None] * variances + (safe_sqrt(mass)[:, None] * (means - mean)) ** 2
        # A variance that draws on nodes with next to no mass is infinite, or too nearly so to be integrated.
        remote = jnp.where(mass[:, None] < jnp.finfo(mass.dtype).eps ** 1.5, terms, 0).sum(0)
        variance = jnp.where(remote < 1e-3 * terms.sum(0), terms.sum(0), jnp.inf)
        return mean, nan_unless(~jnp.isnan(mean), jnp.sqrt(variance))

    def _quantile(self, probability: Array) -> Array:
        raise ModelError("An exponential family does not know the order of its observations. Take quantiles of draws.")

    def _draw(self, key: Array, count: int) -> Array:
        sampler = self.family.sampler
        if sampler is None:
            raise ModelError("Predictive draws need the family's sampler(key, natural). Build the family with one.")
        first, second = variates.split(key)
        natural = self._grid().draw(first, count)
        # The sampler may loop until it accepts, so it is never shown NaN.
        good = ~jnp.isnan(natural).any()
        safe = jnp.where(good, natural, self.family.init.astype(natural.dtype))
        draws = jax.vmap(sampler)(variates.split(second, count), safe)
        return nan_unless(good, jnp.asarray(draws, natural.dtype).reshape(count, *self.family.event_shape))

    def _log_density(self, value: Array) -> Array:
        statistic, log_base = self.family._terms(value)
        log_ratio = self._log_ratio(self.total + statistic, self.count + 1)
        return jnp.where(self.family._is_possible(value), log_base + log_ratio, -jnp.inf)
