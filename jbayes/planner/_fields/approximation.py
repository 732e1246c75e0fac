"""Fitting a Gaussian to a field whose terms are not all quadratic, in NumPy before the run.

Each predictor's terms are replaced by a quadratic with their mean slope and curvature under the Gaussian, as in the
variational approximation of Opper and Archambeau (2009). The hyperparameters climb its lower bound on their density
meanwhile, and the quadratics then serve for any of their values. Laplace's approximation would do only as a start: with
few binary rows for each effect, it puts the effects' sd several of its own sds too low.

The fit only preconditions, so its errors cost speed and no more.

``refit`` fits the same sites in compiled code, which would take one target over twice as long. A batch comes here too,
with its first data set, since only this fit checks that the field is near Gaussian and its terms are log-concave.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg

from jbayes._backend import Effort, jit
from jbayes.planner._analysis.nodes import Unproved
from jbayes.planner._fields import sources
from jbayes.planner._fields.density import Density
from jbayes.planner._fields.gaussian import Columns, Sites
from jbayes.planner._fields.hyperparameters import hyperparameters_at, variables_in
from jbayes.planner._fields.structure import Field

if TYPE_CHECKING:
    from jaxtyping import Array

# Slopes are averaged over this many pairs of opposite draws, and each predictor's sd comes from this many draws.
_PAIRS, _DRAWS = 2, 24
# Before there is a Gaussian, they are averaged over draws this close together.
FIRST_SPREAD = 1e-3
# Newton's method stops at a step that gains less than this, or after so many. A step is halved up to so many times.
_LEAST_GAIN, _MOST_STEPS, _MOST_HALVINGS = 0.05, 60, 40
# The hyperparameters get up to so many rounds of so many steps. A round moves each by at most this on the log scale.
_ROUNDS, _STEPS_IN_A_ROUND, _REACH = 12, 5, 2.0
# Far from their mode the Gaussian may be too wide to average over. That begins after a round that gains less than the
# first figure, and ends with one that gains less than the second.
_NEAR_GAIN, _LEAST_ROUND_GAIN = 5.0, 0.25
# The fit is given up if the log weights of its draws have a variance of more than this for each unknown.
_MOST_VARIANCE = 1.0
# The shape of each predictor's terms is probed at these multiples of its sd, and none is moved by more than this
# plus twice the largest one.
_MULTIPLES, _FARTHEST = 2.0 ** np.arange(0, 14, 0.5), 12.0
# Terms that are not concave must bring Newton's method to one mode from this many pairs of starts, so many sds away.
_STARTS, _START_SDS = 4, (4.0, 64.0)


@jit(effort=Effort.ONCE, static_argnums=0)
def atoms_at(field: Field, data: Any, position: Array) -> Array:
    values = hyperparameters_at(field, data, position)[0]
    return sources.atoms(field, sources.sources_of(field).of_atoms, {**data, **values})


@jit(effort=Effort.ONCE, static_argnums=0)
def remainder(field: Field, data: Any, density: Density, position: Array, predictors: Array) -> tuple[Array, Array]:
    """The log density without its quadratics, and its gradient in the predictors."""
    values, log_jacobian = hyperparameters_at(field, data, position)
    values |= variables_in(field, jnp.zeros(field.size))
    fixed = {quadratic.node: jnp.zeros(quadratic.node.shape) for quadratic in field.quadratics}

    def total(predictors: Array) -> Array:
        pieces = jnp.split(predictors, np.cumsum([node.size for node in field.predictors])[:-1])
        own = {node: piece.reshape(node.shape) for node, piece in zip(field.predictors, pieces, strict=True)}
        point = density.point(values, fixed | own)
        return sum((point[term.log_prob].sum() for term in field.graph.terms.values()), log_jacobian)

    return jax.value_and_grad(total)(predictors)


class _Gaussian(NamedTuple):
    """Its mean, and the factors of [[Q, V], [Vᵀ, 0]], whose inverse starts with its covariance where Vᵀ w = 0."""

    mean: np.ndarray
    factors: Any

    @classmethod
    def of(cls, columns: Columns, gram: Any, scaling: Any) -> _Gaussian:
        whole, constraints = (scaling.T @ gram @ scaling).tocsc(), (columns.constraints @ scaling)[:, 1:]
        matrix, side, count = whole[1:, 1:], -whole[:, [0]].toarray()[1:, 0], constraints.shape[0]
        if count:
            matrix = scipy.sparse.block_array([[matrix, constraints.T], [constraints, None]], format="csc")
        try:
            factors = scipy.sparse.linalg.splu(matrix, "NATURAL", 0.0, options={"SymmetricMode": True})
        except RuntimeError:
            raise Unproved("its precision matrix is singular") from None
        return cls(factors.solve(np.pad(side, (0, count)))[: len(side)], factors)

    @property
    def log_volume(self) -> float:
        return -np.log(np.abs(self.factors.U.diagonal())).sum() / 2

    def deviations(self, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Draws about the mean, with -2 log q of each up to a constant."""
        size, factors = len(self.mean), self.factors
        side = factors.L[:, :size] @ (np.sqrt(np.abs(factors.U.diagonal()[:size, None])) * noise)
        side[size:] = 0
        found = factors.solve(side)[:size]
        return found, np.sum(found * side[:size], axis=0)


