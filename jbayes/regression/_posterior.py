"""A posterior over the weights, and what follows from it: the covariance, predictions and draws."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jbayes._core import variates
from jbayes._core.records import record
from jbayes._linalg import Spectral
from jbayes._linalg.rows import safe_sqrt
from jbayes.regression._spectrum import Design, Response
from jbayes.results import Prediction

if TYPE_CHECKING:
    from jaxtyping import Array, Float


@record
class Conditional:
    """The Gaussian posterior at given α and β, along the design's rotation. Leading axes run over pairs (α, β).

    Across the rest of the weights' space, if there is any, it is the prior, whose variance is 1/α.
    """

    mean: Float[Array, "*pair k"]
    variance: Float[Array, "*pair k"]
    prior_variance: Float[Array, "*pair"]
    noise_variance: Float[Array, "*pair"]

    def precision(self, design: Design) -> Spectral:
        return Spectral(design.rotation, self.variance, self.prior_variance)

    def intercept_variance(self, design: Design) -> Array:
        return self.noise_variance * design.intercept / design.weight


def conditional(
    design: Design, response: Response, ratio: Array, prior_variance: Array, noise_variance: Array
) -> Conditional:
    """S⁻¹ = αI + βΦᵀΦ and m = βSΦᵀy, which in the eigenbasis are S = 1/(α(1 + tλ)) and m = t√λ c/(1 + tλ)."""
    kept = 1 / (1 + ratio[..., None] * design.eigenvalues)
    mean = ratio[..., None] * kept * jnp.sqrt(design.eigenvalues) * response.projection
    return Conditional(mean, prior_variance[..., None] * kept, prior_variance, noise_variance)


class Mixture:
    """The posterior of one problem, as a mixture over α and β. ``offset`` is y's mean, or 0 without an intercept."""

    offset: Array

    def members(self, design: Design) -> tuple[Conditional, Float[Array, " member"], Array]:
        """The members, their weights and their degrees of freedom. For Student-t members, variances are scales²."""
        raise NotImplementedError

    def draw_members(self, key: Array, design: Design, num_draws: int) -> tuple[Conditional, dict[str, Array]]:
        """The conditional at each draw of α and β, and those draws by name if they are not fixed."""
        return self.members(design)[0], {}

    def predict(self, design: Design, rows: Float[Array, "p m"]) -> Prediction:
        """Each member has mean φᵀm, and for the curve the variance φᵀSφ + 1/(Nβ), the last term for the intercept."""
        given, weight, dof = self.members(design)
        scaled = design.scaled(rows)
        variance = given.precision(design).variances_of(scaled) + given.intercept_variance(design)
        location, noise = self.offset + scaled @ design.rotation @ given.mean.T, safe_sqrt(given.noise_variance)
        return Prediction(location, safe_sqrt(variance), noise[None], dof[None, None], weight[None])

    def covariance(self, design: Design) -> Float[Array, "m m"]:
        given, weight, dof = self.members(design)
        inflation = weight / (1 - 2 / dof)
        within = Spectral(design.rotation, inflation @ given.variance, inflation @ given.prior_variance).inverse()
        between = (given.mean - weight @ given.mean) @ design.rotation.T
        covariance = within + between.T * weight @ between
        return jnp.where(dof <= 2, jnp.inf, covariance / design.scale[:, None] / design.scale)

    def draw(self, design: Design, key: Array, index: Array, num_draws: int) -> dict[str, Array]:
        keys = variates.split(variates.fold_in(key, index), 4)
        given, precisions = self.draw_members(keys[0], design, num_draws)
        along = variates.normal(keys[1], (num_draws, design.rotation.shape[1]))
        weights = given.precision(design).sample(along, noise_across(keys[2], design, num_draws), given.mean)
        coef, intercept = to_caller_units(design, self.offset, weights)
        intercept += safe_sqrt(given.intercept_variance(design)) * variates.normal(keys[3], (num_draws,))
        return {"coef": coef, **({"intercept": intercept} if design.intercept else {}), **precisions}


@record
class PlugIn(Mixture):
    """The posterior at one α and one β."""

    offset: Array
    given: Conditional

    size = 1

    def members(self, design: Design) -> tuple[Conditional, Array, Array]:
        return jax.tree.map(lambda leaf: leaf[None], self.given), jnp.ones(1), jnp.asarray(jnp.inf)


def to_caller_units(design: Design, offset: Array, weights: Float[Array, "... m"]) -> tuple[Array, Array]:
    """The coefficients and the intercept's mean, from weights on the scaled columns."""
    coef = weights / design.scale
    return coef, offset - jnp.sum(coef * design.offset, axis=-1)


def noise_across(key: Array, design: Design, num_draws: int) -> Float[Array, "draw m"] | None:
    return variates.normal(key, (num_draws, len(design.scale))) if design.has_complement else None
