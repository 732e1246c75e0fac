"""The proof of conjugacy: that a term of the log density is a kernel of a conjugate family in one variable.

The table of conjugate pairs must have a row for the term's distribution and the one parameter that holds the variable.
That parameter must then be a power of the variable's entries times something free of them, in a form that the family
is closed under.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpyro.distributions as dist

from jbayes.conjugate import PAIRS, Family, Pair
from jbayes.planner._analysis.graph import Graph, Term
from jbayes.planner._analysis.indexing import EVERYWHERE, is_copy, spread_scalar
from jbayes.planner._analysis.nodes import Node, Point, Unproved, literal
from jbayes.planner._analysis.powers import Power, power_of


@dataclasses.dataclass(frozen=True)
class Conjugacy:
    """The row of the table that fits a term, the ``node`` of its parameter, and that node's form in the variable."""

    term: Term
    pair: Pair
    node: Node
    power: Power

    def statistics(self, point: Point) -> tuple[Any, ...]:
        return self.pair.statistics(lambda role: point[self.term.nodes[role]].astype(float))


def prior_family(graph: Graph, name: str) -> Family | None:
    """The conjugate family that a variable's prior belongs to."""
    term = graph.terms[name]
    if not term.nodes or (term.kind is dist.Uniform and [literal(term.nodes[e]) for e in ("low", "high")] != [0, 1]):
        return None
    return next((family for family, pairs in PAIRS.items() if (term.kind, "value") in pairs), None)


def has_prior_in(*families: Family) -> Callable[[Graph, str], bool]:
    return lambda graph, name: prior_family(graph, name) in families


def require_plain_prior(graph: Graph, name: str) -> Term:
    """A variable's own term, if it has a constant support and does not feed on the variable."""
    if graph.variables[name].support is None:
        raise Unproved(f"{name} is masked, or its support depends on other values")
    if name in graph.terms[name].parents:
        raise Unproved(f"the entries of {name} depend on each other")
    return graph.terms[name]


def prove_conjugate(term: Term, name: str, family: Family, logged: bool = False) -> Conjugacy:
    """With ``logged``, the variable is the log of a scale. The log of a rate is left to the general kernel."""
    used = term.uses(name)
    role = next((role for role in sorted(used) if (term.kind, role) in PAIRS[family]), None)
    if role is None or (logged and role in ("rate", "value")):
        where = f"the {min(used)} of " if used else ""
        raise Unproved(f"{name} is in {where}{term}, which is no {family} kernel in it")
    # A multivariate normal computes its scale_tril from whichever matrix it was given.
    if others := used - {role, *(["scale_tril"] if role.endswith("_matrix") else [])}:
        raise Unproved(f"{name} is in the {min(others)} of {term.name}")
    node, parameter = term.nodes[role], f"the {role} of {term.name}"
    try:
        power = power_of(node, name, logged)
    except Unproved as error:
        raise Unproved(f"{parameter} {error}") from None
    if family is Family.GAMMA and term.kind is dist.MultivariateNormal and power.route != EVERYWHERE:
        raise Unproved(f"{name} scales only parts of {parameter}")
    if family in (Family.BETA, Family.DIRICHLET) and not power.bare:
        raise Unproved(f"{parameter} are not just entries of {name}")
    if family in (Family.WISHART, Family.INVERSE_WISHART) and not _holds_whole_matrices(node, name):
        raise Unproved(f"{parameter} is not a multiple of {name}")
    return Conjugacy(term, PAIRS[family][term.kind, role], node, power)


def _holds_whole_matrices(node: Node, name: str) -> bool:
    """Whether each matrix in a node is a number times one of the variable's."""
    while node.op != "input":
        operand, *others = sorted(node.inputs, key=lambda operand: name not in operand.depends)
        rank = len(node.shape)
        if node.op in ("mul", "div"):
            whole = spread_scalar(others[0]) is not None and (node.op == "mul" or operand is node.inputs[0])
        elif node.op == "broadcast_in_dim":
            whole = tuple(node.params["broadcast_dimensions"][-2:]) == (rank - 2, rank - 1)
        elif node.op == "gather":
            offsets, sizes = node.params["dimension_numbers"].offset_dims, node.params["slice_sizes"]
            whole = is_copy(node) and tuple(offsets[-2:]) == (rank - 2, rank - 1) and sizes[-2:] == node.shape[-2:]
        else:
            whole = node.op in ("squeeze", "slice", "reshape") and node.params.get("dimensions") in (None, (0,))
        if not whole or operand.shape[-2:] != node.shape[-2:] or any(name in other.depends for other in others):
            return False
        node = operand
    return True
