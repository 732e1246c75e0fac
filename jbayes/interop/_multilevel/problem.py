"""A formula on some rows as an ordinary ``Model`` with its data, and the way back from its draws."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jbayes.errors import DataError, ModelError
from jbayes.interop._multilevel.effects import Offset
from jbayes.interop._multilevel.families import Likelihood
from jbayes.interop._multilevel.posterior import Posterior
from jbayes.interop._multilevel.predictor import Predictor, Restate
from jbayes.interop._multilevel.priors import POSITIVE, PROBABILITY, PriorBook, half_normal
from jbayes.interop._multilevel.sketch import Flat, Sketch
from jbayes.interop._multilevel.specification import Specification
from jbayes.interop._multilevel.terms.coefficients import CoefficientTerm
from jbayes.interop._multilevel.terms.groups import write_groups
from jbayes.interop._multilevel.terms.series import write_autoregression, write_walk
from jbayes.interop._multilevel.terms.smooths import write_smooth
from jbayes.interop._priors import Priors
from jbayes.regression import Marginal

if TYPE_CHECKING:
    from jaxtyping import Float, Int

    from jbayes.diagnostics import Convergence

_WRITERS = {"s": write_smooth, "rw": write_walk, "ar": write_autoregression}


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """The ``index`` rows of a specification, with their positive ``weights``, under the user's choice of priors."""

    specification: Specification
    index: Int[np.ndarray, " row"]
    weights: Float[np.ndarray, " row"] | None = None
    priors: Any = None
    prior: str = "gaussian"


class Written:
    """A problem's model as a ``sketch``, with its ``priors`` and ``notes``. The other arguments are the sketch's."""

    def __init__(self, problem: Problem, room: Mapping[str, int] | None = None, widen: float = 1.0) -> None:
        self.problem, own = problem, problem.specification
        _check(problem)
        self.sketch, book = Sketch(room or {}, widen), PriorBook(problem.priors)
        weights = np.ones(len(problem.index)) if problem.weights is None else problem.weights
        predictor = Predictor(own, problem.index, weights, self.sketch, book)
        self._coefficients = CoefficientTerm(predictor, problem.prior)
        self._others: list[Restate] = [write_groups(predictor, grouping) for grouping in own.groupings]
        self._others += [_WRITERS[c.term.function](predictor, c) for c in own.calls if c.term.function in _WRITERS]
        eta = predictor.write()
        # The family's own parameters: each one's name in the model, and the way to its draws.
        self._own: dict[str, str] = {}
        self._cutpoints: Callable[[Flat], np.ndarray] | None = None
        self._write_response(predictor, eta)
        self.priors: Priors = book.close()
        self.notes = predictor.notes

    def _write_response(self, predictor: Predictor, eta: str) -> None:
        sketch, book, problem = self.sketch, predictor.book, self.problem
        likelihood, response = problem.specification.likelihood, problem.specification.response
        y, priors = response.y[problem.index], dict(likelihood.entry.priors)
        if likelihood.family == "gaussian":
            priors["sigma"] = half_normal(predictor.unit if likelihood.link == "identity" else predictor.sd(y))
        for name, default in priors.items():
            within = PROBABILITY if default.family == "Beta" else POSITIVE
            self._own[name] = sketch.alike(name, book.choose(name, default, within=within), unitless=name != "sigma")
        parameters = dict(self._own)
        if likelihood.family == "ordinal":
            parameters["cutpoints"] = self._write_cutpoints(predictor, len(response.levels) - 2)
        if response.trials is not None:
            parameters["trials"] = sketch.given("trials", response.trials[problem.index], per_row=True)
        options, parents = (likelihood, tuple(parameters)), (eta, *parameters.values())
        sketch.data[name := sketch.add("y", _response, *parents, options=options)] = y
        sketch.per_row.add(name)
        if problem.weights is not None:
            weights = sketch.given("weights", problem.weights, per_row=True)
            sketch.add("repeats", _repeats, name, weights, *parents, options=options)

    def _write_cutpoints(self, predictor: Predictor, count: int) -> str:
        """They are centred, so that the intercept is minus their mean, and reversing the order changes only signs."""
        predictor.book.notes.append("The intercept is minus the mean of the cutpoints.")
        if not count:
            return self.sketch.given("cutpoints", np.zeros(1))
        default = Marginal("Exponential", {"rate": float(np.sqrt(count) / (2 * predictor.unit))})
        gaps = self.sketch.alike("gaps", predictor.book.choose("cutpoint gaps", default), (count,))
        self._cutpoints = lambda draws: _centered_sums(np, draws[gaps])
        return self.sketch.add("cutpoints", _cutpoints, gaps)

    def posterior(self, draws: Mapping[str, np.ndarray], convergence: Convergence, superchains: Any) -> Posterior:
        """From (chain, draw, ...) draws of the latent variables."""
        own, num_chains = self.problem.specification, len(next(iter(draws.values())))
        flat = {name: np.reshape(array, (-1, *array.shape[2:])) for name, array in draws.items()}
        coefficients, parameters = self._coefficients(flat), {name: flat[key] for name, key in self._own.items()}
        if own.likelihood.family == "ordinal":
            assert coefficients.intercept is not None
            parameters["cutpoints"] = (self._cutpoints(flat) if self._cutpoints else 0) - coefficients.intercept
            coefficients = dataclasses.replace(coefficients, intercept=None)
        offsets = (Offset(call.encoding) for call in own.calls if call.term.function == "offset")
        effects = coefficients, *(restate(flat) for restate in self._others), *offsets
        head = own.text, own.likelihood, own.response.levels, own.trials, effects, parameters
        return Posterior(*head, num_chains, superchains, convergence)


def _check(problem: Problem) -> None:
    own = problem.specification
    family, y = own.likelihood.family, own.response.y[problem.index]
    if not own.likelihood.entry.discrete and np.ptp(y) == 0:
        raise DataError(f"The response {own.response.name!r} is {y[0]:g} in every row, so there is nothing to explain.")
    if family == "ordinal" and not own.intercept:
        raise ModelError(f"In {own.text!r}, the cutpoints take the intercept's place. Leave out the 0 or -1.")
    offsets = [call for call in own.calls if call.term.function == "offset"]
    if family == "categorical" and offsets:
        raise ModelError(f"In {own.text!r}, an offset has no meaning, as it would favour all categories alike.")
    if not (own.intercept or own.fixed.names or own.groupings or len(own.calls) > len(offsets)):
        raise ModelError(f"{own.text!r} has no term to estimate. Leave out the 0 or -1.")


def _centered_sums(xp: Any, gaps: Any) -> Any:
    sums = xp.concatenate([xp.zeros_like(gaps[..., :1]), xp.cumsum(gaps, axis=-1)], axis=-1)
    return sums - sums.mean(axis=-1, keepdims=True)


def _cutpoints(gaps: Any) -> Any:
    return _centered_sums(jnp, gaps)


def _response(likelihood: Likelihood, names: tuple[str, ...], eta: Any, *parameters: Any) -> dist.Distribution:
    return likelihood.distribution(eta, **dict(zip(names, parameters, strict=True)))


def _repeats(likelihood: Likelihood, names: tuple[str, ...], y: Any, weights: Any, *parents: Any) -> dist.Distribution:
    """The term that brings each row's log density to its weight times one row's."""
    return dist.Unit((weights - 1) * _response(likelihood, names, *parents).log_prob(y))
