"""The spread of a fit with ``ard`` or ``tune``, from a short chain over its hyperparameters.

The weights and the noise are integrated out. The chain moves the basis's parameters and the log of the signal's
variance over the noise's. With ``ard``, each group of columns also has a variance of its own, under the three-parameter
beta prior of Armagan, Dunson and Clyde (2011), which Gibbs steps draw as a ratio of two Gamma variables.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._core import variates
from jbayes._core.records import record, static
from jbayes._linalg import Dense
from jbayes._linalg.ridge import Terms
from jbayes._linalg.rows import center_rows
from jbayes._solve.metropolis import Schedule, explore, mean_over
from jbayes.basis import Basis
from jbayes.regression import _evidence
from jbayes.regression._relevance import Groups, group_means
from jbayes.regression._spectrum import Design, Response, scaled_rows, target_rows
from jbayes.regression._spread import Learned, Spread, log_prior, noise_variance, student
from jbayes.regression._tuning import Changes

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# About the sd of the prior on the log of the signal's variance.
_SIGNAL_WIDTH = 3.0
# Evaluating, centring and scaling one entry of a basis takes about as long as this many products in a Gram matrix.
_FEATURE_COST = 200
# The prior scales a tuned column up by at most this much more than the given one. Otherwise a bump that slips between
# the rows, or beyond them, could be of any height.
_MOST_MAGNIFIED = 4.0
# A group's own variance is beta-prime with these shapes. The tail is heavy, so that a large weight can stand among
# zeros. A spike at 0, as in the horseshoe's (½, ½), would make the intervals of small weights too short.
_CONCENTRATION, _TAIL = 2.0, 1.0


class Hyperparameters(NamedTuple):
    """Each point holds the changes to the basis and then the log signal. ``local`` holds each group's squared scale."""

    point: Float[Array, "*draw d"]
    local: Float[Array, "*draw g"]


class _Columns(NamedTuple):
    """Φ and ΦᵀΦ, y, the part of ‖y‖² that the rows leave out, and what the features were centred and scaled by.

    ``squares`` is each column's sum of squares, as the prior counts it.
    """

    rows: Float[Array, "n m"]
    gram: Float[Array, "m m"]
    targets: Float[Array, " n"]
    residual: Array
    offset: Float[Array, " m"]
    scale: Float[Array, " m"]
    squares: Float[Array, " m"]


class _Solved(NamedTuple):
    """The posterior at one draw. The weights are ``sds`` times variables whose prior variance is the noise's.

    Those variables have this ``mean``, and β times this ``precision``.
    """

    log_density: Array
    sds: Float[Array, " m"]
    mean: Float[Array, " m"]
    precision: Dense
    misfit: Array
    noise_variance: Array

    def root(self) -> Float[Array, "m m"]:
        """R, where the weights have the covariance RRᵀ/β."""
        return self.precision.whiten(jnp.diag(self.sds))


