"""Bayesian inference on JAX: exact where possible, thousands of vectorised chains elsewhere."""

from jbayes import basis, errors
from jbayes.models import Model, Target, flat, from_log_density

__all__ = ["Model", "Target", "basis", "errors", "flat", "from_log_density"]
