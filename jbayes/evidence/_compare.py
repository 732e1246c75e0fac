"""Posterior probabilities of models, and predictions averaged by them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import softmax

from jbayes._core import variates
from jbayes._core.inputs import as_array, as_count, as_positive, describe_indices, require, warn
from jbayes._core.precision import entry_point, tracing
from jbayes._core.records import format_table
from jbayes.errors import ConvergenceWarning, DataError
from jbayes.models import suggest
from jbayes.results import Evidence, Prediction

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike

# A model this improbable adds nothing to an average, and is not asked to predict.
_NEGLIGIBLE = 1e-12


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Models of one data set, weighed by their evidence. For a batch, every number is an array over its problems.

    ``results`` holds what was compared, and ``evidences`` the evidence of each. ``notes`` says what to beware of.
    """

    results: dict[Any, Any]
    evidences: dict[Any, Evidence]
    probabilities: dict[Any, Any]
    notes: tuple[str, ...]

    @property
    def best(self) -> Any:
        """The name of the most probable model, or None for a problem of a batch that could not be fitted."""
        names, table = np.fromiter([*self.probabilities, None], object), np.array(list(self.probabilities.values()))
        return names[np.where(np.isnan(table).any(0), -1, table.argmax(0))[()]]

    @property
    def optimistic(self) -> tuple[Any, ...]:
        """The models whose evidence was optimised, which flatters them against the others."""
        return tuple(name for name, evidence in self.evidences.items() if evidence.optimized)

    def log_bayes_factor(self, first: Hashable, second: Hashable) -> tuple[Any, Any]:
        """log p(data | first) - log p(data | second), and its standard error."""
        for name in (first, second):
            if name not in self.evidences:
                raise DataError(f"No model is named {name!r}. {suggest(str(name), list(map(str, self.evidences)))}")
        a, b = self.evidences[first], self.evidences[second]
        return a.log_evidence - b.log_evidence, np.hypot(a.se, b.se) * (first != second)

    def bayes_factor(self, first: Hashable, second: Hashable) -> tuple[Any, Any]:
        """p(data | first) / p(data | second), and its standard error."""
        log, se = self.log_bayes_factor(first, second)
        with np.errstate(over="ignore"):
            return np.exp(log), np.where(se == 0, 0, np.exp(np.minimum(log, 700)) * se)[()]

    def _weighty(self, given: Mapping[Any, Any] | None = None) -> list[Any]:
        names = [name for name, probability in self.probabilities.items() if np.any(probability > _NEGLIGIBLE)]
        if given is not None and (missing := [n for n in names if not isinstance(given, Mapping) or n not in given]):
            raise DataError(f"Give a dict with an entry for each model. There is none for {missing[0]!r}.")
        return names

    def predict(self, x: ArrayLike | Mapping[Any, ArrayLike]) -> Prediction:
        """The models' predictive distributions at ``x``, mixed. Where their inputs differ, give a dict by name."""
        names = self._weighty(x if isinstance(x, Mapping) else None)
        for name in names:
            if not hasattr(self.results[name], "predict"):
                raise DataError(f"{name!r} cannot predict by itself. Give each model's predictive draws to pool.")
        return self.average({n: self.results[n].predict(x[n] if isinstance(x, Mapping) else x) for n in names})

    def average(self, predictions: Mapping[Any, Prediction]) -> Prediction:
        """The mixture of one prediction for each model. Its quantiles are the mixture's, not averages of quantiles."""
        names = self._weighty(predictions)
        if not all(isinstance(predictions[name], Prediction) for name in names):
            raise DataError("average takes a Prediction for each model. For predictive draws, use pool.")
        if len({predictions[name].location.shape[:-1] for name in names}) > 1:
            raise DataError("The predictions are at different numbers of points. Predict at the same ones.")
        members = []
        for name in names:
            part, probability = predictions[name], np.asarray(self.probabilities[name])[..., None, None]
            fields = part.location, part.latent_scale, part.noise_scale, part.dof, part.weight * probability
            members.append(np.broadcast_arrays(*fields))
        flags: Any = [predictions[name].extrapolated for name in names if predictions[name].extrapolated is not None]
        outside = functools.reduce(np.logical_or, flags) if flags else None
        joined: Any = [*(np.concatenate(field, -1) for field in zip(*members, strict=True)), outside]
        return Prediction(*joined)

    @entry_point
    def pool(self, key: Array, draws: Mapping[Any, ArrayLike], num_draws: int = 4000) -> np.ndarray:
        """Draws from the average, shaped (draw, ...), out of each model's own, which are shaped (chain, draw, ...)."""
        arrays = [as_array(f"draws[{name!r}]", draws[name]) for name in self._weighty(draws)]
        if np.ndim(self.best) or len({a.shape[2:] for a in arrays}) > 1 or min(a.ndim for a in arrays) < 2:
            raise DataError("pool takes draws shaped (chain, draw, ...) of one quantity, for one data set.")
        rng = variates.host_generator(key)
        weights = np.array([self.probabilities[name] for name in self._weighty()], np.float64)
        counts = rng.multinomial(as_count("num_draws", num_draws, 1), weights / weights.sum())
        rows = (a.reshape(math.prod(a.shape[:2]), *a.shape[2:]) for a in arrays)
        return rng.permutation(np.concatenate([rng.choice(a, count) for a, count in zip(rows, counts, strict=True)]))

    def __repr__(self) -> str:
        if np.ndim(best := self.best):
            table = format_table(["model", "times best"], [(n, sum(b == n for b in best.flat)) for n in self.evidences])
            return "\n".join([table, *self.notes])
        rows = [
            (name, self.probabilities[name], f"{e.log_evidence:.3f}", f"{e.se:.2g}", e.method + "*" * bool(e.optimized))
            for name, e in sorted(self.evidences.items(), key=lambda item: -self.probabilities[item[0]])
        ]
        return "\n".join([format_table(["model", "probability", "log_evidence", "se", "method"], rows), *self.notes])


