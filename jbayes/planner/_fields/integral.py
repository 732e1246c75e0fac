"""A Gaussian field that is swept in blocks, factorised whole on the host, as its evidence needs.

The levels of its largest factor are independent given the rest, and go first. That leaves one dense matrix.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from scipy.sparse.csgraph import connected_components

from jbayes._backend import Effort, jit
from jbayes._core.special import LOG_2PI
from jbayes._linalg import schur
from jbayes._linalg.ordering import Ordering
from jbayes.models import Target, Values
from jbayes.planner._analysis.graph import graph_of
from jbayes.planner._fields.approximation import atoms_at
from jbayes.planner._fields.density import Density
from jbayes.planner._fields.gaussian import Columns
from jbayes.planner._fields.hyperparameters import hyperparameters_at, variables_in
from jbayes.planner._fields.structure import Field, field_of
from jbayes.planner._fields.trajectory import is_precise
from jbayes.planner._fields.whitening import read

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# A block of the diagonal, such as one level's intercept and slopes, has up to so many unknowns.
_LARGEST_BLOCK = 12


@jit(effort=Effort.SHORT, static_argnums=0)
def _log_density(field: Field, data: Values, density: Density, position: Array, vector: Array) -> Array:
    values, log_jacobian = hyperparameters_at(field, data, position)
    return density(values | variables_in(field, vector)) + log_jacobian


def _blocks_first(sizes: Sequence[int], pattern: Any) -> Ordering:
    """Two rounds: each variable, from the largest down, that keeps the first block-diagonal; and then the others.

    The second is dense, so the places of its entries are not listed.
    """
    owners, chosen = np.repeat(np.arange(len(sizes)), sizes), np.zeros(sum(sizes), bool)
    for variable in np.argsort(sizes)[::-1]:
        own = chosen | (owners == variable)
        if np.bincount(connected_components(pattern[own][:, own], directed=False)[1]).max() <= _LARGEST_BLOCK:
            chosen = own
    return Ordering(
        np.argsort(~chosen, kind="stable"), np.array([0, chosen.sum(), len(chosen)]), *np.zeros((2, 0), int)
    )


@dataclasses.dataclass(frozen=True)
class CrossedField:
    """A field whose terms are all Gaussian, and that has no loop and no constraint."""

    field: Field
    columns: Columns
    data: Values
    density: Density

    @classmethod
    def of(cls, target: Target, dropped: frozenset[str]) -> CrossedField:
        """The ``dropped`` terms do not count."""
        field = field_of(graph_of(target))
        reading = read(target, field)
        sizes = [field.graph.variables[name].size for name in field.names]
        columns = Columns.of(reading.design, functools.partial(_blocks_first, sizes))
        assert columns is not None
        density = dataclasses.replace(Density.of(field.graph, reading.data), dropped=dropped)
        return cls(field, columns, *jax.device_put((dict(target.data), density)))

    @property
    def dense_size(self) -> int:
        return int(np.diff(self.columns.ordering.rounds)[1])

    @property
    def work(self) -> float:
        """About how many of LAPACK's multiplications take as long as one weight."""
        columns = self.columns
        scaling = columns.scaling(np.ones(columns.atoms.max(initial=0) + 1))[:, 1:]
        return schur.work_of(scaling.T.tocsr() @ abs(columns.gram) @ scaling, columns.ordering.rounds[1])

    def log_weight(self, position: Float[np.ndarray, " hyperparameter"], rng: np.random.Generator) -> float:
        """log p(θ, b) - log q(b | θ) at a draw b, or NaN where rounding spoils the factorisation.

        It is the marginal density of θ whatever b is. Were q not the conditional distribution, that would be its mean.
        """
        columns = self.columns
        scaling = columns.scaling(np.asarray(atoms_at(self.field, self.data, position)))
        whole, noise = scaling.T.tocsr() @ columns.gram @ scaling, rng.standard_normal(columns.design.size)
        found = schur.draw(whole[1:, 1:], -whole[[0]].toarray()[0, 1:], columns.ordering.rounds[1], noise)
        if not is_precise(found):
            return np.nan
        vector = columns.values @ (scaling @ np.r_[1, found.vector])
        joint = float(_log_density(self.field, self.data, self.density, position, vector))
        return joint + found.log_volume + float(noise @ noise + len(noise) * LOG_2PI) / 2
