"""Figures. Each function draws on the matplotlib axes ``ax``, or on new ones, and returns them.

Names and labels are shown as they are, never as mathematics.
"""

from jbayes.plot._axes import grid, literal
from jbayes.plot._chains import calibration, crosscheck, transitions
from jbayes.plot._curves import bands, basis, curves, equivalent_kernel, fit
from jbayes.plot._distributions import rose, update
from jbayes.plot._formulas import effects, groups, predictive_check
from jbayes.plot._models import bias_variance, evidence_surface, evidences, path

__all__ = [
    "basis",
    "bias_variance",
    "calibration",
    "crosscheck",
    "curves",
    "effects",
    "equivalent_kernel",
    "evidence_surface",
    "evidences",
    "fit",
    "groups",
    "path",
    "predictive_check",
    "rose",
    "transitions",
    "update",
]
