"""What a run tries before the sweep. A plan prints a shortcut's ``update``, and the ``reason`` to give it up."""

from __future__ import annotations

import numpy as np

from jbayes._core.precision import float_dtype, tracing
from jbayes.mcmc import (
    MOST_DENSE,
    Kernel,
    LaplaceIndependence,
    SplitHmc,
    gradient_fault,
    independence,
    learning_hmc,
    mixes_kernels,
    stepwise,
)
from jbayes.models import Target
from jbayes.planner._analysis.graph import graph_of
from jbayes.planner._analysis.log_concavity import is_log_concave
from jbayes.planner._analysis.nodes import Unproved
from jbayes.planner._updates.base import Block, Update
from jbayes.planner._updates.draft import Sweep
from jbayes.planner._updates.general import scaled_by
from jbayes.planner._updates.guard import failures
from jbayes.planner._updates.independent import SemiConjugate, semi_conjugate
from jbayes.planner._updates.rivalry import compiles_slowly, favors_hmc, has_dear_effects

# In more dimensions, too few proposals are accepted.
_MOST_DIMENSIONS = 16
# On a model of this much work, HMC's first run takes about a second.
_LITTLE_WORK = 1 << 14
# With fewer rows than this for each unknown, a row's own mean and scale can make a funnel.
_ROWS_PER_UNKNOWN = 2


def is_exact(shortcut: Kernel | None) -> bool:
    """Whether its draws are independent, so that there is no chain to converge."""
    return isinstance(shortcut, SemiConjugate)


def independent_draws(target: Target, sweep: Sweep) -> Block | None:
    if tracing() or float_dtype() != np.float64:
        return None
    try:
        update = semi_conjugate(graph_of(target))
    except Unproved:
        return None
    return None if failures(target, [update]) else Block.of(update)


def proposals_about_the_mode(target: Target, sweep: Sweep) -> Block | None:
    """A sweep on sufficient statistics is cheaper still, since a proposal must read every row."""
    if not _is_continuous(target) or any(target.variables[name].circular for name in target.latent):
        return None
    size = target.unconstrained.size
    summarized = (work := sweep.schedule.work) is not None and work <= size * (size + 8) // 4 + size
    if summarized or not 0 < size <= _MOST_DIMENSIONS:
        return None
    if not _is_smooth(target):
        return None
    description = "first tries independence proposals about its mode, since the model is small and smooth"
    return Block(target.latent, LaplaceIndependence(), description, "they do not cover the posterior")


def split_hmc(target: Target, sweep: Sweep) -> Block | None:
    """It serves where there are too many dimensions for independence proposals, and the sweep is HMC with a warm-up."""
    graph = graph_of(target)
    general = not any(isinstance(block.kernel, Update) for block in sweep.blocks)
    if not (general and is_log_concave(graph) and _MOST_DIMENSIONS < graph.dimension(graph.latent) <= MOST_DENSE):
        return None
    description = "first tries HMC about its mode, with no tuning, since the posterior is log-concave"
    return Block(target.latent, SplitHmc(), description, "that diverges or falls short") if _is_smooth(target) else None


def hmc_alone(target: Target, sweep: Sweep) -> Block | None:
    """Few chains never repay a slow compile on a model of little work, nor a sweep that weighs its rows anew."""
    graph, names, blocks = graph_of(target), target.latent, sweep.blocks
    if not _is_continuous(target) or graph.has_solver:
        return None
    size, little = graph.dimension(names), graph.work <= _LITTLE_WORK
    if size <= MOST_DENSE:
        slow = mixes_kernels(blocks[0].kernel) or compiles_slowly(graph, blocks)
    else:
        slow = graph.work >= _ROWS_PER_UNKNOWN * size and has_dear_effects(graph, blocks)
    if not ((little and slow) or favors_hmc(graph, blocks, _ROWS_PER_UNKNOWN * size)):
        return None
    return None if gradient_fault(target) or stepwise(target) else hmc_on_all(target)


def hmc_on_all(target: Target) -> Block:
    names = target.latent
    kernel = learning_hmc(scaled_by(graph_of(target), names, names))
    return Block(names, kernel, "first tries HMC alone, which compiles sooner", "that diverges or falls well short")


def without_gradients(target: Target, sweep: Sweep) -> Block | None:
    """A solver's gradient costs many solutions. An adjoint one can also be far off, as it is for a fast decay."""
    graph, names = graph_of(target), target.latent
    if not (graph.has_solver and _is_continuous(target)):
        return None
    if graph.dimension(names) > _MOST_DIMENSIONS or type(sweep.blocks[0].kernel) is type(kernel := independence()):
        return None
    description = "first tries independence proposals and a random walk, since a solver's gradient is costly"
    return Block(names, kernel, description, "they fall well short")


def _is_continuous(target: Target) -> bool:
    """Whether every latent variable maps to real numbers."""
    return all(target.variables[name].unconstrained_size is not None for name in target.latent)


def _is_smooth(target: Target) -> bool:
    kinked = any(term.has_kink for term in graph_of(target).terms.values())
    return not (kinked or gradient_fault(target) or stepwise(target))
