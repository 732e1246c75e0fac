"""Affine maps under which a posterior is roughly standard normal. They change NUTS's speed, never its target.

They act as a dense metric. They share no code with the adaptation of jbayes's own kernels, so that a posterior which
defeats that adaptation does not defeat its check too.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes._core.records import record

if TYPE_CHECKING:
    from jaxtyping import Float

# With more coordinates a full matrix costs more than most gradients, and a short run cannot estimate it.
_LARGEST_DENSE = 300
# Relative to the largest. A direction with less spread is taken for rounding.
_SMALLEST_SINGULAR_VALUE = 1e-10
# A point beyond this many median distances from the median would swamp the covariance.
_OUTLIER = 8


@record
class Whitening:
    """x = center + v · root, where ``root`` is a matrix or the diagonal of one."""

    center: Float[np.ndarray, " size"]
    root: Float[np.ndarray, "*size size"]

    def to_position(self, v: Any) -> Any:
        return self.center + (v @ self.root if self.root.ndim == 2 else v * self.root)

    def to_white(self, x: Float[np.ndarray, "count size"]) -> Float[np.ndarray, "count size"]:
        shifted = x - self.center
        return np.linalg.solve(self.root.T, shifted.T).T if self.root.ndim == 2 else shifted / self.root

    def position_gradient(self, white: Float[np.ndarray, "count size"]) -> Float[np.ndarray, "count size"]:
        """A gradient with respect to x, from that with respect to v."""
        return np.linalg.solve(self.root, white.T).T if self.root.ndim == 2 else white / self.root


def _scatter_power(rows: Float[np.ndarray, "count size"], power: float) -> Float[np.ndarray, "size size"] | None:
    """(rowsᵀ rows / count)^power, or None unless the rows span every direction.

    A symmetric root turns the axes least, so NUTS's diagonal mass matrix can still mend the scale of one variable.
    """
    if len(rows) < 2 * rows.shape[1] or not np.isfinite(rows).all():
        return None
    _, values, axes = np.linalg.svd(rows / np.sqrt(len(rows)), full_matrices=False)
    return axes.T * values ** (2 * power) @ axes if values[-1] > _SMALLEST_SINGULAR_VALUE * values[0] else None


def _outlier_weights(points: Float[np.ndarray, "count size"]) -> Float[np.ndarray, " count"]:
    """Factors that pull each point in to the outlier limit. Whole points shrink, which keeps linear relations."""
    distance = np.abs(points - np.median(points, axis=0))
    reach = _OUTLIER * np.median(distance, axis=0)
    return 1 / np.maximum(1, (distance / np.where(reach > 0, reach, np.inf)).max(1))


def fit_whitening(
    center: Float[np.ndarray, " size"],
    points: Float[np.ndarray, "count size"],
    gradients: Float[np.ndarray, "count size"] | None = None,
) -> Whitening:
    """From the covariance A of the points or, given the covariance B of the gradients there, from Σ with ΣBΣ = A.

    For a Gaussian density Σ is its covariance however badly the points cover it, so chains that have hardly moved still
    tell the scales. A coordinate that does not vary keeps scale 1.
    """
    dense, weights = len(center) <= _LARGEST_DENSE, _outlier_weights(points)

    def centered(rows: np.ndarray) -> np.ndarray:
        return weights[:, None] * (rows - weights**2 @ rows / (weights**2).sum())

    with np.errstate(all="ignore"):
        offsets = centered(points - points[0])
        scale = offsets.std(0)
        varies = np.isfinite(scale) & (scale > 1e-14 * np.abs(center))
        scale = np.where(varies, scale, 1)
        if dense and varies.all() and (root := _scatter_power(offsets / scale, 1 / 2)) is not None:
            root = root * scale
            if gradients is not None and (turn := _scatter_power(centered(gradients) @ root.T, -1 / 4)) is not None:
                root = turn @ root
            return Whitening(center, root)
        if gradients is not None:
            balanced = np.sqrt(scale / centered(gradients).std(0))
            scale = np.where(varies & np.isfinite(balanced), balanced, scale)
    return Whitening(center, np.diag(scale) if dense else scale)
