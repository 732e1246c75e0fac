"""What a glance at a field's design matrices shows, which spares reading a dense design term by term."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist

from jbayes.models import Target
from jbayes.planner._fields.recurrences import RECURRENT
from jbayes.planner._fields.structure import Field

# From this many dense columns on, whitening a field costs a second or two more than HMC alone takes on easy data.
_MANY_COLUMNS = 64
# Data are easy if there are at most this many, and their Gram matrix has at most this condition number.
_FEW_ENTRIES, _WELL_CONDITIONED = 1 << 17, 1000


class DesignMatrix(NamedTuple):
    """Data that multiply a field along the last axis. A row ties together ``dense_columns`` unknowns on average."""

    values: np.ndarray
    dense_columns: float

    def suits_hmc(self, field: Field) -> bool:
        """Whether it is nearly all of a field that is not Gaussian, and informs every direction about equally."""
        wide = self.dense_columns >= max(_MANY_COLUMNS, 0.9 * field.size)
        small = self.values.ndim == 2 and self.values.size <= _FEW_ENTRIES
        if not (wide and small and field.predictors and _has_independent_weights(field)):
            return False
        gram = (own := self.values.astype(float)).T @ own
        return bool(np.isfinite(gram).all() and np.linalg.cond(gram) < _WELL_CONDITIONED)


def _has_independent_weights(field: Field) -> bool:
    """A smoothing prior, as on a distributed lag, makes the data inform some directions far more than others."""
    graph, products = field.graph, [node for node in field.affine if node.op in ("dot_general", *RECURRENT)]
    normal = all(graph.terms[name].kind is dist.Normal and len(graph.children(name)) == 1 for name in field.names)
    return normal and len(products) == 1


def _matrices(field: Field, target: Target) -> Iterator[DesignMatrix]:
    for node in (node for node in field.affine if node.op == "dot_general"):
        side = int(field.varies(node.inputs[0]))
        matrix, summed = node.inputs[side], node.params["dimension_numbers"][0][side]
        while matrix.op == "transpose":
            matrix, summed = matrix.inputs[0], [matrix.params["permutation"][axis] for axis in summed]
        if matrix.op in ("input", "constant") and not matrix.depends and len(summed) == 1:
            values = np.asarray(target.data[matrix.source] if matrix.op == "input" else matrix.source)
            values, unknowns = np.moveaxis(values, summed[0], -1), field.graph.dimension(node.depends & {*field.names})
            yield DesignMatrix(values, min(np.count_nonzero(values) / max(values.size, 1) * values.shape[-1], unknowns))


def widest_matrix(field: Field, target: Target) -> DesignMatrix:
    """Among those that the model uses as they were given."""
    return max(_matrices(field, target), key=lambda own: own.dense_columns, default=DesignMatrix(np.zeros(0), 0))
