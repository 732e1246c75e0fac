"""The caller's units for angles, and the sufficient statistics of a set of them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._core.angles import wrap
from jbayes._core.inputs import as_float, as_positive, as_weights, describe_indices, is_tracer, require_finite, warn
from jbayes._core.records import format_table, record, static
from jbayes.errors import DataError, FitWarning

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float


@record
class Circle:
    """Units in which a turn is ``period``. Directions are reported around 0 if ``signed``, else from 0 up."""

    period: Float[Array, "*batch"]
    signed: bool = static()

    def radians(self, angles: Array) -> Array:
        """The same directions in [-π, π]."""
        return wrap(jnp.fmod(angles, self.period) * (math.tau / self.period))

    def length(self, radians: Array) -> Array:
        """An arc in these units."""
        return radians * (self.period / math.tau)

    def direction(self, radians: Array) -> Array:
        """A direction in these units."""
        value = self.length(wrap(radians))
        if self.signed:
            return value
        # The mean of 23:00 and 1:00 is 0, even if rounding puts it just below.
        slack = 4 * jnp.finfo(value.dtype).eps * self.period
        return jnp.where(value < -slack, value + self.period, value - lax.stop_gradient(jnp.minimum(value, 0)))

    def log_jacobian(self) -> Array:
        """What a log density per radian gains when it is per unit."""
        return jnp.log(math.tau / self.period)


@record
class Resultant:
    """The sum of the weighted unit vectors: its direction, its length nR, and the deficit n(1 - R).

    The deficit is kept apart, because a subtraction would lose it when the angles lie close together.
    """

    direction: Float[Array, ""]
    length: Float[Array, ""]
    deficit: Float[Array, ""]

    @property
    def count(self) -> Array:
        return self.length + self.deficit

    def plus(self, direction: Array, length: Array | float) -> Resultant:
        """Add a vector. Lengths a and b at an angle δ give c, with a + b - c = 4ab sin²(δ/2) / (a + b + c)."""
        delta = direction - self.direction
        turn, total = polar(self.length + length * jnp.cos(delta), length * jnp.sin(delta))
        sides = self.length + length + total
        lost = 4 * length * jnp.sin(delta / 2) ** 2 * (self.length / jnp.where(sides > 0, sides, 1))
        return Resultant(self.direction + turn, total, self.deficit + lost)


def polar(x: Array, y: Array) -> tuple[Array, Array]:
    """The direction and length of a vector, with no overflow, and both 0 with finite derivatives at the origin."""
    size = lax.stop_gradient(jnp.abs(x) + jnp.abs(y))
    unit = jnp.where(size == 0, 1, size)
    x, y = jnp.where(size == 0, 1, x / unit), y / unit
    return jnp.arctan2(y, x), size * jnp.sqrt(x * x + y * y)


def resultant(angles: Float[Array, " n"], weights: Float[Array, " n"] | None, circle: Circle) -> Resultant:
    """Σ wₙ exp(iθₙ), with the deficit as Σ 2wₙ sin²((θₙ - θ̄)/2). A length that is only rounding becomes 0."""
    if len(angles) == 0:
        return Resultant(*jnp.zeros(3, angles.dtype))
    weights = jnp.ones_like(angles) if weights is None else jnp.where(weights >= 0, weights, jnp.nan)
    # Measured from one of themselves, equal angles are exactly 0.
    angles = jnp.where((weights == 0) & ~jnp.isfinite(angles), 0, angles)
    origin = angles[jnp.argmax(weights)]
    offsets = circle.radians(angles - origin)
    turn, length = polar((weights * jnp.cos(offsets)).sum(), (weights * jnp.sin(offsets)).sum())
    deficit = (2 * weights * jnp.sin((offsets - turn) / 2) ** 2).sum()
    balanced = length <= 8 * jnp.finfo(angles.dtype).eps * deficit
    return Resultant(jnp.where(balanced, 0, circle.radians(origin) + turn), jnp.where(balanced, 0, length), deficit)


def as_problems(angles: ArrayLike, weights: ArrayLike | None, period: ArrayLike | None) -> dict[str, Any]:
    """The checked arguments of :func:`resultant`, each with its batch shape."""
    values = as_float("angles", angles)
    if values.ndim == 0:
        raise DataError("angles must be shaped (..., N), not a single number. Wrap it in a list.")
    repeats = None if weights is None else as_weights(weights, values.shape[-1], "angle")
    if values.ndim == 1:
        require_finite("angles", values)
    if period is None and not is_tracer(values) and _look_like_another_unit(values):
        warn(
            "The angles are taken as radians, but they are whole or half numbers that reach beyond 2π. Give "
            "period=360 for degrees, period=24 for hours, or period=2 * np.pi if they are radians.",
            FitWarning,
        )
    circle = Circle(as_positive("period", math.tau if period is None else period), signed=period is None)
    return {
        "angles": (values, values.shape[:-1]),
        "weights": (repeats, () if repeats is None else repeats.shape[:-1]),
        "period": (circle, circle.period.shape),
    }


def _look_like_another_unit(angles: np.ndarray) -> bool:
    sample = angles.flat[:1000]
    sample = sample[np.isfinite(sample)]
    return bool((np.abs(sample) > 7).any() and (sample % 0.5 == 0).all())


def flag(where: Any, message: str, category: type[Warning] = FitWarning, fatal: bool = False) -> None:
    """Warn of the problems ``where`` is true. If ``fatal`` they have no result, which for a lone one is an error."""
    flags = np.asarray(where)
    if not flags.any():
        return
    if flags.ndim:
        warn(f"At index {describe_indices(flags)}{', whose result is NaN' if fatal else ''}: {message}", category)
    elif fatal:
        raise DataError(message)
    else:
        warn(message, category)


def flag_not_finite(count: Any) -> Any:
    """Warn of the problems of a batch whose angles made their count NaN, and say which they are."""
    spoilt = np.isnan(count)
    flag(spoilt, "Some angles are NaN or infinite. Drop or fill them.", fatal=True)
    return spoilt


def format_problems(result: Any, fields: tuple[str, ...]) -> str:
    """A table of these fields, with one row per problem of a batch."""
    columns = [getattr(result, field) for field in fields]
    if not isinstance(columns[0], np.ndarray | np.generic):
        return f"{type(result).__name__}(shape={getattr(columns[0], 'shape', None)})"
    if columns[0].ndim == 0:
        return format_table(["von Mises", "value"], zip(fields, columns, strict=True))
    rows = zip(range(columns[0].size), *map(np.ravel, columns), strict=True)
    return format_table(["problem", *fields], rows, limit=10)
