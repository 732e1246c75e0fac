"""Pairs for scalar Gaussian data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax.numpy as jnp

from jbayes._core import variates
from jbayes._core.precision import entry_point
from jbayes._core.special import LOG_2PI
from jbayes._linalg import Dense, Diagonal
from jbayes.conjugate._batched import Operand, apply
from jbayes.conjugate._continuous import Gamma, Gaussian, Student, gamma_evidence
from jbayes.conjugate._observations import observed
from jbayes.conjugate._pair import Conjugate
from jbayes.conjugate._parameters import as_location, positive
from jbayes.conjugate._statistics import Scatter, scatter

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float


def noise_log_likelihood(precision: Array, count: Array, squares: Array) -> Array:
    """The log density of ``count`` Gaussian errors with this sum of squares."""
    return (count * (jnp.log(precision) - LOG_2PI) - precision * squares) / 2


def update_precision(prior: Any, count: Array, squares: Array) -> tuple[Any, Array]:
    """Gamma(shape + count / 2, rate + squares / 2), and the log evidence of errors with this sum of squares."""
    log_evidence = gamma_evidence(prior.shape, prior.rate, count / 2, squares / 2) - count / 2 * LOG_2PI
    return prior._replace(shape=prior.shape + count / 2, rate=prior.rate + squares / 2), log_evidence


def pool(location: Array, count: Array, statistics: Scatter) -> tuple[Array, Array, Array]:
    """Pool n observations with a prior mean that is worth κ = ``count`` of them.

    This gives the new location (κ location + n mean) / (κ + n); rows whose scatter is that of the data plus
    κn / (κ + n) times that of mean - location; and ½ log[κ / (κ + n)], what each unknown mean costs in evidence.
    """
    fraction, rest = statistics.count / (count + statistics.count), count / (count + statistics.count)
    gap = statistics.mean - location
    # Starting from the nearer of the two keeps the digits of the result where the other is far away.
    pooled = jnp.where(fraction < 0.5, location + fraction * gap, statistics.mean - rest * gap)
    return pooled, statistics._rows_about(location, count * fraction), -jnp.log1p(statistics.count / count) / 2


class NormalGamma(Conjugate):
    """τ ~ Gamma(shape, rate) and w | τ ~ N(location, (τQ)⁻¹). The variables are w and τ, in that order."""

    def _unit_precision(self) -> Dense | Diagonal:
        """Q."""
        raise NotImplementedError

    def _gamma(self: Any) -> Gamma:
        return Gamma._of(shape=self.shape, rate=self.rate)

    def _draw(self: Any, key: Array, count: int) -> dict[str, Array]:
        (first, second), shape = variates.split(key), self.location.shape
        precision = self._gamma()._draw(first, count)
        noise = self._unit_precision().sample(variates.normal(second, (count, *shape)))
        weights = self.location + noise / jnp.sqrt(precision).reshape(count, *[1] * len(shape))
        return dict(zip(self._variables, (weights, precision), strict=True))

    def _log_density(self: Any, value: dict[str, Array]) -> Array:
        (weights, precision), unit = (value[name] for name in self._variables), self._unit_precision()
        squares = unit.quadratic((weights - self.location) * jnp.sqrt(precision))
        given = (unit.logdet() + self.location.size * (jnp.log(precision) - LOG_2PI) - squares) / 2
        return jnp.where(precision > 0, given + self._gamma()._log_density(precision), -jnp.inf)


class GaussianPair(Conjugate):
    """A pair for Gaussian observations, which are numbers unless it has a dimension d."""

    def _observations(self, x: ArrayLike) -> list[Operand]:
        return [observed("x", x, tuple(self._sizes()), self._sizes())]

    def _statistics(self, weights: Array, x: Array) -> Scatter:
        return scatter(weights, x[:, None] if x.ndim == 1 else x)

    def _kind(self) -> str:
        return f"Gaussian vectors, d = {sizes['d']}" if (sizes := self._sizes()) else "Gaussian data"

    def _predictive(self) -> Any:
        raise NotImplementedError

    @entry_point
    def predictive(self) -> Any:
        """The distribution of a new observation: Gaussian if the precision is known, and Student-t if it is not."""
        return apply(type(self)._predictive, self)


def _log_likelihood(mean: Array, precision: Array, statistics: Scatter) -> Array:
    return noise_log_likelihood(precision, statistics.count, (statistics._rows_about(mean) ** 2).sum())


def _student(prior: Any, variance: Array | float) -> Student:
    """N(location, variance / τ), with the Gamma variable τ integrated out."""
    scale = jnp.sqrt(variance * prior.rate / prior.shape)
    return Student._of(location=prior.location, scale=scale, dof=2 * prior.shape)


class GaussianMean(GaussianPair, Gaussian):
    """μ ~ N(location, 1 / precision) and x ~ N(μ, 1 / noise_precision), with the noise known.

    Data: ``update(x)``. The posterior precision is precision + n noise_precision.

    >>> posterior = jb.conjugate.GaussianMean(0.0, precision=1.0, noise_precision=1.0).update([1.0, 2.0, 3.0])
    >>> float(posterior.mean), float(posterior.std)
    (1.5, 0.5)
    """

    noise_precision: Float[Array, " *batch"]

    _variables: ClassVar[dict[str, tuple[str, ...]]] = {"mean": ()}

    @entry_point
    def __init__(self, location: ArrayLike, precision: ArrayLike, noise_precision: ArrayLike) -> None:
        self._store(location=as_location(location), **positive(precision=precision, noise_precision=noise_precision))

    def _update(self, statistics: Scatter) -> tuple[Self, Array]:
        location, rows, cost = pool(self.location, self.precision / self.noise_precision, statistics)
        precision = self.precision + statistics.count * self.noise_precision
        log_evidence = cost + noise_log_likelihood(self.noise_precision, statistics.count, (rows**2).sum())
        return self._replace(location=location[0], precision=precision), log_evidence

    def _log_likelihood(self, value: Array, statistics: Scatter) -> Array:
        return _log_likelihood(value, self.noise_precision, statistics)

    def _predictive(self) -> Gaussian:
        return Gaussian._of(location=self.location, precision=1 / (1 / self.precision + 1 / self.noise_precision))


class GaussianPrecision(GaussianPair, Gamma):
    """τ ~ Gamma(shape, rate) and x ~ N(location, 1 / τ), with the mean known.

    Data: ``update(x)``. The posterior is Gamma(shape + n / 2, rate + Σ(x - location)² / 2).

    >>> float(jb.conjugate.GaussianPrecision(1.0, 3.0, location=2.0).update([1.0, 3.0]).mean)
    0.5
    """

    location: Float[Array, " *batch"]

    _variables: ClassVar[dict[str, tuple[str, ...]]] = {"precision": ()}

    @entry_point
    def __init__(self, shape: ArrayLike, rate: ArrayLike, location: ArrayLike = 0.0) -> None:
        self._store(**positive(shape=shape, rate=rate), location=as_location(location))

    def _update(self, statistics: Scatter) -> tuple[Self, Array]:
        return update_precision(self, statistics.count, (statistics._rows_about(self.location) ** 2).sum())

    def _log_likelihood(self, value: Array, statistics: Scatter) -> Array:
        return _log_likelihood(self.location, value, statistics)

    def _predictive(self) -> Student:
        return _student(self, 1.0)


class GaussianGamma(GaussianPair, NormalGamma):
    """τ ~ Gamma(shape, rate), μ | τ ~ N(location, 1 / (count τ)) and x ~ N(μ, 1 / τ).

    ``count`` is how many observations the prior mean is worth. The variables are ``"mean"`` and ``"precision"``.

    Data: ``update(x)``.

    >>> posterior = jb.conjugate.GaussianGamma(0.0, count=1.0, shape=1.0, rate=1.0).update([1.0, 2.0, 3.0])
    >>> np.round(posterior.interval(0.9)["mean"], 3), float(posterior.mean["precision"].round(3))
    (array([0.308, 2.692]), 0.714)
    """

    location: Float[Array, " *batch"]
    count: Float[Array, " *batch"]
    shape: Float[Array, " *batch"]
    rate: Float[Array, " *batch"]

    _variables: ClassVar[dict[str, tuple[str, ...]]] = {"mean": (), "precision": ()}

    @entry_point
    def __init__(self, location: ArrayLike, count: ArrayLike, shape: ArrayLike, rate: ArrayLike) -> None:
        self._store(location=as_location(location), **positive(count=count, shape=shape, rate=rate))

    def _update(self, statistics: Scatter) -> tuple[Self, Array]:
        location, rows, cost = pool(self.location, self.count, statistics)
        posterior, log_evidence = update_precision(self, statistics.count, (rows**2).sum())
        return posterior._replace(location=location[0], count=self.count + statistics.count), cost + log_evidence

    def _log_likelihood(self, value: dict[str, Array], statistics: Scatter) -> Array:
        return _log_likelihood(value["mean"], value["precision"], statistics)

    def _predictive(self) -> Student:
        return _student(self, 1 + 1 / self.count)

    def _marginals(self) -> dict[str, Any]:
        return {"mean": _student(self, 1 / self.count), "precision": self._gamma()}

    def _unit_precision(self) -> Diagonal:
        return Diagonal(self.count)
