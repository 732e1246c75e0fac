"""The regression hierarchy as a model, for each pairing of a noise with a prior on the weights."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jbayes._core.inputs import as_positive
from jbayes._core.precision import to_numpy, tracing
from jbayes.errors import DataError
from jbayes.models import Batch, Model, Target, flat
from jbayes.regression._hyperpriors import Gamma, as_prior, with_defaults
from jbayes.regression._problem import Problem
from jbayes.regression._reduce import reduce
from jbayes.regression._spectral_gibbs import SpectralGibbs
from jbayes.regression._spectrum import Design, Response

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike

Noise = Literal["gaussian", "laplace", "student_t", "cauchy"]
Prior = Literal["gaussian", "laplace", "student_t", "cauchy", "horseshoe"]

DEFAULT_DF = 4.0


def hierarchy(
    problem: Problem,
    noise: Noise,
    prior: Prior,
    noise_df: Any,
    prior_df: Any,
    alpha_prior: Any,
    beta_prior: Any,
    intercept: bool,
    standardize: bool,
) -> tuple[Target, SpectralGibbs]:
    """The target, and the kernel for it if the noise and the prior are Gaussian."""
    inputs = {**checked_family("noise", noise, Noise, noise_df), **checked_family("prior", prior, Prior, prior_df)}
    if prior == "horseshoe" and alpha_prior is not None:
        raise DataError("The horseshoe has half-Cauchy scales in place of α. Leave alpha_prior out.")
    (alpha, alpha_batch), (beta, beta_batch) = as_prior("alpha_prior", alpha_prior), as_prior("beta_prior", beta_prior)
    if batch := problem.batch or alpha_batch or beta_batch:
        raise DataError(
            f"This takes one problem, not a batch of shape {batch}. Use integrate(...).sample(key) for those."
        )
    data = reduce(problem, intercept, standardize)
    data.require_observations()
    design, response = data.design, data.response
    problem.report_failures(jnp.isnan(response.residual))
    found = _priors_and_starts(design, response, alpha, beta, noise, prior)
    alpha, beta, starts = found if tracing() else to_numpy(found)
    inputs |= {"design": problem.design, "scale": design.scale, "alpha_prior": alpha, "beta_prior": beta}
    if problem.weights is not None:
        inputs["weights"] = problem.weights
    target = _model(noise, prior, design.intercept, problem.weights is not None).condition(**inputs, y=problem.y)
    return dataclasses.replace(target, starts=starts), SpectralGibbs(design, response, alpha, beta)


def batch_of_regressions(
    xs: Sequence[Any], ys: Sequence[Any], padded: Problem, noise: Noise, prior: Prior, intercept: bool
) -> Batch:
    """The hierarchy for each design, unscaled, and y. ``padded`` holds them all, with weights of 0 for spare rows."""
    inputs = {**checked_family("noise", noise, Noise, None), **checked_family("prior", prior, Prior, None)}
    data = reduce(padded, intercept, False)
    each = jax.vmap(lambda *own: _priors_and_starts(*own, None, None, noise, prior))
    alpha, beta, starts = to_numpy(each(data.design, data.response))
    base = _model(noise, prior, intercept, False).condition(**inputs)
    base = dataclasses.replace(base, starts=jax.tree.map(lambda leaf: np.median(leaf, axis=0), starts))
    priors = {"alpha_prior": np.stack(alpha, axis=1), "beta_prior": np.stack(beta, axis=1)}
    return base.condition_each(design=list(xs), y=list(ys), scale=np.asarray(data.design.scale), **priors)


def checked_family(role: str, family: str, choices: Any, df: Any) -> dict[str, Any]:
    """The input that holds the degrees of freedom, if the family has any."""
    if not isinstance(family, str) or family not in get_args(choices):
        raise DataError(f"{role} must be one of {', '.join(map(repr, get_args(choices)))}, not {family!r:.60}.")
    if family != "student_t":
        if df is not None:
            raise DataError(f"{role}_df is for {role}='student_t', not {family!r}. Pass that, or leave {role}_df out.")
        return {}
    df = as_positive(f"{role}_df", DEFAULT_DF if df is None else df)
    if df.ndim:
        raise DataError(f"{role}_df must be one number, not an array of shape {df.shape}.")
    return {f"{role}_df": df}


def scale_of(family: str, precision: ArrayLike) -> Any:
    """α and β are one over a Laplace scale, and one over the square of any other, as in ``map_estimate``."""
    return 1 / precision if family == "laplace" else precision**-0.5


def _distribution(family: str, loc: ArrayLike, scale: Array, df: Array | None) -> dist.Distribution:
    if family == "student_t":
        return dist.StudentT(df, loc, scale)
    return {"gaussian": dist.Normal, "laplace": dist.Laplace, "cauchy": dist.Cauchy}[family](loc, scale)


def _weight_variables(prior: Prior) -> dict[str, Any]:
    if prior == "horseshoe":
        return dict(
            global_scale=lambda alpha_prior: dist.HalfCauchy(jnp.sqrt(alpha_prior[1] / alpha_prior[0])),
            local_scale=lambda scale: dist.HalfCauchy(jnp.ones(scale.shape)),
            coef=lambda global_scale, local_scale, scale: dist.Normal(0.0, global_scale * local_scale / scale),
        )
    return dict(
        alpha=lambda alpha_prior: dist.Gamma(alpha_prior[0], alpha_prior[1]),
        coef=lambda alpha, scale, prior_df=None: _distribution(prior, 0.0, scale_of(prior, alpha) / scale, prior_df),
    )


def _curve(design: Array, coef: Array, intercept: Any, offset: Array | None) -> Array:
    return intercept + design @ coef if offset is None else intercept + design @ coef + offset


def _row_variables(noise: Noise, weighted: bool) -> dict[str, Any]:
    """y, and for weighted rows the term ``repeats``, which brings each row's log density to its weight times one's."""

    def rows(
        design: Array, coef: Array, beta: Array, intercept: Any = 0.0, noise_df: Any = None, offset: Any = None
    ) -> Any:
        return _distribution(noise, _curve(design, coef, intercept, offset), scale_of(noise, beta), noise_df)

    def repeats(
        y: Array,
        weights: Array,
        design: Array,
        coef: Array,
        beta: Array,
        intercept: Any = 0.0,
        noise_df: Any = None,
        offset: Any = None,
    ) -> Any:
        return dist.Unit(jnp.sum((weights - 1) * rows(design, coef, beta, intercept, noise_df, offset).log_prob(y)))

    def narrowed(beta: Array, weights: Array, loc: ArrayLike = 0.0) -> Any:
        scale = scale_of(noise, beta) * scale_of(noise, jnp.where(weights > 0, weights, 1))
        return _distribution(noise, loc, scale, None).mask(weights > 0)

    def peaks(beta: Array, weights: Array) -> Any:
        one = _distribution(noise, 0.0, scale_of(noise, beta), None)
        return dist.Unit(weights.sum() * one.log_prob(0.0) - narrowed(beta, weights).log_prob(0.0).sum())

    if not weighted:
        return dict(y=rows)
    if noise in ("student_t", "cauchy"):
        return dict(y=rows, repeats=repeats)
    # A power of these densities is a narrower one, so the coefficients keep their exact draw.
    return dict(
        y=lambda design, coef, beta, weights, intercept=0.0, offset=None: narrowed(
            beta, weights, _curve(design, coef, intercept, offset)
        ),
        repeats=peaks,
    )


def variables_of(noise: Noise, prior: Prior, has_intercept: bool, weighted: bool) -> dict[str, Any]:
    """The arguments of the hierarchy's ``Model``. A further variable ``offset`` is added to the curve."""
    return dict(
        **_weight_variables(prior),
        beta=lambda beta_prior: dist.Gamma(beta_prior[0], beta_prior[1]),
        **({"intercept": flat()} if has_intercept else {}),
        **_row_variables(noise, weighted),
    )


