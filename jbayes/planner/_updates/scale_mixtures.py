"""Heavy-tailed distributions as Gaussians with a random precision: t | ω ~ N(0, 1/ω) for t = residual / scale."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpyro.distributions as dist

from jbayes._core import variates
from jbayes.planner._analysis.graph import Term
from jbayes.planner._analysis.nodes import Point

if TYPE_CHECKING:
    from jaxtyping import Array, Float

MIXTURES = frozenset([dist.Laplace, dist.StudentT, dist.Cauchy, dist.HalfCauchy])


def kept(term: Term, point: Point, values: Any) -> Any:
    """``values``, whose leading axes are the term's batch shape, with 0 where the term is masked."""
    if "mask" not in term.nodes:
        return values
    mask = point[term.nodes["mask"]]
    return jnp.where(mask.reshape(mask.shape + (1,) * max(jnp.ndim(values) - mask.ndim, 0)), values, 0)


def standardized(term: Term, point: Point) -> tuple[Float[Array, " n"], Float[Array, " #n"]]:
    """t, and the degrees of freedom."""
    t = point[term.nodes.get("residual", term.nodes["value"])] / point[term.nodes["scale"]]
    return kept(term, point, t).ravel(), point[term.nodes["df"]].ravel() if "df" in term.nodes else jnp.ones(1)


def draw_precision(key: Array, term: Term, t: Float[Array, "n chain"], dof: Float[Array, "#n chain"]) -> Array:
    """ω given t. It is drawn afresh wherever it is needed, and is no part of a chain's state."""
    if term.kind is dist.StudentT:
        return variates.gamma(key, (dof + 1) / 2, t.shape) / ((dof + t * t) / 2)
    if term.kind is not dist.Laplace:
        return -jnp.log(variates.uniform(key, t.shape)) / ((1 + t * t) / 2)
    # An inverse Gaussian with mean 1/|t| and shape 1 (Michael, Schucany and Haas, 1976). The floor keeps t = 0 finite.
    (normal_key, uniform_key), size = variates.split(key), jnp.maximum(jnp.abs(t), jnp.finfo(t.dtype).tiny ** 0.25)
    half = variates.normal(normal_key, t.shape) ** 2 / (2 * size)
    ratio = 1 + half + jnp.sqrt(half * (half + 2))
    return jnp.where(variates.uniform(uniform_key, t.shape) * (ratio + 1) < ratio, 1 / ratio, ratio) / size


def excess_over_gaussian(term: Term, t: Array, dof: Array) -> Array:
    """The term's log density less that of the Gaussian with ω = 1, up to a constant."""
    return jnp.sum(t * t / 2 - (jnp.abs(t) if term.kind is dist.Laplace else (dof + 1) / 2 * jnp.log1p(t * t / dof)))
