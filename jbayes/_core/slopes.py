"""A value from one formula with the derivatives of another."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax

if TYPE_CHECKING:
    from jaxtyping import Array


@jax.custom_jvp
def with_slope(value: Array, formula: Array) -> Array:
    """``value``, with the derivatives of ``formula``, which is a slower or less accurate way to the same number."""
    return value


@with_slope.defjvp
def _slope(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return with_slope(*primals), tangents[1]
