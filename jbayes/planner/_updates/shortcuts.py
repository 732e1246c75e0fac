"""What the data sets of a batch try before the plan: independent draws, or proposals about their modes.

A shortcut's block prints as "Each data set ``update``. Where ``reason``, it gets:", above the sweep.
"""

from __future__ import annotations

import numpy as np

from jbayes._core.precision import float_dtype, tracing
from jbayes.mcmc import Kernel, LaplaceIndependence, Schedule, gradient_fault, stepwise
from jbayes.models import Target
from jbayes.planner._analysis.graph import graph_of
from jbayes.planner._analysis.nodes import Unproved
from jbayes.planner._updates.base import Block
from jbayes.planner._updates.guard import failures
from jbayes.planner._updates.independent import SemiConjugate, semi_conjugate

# In more dimensions, too few proposals are accepted.
_MOST_DIMENSIONS = 16


def is_exact(shortcut: Kernel | None) -> bool:
    """Whether its draws are independent, so that there is no chain to converge."""
    return isinstance(shortcut, SemiConjugate)


def independent_draws(target: Target, sweep: Schedule) -> Block | None:
    if tracing() or float_dtype() != np.float64:
        return None
    try:
        update = semi_conjugate(graph_of(target))
    except Unproved:
        return None
    return None if failures(target, [update]) else Block.of(update)


def proposals_about_the_mode(target: Target, sweep: Schedule) -> Block | None:
    """A sweep on sufficient statistics is cheaper still, since a proposal must read every row."""
    latent = [target.variables[name] for name in target.latent]
    if any(variable.unconstrained_size is None or variable.circular for variable in latent):
        return None
    size = target.unconstrained.size
    summarized = sweep.work is not None and sweep.work <= size * (size + 8) // 4 + size
    if summarized or not 0 < size <= _MOST_DIMENSIONS:
        return None
    if any(term.has_kink for term in graph_of(target).terms.values()) or gradient_fault(target) or stepwise(target):
        return None
    description = "first tries independence proposals about its mode, since the model is small and smooth"
    return Block(target.latent, LaplaceIndependence(), description, "they do not cover the posterior")
