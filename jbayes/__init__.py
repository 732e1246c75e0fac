"""Bayesian inference on JAX: exact where possible, thousands of vectorised chains elsewhere."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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

_HOMES = {
    "models": ("Batch", "Model", "Target", "flat", "from_log_density", "from_numpyro"),
    "planner": ("Plan", "plan"),
    "sampling": ("Draws", "sample"),
    "storage": ("load", "save"),
    "validation": ("crosscheck",),
}


def __getattr__(name: str) -> Any:
    """A package is imported when it is first used, since all of them together take longer than a small fit."""
    for package, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"jbayes.{package}"), name)
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"jbayes.{name}"):
        return importlib.import_module(f"jbayes.{name}")
    raise AttributeError(f"module 'jbayes' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
