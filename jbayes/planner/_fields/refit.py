"""Fitting a field's Gaussian to each data set of a batch, in compiled code and on the tapes that they all share.

Where a term is not quadratic, the fit is that of ``approximation``, by a search in which no data set takes a branch of
its own. Each round tries a table of moves side by side, as if they were chains, and keeps the best by Laplace's
approximation. The last rounds average the sites over the Gaussian. Averaging tilts the predictors' terms, and with that
tilt added the same choice climbs the variational bound.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._backend import vmap_last
from jbayes.models import Values
from jbayes.planner._analysis.nodes import Point
from jbayes.planner._fields import sources
from jbayes.planner._fields.approximation import FIRST_SPREAD, remainder
from jbayes.planner._fields.density import varying_nodes
from jbayes.planner._fields.gaussian import Sites
from jbayes.planner._fields.hyperparameters import variables_in
from jbayes.planner._fields.whitening import Whitening

if TYPE_CHECKING:
    from jaxtyping import Array

# A move takes one of these fractions of Newton's step. The least is for counts in the millions, which it overshoots.
_FRACTIONS = np.array([1, 1 / 2, 1 / 16, 1e-3, 1e-6, 0])
# Or it takes the whole step, and shifts the hyperparameters by about one of these, forth or back.
_SHIFTS = np.array([2, 1, 0.5, 0.2])
# The rounds of the search, which need only come near the mode; then those of averaging, over so many pairs of draws.
_SEARCHING, _AVERAGING, _PAIRS = 20, 8, 6


class Own(NamedTuple):
    """What differs between the whitenings of a batch's data sets: the Gaussian's constants, and the density's data."""

    constants: Any
    data: tuple[Any, ...]

    def put_into(self, whitening: Whitening) -> Whitening:
        gaussian = dataclasses.replace(whitening.gaussian, constants=self.constants)
        density = dataclasses.replace(whitening.density, own=self.data)
        return dataclasses.replace(whitening, gaussian=gaussian, density=density)


def _moves(dimension: int, size: int) -> tuple[Any, Any, Any]:
    """For each move: its fraction, its shift in each round, and its noise. The last have noise, and are only draws."""
    rng, count = np.random.default_rng(0), len(_FRACTIONS) + 2 * len(_SHIFTS) + _PAIRS
    directions = rng.standard_normal((_SEARCHING + _AVERAGING, dimension, len(_SHIFTS)))
    shifts = _SHIFTS * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    return (
        np.pad(_FRACTIONS, (0, count - len(_FRACTIONS)), constant_values=1),
        np.pad(np.dstack([shifts, -shifts]), [(0, 0), (0, 0), (len(_FRACTIONS), _PAIRS)]),
        np.pad(rng.standard_normal((size, _PAIRS)), [(0, 0), (count - _PAIRS, 0)]),
    )


def refitted(whitening: Whitening, data: Values) -> Own:
    """For the data set with these ``data``."""
    field, point, sums = whitening.field, Point(data), whitening.sums
    assert sums is not None
    atoms = sources.atoms(field, sources.sources_of(field).each, data)
    known = tuple(point[node] for node in varying_nodes(field.graph))

    def given(sites: Sites) -> Own:
        own = jnp.concatenate([atoms, sites.slopes, jnp.sqrt(sites.curvatures)])
        return Own(sums.at(own, len(whitening.gaussian.constants)), known)

    count = sum(node.size for node in field.predictors)
    first = Sites(jnp.zeros(count), jnp.ones(count))
    if not count:
        return given(first)
    dimension = field.graph.dimension(field.hyperparameters)
    fractions, shifts, noise = _moves(dimension, whitening.gaussian.size)

    def search(state: tuple[Array, Array, Sites, Array], inputs: tuple[Any, Any]) -> tuple[Any, None]:
        (position, vector, sites, tilt), (shifts, averaging) = state, inputs
        own, positions = given(sites).put_into(whitening), position[:, None] + shifts

        def predictors(vector: Array, values: Values) -> Array:
            point = own.density.point({**values, **variables_in(field, vector)})
            return jnp.concatenate([point[node].ravel() for node in field.predictors])

        values, factor = own.factor(data, {}, positions)
        vectors = vector[:, None] + fractions * (own.gaussian.sample(factor, noise) - vector[:, None])
        found = vmap_last(predictors, vectors, values)
        weights = (own.log_weight(factor, values, vectors, noise) + tilt @ found)[:-_PAIRS]
        best = jnp.argmax(jnp.where(jnp.isfinite(weights), weights, -jnp.inf))

        center, offsets = found[:, best], (found[:, -_PAIRS:] - found[:, :1]).T
        offsets = jnp.concatenate([offsets, -offsets]) * jnp.where(averaging, 1, FIRST_SPREAD)
        rest = functools.partial(remainder, field, data, own.density, positions[:, best])
        at_center, slopes = jnp.split(jax.vmap(rest)(center + jnp.pad(offsets, [(1, 0), (0, 0)]))[1], [1])
        new = positions[:, best], vectors[:, best], Sites.about(center, offsets, slopes), (slopes - at_center).mean(0)
        finite = jnp.isfinite(new[2].slopes).all()
        return jax.tree.map(functools.partial(jnp.where, finite), new, state), None

    start = jnp.zeros(dimension), jnp.zeros(field.size), first, jnp.zeros(count)
    return given(lax.scan(search, start, (shifts, np.arange(len(shifts)) >= _SEARCHING))[0][2])
