"""A target's density with all that is conjugate integrated out."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._backend import Effort, jit, map_problems
from jbayes._core.inputs import label
from jbayes._core.precision import float_dtype, tracing
from jbayes._core.records import record, static
from jbayes._solve.newton import Mode, find_mode, reverse_only
from jbayes.evidence._estimate import Estimate
from jbayes.models import Target, Values, evaluate, unconstrained
from jbayes.models.distributions import has_flat_entries, kept_entries
from jbayes.planner import ExactDraw, Gaussian, Graph, Point, eliminate, graph_of, summarized
from jbayes.results import Evidence, Fingerprint, fingerprint

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# Densities are evaluated this many at a time, so that any number of them shares one compiled program. A solver is too
# slow to run on so many spare ones, so it gets few.
_CHUNK, _FEW = 2048, 64
# The working memory of such a chunk, and of one pass of a compiled loop.
_CHUNK_BYTES, _LOOP_BYTES = 1 << 26, 1 << 24
# A solver passes over its state about so many times.
_SOLVER_STEPS = 1000
NOT_FINITE = (
    "The integral over {} is not finite. Give each variable that the data leave undetermined a proper prior, and check "
    "the parameters of the distributions."
)
_solved: weakref.WeakKeyDictionary[Graph, bool] = weakref.WeakKeyDictionary()


@record
class Reduced:
    """What is left is one unconstrained vector of the ``continuous`` variables, and the ``discrete`` ones.

    ``held`` are hyperparameters, which are not integrated over. The ``dropped`` terms are no part of the evidence. An
    angle ranges over one turn about its entry of ``center``.
    """

    target: Target
    integrals: tuple[ExactDraw, ...]
    held: dict[str, Any]
    center: Any
    graph: Graph = static()
    continuous: tuple[str, ...] = static()
    discrete: tuple[str, ...] = static()
    dropped: frozenset[str] = static()

    @property
    def integrated(self) -> tuple[str, ...]:
        return tuple(name for name in self.graph.latent if any(name in part.names for part in self.integrals))

    @property
    def size(self) -> int:
        return self.graph.dimension(self.continuous)

    @property
    def angles(self) -> np.ndarray:
        variables = [self.graph.variables[name] for name in self.continuous]
        return np.array([v.circular for v in variables for _ in range(v.unconstrained_size or 0)], bool)

    @property
    def may_be_infinite(self) -> bool:
        """Whether a flat prior is left, so that a method's failure may mean that there is no finite integral."""
        improper = any(self.graph.variables[name].improper for name in self.continuous)
        return improper and self.target.program.states_priors

    @property
    def may_round(self) -> bool:
        """Whether the density may be NaN where it has mass, since rounding spoils a Gaussian integral there."""
        return any(isinstance(integral, Gaussian) for integral in self.integrals)

    @property
    def item_bytes(self) -> int:
        return 4 * evaluate.working_bytes(self.target)

    @property
    def batch_size(self) -> int:
        """How many evaluations a compiled loop makes at once: a power of 2 that keeps its memory bounded."""
        fitting = int(np.clip(_LOOP_BYTES // self.item_bytes, 1, _FEW if self.solved else _CHUNK // 2))
        return 1 << (fitting.bit_length() - 1)

    @property
    def work(self) -> int:
        """What an evaluation costs, in bytes worked through."""
        return self.item_bytes * (_SOLVER_STEPS if self.solved else 1)

    @property
    def solved(self) -> bool:
        """Whether the density comes from a solver, whose gradient is inexact and has no forward derivative."""
        if self.graph not in _solved:
            _solved[self.graph] = reverse_only(lambda target: evaluate.run_anywhere(target).log_probs, self.target)
        return _solved[self.graph]

    def given(self, states: Values) -> Target:
        """The target in which only the continuous variables that are left are latent."""
        blanks = {name: self.graph.blank(name) for name in self.integrated}
        return evaluate.observe(self.target, {**blanks, **self.held, **states})

    def locate(self, values: Values) -> tuple[Float[Array, " size"], dict[str, Array]]:
        """The vector and the states at some values of the latent variables."""
        states = {name: values[name] for name in self.discrete}
        return unconstrained.to_vector(self.given(states), values), states

    def values(self, vector: Float[Array, " size"], states: Values) -> tuple[dict[str, Array], Array]:
        """Every latent variable, with a typical value for those that are integrated out, and the log Jacobian."""
        trace, log_jacobian = unconstrained._run(self.given(states), vector)
        values = {name: trace.values[name] for name in self.graph.latent}
        for integral in self.integrals:
            # The integral does not depend on these values, so neither does its derivative.
            values |= integral.typical(Point(lax.stop_gradient({**self.target.data, **values})))
            values |= lax.stop_gradient({name: values[name] for name in integral.names})
        return values, log_jacobian

    def log_density(self, vector: Float[Array, " size"], states: Values) -> Array:
        """NaN where it is not defined."""
        values, log_jacobian = self.values(vector, states)
        skipped = self.dropped.union(*(integral.replaces for integral in self.integrals))
        terms = evaluate.run_at(self.target, values).log_probs
        total = evaluate.Trace(log_probs={n: term for n, term in terms.items() if n not in skipped}).log_density()
        point = Point({**self.target.data, **values})
        excess = sum(integral.excess(point) for integral in self.integrals) + log_jacobian
        beyond = jnp.any(jnp.abs(vector - self.center)[self.angles] > np.pi)
        return jnp.where(beyond | (total == -jnp.inf), -jnp.inf, total + excess)

    def unless_invalid(self, vectors: Float[np.ndarray, "n size"], states: Values) -> np.ndarray:
        """:meth:`log_densities`, which are NaN only by rounding. Where the model itself is not defined, they are -∞."""
        if not np.isnan(logs := self.log_densities(vectors, states)).any():
            return logs
        return np.where(np.isnan(in_chunks(_log_joint, self, (vectors, dict(states)))), -np.inf, logs)

    def log_densities(self, vectors: Float[np.ndarray, "n size"], states: Values | None = None) -> np.ndarray:
        return in_chunks(_log_density, self, (vectors, dict(states or {})))

    def slopes(self, vectors: Float[np.ndarray, "n size"]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The log densities, and their gradients in the held variables."""
        return in_chunks(_slope, self, vectors, _CHUNK // 8)

    def mode_from(self, start: Float[np.ndarray, " size"]) -> Mode:
        return jax.device_get(_mode_from(self, start))

    def compile_ahead(self) -> None:
        """Let :meth:`mode_from` compile on an idle core, while the caller finds its starts."""
        _mode_from.compile_ahead(self, self.center)

    def locate_all(self, values: Values) -> tuple[Float[np.ndarray, "n size"], dict[str, np.ndarray]]:
        return in_chunks(_location, self, {name: values[name] for name in (*self.continuous, *self.discrete)})


def _slope(vector: Array, reduced: Reduced) -> tuple[Array, dict[str, Array]]:
    slope = jax.value_and_grad(lambda held: dataclasses.replace(reduced, held=held).log_density(vector, {}))
    return slope(reduced.held)


def _log_density(point: tuple[Array, Values], reduced: Reduced) -> Array:
    return reduced.log_density(*point)


def _log_joint(point: tuple[Array, Values], reduced: Reduced) -> Array:
    return unconstrained.log_density(reduced.given(point[1]), point[0])


def _location(values: Values, reduced: Reduced) -> Any:
    return reduced.locate(values)


def nearest_mode(reduced: Reduced, start: Array) -> Mode:
    return find_mode(lambda x: reduced.log_density(x, {}), start)


_mode_from = jit(nearest_mode, effort=Effort.SHORT)


def in_chunks(function: Any, reduced: Reduced, arrays: Any, most: int = _CHUNK) -> Any:
    """``function(entry, reduced)`` for each entry along the leading axis of the arrays."""
    if tracing():
        return lax.map(lambda entry: function(entry, reduced), arrays, batch_size=reduced.batch_size)
    count = len(jax.tree.leaves(arrays)[0])
    size = int(np.clip(_CHUNK_BYTES // reduced.item_bytes, _FEW, _FEW if reduced.solved else most))

    def chunk(start: int) -> Any:
        rows = np.minimum(np.arange(start, start + size), count - 1)
        own = jax.tree.map(lambda x: x[rows], arrays), (size,)
        return map_problems(function, item_bytes=reduced.item_bytes, own=own, reduced=(reduced, ()))

    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *map(chunk, range(0, count, size)))


def reduce(
    target: Target,
    held: Values | None = None,
    unscored: Collection[str] = (),
    keep_prior: bool = False,
    may_sum: bool = False,
) -> Reduced:
    """``held`` are latent variables that stay at given values. The priors of the ``unscored`` ones are dropped."""
    graph, held = graph_of(target), dict(held or {})
    names = tuple(name for name in graph.latent if name not in held)
    integrals = eliminate(target, names, keep_prior, may_sum)
    left = [name for name in names if not any(name in integral.names for integral in integrals)]
    discrete = tuple(name for name in left if graph.variables[name].discrete)
    fixed = [name for name, variable in graph.variables.items() if variable.role == "fixed"]
    reduced = Reduced(
        target,
        summarized(integrals, target) if left or held else integrals,
        held,
        None,
        graph,
        tuple(name for name in left if name not in discrete),
        discrete,
        frozenset([*fixed, *unscored]),
    )
    return dataclasses.replace(reduced, center=np.zeros(reduced.size, float_dtype()))


def labelled(reduced: Reduced, found: Estimate) -> Evidence:
    target, scored = reduced.target, (name for name in reduced.graph.latent if name not in reduced.dropped)
    flat = [name for name in scored if target.variables[name].improper or has_flat_entries(target.data, name)]
    # Flat priors on different numbers of entries do not cancel either, so the shape is part of the label.
    improper = tuple(label(name, target.variables[name].shape) for name in flat if target.program.states_priors)
    return Evidence(*found[:2], data_of(target), found.method, reduced.integrated, (), improper, found.reasons)


def data_of(target: Target) -> Fingerprint | None:
    """None where a model has its data in a factor or a bare log density, so that they cannot be told from inputs."""
    tied = target.program.tied_names
    names = tuple(name for name, v in target.variables.items() if v.role == "observed" and name not in tied)
    return _fingerprint(target, names) if names else None


@jit(effort=Effort.ONCE, static_argnums=1)
def _fingerprint(target: Target, names: tuple[str, ...]) -> Fingerprint:
    trace, parts = evaluate.run_anywhere(target), []
    for name in names:
        value = trace.values[name].astype(float)
        kept = jnp.broadcast_to(kept_entries(trace.distributions[name]), value.shape)
        parts.append(fingerprint(jnp.where(kept & jnp.isfinite(value), value, 0).ravel(), kept.astype(float).ravel()))
    return jax.tree.map(lambda *numbers: sum(numbers), *parts)
