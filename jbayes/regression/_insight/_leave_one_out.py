"""What a regression would predict at each row, had it not seen that row."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._backend import map_problems
from jbayes._core.precision import entry_point, tracing
from jbayes._core.slopes import with_slope
from jbayes._linalg.rows import safe_sqrt
from jbayes.errors import DataError
from jbayes.regression import _evidence
from jbayes.regression._fit import Fit
from jbayes.regression._insight import _fitted
from jbayes.regression._insight._fitted import gains
from jbayes.regression._posterior import Conditional
from jbayes.regression._spectrum import Design, Factors, Response
from jbayes.results import Prediction

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float


@entry_point
def leave_one_out(fit: Fit, x: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None) -> Prediction:
    """The predictive distribution at each row from all the others. ``x``, ``y`` and ``weights`` are the fit's own.

    With the fit's residual eᵢ, curve variance vᵢ and leverage hᵢ, it has mean yᵢ - eᵢ/(1 - hᵢ) and curve variance
    vᵢ/(1 - hᵢ). That equals a refit in which α, β, the basis and the column scales are held and the intercept is not.
    A weighted row leaves with all its weight, and the prediction is for one new observation there.

    To leave out one copy at a time, repeat the row instead. A row of weight 0 gets the fit's prediction. With an
    intercept, at least two rows must have weight. At β = ∞ the result is the noise-free interpolant of the other rows,
    with the prior's variance where they leave it free, and has no derivatives.

    Rows of high leverage keep their digits, but their derivatives have a relative error of about 10⁻¹⁶/(1 - hᵢ).

    The rows may come in any order. Data that differ from the fit's in about the sixth digit, or the third in float32,
    raise an error. In a batch they give NaN and a warning, and under a trace NaN alone.

    >>> x, y = np.arange(6.0), np.array([1.1, 2.9, 5.2, 6.8, 9.1, 10.9])
    >>> left_out = jb.regression.leave_one_out(jb.regression.fit(x, y), x, y)
    >>> left_out.mean.round(1)
    array([ 1. ,  3.1,  5. ,  7. ,  8.9, 11. ])
    >>> left_out.log_density(y).shape
    (6,)
    """
    fit, eps = _fitted.as_fit(fit)
    if y is None:
        raise DataError("y is None. A fit does not keep its data: pass exactly what was given to fit.")
    problem = _fitted.as_training_problem(fit, x, y, weights)
    n, m = problem.design.shape[-2:]
    fit._require_memory(2 * n, "The predictions", problem.batch)
    evidence = (fit.log_evidence, np.shape(fit.log_evidence))
    prediction, same, alone = map_problems(
        _leave_one_out, eps, item_bytes=64 * n * (m + 1), **fit._arguments, log_evidence=evidence, **problem.arguments
    )
    _fitted.report_other_data(fit, problem, same, "x, y and weights")
    if not tracing():
        problem.report_failures(np.asarray(alone), "a single row of positive weight, and none to give the intercept")
    return prediction


class _Rows(NamedTuple):
    """The residual e, the curve's variance v, and 1 - h. Only the ratios e/(1 - h) and v/(1 - h) matter."""

    residual: Float[Array, " n"]
    variance: Float[Array, " n"]
    slack: Float[Array, " n"]


def _leave_one_out(
    posterior: Any, design: Design, log_evidence: Array, x: Array, y: Array, weights: Array | None, eps: float
) -> tuple[Prediction, Array, Array]:
    weights = jnp.ones_like(y) if weights is None else weights
    given, inside = posterior.given, posterior.predict(design, x)
    mean, variance = inside.location[:, 0], inside.latent_scale[:, 0] ** 2
    textbook = _Rows(y - mean, variance, 1 - weights * variance / given.noise_variance)
    rows, same = _accurate_rows(*lax.stop_gradient((design, given, log_evidence, x, y, weights, textbook)), eps)
    residual, variance, slack = map(with_slope, rows, textbook)
    alone = design.intercept & (jnp.sum(weights > 0) == 1)
    slack = jnp.where(same & ~alone, slack, jnp.nan)
    location, scale = y - residual / slack, safe_sqrt(variance / slack)
    return Prediction(location[:, None], scale[:, None], inside.noise_scale, inside.dof, inside.weight), same, alone


