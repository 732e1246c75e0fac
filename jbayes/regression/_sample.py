"""The full posterior of a regression, for any pairing of a noise with a prior."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes import sampling
from jbayes._core import variates
from jbayes._core.precision import entry_point, tracing
from jbayes.models import Target
from jbayes.regression._hierarchy import Noise, Prior, hierarchy
from jbayes.regression._problem import as_problem
from jbayes.sampling import Draws, Settings, sample_with, superchain_of

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike

    from jbayes.basis import Basis


@entry_point
def target(
    x: ArrayLike,
    y: ArrayLike,
    *,
    basis: Basis | None = None,
    noise: Noise = "gaussian",
    prior: Prior = "gaussian",
    noise_df: float | None = None,
    prior_df: float | None = None,
    alpha_prior: Any = None,
    beta_prior: Any = None,
    intercept: bool = True,
    standardize: bool = True,
    weights: ArrayLike | None = None,
) -> Target:
    """One regression as a target for ``jb.sample`` and ``jb.crosscheck``. By default it is the model of ``integrate``.

    Its latent variables are ``alpha``, ``beta``, ``coef`` and ``intercept``. The basis's columns are its input
    ``design``.

    With v the variance of y and s the sum of the variances of the scaled columns, a Laplace prior has α ~ Gamma(1,
    √(v/s)) by default, and Laplace noise has β ~ Gamma(0.001, 10⁻¹⁰ √v). The horseshoe's global scale is half-Cauchy
    with the scale √(v/s), and its local ones with the scale 1.

    Args:
        noise: ``"gaussian"``, ``"laplace"``, ``"student_t"`` or ``"cauchy"``, with the scale 1/√β, or 1/β for Laplace.
        prior: One of the same for each weight, with α for β. Or ``"horseshoe"``, whose half-Cauchy ``global_scale`` and
            ``local_scale`` take the place of ``alpha``.
        noise_df: The degrees of freedom of Student-t noise. By default 4.
        prior_df: The same for a Student-t prior.

    The other arguments are those of :func:`integrate`.

    >>> sorted(jb.regression.target(np.arange(4), [1.1, 2.9, 5.2, 6.8]).latent)
    ['alpha', 'beta', 'coef', 'intercept']
    """
    options = noise, prior, noise_df, prior_df, alpha_prior, beta_prior, intercept, standardize
    return hierarchy(as_problem(x, y, weights, basis), *options)[0]


@entry_point
def sample(
    key: Array,
    x: ArrayLike,
    y: ArrayLike,
    *,
    basis: Basis | None = None,
    noise: Noise = "gaussian",
    prior: Prior = "gaussian",
    noise_df: float | None = None,
    prior_df: float | None = None,
    alpha_prior: Any = None,
    beta_prior: Any = None,
    intercept: bool = True,
    standardize: bool = True,
    weights: ArrayLike | None = None,
    num_chains: int | None = None,
    num_warmup: int | None = None,
    num_draws: int | None = None,
    thin: int | None = None,
    min_ess: float | None = None,
    max_draws: int | None = None,
    keep: str | Iterable[str] | None = None,
    max_memory: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    distributed: bool = True,
    progress: bool | None = None,
    dtype: Any = None,
) -> Draws:
    """Sample :func:`target`, whose arguments it takes, with those of ``jb.sample``. ``draws.target`` is the target.

    Gaussian noise and weights get exact sweeps in the design's eigenbasis. Any other pairing gets ``jb.plan``.

    >>> draws = jb.regression.sample(jax.random.key(0), np.arange(6), [1.1, 2.9, 5.2, 6.8, 9.1, 10.9])
    >>> draws["coef"].shape, round(float(np.median(draws["coef"])), 1)
    ((16, 250, 1), 2.0)
    """
    sizes = num_chains, num_warmup, num_draws, thin, min_ess, max_draws
    settings = Settings(*sizes, keep, max_memory, checkpoint, distributed, progress)
    options = noise, prior, noise_df, prior_df, alpha_prior, beta_prior, intercept, standardize
    found, kernel = hierarchy(as_problem(x, y, weights, basis), *options)
    if (noise, prior) != ("gaussian", "gaussian"):
        return sampling.sample(key, found, **vars(settings), dtype=dtype)

    def disperse(key: Array, _: Target, count: int, superchains: np.ndarray | None) -> dict[str, Any]:
        groups = superchain_of(count, superchains)
        starts = _scatter(key, found.starts, int(groups[-1]) + 1)
        return {name: (value if tracing() else np.asarray(value))[groups] for name, value in starts.items()}

    return sample_with(key, found, kernel, settings, disperse=disperse)


@functools.partial(jax.jit, static_argnums=2)
def _scatter(key: Array, starts: dict[str, tuple[Array, Array]], count: int) -> dict[str, Array]:
    """Dispersed α and β. A sweep draws the weights first, so their starts do not matter."""
    values = {name: jnp.broadcast_to(center, (count, *center.shape)) for name, (center, _) in starts.items()}
    for name, jitter in zip(("alpha", "beta"), 4 * variates.uniform(key, (2, count)) - 2, strict=True):
        values[name] *= jnp.exp(starts[name][1] * jitter)
    return values
