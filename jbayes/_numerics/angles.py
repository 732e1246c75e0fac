"""Arithmetic on angles."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import jax.numpy as jnp

if TYPE_CHECKING:
    from jaxtyping import Array


def wrap(angle: Array) -> Array:
    """The same direction in [-π, π]."""
    return jnp.clip(angle - math.tau * jnp.round(angle / math.tau), -math.pi, math.pi)
