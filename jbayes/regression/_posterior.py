"""What follows from a posterior over the weights: coefficients, covariance, predictions and draws."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._backend import common_batch, map_problems
from jbayes._core import variates
from jbayes._core.inputs import as_count
from jbayes._core.memory import require_memory
from jbayes._core.precision import array_module, entry_point, tracing
from jbayes._core.records import format_table, record, static
from jbayes._linalg import Spectral
from jbayes._linalg.rows import safe_sqrt
from jbayes.basis import Basis, identity
from jbayes.regression._problem import input_names, new_design
from jbayes.regression._spectrum import Design, Response
from jbayes.results import Evidence, Fingerprint, Prediction

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float


@record
class Conditional:
    """The Gaussian posterior at given α and β, along the design's rotation. Leading axes run over pairs (α, β).

    Across the rest of the weights' space, if there is any, it is the prior, whose variance is 1/α.
    """

    mean: Float[Array, "*pair k"]
    variance: Float[Array, "*pair k"]
    prior_variance: Float[Array, "*pair"]
    noise_variance: Float[Array, "*pair"]

    def precision(self, design: Design) -> Spectral:
        return Spectral(design.rotation, self.variance, self.prior_variance)


def conditional(
    design: Design, response: Response, ratio: Array, prior_variance: Array, noise_variance: Array
) -> Conditional:
    """S⁻¹ = αI + βΦᵀΦ and m = βSΦᵀy, which in the eigenbasis are S = 1/(α(1 + tλ)) and m = t√λ c/(1 + tλ)."""
    kept = 1 / (1 + ratio[..., None] * design.eigenvalues)
    mean = ratio[..., None] * kept * jnp.sqrt(design.eigenvalues) * response.projection
    return Conditional(mean, prior_variance[..., None] * kept, prior_variance, noise_variance)


class Posterior(Protocol):
    """The posterior of one problem, as a mixture over α and β."""

    @property
    def offset(self) -> Array:
        """The mean of y if there is an intercept, and otherwise 0."""

    def members(self, design: Design) -> tuple[Conditional, Float[Array, " member"], Array]:
        """The members, their weights and their degrees of freedom. For Student-t members, variances are scales²."""

    def draw_members(self, key: Array, design: Design, num_draws: int) -> tuple[Conditional, dict[str, Array]]:
        """The conditional at each draw of α and β, and those draws by name if they are not fixed."""


@record
class PlugIn:
    """The posterior at one α and one β."""

    offset: Array
    given: Conditional

    size = 1

    def members(self, design: Design) -> tuple[Conditional, Array, Array]:
        return jax.tree.map(lambda leaf: leaf[None], self.given), jnp.ones(1), jnp.asarray(jnp.inf)

    def draw_members(self, key: Array, design: Design, num_draws: int) -> tuple[Conditional, dict[str, Array]]:
        return self.members(design)[0], {}


def to_caller_units(design: Design, offset: Array, weights: Float[Array, "... m"]) -> tuple[Array, Array]:
    """The coefficients and the intercept's mean, from weights on the scaled columns."""
    coef = weights / design.scale
    return coef, offset - jnp.sum(coef * design.offset, axis=-1)


def _intercept_variance(design: Design, given: Conditional) -> Array:
    return given.noise_variance * design.intercept / design.weight


def predict_at(design: Design, posterior: Posterior, rows: Float[Array, "p m"]) -> Prediction:
    """Each member has mean φᵀm, and for the curve the variance φᵀSφ + 1/(Nβ), the last term for the intercept."""
    given, weight, dof = posterior.members(design)
    scaled = design.scaled(rows)
    variance = given.precision(design).variances_of(scaled) + _intercept_variance(design, given)
    location, noise = posterior.offset + scaled @ design.rotation @ given.mean.T, safe_sqrt(given.noise_variance)
    return Prediction(location, safe_sqrt(variance), noise[None], dof[None, None], weight[None])


def _covariance(design: Design, posterior: Posterior) -> Float[Array, "m m"]:
    given, weight, dof = posterior.members(design)
    inflation = weight / (1 - 2 / dof)
    within = Spectral(design.rotation, inflation @ given.variance, inflation @ given.prior_variance).inverse()
    between = (given.mean - weight @ given.mean) @ design.rotation.T
    covariance = within + between.T * weight @ between
    return jnp.where(dof <= 2, jnp.inf, covariance / design.scale[:, None] / design.scale)


def noise_across(key: Array, design: Design, num_draws: int) -> Float[Array, "draw m"] | None:
    return variates.normal(key, (num_draws, len(design.scale))) if design.has_complement else None


def problem_keys(key: Array, batch: tuple[int, ...]) -> dict[str, Any]:
    """The key that all problems share, and each one's index to fold into it, as ``map_problems`` takes them."""
    index = np.arange(math.prod(batch), dtype=np.uint32).reshape(batch)
    return {"key": (variates.as_key(key), ()), "index": (index, batch)}


def _draw(key: Array, index: Array, design: Design, posterior: Posterior, num_draws: int) -> dict[str, Array]:
    keys = variates.split(variates.fold_in(key, index), 4)
    given, precisions = posterior.draw_members(keys[0], design, num_draws)
    along = variates.normal(keys[1], (num_draws, design.rotation.shape[1]))
    weights = given.precision(design).sample(along, noise_across(keys[2], design, num_draws), given.mean)
    coef, intercept = to_caller_units(design, posterior.offset, weights)
    intercept += safe_sqrt(_intercept_variance(design, given)) * variates.normal(keys[3], (num_draws,))
    return {"coef": coef, **({"intercept": intercept} if design.intercept else {}), **precisions}


