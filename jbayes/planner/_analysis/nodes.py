"""A traced computation as a flat graph of single arrays, and its evaluation."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jbayes._backend.cpu.batch_last import CALLS
from jbayes._core.inputs import is_tracer
from jbayes.models import Values

_IDENTITIES = frozenset(["copy", "stop_gradient", "name"])
_numbers = itertools.count()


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
        result = self.source.bind(*operands, **{**self.params, **changes})
        return result[self.output] if self.source.multiple_results else result

    def __repr__(self) -> str:
        return f"{self.op}{list(self.shape)}"


@dataclasses.dataclass(frozen=True, eq=False)
class _Whole:
    """A ``custom_vjp`` call, bound as a primitive is. Its own gradient may be the only one, so it is not inlined."""

    jaxpr: Any
    equation: Any
    multiple_results = True

    def bind(self, *operands: Any) -> list[Any]:
        given = {
            atom: x for atom, x in zip(self.equation.invars, operands, strict=True) if not isinstance(atom, Literal)
        }
        alone = self.jaxpr.replace(constvars=[], invars=[*given], outvars=self.equation.outvars, eqns=[self.equation])
        return jax.core.eval_jaxpr(alone, (), *given.values())


def flatten(program: Any, inputs: Sequence[Node], known: dict[Any, Any] | None = None) -> list[Node]:
    """The output nodes of a jaxpr, with every call inlined but those of a ``custom_vjp``."""
    known = {} if known is None else known
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())

    def constant(value: Any, aval: Any) -> Node:
        key = id(value) if aval.shape or isinstance(value, jax.Array) else (repr(np.asarray(value).item()), aval.dtype)
        if key not in known:
            # A jaxpr shares the user's array, which may be changed in place later.
            own = np.array(value) if isinstance(value, np.ndarray) and aval.shape else value
            known[key], known["held", key] = Node("constant", aval.shape, aval.dtype, frozenset(), own), value
        return known[key]

    def read(atom: Any) -> Node:
        return constant(atom.val, atom.aval) if isinstance(atom, Literal) else nodes[atom]

    nodes = {var: constant(value, var.aval) for var, value in zip(jaxpr.constvars, constants, strict=True)}
    nodes.update(zip(jaxpr.invars, inputs, strict=True))
    for equation in jaxpr.eqns:
        op, operands = equation.primitive.name, tuple(map(read, equation.invars))
        whole = op == "custom_vjp_call"
        if op in CALLS and not whole:
            results = flatten(equation.params[CALLS[op]], operands, known)
        elif op in _IDENTITIES or (op == "convert_element_type" and operands[0].dtype == equation.params["new_dtype"]):
            results = list(operands)
        else:
            depends = frozenset().union(*(operand.depends for operand in operands))
            source, params = (_Whole(jaxpr, equation), {}) if whole else (equation.primitive, equation.params)
            shared = depends, source, operands, params
            new = [Node(op, var.aval.shape, var.aval.dtype, *shared, k) for k, var in enumerate(equation.outvars)]
            results = known.setdefault((source, operands, tuple(sorted(params.items()))), new)
        nodes.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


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
