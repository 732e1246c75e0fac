"""Linear models on basis functions."""

from jbayes.regression._candidates import compare_bases
from jbayes.regression._fit import Fit, fit
from jbayes.regression._insight import (
    Stream,
    bias_variance,
    bootstrap_bias_variance,
    equivalent_kernel,
    evidence_parts,
    leave_one_out,
    smoother_matrix,
    stream,
)
from jbayes.regression._integrate import IntegratedFit, integrate
from jbayes.regression._point import lad, least_squares, map_estimate
from jbayes.regression._sample import sample, target
from jbayes.regression._select import Selection, select

__all__ = [
    "Fit",
    "IntegratedFit",
    "Selection",
    "Stream",
    "bias_variance",
    "bootstrap_bias_variance",
    "compare_bases",
    "equivalent_kernel",
    "evidence_parts",
    "fit",
    "integrate",
    "lad",
    "least_squares",
    "leave_one_out",
    "map_estimate",
    "sample",
    "select",
    "smoother_matrix",
    "stream",
    "target",
]
