"""A regression as a weighted average of its targets."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._backend import common_batch, in_small_batches, map_problems
from jbayes._core.inputs import warn
from jbayes._core.precision import entry_point, tracing
from jbayes._core.slopes import with_slope
from jbayes.errors import FitWarning
from jbayes.regression._fit import Fit
from jbayes.regression._insight import _fitted
from jbayes.regression._insight._fitted import gains
from jbayes.regression._posterior import Conditional
from jbayes.regression._problem import new_design
from jbayes.regression._spectrum import Design

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float


@entry_point
def equivalent_kernel(fit: Fit, x: ArrayLike, x_other: ArrayLike | None = None) -> Float[Array, "*batch p q"]:
    """k(x, x′) = βφ(x)ᵀSφ(x′), for each row of ``x`` and each row of ``x_other``, which by default is ``x``.

    The predictive mean at x is Σₙ k(x, xₙ) wₙ yₙ over the fitted rows and their weights, and the posterior covariance
    of the curve is k/β. With an intercept, φ is centred and k has a further 1/Σwₙ.

    At α = ∞ the kernel is 1/Σwₙ, or 0 with no intercept. At β = ∞ it is the kernel of least squares with the smallest
    weights, which is ±∞, with a warning, between two points that both leave the span of the fitted rows. It has no
    derivatives there, and only about eight digits if the fit has more columns than rows and was made under a trace.

    >>> x, y = np.array([-1.0, 0.0, 1.0]), np.array([0.0, 1.0, 5.0])
    >>> fit = jb.regression.fit(x, y, alpha=1.0, beta=1.0, standardize=False)
    >>> kernel = jb.regression.equivalent_kernel(fit, [0.5], x)
    >>> kernel.round(3), (kernel @ y).round(3), fit.predict([0.5]).mean.round(3)
    (array([[0.167, 0.333, 0.5  ]]), array([2.833]), array([2.833]))
    """
    fit, eps = _fitted.as_fit(fit)
    rows, _ = new_design(x, fit.basis, fit._num_inputs)
    others = rows if x_other is None else new_design(x_other, fit.basis, fit._num_inputs)[0]
    batch, (p, m), q = common_batch(x=rows.shape[:-2], x_other=others.shape[:-2]), rows.shape[-2:], others.shape[-2]
    size = fit._require_memory(p * q, f"The kernel of {p:,} by {q:,} points", batch)
    points = {"x": (rows, rows.shape[:-2]), "x_other": (others, others.shape[:-2])}
    kernel = map_problems(_kernel, eps, item_bytes=2 * size + 24 * (p + q) * m, **fit._arguments, **points)
    if not tracing() and not np.all(fit.noise_identified) and np.isinf(kernel).any():
        warn(
            "The kernel is infinite at some pairs of points: beta is infinite, and both points reach where the data "
            "leave the curve free. Take x_other from the fitted rows, or fit with beta given.",
            FitWarning,
        )
    return kernel


@entry_point
def smoother_matrix(fit: Fit, x: ArrayLike, weights: ArrayLike | None = None) -> Float[Array, "*batch n n"]:
    """The matrix Hᵢⱼ = k(xᵢ, xⱼ) wⱼ that turns y into the fitted values. ``x`` and ``weights`` are the fit's own.

    Its diagonal holds the leverages. With an intercept its rows sum to 1, and its trace is one more than
    ``fit.effective_parameters``.

    The data are checked as by :func:`leave_one_out`.

    >>> fit = jb.regression.fit([-1, 0, 1], [0, 1, 5], alpha=2.0, beta=1.0, standardize=False)
    >>> jb.regression.smoother_matrix(fit, [-1, 0, 1]).round(3)
    array([[0.583, 0.333, 0.083],
           [0.333, 0.333, 0.333],
           [0.083, 0.333, 0.583]])
    """
    fit, eps = _fitted.as_fit(fit)
    problem = _fitted.as_training_problem(fit, x, None, weights)
    (n, m), data = problem.design.shape[-2:], problem.arguments
    size = fit._require_memory(n * n, f"The smoother matrix of {n:,} rows", problem.batch)
    matrix, same = map_problems(
        _smoother, eps, item_bytes=size + 32 * n * m, **fit._arguments, x=data["x"], weights=data["weights"]
    )
    _fitted.report_other_data(fit, problem, same, "x and weights")
    return matrix


def _textbook_kernel(design: Design, given: Conditional, rows: Array, others: Array) -> Float[Array, "p q"]:
    """βφᵀSφ′, and 1/N for the intercept."""
    covariance = given.precision(design).solve(design.scaled(rows)) @ design.scaled(others).T
    return covariance / given.noise_variance + design.intercept / design.weight


def _eigenvectors(design: Design) -> Float[Array, "m k"]:
    """The unit eigenvectors of ΦᵀΦ, and 0 where the eigenvalue is.

    A fit that was made under a trace holds a square root of (I + tΦᵀΦ)⁻¹ in their place. Its columns lie along them,
    unless the design is wide; then they are its singular vectors, in reverse order.
    """
    vectors, count = design.rotation, len(design.eigenvalues)
    if vectors.shape[1] > count:
        ranks = jnp.argsort(jnp.argsort(-design.eigenvalues))
        vectors = in_small_batches(jnp.linalg.svd)(jnp.nan_to_num(vectors))[0][:, ::-1][:, ranks]
    return jnp.where(design.eigenvalues > 0, vectors / jnp.linalg.norm(vectors, axis=0), 0)


def _spectral_kernel(design: Design, given: Conditional, rows: Array, others: Array, eps: float) -> Array:
    """Σₖ (vₖᵀφ)(vₖᵀφ′)/(α/β + λₖ) over the directions that the data reach, plus (β/α) φᵀφ′ across the rest."""
    vectors = _eigenvectors(design)

    def split(points: Array) -> tuple[Array, Array, Array, Array]:
        features = design.scaled(points)
        free = features - features @ vectors @ vectors.T
        error = _fitted.rounding(design, eps) + 64 * eps * jnp.linalg.norm(features, axis=1)
        return features @ vectors, free, jnp.linalg.norm(free, axis=1), error

    (seen, free, length, error), (seen_other, free_other, length_other, error_other) = split(rows), split(others)
    overlap = free @ free_other.T
    # A fitted row has no free part. What rounding gives it must not be multiplied by a huge or infinite β/α.
    real = jnp.abs(overlap) > error[:, None] * length_other + length[:, None] * error_other
    unseen = jnp.where(real, overlap / _fitted.shrinkage_penalty(given), 0)
    return (seen * gains(design, given)) @ seen_other.T + unseen + design.intercept / design.weight


def _kernel(posterior: Any, design: Design, rows: Array, others: Array, eps: float) -> Float[Array, "p q"]:
    arguments = design, posterior.given, rows, others
    value = _spectral_kernel(*lax.stop_gradient(arguments), eps)
    return with_slope(jnp.where(jnp.isnan(posterior.offset), jnp.nan, value), _textbook_kernel(*arguments))


def _smoother(posterior: Any, design: Design, x: Array, weights: Array | None, eps: float) -> tuple[Array, Array]:
    """H = ΦV diag(√λ/(α/β + λ)) Uᵀ√W, plus wⱼ/N for the intercept; and whether these rows are the fit's."""
    weights = jnp.ones(len(x), x.dtype) if weights is None else weights
    textbook = _textbook_kernel(design, posterior.given, x, x) * weights
    design, given, x, weights = lax.stop_gradient((design, posterior.given, x, weights))
    factors = _fitted.factorize_again(design, x, weights)
    found = factors.design
    reach = found.scaled(x) @ found.rotation * (jnp.sqrt(found.eigenvalues) * gains(found, given))
    matrix = reach @ (factors.left.T * jnp.sqrt(weights)) + found.intercept * weights / found.weight
    same = _fitted.same_design(design, found, eps) & ~jnp.isnan(given.noise_variance)
    return with_slope(jnp.where(same, matrix, jnp.nan), textbook), same
