"""Interweaving (ASIS; Yu and Meng, 2011): the centred update of a scale in a model that is written non-centred."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpyro.distributions as dist

from jbayes.planner._analysis.affine import linear_form
from jbayes.planner._analysis.graph import Graph, Term
from jbayes.planner._analysis.indexing import EVERYWHERE, Owners, is_in_order
from jbayes.planner._analysis.nodes import Point, Unproved, literal
from jbayes.planner._analysis.powers import power_of
from jbayes.planner._updates.factors import prove_gaussian
from jbayes.planner._updates.natural_parameters import Statistics
from jbayes.planner._updates.scale_contributions import ScaleContribution
from jbayes.planner._updates.scale_mixtures import standardized

if TYPE_CHECKING:
    from jaxtyping import Array


class Interweaving(ScaleContribution):
    """The prior of z ~ N(0, c), where s reaches the rest of the model only in sᵖz. That product is held fixed."""

    def __init__(self, graph: Graph, name: str, term: Term) -> None:
        super().__init__(graph, name, term)
        children, other = graph.children(name), term.name
        plain = term.kind is dist.Normal and literal(term.nodes["loc"]) == 0 and "mask" not in term.nodes
        if not plain or term.parents & {name, other} or children != graph.children(other):
            raise Unproved(f"{name} does not just multiply {other}")
        powers = {self._power_in(child) for child in children}
        if len(powers) != 1 or 0 in powers:
            raise Unproved(f"{name} does not just multiply {other}")
        self.exponent = -2 * powers.pop()

    def _power_in(self, child: Term) -> float:
        name, other = self.name, self.term.name
        offset, scales = prove_gaussian(child, [other]), linear_form(child.nodes["residual"], other).scales
        if scales is None or name in offset.depends or child.uses(name) != {"loc"}:
            raise Unproved(f"{name} does not just multiply {other}")
        total = 0.0
        for node, sign in scales:
            if name in node.depends:
                power = power_of(node, name)
                if not (power.route == EVERYWHERE or is_in_order(node, power.route)) or self.size not in (1, node.size):
                    raise Unproved(f"{name} multiplies only parts of {other}")
                total += sign * power.exponent
        return total

    def statistics(self, point: Point, summary: None, precision: Any) -> Statistics:
        found, present = Owners(None, self.size), point.inputs[self.name].ravel()
        t = standardized(self.term, point)[0] * present ** (-self.exponent / 2)
        return {0.0: self.exponent / 2 * found.sum(jnp.ones_like(t)), self.exponent: found.sum(t * t) / 2}

    def rescaled(self, z: Array, ratio: Array) -> Array:
        """z, once s is multiplied by ``ratio``. Both may end in an axis of chains."""
        chains = ratio.shape[len(self.shape) :]
        return (z.reshape(-1, *chains) * (ratio ** (self.exponent / 2)).reshape(-1, *chains)).reshape(z.shape)

    def log_jacobian(self, log_scale: Array) -> Array:
        """Of the change from z to sᵖz."""
        return -self.exponent / 2 * self.term.nodes["value"].size * log_scale.mean()
