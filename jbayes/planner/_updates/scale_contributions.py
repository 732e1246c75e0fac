"""What each family adds to the conditional of a scale s: A log s - B s^q.

The statistics hold A under the key 0 and B under the key q, for each entry of the variable.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular

from jbayes.planner._analysis.affine import linear_form
from jbayes.planner._analysis.graph import Graph, Term
from jbayes.planner._analysis.indexing import EVERYWHERE, Owners, is_in_order
from jbayes.planner._analysis.nodes import Point, literal
from jbayes.planner._analysis.powers import power_of
from jbayes.planner._updates.base import Unproved
from jbayes.planner._updates.factors import Factor, Summary, prove_gaussian
from jbayes.planner._updates.natural_parameters import Share, Statistics
from jbayes.planner._updates.scale_mixtures import MIXTURES, kept, standardized

if TYPE_CHECKING:
    from jaxtyping import Array

Parameters = Callable[[str], Any]


def _squares(at: Parameters) -> tuple[Any, Any]:
    return -1.0, (at("residual") / at("scale")) ** 2 / 2


# As a function of one of its parameters x, a log density is a log x - b(x), where b(x) is proportional to xᵏ.
# Each entry holds k, and what gives a and b. The heavy-tailed families are taken as Gaussians whose b is weighted.
_TABLE: dict[tuple[type, str], tuple[int, Callable[[Parameters], tuple[Any, Any]]]] = {
    **{(kind, "scale"): (-2, _squares) for kind in (dist.Normal, dist.LogNormal, dist.StudentT, dist.Cauchy)},
    **{
        (kind, "scale"): (-2, lambda at: (-1.0, (at("value") / at("scale")) ** 2 / 2))
        for kind in (dist.HalfNormal, dist.HalfCauchy)
    },
    (dist.Laplace, "scale"): (-1, lambda at: (-1.0, jnp.abs(at("residual") / at("scale")))),
    (dist.Poisson, "rate"): (1, lambda at: (at("value"), at("rate"))),
    (dist.Exponential, "rate"): (1, lambda at: (1.0, at("rate") * at("value"))),
    (dist.Gamma, "rate"): (1, lambda at: (at("concentration"), at("rate") * at("value"))),
    (dist.InverseGamma, "rate"): (1, lambda at: (at("concentration"), at("rate") / at("value"))),
    (dist.HalfNormal, "value"): (2, lambda at: (0.0, (at("value") / at("scale")) ** 2 / 2)),
    (dist.Exponential, "value"): (1, lambda at: (0.0, at("rate") * at("value"))),
    **{
        (kind, "value"): (1, lambda at: (at("concentration") - 1, at("rate") * at("value")))
        for kind in (dist.Gamma, dist.Chi2)
    },
    (dist.InverseGamma, "value"): (-1, lambda at: (-at("concentration") - 1, at("rate") / at("value"))),
}
# The power of the scale that each matrix of a multivariate normal stands for.
_MATRICES = {"precision_matrix": -2, "covariance_matrix": 2, "scale_tril": 1}


class ScaleShare(Share):
    """``exponent`` is q. If ``logged``, the variable is log s."""

    exponent: float

    def __init__(self, graph: Graph, name: str, term: Term, logged: bool = False) -> None:
        super().__init__(graph, name, term)
        self.logged, self.shape = logged, graph.variables[name].shape

    def at_one(self, point: Point) -> Point:
        return point.replace({self.name: jnp.full(self.shape, 0.0 if self.logged else 1.0)})

    def mixing(self, point: Point) -> tuple[Array, Array]:
        """The t and degrees of freedom from which a ``mixed`` share's precisions are drawn."""
        return standardized(self.term, point)


def share_of(graph: Graph, name: str, term: Term, logged: bool, factors: Sequence[Factor]) -> ScaleShare:
    """A term's share. It uses the summary of any of the ``factors`` that holds the same term."""
    if term.kind is dist.MultivariateNormal and term.nodes:
        share: ScaleShare = _Joint(graph, name, term, logged)
    else:
        share = _Tabled(graph, name, term, logged)
    factor = next((factor for factor in factors if factor.term is term and factor.summarized), None)
    if factor is not None and share.power.route == EVERYWHERE:
        return _Summarized(graph, name, factor, logged, share.exponent)
    return share