def _accurate_rows(
    design: Design, given: Conditional, log_evidence: Array, x: Array, y: Array, weights: Array, rows: _Rows, eps: float
) -> tuple[_Rows, Bool[Array, ""]]:
    """``rows``, done again without subtraction where the leverage is high; and whether the data are the fit's."""
    factors = _fitted.factorize_again(design, x, weights)
    found, left = factors.design, factors.left
    _, offset, targets = _fitted.centered_like(design, y[:, None], weights)
    projection = targets[:, 0] @ left
    rest = targets[:, 0] - left @ projection
    response = Response(offset[0], projection, jnp.sum(rest**2))
    kept = jnp.where(found.eigenvalues > 0, 1 / (1 + found.eigenvalues / _fitted.shrinkage_penalty(given)), 1)
    leverage = design.intercept * weights / found.weight + left**2 @ (found.eigenvalues * gains(found, given))

    drift = jnp.linalg.norm(rest + left @ (kept * projection) - jnp.sqrt(weights) * rows.residual)
    same = _fitted.same_design(design, found, eps) & _same_targets(found, given, response, drift, log_evidence, eps)

    # The leverages sum to the rank at most, so these rows include every one whose leverage is over a half.
    _, top = lax.top_k(leverage, min(len(y), 2 * left.shape[1] + 2))
    outside = _outside_span(factors, weights, top)
    deficit, weight = jnp.sum(outside**2, axis=1), weights[top]
    # Where β = ∞ and no other row pins the curve, e, v and 1 - h all vanish like α/β. Dividing by it gives the limit.
    limit = (given.noise_variance == 0) & (deficit == 0)
    shrunk = left[top] * jnp.where(limit[:, None], gains(found, given), kept)
    high = _Rows(
        (outside @ rest + shrunk @ projection) / jnp.sqrt(weight),
        jnp.where(limit, given.prior_variance, given.noise_variance) * leverage[top] / weight,
        deficit + jnp.sum(shrunk * left[top], axis=1),
    )
    low = rows._replace(slack=1 - leverage)
    merged = (
        old.at[top].set(jnp.where(leverage[top] > 0.5, new, old[top])) for old, new in zip(low, high, strict=True)
    )
    return _Rows(*merged), same


def _outside_span(factors: Factors, weights: Float[Array, " n"], chosen: Array) -> Float[Array, "chosen n"]:
    """The chosen rows of I - P, where P projects on the design and the intercept. A row of mere rounding becomes 0.

    A row's squared length is 1 - Pᵢᵢ, with a relative error of ε/√(1 - Pᵢᵢ) where subtraction gives ε/(1 - Pᵢᵢ).
    """
    design, eps = factors.design, float(jnp.finfo(weights.dtype).eps)
    span = jnp.column_stack([factors.left, design.intercept * jnp.sqrt(weights / design.weight)])
    rows = (chosen[:, None] == jnp.arange(len(span))) - span[chosen] @ span.T
    rows -= rows @ span @ span.T
    inverse = jnp.where(design.eigenvalues > 0, design.weight / design.eigenvalues, 0)
    error = 16 * eps + _fitted.rounding(design, eps) / 4 * jnp.sqrt(factors.left[chosen] ** 2 @ inverse)
    real = (jnp.linalg.norm(rows, axis=1) > jnp.minimum(error, eps**0.5)) & ~factors.saturated
    return jnp.where(real[:, None], rows, 0)


def _same_targets(
    design: Design, given: Conditional, response: Response, drift: Array, log_evidence: Array, eps: float
) -> Bool[Array, ""]:
    """Whether y gives the fit's fitted values, which it misses by the length ``drift``, and the fit's evidence."""
    root, tolerance = jnp.sqrt(design.weight), _fitted.tolerance(eps)
    reach, blur = jnp.sqrt(design.eigenvalues) * gains(design, given), root * _fitted.rounding(design, eps)
    # What rounding in the design and in y can do to the fitted values and to the length of the residual.
    error = blur * jnp.linalg.norm(reach * response.projection) + 64 * eps * root * jnp.abs(response.offset)
    error += (blur * jnp.linalg.norm(reach) + 64 * eps) * jnp.sqrt(response.residual)
    error += 64 * eps * jnp.sqrt(response.total)

    beta = 1 / given.noise_variance
    terms = _evidence.spectral_terms(design, response, given.prior_variance * beta)
    allowed = tolerance * (design.weight + beta * terms.misfit) + 64 * eps * jnp.abs(log_evidence)
    allowed += beta * error * (jnp.sqrt(terms.misfit) + error) + blur * reach.sum()
    same_evidence = jnp.abs(_evidence.log_evidence(design, terms, beta) - log_evidence) <= allowed
    return (drift <= tolerance * jnp.sqrt(response.total) + error) & (same_evidence | (given.noise_variance == 0))
