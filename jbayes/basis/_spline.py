"""B-splines that continue as straight lines beyond their range."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._core.inputs import as_count, as_float, is_tracer, require, require_finite
from jbayes._core.precision import entry_point, tracing
from jbayes._core.records import record, static
from jbayes.basis._base import Basis
from jbayes.basis._family import Family, as_bounds, side_by_side
from jbayes.errors import DataError

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float

MAX_DEGREE = 10


@entry_point
def bspline(
    count: int | None = None, *, degree: int = 3, knots: ArrayLike | str = "uniform", bounds: ArrayLike | None = None
) -> Basis:
    """``count`` B-splines for each input column. They sum to 1, and beyond the range each follows its tangent.

    ``knots`` places the count - degree - 1 inner knots: ``"uniform"`` evenly over the range, ``"quantile"`` at even
    quantiles of the data. Or it lists them, in place of a count. A learned range is widened to hold listed knots.

    >>> jb.basis.bspline(3, degree=1).learn([0.0, 4.0])([1.0, 6.0])
    array([[ 0.5,  0.5,  0. ],
           [ 0. , -1. ,  2. ]])
    """
    degree = as_count("degree", degree, minimum=1)
    if degree > MAX_DEGREE:
        raise DataError(f"degree must be at most {MAX_DEGREE}, not {degree}. The number of splines is count.")
    low, high = as_bounds(bounds)
    if isinstance(knots, str):
        if knots not in ("uniform", "quantile"):
            raise DataError(f'knots must be "uniform", "quantile" or a list of numbers, not {knots!r}.')
        count = as_count(f"count (for degree {degree})", count, minimum=degree + 1)
        return Spline(low, high, None, None, count, degree, knots == "quantile")
    if count is not None:
        raise DataError("bspline needs either a count or a list of knots, and not both.")
    inner = _as_knots(knots, low, high)
    return Spline(low, high, None, inner[:, None], len(inner) + degree + 1, degree, False)


def _as_knots(knots: ArrayLike, low: Any, high: Any) -> Array:
    inner = as_float("knots", knots)
    if inner.ndim != 1:
        raise DataError(f"knots must be a list of numbers, not of shape {inner.shape}. Use .on(...) for each column.")
    require_finite("knots", inner)
    if not is_tracer(inner):
        require("knots", inner, np.diff(inner, prepend=-np.inf) >= 0, "knots must be in increasing order.")
    if low is not None and not tracing():
        require("knots", inner, (inner >= np.max(low)) & (inner <= np.min(high)), "knots must lie within bounds.")
    return inner


@record
class Spline(Family):
    knots: Any
    count: int = static()
    degree: int = static()
    quantile: bool = static()

    def _count(self, num_inputs: int) -> int:
        return self.count * num_inputs

    def _names(self, columns: tuple[str, ...]) -> Iterable[str]:
        return [f"bspline({column})[{index}]" for column in columns for index in range(self.count)]

    def _learn(self, x: Array, weights: Array) -> Basis:
        if self.knots is None or self.low is not None:
            return super()._learn(x, weights)
        knots = jnp.broadcast_to(self.knots, (len(self.knots), x.shape[1]))
        return super()._learn(jnp.concatenate([x, knots]), jnp.concatenate([weights, jnp.ones_like(knots[:, 0])]))

    def _defaults(self, x: Array, weights: Array) -> dict[str, Array]:
        intervals = self.count - self.degree
        fractions = jnp.arange(1, intervals, dtype=x.dtype) / intervals
        if self.quantile:
            quantiles = jax.vmap(_quantiles, (1, None, None), 1)(x, weights, fractions)
            return {"knots": jnp.clip(quantiles, self.low, self.high)}
        return {"knots": self.low + fractions[:, None] * self._span()}

    def _evaluate(self, x: Array) -> Array:
        end = jnp.where(self.high > self.low, self.high, self.low + self._span())
        # Tuning may move knots past each other, or out of the range.
        inner = jnp.sort(jnp.clip(self.knots, self.low, end), axis=0)
        repeats = (self.degree + 1, 1)
        knots = jnp.concatenate([jnp.tile(self.low, repeats), inner, jnp.tile(end, repeats)]).T
        nearest = jnp.where(x < self.low, self.low, jnp.where(x > end, end, x))
        values, change = jax.jvp(lambda at: _cox_de_boor(at, knots, self.degree), (nearest,), (x - nearest,))
        return side_by_side(values + change)

    def __repr__(self) -> str:
        knots = "quantile" if self.quantile and self.knots is None else self.knots
        return self._describe("bspline", self.count, degree=self.degree, knots=knots)


def _quantiles(x: Float[Array, " n"], weights: Float[Array, " n"], fractions: Float[Array, " k"]) -> Float[Array, " k"]:
    """The least values with at least these fractions of the weight at or below them."""
    order = jnp.argsort(x)
    below = jnp.cumsum(weights[order])
    # The slack keeps rounding from deciding an exact tie.
    wanted = fractions * below[-1] * (1 - 16 * jnp.finfo(x.dtype).eps)
    return x[order[jnp.searchsorted(below, wanted)]]


def _cox_de_boor(x: Float[Array, "n d"], knots: Float[Array, "d t"], degree: int) -> Float[Array, "n d m"]:
    """Bᵢₖ = ωᵢₖ Bᵢ,ₖ₋₁ + (1 - ωᵢ₊₁,ₖ) Bᵢ₊₁,ₖ₋₁ with ωᵢₖ = (x - tᵢ) / (tᵢ₊ₖ - tᵢ), for x within the knots."""
    x, start, stop, end = x[:, :, None], knots[:, :-1], knots[:, 1:], knots[:, -1:]
    values = ((start <= x) & ((x < stop) | ((start < end) & (stop == end)))).astype(x.dtype)
    for k in range(1, degree + 1):
        length = knots[:, k:] - knots[:, :-k]
        rising = values * (x - knots[:, :-k]) / jnp.where(length > 0, length, 1)
        values = rising[..., :-1] + (values - rising)[..., 1:]
    return values
