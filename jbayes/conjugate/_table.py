"""The table of conjugate pairs. The closed forms, the planner's exact draws and the evidence all read it.

A row says that a NumPyro distribution, as a function of one of its parameters, is a kernel of a conjugate family. A
prior is a kernel in its own ``"value"``. To multiply kernels of one family is to add their statistics:

===============  ================  ==========================================================================
Family           Statistics        Log kernel
===============  ================  ==========================================================================
Gamma            a, b              a log x - b, where b is proportional to x to the row's ``power``
Beta             hits, misses      hits log p + misses log(1 - p), on the measure dp / (p (1 - p))
Dirichlet        counts            Σ countsₖ log pₖ, on the measure dp / Π pₖ
Wishart          dof, rows         (dof log |Λ| - tr(rowsᵀ rows Λ)) / 2, on the measure dΛ / |Λ|^((d + 1) / 2)
inverse Wishart  dof, rows         The same, for the inverse of the variable
===============  ================  ==========================================================================

A Gaussian location needs no row: the planner proves it affine, and solves for it as a least-squares problem.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular

from jbayes._linalg import Dense

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# A distribution's parameters by name, with its "value" and the "residual" of that from any location.
Parameters = Callable[[str], Any]


class Family(enum.StrEnum):
    GAMMA = "Gamma"
    BETA = "Beta"
    DIRICHLET = "Dirichlet"
    WISHART = "Wishart"
    INVERSE_WISHART = "inverse Wishart"


class Pair(NamedTuple):
    statistics: Callable[[Parameters], tuple[Any, ...]]
    power: int = 1


def _squares(role: str, at: Parameters) -> tuple[Any, Any]:
    return -1.0, (at(role) / at("scale")) ** 2 / 2


def _multiple_of_matrix(power: int) -> Pair:
    """x multiplies a whole matrix of a multivariate normal, whose precision then goes as x to this power."""

    def statistics(at: Parameters) -> tuple[Any, Any]:
        white = solve_triangular(at("scale_tril"), at("residual")[..., None], lower=True)[..., 0]
        return power * white.shape[-1] / 2, (white**2).sum(-1) / 2

    return Pair(statistics, power)


def _scatter(role: str, power: float, at: Parameters) -> tuple[Any, Any]:
    """The matrix is a multiple of the variable, and is read with ones in the variable's place."""
    return 1.0, (at("residual") * at(role)[..., 0, :1] ** power)[..., None, :]


_inverse = jnp.vectorize(lambda lower: Dense(lower).inverse_root(), signature="(d,d)->(d,d)")
_SCALE, _HALF_SCALE = (Pair(functools.partial(_squares, role), -2) for role in ("residual", "value"))
_GAMMA_PRIOR = Pair(lambda at: (at("concentration") - 1, at("rate") * at("value")))

PAIRS: dict[Family, dict[tuple[Any, str], Pair]] = {
    Family.GAMMA: {
        (dist.Gamma, "value"): _GAMMA_PRIOR,
        (dist.Chi2, "value"): _GAMMA_PRIOR,
        (dist.Exponential, "value"): Pair(lambda at: (0.0, at("rate") * at("value"))),
        (dist.InverseGamma, "value"): Pair(lambda at: (-at("concentration") - 1, at("rate") / at("value")), -1),
        (dist.HalfNormal, "value"): Pair(lambda at: (0.0, (at("value") / at("scale")) ** 2 / 2), 2),
        (dist.Poisson, "rate"): Pair(lambda at: (at("value"), at("rate"))),
        (dist.Exponential, "rate"): Pair(lambda at: (1.0, at("rate") * at("value"))),
        (dist.Gamma, "rate"): Pair(lambda at: (at("concentration"), at("rate") * at("value"))),
        (dist.InverseGamma, "rate"): Pair(lambda at: (at("concentration"), at("rate") / at("value"))),
        (dist.Laplace, "scale"): Pair(lambda at: (-1.0, jnp.abs(at("residual") / at("scale"))), -1),
        (dist.Normal, "scale"): _SCALE,
        (dist.LogNormal, "scale"): _SCALE,
        (dist.HalfNormal, "scale"): _HALF_SCALE,
        # These three are scale mixtures of Gaussians, and are conjugate once b is weighted by the mixing precision.
        (dist.StudentT, "scale"): _SCALE,
        (dist.Cauchy, "scale"): _SCALE,
        (dist.HalfCauchy, "scale"): _HALF_SCALE,
        (dist.MultivariateNormal, "precision_matrix"): _multiple_of_matrix(1),
        (dist.MultivariateNormal, "covariance_matrix"): _multiple_of_matrix(-1),
        (dist.MultivariateNormal, "scale_tril"): _multiple_of_matrix(-2),
    },
    Family.BETA: {
        (dist.Beta, "value"): Pair(lambda at: (at("concentration1"), at("concentration0"))),
        # Only from 0 to 1.
        (dist.Uniform, "value"): Pair(lambda at: (1.0, 1.0)),
        (dist.BernoulliProbs, "probs"): Pair(lambda at: (at("value"), 1 - at("value"))),
        (dist.BinomialProbs, "probs"): Pair(lambda at: (at("value"), at("total_count") - at("value"))),
        (dist.GeometricProbs, "probs"): Pair(lambda at: (1.0, at("value"))),
    },
    Family.DIRICHLET: {
        (dist.Dirichlet, "value"): Pair(lambda at: (at("concentration"),)),
        (dist.MultinomialProbs, "probs"): Pair(lambda at: (at("value"),)),
        # The count goes to the one category that the value picks.
        (dist.CategoricalProbs, "probs"): Pair(lambda at: (1.0,)),
    },
    Family.WISHART: {
        (dist.Wishart, "value"): Pair(lambda at: (at("concentration"), _inverse(at("scale_tril")))),
        (dist.MultivariateNormal, "precision_matrix"): Pair(functools.partial(_scatter, "precision_matrix", 0.5)),
    },
    Family.INVERSE_WISHART: {
        # Older versions of NumPyro lack it.
        (getattr(dist, "InverseWishart", None), "value"): Pair(lambda at: (at("concentration"), at("scale_tril").mT)),
        (dist.MultivariateNormal, "covariance_matrix"): Pair(functools.partial(_scatter, "covariance_matrix", -0.5)),
    },
}


def statistics_of(family: Family, kind: type, role: str, **parameters: Any) -> Float[Array, "n k"]:
    """The statistics of each of n scalar observations, side by side."""
    return jnp.stack(jnp.broadcast_arrays(*PAIRS[family][kind, role].statistics(parameters.__getitem__)), axis=1)
