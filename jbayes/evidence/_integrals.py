"""Exact integrals over the blocks that the planner proves conjugate.

At any value b of a block, ∫ p db = p(b) / p(b | rest). So an integral picks a typical b, at which the model's own terms
are evaluated, and gives the ``excess`` to add to them. Where it ``replaces`` a prior's term, the excess holds that too,
in a form that does not cancel under a strong prior.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln, logsumexp

from jbayes._core.records import record, static
from jbayes._core.special import LOG_2PI
from jbayes._linalg.grouped import Vector
from jbayes.conjugate import dirichlet_evidence, gamma_evidence
from jbayes.models import Values
from jbayes.planner import (
    FromShares,
    Gaussian,
    Labels,
    Matrices,
    Paths,
    Point,
    Proportions,
    Scales,
    Statistics,
    Update,
    draw_paths,
    usable,
)

if TYPE_CHECKING:
    from jaxtyping import Array


@record
class Integral:
    """``shapes`` are those of the block's variables."""

    update: Any
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = static()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.shapes)

    @property
    def replaces(self) -> tuple[str, ...]:
        return ()

    def blanks(self) -> Values:
        """Any values in the support."""
        raise NotImplementedError

    def typical(self, point: Point) -> Values:
        raise NotImplementedError

    def excess(self, point: Point) -> Array:
        raise NotImplementedError


@record
class _OverGaussian(Integral):
    update: Gaussian

    def blanks(self) -> Values:
        return {name: jnp.zeros(shape) for name, shape in self.shapes}

    def _solve(self, point: Point) -> tuple[Vector, Array]:
        return self.update.canonical(point, {})._replace(level=jnp.zeros(())).eliminate(differentiable=True)

    def typical(self, point: Point) -> Values:
        return self.update.system.layout.values(self._solve(point)[0])

    def excess(self, point: Point) -> Array:
        return self._solve(point)[1] + sum(np.prod(shape) for _, shape in self.shapes) * LOG_2PI / 2


@record
class _OverShares(Integral):
    @property
    def replaces(self) -> tuple[str, ...]:
        return self.names

    def _sums(self, point: Point) -> tuple[Statistics, Statistics]:
        """What the prior gives, and what the children give, with zeros where either gives nothing."""
        update: FromShares = self.update
        sides = [tuple(s for s in update.shares if (s.term.name == update.name) == own) for own in (True, False)]
        prior, children = (dataclasses.replace(update, shares=shares).statistics(point) for shares in sides)
        zeros = jax.tree.map(jnp.zeros_like, prior | children)
        return zeros | prior, zeros | children


@record
class _OverGamma(_OverShares):
    """x = s^q is Gamma. A Gaussian block of ``spent`` numbers, all scaled by s, may have been integrated out first."""

    spent: int = static(default=0)

    def blanks(self) -> Values:
        return {name: jnp.ones(shape) for name, shape in self.shapes}

    def _parts(self, point: Point) -> tuple[Array, Array, Array, Array]:
        """The prior's shape and rate in x, and the children's count and exposure."""
        (prior, children), q = self._sums(point), self.update.exponent
        return (prior[0.0] + 1) / q, prior[q], children[0.0] / q - self.spent / 2, children[q]

    def typical(self, point: Point) -> Values:
        (shape, rate, count, exposure), ((name, size),) = self._parts(point), self.shapes
        return {name: (((shape + count) / (rate + exposure)) ** (1 / self.update.exponent)).reshape(size)}

    def excess(self, point: Point) -> Array:
        (shape, rate, count, exposure), update = self._parts(point), self.update
        log_x = update.exponent * jnp.log(point.inputs[update.name]).ravel()
        if any(share.term.name == update.name for share in update.shares):
            whole = gamma_evidence(shape, rate, count, exposure)
        else:
            whole = gammaln(shape + count) - (shape + count) * jnp.log(exposure) - np.log(abs(update.exponent))
        return jnp.sum(jnp.where(shape + count > 0, whole, jnp.nan) - count * log_x + exposure * jnp.exp(log_x))


@record
class _OverProportions(_OverShares):
    def blanks(self) -> Values:
        return {name: jnp.full(shape, 1 / shape[-1] if self.update.simplex else 0.5) for name, shape in self.shapes}

    def _tables(self, point: Point) -> list[Array]:
        """The concentrations and the counts, with a row for each probability vector."""
        if self.update.simplex:
            return [sums["hits"].reshape(-1, self.shapes[0][1][-1]) for sums in self._sums(point)]
        return [jnp.stack([sums["hits"], sums["misses"]], -1) for sums in self._sums(point)]

    def typical(self, point: Point) -> Values:
        total, ((name, shape),) = 1 + self._tables(point)[1], self.shapes
        mean = total / total.sum(-1, keepdims=True)
        return {name: (mean if self.update.simplex else mean[:, 0]).reshape(shape)}

    def excess(self, point: Point) -> Array:
        (concentration, counts), p = self._tables(point), point.inputs[self.update.name].ravel()
        p = p.reshape(counts.shape) if self.update.simplex else jnp.stack([p, 1 - p], -1)
        return jax.vmap(dirichlet_evidence)(concentration, counts).sum() - jnp.sum(counts * jnp.log(p))


