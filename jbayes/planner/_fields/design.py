"""A field's sparse design, read from the data.

A path that is built from its innovations has a dense design in them, and a banded one in its states. So each state of
a loop takes the place of an innovation among the unknowns. Likewise a sum of many entries, as in ``x - x.mean()``, is
an unknown of its own, tied to them by a constraint.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from jbayes.planner._analysis.indexing import moved
from jbayes.planner._analysis.nodes import Node, Unproved
from jbayes.planner._fields.polynomials import Polynomials, stacked
from jbayes.planner._fields.products import convolution_pairs, dot_pairs, grid_of, solve_pairs
from jbayes.planner._fields.recurrences import RECURRENT, STATE, recurrence_of
from jbayes.planner._fields.sources import Source, is_expanded, keeps_order, parts, shape_of, sources_of
from jbayes.planner._fields.structure import Field, Quadratic, sums_to_zero

# A state with no innovation of its own, such as a lag, is traced back through up to 2 to this power of others.
_DOUBLINGS = 9
# A sum of more unknowns than this becomes an unknown of its own, while there are no more than so many constraints.
_WIDE, _MOST_CONSTRAINTS = 40, 4


class Design(NamedTuple):
    """In ``size`` unknowns w, numbered from 1: the log density is Σ ``left`` · ``right`` + f(``predictors``).

    ``values`` are the field's variables, joined. Their Jacobian in w is the product of the ``stretches``. Each of the
    ``constraints`` is 0.
    """

    size: int
    left: Polynomials
    right: Polynomials
    predictors: Polynomials
    values: Polynomials
    stretches: Polynomials
    constraints: Polynomials

    def with_sites(self, first: int) -> Design:
        """With slope · η - (root · η)² / 2 in place of f. The slopes and then the roots are atoms from ``first`` on."""
        count = self.predictors.size
        slopes, roots = (Polynomials.of(count, atoms=first + k * count + np.arange(count)) for k in range(2))
        scaled = self.predictors.times(roots)
        left = stacked([self.left, slopes, scaled.times(Polynomials.of(count, -0.5))])
        return self._replace(left=left, right=stacked([self.right, self.predictors, scaled]), predictors=stacked([]))


def _spread(operand: Polynomials, shape: tuple[int, ...], to: tuple[int, ...]) -> Polynomials:
    return operand if operand.size == math.prod(to) else operand[np.broadcast_to(grid_of(shape), to)]


class _Reader:
    """Works out each node as polynomials."""

    def __init__(self, field: Field, data: Mapping[Source, np.ndarray]) -> None:
        self.field, self.found, self.count = field, dict[Node, Polynomials](), 1
        self.given = {source: array for source, array in data.items() if source.kind == "places"}
        self.numbers = {s: Polynomials.of(x.size, x.ravel()) for s, x in data.items() if s not in self.given}
        first = 1
        for source in sources_of(field).of_atoms:
            size = math.prod(shape_of(source))
            self.numbers[source] = Polynomials.of(size, atoms=np.arange(first, first := first + 2 * size, 2))
        self.variables = {name: self.unknowns(field.graph.variables[name].size) for name in field.names}
        self.constraints = [
            own.summed(np.zeros(own.size, int), 1).times(Polynomials.of(1, own.size**-0.5))
            for name, own in self.variables.items()
            if sums_to_zero(field.graph, name)
        ]
        for node in sources_of(field).nodes:
            self.found[node] = self.tied(self.read(node))

    def tied(self, sums: Polynomials) -> Polynomials:
        """The same entries, as new unknowns if they are few and wide."""
        if not 0 < sums.size <= _MOST_CONSTRAINTS - sum(own.size for own in self.constraints):
            return sums
        if min(len({*sums.unknowns[sums.rows == row]}) for row in range(sums.size)) <= _WIDE:
            return sums
        self.constraints.append((new := self.unknowns(sums.size)) + -sums.terms(np.flatnonzero(sums.unknowns)))
        return new + sums.terms(np.flatnonzero(sums.unknowns == 0))

    def unknowns(self, size: int) -> Polynomials:
        self.count += size
        return Polynomials.of(size, unknowns=np.arange(self.count - size, self.count))

    def read(self, node: Node) -> Polynomials:
        if not is_expanded(self.field, node):
            return self.numbers[Source("value", node)]
        if node.op in ("input", STATE):
            return self.unknowns(node.size) if node.op == STATE else self.variables[node.source]
        given = [self.found[part] for part in parts(node)]
        if node.op in RECURRENT:
            return given[0]
        if moved(node) is not None:
            return self.move(node, given)
        if node.op == "scatter-add":
            added = given[1].summed(self.given[Source("places", node)].ravel(), node.size + 1)
            return given[0] + added[1 + np.arange(node.size)]
        if node.op == "reduce_sum":
            shape = node.inputs[0].shape
            into = np.broadcast_to(np.expand_dims(grid_of(node.shape), node.params["axes"]), shape)
            return given[0].summed(into.ravel(), node.size)
        if node.op == "dot_general":
            return dot_pairs(node, given).summed(node.size)
        if node.op == "conv_general_dilated":
            return convolution_pairs(node, *given).summed(node.size)
        if node.op == "triangular_solve":
            return solve_pairs(node, self.numbers[Source("inverse", node)], given[0]).summed(node.size)
        first, *rest = (_spread(own, x.shape, node.shape) for own, x in zip(given, node.inputs, strict=True))
        if node.op in ("mul", "div"):
            return first.times(rest[0] if node.op == "mul" else rest[0].reciprocal())
        return -first if node.op == "neg" else first + (-rest[0] if node.op == "sub" else rest[0])

    def move(self, node: Node, given: list[Polynomials]) -> Polynomials:
        if not keeps_order(node):
            return stacked([Polynomials.of(1, 0.0), *given])[self.given[Source("places", node)]]
        if node.op != "broadcast_in_dim":
            return given[0]
        lengths = dict(zip(node.params["broadcast_dimensions"], node.inputs[0].shape, strict=True))
        return _spread(given[0], tuple(lengths.get(axis, 1) for axis in range(len(node.shape))), node.shape)

    def sides(self, quadratic: Quadratic) -> tuple[Polynomials, Polynomials]:
        """Its two factors, with the weight in the first."""
        node, weight = quadratic.node, self.numbers[Source("weight", quadratic.node)]
        if node.op == "dot_general":
            left, right, into = dot_pairs(node, [self.found[x] for x in node.inputs])
            return left.times(weight[into]), right
        left, right = (_spread(self.found[x], x.shape, node.shape) for x in quadratic[1:3])
        return left.times(weight), right


def _innovations(equations: Polynomials, states: np.ndarray, vanishing: np.ndarray, count: int) -> np.ndarray:
    """For each equation, the term that it is solved for, or -1.

    That is an unknown that no other open equation holds, so the equations are solved in turn and the map is triangular.
    Its coefficient has no ``vanishing`` atom, as it has between two equal times.
    """
    chosen, fresh = np.full(equations.size, -1), ~np.isin(equations.unknowns, np.r_[0, states])
    while True:
        open_terms = np.flatnonzero(fresh & (chosen[equations.rows] < 0))
        unknowns = equations.unknowns[open_terms]
        usable = ~vanishing[equations.atoms[open_terms]].any(1)
        alone = open_terms[usable & (np.bincount(unknowns, minlength=count)[unknowns] == 1)][::-1]
        if not len(alone):
            return chosen
        chosen[equations.rows[alone]] = alone


def _in_states(
    table: Polynomials, states: Polynomials, updates: Polynomials, vanishing: np.ndarray
) -> tuple[Polynomials, Polynomials]:
    """The table of each unknown in those that are kept, once a loop's equations are solved; and the stretches."""
    equations, everything = (states + -updates).substituted(table), np.arange(table.size)
    chosen = _innovations(equations, states.unknowns, vanishing, table.size)
    own = np.flatnonzero(equations.unknowns == states.unknowns[equations.rows])
    if not np.array_equal(equations.rows[own], np.arange(equations.size)):
        raise Unproved("it has a loop inside a loop")
    solved_for = np.where(chosen < 0, own, chosen)
    stretches = equations.terms(solved_for).coefficients().reciprocal()
    solutions = -equations.terms(np.setdiff1d(np.arange(len(equations.rows)), solved_for)).times(stretches)
    gone, rows = equations.unknowns[solved_for], everything.copy()
    rows[gone] = table.size + np.arange(len(gone))
    step = stacked([Polynomials.of(table.size, unknowns=everything), solutions])[rows]
    for _ in range(_DOUBLINGS):
        if not np.isin(step.unknowns, gone).any():
            return table.substituted(step), stretches
        step = step.substituted(step)
    raise Unproved("a state of its loop has no innovation of its own")


