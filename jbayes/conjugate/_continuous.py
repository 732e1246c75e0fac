"""Continuous distributions of a scalar or of a probability vector, and the evidences that they give as priors."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax.scipy.special import ndtri

from jbayes._core import variates
from jbayes._core.special import LOG_2PI, log_rising, student_log_density
from jbayes.conjugate import _tails
from jbayes.conjugate._distribution import Distribution

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float


def gamma_evidence(shape: Array, rate: Array, count: ArrayLike, exposure: ArrayLike) -> Array:
    """log E[λ^count exp(-λ exposure)] = log[Γ(a + count) bᵃ / (Γ(a) (b + exposure)^(a + count))], λ ~ Gamma(a, b)."""
    return log_rising(shape, count) - shape * jnp.log1p(exposure / rate) - count * jnp.log(rate + exposure)


def dirichlet_evidence(concentration: Float[Array, " k"], counts: Float[Array, " k"]) -> Array:
    """log E[Π pₖ^countsₖ] = log B(concentration + counts) - log B(concentration), p ~ Dirichlet(concentration)."""
    return log_rising(concentration, counts).sum() - log_rising(concentration.sum(), counts.sum())


def others(concentration: Float[Array, " k"]) -> Float[Array, " k"]:
    """The sum of all entries but each, without the subtraction that one huge entry would spoil."""
    before = jnp.cumsum(concentration[:-1])
    after = jnp.cumsum(concentration[:0:-1])[::-1]
    return jnp.pad(before, (1, 0)) + jnp.pad(after, (0, 1))


def on_simplex(p: Float[Array, "... k"]) -> Array:
    """Single precision is allowed for, as probabilities often come from it."""
    return (p >= 0).all(-1) & (abs(p.sum(-1) - 1) < 1e-5)


def _beta_moments(a: Array, b: Array) -> tuple[Array, Array]:
    """The mean m = a / (a + b), and the root of the variance m(1 - m) / (a + b + 1)."""
    return a / (a + b), jnp.sqrt(a) / (a + b) * jnp.sqrt(b / (a + b + 1))


def _dirichlet_log_density(p: Float[Array, " k"], concentration: Float[Array, " k"]) -> Array:
    """Independent Gamma(concentrationₖ, total) variables, given that their sum is 1."""
    total = concentration.sum()
    return _tails.gamma_log_density(p, concentration, total).sum() - _tails.log_peak(total)


def student_std(scale: Array, dof: Array) -> Array:
    """scale √(ν / (ν - 2))."""
    heavy = jnp.where(dof > 0, jnp.inf, jnp.nan)
    return jnp.where(dof > 2, scale / jnp.sqrt(1 - 2 / jnp.where(dof > 2, dof, 3)), heavy)


class Beta(Distribution):
    """p(x) ∝ x^(a - 1) (1 - x)^(b - 1)."""

    a: Float[Array, " *batch"]
    b: Float[Array, " *batch"]

    def _moments(self) -> tuple[Array, Array]:
        return _beta_moments(self.a, self.b)

    def _quantile(self, probability: Array) -> Array:
        return _tails.beta_quantile(probability, self.a, self.b)

    def _draw(self, key: Array, count: int) -> Array:
        return variates.beta(key, self.a, self.b, (count,))

    def _log_density(self, value: Array) -> Array:
        return _dirichlet_log_density(jnp.stack([value, 1 - value]), jnp.stack([self.a, self.b]))


class Dirichlet(Distribution):
    """p(x) ∝ Π xₖ^(concentrationₖ - 1) on the simplex."""

    concentration: Float[Array, "*batch k"]

    def _moments(self) -> tuple[Array, Array]:
        return _beta_moments(self.concentration, others(self.concentration))

    def _quantile(self, probability: Array) -> Array:
        return _tails.beta_quantile(probability, self.concentration, others(self.concentration))

    def _draw(self, key: Array, count: int) -> Array:
        return variates.dirichlet(key, self.concentration, (count, len(self.concentration)))

    def _log_density(self, value: Array) -> Array:
        return jnp.where(on_simplex(value), _dirichlet_log_density(value, self.concentration), -jnp.inf)


class Gamma(Distribution):
    """p(x) ∝ x^(shape - 1) exp(-rate x)."""

    shape: Float[Array, " *batch"]
    rate: Float[Array, " *batch"]

    def _moments(self) -> tuple[Array, Array]:
        return self.shape / self.rate, jnp.sqrt(self.shape) / self.rate

    def _quantile(self, probability: Array) -> Array:
        return _tails.gamma_quantile(probability, self.shape, self.rate)

    def _draw(self, key: Array, count: int) -> Array:
        return variates.gamma(key, self.shape, (count,), self.rate)

    def _log_density(self, value: Array) -> Array:
        return _tails.gamma_log_density(value, self.shape, self.rate)


class Lomax(Distribution):
    """P(X > x) = (1 + x / scale)^-shape: an exponential variable whose rate is Gamma(shape, scale)."""

    shape: Float[Array, " *batch"]
    scale: Float[Array, " *batch"]

    def _moments(self) -> tuple[Array, Array]:
        mean = self.scale / jnp.where(self.shape <= 1, 0, self.shape - 1)
        return mean, student_std(mean, self.shape)

    def _quantile(self, probability: Array) -> Array:
        return self.scale * jnp.expm1(-jnp.log1p(-probability) / self.shape)

    def _draw(self, key: Array, count: int) -> Array:
        draws = self._quantile(variates.uniform(key, (count,)))
        return jnp.minimum(draws, jnp.finfo(draws.dtype).max)

    def _log_density(self, value: Array) -> Array:
        return jnp.where(value < 0, -jnp.inf, gamma_evidence(self.shape, self.scale, 1.0, value))


class Gaussian(Distribution):
    """N(location, 1 / precision)."""

    location: Float[Array, " *batch"]
    precision: Float[Array, " *batch"]

    def _moments(self) -> tuple[Array, Array]:
        return self.location, self.precision**-0.5

    def _quantile(self, probability: Array) -> Array:
        return self.location + ndtri(probability) * self.precision**-0.5

    def _draw(self, key: Array, count: int) -> Array:
        return self.location + variates.normal(key, (count,)) * self.precision**-0.5

    def _log_density(self, value: Array) -> Array:
        return (jnp.log(self.precision) - LOG_2PI - self.precision * (value - self.location) ** 2) / 2


class Student(Distribution):
    """location + scale t, where t has ``dof`` degrees of freedom."""

    location: Float[Array, " *batch"]
    scale: Float[Array, " *batch"]
    dof: Float[Array, " *batch"]

    def _moments(self) -> tuple[Array, Array]:
        return self.location, student_std(self.scale, self.dof)

    def _quantile(self, probability: Array) -> Array:
        return self.location + self.scale * _tails.student_quantile(probability, self.dof)

    def _draw(self, key: Array, count: int) -> Array:
        first, second = variates.split(key)
        stretch = variates.student_stretch(second, self.dof, (count,))
        return self.location + self.scale * variates.normal(first, (count,)) * stretch

    def _log_density(self, value: Array) -> Array:
        return student_log_density((value - self.location) / self.scale, self.dof) - jnp.log(self.scale)
