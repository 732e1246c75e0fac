"""Convergence diagnostics and Monte Carlo errors of arrays shaped (chain, draw, ...)."""

from jbayes.diagnostics._check import Convergence, check
from jbayes.diagnostics._statistics import ess_bulk, ess_tail, mcse_mean, mcse_quantile, mcse_sd, nested_rhat, rhat
from jbayes.diagnostics._summary import summary

__all__ = [
    "Convergence",
    "check",
    "ess_bulk",
    "ess_tail",
    "mcse_mean",
    "mcse_quantile",
    "mcse_sd",
    "nested_rhat",
    "rhat",
    "summary",
]
