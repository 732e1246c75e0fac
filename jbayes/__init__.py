"""Bayesian inference on JAX: exact where possible, thousands of vectorised chains elsewhere."""

from jbayes import basis, circular, conjugate, diagnostics, errors, evidence, gp, markov, mcmc, regression, validation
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
    "evidence",
    "flat",
    "from_log_density",
    "from_numpyro",
    "gp",
    "markov",
    "mcmc",
    "plan",
    "regression",
    "sample",
    "validation",
]
