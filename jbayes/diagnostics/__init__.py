"""Convergence diagnostics and Monte Carlo errors of arrays shaped (chain, draw, ...)."""

from jbayes.diagnostics._check import Convergence, Mixing, check, check_each, explained
from jbayes.diagnostics._components import Components, mean_direction, unwrap
from jbayes.diagnostics._ess import MIN_ESS, ess_of_draws, has_ess, is_short
from jbayes.diagnostics._rhat import draws_to_pass
from jbayes.diagnostics._running import POWERS, Running, block_of, from_sums, num_blocks
from jbayes.diagnostics._saved import SAVED_TYPES
from jbayes.diagnostics._statistics import ess_bulk, ess_tail, mcse_mean, mcse_quantile, mcse_sd, nested_rhat, rhat
from jbayes.diagnostics._summary import COLUMNS, row_labels, summary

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