@functools.cache
def _model(noise: Noise, prior: Prior, has_intercept: bool, weighted: bool) -> Model:
    return Model(**variables_of(noise, prior, has_intercept, weighted))


@jax.jit(static_argnums=(4, 5))
def _priors_and_starts(
    design: Design, response: Response, alpha: Gamma | None, beta: Gamma | None, noise: Noise, prior: Prior
) -> tuple[Gamma, Gamma, Any]:
    """The priors, and starts that span what the data allow, from all noise and no signal toward least squares."""
    usual_alpha, usual_beta = with_defaults(design, response, None, None)
    if prior == "laplace":
        usual_alpha = Gamma(2 * usual_alpha.concentration, jnp.sqrt(2 * usual_alpha.rate))
    if noise == "laplace":
        usual_beta = Gamma(usual_beta.concentration, jnp.sqrt(usual_beta.rate))
    alpha, beta = alpha or usual_alpha, beta or usual_beta
    signal = response.total / jnp.where(design.rank > 0, design.eigenvalues.sum(), jnp.inf)
    misfit = (response.total + response.residual) / 2 / jnp.maximum(design.dof, 1)
    precision, noise_precision = _typical(prior, alpha, design.rank, signal), _typical(noise, beta, design.dof, misfit)
    spread, size = jnp.full((), 1.5), scale_of(prior, precision)
    starts = {"beta": (noise_precision, spread), "coef": (jnp.zeros_like(design.scale), size / design.scale)}
    if prior == "horseshoe":
        starts["global_scale"] = (size, spread / 2)
    else:
        starts["alpha"] = (precision, spread)
    if design.intercept:
        starts["intercept"] = (response.offset, scale_of(noise, noise_precision))
    return alpha, beta, starts


def _typical(family: str, prior: Gamma, count: Array, mean_square: Array) -> Array:
    """About the posterior mean of α or β, given ``count`` numbers with this mean square."""
    if family == "laplace":
        return (prior.concentration + count) / (prior.rate + count * jnp.sqrt(mean_square / 2))
    return (prior.concentration + count / 2) / (prior.rate + count * mean_square / 2)