class _Tabled(ScaleShare):
    def __init__(self, graph: Graph, name: str, term: Term, logged: bool) -> None:
        super().__init__(graph, name, term, logged)
        role = next((role for role in sorted(term.uses(name)) if (term.kind, role) in _TABLE), None)
        if role is None or (logged and role != "scale"):
            where = f"the {min(term.uses(name))} of " if term.uses(name) else ""
            raise Unproved(f"{name} is in {where}{term}, which is no Gamma kernel in it")
        order, self._formula = _TABLE[term.kind, role]
        self.exponent = order * self.prove_power(role, logged).exponent
        self.mixed = term.kind in MIXTURES - {dist.Laplace}

    def statistics(self, point: Point, summary: None, precision: Any) -> Statistics:
        one, found = self.at_one(point), self.owners(point)
        parts = self._formula(lambda role: one[self.term.nodes[role]].astype(float))
        a, b = (kept(self.term, point, jnp.broadcast_to(part, self.node.shape)).ravel() for part in parts)
        return {0.0: self.power.exponent * found.sum(a), self.exponent: found.sum(precision * b)}


class _Joint(ScaleShare):
    """A number that scales the whole matrix of a multivariate normal."""

    def __init__(self, graph: Graph, name: str, term: Term, logged: bool) -> None:
        super().__init__(graph, name, term, logged)
        role = next(role for role in _MATRICES if role in term.nodes)
        if self.prove_power(role, logged).route != EVERYWHERE:
            raise Unproved(f"{name} scales only parts of the {role} of {term.name}")
        self.exponent = -2 * self.power.exponent / _MATRICES[role]

    def statistics(self, point: Point, summary: None, precision: Any) -> Statistics:
        one, nodes = self.at_one(point), self.term.nodes
        white = solve_triangular(one[nodes["scale_tril"]], one[nodes["residual"]][..., None], lower=True)[..., 0]
        count, squares = (kept(self.term, point, part).sum().reshape(1) for part in (jnp.ones_like(white), white**2))
        return {0.0: self.exponent / 2 * count, self.exponent: squares / 2}


class _Summarized(ScaleShare):
    """The scale of a term of a Gaussian block, from the few rows that summarise it."""

    def __init__(self, graph: Graph, name: str, factor: Factor, logged: bool, exponent: float) -> None:
        super().__init__(graph, name, factor.term, logged)
        self.factor, self.exponent = factor, exponent

    @property
    def source(self) -> Factor:
        return self.factor

    @property
    def work(self) -> int:
        return self.factor.work

    def statistics(self, point: Point, summary: Summary, precision: Any) -> Statistics:
        squares = sum(jnp.sum(rows.residual**2) for rows in self.factor.summary_rows(point, summary))
        rate = self.factor.multiplier(self.at_one(point)) * squares / 2
        return {0.0: jnp.reshape(self.exponent / 2 * summary.count, 1), self.exponent: jnp.reshape(rate, 1)}


class HalfCauchyPrior(ScaleShare):
    """1 / (1 + t²) is t⁻² / (1 + t⁻²): a Cauchy density in 1/t, and so a mixture of Gaussians in that."""

    exponent, mixed = -2.0, True

    def mixing(self, point: Point) -> tuple[Array, Array]:
        t, dof = super().mixing(point)
        return 1 / t, dof

    def statistics(self, point: Point, summary: None, precision: Any) -> Statistics:
        return {0.0: jnp.full(self.size, -2.0), -2.0: precision * point[self.term.nodes["scale"]].ravel() ** 2 / 2}


class Carried(ScaleShare):
    """The prior of z ~ N(0, c), where s reaches the rest of the model only in sᵖz. That product is held fixed.

    This is the centred update of a model that is written in the non-centred form.
    """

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