def compare(results: Mapping[Any, Any], priors: Mapping[Any, float] | None = None) -> Comparison:
    """Weigh models by their evidence. It refuses those of different data, or with unmatched flat priors.

    Data differ if their values, order or weights do. A regression's flat prior is named ``intercept``.

    Args:
        results: By name, any mix of results of ``compute``, ``optimize``, regressions, Gaussian processes and conjugate
            posteriors.
        priors: By name, numbers in proportion to each model's prior probability. By default they are equal.

    >>> x, y = np.arange(6), [1.1, 2.9, 5.2, 6.8, 9.1, 10.9]
    >>> fits = {degree: jb.regression.integrate(x, y, basis=jb.basis.polynomial(degree)) for degree in (0, 1)}
    >>> comparison = jb.evidence.compare(fits)
    >>> comparison.best, comparison.predict([2.5]).mean.round(2)
    (1, array([6.]))
    """
    if tracing():
        raise DataError("compare checks its results, so it cannot be traced. Call it outside jit, vmap and grad.")
    if not isinstance(results, Mapping) or not results:
        raise DataError('compare takes a dict of results by name, such as {"line": first, "curve": second}.')
    evidences = {name: _evidence_of(name, result) for name, result in results.items()}
    if len({evidence.improper for evidence in evidences.values()}) > 1:
        # A linear formula's intercept is flat, which cancels only against others of its kind.
        flat = (
            name for name, own in results.items() if evidences[name].improper and hasattr(type(own), "proper_evidence")
        )
        evidences |= {name: results[name].proper_evidence for name in flat}
    _require_comparable(evidences)
    logs = np.array([evidence.log_evidence for evidence in evidences.values()], np.float64)
    for name, log in zip(evidences, logs, strict=True):
        if not log.ndim and not log < np.inf:
            raise DataError(f"The log evidence of {name!r} is {log}. Mend that model, or leave it out.")
    with np.errstate(all="ignore"):
        probabilities = softmax((logs.T + np.log(_prior_weights(evidences, priors))).T, axis=0)
    if not probabilities.ndim > 1 and np.isnan(probabilities).any():
        raise DataError("Every model gives the data, or is given, a probability of 0.")
    return Comparison(dict(results), evidences, dict(zip(evidences, probabilities, strict=True)), _notes(evidences))


def _evidence_of(name: Any, result: Any) -> Evidence:
    found = getattr(result, "evidence", result)
    if isinstance(found, Evidence):
        return found
    if not hasattr(result, "log_evidence"):
        raise DataError(f"{name!r} is a {type(result).__name__}, which has no evidence. Use jb.evidence.compute.")
    return Evidence(result.log_evidence, np.float64(0), None, "exact")


