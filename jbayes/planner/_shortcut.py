"""What the data sets of a batch try before the plan: independent draws, or proposals about their modes."""

from __future__ import annotations

import weakref

import numpy as np
import numpyro.distributions as dist

from jbayes._core.precision import float_dtype, tracing
from jbayes.mcmc import Kernel, LaplaceIndependence, Schedule, gradient_fault, stepwise
from jbayes.models import Target
from jbayes.planner._analysis.graph import Graph, graph_of
from jbayes.planner._guard import failures
from jbayes.planner._updates.base import Block, Unproved
from jbayes.planner._updates.independent import SemiConjugate, semi_conjugate

KINKED = (dist.Laplace, dist.AsymmetricLaplace)
# In more dimensions, too few proposals are accepted.
_MOST_DIMENSIONS = 16
_exact: weakref.WeakKeyDictionary[Graph, SemiConjugate | None] = weakref.WeakKeyDictionary()


def shortcut_for(target: Target, sweep: Schedule) -> Kernel | None:
    return _exact_kernel(target) or (LaplaceIndependence() if _suits_proposals(target, sweep) else None)


def is_exact(shortcut: Kernel | None) -> bool:
    """Whether its draws are independent, so that there is no chain to converge."""
    return isinstance(shortcut, SemiConjugate)


def describe(shortcut: Kernel | None) -> str:
    if isinstance(shortcut, SemiConjugate):
        return (
            f"Each data set gets exact, independent draws: of {shortcut.scale.name} with the rest integrated out, and "
            "then of the rest. Where rounding or very long tails forbid that, it gets:"
        )
    return (
        "Each data set first tries independence proposals about its mode, since the model is small and smooth. Where "
        "they do not cover the posterior, it gets:"
    ) * (shortcut is not None)


def _exact_kernel(target: Target) -> SemiConjugate | None:
    if tracing() or float_dtype() != np.float64:
        return None
    if (graph := graph_of(target)) not in _exact:
        try:
            kernel = semi_conjugate(graph)
        except Unproved:
            _exact[graph] = None
        else:
            summarized = kernel.summarized(lambda source: source.summarize(target.data))
            _exact[graph] = None if failures(target, [Block(graph.latent, kernel, "", "")], [summarized]) else kernel
    return _exact[graph]


def _suits_proposals(target: Target, sweep: Schedule) -> bool:
    """A sweep on sufficient statistics is cheaper still, since a proposal must read every row."""
    latent = [target.variables[name] for name in target.latent]
    if any(variable.unconstrained_size is None or variable.circular for variable in latent):
        return False
    size = target.unconstrained.size
    summarized = sweep.work is not None and sweep.work <= size * (size + 8) // 4 + size
    if summarized or not 0 < size <= _MOST_DIMENSIONS:
        return False
    kinked = any(term.kind in KINKED for term in graph_of(target).terms.values())
    return not (kinked or gradient_fault(target) or stepwise(target))
