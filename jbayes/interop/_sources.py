"""What a fit keeps of its data and its model until it is saved: for its target, evidence and checks."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import logsumexp

from jbayes import diagnostics
from jbayes._core import variates
from jbayes._tables import Table
from jbayes.evidence import Evidence, compute
from jbayes.interop._design.regression import Regression
from jbayes.interop._multilevel.families import Likelihood
from jbayes.interop._multilevel.problem import Problem, Written
from jbayes.interop._multilevel.rows import Observations
from jbayes.interop._multilevel.specification import specify
from jbayes.interop._multilevel.syntax import split
from jbayes.models import Target
from jbayes.regression import DEFAULT_DF
from jbayes.sampling import Draws, sample
from jbayes.validation import Crosscheck, crosscheck_restated

if TYPE_CHECKING:
    from jaxtyping import Array

# Draws stand for a posterior under other priors if, once reweighted, this share of them is effective.
_EFFECTIVE = 0.5


def _evidence_key(key: Array) -> Array:
    return variates.fold_in(variates.as_key(key), 1)


@dataclasses.dataclass(frozen=True, eq=False)
class ModelSource:
    """``run`` has the draws that the fit was made of, unless they are part of a batch."""

    key: Array
    problem: Problem
    run: Draws | None = None

    @property
    def observations(self) -> Observations:
        own, index = self.problem.specification, self.problem.index
        return Observations(own.table.take(index), own.response.y[index], self.problem.weights)

    @property
    def likelihood(self) -> Likelihood:
        return self.problem.specification.likelihood

    @property
    def proper(self) -> ModelSource:
        return self

    @functools.cached_property
    def target(self) -> Target:
        return Written(self.problem).sketch.target() if self.run is None else self.run.target

    @functools.cached_property
    def draws(self) -> Draws:
        return sample(self.key, self.target) if self.run is None else self.run

    @functools.cached_property
    def evidence(self) -> Evidence:
        return compute(_evidence_key(self.key), self.target, draws=self.draws)

    def evidence_at(self, factor: float) -> Evidence:
        """Under priors p′ so many times as wide. p′(y)/p(y) is the posterior mean of p′(θ)/p(θ), if draws can tell."""
        written = Written(self.problem, widen=factor)
        other = written.sketch.target()
        latent = {name: self.draws[name] for name in self.target.latent}
        logs = other.log_density(latent) - self._log_density
        with np.errstate(invalid="ignore"):
            ratios = np.exp(logs - (shift := logsumexp(logs) - np.log(logs.size)))
        # No draw lies where a uniform prior has grown to.
        bounded = any(written.priors[name].family == "Uniform" for name in written.priors.given)
        if bounded or not 1 / np.mean(ratios**2) > _EFFECTIVE:
            return compute(_evidence_key(self.key), other)
        own, error = self.evidence, np.nan_to_num(diagnostics.mcse_mean(ratios))
        return dataclasses.replace(own, log_evidence=own.log_evidence + shift, se=np.hypot(own.se, error))

    @functools.cached_property
    def _log_density(self) -> Any:
        return self.target.log_density({name: self.draws[name] for name in self.target.latent})

    def crosscheck(self, key: Array) -> Crosscheck:
        """On the rows of the summary."""
        written, verdict = Written(self.problem), diagnostics.Convergence(True)

        def restate(draws: Mapping[str, Any]) -> dict[str, Any]:
            return written.posterior(draws, verdict, None).parameters()

        return crosscheck_restated(key, self.target, self.draws, restate)


@dataclasses.dataclass(frozen=True, eq=False)
class RegressionSource:
    """``table`` has the rows of the regression's design.

    A fit that was sampled keeps the draws of its target as arrays, with their ``superchains``.
    """

    key: Array
    regression: Regression
    table: Table
    sampled: Mapping[str, Any] | None = None
    superchains: Any = None

    def __getstate__(self) -> dict[str, Any]:
        """Without the target, which holds code that cannot be pickled."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def observations(self) -> Observations:
        own = self.regression
        kept = slice(None) if own.weights is None else own.weights > 0
        weights = None if own.weights is None else own.weights[kept]
        return Observations(self.table.take(own.rows).take(kept), own.response[kept], weights)

    @property
    def likelihood(self) -> Likelihood:
        own = self.regression
        df = float(own.noise_df or DEFAULT_DF) if own.noise == "student_t" else None
        return Likelihood("gaussian", "identity", own.noise, df)

    @functools.cached_property
    def proper(self) -> ModelSource:
        """The same formula under the priors of a multilevel model, where the intercept's is not flat."""
        own = self.regression
        (specification,) = specify(self.table, [split(own.design.formula)], self.likelihood, None)
        index = np.arange(len(self.table))[own.rows][slice(None) if own.weights is None else own.weights > 0]
        return ModelSource(self.key, Problem(specification, index, self.observations.weights, own.priors, own.prior))

    @functools.cached_property
    def target(self) -> Target:
        return self.regression.target()

    @functools.cached_property
    def draws(self) -> Draws:
        return self.regression.sample(self.key)

    @functools.cached_property
    def evidence(self) -> Evidence:
        return compute(_evidence_key(self.key), self.target)

    def evidence_at(self, factor: float) -> Evidence:
        return self.regression.evidence_at(_evidence_key(self.key), factor)
