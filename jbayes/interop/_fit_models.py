"""Fitting formulas with a family, group effects, splines or latent series, by ``jb.sample``."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jbayes._tables import Table
from jbayes.diagnostics import Convergence
from jbayes.errors import ConvergenceWarning, DataError
from jbayes.interop._design.batches import subsets_of
from jbayes.interop._design.designs import dependence, ranges_of
from jbayes.interop._fitted import FormulaFit
from jbayes.interop._multilevel.problem import Problem, Written
from jbayes.interop._multilevel.separation import separation_notes
from jbayes.interop._multilevel.specification import Specification, specify
from jbayes.interop._multilevel.syntax import Syntax
from jbayes.interop._settings import Settings, warn_of_dropped
from jbayes.interop._sources import ModelSource
from jbayes.interop._subsets import GroupFits, finished
from jbayes.sampling import sample


def fit_models(syntaxes: Sequence[Syntax], table: Table, settings: Settings) -> list[Any]:
    """A fit for each formula, or under ``by`` its fits, on the rows that all of them can use."""
    specifications = specify(table, syntaxes, settings.likelihood(), settings.by)
    notes = warn_of_dropped(specifications[0].dropped, len(table))
    weights = settings.weights_of(table, specifications[0].used)
    return [fit_model(dataclasses.replace(own, notes=notes + own.notes), weights, settings) for own in specifications]


def fit_model(specification: Specification, weights: Any, settings: Settings) -> FormulaFit | GroupFits:
    """``weights`` are those of the specification's rows."""
    counted = np.arange(len(specification.table)) if weights is None else np.flatnonzero(weights)

    def written(index: np.ndarray) -> Written:
        own = None if weights is None else weights[index]
        return Written(Problem(specification, index, own, settings.priors, settings.prior))

    if settings.by is None:
        model, key = written(counted), settings.own_key
        draws = sample(key, model.sketch.target(), progress=settings.progress)
        latent = {name: draws[name] for name in draws.target.latent}
        return _fit(model, latent, draws.convergence, draws.superchains, ModelSource(key, model.problem, draws))
    by = specification.table.names[specification.table.find(settings.by)]
    members, notes = subsets_of(specification.subsets[counted], by, None)
    models, faults = {}, []
    for label, rows in members.items():
        try:
            models[label] = written(counted[rows])
        except DataError as error:
            faults.append(error)
            notes.append(f"{by} = {label} is left out. {error}")
    if not models:
        raise faults[0]
    return finished(by, _in_batches(models, settings), notes)


def _in_batches(models: dict[Any, Written], settings: Settings) -> dict[Any, FormulaFit]:
    """One batch, unless the subsets' models differ in more than their numbers of rows, groups and times."""
    room = {name: max(model.sketch.sizes[name] for model in models.values()) for name in _first(models).sketch.sizes}
    padded = {label: Written(model.problem, room) if room else model for label, model in models.items()}
    alike, fits = dict[Any, list[Any]](), {}
    for label, model in padded.items():
        alike.setdefault(model.sketch.layout, []).append(label)
    for number, labels in enumerate(alike.values()):
        sketches, own_key = [padded[label].sketch for label in labels], jax.random.fold_in(settings.own_key, number)
        columns = {name: [sketch.data[name] for sketch in sketches] for name in sketches[0].data}
        # The planner can use the sparsity of only those times and groups that all subsets share.
        inputs = (name for name in columns if name not in sketches[0].variables)
        same = [name for name in inputs if all(np.array_equal(columns[name][0], own) for own in columns[name])]
        shared = {name: columns.pop(name)[0] for name in same}
        batch = sketches[0].model().condition(**shared).condition_each(**columns)
        # What the runner would say by index is said later by label.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            draws = sample(own_key, batch, progress=settings.progress)
        if draws.interrupted:
            raise KeyboardInterrupt
        for k, label in enumerate(labels):
            verdict = Convergence(True) if draws.converged[k] else draws.at(k).convergence
            latent = {name: draws[name][k] for name in batch.latent}
            source = ModelSource(jax.random.fold_in(own_key, k), models[label].problem)
            fits[label] = _fit(padded[label], latent, verdict, draws.superchains, source)
    return {label: fits[label] for label in models}


def _first(models: Mapping[Any, Written]) -> Written:
    return next(iter(models.values()))


def _fit(model: Written, draws: Any, verdict: Convergence, superchains: Any, source: ModelSource) -> FormulaFit:
    own, index = model.problem.specification, model.problem.index
    notes = [*own.notes, *model.notes, *separation_notes(model.problem)]
    if len(index) < len(own.table):
        notes += dependence(dataclasses.replace(own.fixed, x=own.fixed.x[index]), own.intercept)
    posterior, notes = model.posterior(draws, verdict, superchains), list(dict.fromkeys(notes))
    head = own.response.name, posterior, len(index), tuple(notes)
    return FormulaFit(*head, own.fixed.encoding, model.priors, source, ranges_of(own.learned, index))