@record
class Chained(Learned):
    """A fit that learned too many hyperparameters for quadrature."""

    groups: Groups | None = static()

    def _columns(self, design: Design) -> Callable[[Array], _Columns]:
        """The columns as a function of the changes to the basis."""
        raise NotImplementedError

    def _changes(self) -> tuple[Array, Array]:
        """The changes to the basis at the optimum, and the scales of their priors."""
        return jnp.zeros(0, self.offset.dtype), jnp.zeros(0, self.offset.dtype)

    def _sizes(self, design: Design, columns: _Columns) -> Float[Array, " m"]:
        """For each column, the signal for a unit of its t: the mean square of its group, times all the columns."""
        groups, squares = self.groups or (0,) * len(columns.gram), columns.squares / design.weight
        sizes = group_means(groups, squares)[np.array(groups, int)] * len(groups)
        return jnp.where(sizes > 0, sizes, 1)

    def _solve(self, design: Design, columns: _Columns, draw: Hyperparameters) -> _Solved:
        alpha, beta = self.precisions
        size, log_signal, limits = len(columns.gram), draw.point[-1], jnp.finfo(draw.point.dtype)
        ratios = jnp.exp(log_signal) / self._sizes(design, columns)
        if self.groups:
            ratios *= draw.local[np.array(self.groups)]
        elif alpha is not None and beta is not None:
            ratios = jnp.full_like(ratios, beta / alpha)
        sds = jnp.sqrt(ratios)
        gram = sds[:, None] * columns.gram * sds
        # Rounding in the Gram matrix may not make it indefinite.
        matrix = Dense.of(gram + jnp.diag(1 + 4 * size * limits.eps * jnp.diagonal(gram)))
        mean = matrix.solve(sds * (columns.targets @ columns.rows))
        misfit = columns.residual + jnp.sum((columns.targets - columns.rows @ (sds * mean)) ** 2) + mean @ mean
        terms = Terms(matrix.logdet(), misfit + limits.tiny / limits.eps)
        precision = _evidence.noise_precision(design, terms, ratios[0], alpha, beta)
        log_density = _evidence.log_evidence(design, terms, precision) + log_prior(log_signal, self.knows_alpha)
        # Where the rows do not see the columns, only the prior bounds the weights, and the hyper-g prior has no mean.
        # So it then also expects a curve that varies no more than y does.
        unseen = 1 - (jnp.trace(columns.gram) + limits.tiny) / (columns.squares.sum() + limits.tiny)
        total = (columns.residual + columns.targets @ columns.targets) / design.weight + limits.tiny
        log_density -= 2 * unseen * jnp.log1p(jnp.exp(log_signal) * self.given.noise_variance / total)
        variance = noise_variance(terms.misfit, design.dof) if alpha is None and beta is None else 1 / precision
        return _Solved(log_density, sds, mean, matrix, terms.misfit, variance)

    def explore(self, design: Design, coef: Array) -> tuple[Spread, Hyperparameters]:
        """The spread of the coefficients, and the draws that it comes from."""
        self, design, coef = lax.stop_gradient((self, design, coef))
        columns_at, (changes, widths), size = self._columns(design), self._changes(), len(coef)
        fitted = columns_at(changes)

        def log_density(point: Array, local: Array) -> Array:
            # Student-t priors with 4 degrees of freedom, since the given basis may be far from the best.
            prior = -2.5 * jnp.log1p((point[:-1] / widths) ** 2 / 4).sum()
            return prior + self._solve(design, columns_at(point[:-1]), Hyperparameters(point, local)).log_density

        def gibbs(key: Array, point: Array, local: Array) -> Array:
            solved = self._solve(design, columns_at(point[:-1]), Hyperparameters(point, local))
            return self._draw_local(key, design, solved, local)

        first = self._start(design, fitted, changes)
        schedule = Schedule.for_work(size**3 + bool(len(changes)) * fitted.rows.size * (size + _FEATURE_COST))
        scales = jnp.append(widths, _SIGNAL_WIDTH)
        draws = Hyperparameters(
            *explore(log_density, first.point, scales, schedule, first.local, gibbs if self.groups else None)
        )

        def moments(draw: Hyperparameters) -> tuple[Array, Array, Array]:
            columns = columns_at(draw.point[:-1])
            solved = self._solve(design, columns, draw)
            # From this draw's weights to the level and the weights on the fit's own columns.
            shift, stretch = (fitted.offset - columns.offset) / columns.scale, fitted.scale / columns.scale
            root, weights = solved.root(), solved.sds * solved.mean
            effective = size - jnp.sum((root / solved.sds[:, None]) ** 2)
            root = jnp.vstack([shift @ root, stretch[:, None] * root])
            error = jnp.append(shift @ weights, stretch * weights - coef * fitted.scale)
            within = (root @ root.T).at[0, 0].add(design.intercept / design.weight)
            return solved.noise_variance * within + error[:, None] * error, solved.noise_variance, effective

        matrix, noise, effective = mean_over(moments, draws)
        dof, factor = (jnp.full_like(noise, jnp.inf), 1) if self.knows_beta else student(design.dof, effective)
        plain = Design(design.weight, fitted.offset, fitted.scale, jnp.eye(size), jnp.ones(size), design.intercept)
        return Spread(plain, factor * matrix, 0 * noise, factor * noise, dof), draws

    def _start(self, design: Design, columns: _Columns, changes: Array) -> Hyperparameters:
        """The optimum, with every column in."""
        ratios = self.given.prior_variance / self.given.noise_variance * (columns.scale / design.scale) ** 2
        most = 1 / jnp.finfo(ratios.dtype).eps ** 1.5
        signals = jnp.clip(jnp.nan_to_num(ratios * self._sizes(design, columns), posinf=1), 1, most)
        if self.groups:
            return Hyperparameters(jnp.append(changes, 0), group_means(self.groups, signals))
        return Hyperparameters(jnp.append(changes, jnp.log(signals[0])), signals[:0])

    def _draw_local(self, key: Array, design: Design, solved: _Solved, local: Array) -> Array:
        """The noise and the weights given the scales, and then the scales given those."""
        keys, groups = variates.split(key, 3), self.groups or ()
        counts, noise = np.bincount(groups), variates.normal(keys[0], solved.mean.shape)
        gammas = variates.gamma(keys[1], jnp.append(counts / 2 + _TAIL, design.dof / 2))
        precision = 1 / solved.noise_variance if self.knows_beta else 2 * gammas[-1] / solved.misfit
        white = solved.mean * jnp.sqrt(precision) + solved.precision.sample(noise)
        auxiliary = variates.gamma(keys[2], _CONCENTRATION + _TAIL, local.shape) / (1 + 1 / local)
        return (auxiliary + local * counts * group_means(groups, white**2) / 2) / gammas[:-1]


