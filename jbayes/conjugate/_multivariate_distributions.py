"""Distributions of vectors and of precision matrices."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtri

from jbayes._core import variates
from jbayes._core.precision import entry_point
from jbayes._core.special import LOG_2PI, log_rising
from jbayes._linalg import Dense
from jbayes._solve.roots import find_root
from jbayes.conjugate import _tails
from jbayes.conjugate._batched import apply
from jbayes.conjugate._continuous import student_std
from jbayes.conjugate._distribution import Distribution
from jbayes.conjugate._parameters import is_symmetric

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# The trapezoid rule for a mean over a Gamma variable G, in t where log G is a multiple of sinh(t) from its mode.
_STEPS = np.linspace(-4.0, 2.4, 97)


class MultivariateGaussian(Distribution):
    """N(location, (RᵀR)⁻¹), where R is ``root``."""

    location: Float[Array, "*batch d"]
    root: Float[Array, "*batch d d"]

    _variables: ClassVar[dict[str, tuple[str, ...]]] = {"value": ("d",)}

    @property
    @entry_point
    def covariance(self) -> Float[Array, "*batch d d"]:
        return apply(type(self)._covariance, self)

    def _covariance(self) -> Array:
        return Dense.of_root(self.root).inverse()

    def _scales(self) -> Array:
        return jnp.linalg.norm(Dense.of_root(self.root).inverse_root(), axis=0)

    def _moments(self) -> tuple[Array, Array]:
        return self.location, self._scales()

    def _quantile(self, probability: Array) -> Array:
        return self.location + ndtri(probability) * self._scales()

    def _noise(self, key: Array, count: int) -> Array:
        return Dense.of_root(self.root).sample(variates.normal(key, (count, len(self.root))))

    def _draw(self, key: Array, count: int) -> Array:
        return self.location + self._noise(key, count)

    def _log_density(self, value: Array) -> Array:
        return Dense.of_root(self.root).log_density(value - self.location)


class MultivariateStudent(MultivariateGaussian):
    """The Student-t distribution with ``dof`` degrees of freedom and the scale matrix (RᵀR)⁻¹."""

    dof: Float[Array, " *batch"]

    def _covariance(self) -> Array:
        heavy = self.dof <= 2
        return jnp.where(heavy, jnp.inf, super()._covariance() / (1 - 2 / jnp.where(heavy, 3, self.dof)))

    def _moments(self) -> tuple[Array, Array]:
        return self.location, student_std(self._scales(), self.dof)

    def _quantile(self, probability: Array) -> Array:
        return self.location + _tails.student_quantile(probability, self.dof) * self._scales()

    def _draw(self, key: Array, count: int) -> Array:
        first, second = variates.split(key)
        return self.location + self._noise(first, count) * variates.student_stretch(second, self.dof, (count, 1))

    def _log_density(self, value: Array) -> Array:
        size, dof, precision = len(value), self.dof, Dense.of_root(self.root)
        constant = precision.logdet() / 2 + log_rising(dof / 2, size / 2) - size / 2 * jnp.log(dof * math.pi)
        return constant - (dof + size) / 2 * jnp.log1p(precision.quadratic(value - self.location) / dof)


class Wishart(Distribution):
    """p(Λ) ∝ |Λ|^((dof - d - 1) / 2) exp(-tr(scatter Λ) / 2), where scatter = RᵀR. Its mean is dof scatter⁻¹."""

    dof: Float[Array, " *batch"]
    root: Float[Array, "*batch d d"]

    def _scale(self) -> tuple[Array, Array]:
        """W = scatter⁻¹, and √(Wᵢᵢ Wⱼⱼ)."""
        scale = Dense.of_root(self.root).inverse()
        return scale, jnp.outer(jnp.sqrt(jnp.diag(scale)), jnp.sqrt(jnp.diag(scale)))

    def _shapes(self) -> Array:
        """Bartlett: RΛRᵀ = TTᵀ for a lower triangular T with Tᵢᵢ² ~ Gamma(shapesᵢ, ½) and N(0, 1) below that."""
        return (self.dof - jnp.arange(len(self.root))) / 2

    def _moments(self) -> tuple[Array, Array]:
        scale, bound = self._scale()
        return self.dof * scale, jnp.sqrt(self.dof) * jnp.hypot(scale, bound)

    def _quantile(self, probability: Array) -> Array:
        scale, bound = self._scale()
        diagonal = jnp.diag(jnp.diag(scale) * _tails.gamma_quantile(probability, self.dof / 2, 0.5))
        if len(scale) == 1:
            return diagonal
        below = np.tril_indices(len(scale), -1)
        entries = lax.map(lambda c: _product_quantile(probability, c, self.dof / 2), (scale / bound)[below])
        lower = jnp.zeros_like(scale).at[below].set(bound[below] * entries)
        return diagonal + lower + lower.T

    def _draw_factors(self, key: Array, count: int) -> Float[Array, "count d d"]:
        """Draws of T."""
        (first, second), size = variates.split(key), len(self.root)
        squares = variates.gamma(first, self._shapes(), (count, size), rate=0.5)
        return jnp.tril(variates.normal(second, (count, size, size)), -1) + jax.vmap(jnp.diag)(jnp.sqrt(squares))

    def _assemble(self, factors: Float[Array, "count d d"]) -> Float[Array, "count d d"]:
        roots = Dense.of_root(self.root).inverse_root().T @ factors
        return roots @ roots.mT

    def _draw(self, key: Array, count: int) -> Array:
        return self._assemble(self._draw_factors(key, count))

    def _log_density(self, value: Array) -> Array:
        """The density of T, with the Jacobians of T → TTᵀ → Λ. No two huge terms cancel in it."""
        size, factor = len(value), Dense.of(self.root @ value @ self.root.T).factor
        diagonal = jnp.diag(factor)
        squares = _tails.gamma_log_density(diagonal**2, self._shapes(), 0.5).sum()
        normals = -((jnp.tril(factor, -1) ** 2).sum() + size * (size - 1) / 2 * LOG_2PI) / 2
        jacobian = (size + 1) / 2 * Dense.of_root(self.root).logdet()
        jacobian -= (jnp.arange(size)[::-1] * jnp.log(diagonal)).sum()
        inside = ((diagonal > 0).all() & is_symmetric(value).all()) | jnp.isnan(self.dof)
        return jnp.where(inside, squares + normals + jacobian, -jnp.inf)

    def _center(self, factors: Float[Array, "count d d"], noise: Float[Array, "count d"]) -> Float[Array, "count d"]:
        """Turn standard normal rows into rows whose precisions are the draws behind ``factors``."""
        return jax.vmap(Dense.sample)(Dense(factors), noise) @ self.root


def _product_quantile(probability: Array, correlation: Array, shape: Array) -> Array:
    """The quantile of a sum of 2 ``shape`` products of standard normal pairs: an entry off a Wishart's diagonal.

    The sum is (1 + correlation) G - (1 - correlation) G′ for independent Gamma(shape) variables, so that its tail on
    either side of 0 is a mean over one of them of the tail of the other.
    """
    far = _tails.boundless(shape)
    steps = _STEPS.astype(shape.dtype)
    offsets = lax.stop_gradient(2.5 / jnp.sqrt(shape)) * jnp.sinh(steps)
    weights = jax.nn.softmax(_tails.offset_log_density(offsets, shape, far) + jnp.log(jnp.cosh(steps)))

    def cdf_and_density(x: Array) -> tuple[Array, Array]:
        side = jnp.where(x < 0, -1, 1)
        own, other = 1 + side * correlation, 1 - side * correlation
        ratio = (side * x / shape + other * jnp.exp(offsets)) / own
        tail = weights @ jnp.exp(_tails.offset_log_cdf(-jnp.log(ratio), far, shape))
        density = weights @ (jnp.exp(_tails.offset_log_density(jnp.log(ratio), shape, far)) / ratio) / (shape * own)
        return jnp.where(x < 0, tail, 1 - tail), density

    width = jnp.sqrt(2 * shape * (1 + correlation**2))
    start = 2 * shape * correlation + ndtri(probability) * width
    return find_root(lambda x: cdf_and_density(x)[0], lambda x: cdf_and_density(x)[1], probability, start, width)
