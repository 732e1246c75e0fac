"""The rule by which a run first moves a model's groups side by side."""

from __future__ import annotations

from jbayes.mcmc import gradient_fault, stepwise
from jbayes.models import Target
from jbayes.planner._analysis.graph import graph_of, is_real
from jbayes.planner._analysis.nodes import Unproved
from jbayes.planner._fields.structure import require_hyperparameters
from jbayes.planner._groups.kernel import SideBySide
from jbayes.planner._groups.structure import groups_of, most_groups
from jbayes.planner._updates.base import Block, Update
from jbayes.planner._updates.draft import Sweep
from jbayes.planner._updates.general import scaled_by
from jbayes.planner._updates.shortcuts import hmc_on_all

# With fewer groups than this, one trajectory for all of them gives its answer about as soon.
_FEWEST_GROUPS = 50
# One target waits mostly for compiling. There HMC alone is sooner on fewer groups than this, up to this much work.
_FEWEST_IN_ONE_TARGET, _LITTLE_WORK = 200, 4096
# Warm-up learns how each group follows up to this many sds and correlations. With more, that trajectory mixes faster.
_MOST_SCALES = 12


def side_by_side(target: Target, sweep: Sweep) -> Block | None:
    """It serves where the sweep would give the groups to one trajectory of HMC."""
    graph = graph_of(target)
    general = [name for block in sweep.blocks if not isinstance(block.kernel, Update) for name in block.names]
    count = most_groups(graph)
    if count < _FEWEST_GROUPS or not (held := [name for name in general if count in graph.variables[name].shape]):
        return None
    try:
        groups = groups_of(graph)
        # The map removes no funnel among the hyperparameters or within a group. HMC on all variables non-centres those.
        for name in scaled_by(graph, groups.hyperparameters, graph.latent) + scaled_by(graph, groups.axes, groups.axes):
            raise Unproved(f"{name} has a latent scale of its own")
        scales = [name for name in groups.hyperparameters if not is_real(graph, name)]
        require_hyperparameters(graph, scales, _MOST_SCALES)
    except Unproved as error:
        raise Unproved(f"{', '.join(held)} cannot move side by side as {count:,} groups: {error}.") from None
    if not groups.hyperparameters or gradient_fault(target) or stepwise(target):
        return None
    if not sweep.varying and count < _FEWEST_IN_ONE_TARGET and graph.work <= _LITTLE_WORK:
        return hmc_on_all(target)
    own, shared = ", ".join(groups.axes), ", ".join(groups.hyperparameters)
    description = f"first moves the {count:,} groups of {own} side by side, since they are independent given {shared}"
    return Block(target.latent, SideBySide(groups), description, "that falls well short")
