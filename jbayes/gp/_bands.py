"""The bands of a Gaussian process that learned hyperparameters, from a short chain over those.

They are the posterior's mean square error about the fitted curve, as for a regression. Every prior takes its scale from
the data, so none depends on units.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jbayes._core.records import record, static
from jbayes._solve.metropolis import Schedule, explore, mean_over
from jbayes.gp._algebra import covariance_of, curve_given, log_evidence, solve
from jbayes.gp._kernels import Kernel, parts
from jbayes.gp._search import NOISE, Slot, model_at, spread_of, with_values

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# The scale of each prior, in the log of its parameter. A period is tuned only from a close guess.
_WIDTHS = {"variance": 3.0, "noise_variance": 3.0, "length_scale": 1.5, "period": 0.1}
# The chain starts from the optimum rounded to this, so that the optimiser's last digits do not change its path.
_ROUNDING = 0.125


@record
class Learned:
    """The targets, and which hyperparameters were set by the evidence."""

    y: Float[Array, " n"]
    slots: tuple[Slot, ...] = static()


class Explored(NamedTuple):
    """Draws of the hyperparameters, the noise variance's mean, and the degrees of freedom that match its variance."""

    values: dict[Slot, Array]
    noise_variances: Float[Array, " draw"]
    dof: Array


def _log_prior(name: str, log: Array) -> Array:
    """The log density of the log of a parameter over its typical value."""
    if name == "period":
        return -((log / _WIDTHS[name]) ** 2) / 2
    if name == "length_scale":
        # Inverse-gamma, which rules out lengths so short that the curve is noise (Fuglstad et al., 2019).
        return -log - jnp.exp(-log)
    # An sd is half-Cauchy (Gelman, 2006).
    return log / 2 - jax.nn.softplus(log)


@functools.partial(jax.jit, static_argnums=4)
def explore_hyperparameters(kernel: Kernel, noise: Array, x: Array, learned: Learned, intercept: bool) -> Explored:
    """``kernel`` and ``noise`` are the optimum."""
    kernel, noise, x, learned = lax.stop_gradient((kernel, noise, x, learned))
    y, slots, own = learned.y, learned.slots, parts(kernel)
    spread = spread_of(y, intercept)
    best = {(k, name): noise if (k, name) == NOISE else getattr(own[k], name) for k, name in slots}

    def typical(k: int, name: str) -> Array:
        if (k, name) == NOISE:
            return spread
        guess = own[k].guesses(own[k].select(x), jnp.asarray(0.5, y.dtype))[name]
        guess = guess if guess.shape == best[k, name].shape else jnp.full_like(best[k, name], guess.mean())
        return guess * spread if name == "variance" else guess

    units = {slot: typical(*slot) for slot in slots}
    logs, unravel = ravel_pytree({slot: jnp.log(best[slot] / units[slot]) for slot in slots})
    widths = ravel_pytree({slot: jnp.full_like(best[slot], _WIDTHS[slot[1]]) for slot in slots})[0]

    def model(point: Array) -> tuple[dict[Slot, Array], Array]:
        values = {slot: units[slot] * jnp.exp(log) for slot, log in unravel(point).items()}
        return values, model_at(values, kernel, noise, x, spread)[1]

    def log_density(point: Array, _: None) -> Array:
        values, variance = model(point)
        prior = sum(_log_prior(name, log).sum() for (_, name), log in unravel(point).items())
        return prior + log_evidence(covariance_of(with_values(kernel, values), x, variance), y, intercept)

    # The optimiser may have left a parameter at 0 or ∞, where the evidence is flat and the prior is nil.
    reach = -math.log(jnp.finfo(y.dtype).eps)
    start = jnp.round(jnp.clip(logs, -reach, reach) / _ROUNDING) * _ROUNDING
    values, variances = jax.vmap(model)(explore(log_density, start, widths, Schedule.for_work(len(y) ** 3))[0])
    # An inverse-gamma variance with ν degrees of freedom has a squared coefficient of variation of 2/(ν - 4).
    dof = 4 + 2 / jnp.var(variances / variances.mean()) if NOISE in slots else jnp.full_like(noise, jnp.inf)
    return Explored(values, variances, dof)


@functools.partial(jax.jit, static_argnums=(6, 7))
def curve_scales(
    kernel: Kernel, x: Array, y: Array, explored: Explored, rows: Array, center: Array, intercept: bool, pairs: bool
) -> Array:
    """The squared scale of the curve about ``center`` at each of the ``rows``, or its matrix for all ``pairs``."""

    def moments(draw: tuple[dict[Slot, Array], Array]) -> Array:
        own = with_values(kernel, draw[0])
        solved = solve(covariance_of(own, x, draw[1]), y, intercept)
        mean, within = curve_given(own, solved, x, rows, pairs)
        return within + (jnp.outer(mean - center, mean - center) if pairs else (mean - center) ** 2)

    return mean_over(moments, (explored.values, explored.noise_variances)) * (1 - 2 / explored.dof)
