"""The Gamma priors on α and β."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist

from jbayes._backend import Shape
from jbayes._core.inputs import as_positive
from jbayes._core.precision import array_module
from jbayes.errors import DataError
from jbayes.regression._spectrum import Design, Response

if TYPE_CHECKING:
    from jaxtyping import Array


class Gamma(NamedTuple):
    concentration: Array
    rate: Array


def as_prior(name: str, prior: Any) -> tuple[Gamma | None, Shape]:
    """A user's prior, or None for the default, and its batch shape."""
    if prior is None:
        return None, ()
    if type(prior) is not dist.Gamma:
        raise DataError(f"{name} must be a NumPyro Gamma, such as dist.Gamma(1.0, 1.0), not {prior!r:.60}.")
    pair = (as_positive(f"The {field} of {name}", getattr(prior, field)) for field in Gamma._fields)
    gamma = Gamma(*array_module().broadcast_arrays(*pair))
    return gamma, gamma.rate.shape


def with_defaults(design: Design, response: Response, alpha: Gamma | None, beta: Gamma | None) -> tuple[Gamma, Gamma]:
    """The priors, where the defaults are α ~ Gamma(½, ½ ‖y‖²/‖Φ‖²) and β ~ Gamma(0.001, 1e-20 ‖y‖²/N).

    The first makes the weights multivariate Cauchy, scaled so that the curve as a whole varies about as much as y. The
    second is proper, yet flat in log β down to a noise of about 1e-10 of y's sd. Both follow the units of the data.
    """
    fallback = jnp.where(response.offset == 0, 1, response.offset**2)
    variance = jnp.where(response.total > 0, response.total / design.weight, fallback)
    spread = jnp.where(design.rank > 0, design.eigenvalues.sum() / design.weight, 1)
    half, thousandth = jnp.full_like(variance, 0.5), jnp.full_like(variance, 0.001)
    return alpha or Gamma(half, variance / spread / 2), beta or Gamma(thousandth, 1e-20 * variance)
