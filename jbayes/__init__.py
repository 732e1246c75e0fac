"""Bayesian inference on JAX: exact where possible, thousands of vectorised chains elsewhere."""

from jbayes import basis, circular, conjugate, diagnostics, errors, markov, mcmc, regression, validation
from jbayes.models import Model, Target, flat, from_log_density, from_numpyro
from jbayes.planner import Plan, plan
from jbayes.sampling import Draws, sample
from jbayes.validation import crosscheck

__all__ = [
    "Draws",
    "Model",
    "Plan",
    "Target",
    "basis",
    "circular",
    "conjugate",
    "crosscheck",
    "diagnostics",
    "errors",
    "flat",
    "from_log_density",
    "from_numpyro",
    "markov",
    "mcmc",
    "plan",
    "regression",
    "sample",
    "validation",
]