def _require_comparable(evidences: dict[Any, Evidence]) -> None:
    (first, model), *_ = evidences.items()
    known = [(name, evidence._data) for name, evidence in evidences.items() if evidence._data is not None]
    for name, other in evidences.items():
        if np.shape(other.log_evidence) != np.shape(model.log_evidence):
            raise DataError(f"{first!r} and {name!r} are of different batches of data sets. Fit them to the same ones.")
        if unmatched := sorted({*model.improper} ^ {*other.improper}):
            raise DataError(
                f"{unmatched[0]} has a flat prior in only one of {first!r} and {name!r}, which puts an arbitrary "
                "factor in their Bayes factor. Give it a proper prior, or the same name and flat prior in both."
            )
    for name, data in known[1:]:
        if not np.all(same := known[0][1].matches(data)):
            where = f" in problems {describe_indices(~same)}" if np.ndim(same) else ""
            raise DataError(
                f"{known[0][0]!r} and {name!r} are evidences of different data{where}. Fit each to the same "
                "observations, in the same order and units and with the same weights."
            )


def _prior_weights(evidences: dict[Any, Evidence], priors: Any) -> np.ndarray:
    if priors is None:
        return np.ones(len(evidences))
    if not isinstance(priors, Mapping) or priors.keys() != evidences.keys():
        raise DataError(f"priors must be a dict with a number for each of: {', '.join(map(repr, evidences))}.")
    weights = as_array("priors", [priors[name] for name in evidences])
    require("priors", weights, (weights >= 0) & (weights < np.inf), "each must be finite and not negative.")
    return weights


def _notes(evidences: dict[Any, Evidence]) -> tuple[str, ...]:
    def listed(test: Callable[[Evidence], Any]) -> str:
        return ", ".join(repr(name) for name, evidence in evidences.items() if test(evidence))

    if unreliable := listed(lambda e: e.reasons):
        warn(f"The evidence of {unreliable} is not reliable, so neither is the comparison.", ConvergenceWarning)
    notes = {
        "* The evidence of {} is optimised, and so optimistic.": listed(lambda e: e.optimized),
        "The evidence of {} is a Laplace approximation, of unknown error.": listed(lambda e: e.method == "laplace"),
        "The evidence of {} is not reliable.": unreliable,
        "It could not be checked that {} is of the same data.": listed(lambda e: e._data is None),
    }
    return tuple(note.format(names) for note, names in notes.items() if names)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sensitivity:
    """A comparison at each of several ``scales`` of a prior."""

    scales: np.ndarray
    comparisons: tuple[Comparison, ...]

    @property
    def probabilities(self) -> dict[Any, np.ndarray]:
        """Each model's probability at each scale."""
        return {n: np.array([c.probabilities[n] for c in self.comparisons]) for n in self.comparisons[0].probabilities}

    @property
    def stable(self) -> Any:
        """Whether one model is best at every scale."""
        return np.all([c.best == self.comparisons[0].best for c in self.comparisons], axis=0)

    def log_bayes_factor(self, first: Hashable, second: Hashable) -> tuple[np.ndarray, np.ndarray]:
        """The log Bayes factor at each scale, and its standard error."""
        values, errors = zip(*(c.log_bayes_factor(first, second) for c in self.comparisons), strict=True)
        return np.array(values), np.array(errors)

    def __repr__(self) -> str:
        if np.ndim(self.stable):
            return f"Sensitivity(scales={len(self.scales)}, stable={self.stable.sum():,} of {self.stable.size:,})"
        columns = self.probabilities
        table = format_table(["scale", *map(str, columns)], zip(self.scales, *columns.values(), strict=True))
        return f"{table}\nThe best model {'is the same at every' if self.stable else 'depends on the'} scale."


def sensitivity(results_at: Callable[[float], Mapping[Any, Any]], scales: ArrayLike) -> Sensitivity:
    """How a comparison depends on the scale of a prior. ``results_at(scale)`` gives what :func:`compare` takes.

    >>> model = jb.Model(mu=lambda scale: dist.Normal(0.0, scale), y=lambda mu: dist.Normal(mu, 1.0))
    >>> def results_at(scale):
    ...     target = model.condition(scale=scale, y=2.5)
    ...     targets = {"effect": target, "none": target.condition(mu=0.0)}
    ...     return {name: jb.evidence.compute(jax.random.key(0), target) for name, target in targets.items()}
    >>> jb.evidence.sensitivity(results_at, [1.0, 100.0]).log_bayes_factor("effect", "none")[0].round(2)
    array([ 1.22, -1.48])
    """
    values = as_array("scales", scales) * 1.0
    as_positive("scales", values)
    if values.ndim != 1 or not len(values):
        raise DataError(f"scales must be a list of numbers, not an array of shape {values.shape}.")
    return Sensitivity(values, tuple(compare(results_at(float(scale))) for scale in values))
