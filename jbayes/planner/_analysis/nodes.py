"""The one walk of the jaxpr, which makes it a flat graph of single arrays. Every proof reads that graph."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._core.inputs import is_tracer
from jbayes._tracing import jaxprs
from jbayes.models import Values

_IDENTITIES = frozenset(["copy", "stop_gradient", "name"])
# Such a call is not inlined, since its own gradient may be the only one. Its node's source is its equation.
_CUSTOM_VJP = "custom_vjp_call"
_numbers = itertools.count()
T = TypeVar("T")


class Unproved(Exception):
    """An update's conditions could not be proved. The message says why, for the plan to print."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One array: an ``"input"`` named by ``source``, a ``"constant"``, or an output of the primitive named ``op``.

    ``depends`` holds the latent variables that it is computed from. Equal computations are one node.
    """

    op: str
    shape: tuple[int, ...]
    dtype: Any
    depends: frozenset[str]
    source: Any
    inputs: tuple[Node, ...] = ()
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    output: int = 0
    number: int = dataclasses.field(default_factory=lambda: next(_numbers))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def bind(self, *operands: Any, **changes: Any) -> Any:
        """This node's operation on other operands."""
        if self.op == _CUSTOM_VJP:
            return jaxprs.bind(self.source, operands)[self.output]
        result = self.source.bind(*operands, **{**self.params, **changes})
        return result[self.output] if self.source.multiple_results else result

    def __repr__(self) -> str:
        return f"{self.op}{list(self.shape)}"


def flatten(program: Any, inputs: Sequence[Node]) -> list[Node]:
    """The output nodes of a jaxpr, with its calls inlined."""
    known: dict[Any, Any] = {}

    def constant(value: Any, aval: Any) -> Node:
        key = id(value) if aval.shape or isinstance(value, jax.Array) else (repr(np.asarray(value).item()), aval.dtype)
        if key not in known:
            # A jaxpr shares the user's array, which may be changed in place later.
            own = np.array(value) if isinstance(value, np.ndarray) and aval.shape else value
            known[key], known["held", key] = Node("constant", aval.shape, aval.dtype, frozenset(), own), value
        return known[key]

    def rule(equation: Any, operands: list[Node]) -> list[Node]:
        op, params = equation.primitive.name, equation.params
        if op != _CUSTOM_VJP and (called := jaxprs.callee(equation)) is not None:
            return jaxprs.interpret(called, operands, rule, constant)
        if op in _IDENTITIES or (op == "convert_element_type" and operands[0].dtype == params["new_dtype"]):
            return operands
        depends = frozenset().union(*(operand.depends for operand in operands))
        shared = depends, equation if op == _CUSTOM_VJP else equation.primitive, tuple(operands), params
        new = [Node(op, var.aval.shape, var.aval.dtype, *shared, k) for k, var in enumerate(equation.outvars)]
        return new if op == _CUSTOM_VJP else known.setdefault((*shared[1:3], tuple(sorted(params.items()))), new)

    return jaxprs.interpret(program, inputs, rule, constant)


def product_terms(node: Node) -> int:
    """How many terms each entry of a ``dot_general`` sums."""
    return math.prod(node.inputs[0].shape[axis] for axis in node.params["dimension_numbers"][0][0])


def ancestry(roots: Iterable[Node], within: Callable[[Node], Any]) -> list[Node]:
    """The nodes that are reached from ``roots`` through nodes that are ``within``, each after its operands."""
    found: set[Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in found and within(node):
            found.add(node)
            pending.extend(node.inputs)
    return sorted(found, key=lambda node: node.number)


def propagate(root: Node, names: Collection[str], rule: Callable[[Node, dict[Node, T]], T]) -> dict[Node, T]:
    """A fact for each node between these variables and ``root``: ``rule(node, the facts so far)``, operands first."""
    facts: dict[Node, T] = {}
    for node in ancestry([root], lambda node: not node.depends.isdisjoint(names)):
        facts[node] = rule(node, facts)
    return facts


def literal(node: Node) -> float | None:
    """The one number that fills a node, if it is written in the model. Data never count: they may change."""
    while node.op in ("broadcast_in_dim", "reshape") or (
        node.op == "convert_element_type" and jnp.issubdtype(node.dtype, jnp.floating)
    ):
        node = node.inputs[0]
    if (
        node.op != "constant"
        or not node.size
        or is_tracer(node.source)
        or jnp.issubdtype(node.dtype, jax.dtypes.extended)
    ):
        return None
    entries = np.asarray(node.source).ravel()
    return float(entries[0]) if np.isrealobj(entries) and np.all(entries == entries[0]) else None


class Point:
    """The values of nodes at given data and latent variables, computed when asked for. ``fixed`` overrides nodes."""

    def __init__(self, inputs: Values, fixed: Mapping[Node, Any] | None = None) -> None:
        self.inputs, self._values = inputs, dict(fixed or {})

    def __getitem__(self, root: Node) -> Any:
        for node in ancestry([root], lambda node: node not in self._values):
            if node.op in ("input", "constant"):
                value = jnp.asarray(self.inputs[node.source] if node.op == "input" else node.source, node.dtype)
            else:
                value = node.bind(*(self._values[operand] for operand in node.inputs))
            self._values[node] = value
        return self._values[root]

    def replace(self, values: Values) -> Point:
        """The point with other values for some latent variables. What does not depend on them is not computed again."""
        kept = {node: value for node, value in self._values.items() if node.depends.isdisjoint(values)}
        return Point({**self.inputs, **values}, kept)
