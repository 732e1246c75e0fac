"""Whether the data sets of a batch should first try independence proposals about their modes."""

from __future__ import annotations

import numpyro.distributions as dist

from jbayes.mcmc._kernel import Schedule
from jbayes.mcmc._smoothness import gradient_fault, stepwise
from jbayes.models import Target
from jbayes.planner._graph import graph_of

DESCRIPTION = (
    "Each data set first tries independence proposals about its mode, since the model is small and smooth. Where they "
    "do not cover the posterior, it gets:"
)
KINKED = (dist.Laplace, dist.AsymmetricLaplace)
# In more dimensions, too few proposals are accepted.
_MOST_DIMENSIONS = 16


def suits_shortcut(target: Target, sweep: Schedule) -> bool:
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
