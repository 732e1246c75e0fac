"""Proofs that a node is affine in some variables, and its coefficients."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from jbayes.planner._analysis.indexing import (
    Route,
    in_order,
    is_copy,
    is_in_order,
    moved,
    moved_route,
    push_forward,
    spread_scalar,
)
from jbayes.planner._analysis.nodes import Node, Point, Unproved, literal, propagate

if TYPE_CHECKING:
    from jaxtyping import Array

_ENTRYWISE = frozenset(["add", "add_any", "sub", "neg", "mul", "div"])
# The operands in which a primitive is jointly linear. Proofs rest on this table. A product is linear in either one.
_LINEAR = {
    **dict.fromkeys(["add", "add_any", "sub"], (0, 1)),
    **dict.fromkeys(["neg", "div", "reduce_sum", "cumsum"], (0,)),
    "triangular_solve": (1,),
    "scatter-add": (0, 2),
}
PRODUCTS = frozenset(["mul", "dot_general", "conv_general_dilated"])


def linear_positions(node: Node, varying: Sequence[int]) -> Sequence[int]:
    """The operands in which a node is jointly linear. That of a product is the first of those that are ``varying``."""
    return varying[:1] if node.op in PRODUCTS else moved(node) or _LINEAR.get(node.op, ())


def _linear_operands(node: Node, names: Collection[str]) -> Collection[int]:
    varying = [k for k, operand in enumerate(node.inputs) if not operand.depends.isdisjoint(names)]
    linear = linear_positions(node, varying)
    if not set(varying) <= set(linear):
        raise Unproved(f"is not linear in {', '.join(sorted(node.depends.intersection(names)))} (at `{node.op}`)")
    return linear


@dataclasses.dataclass(frozen=True)
class Offset:
    """What is left of a node where the variables are 0: the other latent variables in it, and the nodes that vanish."""

    depends: frozenset[str]
    zeros: frozenset[Node]


def prove_affine(root: Node, names: Collection[str]) -> Offset:
    """Prove that a node is affine in these variables together. A product of two of them is not."""

    def remainder(node: Node, rest: dict[Node, frozenset[str] | None]) -> frozenset[str] | None:
        if node.op == "input":
            return None
        linear = _linear_operands(node, names)
        parts = [rest.get(x, None if literal(x) == 0 else x.depends) for x in node.inputs]
        vanishes = all(parts[k] is None for k in linear) and (node.op != "gather" or is_copy(node))
        return None if vanishes else frozenset().union(*filter(None, parts))

    rest = propagate(root, names, remainder)
    return Offset(rest.get(root, root.depends) or frozenset(), frozenset(n for n, left in rest.items() if left is None))


@dataclasses.dataclass(frozen=True)
class Linear:
    """How one variable v enters an affine node: as A (c ∘ v).

    ``route`` is not None if each row of A has at most one entry. c is the product of ``scales``, nodes with exponent ±1
    that hold one number or one for each entry of v, and ``scaled`` are the nodes that apply them. A then depends on
    data alone. Where other latent variables enter in any other way, ``scales`` is None, and A holds it all.
    """

    route: Route | None
    scales: tuple[tuple[Node, int], ...] | None = ()
    scaled: frozenset[Node] = frozenset()


def linear_form(root: Node, name: str) -> Linear:
    """The form of a node that is proved affine."""
    return propagate(root, [name], functools.partial(_follow, name))[root]


def _follow(name: str, node: Node, forms: dict[Node, Linear]) -> Linear:
    if node.op == "input":
        return Linear(in_order(node))
    given = {x: forms[x] for x in node.inputs if x in forms}
    (operand, first), routes = next(iter(given.items())), {form.route for form in given.values()}
    if moved(node) is not None and None not in routes:
        route = moved_route(node, {x: form.route for x, form in given.items()})
    else:
        route = first.route if node.op in _ENTRYWISE and len(routes) == 1 else None
    if first.scales is None or len({form.scales for form in given.values()}) > 1:
        return Linear(route, None)
    scaled, linear = frozenset().union(*(form.scaled for form in given.values())), _linear_operands(node, [name])
    live = [x for k, x in enumerate(node.inputs) if k not in linear and x.depends]
    if not live:
        return Linear(route, first.scales, scaled)
    if node.op in ("mul", "div"):
        aligned = is_in_order(operand, first.route) and live[0].shape == operand.shape == node.shape
        if (scale := spread_scalar(live[0]) or (live[0] if aligned else None)) is not None:
            scales = sorted([*first.scales, (scale, 1 if node.op == "mul" else -1)], key=lambda pair: pair[0].number)
            return Linear(route, tuple(scales), scaled | {node})
    return Linear(route, None)


def apply_linear(root: Node, name: str, form: Linear, point: Point, vector: Array) -> Array:
    """A ``vector``, flattened."""
    return push_forward(root, name, vector, point, lambda n: None if n in form.scaled else _linear_operands(n, [name]))


def column_scale(form: Linear, point: Point) -> Array | float:
    """c, with one entry or one for each of the variable's."""
    scale = 1.0
    for node, exponent in form.scales or ():
        scale = scale * point[node].ravel() ** exponent
    return scale
