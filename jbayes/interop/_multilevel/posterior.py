"""A formula's posterior in the user's units and labels. It holds no data and no code, and predicts on its own."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import ndtri

from jbayes import diagnostics
from jbayes.interop._encoding import Encoding
from jbayes.interop._multilevel.effects import Categories, Coefficients, Effect, GroupEffects, mixing
from jbayes.interop._multilevel.families import Likelihood

if TYPE_CHECKING:
    import pandas as pd
    from jaxtyping import Bool, Float, Int

# Work on (draw, row) arrays is cut into parts of about this many numbers.
_CHUNK = 1 << 21


@dataclasses.dataclass(frozen=True, eq=False)
class Points:
    """New rows as the ``inputs`` of each effect. Those of a row that is ``lacking`` one are stand-ins."""

    inputs: tuple[tuple[np.ndarray, ...], ...]
    trials: Int[np.ndarray, " row"]
    lacking: Bool[np.ndarray, " row"]

    def __len__(self) -> int:
        return len(self.lacking)

    def __getitem__(self, rows: Any) -> Points:
        inputs = tuple(tuple(array[rows] for array in own) for own in self.inputs)
        return Points(inputs, self.trials[rows], self.lacking[rows])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """Draws along one axis, chain after chain: of the ``effects``, and of the family's ``own`` parameters.

    ``levels`` are the categories of an ordinal or categorical response. ``trials`` counts those of ``cbind``.
    """

    formula: str
    likelihood: Likelihood
    levels: tuple[Any, ...]
    trials: Encoding | int | None
    effects: tuple[Effect, ...]
    own: dict[str, np.ndarray]
    num_chains: int
    superchains: Any
    convergence: diagnostics.Convergence

    @property
    def converged(self) -> bool:
        return bool(self.convergence)

    @property
    def coefficients(self) -> Coefficients:
        assert isinstance(self.effects[0], Coefficients)
        return self.effects[0]

    @property
    def groups(self) -> list[GroupEffects]:
        return [effect for effect in self.effects if isinstance(effect, GroupEffects)]

    @property
    def num_draws(self) -> int:
        """Of all chains together."""
        return len(self.coefficients.coef)

    @property
    def categories(self) -> Categories:
        """Those that have a linear predictor each."""
        return self.levels[1:] if self.likelihood.family == "categorical" else None

    def parameters(self) -> dict[str, Float[np.ndarray, "chain draw"]]:
        """The draws of each row of the summary."""
        found = {name: x for effect in self.effects for name, x in effect.parameters(self.categories).items()}
        found |= {name: x for name, x in self.own.items() if name != "cutpoints"}
        for k, (low, high) in enumerate(itertools.pairwise(self.levels) if "cutpoints" in self.own else ()):
            found[f"cutpoint({low}|{high})"] = self.own["cutpoints"][:, k]
        return {name: self.by_chain(x) for name, x in found.items()}

    def by_chain(self, draws: np.ndarray) -> np.ndarray:
        return draws.reshape(self.num_chains, self.num_draws // self.num_chains, *draws.shape[1:])

    def table(self, draws: Float[np.ndarray, "draw *component"], index: pd.Index) -> pd.DataFrame:
        """Estimates and diagnostics, with a row for each component."""
        return diagnostics.summary({"x": self.by_chain(draws)}, self.superchains).set_axis(index)

    def chunks(self, points: Points) -> Iterator[slice]:
        size = max(_CHUNK // (self.num_draws * max(len(self.levels), 1)), 1)
        return (slice(start, start + size) for start in range(0, max(len(points), 1), size))

    def moments(self, points: Points) -> tuple[Float[np.ndarray, "draw outcome row"], Any]:
        """The mean and the variance of η given each draw."""
        means, variances = zip(*(e.at(*own) for e, own in zip(self.effects, points.inputs, strict=True)), strict=True)
        return sum(means[1:], means[0]), sum(variances)

    def law(self, points: Points, stride: int = 1) -> Any:
        """The distribution of the response at each row, given every ``stride``-th draw."""
        mean, variance = self.moments(points)
        eta = (mean + np.sqrt(variance) * self._scores)[::stride]
        parameters = {name: x[::stride, None] for name, x in self.own.items()}
        if self.likelihood.family == "binomial":
            parameters["trials"] = points.trials
        return self.likelihood.law(eta if self.categories else eta[:, 0], **parameters)

    def expected(self, points: Points) -> Float[np.ndarray, "draw row *category"]:
        """Given each draw: the mean of the response, or the probability of each category."""
        law = self.law(points)
        if self.likelihood.has_categories:
            return np.exp(law.logs)
        # Cauchy noise has no mean, but it has a centre.
        return law.kwds["loc"] if self.likelihood.family == "gaussian" else law.mean()

    @functools.cached_property
    def _scores(self) -> Float[np.ndarray, "draw outcome 1"]:
        """A standard normal for each draw, for what the fit has not seen. Evenly spread, they add little error."""
        count, rng = len(self.categories or [None]), np.random.default_rng(0)
        scores = ndtri((np.arange(self.num_draws) + 0.5) / self.num_draws)
        return (np.transpose([rng.permutation(scores) for _ in range(count)]) @ mixing(count))[..., None]

    def __repr__(self) -> str:
        return f"Posterior({self.formula!r}, {self.num_chains} chains of {self.num_draws // self.num_chains:,} draws)"
