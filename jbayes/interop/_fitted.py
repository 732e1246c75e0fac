"""A model fitted from a formula. It can be loaded without pandas or formulaic."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jbayes._core import variates
from jbayes._core.inputs import describe_indices, warn
from jbayes._core.records import format_table
from jbayes.basis import Linear
from jbayes.errors import DataError, FitWarning
from jbayes.interop._encoding import Encoding
from jbayes.interop._multilevel.posterior import Posterior
from jbayes.interop._multilevel.prediction import GaussianPrediction, ResponsePrediction, prediction_at
from jbayes.interop._priors import Priors
from jbayes.interop._regression_draws import posterior_of
from jbayes.models import Target, suggest
from jbayes.results import Evidence, warn_if_far

if TYPE_CHECKING:
    import pandas as pd
    from jaxtyping import Array

    from jbayes._tables import Table
    from jbayes.interop._design.new_rows import NewRows
    from jbayes.interop._multilevel.rows import Reader
    from jbayes.sampling import Draws

_HEADER = ["term", "mean", "sd", "5%", "95%"]
# A value may pass the end of a range by this share of its length, as one that went through float32 or text does.
_ROUNDING = 1e-6


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FormulaFit:
    """A formula's posterior, by name and label. ``notes`` says what to beware of in the data.

    A Gaussian formula of ordinary terms is a linear regression, and ``result`` is that of ``jb.regression``. Any other
    formula is a ``Model``, and ``result`` has its draws in the data's units.
    """

    response: str
    result: Any
    num_rows: int
    notes: tuple[str, ...]
    _encoding: Encoding
    _priors: Priors | None = None
    # The data and the model, which a file does not hold.
    _source: Any = None
    # The least and the greatest fitted value of each column of numbers or dates.
    _ranges: dict[str, tuple[float, float]] | None = None

    @property
    def _is_regression(self) -> bool:
        return not isinstance(self.result, Posterior)

    @functools.cached_property
    def _posterior(self) -> Posterior:
        if self._is_regression:
            return posterior_of(self.result, self._encoding, self._source, self._to_columns)
        return self.result

    def _sourced(self, what: str) -> Any:
        if self._source is None:
            raise DataError(f"A fit needs its data for {what}, and a file has none. Fit it again.")
        return self._source

    @property
    def formula(self) -> str:
        return self._encoding.formula if self._is_regression else self.result.formula

    @property
    def family(self) -> str:
        return "gaussian" if self._is_regression else self.result.likelihood.family

    @property
    def link(self) -> str:
        return "identity" if self._is_regression else self.result.likelihood.link

    @property
    def coef(self) -> pd.Series:
        """The posterior mean of each coefficient, by name."""
        import pandas as pd

        if self._is_regression:
            names, mean = self._encoding.names, self._to_columns(self.result.coef)
        else:
            draws = self.result.coefficients.by_name(self.result.categories)
            names, mean = tuple(draws), np.array([own.mean() for own in draws.values()])
        return pd.Series(mean, pd.Index(names, name="term"), name=self.response)

    def _to_columns(self, weights: np.ndarray) -> np.ndarray:
        """Under ``ard``, the result's weights may be those of combinations of the columns."""
        basis = getattr(self.result, "basis", None)
        return basis.matrix @ weights if isinstance(basis, Linear) else weights

    @property
    def intercept(self) -> Any:
        """Its posterior mean, or 0 if there is none. A categorical response has one for each category but the first."""
        if self._is_regression:
            return float(self.result.intercept)
        if (draws := self.result.coefficients.intercept) is None:
            return 0.0
        return draws.mean(0) if self.result.categories else float(draws.mean())

    @property
    def converged(self) -> bool:
        """Whether the quadrature, the optimiser or the chains converged."""
        return bool(self.result.converged)

    @property
    def priors(self) -> Priors:
        """Each prior in the data's units, by name. It prints as a table."""
        if self._priors is None:
            raise DataError("This fit was saved without its priors, which were those of priors='independent'.")
        return self._priors

    @property
    def target(self) -> Target:
        """The model on its data, for ``jb.plan`` and ``jb.crosscheck``. Its coefficients are of whitened columns."""
        return self._sourced("a target").target

    @property
    def draws(self) -> Draws:
        """Draws of ``target``."""
        return self._sourced("the draws of its target").draws

    @functools.cached_property
    def evidence(self) -> Evidence:
        """As ``jb.evidence.compare`` reads it. That of a sampled fit is estimated on first use, and not saved."""
        if hasattr(self.result, "evidence"):
            return self.result.evidence
        if self._source is None:
            raise DataError("A sampled fit needs its data for an evidence, and a file has none. Save fit.evidence too.")
        return self._source.evidence

    @property
    def proper_evidence(self) -> Evidence:
        """The evidence under proper priors, which compares with that of any other formula.

        It differs from ``evidence`` only for a linear regression, whose intercept is otherwise flat.
        """
        return self._sourced("an evidence under proper priors").proper.evidence

    def summary(self, *, full: bool | None = None) -> pd.DataFrame:
        """A row for each parameter, with its mean, sd, central 90% interval, Monte Carlo errors, ESS and R-hat.

        Args:
            full: If false, there are only the means and sds of the coefficients. That is the default for a linear
                regression, where they are exact and need no draws.
        """
        import pandas as pd

        if not (not self._is_regression if full is None else full):
            if not self._is_regression:
                return self.summary().loc[self.coef.index, ["mean", "sd"]]
            covariance = self._to_columns(self._to_columns(self.result.covariance).T)
            return self.coef.to_frame("mean").assign(sd=np.sqrt(np.diagonal(covariance)))
        exact = hasattr(self.result, "sample")
        if self._is_regression and not exact:
            self._sourced("the diagnostics of its draws")
        draws = self._posterior.parameters()
        table = self._posterior.table(np.column_stack([*map(np.ravel, draws.values())]), pd.Index(draws, name="term"))
        if exact:
            table.update(self.summary(full=False).assign(mcse_mean=0.0, mcse_sd=0.0))
        return table

    def group_effects(self, group: str | None = None) -> pd.DataFrame:
        """How far each level of a group lies from the population, on the link's scale.

        The index has the labels, and the column ``term`` says whether a row is of the intercept or of which slope.
        ``group`` may be left out if the formula has only one.
        """
        import pandas as pd

        if self._is_regression or not (posterior := self.result).groups:
            raise DataError(f"{self.formula!r} has no group effects. They come from a term such as (1 | g).")
        names = list(dict.fromkeys(effect.name for effect in posterior.groups))
        if group is None and len(names) > 1:
            raise DataError(f"{self.formula!r} has several groups. Name one of {', '.join(map(repr, names))}.")
        group = names[0] if group is None else group
        wanted = sorted(str(group).replace("`", "").replace("/", ":").split(":"))
        found = [effect for effect in posterior.groups if sorted(effect.name.split(":")) == wanted]
        found = found or [effect for effect in posterior.groups if group in (effect.name, effect.columns[-1])]
        if len({effect.name for effect in found}) != 1:
            raise DataError(f"{self.formula!r} has no group {group!r}. {suggest(str(group), names)}")
        frames = []
        for effect in found:
            for k, term in enumerate(effect.terms):
                for j, category in enumerate(posterior.categories or [None]):
                    frame = posterior.table(effect.effects[:, j, :, k], pd.Index(effect.labels, name=effect.name))
                    if posterior.categories:
                        frame.insert(0, "category", category)
                    frame.insert(0, "term", "intercept" if effect.has_intercept and not k else term)
                    frames.append(frame)
        return pd.concat(frames)

    def _averages(self, column: str | None, data: Any) -> Any:
        from jbayes.interop._multilevel.averages import Averages

        table = self._table(data)
        return Averages(self._posterior, table, self._source.observations.weights if data is None else None, column)

    def marginal_effects(self, column: str | None = None, data: Any = None) -> pd.DataFrame:
        """The average slope of the expected response in a column, or each level's average contrast with the first.

        The average is over the rows of ``data``, by default those of the fit, each with its own groups. The effects on
        a binomial response are on its probability, and those on categories are on the probability of each. For the
        population's effect, give rows whose group has a new label. ``column`` may be left out if the terms read one.
        """
        return self._averages(column, data).marginal_effects()

    def average_predictions(self, column: str | None = None, data: Any = None) -> pd.DataFrame:
        """The expected response if a column had each of its levels, or each of some values across its range.

        It is averaged as in :meth:`marginal_effects`, over a random 200 of the rows if there are more.
        """
        return self._averages(column, data).curve()

    def _table(self, data: Any) -> Table:
        """The rows of ``data``, by default those of the fit."""
        from jbayes._tables import table_of

        if data is not None:
            return table_of(data)
        if self._source is None:
            raise DataError("A fit from a file has no rows of its own. Give them as data.")
        return self._source.observations.table

    def design(self, data: Any = None) -> pd.DataFrame:
        """The columns of the ordinary terms for these rows, by default the fit's. A row that lacks an input is NaN."""
        import pandas as pd

        from jbayes.interop._design.new_rows import NewRows

        table = self._table(data)
        return pd.DataFrame(NewRows(self._encoding, table).design, table.row_labels, list(self._encoding.names))

    def predict(self, data: Any = None, *, population: bool = False) -> GaussianPrediction | ResponsePrediction:
        """The predictive distribution of the response, with any transform of it, at each row on its own.

        A new group is drawn from the population, and a time after the last is a forecast. The response of ``cbind`` is
        the number of successes, in one trial unless the frame has the columns that count the trials.

        The result's ``new_groups`` has the labels that the fit has not seen. Its ``extrapolated`` flags the rows with a
        number or a date outside the fitted range. Beyond the range of a basis, a spline or a ``poly`` by over 10% of
        its length, there is a warning too.

        Args:
            data: A frame or a dict of columns. By default the rows that the fit used.
            population: Whether to set all group effects to 0, which needs no columns of groups. That describes a
                typical group. A new group's prediction is wider, and under a curved link has another mean.
        """
        from jbayes.interop._design.new_rows import NewRows

        table = self._table(data)
        if not self._is_regression:
            posterior, reader = self._read(table, population)
            _warn_of_rows(reader.beyond_range, reader.points.lacking)
            labels = self._outside(reader), reader.new_groups, table.row_labels
            return prediction_at(posterior, reader.points, *labels)
        rows = NewRows(self._encoding, table)
        _warn_of_rows(rows.beyond_range, lacking := np.isnan(rows.design).any(1))
        found = self.result.predict(np.nan_to_num(rows.design))
        location = np.where(lacking[:, None], np.nan, found.location)
        # The bands of an optimised fit are computed only if they are read.
        fields: Any = location, None, None, None, found.weight, self._outside(rows), {}, table.row_labels
        return GaussianPrediction(*fields)._with_scales(lambda: (found.latent_scale, found.noise_scale, found.dof))

    def _read(self, table: Table, population: bool) -> tuple[Posterior, Reader]:
        """The effects that a prediction adds up, and the table as they read it."""
        from jbayes.interop._multilevel.rows import Reader

        posterior = self.result
        if population:
            effects = tuple(effect for effect in posterior.effects if effect not in posterior.groups)
            posterior = dataclasses.replace(posterior, effects=effects)
        for name in (name for effect in posterior.groups for name in effect.columns):
            if name.casefold() not in map(str.casefold, table.names):
                raise DataError(
                    f"There is no column {name!r}, which labels groups. To predict without group effects, give "
                    f"population=True, or --population on the command line. {suggest(name, table.names)}"
                )
        return posterior, Reader(posterior, table)

    def _outside(self, rows: NewRows | Reader) -> np.ndarray | None:
        """Which rows are extrapolated. A file that has no ranges can tell only for its bases."""
        flags = None if rows.beyond_range is None else rows.beyond_range[0]
        if self._ranges is None:
            return flags
        flags = np.zeros(len(rows.table), bool) if flags is None else flags
        for name in self._ranges.keys() & rows.numbers.keys():
            (low, high), values = self._ranges[name], rows.numbers[name]
            slack = _ROUNDING * (high - low)
            flags = flags | (values < low - slack) | (values > high + slack)
        return flags

    def to_arviz(self, key: Array | None = None) -> Any:
        """The labelled draws, with the log likelihood and a predictive draw of each row, for which ``key`` serves.

        The posterior has each row of the summary, the group effects as ``1|g`` and ``x|g``, and any latent series.
        It is ``InferenceData`` before ArviZ 1.0, and a ``DataTree`` since. A loaded fit has only its posterior.
        """
        from jbayes.interop._multilevel.export import to_arviz

        rng = variates.host_generator(variates.as_key(jax.random.key(0) if key is None else key))
        return to_arviz(self._posterior, self.response, self._source and self._source.observations, rng)

    def _replicates(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The response, and about so many new ones for the same rows."""
        from jbayes.interop._multilevel.export import replicates

        rows, stride = self._sourced("a predictive check").observations, max(self._posterior.num_draws // count, 1)
        if rows.weights is None:
            return rows.y, replicates(self._posterior, rows.table, np.random.default_rng(0), stride)[:count]
        if (rows.weights % 1).any():
            raise DataError("A predictive check repeats each row as often as its weight says, so those must be whole.")
        index = np.repeat(np.arange(len(rows.y)), rows.weights.astype(int))
        return rows.y[index], replicates(self._posterior, rows.table.take(index), np.random.default_rng(0), stride)[
            :count
        ]

    def __repr__(self) -> str:
        title = f"{self.formula}, on {self.num_rows:,} rows, {self.family} with {self.link} link"
        if self._is_regression and (self._source is None or hasattr(self.result, "sample")):
            body, verdict = self._plain_table()
        else:
            table = self.summary(full=True).assign(ess=lambda own: own.ess_bulk.map("{:.0f}".format))
            body = format_table([*_HEADER, "ESS"], table[["mean", "sd", "q5", "q95", "ess"]].itertuples())
            verdict = repr(self._posterior.convergence)
        return "\n".join([title, body, verdict, *self.notes])

    def _plain_table(self) -> tuple[str, str]:
        """For a linear regression that has no chains to diagnose; and a line on how it was fitted."""
        draws, exact = self._posterior.parameters(), hasattr(self.result, "sample")
        moments = {name: (own.mean(), own.std(ddof=1)) for name, own in draws.items()}
        moments |= {name: (mean, sd) for name, mean, sd in self.summary().itertuples()}
        if "intercept" in moments.keys() - set(self._encoding.names):
            moments["intercept"] = self.intercept, moments["intercept"][1]
        rows = [(name, *moments[name], *np.quantile(own, [0.05, 0.95])) for name, own in draws.items()]
        if not np.ptp(draws["sigma"]):
            rows[-1] = "sigma", moments["sigma"][0], "optimised", "", ""
        state = "Not converged" if not self.converged else "Solved without MCMC" if exact else "Converged"
        count = f"{self._posterior.num_draws:,}{' independent' * exact}"
        return format_table(_HEADER, rows), f"{state}. The intervals are from {count} draws."


def _warn_of_rows(beyond_range: np.ndarray | None, lacking: np.ndarray) -> None:
    """Of those that are far out, or lack an input."""
    if beyond_range is not None:
        warn_if_far(beyond_range[1])
    if lacking.any():
        warn(f"Rows {describe_indices(lacking)} lack an input or a finite term. Their predictions are NaN.", FitWarning)
