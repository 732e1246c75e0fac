"""Exact draws of precision and covariance matrices: Wishart and inverse Wishart priors with Gaussian children."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.scipy.special import multigammaln

from jbayes._core import variates
from jbayes.conjugate import Family, Wishart
from jbayes.mcmc import Info, Targets, accept_finite
from jbayes.models import Values
from jbayes.planner._analysis.indexing import Owners
from jbayes.planner._analysis.nodes import Point
from jbayes.planner._updates.base import each_chain
from jbayes.planner._updates.natural_parameters import ConjugateDraw, Statistics, Tabled
from jbayes.planner._updates.scale_mixtures import kept

if TYPE_CHECKING:
    from jaxtyping import Array, Float


class _Scatter(Tabled):
    def statistics(self, point: Point, summary: None, precision: Any) -> Statistics:
        size, (dof, rows) = self.shape[-1], self.proof.statistics(point.replace({self.name: jnp.ones(self.shape)}))
        dof = kept(self.term, point, jnp.broadcast_to(dof, rows.shape[:-2])).ravel()
        rows = kept(self.term, point, rows).reshape(len(dof), -1, size)
        if self.size == size * size:
            # For a lone matrix, one product is twice as fast as a sum of outer products.
            rows = rows.reshape(-1, size)
            return {"dof": dof.sum(keepdims=True), "scatter": (rows.T @ rows)[None]}
        index = self.owners(point).index
        found = Owners(None if index is None else index[:: size * size] // (size * size), self.size // (size * size))
        return {"dof": found.sum(dof), "scatter": found.sum((rows[..., None] * rows[..., None, :]).sum(1))}


@dataclasses.dataclass(frozen=True, eq=False)
class WishartDraw(ConjugateDraw):
    """Λ ~ Wishart(dof, scatter⁻¹), where Λ is each matrix of the variable, or its inverse."""

    contribution = _Scatter

    @property
    def reason(self) -> str:
        role, children = "precision" if self.family is Family.WISHART else "covariance", self.children
        return f"it is the {role} matrix of {', '.join(t.name for t in children)}" if children else "it has no child"

    def _convert(self, matrices: Float[Array, "... d d"]) -> Float[Array, "... d d"]:
        """From the variable to Λ, or back."""
        return matrices if self.family is Family.WISHART else jnp.linalg.inv(matrices)

    def step_all(self, key: Array, targets: Targets, states: Values, tuning: None) -> tuple[Values, Info]:
        def one(key: Array, dof: Array, scatter: Array) -> Array:
            return Wishart._of(dof=dof, root=jnp.linalg.cholesky(scatter).T)._draw(key, 1)[0]

        def draw(point: Point, key: Array) -> Array:
            sums = self.statistics(point)
            drawn = jax.vmap(one)(variates.split(key, len(sums["dof"])), sums["dof"], sums["scatter"])
            return _symmetrized(self._convert(drawn)).reshape(self.shape)

        old = states[self.name]
        new = each_chain(draw, targets, states, variates.split(key, old.shape[-1]))
        return accept_finite({self.name: old}, {self.name: new})

    def _log_kernel(self, sums: Statistics, values: Values) -> Array:
        precision = self._convert(values[self.name].reshape(sums["scatter"].shape))
        power = sums["dof"] + (self.shape[-1] + 1) * (-1 if self.family is Family.WISHART else 1)
        return (jnp.sum(power * jnp.linalg.slogdet(precision)[1]) - jnp.sum(precision * sums["scatter"])) / 2

    def log_ratio(self, point: Point, values: Values) -> Array:
        sums = self.statistics(point)
        return self._log_kernel(sums, values) - self._log_kernel(sums, point.inputs)

    def typical(self, point: Point) -> Values:
        sums = self.statistics(point)
        covariance = sums["scatter"] / sums["dof"][:, None, None]
        matrices = jnp.linalg.inv(covariance) if self.family is Family.WISHART else covariance
        return {self.name: _symmetrized(matrices).reshape(self.shape)}

    def excess(self, point: Point) -> Array:
        sums = self.statistics(point)
        half = sums["dof"] / 2
        log_normalizer = multigammaln(half, self.shape[-1]) - half * jnp.linalg.slogdet(sums["scatter"] / 2)[1]
        return log_normalizer.sum() - self._log_kernel(sums, point.inputs)


def _symmetrized(matrices: Float[Array, "n d d"]) -> Float[Array, "n d d"]:
    return (matrices + matrices.mT) / 2
