"""Log densities whose form in NumPyro loses its digits at a high concentration.

Most of these families tend to a limit there, as the negative binomial does to the Poisson, so the likelihood levels
off. Rounding would put false peaks on that plateau, higher than the true one, and a chain that strayed would stay.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax.nn import softplus
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln, xlog1py

from jbayes._core.bessel import von_mises_log_density
from jbayes._core.special import log_rising, radial_student_log_density

if TYPE_CHECKING:
    from jaxtyping import Array


def _log_multisets(kinds: Array, count: Array) -> Array:
    """The log of Γ(kinds + count) / (Γ(kinds) count!)."""
    return log_rising(kinds, 1.0 * count) - gammaln(count + 1.0)


def _negative_binomial(own: Any, value: Array) -> Array:
    shape = own.total_count
    return _log_multisets(shape, value) - shape * softplus(own.logits) - value * softplus(-own.logits)


def _gamma_poisson(own: Any, value: Array) -> Array:
    shape = own.concentration
    return _log_multisets(shape, value) - xlog1py(shape, 1 / own.rate) - xlog1py(1.0 * value, own.rate)


def _beta_binomial(own: Any, value: Array) -> Array:
    a, b, trials = own.concentration1, own.concentration0, own.total_count
    return _log_multisets(a, value) + _log_multisets(b, trials - value) - _log_multisets(a + b, trials)


def _dirichlet_multinomial(own: Any, value: Array) -> Array:
    return _log_multisets(own.concentration, value).sum(-1) - _log_multisets(own.concentration.sum(-1), value.sum(-1))


def _student_t(own: Any, value: Array) -> Array:
    return radial_student_log_density(own.df, ((value - own.loc) / own.scale) ** 2, 1) - jnp.log(own.scale)


def _multivariate_student_t(own: Any, value: Array) -> Array:
    solve = jnp.vectorize(lambda factor, x: solve_triangular(factor, x, lower=True), signature="(d,d),(d)->(d)")
    white, scales = solve(own.scale_tril, value - own.loc), jnp.diagonal(own.scale_tril, axis1=-2, axis2=-1)
    return radial_student_log_density(own.df, jnp.sum(white**2, -1), white.shape[-1]) - jnp.log(scales).sum(-1)


# Types are matched exactly, since a subclass may have another density.
STABLE_LOG_PROBS: dict[type, Callable[[Any, Array], Array]] = {
    dist.NegativeBinomialLogits: _negative_binomial,
    dist.NegativeBinomialProbs: _gamma_poisson,
    dist.NegativeBinomial2: _gamma_poisson,
    dist.GammaPoisson: _gamma_poisson,
    dist.BetaBinomial: _beta_binomial,
    dist.DirichletMultinomial: _dirichlet_multinomial,
    dist.StudentT: _student_t,
    dist.MultivariateStudentT: _multivariate_student_t,
    dist.VonMises: lambda own, value: von_mises_log_density(value, own.loc, own.concentration),
}
