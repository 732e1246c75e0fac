"""Signs that a fitted curve is not to be trusted, whatever its evidence."""

from __future__ import annotations

import math

import numpy as np

from jbayes._core.inputs import warn
from jbayes.errors import ModelCheckWarning

# Residuals are read from this many leading rows.
CHECKED_ROWS = 4096
# A lag-1 correlation counts from this size on, if it is this many standard errors.
_CORRELATED, _SIGNIFICANT = 0.3, 4.5
# Points count as far out beyond this share of the training range.
FAR = 0.1


def warn_if_correlated(residuals: np.ndarray, noise_variance: float) -> None:
    """``residuals`` are in the order of the rows. Those far below the assumed noise do no harm."""
    if not (len(residuals) and noise_variance > 0):
        return
    scaled = (residuals - residuals.sum() / len(residuals)) / math.sqrt(noise_variance)
    if not (squares := scaled @ scaled) > len(scaled) / 4:
        return
    correlation = scaled[1:] @ scaled[:-1] / squares
    if correlation > max(_CORRELATED, _SIGNIFICANT / math.sqrt(len(scaled))):
        warn(
            f"The residuals of neighbouring rows are correlated: {correlation:.2f} at lag 1. The model takes them as "
            "independent, so its bands are too narrow and its evidence misleads. Model what is missing, with a richer "
            "basis or a Gaussian process.",
            ModelCheckWarning,
        )


def warn_if_far(far: np.ndarray) -> None:
    if count := np.count_nonzero(far):
        warn(
            f"{count:,} of {far.size:,} points lie beyond the training range by over {FAR:.0%} of its length. No data "
            "check the model there, and the bands hold only if its form does.",
            ModelCheckWarning,
        )
