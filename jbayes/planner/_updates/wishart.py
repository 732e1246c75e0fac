"""Exact draws of precision and covariance matrices: Wishart and inverse Wishart priors with Gaussian children."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from jbayes._core import variates
from jbayes._linalg import Dense
from jbayes.conjugate import Wishart
from jbayes.mcmc import Info, Targets, accept_finite
from jbayes.models import Values
from jbayes.planner._analysis.graph import Graph, Term
from jbayes.planner._analysis.indexing import Owners, is_copy, spread_scalar
from jbayes.planner._analysis.nodes import Node, Point
from jbayes.planner._updates.base import Block, Unproved, each_chain
from jbayes.planner._updates.natural_parameters import FromShares, Share, Statistics, require_plain_prior
from jbayes.planner._updates.scale_mixtures import kept

if TYPE_CHECKING:
    from jaxtyping import Array


def has_matrix_prior(term: Term) -> bool:
    return bool(term.nodes) and term.kind in (dist.Wishart, getattr(dist, "InverseWishart", None))


def matrix_block(graph: Graph, name: str) -> Block:
    prior = require_plain_prior(graph, name)
    inverse = prior.kind is not dist.Wishart
    role = "covariance_matrix" if inverse else "precision_matrix"
    shares = [_Scatter(graph, name, term, role) for term in graph.children(name)]
    children = ", ".join(share.term.name for share in shares)
    reason = f"it is the {role.replace('_', ' ')} of {children}" if shares else "it has no child"
    kernel = Matrices(name, (_Prior(graph, name, prior), *shares), inverse)
    return Block((name,), kernel, f"exact {'inverse ' * inverse}Wishart draw", reason)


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


class _Prior(Share):
    def statistics(self, point: Point, summary: None, precision: Any) -> Statistics:
        factor = point[self.term.nodes["scale_tril"]]
        matrices = Dense(factor.reshape(-1, *factor.shape[-2:]))
        scatter = jax.vmap(Dense.inverse)(matrices) if self.term.kind is dist.Wishart else matrices.matrix
        return {"dof": point[self.term.nodes["concentration"]].ravel(), "scatter": scatter}


class _Scatter(Share):
    def __init__(self, graph: Graph, name: str, term: Term, role: str) -> None:
        super().__init__(graph, name, term)
        if role not in term.nodes:
            raise Unproved(f"{name} is not the {role} of {term}")
        self.prove_power(role)
        if not _holds_whole_matrices(self.node, name):
            raise Unproved(f"the {role} of {term.name} is not a multiple of {name}")
        self.shape, self.inverse = graph.variables[name].shape, role == "covariance_matrix"

    def statistics(self, point: Point, summary: None, precision: Any) -> Statistics:
        term, size = self.term, self.shape[-1]
        multiple = point.replace({self.name: jnp.ones(self.shape)})[self.node][..., 0, :1]
        root = jnp.sqrt(1 / multiple if self.inverse else multiple)
        rows = kept(term, point, point[term.nodes["residual"]] * root).reshape(-1, size)
        counts = kept(term, point, jnp.ones(self.node.shape[:-2])).ravel()
        if self.size == size * size:
            return {"dof": counts.sum(keepdims=True), "scatter": (rows.T @ rows)[None]}
        index = self.owners(point).index
        found = Owners(None if index is None else index[:: size * size] // (size * size), self.size // (size * size))
        return {"dof": found.sum(counts), "scatter": found.sum(rows[:, :, None] * rows[:, None])}


@dataclasses.dataclass(frozen=True, eq=False)
class Matrices(FromShares):
    inverse: bool

    def step_all(self, key: Array, targets: Targets, states: Values, tuning: None) -> tuple[Values, Info]:
        def one(key: Array, dof: Array, scatter: Array) -> Array:
            precision = Wishart._of(dof=dof, root=jnp.linalg.cholesky(scatter).T)._draw(key, 1)[0]
            matrix = jnp.linalg.inv(precision) if self.inverse else precision
            return (matrix + matrix.T) / 2

        def draw(point: Point, key: Array) -> Array:
            sums = self.statistics(point)
            new = jax.vmap(one)(variates.split(key, len(sums["dof"])), sums["dof"], sums["scatter"])
            return new.reshape(point.inputs[self.name].shape)

        old = states[self.name]
        new = each_chain(draw, targets, states, variates.split(key, old.shape[-1]))
        return accept_finite({self.name: old}, {self.name: new})

    def log_ratio(self, point: Point, values: Values) -> Array:
        sums = self.statistics(point)

        def log_density(value: Array) -> Array:
            matrices, extra = value.reshape(sums["scatter"].shape), value.shape[-1] + 1
            precision = jnp.linalg.inv(matrices) if self.inverse else matrices
            power = sums["dof"] + (extra if self.inverse else -extra)
            return (jnp.sum(power * jnp.linalg.slogdet(precision)[1]) - jnp.sum(precision * sums["scatter"])) / 2

        return log_density(values[self.name]) - log_density(point.inputs[self.name])
