"""The intercept and the coefficients of the ordinary terms."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from jbayes.interop._design.whitening import Root, prior_root, standardizing_root
from jbayes.interop._multilevel.effects import Coefficients, labelled, mixing
from jbayes.interop._multilevel.predictor import Predictor
from jbayes.interop._multilevel.priors import half_normal, normal, one_or_each
from jbayes.interop._multilevel.sketch import Flat
from jbayes.regression import DEFAULT_DF, Marginal

# The intercept's prior is this many units wide.
_INTERCEPT_UNITS = 2.0
_STANDARD = {"loc": 0.0, "scale": 1.0}
# The prior of a shrunk weight before its scale, by ``prior=``.
_SHRUNK = {
    "gaussian": Marginal("Normal", _STANDARD),
    "horseshoe": Marginal("Normal", _STANDARD),
    "laplace": Marginal("Laplace", _STANDARD),
    "cauchy": Marginal("Cauchy", _STANDARD),
    "student_t": Marginal("StudentT", {"df": DEFAULT_DF, **_STANDARD}),
}


class CoefficientTerm:
    """η = intercept + (x - center) · coef. Each coefficient is of one of three kinds.

    Plain columns get coef = T w with w ~ N(0, unit²), where T whitens them. The functions of bases get the same with a
    scale that the data learn, as all columns do under a sparse ``prior``. The rest have the priors that the user set.
    """

    def __init__(self, predictor: Predictor, prior: str) -> None:
        own, book = predictor.specification, predictor.book
        self.predictor, self.design, self.prior = predictor, own.fixed, prior
        self.categories = own.response.levels[1:] if predictor.outcomes else None
        self.count, self.width = len(self.categories or [None]), len(self.design.names)
        self.names = [name for column in self.design.names for name in labelled(column, self.categories)]
        self.set = self._set_priors()
        levels = labelled("intercept", self.categories) if own.intercept else []
        self.set_levels = one_or_each(book, {"intercept": list(range(self.count))} if levels else {}, levels)
        # A prior that is set on the intercept is on its value where the columns are 0.
        x = self.design.x[predictor.index]
        self.center = predictor.rows.mean(x) * (own.intercept and not self.set_levels)
        self.x, self.unit = x - self.center, predictor.unit if own.intercept else predictor.reach
        self.parts: list[Callable[[Flat], np.ndarray]] = []
        self.shrinkage: str | None = None
        plain, shrunk = self._roots({k // self.count for k in self.set})
        self.level = self._write_intercept(levels, np.hstack([*plain, *shrunk])) if levels else None
        self._record(np.hstack(plain), np.hstack(shrunk))
        self._write_plain(plain)
        self._write_shrunk(shrunk)
        self._write_set()

    def __call__(self, draws: Flat) -> Coefficients:
        size = len(next(iter(draws.values())))
        coef = sum((part(draws) for part in self.parts), np.zeros((size, self.count, self.width)))
        intercept = None if self.level is None else self.level(draws) - coef @ self.center
        sd = None if self.shrinkage is None else draws[self.shrinkage]
        return Coefficients(self.design.encoding, intercept, coef, sd)

    def _set_priors(self) -> dict[int, Marginal]:
        """By position in ``names``. A column that has a prior for some categories gets N(0, unit / sd) for the rest."""
        spans = {term.name: term.columns for term in self.design.structure.terms}
        spans |= {name: [k] for k, name in enumerate(self.design.names)}
        terms = {name: [k * self.count + j for k in own for j in range(self.count)] for name, own in spans.items()}
        return one_or_each(self.predictor.book, terms, self.names)

    def _roots(self, left_out: Collection[int]) -> tuple[Root, Root]:
        """T for the weights whose scale is fixed, and for those whose scale is learned."""
        predictor, x, structure = self.predictor, self.design.x, self.design.structure

        def root(blocks: list[Any], sparse: bool = False) -> Root:
            own, intercept = dataclasses.replace(structure, blocks=blocks), predictor.specification.intercept
            return prior_root(x, own, predictor.rows, intercept, sparse, left_out)

        plain = root([])
        if predictor.book.independent:
            shrunk = standardizing_root(x, predictor.rows)
            shrunk = shrunk._replace(seen=np.delete(shrunk.seen, list(left_out), axis=1))
        elif self.prior != "gaussian":
            shrunk = root(structure.blocks, sparse=True)
        else:
            plain = root([block for block in structure.blocks if block.curve is None])
            shrunk = root([block for block in structure.blocks if block.curve is not None])
        # The learned scale is then about that of the whole curve.
        return plain, Root(*(part / np.sqrt(max(shrunk.seen.shape[1], 1)) for part in shrunk))

    def _columns(self, wanted: str, root: Root) -> str:
        columns = np.pad(self.x @ root.seen, [(0, 0), (0, root.unseen.shape[1])])
        return self.predictor.sketch.given(wanted, columns, per_row=True)

    def _write_intercept(self, names: list[str], root: np.ndarray) -> Callable[[Flat], np.ndarray]:
        predictor, sketch, scale = self.predictor, self.predictor.sketch, _INTERCEPT_UNITS * self.predictor.unit
        centers, at_zero = (
            np.atleast_1d(predictor.center),
            np.hypot(scale, self.unit * np.linalg.norm(self.center @ root)),
        )
        priors = [self.set_levels.get(k) or normal(center, at_zero) for k, center in enumerate(centers)]
        for k, name in enumerate(names):
            predictor.book.record(name, priors[k], k in self.set_levels)
        if not predictor.outcomes:
            name = sketch.alike("intercept", self.set_levels.get(0) or normal(centers[0], scale))
            predictor.terms.append(name)
            return lambda draws: draws[name][:, None]
        if not self.set_levels:
            priors = [normal(center, scale) for center in np.linalg.solve(mixing(self.count), centers)]
        variable = sketch.each("intercept", priors)
        (predictor.unmixed if self.set_levels else predictor.terms).append(sketch.add("level", _column, variable.name))
        return variable.read if self.set_levels else lambda draws: predictor.restated(variable.read(draws))

    def _record(self, plain: np.ndarray, shrunk: np.ndarray) -> None:
        book, scales = self.predictor.book, self.predictor.rows.scale(self.design.x[self.predictor.index])
        sds, some_set = self.unit * np.linalg.norm(np.hstack([plain, shrunk]), axis=1), {*self.set}
        for k, name in enumerate(self.names):
            column, default = k // self.count, _SHRUNK[self.prior]
            if k not in some_set and any(j // self.count == column for j in some_set):
                self.set[k] = normal(0, self.unit / scales[column])
            family = "Horseshoe" if self.prior == "horseshoe" else default.family
            default = Marginal(family, default.parameters | {"scale": float(sds[column])})
            book.record(name, self.set.get(k, default), k in some_set)
        if plain.size:
            book.notes.append(
                "The default priors of the intercept and coefficients are correlated as the design implies."
            )
        if shrunk.size:
            book.notes.append("The scales of shrunk coefficients are typical values. The data learn sd(coefficients).")

    def _write_plain(self, root: Root) -> None:
        predictor, matrix = self.predictor, np.hstack(root)
        if matrix.size:
            name = predictor.sketch.alike("coef", normal(0, self.unit), (*predictor.outcomes, matrix.shape[1]))
            predictor.terms.append(predictor.sketch.add("fixed", _product, self._columns("design", root), name))
            self.parts.append(lambda draws: predictor.restated(draws[name]) @ matrix.T)

    def _write_shrunk(self, root: Root) -> None:
        predictor, sketch, matrix = self.predictor, self.predictor.sketch, np.hstack(root)
        if not matrix.size:
            return
        self.shrinkage = sketch.alike("sd_coef", predictor.book.choose("sd(coefficients)", half_normal(self.unit)))
        z = sketch.alike("z_coef", _SHRUNK[self.prior], (*predictor.outcomes, matrix.shape[1]), unitless=True)
        factors = [z, self.shrinkage]
        if self.prior == "horseshoe":
            factors.append(
                sketch.alike("local_scale", Marginal("HalfCauchy", {"scale": 1.0}), matrix.shape[1:], unitless=True)
            )
        predictor.terms.append(sketch.add("shrunk", _product, self._columns("shrunk_design", root), *factors))

        def coef(draws: Flat) -> np.ndarray:
            scale = draws[factors[1]][:, None] * (draws[factors[2]] if factors[2:] else 1)
            return (predictor.restated(draws[z]) * scale[:, None]) @ matrix.T

        self.parts.append(coef)

    def _write_set(self) -> None:
        if not self.set:
            return
        predictor, sketch, columns = self.predictor, self.predictor.sketch, sorted({k // self.count for k in self.set})
        variable = sketch.each("set_coef", [self.set[k * self.count + j] for j in range(self.count) for k in columns])
        design, shape = (
            sketch.given("set_design", self.x[:, columns], per_row=True),
            (*predictor.outcomes, len(columns)),
        )
        predictor.unmixed.append(sketch.add("set", _set_product, design, variable.name, options=(shape,)))
        places = np.eye(self.width)[columns]
        self.parts.append(lambda draws: variable.read(draws).reshape(-1, self.count, len(columns)) @ places)


def _column(intercept: Any) -> Any:
    return intercept[:, None]


def _product(design: Any, weights: Any, *scales: Any) -> Any:
    for scale in scales:
        weights = weights * scale
    return (design @ weights.T).T


def _set_product(shape: tuple[int, ...], design: Any, coef: Any) -> Any:
    return _product(design, coef.reshape(shape))
