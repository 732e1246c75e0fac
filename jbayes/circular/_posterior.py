"""The posterior over the direction and concentration of a von Mises distribution."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from jax.scipy.special import logsumexp

from jbayes._backend import map_problems
from jbayes._core import variates
from jbayes._core.angles import wrap
from jbayes._core.bessel import bessel_ratio, von_mises_log_density
from jbayes._core.inputs import as_float, as_probability, require, require_finite
from jbayes._core.precision import entry_point, to_numpy, tracing
from jbayes._core.records import record
from jbayes._core.special import LOG_2PI
from jbayes._solve.quadrature import TABLE_SIZE, Table, tabulate
from jbayes.circular._angles import (
    Circle,
    Resultant,
    as_problems,
    flag,
    flag_not_finite,
    format_problems,
    polar,
    resultant,
)
from jbayes.circular._draws import map_draws, map_points, von_mises_offsets
from jbayes.circular._model import Prior, given_concentration, integrate_concentration, log_concentration, log_joint
from jbayes.errors import ConvergenceWarning, DataError, ModelError

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float

_TABLE_BYTES = 64 * TABLE_SIZE


@record
class Posterior:
    """What angles say of the von Mises distribution behind them. Directions and densities are in the caller's units.

    ``mean`` is the circular mean of μ, and ``concentration`` the median of κ. ``log_bayes_factor`` compares the model
    with the uniform distribution on the circle. ``converged`` says whether the quadrature over κ is accurate.
    """

    mean: Float[Array, "*batch"]
    concentration: Float[Array, "*batch"]
    log_evidence: Float[Array, "*batch"]
    log_bayes_factor: Float[Array, "*batch"]
    converged: Bool[Array, "*batch"]
    _circle: Circle
    _data: Resultant
    _prior: Prior
    _bulk: Float[Array, "*batch 2"]

    @entry_point
    def interval(self, level: float = 0.95) -> dict[str, tuple[Array, Array]]:
        """The ends of the central credible intervals of ``"mean"`` and ``"concentration"``.

        The arc of the mean is not wrapped, so that low < mean < high even where it passes the end of the circle.

        >>> np.round(jb.circular.posterior([23.0, 0.5, 1.0, 1.5], period=24).interval(0.9)["mean"], 1)
        array([-1.2,  2.2])
        """
        mass = as_probability("level", level)
        arguments = {"posterior": (self, np.shape(self.mean)), "level": (mass, mass.shape)}
        return map_problems(_interval, item_bytes=8 * TABLE_SIZE**2, **arguments)

    @entry_point
    def sample(self, key: Array, num_draws: int = 1000) -> dict[str, Float[Array, "*batch draw"]]:
        """Independent joint draws of ``"mean"`` and ``"concentration"``.

        >>> jb.circular.posterior([23.0, 0.5, 1.0, 1.5], period=24).sample(jax.random.key(0), 5)["mean"].shape
        (5,)
        """
        return map_draws(_sample, key, self, num_draws)

    def predictive(self) -> Predictive:
        """The distribution of a new angle."""
        return Predictive(self)

    def __repr__(self) -> str:
        return format_problems(self, ("mean", "concentration", "log_evidence", "log_bayes_factor"))


@record
class Predictive:
    """The distribution of a new angle, with μ and κ integrated out."""

    posterior: Posterior

    @entry_point
    def log_density(self, angles: ArrayLike) -> Float[Array, "*batch m"]:
        """The log density of each of ``angles`` as the next one seen. They are one number or shaped (..., M).

        >>> hours = jb.circular.posterior([23.0, 0.5, 1.0, 1.5], period=24).predictive()
        >>> float(np.exp(hours.log_density(np.arange(24))).sum().round(2))
        1.0
        """
        return map_points(_predictive_log_density, self.posterior, angles, _TABLE_BYTES)

    @entry_point
    def sample(self, key: Array, num_draws: int = 1000) -> Float[Array, "*batch draw"]:
        """New angles, each from its own draw of the parameters.

        >>> jb.circular.posterior([23.0, 0.5, 1.0, 1.5], period=24).predictive().sample(jax.random.key(0), 5).shape
        (5,)
        """
        return map_draws(_sample_predictive, key, self.posterior, num_draws)

    def __repr__(self) -> str:
        return f"A new angle, given\n{self.posterior!r}"


@entry_point
def posterior(
    angles: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    period: ArrayLike | None = None,
    mean_prior: tuple[ArrayLike, ArrayLike] | None = None,
    concentration_prior: dist.Distribution | None = None,
) -> Posterior:
    """The posterior of μ and κ given θₙ ~ von Mises(μ, κ). The first three arguments are those of :func:`fit`.

    μ is uniform a priori, or von Mises if ``mean_prior`` gives a (direction, concentration). Independently, κ has the
    density 1/(1 + κ)², whose median is 1 and whose tail yields to any data, or ``concentration_prior``, a NumPyro
    distribution on all positive numbers. No angles give back the prior.

    μ is integrated out exactly: if it is uniform, p(θ₁, ..., θₙ | κ) = I₀(κnR) / (2πI₀(κ))ⁿ. κ gets Gauss-Legendre
    quadrature, which has ``converged`` if its estimated error is below 1e-4, or 1e-2 in float32. It cannot follow a
    prior as vague as Gamma(0.001, 0.001) unless the data rule out small κ, and then warns. The predictive density is a
    ratio of evidences, so it stays accurate for a far outlier.

    Angles that cancel give the mean 0 and a warning, unless the prior has a direction. Three or more equal angles have
    no proper posterior under the default prior, which is an error. Summaries and the evidence work under ``jit``,
    ``vmap`` and ``grad``, but draws are not differentiable.

    >>> result = jb.circular.posterior([350, 10, 20, 0], period=360)
    >>> float(result.mean.round(1)), bool(result.log_bayes_factor > 2)
    (5.0, True)
    """
    problems = as_problems(angles, weights, period)
    if mean_prior is not None and not (isinstance(mean_prior, tuple | list) and len(mean_prior) == 2):
        raise DataError(f"mean_prior must be a pair (direction, concentration), not {mean_prior!r:.60}.")
    direction, strength = (as_float("mean_prior", part) for part in mean_prior or (0, 0))
    require_finite("The direction of mean_prior", direction)
    require("The concentration of mean_prior", strength, (strength >= 0) & (strength < np.inf), "it must be in [0, ∞).")
    result = map_problems(
        _posterior,
        item_bytes=_TABLE_BYTES + 32 * problems["angles"][0].shape[-1],
        **problems,
        prior_direction=(direction, direction.shape),
        prior_strength=(strength, strength.shape),
        concentration_prior=(_as_concentration_prior(concentration_prior), ()),
    )
    if not tracing():
        _report(to_numpy(result))
    return result


def _as_concentration_prior(prior: Any) -> Any:
    if prior is None:
        return None
    support = getattr(prior, "support", None)
    half_line = isinstance(support, dist.constraints.greater_than) and np.all(np.asarray(support.lower_bound) == 0)
    if not half_line or prior.shape() != () or isinstance(prior, dist.ImproperUniform):
        raise ModelError(
            "concentration_prior must be one proper NumPyro distribution on all positive numbers, such as "
            f"dist.Gamma(2.0, 0.1) or dist.LogNormal(1.0, 2.0), not {prior!r:.60}."
        )
    return prior


def _report(result: Posterior) -> None:
    failed = np.isnan(result.log_evidence)
    flag(
        failed & ~flag_not_finite(result._data.count),
        "The angles are all equal, or so nearly that the posterior of the concentration runs off to infinity. "
        "Give a concentration_prior with a lighter tail, such as a Gamma distribution.",
        fatal=True,
    )
    flag(
        ~failed & ~result.converged,
        "The quadrature over the concentration is not accurate. Give a smoother and less vague concentration_prior.",
        ConvergenceWarning,
    )
    flag(
        (result._data.length == 0) & (result._data.count > 0) & (result._prior.strength == 0),
        "The angles cancel, so every mean is as probable as the reported 0.",
    )


def _posterior(
    angles: Array, weights: Array | None, circle: Circle, direction: Array, strength: Array, concentration: Any
) -> Posterior:
    data, prior = resultant(angles, weights, circle), Prior(circle.radians(direction), strength, concentration)
    table, log_evidence = integrate_concentration(data, prior)
    means = given_concentration(data, prior, _concentration(data, table.nodes))
    pull, turn = table.mass * bessel_ratio(means.length)[0], means.direction - data.direction
    mean = data.direction + polar((pull * jnp.cos(turn)).sum(), (pull * jnp.sin(turn)).sum())[0]
    median = _concentration(data, table.quantile(jnp.full(1, 0.5, mean.dtype))[0])
    failed = jnp.isnan(log_evidence)
    return Posterior(
        mean=jnp.where(failed, jnp.nan, circle.direction(mean)),
        concentration=jnp.where(failed, jnp.nan, median),
        log_evidence=log_evidence + data.count * circle.log_jacobian(),
        log_bayes_factor=log_evidence + data.count * LOG_2PI,
        converged=~failed & (table.error < (1e-4 if mean.dtype == np.float64 else 1e-2)),
        _circle=circle,
        _data=data,
        _prior=prior,
        _bulk=jnp.where(failed, jnp.nan, jnp.stack([table.low, table.high])),
    )


def _table(result: Posterior) -> Table:
    """The table behind the concentration. It is made anew for each use, which keeps a large batch small."""
    return tabulate(functools.partial(log_joint, result._data, result._prior), *result._bulk)


def _concentration(data: Resultant, u: Array) -> Array:
    return jnp.exp(log_concentration(data, u))


def _interval(result: Posterior, level: Array) -> dict[str, tuple[Array, Array]]:
    """μ is a mixture over κ of von Mises laws. Its offset from the mean is tabulated as width × sinh u."""
    table, tails = _table(result), jnp.stack([1 - level, 1 + level]) / 2
    means = given_concentration(result._data, result._prior, _concentration(result._data, table.nodes.ravel()))
    offsets = wrap(means.direction - result._circle.radians(result.mean))
    typical = given_concentration(result._data, result._prior, result.concentration)
    width = lax.stop_gradient(1 / jnp.sqrt(1 + typical.length))
    log_mass = jnp.log(jnp.maximum(table.mass.ravel(), jnp.finfo(width.dtype).tiny))

    def log_density(u: Array) -> Array:
        members = von_mises_log_density(width * jnp.sinh(u)[..., None], offsets, means.length)
        return logsumexp(members + log_mass, axis=-1) + jnp.log(jnp.cosh(u))

    end = jnp.arcsinh(math.pi / width)
    arc = result.mean + result._circle.length(width * jnp.sinh(tabulate(log_density, -end, end).quantile(tails)))
    kappa = _concentration(result._data, table.quantile(tails))
    return {"mean": (arc[0], arc[1]), "concentration": (kappa[0], kappa[1])}


def _draw_parameters(key: Array, result: Posterior, num_draws: int) -> tuple[Array, Array]:
    first, second = variates.split(key)
    kappa = _concentration(result._data, _table(result).quantile(variates.uniform(first, (num_draws,))))
    means = given_concentration(result._data, result._prior, kappa)
    return means.direction + von_mises_offsets(second, means.length), kappa


def _sample(key: Array, result: Posterior, num_draws: int) -> dict[str, Array]:
    mean, kappa = _draw_parameters(key, result, num_draws)
    return {"mean": result._circle.direction(mean), "concentration": kappa}


def _sample_predictive(key: Array, result: Posterior, num_draws: int) -> Array:
    first, second = variates.split(key)
    mean, kappa = _draw_parameters(first, result, num_draws)
    return result._circle.direction(mean + von_mises_offsets(second, kappa))


def _predictive_log_density(result: Posterior, angles: Array) -> Array:
    """p(θ | data) = p(θ, data) / p(data). An outlier's density comes from values of κ beyond the posterior's table."""

    def log_evidence(angle: Array) -> Array:
        joint = integrate_concentration(result._data.plus(angle, 1.0), result._prior)[1]
        return jnp.where(jnp.isnan(joint), jnp.inf, joint)

    joint = lax.map(log_evidence, result._circle.radians(angles), batch_size=256)
    return joint + (result._data.count + 1) * result._circle.log_jacobian() - result.log_evidence