@record
class LinearResult:
    """What an optimised and an integrated regression have in common. Leading axes are separate problems."""

    coef: Float[Array, "*batch m"]
    intercept: Float[Array, "*batch"]
    alpha: Float[Array, "*batch"]
    beta: Float[Array, "*batch"]
    log_evidence: Float[Array, "*batch"]
    effective_parameters: Float[Array, "*batch"]
    converged: Bool[Array, "*batch"]
    noise_identified: Bool[Array, "*batch"]
    _posterior: Any
    _design: Any = None
    basis: Basis | None = None
    _num_inputs: int = static(default=0)
    _labels: tuple[str, ...] = static(default=())
    _data: Fingerprint | None = None
    _optimized: tuple[str, ...] = static(default=("alpha", "beta"))

    _method = "exact"

    @property
    def evidence(self) -> Evidence:
        """The evidence with its labels, as ``jb.evidence.compare`` reads it."""
        sound = tracing() or np.all(self.converged | np.isnan(self.log_evidence))
        reasons = () if sound else ("The fit did not converge, or its noise is not identified.",)
        improper = ("intercept",) * self._design.intercept
        labels = self._method, ("coef",), self._optimized, improper, reasons
        return Evidence(self.log_evidence, np.float64(0), self._data, *labels)

    @property
    def _arguments(self) -> dict[str, Any]:
        return {
            "design": (self._design, np.shape(self._design.weight)),
            "fit": (self._posterior, np.shape(self.log_evidence)),
        }

    def _require_memory(self, numbers: int, what: str, batch: tuple[int, ...] = ()) -> int:
        """Refuse a result of this many numbers per problem if it cannot fit; otherwise return its bytes per problem."""
        problems = math.prod(common_batch(fit=np.shape(self.log_evidence), x=batch))
        require_memory(8 * numbers * problems, what, "Ask for less, or work on fewer problems at a time.")
        return 8 * numbers

    @property
    @entry_point
    def covariance(self) -> Float[Array, "*batch m m"]:
        """The posterior covariance of ``coef``."""
        size = self._require_memory(self.coef.shape[-1] ** 2, "The covariance")
        return map_problems(_covariance, item_bytes=4 * size, **self._arguments)

    @entry_point
    def predict(self, x: ArrayLike) -> Prediction:
        """The predictive distribution at each row of ``x``, which is shaped (P,) or (..., P, D)."""
        rows, outside = new_design(x, self.basis, self._num_inputs, self._labels, warns=True)
        size = self._require_memory(2 * rows.shape[-2] * self._posterior.size, "The predictions", rows.shape[:-2])
        arguments = {**self._arguments, "x": (rows, rows.shape[:-2])}
        found = map_problems(predict_at, item_bytes=size + 16 * math.prod(rows.shape[-2:]), **arguments)
        return Prediction(found.location, found.latent_scale, found.noise_scale, found.dof, found.weight, outside)

    @entry_point
    def sample(self, key: Array, num_draws: int = 1000) -> dict[str, Array]:
        """Independent posterior draws, shaped (*batch, draw, ...), of ``coef`` and whatever else is uncertain."""
        num_draws, batch = as_count("num_draws", num_draws, 1), np.shape(self.log_evidence)
        size = self._require_memory(num_draws * (self.coef.shape[-1] + 3), "The draws")
        return map_problems(_draw, num_draws, item_bytes=4 * size, **problem_keys(key, batch), **self._arguments)

    @entry_point
    def sample_curves(self, key: Array, x: ArrayLike, num_draws: int = 100) -> Float[Array, "*batch draw point"]:
        """Posterior draws of the whole curve at the rows of ``x``, without the noise."""
        rows, _ = new_design(x, self.basis, self._num_inputs, self._labels, warns=True)
        self._require_memory(as_count("num_draws", num_draws, 1) * rows.shape[-2], "The curves", rows.shape[:-2])
        draws = self.sample(key, num_draws)
        curves = draws["coef"] @ array_module().swapaxes(rows, -1, -2)
        return curves + draws["intercept"][..., None] if "intercept" in draws else curves

    def _notes(self) -> list[str]:
        return []

    def __repr__(self) -> str:
        kind = type(self).__name__
        if not isinstance(self.coef, np.ndarray):
            return f"{kind}(coef={jax.tree.map(jnp.shape, self.coef)})"
        if self.coef.ndim > 1:
            count = f"{np.count_nonzero(self.converged):,} of {self.converged.size:,}"
            return f"{kind}(batch={self.converged.shape}, columns={self.coef.shape[-1]}, converged={count})"
        inputs = input_names(self._labels, self._num_inputs)
        names = (self.basis or identity()).names(inputs) if len(self.coef) else ()
        rows: list[Any] = [("intercept", self.intercept)] if self._design.intercept else []
        scalars = ["alpha", "beta", "effective_parameters", "log_evidence", "converged"][np.ndim(self.alpha) :]
        columns = {"term": names, "mean": self.coef, **({"alpha": self.alpha} if np.ndim(self.alpha) else {})}
        rows = [(*row, "")[: len(columns)] for row in rows]
        tables = (
            format_table(list(columns), [*rows, *zip(*columns.values(), strict=True)]),
            format_table([kind, ""], [(name, getattr(self, name)) for name in scalars]),
        )
        return "\n\n".join([*tables, *self._notes()])
