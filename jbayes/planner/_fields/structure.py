"""Finding a latent Gaussian field in a graph.

The field is a set of real variables that enter the density only through affine nodes. The log density is then a sum of
*quadratics* of such nodes, as every Gaussian term gives, and of any function of other such nodes, the *predictors*.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from numpyro.distributions import constraints

from jbayes.planner._analysis.affine import linear_positions
from jbayes.planner._analysis.axes import ENTRYWISE
from jbayes.planner._analysis.graph import Graph, is_real
from jbayes.planner._analysis.indexing import is_copy, moved
from jbayes.planner._analysis.nodes import Node, Unproved, ancestry, literal
from jbayes.planner._fields.recurrences import RECURRENT, recurrence_of

# Independence proposals serve up to this many numbers beside the field.
_MOST_HYPERPARAMETERS = 12
# A real variable of up to this many entries that shares no affine node with the field is a hyperparameter.
FEW_ENTRIES = 2


class Quadratic(NamedTuple):
    """A product of two affine nodes that is added to the log density. Its weight depends on those ``scaled``."""

    node: Node
    left: Node
    right: Node
    scaled: frozenset[str]


@dataclasses.dataclass(frozen=True, eq=False)
class Field:
    """The variables ``names``, given the ``hyperparameters``. ``affine`` lists each such node after its operands."""

    graph: Graph
    names: tuple[str, ...]
    hyperparameters: tuple[str, ...]
    affine: tuple[Node, ...]
    quadratics: tuple[Quadratic, ...]
    predictors: tuple[Node, ...]

    @property
    def size(self) -> int:
        return sum(self.graph.variables[name].size for name in self.names)

    @property
    def is_whole(self) -> bool:
        """False for a block of a sweep, in which the other variables are given."""
        return len(self.names) + len(self.hyperparameters) == len(self.graph.latent)

    def varies(self, node: Node) -> bool:
        return not node.depends.isdisjoint(self.names)


def sums_to_zero(graph: Graph, name: str) -> bool:
    variable = graph.variables[name]
    return isinstance(variable.support, constraints.zero_sum) and len(variable.shape) == 1


def candidates(graph: Graph) -> list[str]:
    """The variables that range over a vector space, largest first."""
    return [name for name in graph.largest_first(graph.latent) if is_real(graph, name) or sums_to_zero(graph, name)]


def operands(node: Node) -> Sequence[Node]:
    """What an affine node is read from. A loop is read from its equations."""
    if node.op not in RECURRENT:
        return node.inputs
    recurrence = recurrence_of(node)
    return recurrence.outputs[node.output], *recurrence.states, *recurrence.updates


def indices(node: Node) -> list[Node]:
    """The operands that say where a move or a scatter puts each entry."""
    numbers = linear_positions(node, ()) if node.op == "scatter-add" else moved(node) or range(len(node.inputs))
    return [operand for k, operand in enumerate(node.inputs) if k not in numbers]


def in_order(roots: Iterable[Node], parents: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """The roots and all that they are read from, each after its parents."""
    found: dict[Node, None] = {}
    pending = [(root, False) for root in roots]
    while pending:
        node, ready = pending.pop()
        if ready:
            found.setdefault(node)
        elif node not in found:
            pending += [(node, True), *((parent, False) for parent in parents(node))]
    return list(found)


def _linear_in(node: Node, varying: list[int]) -> bool:
    """Whether a design can write it as a matrix for the operands at these positions. A cumsum is read as a loop."""
    grouped = (
        node.op == "conv_general_dilated" and node.params["feature_group_count"] * node.params["batch_group_count"] > 1
    )
    linear = () if grouped or node.op == "cumsum" else linear_positions(node, varying)
    return node.dtype.kind == "f" and {*varying} <= {*linear}


def _affine_nodes(graph: Graph, names: Collection[str]) -> dict[Node, None]:
    """Those whose pattern of nonzeros the data alone decide."""

    def parents(node: Node) -> list[Node]:
        return [parent for parent in operands(node) if not parent.depends.isdisjoint(names)]

    affine: dict[Node, None] = {}
    roots = (term.log_prob for term in graph.terms.values() if not term.log_prob.depends.isdisjoint(names))
    for node in in_order(roots, parents):
        fixed = not any(index.depends for index in indices(node))
        varying = [k for k, operand in enumerate(node.inputs) if not operand.depends.isdisjoint(names)]
        linear = node.op in RECURRENT or _linear_in(node, varying)
        if linear and fixed and node.dtype.kind == "f" and all(parent in affine for parent in parents(node)):
            affine[node] = None
    return affine


def _grown(graph: Graph, names: list[str], others: Sequence[str]) -> list[str]:
    """With each candidate that leaves affine what was, and that is large or is added to the others somewhere."""
    affine = _affine_nodes(graph, names)
    for name in others:
        if name not in names and affine.keys() <= _affine_nodes(graph, [*names, name]).keys():
            joins = any(name in node.depends for node in affine)
            if joins or graph.variables[name].size > FEW_ENTRIES:
                return _grown(graph, [*names, name], others)
    return names


def _factors(node: Node, affine: Collection[Node]) -> tuple[Node, ...]:
    """The two affine nodes of which this is the product, if it is one."""
    powers = {"square": lambda: 2, "integer_pow": lambda: node.params["y"], "pow": lambda: literal(node.inputs[1])}
    is_product = node.op in ("mul", "dot_general")
    factors = node.inputs if is_product else node.inputs[:1] * 2 * (powers.get(node.op, int)() == 2)
    return factors if all(factor in affine for factor in factors) else ()


def _source(node: Node) -> Node:
    """The first node of which this is an entrywise function, so that each predictor is found once."""
    while len(varying := [operand for operand in node.inputs if operand.depends]) == 1:
        if not ((node.op in ENTRYWISE and varying[0].size == node.size) or (is_copy(node) and _only_reshapes(node))):
            break
        node = varying[0]
    return node


def _only_reshapes(node: Node) -> bool:
    return node.op in ("reshape", "squeeze", "broadcast_in_dim") and node.inputs[0].size == node.size


def _smooth_depends(roots: Sequence[Node], latent: Collection[str]) -> dict[Node, frozenset[str]]:
    """The variables on which each node depends, but for tests of equality, as with NaN, and of a support."""
    found: dict[Node, frozenset[str]] = collections.defaultdict(frozenset)
    for node in ancestry(roots, lambda node: node.depends):
        own = frozenset().union(*(found[x] for x in node.inputs)) if node.inputs else node.depends
        found[node] = own.difference(latent) if node.op in ("eq", "ne", "is_finite") else own
        if node.op == "select_n" and literal(node.inputs[1]) == -math.inf:
            found[node.inputs[0]] = found[node.inputs[0]].difference(latent)
            found[node] = frozenset().union(*(found[x] for x in node.inputs))
    return found


def _terms(graph: Graph, names: Collection[str], affine: Collection[Node]) -> tuple[list[Quadratic], list[Node]]:
    """From the terms backward: each node is added to the log density, or else reaches it in some other way."""
    roots = [term.log_prob for term in graph.terms.values()]
    depends, added = _smooth_depends(roots, graph.latent), collections.defaultdict[Node, frozenset[str]](frozenset)
    other, quadratics, predictors = set[Node](), [], [root for root in roots if root in affine]
    for node in reversed(ancestry(roots, lambda node: node not in affine and not depends[node].isdisjoint(names))):
        if node not in other and (factors := _factors(node, affine)):
            quadratics.append(Quadratic(node, factors[0], factors[1], added[node]))
            continue
        varying = {k: x for k, x in enumerate(node.inputs) if not depends[x].isdisjoint(names)}
        predictors += [operand for operand in varying.values() if operand in affine]
        if node in other or not _linear_in(node, [*varying]):
            other.update(varying.values())
            continue
        summed = linear_positions(node, [*varying])
        weights = [depends[operand] for k, operand in enumerate(node.inputs) if k not in summed]
        for operand in varying.values():
            added[operand] = added[operand].union(added[node], *weights)
    return quadratics, list(dict.fromkeys(map(_source, predictors)))


def require_hyperparameters(graph: Graph, names: Sequence[str], most: int) -> None:
    """Prove that these variables are one short vector, whatever the others are."""
    for name in names:
        variable = graph.variables[name]
        moves = variable.support is None and not graph.terms[name].parents.isdisjoint(graph.latent)
        if moves or variable.unconstrained_size is None or variable.circular:
            raise Unproved(f"{name} has no fixed map to real numbers")
    if (count := graph.dimension(names)) > most:
        raise Unproved(f"{', '.join(names)} would leave {count:,} numbers beside it, and the most is {most}")


def _require_shared_indices(graph: Graph, names: Collection[str]) -> None:
    """The data sets of a batch share one pattern of nonzeros. A mask of their own only leaves some of it unused."""
    affine, roots = _affine_nodes(graph, names), (term.log_prob for term in graph.terms.values())
    for node in ancestry(roots, lambda node: not node.depends.isdisjoint(names)):
        if node.op != "select_n" and any(operand in affine for operand in node.inputs):
            for name in sorted({name for index in indices(node) for name in index.depends}.difference(graph.latent)):
                raise Unproved(f"{name} differs between data sets, which must share their indices")


@functools.lru_cache(maxsize=256)
def field_of(graph: Graph) -> Field:
    """The field that grows from the largest real variable."""
    if graph.has_solver:
        raise Unproved("the model holds a loop of open length")
    real = candidates(graph)
    names = _grown(graph, real[:1], real)
    _require_shared_indices(graph, names)
    rest = tuple(name for name in graph.latent if name not in names)
    require_hyperparameters(graph, rest, _MOST_HYPERPARAMETERS)
    return field_with(graph, tuple(name for name in graph.latent if name in names), rest)


@functools.lru_cache(maxsize=256)
def field_with(graph: Graph, names: tuple[str, ...], hyperparameters: tuple[str, ...]) -> Field:
    affine = _affine_nodes(graph, names)
    quadratics, predictors = _terms(graph, names, affine)
    roots = [*predictors, *(side for quadratic in quadratics for side in quadratic[1:3])]
    used = in_order(roots, lambda node: [parent for parent in operands(node) if parent in affine])
    return Field(graph, names, hyperparameters, tuple(used), tuple(quadratics), tuple(predictors))