def design_of(field: Field, data: Mapping[Source, np.ndarray], atoms: np.ndarray) -> Design:
    """``data`` holds the value of each source that depends on the data alone, and ``atoms`` any values of those."""
    reader = _Reader(field, data)
    table, stretches = Polynomials.of(reader.count, unknowns=np.arange(reader.count)), []
    loops = (recurrence_of(node) for node in sources_of(field).nodes if node.op in RECURRENT and field.varies(node))
    for loop in dict.fromkeys(loops):
        states, updates = (stacked([reader.found[node] for node in nodes]) for nodes in loop[:2])
        table, stretch = _in_states(table, states, updates, atoms == 0)
        stretches.append(stretch)
    kept = np.unique(table.unknowns)
    table = dataclasses.replace(table, unknowns=np.searchsorted(kept, table.unknowns))
    sides = [reader.sides(quadratic) for quadratic in field.quadratics]

    def joined(arrays: Iterable[Polynomials]) -> Polynomials:
        return stacked(list(arrays)).substituted(table)

    left, right = (joined(pair[k] for pair in sides) for k in range(2))
    predictors, values = joined(reader.found[node] for node in field.predictors), joined(reader.variables.values())
    if not (constraints := joined(reader.constraints)).unknowns.all():
        raise Unproved("it holds a sum over the innovations of a loop")
    return Design(len(kept) - 1, left, right, predictors, values, stacked(stretches), constraints)
