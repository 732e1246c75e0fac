"""The rule by which a run first tries a model's latent Gaussian field."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from jbayes._core.precision import float_dtype, tracing
from jbayes.mcmc import Gibbs, Kernel
from jbayes.models import Target
from jbayes.planner._analysis.graph import graph_of
from jbayes.planner._analysis.nodes import Unproved
from jbayes.planner._fields.kernel import FieldKernel, Shared
from jbayes.planner._fields.recurrences import RECURRENT
from jbayes.planner._fields.structure import Field, candidates, field_of
from jbayes.planner._fields.whitening import Whitening, whitenings_of
from jbayes.planner._updates.base import Block, Update
from jbayes.planner._updates.collapsed import Collapsed
from jbayes.planner._updates.draft import Sweep

# The sweep answers as soon for a field of up to this many numbers, or the second figure if a Gaussian must be fitted.
_SMALL, _SMALL_IF_FITTED = 16, 40
# One collapsed update with up to this many dense columns makes more draws a second, once it has compiled.
_FEW_DENSE = 32
# Work is counted in a field's products. A step of up to this many is cheap beside a step's fixed costs.
_LITTLE_WORK = 2500
# A number that an exact update works through is worth this many of them, since it does so several times a step.
_EXACT_WORK = 4
# For each effective draw HMC takes about √size gradients, each worth this many products for each entry of a term.
_GRADIENT_WORK = 8


def field_kernels(kernel: Kernel | None) -> Sequence[FieldKernel]:
    """The blocks of a shortcut that samples a field, and none for any other."""
    return [own for own in (kernel.kernels if isinstance(kernel, Gibbs) else [kernel]) if isinstance(own, FieldKernel)]


def latent_field(target: Target, sweep: Sweep) -> Block | None:
    """It raises :class:`Unproved` for a model that is large enough to need a field, and has none that serves."""
    graph, kernels = graph_of(target), [block.kernel for block in sweep.blocks]
    real, exact = candidates(graph), all(isinstance(kernel, Update) for kernel in kernels)
    collapsed = [kernel for kernel in kernels if isinstance(kernel, Collapsed)]
    if tracing() or float_dtype() != np.float64 or not real or (exact and not collapsed):
        return None
    # One target's time goes mostly to compiling. That of a batch goes to its steps, and a field's read every entry.
    entries = sum(term.entries.size for term in graph.terms.values())
    work = _EXACT_WORK * sweep.schedule.work if sweep.schedule.work else 0
    work = work or _GRADIENT_WORK * entries * math.sqrt(graph.dimension(graph.latent))
    most = max(_LITTLE_WORK, work) if sweep.varying else math.inf
    try:
        if entries > most or not _needs_field(field_of(graph), not exact, bool(collapsed and sweep.varying)):
            return None
        parts = whitenings_of(target, sweep.varying)
    # A model that JAX or NumPy cannot take through this analysis, as for want of a gradient, still has its sweep.
    except (Unproved, TypeError, ValueError, NotImplementedError) as error:
        if graph.dimension(real) <= _SMALL:
            return None
        why = str(error).partition("\n")[0].rstrip(".")
        raise Unproved(f"{real[0]} is not sampled as a latent Gaussian field: {why}.") from None
    if sum(part.work for part in parts) > most:
        return None
    rivalled = exact and len(collapsed) == 1 and collapsed[0].gaussian.system.layout.counts[0] <= _FEW_DENSE
    own = tuple(FieldKernel(Shared(part) if sweep.varying else part, rivalled) for part in parts)
    names = tuple((*part.field.hyperparameters, *part.field.names) for part in parts)
    description = f"first tries a latent Gaussian field: {'; then '.join(map(_described, parts))}"
    return Block(target.latent, Gibbs(names, own, False) if own[1:] else own[0], description, "that falls well short")


def _needs_field(field: Field, by_hmc: bool, collapsed_in_a_batch: bool) -> bool:
    """A Gaussian one does at any size if the sweep would be slow to mix its scales.

    So it is for HMC on a path, which can pass through every row as the noise vanishes, and for a batch's few chains.
    """
    slow = collapsed_in_a_batch or (by_hmc and any(node.op in RECURRENT for node in field.affine))
    return bool(field.hyperparameters) and field.size > (
        _SMALL_IF_FITTED if field.predictors else 0 if slow else _SMALL
    )


def _described(whitening: Whitening) -> str:
    field = whitening.field
    names, rest = (", ".join(own) for own in (field.names, field.hyperparameters))
    if not field.predictors:
        return f"Metropolis on {rest} with {names} integrated out, and a draw of those {field.size:,} numbers"
    rows = "".join(f", with like rows of {name} merged" for name in whitening.density.merged)
    return f"HMC on the {field.size:,} numbers of {names} and Metropolis on {rest}, under a sparse Gaussian fit{rows}"
