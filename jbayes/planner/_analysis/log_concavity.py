"""The proof that a posterior is log-concave, as that of a generalised linear model is. It then has one mode."""

from __future__ import annotations

import functools

import numpyro.distributions as dist

from jbayes.planner._analysis.affine import prove_affine
from jbayes.planner._analysis.graph import Graph, Term, is_real
from jbayes.planner._analysis.nodes import Node, Unproved

# The node in which each family's log density is concave. For a Poisson count, it is concave in that node's log.
_CONCAVE_IN = {
    **dict.fromkeys([dist.Normal, dist.Laplace, dist.MultivariateNormal], "residual"),
    **dict.fromkeys([dist.BernoulliLogits, dist.BinomialLogits], "logits"),
    dist.Poisson: "rate",
}
_COPIES = frozenset(["broadcast_in_dim", "reshape", "convert_element_type"])


@functools.lru_cache(maxsize=256)
def is_log_concave(graph: Graph) -> bool:
    """Whether every variable is real, and every term is concave in an affine function of them."""
    if not all(is_real(graph, name) for name in graph.latent):
        return False
    try:
        for term in graph.terms.values():
            if term.log_prob.depends:
                prove_affine(_argument(term), graph.latent)
    except Unproved:
        return False
    return True


def _argument(term: Term) -> Node:
    role = _CONCAVE_IN.get(term.kind, "")
    own = ("residual", "loc", "value") if role == "residual" else (role,)
    if role not in term.nodes or any(node.depends for name, node in term.nodes.items() if name not in own):
        raise Unproved(f"{term} is not known to be log-concave")
    return _log_of(term.nodes[role]) if term.kind is dist.Poisson else term.nodes[role]


def _log_of(node: Node) -> Node:
    """The log of a rate, up to that of any exposure."""
    varying = [operand for operand in node.inputs if operand.depends]
    if node.op == "exp":
        return varying[0]
    if len(varying) == 1 and (node.op in _COPIES or node.op == "mul"):
        return _log_of(varying[0])
    raise Unproved("a rate is not an exponential")
