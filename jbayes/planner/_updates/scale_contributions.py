"""What each term adds to the log conditional of a scale s: A log s - B s^q.

The statistics hold A under the key 0 and B under the key q, for each entry of the variable.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpyro.distributions as dist

from jbayes.conjugate import Family
from jbayes.planner._analysis.graph import Graph, Term
from jbayes.planner._analysis.indexing import EVERYWHERE
from jbayes.planner._analysis.nodes import Point
from jbayes.planner._updates.factors import Factor, Summary
from jbayes.planner._updates.natural_parameters import Contribution, Statistics, Tabled
from jbayes.planner._updates.scale_mixtures import MIXTURES, kept, standardized

if TYPE_CHECKING:
    from jaxtyping import Array


class ScaleContribution(Contribution):
    """``exponent`` is q. If ``logged``, the variable is log s. It is ``uniform`` if one s scales all of the term."""

    exponent: float
    logged = uniform = False

    def at_one(self, point: Point) -> Point:
        return point.replace({self.name: jnp.full(self.shape, 0.0 if self.logged else 1.0)})

    def mixing(self, point: Point) -> tuple[Array, Array]:
        """The t and degrees of freedom from which the precisions of a ``mixed`` term are drawn."""
        return standardized(self.term, point)


class GammaKernel(Tabled, ScaleContribution):
    """If the term is one of the summarised ``factors`` of a Gaussian block, it is read from the same few rows."""

    def __init__(self, graph: Graph, name: str, term: Term, logged: bool, factors: Sequence[Factor] = ()) -> None:
        super().__init__(graph, name, term, Family.GAMMA, logged)
        self.logged, self.uniform = logged, self.proof.power.route == EVERYWHERE
        self.exponent = self.proof.pair.power * self.proof.power.exponent
        self.mixed = term.kind in MIXTURES - {dist.Laplace}
        self.factor = next((f for f in factors if f.term is term and f.summarized and self.uniform), None)

    @property
    def source(self) -> Any:
        return self.factor or self

    @property
    def work(self) -> int:
        return self.factor.work if self.factor else super().work

    def statistics(self, point: Point, summary: Summary | None, precision: Any) -> Statistics:
        if self.factor and summary:
            squares = sum(jnp.sum(rows.residual**2) for rows in self.factor.summary_rows(point, summary))
            rate = self.factor.multiplier(self.at_one(point)) * squares / 2
            return {0.0: jnp.reshape(self.exponent / 2 * summary.count, 1), self.exponent: jnp.reshape(rate, 1)}
        shape = self.proof.node.shape[: -2 if self.term.kind is dist.MultivariateNormal else None]
        parts, found = self.proof.statistics(self.at_one(point)), self.owners(point)
        a, b = (kept(self.term, point, jnp.broadcast_to(part, shape)).ravel() for part in parts)
        return {0.0: self.proof.power.exponent * found.sum(a), self.exponent: found.sum(precision * b)}


class HalfCauchyPrior(ScaleContribution):
    """1 / (1 + t²) is t⁻² / (1 + t⁻²): a Cauchy density in 1/t, and so a mixture of Gaussians in that."""

    exponent, mixed = -2.0, True

    def mixing(self, point: Point) -> tuple[Array, Array]:
        t, dof = super().mixing(point)
        return 1 / t, dof

    def statistics(self, point: Point, summary: None, precision: Any) -> Statistics:
        return {0.0: jnp.full(self.size, -2.0), -2.0: precision * point[self.term.nodes["scale"]].ravel() ** 2 / 2}
