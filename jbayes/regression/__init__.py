"""Linear models on basis functions."""

from jbayes.regression._candidates import compare_bases
from jbayes.regression._fit import Fit, fit
from jbayes.regression._hierarchy import DEFAULT_DF, Noise, Prior, batch_of_regressions, checked_family, scale_of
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
from jbayes.regression._problem import as_problem, column_scales, labels_of, new_design, widened
from jbayes.regression._sample import sample, target
from jbayes.regression._sampled import sampled
from jbayes.regression._saved import SAVED_TYPES
from jbayes.regression._select import Selection, select
from jbayes.regression._set_priors import FAMILIES, Marginal, set_coefficients, with_set_priors
from jbayes.regression._spread import draw_curves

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
