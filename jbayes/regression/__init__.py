"""Linear models on basis functions."""

from jbayes.regression._fit import Fit, fit
from jbayes.regression._integrate import IntegratedFit, integrate
from jbayes.regression._point import lad, least_squares, map_estimate
from jbayes.regression._sample import sample, target

__all__ = ["Fit", "IntegratedFit", "fit", "integrate", "lad", "least_squares", "map_estimate", "sample", "target"]
