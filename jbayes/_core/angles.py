"""Arithmetic on angles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Array


def wrap(angle: Array) -> Array:
    """The same direction in [-π, π]."""
    return jnp.clip(angle - math.tau * jnp.round(angle / math.tau), -math.pi, math.pi)


def wrap_where(angles: Sequence[bool], vector: Array) -> Array:
    """Wrap the entries along the first axis that ``angles`` marks."""
    if not any(angles):
        return vector
    return jnp.where(np.reshape(angles, (-1,) + (1,) * (vector.ndim - 1)), wrap(vector), vector)
