"""The maximum-likelihood von Mises fit."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._backend import map_problems
from jbayes._core.bessel import bessel_ratio, log_scaled_i0, von_mises_log_density
from jbayes._core.precision import entry_point, tracing
from jbayes._core.records import record
from jbayes._core.special import LOG_2PI
from jbayes.circular._angles import Circle, as_problems, flag, flag_not_finite, format_problems, resultant
from jbayes.circular._draws import map_draws, map_points, von_mises_offsets

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float


@record
class Fit:
    """A fitted von Mises distribution. ``mean`` and all densities are in the caller's units.

    ``concentration`` is κ, the same in any units. ``resultant_length`` is R, the length of the mean unit vector, from
    0 (no preferred direction) to 1 (all angles equal). ``count`` is the total weight.
    """

    mean: Float[Array, "*batch"]
    concentration: Float[Array, "*batch"]
    resultant_length: Float[Array, "*batch"]
    log_likelihood: Float[Array, "*batch"]
    count: Float[Array, "*batch"]
    _circle: Circle

    @entry_point
    def log_density(self, angles: ArrayLike) -> Float[Array, "*batch m"]:
        """The log density of each of ``angles``, which is one number or shaped (..., M).

        >>> jb.circular.fit([-1.0, 1.0]).log_density([0.0, np.pi]).round(3)
        array([-0.926, -3.51 ])
        """
        return map_points(_log_density, self, angles, point_bytes=16)

    @entry_point
    def sample(self, key: Array, num_draws: int = 1000) -> Float[Array, "*batch draw"]:
        """Angles drawn from the fitted distribution.

        >>> jb.circular.fit([-1.0, 1.0]).sample(jax.random.key(0), 5).shape
        (5,)
        """
        return map_draws(_sample, key, self, num_draws)

    def __repr__(self) -> str:
        return format_problems(self, ("mean", "concentration", "resultant_length", "log_likelihood", "count"))


@entry_point
def fit(angles: ArrayLike, *, weights: ArrayLike | None = None, period: ArrayLike | None = None) -> Fit:
    """The von Mises distribution of greatest likelihood: μ = arg Σ wₙ exp(iθₙ), and κ solves I₁(κ)/I₀(κ) = R.

    ``angles`` is shaped (..., N), and leading axes are separate problems. A weight repeats its angle. By default
    angles are radians, and the mean lies in [-π, π]. With a ``period``, such as 360 or 24, it lies in [0, period).

    Whole turns make no difference. With no ``period``, whole or half numbers that reach beyond 7 are probably degrees
    or hours, and get a warning. κ has no small-sample correction, and a sharp distribution has an sd of about 1/√κ
    radians.

    Angles that cancel give κ = 0 and the mean 0, and equal ones give κ = ∞, each with a warning. No angles, or one that
    is not finite, is an error; in a batch that problem gets NaN and a warning. Negative weights always raise. The fit
    works under ``jit``, ``vmap`` and ``grad``.

    >>> hours = jb.circular.fit([22.0, 23.0, 0.0, 1.0, 23.5], period=24)
    >>> float(hours.mean.round(2)), float(hours.concentration.round(1))
    (23.5, 15.0)
    """
    result = map_problems(_fit, **as_problems(angles, weights, period))
    if not tracing():
        kappa = np.asarray(result.concentration)
        flag_not_finite(result.count)
        flag(np.asarray(result.count) == 0, "There is nothing to fit. Give an angle of positive weight.", fatal=True)
        flag(kappa == 0, "The angles cancel, so the concentration is 0 and every mean fits as well as the reported 0.")
        flag(kappa == np.inf, "All angles are equal, so the concentration is infinite. Give angles that differ.")
    return result


def _solve_concentration(length: Array, deficit: Array) -> Array:
    """The κ with A(κ) / (1 - A(κ)) = length / deficit, by Newton's method.

    In logs this is nearly a straight line of slope 1, so from R(2 - R²)/(1 - R²) four steps give every digit. Unlike
    those of ``find_root``, so few steps can be differentiated to any order.
    """
    r, rest = length / (length + deficit), deficit / (length + deficit)

    def excess(kappa: Array) -> Array:
        ratio, complement = bessel_ratio(kappa)
        return jnp.log(ratio / r * (rest / complement))

    def step(_: Array, kappa: Array) -> Array:
        value, slope = jax.jvp(excess, (kappa,), (kappa,))
        return kappa * jnp.exp(-value / slope)

    start = r * (2 - r * r) / (rest * (1 + r))
    # Beyond this the start is exact, and the derivative of 1/κ would underflow.
    exact = rest < jnp.finfo(r.dtype).eps
    rest = jnp.where(exact, 0.5, rest)
    return jnp.where(exact, start, lax.fori_loop(0, 4, step, jnp.where(exact, 1, start)))


def _fit(angles: Array, weights: Array | None, circle: Circle) -> Fit:
    total = resultant(angles, weights, circle)
    count, uniform, point = total.count, total.length == 0, total.deficit == 0
    solved = _solve_concentration(*(jnp.where(uniform | point, 1, part) for part in (total.length, total.deficit)))
    kappa = jnp.where(uniform, 0, solved)
    log_likelihood = count * (circle.log_jacobian() - LOG_2PI - log_scaled_i0(kappa)) - kappa * total.deficit
    kappa, log_likelihood = (jnp.where(point, jnp.inf, value) for value in (kappa, log_likelihood))
    fields = (circle.direction(total.direction), kappa, total.length / count, log_likelihood)
    mean, kappa, length, log_likelihood = (jnp.where(count > 0, field, jnp.nan) for field in fields)
    return Fit(mean, kappa, length, log_likelihood, count, circle)


def _log_density(fit: Fit, angles: Array) -> Array:
    offsets = fit._circle.radians(angles - fit.mean)
    density = von_mises_log_density(offsets, 0.0, fit.concentration) + fit._circle.log_jacobian()
    at_mean = jnp.abs(offsets) < 16 * jnp.finfo(offsets.dtype).eps
    return jnp.where(fit.concentration == jnp.inf, jnp.where(at_mean, jnp.inf, -jnp.inf), density)


def _sample(key: Array, fit: Fit, num_draws: int) -> Array:
    offsets = von_mises_offsets(key, jnp.full(num_draws, fit.concentration))
    return fit._circle.direction(fit._circle.radians(fit.mean) + offsets)
