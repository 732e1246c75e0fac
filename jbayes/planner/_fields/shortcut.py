"""The rule by which a run first tries a model's latent Gaussian field."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from jbayes._core.precision import float_dtype, tracing
from jbayes.mcmc import Gibbs, Kernel
from jbayes.models import Target
from jbayes.planner._analysis.graph import Graph, graph_of
from jbayes.planner._analysis.nodes import Unproved
from jbayes.planner._fields.kernel import FieldKernel, Shared
from jbayes.planner._fields.recurrences import RECURRENT
from jbayes.planner._fields.structure import candidates, field_of
from jbayes.planner._fields.whitening import Whitening, whitenings_of
from jbayes.planner._updates.base import Block, Update
from jbayes.planner._updates.collapsed import Collapsed
from jbayes.planner._updates.draft import Sweep

# HMC serves a field of up to this many numbers as soon, and one of up to the second figure if it is not Gaussian.
_SMALL, _SMALL_IF_NOT_GAUSSIAN = 16, 40
# One collapsed update with up to this many dense columns makes more draws a second, once it has compiled.
# In a batch the limit is that of its unrolled factorisation.
_FEW_DENSE, _FEW_DENSE_IN_A_BATCH = 32, 16
# In a batch each step of a field reads the rows again, whereas exact updates work from sums. So it takes their place
# only up to this much work, where few rows leave scales that they are slow to mix; or, if they have many dense columns,
# up to this many times their own work.
_LITTLE_WORK, _MOST_EXTRA_WORK = 2500, 32


def field_kernels(kernel: Kernel | None) -> Sequence[FieldKernel]:
    """The blocks of a shortcut that samples a field, and none for any other."""
    return [own for own in (kernel.kernels if isinstance(kernel, Gibbs) else [kernel]) if isinstance(own, FieldKernel)]


def latent_field(target: Target, sweep: Sweep) -> Block | None:
    """It raises :class:`Unproved` for a model that is large enough to need a field, and has none that serves."""
    graph, kernels = graph_of(target), [block.kernel for block in sweep.blocks]
    real = candidates(graph)
    general, collapsed = (
        not all(isinstance(k, Update) for k in kernels),
        [k for k in kernels if isinstance(k, Collapsed)],
    )
    if tracing() or float_dtype() != np.float64 or not (general or collapsed):
        return None
    any_size = bool(collapsed and sweep.varying) or (general and _is_gaussian_path(graph))
    if graph.dimension(real) <= _SMALL and not any_size:
        return None
    few = _FEW_DENSE_IN_A_BATCH if sweep.varying else _FEW_DENSE
    rivalled = not general and len(collapsed) == 1 and collapsed[0].gaussian.system.layout.counts[0] <= few
    try:
        field = field_of(graph_of(target, sweep.varying))
        small = field.size <= (_SMALL_IF_NOT_GAUSSIAN if field.predictors else _SMALL)
        if not field.hyperparameters or (small and (field.predictors or not any_size)):
            return None
        if field.predictors and sweep.varying:
            raise Unproved("in a batch, all of its terms must be Gaussian, with the same indices in every data set")
        parts = whitenings_of(target, sweep.varying)
    # A model that JAX or NumPy cannot take through this analysis, as for want of a gradient, still has its sweep.
    except (Unproved, TypeError, ValueError, NotImplementedError) as error:
        if rivalled and sweep.varying:
            return None
        why = str(error).partition("\n")[0].rstrip(".")
        raise Unproved(f"{real[0]} is not sampled as a latent Gaussian field: {why}.") from None
    most = _LITTLE_WORK if rivalled else max(_LITTLE_WORK, _MOST_EXTRA_WORK * (sweep.schedule.work or math.inf))
    if sweep.varying and not general and sum(part.work for part in parts) > most:
        return None
    own = tuple(FieldKernel(Shared(part) if sweep.varying else part, rivalled) for part in parts)
    names = tuple((*part.field.hyperparameters, *part.field.names) for part in parts)
    description = f"first tries a latent Gaussian field: {'; then '.join(map(_described, parts))}"
    return Block(target.latent, Gibbs(names, own, False) if own[1:] else own[0], description, "that falls well short")


def _is_gaussian_path(graph: Graph) -> bool:
    """Even a short one is a funnel for HMC: it can pass through every row, so the noise may be near zero."""
    try:
        field = field_of(graph) if any(graph.variables[name].size > 2 for name in candidates(graph)) else None
    except (Unproved, TypeError, ValueError, NotImplementedError):
        return False
    return field is not None and not field.predictors and any(node.op in RECURRENT for node in field.affine)


def _described(whitening: Whitening) -> str:
    field = whitening.field
    names, rest = (", ".join(own) for own in (field.names, field.hyperparameters))
    if not field.predictors:
        return f"Metropolis on {rest} with {names} integrated out, and a draw of those {field.size:,} numbers"
    rows = "".join(f", with like rows of {name} merged" for name in whitening.density.merged)
    return f"HMC on the {field.size:,} numbers of {names} and Metropolis on {rest}, under a sparse Gaussian fit{rows}"