@record
class Relevant(Chained):
    """A fit with ``ard``. ``design`` and ``response`` are the spectrum before any column was rescaled or pruned."""

    design: Design
    response: Response

    def _columns(self, design: Design) -> Callable[[Array], _Columns]:
        own, response, rows = self.design, self.response, self.design.root
        gram = rows.T @ rows
        columns = _Columns(rows, gram, response.projection, response.residual, own.offset, own.scale, gram.diagonal())
        return lambda _: columns


@record
class Tuned(Chained):
    """A fit with ``tune``, which keeps its data. ``basis`` is the one that was given, and ``changes`` tune it."""

    basis: Basis
    changes: Float[Array, " d"]
    x: Float[Array, "n inputs"]
    y: Float[Array, " n"]
    weights: Float[Array, " n"] | None
    names: tuple[str, ...] = static()
    standardize: bool = static()

    def _changes(self) -> tuple[Array, Array]:
        return self.changes, Changes(self.basis, self.names).prior_widths()

    def _features(self, changes: Array, x: Array) -> Array:
        own = Changes(self.basis, self.names)
        return own.basis_at(own.unravel(changes))._evaluate(x)

    def _columns(self, design: Design) -> Callable[[Array], _Columns]:
        targets = target_rows(self.y, self.weights, design.intercept)

        def scaled(changes: Array) -> tuple[Array, Array, Array]:
            centered = center_rows(self._features(changes, self.x), self.weights)
            return centered[1] * design.intercept, *scaled_rows(centered, design.intercept, self.standardize)

        _, given_rows, given_scale = scaled(0 * self.changes)

        def columns_at(changes: Array) -> _Columns:
            offset, rows, own_scale = scaled(changes)
            scale = jnp.maximum(own_scale, given_scale / _MOST_MAGNIFIED)
            rows *= own_scale / scale
            least = jnp.sum(given_rows**2, axis=0) * (given_scale / scale / _MOST_MAGNIFIED) ** 2
            squares = jnp.maximum(jnp.sum(rows**2, axis=0), least)
            return _Columns(rows, rows.T @ rows, targets, 0 * self.offset, offset, scale, squares)

        return columns_at

    def curve(self, design: Design, explored: Any, x: Array, center: Array, pairs: bool) -> Array:
        """The squared scale of the curve about ``center`` at each row of x, or its matrix for all ``pairs``.

        Each draw has a basis of its own, so this does not follow from the spread of the coefficients.
        """
        (spread, draws), columns_at = explored, self._columns(design)

        def moments(draw: Hyperparameters) -> Array:
            columns = columns_at(draw.point[:-1])
            solved = self._solve(design, columns, draw)
            rows = (self._features(draw.point[:-1], x) - columns.offset) / columns.scale
            root, error = rows @ solved.root(), self.offset + rows @ (solved.sds * solved.mean) - center
            within = (root @ root.T if pairs else jnp.sum(root**2, axis=1)) + design.intercept / design.weight
            return solved.noise_variance * within + (error[:, None] * error if pairs else error**2)

        return mean_over(moments, draws) * jnp.where(spread.dof > 2.5, 1 - 2 / spread.dof, 1)
