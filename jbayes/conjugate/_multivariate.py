"""Pairs for vectors of Gaussian data. A matrix parameter may also be given as its diagonal, or as one number."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np

from jbayes._core import variates
from jbayes._core.inputs import as_float, require
from jbayes._core.precision import entry_point
from jbayes._core.special import log_rising
from jbayes._linalg import Dense
from jbayes._linalg.rows import safe_sqrt
from jbayes.conjugate._gaussian import GaussianPair, pool
from jbayes.conjugate._multivariate_distributions import MultivariateGaussian, MultivariateStudent, Wishart
from jbayes.conjugate._parameters import as_location, as_root, positive
from jbayes.conjugate._statistics import Scatter

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float


def _wishart_parameters(location: ArrayLike, dof: ArrayLike, scatter: ArrayLike) -> dict[str, Array]:
    center, dof = as_location(location, "d"), as_float("dof", dof)
    size = center.shape[-1]
    problem = f"in {size} dimensions it must be finite and above {size - 1}."
    require("dof", dof, (dof > size - 1) & (dof < np.inf), problem)
    return dict(location=center, dof=dof, root=as_root("scatter", scatter, size))


def _log_likelihood(mean: Array, precision: Dense, statistics: Scatter) -> Array:
    return precision.log_density(statistics._rows_about(mean), statistics.count)


def _update_wishart(prior: Any, count: Array, rows: Float[Array, "n d"]) -> tuple[Any, Array]:
    """Wishart(ν + n, S′) with S′ = S + rowsᵀ rows, and the log evidence of n errors with the scatter of ``rows``.

    That is log[π^(-nd/2) |S|^(ν/2) Γ_d((ν + n) / 2) / (|S′|^((ν + n) / 2) Γ_d(ν / 2))].
    """
    size, (scatter, growth) = rows.shape[1], Dense.of_root(prior.root).add_rows(rows)
    gammas = log_rising((prior.dof - jnp.arange(size)) / 2, count / 2).sum()
    log_evidence = gammas - prior.dof / 2 * growth - count / 2 * (scatter.logdet() + size * math.log(math.pi))
    return prior._replace(dof=prior.dof + count, root=scatter.root), log_evidence


def _student(prior: Any, variance: Array | float) -> MultivariateStudent:
    """N(location, variance Λ⁻¹), with the Wishart variable Λ integrated out."""
    dof = prior.dof - (len(prior.root) - 1)
    root = Dense.of_covariance_rows(prior.root).root * jnp.sqrt(dof / variance)
    return MultivariateStudent._of(location=prior.location, root=root, dof=dof)


class MultivariateGaussianMean(GaussianPair, MultivariateGaussian):
    """μ ~ N(location, precision⁻¹) and x ~ N(μ, noise_precision⁻¹), with the noise known.

    Data: ``update(x)``, shaped (d,) or (..., n, d). The posterior precision is precision + n noise_precision.

    >>> jb.conjugate.MultivariateGaussianMean([0.0, 0.0], 1.0, noise_precision=[1.0, 3.0]).update([2.0, 4.0]).mean
    array([1., 3.])
    """

    noise_root: Float[Array, "*batch d d"]

    _variables: ClassVar[dict[str, tuple[str, ...]]] = {"mean": ("d",)}

    @entry_point
    def __init__(self, location: ArrayLike, precision: ArrayLike, noise_precision: ArrayLike) -> None:
        center = as_location(location, "d")
        self._store(
            location=center,
            root=as_root("precision", precision, center.shape[-1]),
            noise_root=as_root("noise_precision", noise_precision, center.shape[-1]),
        )

    @property
    def precision(self) -> Float[Array, "*batch d d"]:
        return Dense.of_root(self.root).matrix

    @property
    def noise_precision(self) -> Float[Array, "*batch d d"]:
        return Dense.of_root(self.noise_root).matrix

    def _update(self, statistics: Scatter) -> tuple[Self, Array]:
        prior, rows = Dense.of_root(self.root), safe_sqrt(statistics.count) * self.noise_root
        posterior, step, misfit = prior.condition(rows, rows @ (statistics.mean - self.location))
        within = Dense.of_root(self.noise_root).log_density(statistics.root, statistics.count)
        log_evidence = (prior.logdet() - posterior.logdet() - misfit) / 2 + within
        return self._replace(location=self.location + step, root=posterior.root), log_evidence

    def _log_likelihood(self, value: Array, statistics: Scatter) -> Array:
        return _log_likelihood(value, Dense.of_root(self.noise_root), statistics)

    def _predictive(self) -> MultivariateGaussian:
        rows = jnp.concatenate([Dense.of_root(root).inverse_root() for root in (self.root, self.noise_root)])
        return MultivariateGaussian._of(location=self.location, root=Dense.of_covariance_rows(rows).root)


class MultivariateGaussianPrecision(GaussianPair, Wishart):
    """Λ ~ Wishart(dof, scatter⁻¹) and x ~ N(location, Λ⁻¹), with the mean known.

    Data: ``update(x)``, shaped (d,) or (..., n, d). It adds n to ``dof`` and Σ(x - location)(x - location)ᵀ to
    ``scatter``, the inverse of the Wishart's scale matrix.

    >>> jb.conjugate.MultivariateGaussianPrecision(2.0, 1.0, location=[0.0, 0.0]).update([1.0, 2.0]).scatter
    array([[2., 2.],
           [2., 5.]])
    """

    location: Float[Array, "*batch d"]

    _variables: ClassVar[dict[str, tuple[str, ...]]] = {"precision": ("d", "d")}

    @entry_point
    def __init__(self, dof: ArrayLike, scatter: ArrayLike, location: ArrayLike) -> None:
        self._store(**_wishart_parameters(location, dof, scatter))

    @property
    def scatter(self) -> Float[Array, "*batch d d"]:
        return Dense.of_root(self.root).matrix

    def _update(self, statistics: Scatter) -> tuple[Self, Array]:
        return _update_wishart(self, statistics.count, statistics._rows_about(self.location))

    def _log_likelihood(self, value: Array, statistics: Scatter) -> Array:
        return _log_likelihood(self.location, Dense.of(value), statistics)

    def _predictive(self) -> MultivariateStudent:
        return _student(self, 1.0)


class GaussianWishart(GaussianPair):
    """Λ ~ Wishart(dof, scatter⁻¹), μ | Λ ~ N(location, (count Λ)⁻¹) and x ~ N(μ, Λ⁻¹).

    ``count`` is how many observations the prior mean is worth. The variables are ``"mean"`` and ``"precision"``.

    Data: ``update(x)``, shaped (d,) or (..., n, d).

    >>> prior = jb.conjugate.GaussianWishart([0.0, 0.0], count=1.0, dof=4.0, scatter=1.0)
    >>> prior.update([[1.0, 2.0], [2.0, 4.0]]).mean["mean"]
    array([1., 2.])
    """

    location: Float[Array, "*batch d"]
    count: Float[Array, " *batch"]
    dof: Float[Array, " *batch"]
    root: Float[Array, "*batch d d"]

    _variables: ClassVar[dict[str, tuple[str, ...]]] = {"mean": ("d",), "precision": ("d", "d")}

    @entry_point
    def __init__(self, location: ArrayLike, count: ArrayLike, dof: ArrayLike, scatter: ArrayLike) -> None:
        self._store(**_wishart_parameters(location, dof, scatter), **positive(count=count))

    @property
    def scatter(self) -> Float[Array, "*batch d d"]:
        return Dense.of_root(self.root).matrix

    def _update(self, statistics: Scatter) -> tuple[Self, Array]:
        location, rows, cost = pool(self.location, self.count, statistics)
        posterior, log_evidence = _update_wishart(self, statistics.count, rows)
        posterior = posterior._replace(location=location, count=self.count + statistics.count)
        return posterior, len(location) * cost + log_evidence

    def _log_likelihood(self, value: dict[str, Array], statistics: Scatter) -> Array:
        return _log_likelihood(value["mean"], Dense.of(value["precision"]), statistics)

    def _predictive(self) -> MultivariateStudent:
        return _student(self, 1 + 1 / self.count)

    def _wishart(self) -> Wishart:
        return Wishart._of(dof=self.dof, root=self.root)

    def _marginals(self) -> dict[str, Any]:
        return {"mean": _student(self, 1 / self.count), "precision": self._wishart()}

    def _draw(self, key: Array, count: int) -> dict[str, Array]:
        (first, second), wishart = variates.split(key), self._wishart()
        factors = wishart._draw_factors(first, count)
        noise = variates.normal(second, (count, len(self.root))) / jnp.sqrt(self.count)
        return {"mean": self.location + wishart._center(factors, noise), "precision": wishart._assemble(factors)}

    def _log_density(self, value: dict[str, Array]) -> Array:
        marginal = self._wishart()._log_density(value["precision"])
        precision = Dense(jnp.sqrt(self.count) * Dense.of(value["precision"]).factor)
        given = precision.log_density(value["mean"] - self.location)
        return jnp.where(marginal == -jnp.inf, marginal, marginal + given)
