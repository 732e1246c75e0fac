"""One shape, repeated at several centres: Gaussian bumps, and sigmoid and tanh steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jbayes._core.inputs import as_count, as_float, as_positive, require_finite
from jbayes._core.precision import entry_point
from jbayes._core.records import record, static
from jbayes.basis._base import Basis
from jbayes.basis._family import Family, as_bounds, as_per_column, side_by_side
from jbayes.errors import DataError

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike

_SHAPES: dict[str, Callable[[Array], Array]] = {
    "gaussian": lambda z: jnp.exp(-z * z / 2),
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
}


@entry_point
def gaussian(
    count: int | None = None,
    *,
    centers: ArrayLike | None = None,
    width: ArrayLike | None = None,
    bounds: ArrayLike | None = None,
) -> Basis:
    """``count`` bumps exp(-z²/2) for each input column, with z = (x - center) / width.

    By default the centres are evenly spaced from one end of the range to the other, and the width is their spacing.
    ``centers`` shaped (M,) serve every column. Shaped (M, D), they are points, and give M radial bumps exp(-‖z‖²/2).

    >>> jb.basis.gaussian(3)([0.0, 2.0]).round(3)
    array([[1.   , 0.607, 0.135],
           [0.135, 0.607, 1.   ]])
    """
    return _local("gaussian", count, centers, width, bounds)


@entry_point
def sigmoid(
    count: int | None = None,
    *,
    centers: ArrayLike | None = None,
    width: ArrayLike | None = None,
    bounds: ArrayLike | None = None,
) -> Basis:
    """``count`` steps 1 / (1 + exp(-z)) for each input column, placed as in :func:`gaussian`.

    >>> jb.basis.sigmoid(centers=[0.0], width=1.0)([0.0, 2.0]).round(3)
    array([[0.5  ],
           [0.881]])
    """
    return _local("sigmoid", count, centers, width, bounds)


@entry_point
def tanh(
    count: int | None = None,
    *,
    centers: ArrayLike | None = None,
    width: ArrayLike | None = None,
    bounds: ArrayLike | None = None,
) -> Basis:
    """``count`` steps tanh z for each input column, placed as in :func:`gaussian`.

    >>> jb.basis.tanh(2)([0.0, 1.0]).round(3)
    array([[ 0.   , -0.762],
           [ 0.762,  0.   ]])
    """
    return _local("tanh", count, centers, width, bounds)


def _local(shape: str, count: int | None, centers: Any, width: Any, bounds: Any) -> Basis:
    if (count is None) == (centers is None):
        raise DataError(f"{shape} needs either a count or centers, and not both.")
    if centers is not None:
        centers = as_float("centers", centers)
        require_finite("centers", centers)
        if centers.ndim != 1 and (centers.ndim != 2 or shape != "gaussian"):
            raise DataError(f"centers must be shaped (M,), or (M, D) for gaussian, not {centers.shape}.")
        count = len(centers)
    return Local(
        *as_bounds(bounds),
        num_inputs=None,
        centers=centers[:, None] if centers is not None and centers.ndim == 1 else centers,
        width=as_per_column("width", width, as_positive),
        shape=shape,
        count=as_count("count", count, minimum=1),
        radial=centers is not None and centers.ndim == 2,
    )


@record
class Local(Family):
    centers: Any
    width: Any
    shape: str = static()
    count: int = static()
    radial: bool = static()

    _per_column = ("width",)

    def _count(self, num_inputs: int) -> int:
        if self.radial and self.centers.shape[-1] != num_inputs:
            raise DataError(
                f"centers has {self.centers.shape[-1]} column(s), but the basis gets {num_inputs}. Make them equal."
            )
        return self.count if self.radial else self.count * num_inputs

    def _names(self, columns: tuple[str, ...]) -> Iterable[str]:
        arguments = [",".join(columns)] if self.radial else columns
        return [f"{self.shape}({argument})[{index}]" for argument in arguments for index in range(self.count)]

    def _defaults(self, x: Array, weights: Array) -> dict[str, Array]:
        fractions = jnp.linspace(0, 1, self.count, dtype=x.dtype) if self.count > 1 else jnp.full(1, 0.5, x.dtype)
        even = self.low + fractions[:, None] * (self.high - self.low)
        extent = jnp.ptp(even if self.centers is None else self.centers, axis=0)
        # M points in D dimensions are about as far apart as on a grid with M^(1/D) to a side.
        per_side = self.count ** (1 / x.shape[1]) if self.radial else self.count
        return {"centers": even, "width": jnp.where(extent > 0, extent, self._span()) / max(per_side - 1, 1)}

    def _evaluate(self, x: Array) -> Array:
        z = (x[:, :, None] - self.centers.T) / jnp.reshape(self.width, (-1, 1))
        return jnp.exp(-(z * z).sum(1) / 2) if self.radial else side_by_side(_SHAPES[self.shape](z))

    def __repr__(self) -> str:
        return self._describe(self.shape, self.count, centers=self.centers, width=self.width)
