"""Integrals over the natural parameter of an exponential family, in up to three dimensions.

The density exp(η · total - count A(η)) is log-concave. The grid follows its Gaussian approximation one coordinate at a
time, spreads as sinh(t) into the tails and folds up against the bounds. The trapezoid rule in t then converges
geometrically, and every other node gives a second estimate to check the first.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._core import variates
from jbayes._solve.quadrature import trapezoid
from jbayes._solve.roots import find_root
from jbayes.conjugate._natural_form import NaturalForm, natural_of
from jbayes.errors import ModelError

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# For each dimension: the nodes along an axis, and the largest t.
_GRIDS = {1: (1025, 8.0), 2: (193, 6.0), 3: (65, 4.5)}
# The two estimates must agree this well. The error of the finer one is then about the square of it.
_TOLERANCE = 2e-3
# The density changes little within a cell, so nearly every proposal is accepted, and a few steps remove the bias.
_METROPOLIS_STEPS = 8


def grid_size(dimension: int) -> int:
    if dimension not in _GRIDS:
        raise ModelError(
            f"This needs the normaliser of the prior, which quadrature gives for up to {max(_GRIDS)} natural "
            f"parameters, not {dimension}. Draw from it with jb.sample(key, posterior.target())."
        )
    return _GRIDS[dimension][0] ** dimension


class Grid(NamedTuple):
    """A map from t to η for one problem. Coordinate ``order[j]`` of η depends on t[0], ..., t[j]."""

    family: NaturalForm
    total: Float[Array, " k"]
    weight: Array
    order: tuple[int, ...]
    mode: Float[Array, " k"]
    factor: Float[Array, "k k"]

    @property
    def axis(self) -> np.ndarray:
        size, reach = _GRIDS[len(self.order)]
        return np.linspace(-reach, reach, size, dtype=self.total.dtype)

    @property
    def spacing(self) -> float:
        size, reach = _GRIDS[len(self.order)]
        return 2 * reach / (size - 1)

    def place(self, t: list[Array]) -> tuple[list[Array], Array]:
        """The leading coordinates of η, in ``order``, for arrays t that broadcast; and the log Jacobian."""
        coordinates: list[Array] = []
        deviates: list[Array] = []
        log_jacobian = jnp.zeros((), self.total.dtype)
        for j, position in enumerate(t):
            index, scale = self.order[j], self.factor[j, j]
            lower, upper = float(self.family.lower[index]), float(self.family.upper[index])
            expected = self.mode[index] + sum(self.factor[j, i] * deviates[i] for i in range(j))
            width = jnp.minimum(scale, (upper - lower) / 8)
            free = jnp.clip(expected, lower, upper) + width * jnp.sinh(position)
            value, log_slope = _fold(free, width, lower, upper)
            coordinates.append(value)
            deviates.append((value - expected) / scale)
            log_jacobian = log_jacobian + log_slope + jnp.log(width * jnp.cosh(position))
        return coordinates, log_jacobian

    def evaluate(self, t: list[Array]) -> tuple[Float[Array, "n k"], Float[Array, " n"]]:
        """η at each t, and the log of the unnormalised density of t."""
        coordinates, log_jacobian = self.place(t)
        columns = jnp.broadcast_arrays(*(coordinates[j] for j in np.argsort(self.order)))
        points = jnp.stack(columns, axis=-1).reshape(-1, len(t))
        kernel = jax.vmap(self.family._kernel, (0, None, None))(points, self.total, self.weight)
        return points, kernel + log_jacobian.ravel()

    def integrate(self) -> tuple[Float[Array, "n k"], Float[Array, " n"], Array]:
        """The nodes, their probabilities and the log of the integral. The last two are NaN if the check fails."""
        dimension = len(self.order)
        points, logs = self.evaluate(list(jnp.meshgrid(*[self.axis] * dimension, indexing="ij", sparse=True)))
        rule = trapezoid(logs.reshape([len(self.axis)] * dimension), self.spacing)
        mass, status = rule.mass.ravel(), jnp.where((rule.error < _TOLERANCE) & (rule.rim < _TOLERANCE**2), 0, jnp.nan)
        # A node without mass may lie where A and its derivatives are not finite.
        points = jnp.where(mass[:, None] > 0, points, self.mode)
        return points, mass + status, rule.log_integral + status

    def quantile(self, probability: Array) -> Array:
        """The quantile of coordinate ``order[0]``. The density of t[0] is 0 at both ends: a Fourier series fits."""
        size, start = len(self.axis), float(self.axis[0])
        mass = self.integrate()[1].reshape(size, -1).sum(1)
        spectrum, period = jnp.fft.rfft(mass)[1:], size * self.spacing
        frequencies = 2 * math.pi * jnp.arange(1, len(spectrum) + 1, dtype=mass.dtype) / period

        def cdf(t: Array) -> Array:
            travelled = jnp.clip(t - start, 0, period)
            harmonics = spectrum * (jnp.exp(1j * frequencies * travelled) - 1) / (1j * frequencies)
            return (travelled + 2 * harmonics.real.sum()) / period

        def density(t: Array) -> Array:
            return (1 + 2 * (spectrum * jnp.exp(1j * frequencies * (t - start))).real.sum()) / period

        nearest = jnp.asarray(self.axis)[jnp.searchsorted(jnp.cumsum(mass), probability)]
        root = find_root(cdf, density, probability, nearest, jnp.asarray(self.spacing, mass.dtype))
        return self.place([root])[0][0] + 0 * mass[0]

    def draw(self, key: Array, count: int) -> Float[Array, "count k"]:
        """Uniform draws within the grid's cells, corrected to the true density by independence Metropolis steps."""
        mass, shape = self.integrate()[1], (len(self.axis),) * len(self.order)
        cumulative = jnp.cumsum(mass)

        def step(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            uniforms = variates.uniform(variates.fold_in(key, index), (len(shape) + 2, count))
            cells = jnp.searchsorted(cumulative, uniforms[-1] * cumulative[-1])
            corners = jnp.asarray(self.axis)[jnp.stack(jnp.unravel_index(cells, shape))]
            points, logs = self.evaluate(list(corners + self.spacing * (uniforms[:-2] - 0.5)))
            log_ratio = logs - jnp.log(mass[cells])
            accept = jnp.log(uniforms[-2]) < log_ratio - state[1]
            return jnp.where(accept[:, None], points, state[0]), jnp.where(accept, log_ratio, state[1])

        nowhere = jnp.full((count, len(shape)), jnp.nan, mass.dtype), jnp.full(count, -jnp.inf, mass.dtype)
        return lax.fori_loop(0, _METROPOLIS_STEPS + 1, step, nowhere)[0]


def _fold(free: Array, width: Array, lower: float, upper: float) -> tuple[Array, Array]:
    """Map the line smoothly into (lower, upper), leaving it straight far from both; and the log of the slope."""
    value, log_slope = free, jnp.zeros_like(free)
    for bound, side in ((lower, 1), (upper, -1)):
        if math.isfinite(bound):
            inside = side * (value - bound) / width
            value = bound + side * width * jax.nn.softplus(inside)
            log_slope += jax.nn.log_sigmoid(inside)
            if side == 1 and math.isfinite(upper):
                # The second fold pushes the whole line down a little, so the first ends that much higher.
                value -= width * jnp.log1p(-jnp.exp((lower - upper) / width))
    return value, log_slope


def make_grid(family: NaturalForm, total: Array, count: Array, first: int | None = None) -> Grid:
    """Bounded coordinates lead, after ``first``, as the grid cannot lean along a coordinate that meets its bound."""
    grid_size(len(total))
    unbounded = np.isinf(family.lower) & np.isinf(family.upper)
    order = tuple(sorted(range(len(total)), key=lambda index: (index != first, unbounded[index])))
    # The integral does not depend on where the nodes are, so no derivative need pass through their places.
    mode = natural_of(lax.stop_gradient(total / count), family)
    information = lax.stop_gradient(count) * family._information(mode)
    scale = jnp.diag(information) ** -0.5
    covariance = jnp.linalg.inv(information * jnp.outer(scale, scale)) * jnp.outer(scale, scale)
    return Grid(family, total, count, order, mode, jnp.linalg.cholesky(covariance[np.ix_(order, order)]))
