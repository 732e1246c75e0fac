"""What a field's design reads from the rest of the graph: arrays of data, and the atoms."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from jbayes.models import Values
from jbayes.planner._analysis.indexing import bind_moved, is_copy, moved
from jbayes.planner._analysis.nodes import Node, Point
from jbayes.planner._fields.structure import Field, Quadratic, in_order, indices, operands

if TYPE_CHECKING:
    from jaxtyping import Array

# A matrix of up to this many rows may as well be dense.
_SMALL_MATRIX = 32


class Source(NamedTuple):
    """A node's ``"value"``, the ``"places"`` from which a move copies, the ``"inverse"`` of a triangular solve's
    matrix, or the ``"weight"`` of a quadratic.
    """

    kind: str
    node: Node


class Sources(NamedTuple):
    """``nodes`` are those to be worked out as polynomials, each after its operands.

    Atoms come from sources that are ``moving`` with latent variables, and in a batch from those of ``each`` data set.
    """

    nodes: tuple[Node, ...]
    of_data: tuple[Source, ...]
    moving: tuple[Source, ...]
    each: tuple[Source, ...]

    @property
    def of_atoms(self) -> tuple[Source, ...]:
        return *self.moving, *self.each


def is_expanded(field: Field, node: Node) -> bool:
    """Whether it is worked out from its operands."""
    return field.varies(node) or _keeps_one_term(node) or node in _matrix_sums(field)


def _keeps_one_term(node: Node) -> bool:
    """Whether the hyperparameters set it by an operation that leaves each entry a product of atoms."""
    if not node.depends or node.dtype.kind != "f":
        return False
    return node.op in ("mul", "div", "neg") or (is_copy(node) and not any(index.depends for index in indices(node)))


@functools.lru_cache(maxsize=256)
def _matrix_sums(field: Field) -> frozenset[Node]:
    """The sums in square matrices that multiply the field, such as D - ρW. As atoms, their zeros would be lost."""

    def is_sum(node: Node) -> bool:
        large_square = len(node.shape) == 2 and node.shape[0] == node.shape[1] > _SMALL_MATRIX
        return node.op in ("add", "sub") and bool(node.depends) and large_square

    def terms(node: Node) -> Sequence[Node]:
        return parts(node)[: 1 if node.op == "div" else None] if is_sum(node) or _keeps_one_term(node) else ()

    matrices = [x for node in field.affine if node.op == "dot_general" for x in node.inputs if not field.varies(x)]
    return frozenset(filter(is_sum, in_order(matrices, terms)))


def parts(node: Node) -> Sequence[Node]:
    """The operands that hold numbers to work with."""
    if node.op in ("triangular_solve", "scatter-add"):
        return node.inputs[1:] if node.op == "triangular_solve" else node.inputs[::2]
    return operands(node) if (copied := moved(node)) is None else [node.inputs[k] for k in copied]


@functools.lru_cache(maxsize=256)
def sources_of(field: Field) -> Sources:
    nodes = in_order(field.affine, lambda node: parts(node) if is_expanded(field, node) else ())
    found = {Source("weight", quadratic.node): quadratic.scaled for quadratic in field.quadratics}
    for node in nodes:
        if not is_expanded(field, node):
            found[Source("value", node)] = node.depends
        elif node.op == "triangular_solve":
            found[Source("inverse", node)] = node.inputs[0].depends
        elif node.op == "scatter-add" or (moved(node) is not None and not keeps_order(node)):
            found[Source("places", node)] = frozenset()
    moving = tuple(source for source, depends in found.items() if not depends.isdisjoint(field.graph.latent))
    each = tuple(source for source, depends in found.items() if depends and source not in moving)
    return Sources(tuple(nodes), tuple(source for source in found if not found[source]), moving, each)


def keeps_order(node: Node) -> bool:
    """Whether a move only broadcasts or reshapes, which needs no data."""
    plain = node.op in ("broadcast_in_dim", "squeeze", "convert_element_type")
    return plain or (node.op == "reshape" and node.params["dimensions"] is None)


def shape_of(source: Source) -> tuple[int, ...]:
    return source.node.inputs[0].shape if source.kind == "inverse" else source.node.shape


def evaluate(field: Field, sources: Sequence[Source], inputs: Values) -> list[Array]:
    """Given the data, and any hyperparameters that they depend on. The field itself does not matter."""
    ones = {name: jnp.ones(field.graph.variables[name].shape) for name in field.graph.latent}
    point = Point({**ones, **inputs, **{name: jnp.zeros_like(ones[name]) for name in field.names}})
    weighted = [quadratic for quadratic in field.quadratics if Source("weight", quadratic.node) in sources]
    weights = _weights(field, weighted, point.inputs) if weighted else {}

    def one(kind: str, node: Node) -> Array:
        if kind == "inverse":
            matrix = point[node.inputs[0]]
            return node.bind(matrix, jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape))
        return _places(node, point) if kind == "places" else weights[node] if kind == "weight" else point[node]

    return [one(*source) for source in sources]


def atoms(field: Field, sources: Sequence[Source], inputs: Values) -> Array:
    """The number 1, and then each atom and its reciprocal."""
    found = jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, evaluate(field, sources, inputs))])
    return jnp.concatenate([jnp.ones(1), jnp.stack([found, 1 / found], 1).ravel()])


def _places(node: Node, point: Point) -> Array:
    """For each entry, its place from 1 on among the entries of all operands, or 0 if it is filled in.

    For a scatter, it is the place from 1 on to which each update is added, or 0 if that is dropped.
    """
    if node.op == "scatter-add":
        added = functools.partial(node.bind, jnp.zeros(node.shape), point[node.inputs[1]])
        return jax.vjp(added, jnp.zeros(node.inputs[2].shape))[1](1 + jnp.arange(1.0 * node.size).reshape(node.shape))[
            0
        ].astype(int)
    copied, start, given = moved(node) or (), 1, []
    for k, operand in enumerate(node.inputs):
        if k in copied:
            given.append(jnp.arange(start, start := start + operand.size, dtype=jnp.int32).reshape(operand.shape))
        else:
            given.append(point[operand])
    return bind_moved(node, given)


def _weights(field: Field, quadratics: Sequence[Quadratic], inputs: Values) -> dict[Node, Array]:
    """The log density is linear in each quadratic, so the weights are its gradient."""
    nodes = [quadratic.node for quadratic in quadratics]

    def total(values: list[Array]) -> Array:
        point = Point(inputs, dict(zip(nodes, values, strict=True)))
        return sum((point[term.log_prob].sum() for term in field.graph.touching(field.names)), jnp.zeros(()))

    return dict(zip(nodes, jax.grad(total)([jnp.zeros(node.shape, node.dtype) for node in nodes]), strict=True))
