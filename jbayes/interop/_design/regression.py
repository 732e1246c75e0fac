"""The one route from a formula's design to its posterior, which ``formula.fit`` and the command line share."""

from __future__ import annotations

import dataclasses
import functools
import re
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import numpyro.distributions as dist

from jbayes import regression, sampling
from jbayes._core.precision import precision_scope
from jbayes.basis import Linear
from jbayes.diagnostics import Convergence
from jbayes.errors import ModelCheckWarning
from jbayes.evidence import Evidence, compute
from jbayes.interop._design.blocks import Term
from jbayes.interop._design.designs import Design, ranges_of
from jbayes.interop._design.whitening import Root, Rows, prior_root, standardizing_root
from jbayes.interop._priors import Priors, Request, read_request, rescaled
from jbayes.models import Target
from jbayes.regression import DEFAULT_DF, Marginal, Noise, Prior, set_coefficients, with_set_priors
from jbayes.validation import Crosscheck, crosscheck_restated

if TYPE_CHECKING:
    from jaxtyping import Array, Float

Verdict = TypeVar("Verdict", Convergence, Crosscheck)
_FAMILIES = {"gaussian": "Cauchy", "student_t": "StudentT"}


@dataclasses.dataclass(frozen=True, eq=False)
class Regression:
    """A regression on some ``rows`` of a design, with the ``response`` and ``weights`` of those rows.

    The solvers of ``jb.regression`` see the ``columns`` Z = (X - center) T, whose weights w give coef = T w.
    """

    design: Design
    response: Float[np.ndarray, " row"]
    intercept: bool
    noise: Noise = "gaussian"
    prior: Prior = "gaussian"
    priors: Any = None
    rows: Any = dataclasses.field(default_factory=lambda: slice(None))
    weights: Float[np.ndarray, " row"] | None = None
    noise_df: float | None = None
    ard: bool = False

    @functools.cached_property
    def request(self) -> Request:
        terms = {term.name: term.columns for term in self.design.structure.terms}
        return read_request(self.priors, self.design.names, terms, self.intercept)

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """Of the columns of numbers, in the rows that count."""
        return ranges_of([self.design], self._counted.index)

    @property
    def is_exact(self) -> bool:
        return (self.noise, self.prior, self.noise_df) == ("gaussian", "gaussian", None) and not self.request.sets_any

    @functools.cached_property
    def _counted(self) -> Rows:
        if (weights := self.weights) is None:
            return Rows(self.rows, np.full(len(self.response), 1 / len(self.response)))
        return Rows(np.arange(len(self.design.x))[self.rows][weights > 0], weights[weights > 0] / weights.sum())

    @functools.cached_property
    def _root(self) -> Root:
        x, rows, request = self.design.x, self._counted, self.request
        if request.independent:
            found = standardizing_root(x, rows)
            return found._replace(seen=np.delete(found.seen, list(request.coef), axis=1))
        sparse = self.ard or self.prior != "gaussian"
        return prior_root(x, self.design.structure, rows, self.intercept, sparse, request.coef)

    @functools.cached_property
    def _matrix(self) -> Float[np.ndarray, "column weight"]:
        return np.hstack(self._root)

    @functools.cached_property
    def _center(self) -> Float[np.ndarray, " column"]:
        """A prior that is set on the intercept is on its value where the columns are 0."""
        flat = self.intercept and self.request.intercept is None
        return flat * self._counted.mean(self.design.x[self._counted.index])

    @functools.cached_property
    def columns(self) -> Float[np.ndarray, "row weight"]:
        seen, unseen = self._root
        return np.pad((self.design.x[self.rows] - self._center) @ seen, [(0, 0), (0, unseen.shape[1])])

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that go with ``columns`` in every function of ``jb.regression``."""
        return {"intercept": self.intercept, "standardize": False, "weights": self.weights}

    @property
    def _only_scales(self) -> bool:
        """Whether each weight is one coefficient, rescaled."""
        nonzero = self._matrix != 0
        return bool((nonzero.sum(0) == 1).all() and (nonzero.sum(1) == 1).all())

    def integrate(self) -> regression.IntegratedFit:
        """The exact posterior, on the design's own columns."""
        columns, response, options = self.columns, self.response, self.options
        if (spare := columns.shape[1] - len(columns)) > 0 and not self._only_scales:
            weights = np.ones(len(columns)) if self.weights is None else self.weights
            options["weights"] = np.pad(weights, (0, spare))
            columns, response = np.pad(columns, [(0, spare), (0, 0)]), np.pad(response, (0, spare), "edge")
        return self.restated(regression.integrate(columns, response, **options))

    def restated(self, fit: regression.IntegratedFit) -> regression.IntegratedFit:
        """A fit to ``columns``, with any columns of zeros after them, as a fit to the design's own columns.

        Unless T only rescales, the fit's eigenvectors must span all its weights. They do if it had as many rows as
        columns, and rows of weight 0 count for that.
        """
        count, design = self._matrix.shape[1], fit._design
        rotation, scale = self._matrix @ design.rotation[:count], np.ones(len(self._matrix))
        if design.rotation.shape[1] < design.rotation.shape[0]:
            scale = 1 / self._matrix.sum(axis=1)
            rotation *= scale[:, None]
        coef = self._matrix @ fit.coef[:count]
        design = dataclasses.replace(design, offset=self._center, scale=scale, rotation=rotation)
        intercept = fit.intercept - coef @ self._center
        return dataclasses.replace(fit, coef=coef, intercept=intercept, _design=design, _num_inputs=len(coef))

    def optimize(self) -> regression.Fit:
        """With one α for each weight. Where weights are not the coefficients, the fit's basis holds T."""
        basis, seen = None, self._root.seen
        if not self._only_scales:
            basis = Linear(seen, tuple(self._term_of(loadings).name for loadings in seen.T))
        options: Any = {"intercept": self.intercept, "weights": self.weights}
        return regression.fit(self.design.x[self.rows], self.response, basis=basis, ard=True, **options)

    def target(self) -> Target:
        """Its ``coef`` is w, and its ``intercept`` is the curve at the columns' centre."""
        found, request = regression.target(self.columns, self.response, **self._model), self.request
        if not request.sets_any:
            return found
        columns = (self.design.x[self.rows] - self._center)[:, list(request.coef)]
        priors = list(request.coef.values()), request.intercept, request.sigma
        with precision_scope(np.float64):
            return with_set_priors(found, self.noise, self.prior, columns, *priors)

    @property
    def _model(self) -> dict[str, Any]:
        return {"noise": self.noise, "prior": self.prior, "noise_df": self.noise_df, **self.options}

    def sample(self, key: Array, progress: bool | None = None) -> sampling.Draws:
        """Draws of ``target()``."""
        if self.request.sets_any:
            return sampling.sample(key, self.target(), progress=progress)
        return regression.sample(key, self.columns, self.response, progress=progress, **self._model)

    def evidence_at(self, key: Array, factor: float) -> Evidence:
        """The evidence if the coefficients' priors, and those that are set, were so many times as wide."""
        request = self.request
        given = {self.design.names[k]: prior for k, prior in request.coef.items()}
        given |= {name: prior for name in ("intercept", "sigma") if (prior := getattr(request, name))}
        priors = Priors(
            {name: rescaled(own, factor) for name, own in given.items()}, (*given,), "", request.independent
        )
        target = dataclasses.replace(self, priors=priors).target()
        concentration, rate = target.data["alpha_prior"]
        rate = rate * (factor if self.prior == "laplace" else factor**2)
        if not self.is_exact:
            return compute(key, target.condition(alpha_prior=np.array([concentration, rate])))
        options = self.options | {"alpha_prior": dist.Gamma(concentration, rate)}
        with warnings.catch_warnings(action="ignore", category=ModelCheckWarning):
            return regression.integrate(self.columns, self.response, **options).evidence

    def restated_draws(self, draws: Mapping[str, Any]) -> dict[str, Any]:
        """Draws of ``target()``, with the design's own coefficients and intercept."""
        found = {name: draws[name] for name in ("alpha", "global_scale", "beta") if name in draws}
        found["coef"] = coef = draws["coef"][..., : self._matrix.shape[1]] @ self._matrix.T
        coef[..., list(self.request.coef)] = set_coefficients(draws, list(self.request.coef.values()))
        return found | ({"intercept": draws["intercept"] - coef @ self._center} if self.intercept else {})

    def restated_reasons(self, verdict: Verdict) -> Verdict:
        """A verdict on draws of ``target()``, where each weight is named by the coefficient that it is most like."""

        def rename(found: re.Match[str]) -> str:
            return f"coef[{self._likest(k)}]" if (k := int(found[1])) < self._matrix.shape[1] else "an unused weight"

        reasons = tuple(re.sub(r"\bcoef\[(\d+)\]", rename, reason) for reason in verdict.reasons)
        return dataclasses.replace(verdict, reasons=reasons)

    def crosscheck(self, key: Array, draws: Mapping[str, Any]) -> Crosscheck:
        """Of draws of ``target()``, on the design's own coefficients. Spare weights after its own are passed over."""
        target = self.target()
        own = {name: draws[name] for name in target.latent}
        own |= {name: own[name][..., : self._matrix.shape[1]] for name in ("coef", "local_scale") if name in own}
        found = crosscheck_restated(key, target, own, self.restated_draws)
        return self.restated_reasons(found) if found.reasons[:1] and found.reasons[0].startswith("NUTS") else found

    def _term_of(self, loadings: Float[np.ndarray, " column"]) -> Term:
        """The term that a weight belongs to. It may also move the coefficients of simpler ones."""
        return next(term for term in reversed(self.design.structure.terms) if loadings[term.columns].any())

    def _likest(self, weight: int) -> int:
        """The column that has the largest share of a weight."""
        loadings = self._matrix[:, weight] * self._counted.scale(self.design.x[self._counted.index])
        columns = range(len(loadings)) if self.prior == "gaussian" else self._term_of(loadings).columns
        return max(columns, key=lambda k: abs(loadings[k]))

    def described_priors(self, optimized: regression.Fit | None = None) -> Priors:
        """Under ``ard`` they are those that the ``optimized`` fit has learned."""
        request, names = self.request, self.design.names
        family, shape, scales, note = self._defaults() if optimized is None else self._learned(optimized)
        found = {"intercept": request.intercept or Marginal("flat", {})} if self.intercept else {}
        for k, (name, scale) in enumerate(zip(names, scales.tolist(), strict=True)):
            found[name] = request.coef.get(k) or Marginal(family, {**shape, "loc": 0.0, "scale": scale})
        found.setdefault("sigma", request.sigma or Marginal("optimised" if self.ard else "flat in log(sigma)", {}))
        given = [names[k] for k in request.coef] + [n for n in ("intercept", "sigma") if getattr(request, n)]
        return Priors(found, tuple(given), note * (len(request.coef) < len(names)), request.independent)

    def _defaults(self) -> tuple[str, dict[str, float], np.ndarray, str]:
        """α's default prior gives a weight the scale ‖y‖/‖Z‖, and Gaussian weights are then jointly Cauchy."""
        rows, kept = self._counted, slice(None) if self.weights is None else self.weights > 0
        both = np.column_stack([self.response[kept], self.columns[kept]])
        squares = np.sum(rows.rooted(both - self.intercept * rows.mean(both)) ** 2, axis=0)
        scales = np.sqrt(squares[0] / (squares[1:].sum() or 1)) * np.hypot.reduce(self._matrix, axis=1, initial=0)
        family, shape = _FAMILIES.get(self.prior, self.prior.title()), {"df": DEFAULT_DF}
        if self.prior != "gaussian":
            note = "The default scales are typical values. The data learn a factor that all of them share."
        elif self.request.independent:
            note = "The default priors are uncorrelated, and the data learn a scale that they share."
        else:
            note = (
                "The default priors are correlated as the design implies, and the data learn a scale that they share."
            )
        return family, shape if self.prior == "student_t" else {}, scales, note

    def _learned(self, fit: regression.Fit) -> tuple[str, dict[str, float], np.ndarray, str]:
        x = self.design.x[self._counted.index]
        matrix = np.diag(1 / self._counted.scale(x)) if fit.basis is None else self._root.seen
        if fit.basis is not None:
            matrix = matrix / self._counted.scale(x @ matrix)
        scales = np.hypot.reduce(matrix / np.sqrt(fit.alpha), axis=1, initial=0)
        return "Normal", {}, scales, "The scales are those that maximise the evidence."
