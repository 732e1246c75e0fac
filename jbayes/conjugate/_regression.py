"""Linear regression under a Gaussian-Gamma prior."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax.numpy as jnp

from jbayes._core.inputs import as_float, require_finite
from jbayes._core.precision import array_module, entry_point
from jbayes._core.records import record
from jbayes._linalg import Dense
from jbayes._linalg.rows import safe_sqrt
from jbayes.conjugate._batched import Operand, apply
from jbayes.conjugate._continuous import Student
from jbayes.conjugate._gaussian import NormalGamma, noise_log_likelihood, update_precision
from jbayes.conjugate._multivariate_distributions import MultivariateStudent
from jbayes.conjugate._observations import Rule, finite, length, mismatch, observed
from jbayes.conjugate._parameters import as_location, as_root, positive
from jbayes.conjugate._statistics import Scatter, scatter
from jbayes.results import Prediction

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float


@record
class StudentPrediction(Prediction):
    """A prediction with one Student-t member, from which new observations can be drawn."""

    @entry_point
    def sample(self, key: Array, num_draws: int = 1000) -> Float[Array, "*batch num_draws point"]:
        """Draws of a new observation at each point, taken alone. For whole curves, draw the coefficients."""
        location, scale, dof = array_module().broadcast_arrays(self.location, self._scale(latent=False), self.dof)
        return Student._of(location=location, scale=scale, dof=dof)[..., 0].sample(key, num_draws).mT

    __repr__ = Prediction.__repr__


class GaussianGammaRegression(NormalGamma):
    """τ ~ Gamma(shape, rate), w | τ ~ N(location, (τ precision)⁻¹) and y ~ N(xw, 1 / τ).

    ``precision`` is a matrix, its diagonal or one number. There is no intercept unless x has a column of ones. The
    variables are ``"coef"`` and ``"noise_precision"``.

    Data: ``update(x, y)``, shaped (..., n, d) and (..., n). It adds xᵀx to ``precision``.

    >>> prior = jb.conjugate.GaussianGammaRegression([0.0, 0.0], precision=0.01, shape=1.0, rate=0.1)
    >>> posterior = prior.update([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]], [1.1, 2.9, 5.0])
    >>> np.round(posterior.predictive([[1.0, 3.0]]).interval(0.9), 2)
    array([[6.04],
           [7.73]])
    """

    location: Float[Array, "*batch d"]
    root: Float[Array, "*batch d d"]
    shape: Float[Array, " *batch"]
    rate: Float[Array, " *batch"]

    _variables: ClassVar[dict[str, tuple[str, ...]]] = {"coef": ("d",), "noise_precision": ()}

    @entry_point
    def __init__(self, location: ArrayLike, precision: ArrayLike, shape: ArrayLike, rate: ArrayLike) -> None:
        center = as_location(location, "d")
        root = as_root("precision", precision, center.shape[-1])
        self._store(location=center, root=root, **positive(shape=shape, rate=rate))

    @property
    def precision(self) -> Float[Array, "*batch d d"]:
        return self._unit_precision().matrix

    @property
    @entry_point
    def covariance(self) -> Float[Array, "*batch d d"]:
        """The covariance of the coefficients, rate precision⁻¹ / (shape - 1); infinite unless shape is above 1."""
        return apply(GaussianGammaRegression._covariance, self)

    def _covariance(self) -> Array:
        return self._marginals()["coef"]._covariance()

    def _design(self, x: ArrayLike) -> Operand:
        """A vector is one row, or else the only column of a model that has one."""
        array, sizes = as_float("x", x), self._sizes()
        return observed("x", array.reshape(-1, 1) if array.ndim < 2 and sizes["d"] == 1 else array, ("d",), sizes)

    def _observations(self, x: ArrayLike, y: ArrayLike) -> list[Operand]:
        design, response = self._design(x), observed("y", y)
        if length(response) != length(design):
            raise mismatch("y", response.array, design)
        return [design, response]

    def _rules(self, *data: Any) -> list[Rule]:
        return [finite("x", data[0]), finite("y", data[1])]

    def _statistics(self, weights: Array, x: Array, y: Array) -> Scatter:
        return scatter(weights, jnp.column_stack([x, y]))

    def _update(self, statistics: Scatter) -> tuple[Self, Array]:
        prior = self._unit_precision()
        precision, step, misfit = prior.condition(*_errors(statistics, self.location))
        posterior, log_evidence = update_precision(self, statistics.count, misfit)
        log_evidence += (prior.logdet() - precision.logdet()) / 2
        return posterior._replace(location=self.location + step, root=precision.root), log_evidence

    def _log_likelihood(self, value: dict[str, Array], statistics: Scatter) -> Array:
        squares = (_errors(statistics, value["coef"])[1] ** 2).sum()
        return noise_log_likelihood(value["noise_precision"], statistics.count, squares)

    @entry_point
    def predictive(self, x: ArrayLike) -> StudentPrediction:
        """The Student-t distribution of y at each row of ``x``."""
        design = self._design(x)
        require_finite("x", design.array)
        return apply(GaussianGammaRegression._predictive, self, design)

    def _predictive(self, x: Float[Array, "point d"]) -> Any:
        """The squared scale is (rate / shape)(1 + x precision⁻¹ xᵀ), with 2 shape degrees of freedom."""
        noise = jnp.sqrt(self.rate / self.shape)[None]
        latent = noise * safe_sqrt((self._unit_precision().whiten(x) ** 2).sum(1))
        # Every field has an axis of points, so that the axes of a batch line up in front of it.
        fields = x @ self.location, latent, noise, 2 * self.shape[None], jnp.ones_like(noise)
        return StudentPrediction(*(field[:, None] for field in fields))

    def _marginals(self) -> dict[str, Any]:
        root = self.root * jnp.sqrt(self.shape / self.rate)
        coef = MultivariateStudent._of(location=self.location, root=root, dof=2 * self.shape)
        return {"coef": coef, "noise_precision": self._gamma()}

    def _unit_precision(self) -> Dense:
        return Dense.of_root(self.root)


def _errors(statistics: Scatter, coef: Float[Array, " d"]) -> tuple[Float[Array, "n d"], Float[Array, " n"]]:
    """A few rows of x and of y - x coef that have the same sums of products as all of them."""
    rows = statistics._rows_about(0.0)
    return rows[:, :-1], rows[:, -1] - rows[:, :-1] @ coef
