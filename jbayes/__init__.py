"""Bayesian inference on JAX: exact where possible, thousands of vectorised chains elsewhere."""

from jbayes import basis, errors

__all__ = ["basis", "errors"]
