"""The rule by which a run first tries a model's latent Gaussian field."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from jbayes._core.precision import float_dtype, tracing
from jbayes.mcmc import Gibbs, Kernel
from jbayes.models import Target
from jbayes.planner._analysis.graph import graph_of
from jbayes.planner._analysis.nodes import Unproved, product_terms
from jbayes.planner._fields.gaussian import most_products
from jbayes.planner._fields.kernel import FieldKernel, Shared
from jbayes.planner._fields.matrices import widest_matrix
from jbayes.planner._fields.recurrences import RECURRENT
from jbayes.planner._fields.structure import FEW_ENTRIES, Field, candidates, field_of
from jbayes.planner._fields.whitening import Whitening, whitenings_of
from jbayes.planner._updates.base import Block, Update
from jbayes.planner._updates.collapsed import Collapsed
from jbayes.planner._updates.draft import Sweep
from jbayes.planner._updates.rivalry import rotated_weights

# The sweep answers as soon for a field of up to this many numbers, or the second figure if a Gaussian must be fitted.
_SMALL, _SMALL_IF_FITTED = 16, 40
# One collapsed update with up to this many dense columns makes more draws a second, once it has compiled.
_FEW_DENSE = 32
# A field with more work, as 110 dense columns have, takes longer than a sweep that rotates them does to compile.
_SOONER_THAN_ROTATING = 300_000
# In a batch, work is counted in the products on a field's tapes. Each of its numbers takes at least this many a step.
_LEAST_WORK = 20
# A term of a data set's sums is paid for before the run and in memory, which comes to about this much a step.
_SUM_WORK = 1 / 8
# A step of up to this many costs less than the sweep would lose by mixing small scales slowly.
_LITTLE_WORK = 2500
# What a number of an exact update is worth, and an entry of a term in one gradient.
_EXACT_WORK, _GRADIENT_WORK = 12, 8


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
    rotated = max(map(rotated_weights, sweep.blocks)) if exact else 0
    rivalled = exact and not rotated and len(collapsed) == 1 and collapsed[0].gaussian.system.factorized <= _FEW_DENSE
    try:
        if not _needs_field(field := field_of(graph), not exact, bool(collapsed and sweep.varying)):
            return None
        # One target's time goes mostly to compiling, and that of a batch to its steps.
        most = max(_LITTLE_WORK, 0 if rivalled else _sweep_work(field, sweep)) if sweep.varying else math.inf
        if _least_work(field) > most:
            return None
        matrix = widest_matrix(field, target)
        least = matrix.dense_columns**3 / 6
        if least > most_products(field.size):
            raise Unproved("its design is too dense")
        if rotated and least > _SOONER_THAN_ROTATING:
            return None
        if not sweep.varying and matrix.suits_hmc(field):
            raise Unproved("its design is small and well conditioned, so HMC answers sooner")
        parts = whitenings_of(target, sweep.varying)
    # A model that JAX or NumPy cannot take through this analysis, as for want of a gradient, still has its sweep.
    except (Unproved, TypeError, ValueError, NotImplementedError) as error:
        if graph.dimension(real) <= _SMALL:
            return None
        why = str(error).partition("\n")[0].rstrip(".")
        raise Unproved(f"{real[0]} is not sampled as a latent Gaussian field: {why}.") from None
    if (work := sum(part.work for part in parts)) > most or (rotated and work > _SOONER_THAN_ROTATING):
        return None
    rivalled = rivalled or 0 < rotated**2 < work
    own = tuple(FieldKernel(Shared(part) if sweep.varying else part, rivalled) for part in parts)
    names = tuple((*part.field.hyperparameters, *part.field.names) for part in parts)
    description = f"first tries a latent Gaussian field: {'; then '.join(map(_described, parts))}"
    return Block(target.latent, Gibbs(names, own, False) if own[1:] else own[0], description, "that falls well short")


def _needs_field(field: Field, by_hmc: bool, collapsed_in_a_batch: bool) -> bool:
    """A Gaussian one does at any size if the sweep would be slow to mix its scales.

    So it is for HMC on a path, which can pass through every row as the noise vanishes, and for a batch's few chains.
    """
    longest = max(field.graph.variables[name].size for name in field.names)
    is_path = longest > FEW_ENTRIES and any(node.op in RECURRENT for node in field.affine)
    small = 0 if collapsed_in_a_batch or (by_hmc and is_path) else _SMALL
    return bool(field.hyperparameters) and field.size > (_SMALL_IF_FITTED if field.predictors else small)


def _entries(field: Field) -> int:
    """Those of all terms. A multivariate one, such as a walk's, has one for each of its variable's numbers."""
    sizes = {name: variable.size for name, variable in field.graph.variables.items()}
    return sum(max(term.entries.size, sizes.get(name, 0)) for name, term in field.graph.terms.items())


def _least_work(field: Field) -> float:
    """What the graph shows of a step's work. A design matrix of k columns adds k² terms to the sums for each row."""
    terms = sum(node.size * product_terms(node) ** 2 for node in field.affine if node.op == "dot_general")
    return _entries(field) + _LEAST_WORK * field.size + _SUM_WORK * terms


def _sweep_work(field: Field, sweep: Sweep) -> float:
    """What the sweep spends on a draw. HMC takes about √size gradients, and never rivals integrating the field out."""
    if sweep.schedule.work:
        return _EXACT_WORK * sweep.schedule.work + max(map(rotated_weights, sweep.blocks)) ** 2
    return _GRADIENT_WORK * _entries(field) * math.sqrt(field.size) if field.predictors else math.inf


def _described(whitening: Whitening) -> str:
    field = whitening.field
    names, rest = (", ".join(own) for own in (field.names, field.hyperparameters))
    if not field.predictors:
        return f"Metropolis on {rest} with {names} integrated out, and a draw of those {field.size:,} numbers"
    rows = "".join(f", with like rows of {name} merged" for name in whitening.density.merged)
    return f"HMC on the {field.size:,} numbers of {names} and Metropolis on {rest}, under a sparse Gaussian fit{rows}"
