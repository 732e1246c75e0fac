"""Blocks for a field that is too dense to factorise whole, as two large crossed factors are.

Each block holds one large factor and all else that stays sparse beside it, such as the intercept and any factor that it
is nested in. The sweep then does not slow with the number of levels (Papaspiliopoulos, Roberts and Zanella, 2020).
"""

from __future__ import annotations

import math

import numpy as np
import scipy.sparse

from jbayes.planner._analysis.nodes import Unproved
from jbayes.planner._fields.design import Design
from jbayes.planner._fields.gaussian import ordering_of
from jbayes.planner._fields.polynomials import require_sparse
from jbayes.planner._fields.sources import shape_of, sources_of
from jbayes.planner._fields.structure import Field, field_with

# Each block is compiled apart.
_MOST_BLOCKS = 3


def blocks_of(field: Field, design: Design) -> list[Field]:
    """They overlap. A hyperparameter is in the blocks of the variables whose coefficients it sets."""
    if field.predictors or design.stretches.size or design.constraints.size:
        raise Unproved("its precision matrix fills in too far")
    sizes = [field.graph.variables[name].size for name in field.names]
    owners = np.repeat(np.arange(-1, len(sizes)), [1, *sizes])
    left, right = (
        scipy.sparse.csr_array((side.unknowns > 0, (side.rows, side.unknowns)), (side.size, len(owners)))
        for side in (design.left, design.right)
    )
    require_sparse(np.diff(left.indptr).astype(float) @ np.diff(right.indptr))
    pattern = (left.T @ right + right.T @ left).tocsr()

    def is_sparse(block: list[int]) -> bool:
        return ordering_of(pattern[own := np.isin(owners, block)][:, own]) is not None

    blocks: list[list[int]] = []
    for first in np.argsort(sizes)[::-1].tolist():
        if not any(first in block for block in blocks):
            if len(blocks) == _MOST_BLOCKS or not is_sparse(block := [first]):
                raise Unproved("its precision matrix fills in too far")
            for other in np.argsort(sizes).tolist():
                block += [other] * (other != first and is_sparse([*block, other]))
            blocks.append(block)

    sources = sources_of(field).of_atoms
    source_of = np.repeat(np.arange(-1, len(sources)), [1, *(2 * math.prod(shape_of(source)) for source in sources)])

    def setting(block: list[int]) -> frozenset[str]:
        atoms = (side.atoms[np.isin(owners[side.unknowns], block)].ravel() for side in (design.left, design.right))
        used = np.unique(source_of[np.concatenate(list(atoms))])
        return frozenset().union(*(sources[k].node.depends for k in used if k >= 0))

    found, unclaimed = [], {*field.hyperparameters} - setting(list(range(len(sizes))))
    for block in blocks:
        own = setting(block) | unclaimed
        hyperparameters = tuple(name for name in field.hyperparameters if name in own) or field.hyperparameters
        found.append(field_with(field.graph, tuple(field.names[k] for k in sorted(block)), hyperparameters))
    return found
