"""Marginal likelihoods: computing, optimising and comparing them, and checking the model that wins."""

from jbayes.evidence._compare import Comparison, Sensitivity, compare, sensitivity
from jbayes.evidence._compute import compute
from jbayes.evidence._holdout import PredictiveCheck, check_forecast, check_holdout
from jbayes.evidence._optimize import Optimum, optimize
from jbayes.evidence._saved import SAVED_TYPES
from jbayes.results import Evidence

__all__ = [
    "Comparison",
    "Evidence",
    "Optimum",
    "PredictiveCheck",
    "Sensitivity",
    "check_forecast",
    "check_holdout",
    "compare",
    "compute",
    "optimize",
    "sensitivity",
]
