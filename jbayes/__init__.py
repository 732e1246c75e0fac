"""Bayesian inference on JAX: exact where possible, thousands of vectorised chains elsewhere."""

from jbayes import (
    basis,
    circular,
    conjugate,
    diagnostics,
    errors,
    evidence,
    gp,
    markov,
    mcmc,
    plot,
    regression,
    validation,
)
from jbayes.models import Batch, Model, Target, flat, from_log_density, from_numpyro
from jbayes.planner import Plan, plan
from jbayes.sampling import Draws, sample
from jbayes.storage import load, save
from jbayes.validation import crosscheck

__all__ = [
    "Batch",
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
    "load",
    "markov",
    "mcmc",
    "plan",
    "plot",
    "regression",
    "sample",
    "save",
    "validation",
]
