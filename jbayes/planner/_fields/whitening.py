"""A posterior in the coordinates (θ, u): the hyperparameters, and the noise that a Gaussian maps to the field.

Where that Gaussian is the field's conditional distribution, u is standard normal and independent of θ. Elsewhere it is
nearly so (Murray and Adams, 2010; Osmundsen, Kleppe and Liesenfeld, 2021). The density is always the model's own times
the map's Jacobian, so the posterior is exact whatever the Gaussian.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._backend import Effort, jit, one_blas_thread, vmap_last
from jbayes._core.ragged import padded
from jbayes._core.records import record, static
from jbayes._core.special import LOG_2PI
from jbayes._linalg.sparse import Factor, Sparse, projected
from jbayes._linalg.tape import take
from jbayes._tracing.fingerprints import Same
from jbayes.models import Target, Values, center_of_starts, unconstrained
from jbayes.planner._analysis.graph import Graph, graph_of
from jbayes.planner._analysis.nodes import Point, Unproved
from jbayes.planner._fields import sources
from jbayes.planner._fields.approximation import fit_sites
from jbayes.planner._fields.crossed import blocks_of
from jbayes.planner._fields.density import Density, data_nodes, varying_nodes
from jbayes.planner._fields.design import Design, design_of
from jbayes.planner._fields.gaussian import Columns, Sites, Sums, multiplied
from jbayes.planner._fields.hyperparameters import hyperparameters_at, space_of, variables_in
from jbayes.planner._fields.structure import Field, field_of

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# A position of the hyperparameters at which no coefficient is likely to be 0 by chance.
_ANYWHERE = 0.37


class Stretch(NamedTuple):
    """The log Jacobian of a field's variables in its unknowns: ``constant`` + Σ ``powers`` · log |``atoms``|."""

    atoms: Any
    powers: Any
    constant: Any


@record
class Whitening:
    """Each input of the ``gaussian`` is the product of a row of ``products``, which lists atoms.

    In a batch, each data set must fill in its ``density``, and the Gaussian's constants from the ``sums``.
    """

    gaussian: Sparse
    products: Any
    stretch: Stretch | None
    density: Density
    field: Field = static()
    sums: Sums | None = None

    @property
    def work(self) -> int:
        """About how many numbers a step of one chain works through."""
        return self.gaussian.factoring.operands[:, 0].size + self.density.work

    def factor(self, data: Values, given: Values, position: Float[Array, "_ chain"]) -> tuple[Values, Factor]:
        """The hyperparameters' values, and the map there, whose log volume holds every Jacobian."""

        def one(given: Values, position: Array) -> Any:
            values, log_jacobian = hyperparameters_at(self.field, data, position)
            moving = sources.sources_of(self.field).moving
            return values, log_jacobian, sources.atoms(self.field, moving, {**data, **given, **values})

        values, log_jacobian, atoms = jax.vmap(one, -1, -1)(given, position)
        factor = self.gaussian.factor(multiplied(atoms, self.products))
        if stretch := self.stretch:
            log_jacobian += stretch.constant + stretch.powers @ jnp.log(jnp.abs(take(atoms, stretch.atoms)))
        return values, factor._replace(log_volume=factor.log_volume + log_jacobian)

    def _log_density(self, vector: Array, others: Values) -> Array:
        return self.density({**others, **variables_in(self.field, vector)})

    def log_weight(self, factor: Factor, others: Values, vector: Array, noise: Array) -> Array:
        """log p(θ, u) - log N(u), where the factor maps the noise u to the field's ``vector``.

        What a constraint removes of u stays standard normal.
        """
        white = jnp.sum(projected(factor.normals, noise) ** 2, axis=0) + (len(noise) - len(factor.normals)) * LOG_2PI
        return vmap_last(self._log_density, vector, others) + factor.log_volume + white / 2

    def force(self, factor: Factor, others: Values, noise: Float[Array, "size chain"]) -> Float[Array, "size chain"]:
        """The gradient of the log weight in the noise."""
        gradient = vmap_last(jax.grad(self._log_density), self.gaussian.sample(factor, noise), others)
        return self.gaussian.whiten_gradient(factor, gradient) + projected(factor.normals, noise)


