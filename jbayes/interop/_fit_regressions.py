"""Fitting Gaussian formulas of ordinary terms, by ``jb.regression``."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jbayes._tables import Table
from jbayes.errors import DataError, JbayesWarning
from jbayes.interop._design.batches import Padded, one_of, subsets_of
from jbayes.interop._design.designs import Design, Designs, build_designs, dependence
from jbayes.interop._design.regression import Regression
from jbayes.interop._fitted import FormulaFit
from jbayes.interop._settings import Settings, warn_of_dropped
from jbayes.interop._sources import RegressionSource
from jbayes.interop._subsets import GroupFits, finished
from jbayes.models import by_size
from jbayes.regression import sampled
from jbayes.sampling import sample


def fit_regressions(texts: Sequence[str], table: Table, settings: Settings) -> list[Any]:
    """A fit for each formula, or under ``by`` its fits, on the rows that all of them can use."""
    data = build_designs(table, texts, settings.by)
    used = data.used(len(table))
    warn_of_dropped(data.dropped, len(table))
    weights, table = settings.weights_of(table, used), table.take(used)
    fitters = (_Fitter(data, design, table, weights, settings) for design in data.designs)
    return [fitter.whole() if settings.by is None else fitter.subsets(settings.by) for fitter in fitters]


class _Fitter:
    def __init__(self, data: Designs, design: Design, table: Table, weights: Any, settings: Settings) -> None:
        self.data, self.design, self.table, self.weights, self.settings = data, design, table, weights, settings

    def whole(self) -> FormulaFit:
        return self._alone(self._regression(slice(None)), self.settings.own_key)

    def subsets(self, by: str) -> GroupFits:
        by, counted = self.table.names[self.table.find(by)], np.arange(len(self.data.y))
        counted = counted if self.weights is None else counted[self.weights > 0]
        members, notes = subsets_of(self.data.groups[counted], by, self.data.y[counted])
        models, fits = [self._regression(counted[rows]) for rows in members.values()], dict[int, FormulaFit]()
        for number, index in enumerate(by_size(np.array([[len(rows)] for rows in members.values()]))):
            key = jax.random.fold_in(self.settings.own_key, number)
            # What the library would say of a batch by index is said below by label.
            with warnings.catch_warnings(action="ignore", category=JbayesWarning):
                fits |= zip(index.tolist(), self._together([models[k] for k in index], key), strict=True)
        return finished(by, {label: fits[k] for k, label in enumerate(members)}, notes)

    def _regression(self, rows: Any) -> Regression:
        own, weights = self.settings, None if self.weights is None else self.weights[rows]
        head = self.design, self.data.y[rows], self.data.intercept, own.noise, own.prior, own.priors
        return Regression(*head, rows, weights, own.noise_df, bool(own.ard))

    def _alone(self, model: Regression, key: Any) -> FormulaFit:
        if model.is_exact:
            return self._fit(model, model.optimize() if model.ard else model.integrate(), key)
        if model.ard:
            raise DataError("ard optimises the priors of a Gaussian model. Leave out ard, or noise, prior and priors.")
        draws = model.sample(key)
        return self._sampled(model, key, dict(draws), draws.converged, draws.superchains)

    def _together(self, models: list[Regression], key: Any) -> list[FormulaFit]:
        """As one batch, where ``jb.regression`` has one."""
        first, keys = models[0], jax.random.split(key, len(models))
        if first.is_exact and not first.ard:
            fits = Padded(models).integrate()
            return [self._fit(model, model.restated(one_of(fits, k)), keys[k]) for k, model in enumerate(models)]
        if first.ard or first.request.sets_any or first.weights is not None or first.noise_df is not None:
            return list(map(self._alone, models, keys))
        runs = sample(key, Padded(models).batch(np.arange(len(models))))
        if runs.interrupted:
            raise KeyboardInterrupt
        each = [{name: runs[name][k] for name in runs} for k in range(len(models))]
        return [
            self._sampled(model, keys[k], own, converged, runs.superchains)
            for k, (model, own, converged) in enumerate(zip(models, each, runs.converged, strict=True))
        ]

    def _sampled(self, model: Regression, key: Any, draws: Any, converged: Any, superchains: Any) -> FormulaFit:
        result = sampled(model.restated_draws(draws), converged, model.noise, model.noise_df)
        return self._fit(model, result, key, draws, superchains)

    def _fit(self, model: Regression, result: Any, key: Any, *draws: Any) -> FormulaFit:
        priors = model.described_priors(result if model.ard else None)
        source = RegressionSource(key, model, self.table, *draws)
        notes = list(self.data.notes)
        if self.settings.by is not None:
            notes += dependence(dataclasses.replace(self.design, x=self.design.x[model.rows]), self.data.intercept)
        head = self.data.response, result, len(model.response), tuple(dict.fromkeys(notes))
        return FormulaFit(*head, self.design.encoding, priors, source, model.ranges)
