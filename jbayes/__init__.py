"""Bayesian inference on JAX: exact where possible, thousands of vectorised chains elsewhere."""

from jbayes import basis, diagnostics, errors, markov
from jbayes.models import Model, Target, flat, from_log_density

__all__ = ["Model", "Target", "basis", "diagnostics", "errors", "flat", "from_log_density", "markov"]
