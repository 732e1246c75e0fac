"""Von Mises draws, and what the methods that draw or give densities share."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._backend import map_problems
from jbayes._core import variates
from jbayes._core.inputs import as_count, as_float, require_finite
from jbayes._core.memory import require_memory

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike


def von_mises_offsets(key: Array, concentration: Array) -> Array:
    """Draws around 0 for any κ from 0 to ∞, by rejection from a wrapped Cauchy law.

    Half the angle, φ, has density ∝ exp(-y) with y = 2κ sin²φ. With tan φ Cauchy of scale √(b / (b + 4κ)), it has
    density ∝ 1/z with z = b/2 + y, so z exp(1 - z) accepts it. The best b solves 1/b + 1/(b + 4κ) = 1.
    """
    kappa = jnp.minimum(concentration, jnp.finfo(concentration.dtype).max / 16)
    b = 1 + 1 / (2 * kappa + jnp.hypot(1, 2 * kappa))

    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        count, draws = carry
        first, second = variates.uniform(variates.fold_in(key, count), (2, *kappa.shape))
        half = jnp.arctan(jnp.tan(math.pi * (first - 0.5)) / jnp.sqrt(1 + 4 * kappa / b))
        z = b / 2 + 2 * kappa * jnp.sin(half) ** 2
        return count + 1, jnp.where(jnp.isinf(draws) & (second <= z * jnp.exp(1 - z)), 2 * half, draws)

    pending = jnp.where(kappa >= 0, jnp.full_like(kappa, jnp.inf), jnp.nan)
    draws = lax.while_loop(lambda carry: jnp.isinf(carry[1]).any(), attempt, (jnp.uint32(0), pending))[1]
    return jnp.where(concentration == jnp.inf, 0, draws)


def map_draws(function: Callable[..., Any], key: Array, result: Any, num_draws: int) -> Any:
    """``function(key, result, num_draws)`` for each problem of ``result``, each with a key of its own."""
    words, batch = jax.random.key_data(variates.as_key(key)), np.shape(result.mean)
    count = as_count("num_draws", num_draws)
    require_memory(16 * math.prod(batch) * count, "The draws", "Ask for fewer.")
    index = np.arange(math.prod(batch), dtype=np.uint32).reshape(batch)
    arguments = {"key": (words, ()), "index": (index, batch), "result": (result, batch)}
    return map_problems(_draw, function, count, item_bytes=128 * count, **arguments)


def _draw(words: Array, index: Array, result: Any, function: Callable[..., Any], num_draws: int) -> Any:
    return function(variates.fold_in(variates.as_key(words), index), result, num_draws)


def map_points(function: Callable[..., Array], result: Any, angles: ArrayLike, point_bytes: int) -> Array:
    """``function(result, angles)`` for each problem, with ``angles`` one number or shaped (..., M)."""
    points = as_float("angles", angles)
    require_finite("angles", points)
    rows = points[None] if points.ndim == 0 else points
    arguments = {"fit": (result, np.shape(result.mean)), "angles": (rows, rows.shape[:-1])}
    values = map_problems(function, item_bytes=point_bytes * rows.shape[-1], **arguments)
    return values.reshape(values.shape[:-1]) if points.ndim == 0 else values
