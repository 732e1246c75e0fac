"""Directions and times of day: the von Mises fit to angles, and its posterior."""

from jbayes.circular._fit import Fit, fit
from jbayes.circular._posterior import Posterior, posterior
from jbayes.circular._saved import SAVED_TYPES

__all__ = ["Fit", "Posterior", "fit", "posterior"]