@dataclasses.dataclass
class _Fit:
    """The unknowns stand at ``mean``, and the predictors' terms are averaged over ``offsets`` from there."""

    field: Field
    columns: Columns
    data: Any
    density: Density
    position: np.ndarray
    mean: np.ndarray
    offsets: np.ndarray

    def scaling(self, position: np.ndarray) -> tuple[Any, float]:
        """The columns' scales, and the log Jacobian of the field's variables."""
        atoms = np.asarray(atoms_at(self.field, self.data, position))
        return self.columns.scaling(atoms), np.log(np.abs(atoms[self.columns.design.stretches.atoms])).sum()

    def rest(self, position: np.ndarray, predictors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = [remainder(self.field, self.data, self.density, position, row) for row in np.atleast_2d(predictors)]
        return np.array([value for value, _ in found]), np.array([slopes for _, slopes in found])

    def quadratics(self, z: np.ndarray) -> Any:
        return np.sum((self.columns.left @ z) * (self.columns.right @ z), axis=0)

    def averaged(self, position: np.ndarray, z: np.ndarray) -> tuple[float, Sites]:
        """The mean log density about these columns, and the sites there."""
        center, offsets = self.columns.predictors @ z, np.concatenate([self.offsets, -self.offsets])
        values, slopes = self.rest(position, center + offsets)
        return values.mean() + self.quadratics(z), Sites.about(center, offsets, slopes)

    def newton(self) -> tuple[Sites, _Gaussian]:
        """Move the mean to where the averaged density is highest."""
        scaling = self.scaling(self.position)[0]
        value, sites = self.averaged(self.position, scaling @ np.r_[1, self.mean])
        for _ in range(_MOST_STEPS):
            if not (np.isfinite(value) and np.isfinite(sites).all()):
                break
            gaussian = _Gaussian.of(self.columns, self.columns.gram_with(sites), scaling)
            for halvings in range(_MOST_HALVINGS):
                mean = self.mean + (gaussian.mean - self.mean) / 2**halvings
                higher, found = self.averaged(self.position, scaling @ np.r_[1, mean])
                if higher > value - _LEAST_GAIN:
                    break
            if higher - value < _LEAST_GAIN:
                return sites, gaussian
            self.mean, value, sites = mean, higher, found
        raise Unproved("Newton's method found no mode of it")

    def spread(self, gaussian: _Gaussian, noise: np.ndarray) -> None:
        """Take offsets from the Gaussian, scaled so that each predictor's have its variance."""
        draws = (self.columns.predictors @ (self.scaling(self.position)[0][:, 1:] @ gaussian.deviations(noise)[0])).T
        self.offsets = np.nan_to_num(draws[:_PAIRS] * np.sqrt(np.mean(draws**2, 0) / np.mean(draws[:_PAIRS] ** 2, 0)))

    def climb(self, sites: Sites) -> float:
        """Move the hyperparameters up the lower bound, and return the gain.

        To first order, a change of the Gaussian's spread moves the predictors' terms as far as the quadratics, the
        other way. So the offsets can stay.
        """
        gram = self.columns.gram_with(sites)

        def loss(position: np.ndarray) -> float:
            scaling, log_jacobian = self.scaling(position)
            gaussian = _Gaussian.of(self.columns, gram, scaling)
            z = scaling @ np.r_[1, gaussian.mean]
            total = self.averaged(position, z)[0]
            return float(np.nan_to_num(-(total + gaussian.log_volume + log_jacobian), nan=np.inf))

        bounds, options = self.position[:, None] + [-_REACH, _REACH], {"maxiter": _STEPS_IN_A_ROUND, "eps": 1e-5}
        before, found = (
            loss(self.position),
            scipy.optimize.minimize(loss, self.position, bounds=bounds, options=options),
        )
        if found.fun < before:
            self.position = found.x
            self.mean = _Gaussian.of(self.columns, gram, self.scaling(found.x)[0]).mean
        return before - found.fun

    def weight_variance(self, gaussian: _Gaussian, noise: np.ndarray) -> float:
        deviations, squares = gaussian.deviations(noise)
        z = self.scaling(self.position)[0] @ np.vstack([np.ones(noise.shape[1]), gaussian.mean[:, None] + deviations])
        logs = self.rest(self.position, (self.columns.predictors @ z).T)[0] + self.quadratics(z) + squares / 2
        return float(np.subtract(*np.quantile(logs, [0.84, 0.16])) / 2) ** 2

    def predictors(self, unknowns: np.ndarray) -> np.ndarray:
        return self.columns.predictors @ (self.scaling(self.position)[0] @ np.r_[1, unknowns])

    def is_concave(self) -> bool:
        """Whether each predictor's terms are, along a line through the fit.

        Those that are not must be monotone, or have one peak and be concave at the fit. A row that is fitted as an
        outlier could as well be fitted at its peak, in another mode.
        """
        center = self.predictors(self.mean)
        steps, farthest = np.r_[-_MULTIPLES[::-1], _MULTIPLES][:, None] * self.offsets[0], _farthest(center)
        slopes = self.rest(self.position, center + np.clip(steps, -farthest, farthest))[1] * np.sign(self.offsets[0])
        slack = 1e-6 * np.abs(slopes) + 1e-3 * np.nan_to_num(np.abs(slopes[len(_MULTIPLES)]))
        if (np.logical_or.accumulate(slopes < -slack) & (slopes > slack)).any():
            raise Unproved("some of its terms have several peaks")
        convex, peaked = slopes - np.fmin.accumulate(slopes) > slack, (slopes > slack).any(0) & (slopes < -slack).any(0)
        middle = len(_MULTIPLES)
        if np.any(peaked & (convex[middle] & (slopes[middle] > slopes[middle - 1]))):
            raise Unproved("it fits some rows as outliers, and so may have several modes")
        return not convex.any()

    def require_one_mode(self, gaussian: _Gaussian, noise: np.ndarray) -> None:
        deviations, center, modes = gaussian.deviations(noise)[0], self.predictors(self.mean), []
        for deviation, sds in zip(deviations.T, np.geomspace(*_START_SDS, _STARTS), strict=False):
            step = (
                min(sds, _farthest(center) / np.abs(self.predictors(self.mean + deviation) - center).max()) * deviation
            )
            for start in (self.mean + step, self.mean - step):
                (other := dataclasses.replace(self, mean=start, offsets=FIRST_SPREAD * self.offsets)).newton()
                modes.append(other.mean)
        if np.any(np.ptp(modes, axis=0) > np.sqrt(np.mean(deviations**2, axis=1))):
            raise Unproved("it has several modes")


def _farthest(predictors: np.ndarray) -> float:
    return _FARTHEST + 2 * np.abs(predictors).max()


@np.errstate(all="ignore")
def fit_sites(field: Field, columns: Columns, data: Any, density: Density, start: np.ndarray) -> Sites:
    """The search for the hyperparameters' mode begins at ``start``."""
    data, density = jax.device_put((data, density))
    size = columns.design.size
    noise = np.random.default_rng(0).standard_normal((size, _DRAWS))
    fit = _Fit(field, columns, data, density, start, np.zeros(size), np.zeros(0))
    offsets = (columns.predictors @ (fit.scaling(start)[0][:, 1:] @ noise[:, :1])).T
    fit.offsets = FIRST_SPREAD * offsets / np.sqrt(np.mean(offsets**2))
    sites, gaussian = fit.newton()
    for _ in range(_ROUNDS):
        gain = fit.climb(sites)
        sites, gaussian = fit.newton()
        if not gain > _NEAR_GAIN:
            break
    gain = np.inf
    for _ in range(_ROUNDS):
        fit.spread(gaussian, noise)
        sites, gaussian = fit.newton()
        if not gain > _LEAST_ROUND_GAIN:
            break
        gain = fit.climb(sites)
        sites, gaussian = fit.newton()
    if not fit.weight_variance(gaussian, noise) < _MOST_VARIANCE * size:
        raise Unproved("it is too far from Gaussian")
    if not fit.is_concave():
        if density.own:
            raise Unproved("its terms are not log-concave, so some data sets may have several modes")
        fit.require_one_mode(gaussian, noise)
    return sites
