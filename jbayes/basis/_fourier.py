"""Sines and cosines."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import lax

from jbayes._core.inputs import as_count, as_positive
from jbayes._core.precision import entry_point
from jbayes._core.records import record, static
from jbayes.basis._base import Basis
from jbayes.basis._family import Family, as_bounds, as_per_column, side_by_side

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike


@entry_point
def fourier(
    harmonics: int,
    *,
    period: ArrayLike | None = None,
    origin: ArrayLike | None = None,
    bounds: ArrayLike | None = None,
) -> Basis:
    """sin 2πkt and cos 2πkt for k = 1, ..., harmonics and each input column, with t = (x - origin) / period.

    By default the origin is the low end of the range and the period is its length, so the curve takes one value at
    both ends. With a given period, no point counts as outside.

    >>> jb.basis.fourier(1, period=24.0, origin=0.0)([2.0, 28.0]).round(3)
    array([[0.5  , 0.866],
           [0.866, 0.5  ]])
    """
    return Fourier(
        *as_bounds(bounds),
        num_inputs=None,
        period=as_per_column("period", period, as_positive),
        origin=as_per_column("origin", origin),
        harmonics=as_count("harmonics", harmonics, minimum=1),
        periodic=period is not None,
    )


@record
class Fourier(Family):
    period: Any
    origin: Any
    harmonics: int = static()
    periodic: bool = static()

    _per_column = ("period", "origin")

    def _count(self, num_inputs: int) -> int:
        return 2 * self.harmonics * num_inputs

    def _names(self, columns: tuple[str, ...]) -> Iterable[str]:
        orders = range(1, self.harmonics + 1)
        return [f"{wave}{k}({column})" for column in columns for k in orders for wave in ("sin", "cos")]

    def _defaults(self, x: Array, weights: Array) -> dict[str, Array]:
        return {"period": self._span(), "origin": self.low}

    def _evaluate(self, x: Array) -> Array:
        cycles = jnp.mod(x - self.origin, self.period) / self.period
        turns = cycles[:, :, None] * jnp.arange(1, self.harmonics + 1, dtype=x.dtype)
        return side_by_side(jnp.stack([_sine_of_turns(turns), _sine_of_turns(turns + 0.25)], axis=-1))

    def _outside(self, x: Array) -> Array:
        return jnp.zeros(len(x), bool) if self.periodic else super()._outside(x)

    def __repr__(self) -> str:
        return self._describe("fourier", self.harmonics, period=self.period, origin=self.origin)


def _sine_of_turns(turns: Array) -> Array:
    """sin 2πt, and exactly 0 where t is a multiple of ½ but for rounding.

    The sixth sine of monthly data is 0 in every row. Standardising would blow its rounding errors up into a feature.
    """
    halves = jnp.round(2 * turns)
    rest = turns - halves / 2
    noise = jnp.abs(rest) < jnp.finfo(turns.dtype).eps ** 0.75
    rest = rest - jnp.where(noise, lax.stop_gradient(rest), 0)
    return (1 - 2 * jnp.mod(halves, 2)) * jnp.sin(2 * math.pi * rest)
