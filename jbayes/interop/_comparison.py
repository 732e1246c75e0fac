"""Formulas weighed by their evidence, with how far that moves with the scale of the priors."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes._core.records import format_table
from jbayes.errors import DataError
from jbayes.evidence import Comparison, Sensitivity, compare
from jbayes.interop._fitted import FormulaFit

if TYPE_CHECKING:
    import pandas as pd

_HALVED, _DOUBLED = 0.5, 2.0


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FormulaComparison(Comparison):
    """A ``Comparison`` whose ``results`` are the fits. It is repeated with every prior half and twice as wide."""

    halved: Comparison
    doubled: Comparison

    @property
    def sensitivity(self) -> Sensitivity:
        return Sensitivity(np.array([_HALVED, 1, _DOUBLED]), (self.halved, self, self.doubled))

    def summary(self) -> pd.DataFrame:
        """Best first. Each log Bayes factor is against the best formula, at each of the three scales of the priors."""
        import pandas as pd

        names = sorted(self.evidences, key=lambda name: -self.evidences[name].log_evidence)
        columns = {
            "probability": [self.probabilities[name] for name in names],
            "log_evidence": [self.evidences[name].log_evidence for name in names],
            "se": [self.evidences[name].se for name in names],
        }
        for column, own in {"log_bayes_factor": self, "halved": self.halved, "doubled": self.doubled}.items():
            columns[column] = [own.log_bayes_factor(name, names[0])[0] for name in names]
        return pd.DataFrame(columns, pd.Index(names, name="formula", tupleize_cols=False), dtype=float)

    def __repr__(self) -> str:
        header = ["formula", "probability", "log evidence", "se", "log BF", "priors halved", "doubled"]
        rows = [(name, f"{p:.3g}", *map("{:.2f}".format, rest)) for name, p, *rest in self.summary().itertuples()]
        verdict = "is the same at every" if self.sensitivity.stable else "depends on the"
        return "\n".join([format_table(header, rows), f"The best formula {verdict} scale of the priors.", *self.notes])


def compare_fits(fits: Mapping[Any, FormulaFit]) -> FormulaComparison:
    """Linear regressions keep their own priors among themselves. Beside any other fit, they get proper ones."""
    sources = {name: fit._sourced("a comparison") for name, fit in fits.items()}
    _require_one_response(fits)
    regressions = [name for name, fit in fits.items() if fit._is_regression]
    if optimized := [name for name in regressions if sources[name].regression.ard]:
        raise DataError(f"{optimized[0]!r} has optimised priors, which have no scale to vary. Use jb.evidence.compare.")
    notes: tuple[str, ...] = ()
    if len(regressions) == len(fits):
        middle = compare(fits)
    else:
        sources = {name: source.proper for name, source in sources.items()}
        middle = compare({name: source.evidence for name, source in sources.items()})
        listed = ", ".join(map(repr, regressions))
        notes = (f"The evidence of {listed} is under the proper priors that the others have.",) * bool(regressions)
    others = (
        compare({name: own.evidence_at(factor) for name, own in sources.items()}) for factor in (_HALVED, _DOUBLED)
    )
    return FormulaComparison(dict(fits), middle.evidences, middle.probabilities, (*middle.notes, *notes), *others)


def _require_one_response(fits: Mapping[Any, FormulaFit]) -> None:
    (first, source), *others = ((name, fit._source) for name, fit in fits.items())
    rows = source.observations
    for name, other in others:
        if source.likelihood.entry.discrete != other.likelihood.entry.discrete:
            raise DataError(f"One of {first!r} and {name!r} gives a probability and the other a density. They differ.")
        own = other.observations
        if not (np.array_equal(rows.y, own.y) and np.array_equal(rows.weights, own.weights)):
            raise DataError(
                f"{first!r} and {name!r} are of different data: {len(rows.y):,} and {len(own.y):,} rows of "
                f"{fits[first].response} and {fits[name].response}. Fit each to the same response, rows and weights."
            )
