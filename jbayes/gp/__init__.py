"""Exact Gaussian process regression."""

from jbayes.gp._fit import Fit, fit
from jbayes.gp._kernels import Kernel, features, linear, matern, periodic, rbf
from jbayes.gp._saved import SAVED_TYPES

__all__ = ["Fit", "Kernel", "features", "fit", "linear", "matern", "periodic", "rbf"]