@jit(effort=Effort.ONCE, static_argnums=0)
def _read(field: Field, target: Target) -> Any:
    """All that is needed of the data, the atoms at some point, and the position at which a fit starts."""
    graph, data = field.graph, target.data
    point = Point({**data, **{name: jnp.ones(graph.variables[name].shape) for name in graph.latent}})
    found = sources.evaluate(field, sources.sources_of(field).of_data, point.inputs)
    anywhere = hyperparameters_at(field, data, jnp.full(graph.dimension(field.hyperparameters), _ANYWHERE))[0]
    return (
        found,
        sources.atoms(field, sources.sources_of(field).of_atoms, {**point.inputs, **anywhere}),
        [point[node] for node in data_nodes(graph)],
        tuple(point[node] for node in varying_nodes(graph)),
        unconstrained.to_vector(space_of(field, data), center_of_starts(target)) if field.predictors else None,
    )


class Reading(NamedTuple):
    """A field's design and its number of atoms, its density's ``data`` and ``own``, and a ``start`` for a fit's θ."""

    design: Design
    num_atoms: int
    data: list[np.ndarray]
    own: tuple[np.ndarray, ...]
    start: Any


def read(target: Target, field: Field) -> Reading:
    found, atoms, data, own, start = jax.device_get(_read(field, target))
    design = design_of(field, dict(zip(sources.sources_of(field).of_data, found, strict=True)), atoms)
    return Reading(design, len(atoms), data, own, start)


def _whitenings(target: Target, field: Field) -> tuple[Whitening, ...]:
    design, num_atoms, data, own, start = read(target, field)
    if (columns := Columns.of(design)) is None:
        if not field.is_whole:
            raise Unproved("its precision matrix fills in too far")
        return tuple(part for block in blocks_of(field, design) for part in _whitenings(target, block))
    density, sites = Density.of(field.graph, data), Sites(*np.zeros((2, 0)))
    if field.predictors:
        unmerged = Density(data, {}, field.graph, own=own)
        fitted = fit_sites(field, columns, target.data, unmerged, start)
        # In a batch that only shows that the field suits, since each data set is to have sites of its own.
        columns, sites = (Columns.of(design.with_sites(num_atoms)) or columns, sites) if own else (columns, fitted)
    last = 2 * sum(math.prod(sources.shape_of(source)) for source in sources.sources_of(field).moving)
    stretches, powers = np.unique(design.stretches.atoms[design.stretches.atoms <= last], return_counts=True)
    gaussian, products, sums = columns.on_tapes(sites, not field.is_whole, last if own else None)
    stretch = Stretch(padded(stretches), padded(1.0 * powers), np.log(np.abs(design.stretches.constants)).sum())
    return (Whitening(gaussian, products, stretch if design.stretches.size else None, density, field, sums),)


@functools.lru_cache(maxsize=1)
def _latest(graph: Graph, target: Same) -> tuple[Whitening, ...] | str:
    try:
        with one_blas_thread():
            return _whitenings(target.value, field_of(graph))
    except Unproved as error:
        return str(error)


def whitenings_of(target: Target, varying: frozenset[str] = frozenset()) -> tuple[Whitening, ...]:
    """One for the whole field, or one for each block of a sweep. It serves any values of the ``varying`` data.

    It raises :class:`Unproved` where there is no field, or these data make it dense or far from Gaussian.
    """
    # The cache serves a target that holds the very same arrays, or equal ones where they vary.
    arrays = tuple(np.asarray(x).tobytes() if name in varying else id(x) for name, x in target.data.items())
    if isinstance(found := _latest(graph_of(target, varying), Same(target, arrays)), str):
        raise Unproved(found)
    return found
