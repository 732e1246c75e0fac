"""One formula's regression in each of several subsets of a table, as arrays of one shape.

Fitted one by one as a whole table is, each subset of another size would compile its own programs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from jbayes import regression
from jbayes.errors import DataError
from jbayes.interop._design.designs import MIN_ROWS
from jbayes.interop._design.regression import Regression
from jbayes.models import Batch
from jbayes.regression import as_problem, batch_of_regressions


def subsets_of(labels: np.ndarray, by: str, y: np.ndarray | None) -> tuple[dict[Any, np.ndarray], list[str]]:
    """The rows of each subset that can be fitted, and a note on each of the others. Any ``y`` must vary."""
    codes, distinct = pd.factorize(labels, sort=True)
    members = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
    subsets, notes = {}, []
    for label, rows in zip(distinct.tolist(), members, strict=True):
        if len(rows) < MIN_ROWS:
            notes.append(f"{by} = {label} is left out: it has {len(rows)} row(s), and a fit needs {MIN_ROWS}.")
        elif y is not None and np.ptp(y[rows]) == 0:
            notes.append(f"{by} = {label} is left out: its response is the same in every row.")
        else:
            subsets[label] = rows
    if not subsets:
        raise DataError(f"No group can be fitted. {notes[0]} Group by a column with few distinct values.")
    return subsets, notes


class Padded:
    """Short regressions are padded with rows of weight 0, and narrow ones with columns of zeros."""

    def __init__(self, models: Sequence[Regression]) -> None:
        self.models = models
        self.lengths, width = np.array([len(m.response) for m in models]), max(m.columns.shape[1] for m in models)
        # Restating a fit takes as many rows as columns.
        rows = np.arange(max(self.lengths.max(), width))
        self.x = np.zeros((len(models), len(rows), width))
        for x, model in zip(self.x, models, strict=True):
            x[:, : model.columns.shape[1]] = model.columns[rows % len(model.columns)]
        self.y = np.stack([np.resize(model.response, len(rows)) for model in models])
        self.weights = 1.0 * (rows < self.lengths[:, None])
        for weights, model in zip(self.weights, models, strict=True):
            weights[: len(model.response)] = 1 if model.weights is None else model.weights

    @property
    def options(self) -> dict[str, Any]:
        return self.models[0].options | {"weights": self.weights}

    def integrate(self) -> regression.IntegratedFit:
        """All the exact posteriors, on the padded columns."""
        return regression.integrate(self.x, self.y, **self.options)

    def batch(self, which: Any) -> Batch:
        """The targets of some of the regressions, which have no weights and no priors that are set."""
        first = self.models[0]
        with jax.enable_x64():
            padded = as_problem(self.x[which], self.y[which], self.weights[which], None)
            xs, ys = ([array[k, : self.lengths[k]] for k in which] for array in (self.x, self.y))
            return batch_of_regressions(xs, ys, padded, first.noise, first.prior, first.intercept)


def one_of(fits: regression.IntegratedFit, index: int) -> regression.IntegratedFit:
    return jax.tree.map(lambda leaf: leaf[index], fits)
