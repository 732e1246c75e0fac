"""The predictive distribution of a response of any family."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from scipy.special import expit, logit, logsumexp

from jbayes._core.inputs import as_array, as_probability, require_finite
from jbayes.errors import DataError
from jbayes.interop._by_row import SHOWN_ROWS, ByRow, NewGroups
from jbayes.interop._multilevel.laws import log_probability
from jbayes.interop._multilevel.posterior import Points, Posterior
from jbayes.results import Prediction

if TYPE_CHECKING:
    import pandas as pd
    from jaxtyping import ArrayLike, Bool, Float

# The quantile of a new observation is that of a mixture over about this many draws.
_MEMBERS = 2000
# Up to this many (draw, row) pairs, a Gaussian prediction is held whole, as a regression's is.
_MOST_HELD = 1 << 24
NO_CATEGORIES = "Only an ordinal or categorical response has probabilities by category. Read mean."
_FIGURES = ["mean", "std", "latent_std"]
# The maps from a continuous family's support to all numbers, and back.
_UNBOUNDED: dict[str, Any] = {"gaussian": (np.asarray,) * 2, "gamma": (np.log, np.exp), "beta": (logit, expit)}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ResponsePrediction(ByRow):
    """What a formula's fit expects at each row. Each figure is computed when it is read, a few rows at a time.

    ``mean``, ``std`` and ``interval`` describe a new observation. ``latent_std`` and ``interval(latent=True)`` describe
    its expected value. An ordinal response counts as its levels if they are numbers, and otherwise as 0, 1, 2 and so
    on. For a categorical one, each figure is of the probabilities, and has a column for each category.
    """

    _posterior: Posterior
    _points: Points
    extrapolated: Bool[np.ndarray, " row"] | None = None
    new_groups: NewGroups = dataclasses.field(default_factory=dict)
    _index: pd.Index | None = None

    @property
    def mean(self) -> np.ndarray:
        return self._moments[0]

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self._moments[1] + self._noise)

    @property
    def latent_std(self) -> np.ndarray:
        return np.sqrt(self._moments[1])

    @functools.cached_property
    def probabilities(self) -> pd.DataFrame:
        """For an ordinal or categorical response, a column for each category."""
        import pandas as pd

        if not self._posterior.levels:
            raise DataError(NO_CATEGORIES)
        shares = self._by_rows(lambda points: self._posterior.expected(points).mean(0))
        return pd.DataFrame(shares, self._index, list(self._posterior.levels))

    def quantile(self, probability: float, *, latent: bool = False) -> np.ndarray:
        """The least value that a new observation (or its expected value) does not exceed with this probability."""
        p = _probability("probability", probability)
        if latent or self._posterior.categories:
            return self._by_rows(lambda points: np.quantile(self._expected(points), p, axis=0))
        if self._posterior.levels:
            below = self.probabilities.to_numpy().cumsum(1)[:, :-1] < p
            return np.where(self._points.lacking, np.nan, self._scores[below.sum(1)])
        solve = self._count_quantile if self._posterior.likelihood.entry.discrete else self._continuous_quantile
        return self._by_rows(lambda points: solve(points, p))

    def interval(self, level: float = 0.95, *, latent: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The ends of the central interval that holds a new observation (or its expected value)."""
        mass = _probability("level", level)
        return self.quantile((1 - mass) / 2, latent=latent), self.quantile((1 + mass) / 2, latent=latent)

    def log_density(self, y: ArrayLike) -> Float[np.ndarray, " row"]:
        """The log predictive density or probability of each observation. Categories are given by their labels."""
        posterior = self._posterior
        values = self._positions(y) if posterior.levels else as_array("y", y) * 1.0
        require_finite("y", values)
        if values.shape not in ((), (len(self._points),)):
            raise DataError(f"y has shape {values.shape}, but there are {len(self._points):,} rows. Give one for each.")
        values = np.broadcast_to(values, len(self._points))
        terms = (log_probability(posterior.law(self._points[k]), values[k]) for k in posterior.chunks(self._points))
        return self._blanked(np.concatenate([logsumexp(own, axis=0) - np.log(len(own)) for own in terms]))

    def _positions(self, labels: Any) -> np.ndarray:
        positions, labels = {level: k for k, level in enumerate(self._posterior.levels)}, np.asarray(labels, object)
        for label in (label for label in labels.flat if label not in positions):
            raise DataError(f"y has {label!r:.60}, which is none of the levels {', '.join(map(repr, positions))}.")
        return np.array([positions[label] for label in labels.flat], int).reshape(labels.shape)

    @functools.cached_property
    def _scores(self) -> np.ndarray:
        levels = self._posterior.levels
        return np.arange(len(levels), dtype=float) if isinstance(levels[0], str) else np.array(levels, float)

    def _expected(self, points: Points) -> np.ndarray:
        found = self._posterior.expected(points)
        return found @ self._scores if self._posterior.likelihood.family == "ordinal" else found

    def _by_rows(self, function: Callable[[Points], np.ndarray]) -> np.ndarray:
        return self._blanked(np.concatenate([function(self._points[k]) for k in self._posterior.chunks(self._points)]))

    def _blanked(self, values: np.ndarray) -> np.ndarray:
        return np.where(self._points.lacking, np.nan, values.T).T

    @functools.cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance of the expected value."""

        def of(points: Points) -> np.ndarray:
            if self._posterior.likelihood.link != "identity":
                return np.stack([(x := self._expected(points)).mean(0), x.var(0)], axis=1)
            mean, variance = np.broadcast_arrays(*self._posterior.moments(points))
            return np.stack([mean.mean(0)[0], mean.var(0)[0] + variance.mean(0)[0]], axis=1)

        both = self._by_rows(of)
        return both[:, 0], both[:, 1]

    @functools.cached_property
    def _noise(self) -> Any:
        """The mean variance about the expected value."""
        if self._posterior.categories:
            return 0
        if self._posterior.levels:
            spread = (self.probabilities.to_numpy() * (self._scores - self.mean[:, None]) ** 2).sum(1)
            return spread - self._moments[1]
        variances = self._by_rows(lambda points: self._posterior.law(points).var().mean(0))
        return np.where(np.isnan(variances), np.inf, variances)

    def _mixture(self, points: Points) -> Any:
        return self._posterior.law(points, max(self._posterior.num_draws // _MEMBERS, 1))

    def _count_quantile(self, points: Points, p: float) -> np.ndarray:
        """By bisection, between the bounds of Cantelli's inequality."""
        law = self._mixture(points)
        mean, sd = law.mean().mean(0), np.sqrt(law.mean().var(0) + law.var().mean(0))
        low = np.maximum(np.floor(mean - sd * np.sqrt((1 - p) / p)), 0)
        high = np.ceil(np.fmin(mean + sd * np.sqrt(p / (1 - p)), 2.0**52))
        high = np.minimum(high, points.trials) if self._posterior.likelihood.family == "binomial" else high
        while (low < high).any():
            middle = np.floor((low + high) / 2)
            reached = law.cdf(middle).mean(0) >= p
            low, high = np.where(reached, low, middle + 1), np.where(reached, middle, high)
        return high

    def _continuous_quantile(self, points: Points, p: float) -> np.ndarray:
        """By Chandrupatla's method, on a scale that has no bounds."""
        from scipy.optimize import elementwise

        law, (forward, back) = self._mixture(points), _UNBOUNDED[self._posterior.likelihood.family]
        means = forward(np.clip(self._posterior.expected(points), *np.nextafter([law.dist.a, law.dist.b], 0.5)))
        center, width = np.median(means, axis=0), means.std(0) + np.mean(self._posterior.own.get("sigma", 1.0))
        shape = np.broadcast_shapes(*map(np.shape, (*law.args, *law.kwds.values())))

        def excess(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
            def taken(array: Any) -> np.ndarray:
                return np.broadcast_to(array, shape)[:, rows]

            with np.errstate(over="ignore"):
                y = back(center[rows] + width[rows] * x)
            return law.dist.cdf(y, *map(taken, law.args), **{k: taken(v) for k, v in law.kwds.items()}).mean(0) - p

        rows = np.arange(len(points))
        bracket = elementwise.bracket_root(excess, *((0.0, 2.0) if p > 0.5 else (-2.0, 0.0)), args=(rows,)).bracket
        return back(center + width * elementwise.find_root(excess, bracket, args=(rows,), tolerances={"xatol": 1e-5}).x)

    def __repr__(self) -> str:
        head = dataclasses.replace(self, _points=self._points[:SHOWN_ROWS], _index=None)
        if self._posterior.levels:
            header, columns = list(map(str, self._posterior.levels)), head.probabilities.to_numpy().T
        else:
            header, columns = _FIGURES, np.array([getattr(head, name) for name in _FIGURES])
        return self._printed(header, columns, len(self._points))


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=[field.name for field in dataclasses.fields(Prediction)],
    meta_fields=[],
    drop_fields=["new_groups", "_index"],
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GaussianPrediction(ByRow, Prediction):
    """A ``Prediction`` at the rows of a frame, from a linear regression or under Gaussian noise."""

    new_groups: NewGroups = dataclasses.field(default_factory=dict)
    _index: pd.Index | None = None

    def __repr__(self) -> str:
        if not isinstance(self.location, np.ndarray) or self.location.ndim != 2:
            return super().__repr__()
        return self._printed(_FIGURES, [getattr(self, name) for name in _FIGURES], len(self.location))


def _probability(name: str, value: Any) -> float:
    if np.ndim(found := as_probability(name, np.asarray(value))):
        raise DataError(f"{name} must be one number, not an array of shape {np.shape(found)}.")
    return float(value)


def prediction_at(posterior: Posterior, points: Points, *labels: Any) -> GaussianPrediction | ResponsePrediction:
    """Under Gaussian noise, what the fit has not seen is integrated out exactly. ``labels`` are the last fields."""
    likelihood = posterior.likelihood
    gaussian = (likelihood.family, likelihood.link, likelihood.noise) == ("gaussian", "identity", "gaussian")
    if not gaussian or posterior.num_draws * len(points) > _MOST_HELD:
        return ResponsePrediction(posterior, points, *labels)
    mean, variance = posterior.moments(points)
    location, one = np.where(points.lacking, np.nan, mean[:, 0]).T, np.ones((1, 1))
    scale = np.sqrt(variance[:, 0].T) if np.ndim(variance) else 0 * one
    fields: Any = location, scale, posterior.own["sigma"][None], np.inf * one, np.full(len(mean), 1 / len(mean))[None]
    return GaussianPrediction(*fields, *labels)