@record
class _OverMatrices(Integral):
    update: Matrices

    def blanks(self) -> Values:
        return {name: jnp.broadcast_to(jnp.eye(shape[-1]), shape) for name, shape in self.shapes}

    def typical(self, point: Point) -> Values:
        sums, ((name, shape),) = self.update.statistics(point), self.shapes
        covariance = sums["scatter"] / sums["dof"][:, None, None]
        matrix = covariance if self.update.inverse else jnp.linalg.inv(covariance)
        return {name: ((matrix + matrix.mT) / 2).reshape(shape)}

    def excess(self, point: Point) -> Array:
        """Minus the log density of Wishart(ν, S⁻¹), or of its inverse."""
        sums, size = self.update.statistics(point), self.shapes[0][1][-1]
        dof, scatter = sums["dof"], sums["scatter"]
        matrices = point.inputs[self.update.name].reshape(scatter.shape)
        precision = jnp.linalg.inv(matrices) if self.update.inverse else matrices
        power = dof + (size + 1) * (1 if self.update.inverse else -1)
        kernel = power * jnp.linalg.slogdet(precision)[1] - jnp.sum(precision * scatter, (-2, -1))
        gammas = gammaln((dof[:, None] - np.arange(size)) / 2).sum(-1) + size * (size - 1) / 4 * np.log(np.pi)
        return jnp.sum(gammas - (kernel + dof * jnp.linalg.slogdet(scatter / 2)[1]) / 2)


def _floored(logs: Array) -> Array:
    """Log weights whose sums have a derivative even where a state is impossible."""
    return jnp.maximum(usable(logs), -(jnp.finfo(logs.dtype).max ** 0.25))


@record
class _OverLabels(Integral):
    update: Labels

    def blanks(self) -> Values:
        return {name: jnp.full(shape, self.update.potentials.states.start) for name, shape in self.shapes}

    def typical(self, point: Point) -> Values:
        best = jnp.argmax(_floored(self.update.potentials(point)), axis=0)
        return {name: blank + best.reshape(blank.shape) for name, blank in self.blanks().items()}

    def excess(self, point: Point) -> Array:
        logs, states = _floored(self.update.potentials(point)), self.update.potentials.states
        chosen = point.inputs[self.update.name].ravel() == np.array(states)[:, None]
        return jnp.sum(logsumexp(logs, axis=0) - jnp.where(chosen, logs, 0).sum(0))


@record
class _OverPaths(_OverLabels):
    update: Paths  # type: ignore[assignment]

    def typical(self, point: Point) -> Values:
        (own, tables), links = self.update._weights(point), self.update.links
        paths = draw_paths(jax.random.key(0), usable(own)[..., None], usable(tables)[..., None], links.kinds)[0]
        return {self.update.name: links.from_time(paths + links.states.start)[..., 0]}

    def excess(self, point: Point) -> Array:
        """The forward algorithm, less the weight of the path."""
        (own, tables), links = map(_floored, self.update._weights(point)), self.update.links

        def forward(filtered: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
            return logsumexp(filtered[:, None] + jnp.moveaxis(tables[step[0]], 0, 2), axis=0) + step[1], None

        final = lax.scan(forward, own[0], (jnp.asarray(links.kinds), own[1:]))[0]
        path = links.by_time(point.inputs[self.update.name]) - links.states.start
        weight = jnp.take_along_axis(own, path[:, None], 1).sum() + tables[links.kinds, path[:-1], path[1:]].sum()
        return logsumexp(final, axis=0).sum() - weight


_KINDS: dict[type, type[Integral]] = {
    Gaussian: _OverGaussian,
    Scales: _OverGamma,
    Proportions: _OverProportions,
    Matrices: _OverMatrices,
    Labels: _OverLabels,
    Paths: _OverPaths,
}


def integral_of(update: Update, shapes: dict[str, tuple[int, ...]], spent: int = 0) -> Integral | None:
    """The integral over an update's variables, if its conditional is exact with no auxiliary variable."""
    if isinstance(update, Scales):
        plain = update.prior is None and len(shapes) == 1 and not any(share.mixed for share in update.shares)
        return _OverGamma(update, tuple(shapes.items()), spent) if plain else None
    return _KINDS[type(update)](update, tuple(shapes.items())) if type(update) in _KINDS else None
