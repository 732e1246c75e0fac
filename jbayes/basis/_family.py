"""What the families of basis functions share: a range for each input column, and parameters given per column."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import jax.numpy as jnp
import numpy as np

from jbayes._core.inputs import as_float, require, require_finite
from jbayes._core.records import record, static
from jbayes.basis._base import Basis
from jbayes.errors import DataError

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float


@record
class Family(Basis):
    """A basis that is not made of other bases. A parameter that is still to be learned is ``None``.

    A family supplies ``_count``, ``_names`` and ``_evaluate``, and ``_defaults`` if it learns more than the range.
    """

    low: Any
    high: Any
    num_inputs: int | None = static()

    # The parameters that hold one number for each input column.
    _per_column: ClassVar[tuple[str, ...]] = ()

    @property
    def learned(self) -> bool:
        return self.num_inputs is not None

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.low)[:-1]

    def _span(self) -> Float[Array, " d"]:
        return nonzero_length(self.high - self.low, self.low)

    def _count(self, num_inputs: int) -> int:
        raise NotImplementedError

    def _defaults(self, x: Float[Array, "n d"], weights: Float[Array, " n"]) -> dict[str, Array]:
        """The values that parameters take if they were not given. The range is known by now."""
        return {}

    def _size(self, num_inputs: int) -> int:
        if self.learned and num_inputs != self.num_inputs:
            raise DataError(
                f"The basis learned from {self.num_inputs} input column(s), but now gets {num_inputs}. "
                "Give the same columns, with x shaped (N, D)."
            )
        for name in ("low", "high", *self._per_column):
            shape = np.shape(getattr(self, name))[-1:]
            if shape not in ((), (1,), (num_inputs,)):
                raise DataError(
                    f"{'bounds' if name in ('low', 'high') else name} has {shape[0]} values, but the basis gets "
                    f"{num_inputs} input column(s). Give one number, or one per column."
                )
        return self._count(num_inputs)

    def _learn(self, x: Array, weights: Array) -> Basis:
        # A row of weight 0 becomes a copy of a row that counts, so that not even a NaN in it has an effect.
        x = jnp.where(weights[:, None] > 0, x, x[jnp.argmax(weights)])
        ranged = self._filled({"low": x.min(0), "high": x.max(0)})
        return dataclasses.replace(ranged._filled(ranged._defaults(x, weights)), num_inputs=x.shape[1])

    def _filled(self, defaults: dict[str, Array]) -> Family:
        values: dict[str, Any] = {}
        for name, default in defaults.items():
            given = getattr(self, name)
            values[name] = default if given is None else jnp.broadcast_to(given, default.shape).astype(default.dtype)
        return dataclasses.replace(self, **values)

    def _outside(self, x: Array) -> Array:
        return ((x < self.low) | (x > self.high)).any(1)

    def _describe(self, factory: str, first: Any = "", **options: Any) -> str:
        """Something like the call that makes this basis, without the options that are off."""
        if self.low is not None:
            options["bounds"] = (self.low, self.high)
        shown = [f"{name}={brief(value)}" for name, value in options.items() if not (value is None or value is False)]
        return f"{factory}({', '.join(filter(None, [str(first), *shown]))})"


def brief(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(brief, value))})"
    if isinstance(value, np.ndarray | np.floating) and value.size <= 4:
        numbers = ", ".join(f"{number:.5g}" for number in value.flat)
        return numbers if value.size == 1 else f"[{numbers}]"
    return f"<array {value.shape}>" if hasattr(value, "shape") else repr(value)


def nonzero_length(length: Array, position: Array) -> Array:
    """``length``, or for a constant column, which has none, the size of its value, or else 1."""
    return jnp.where(length > 0, length, jnp.where(position == 0, 1, jnp.abs(position)))


def side_by_side(features: Float[Array, "n d k"]) -> Float[Array, "n m"]:
    """The features of the first input column, then those of the second, and so on."""
    return features.reshape(len(features), math.prod(features.shape[1:]))


def as_per_column(name: str, value: ArrayLike | None, convert: Callable[[str, Any], Any] = as_float) -> Any:
    """``None``, one finite number, or one for each input column."""
    if value is None:
        return None
    array = convert(name, value)
    require_finite(name, array)
    if array.ndim > 1:
        raise DataError(f"{name} must be one number or one per input column, not an array of shape {array.shape}.")
    return array


def as_bounds(bounds: Any) -> tuple[Any, Any]:
    """The lower and upper ends of a range that the user may have given."""
    if bounds is None:
        return None, None
    ends = as_float("bounds", bounds)
    if ends.ndim not in (1, 2) or len(ends) != 2:
        raise DataError(f"bounds must be (low, high), each one number or one per column, not of shape {ends.shape}.")
    require_finite("bounds", ends)
    require("bounds' high - low", ends[1] - ends[0], ends[1] > ends[0], "low must be below high.")
    return ends[0], ends[1]
