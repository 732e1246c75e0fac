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
from jbayes.interop._multilevel.prediction import ResponsePrediction, prediction_at
from jbayes.interop._priors import Priors
from jbayes.interop._regression_draws import posterior_of
from jbayes.models import Target, suggest
from jbayes.results import Evidence, Prediction, warn_if_far

if TYPE_CHECKING:
    import pandas as pd
    from jaxtyping import Array

    from jbayes.sampling import Draws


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
        """As ``jb.evidence.compare`` reads it. That of a sampled fit is estimated when it is first asked for."""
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

    def group_effects(self, group: str) -> pd.DataFrame:
        """How far each level of a group lies from the population, on the link's scale.

        The index has the labels, and the column ``term`` says whether a row is of the intercept or of which slope.
        """
        import pandas as pd

        posterior, wanted = self._posterior, sorted(str(group).replace("`", "").replace("/", ":").split(":"))
        names = list(dict.fromkeys(effect.name for effect in posterior.groups))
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

    def _averages(self, column: str, data: Any) -> Any:
        from jbayes._tables import table_of
        from jbayes.interop._multilevel.averages import Averages

        if data is not None:
            return Averages(self._posterior, table_of(data), None, column)
        if self._source is None:
            raise DataError("A file has no rows to average over. Give them as data.")
        rows = self._source.observations
        return Averages(self._posterior, rows.table, rows.weights, column)

    def marginal_effects(self, column: str, data: Any = None) -> pd.DataFrame:
        """The average slope of the expected response in a column, or each level's average contrast with the first.

        The average is over the rows of ``data``, by default those of the fit, each with its own groups. The effects on
        a binomial response are on its probability, and those on categories are on the probability of each.
        """
        return self._averages(column, data).marginal_effects()

    def average_predictions(self, column: str, data: Any = None) -> pd.DataFrame:
        """The expected response if a column had each of its levels, or each of some values across its range.

        It is averaged as in :meth:`marginal_effects`, over a random 200 of the rows if there are more.
        """
        return self._averages(column, data).curve()

    def design(self, data: Any) -> pd.DataFrame:
        """The columns of the ordinary terms for these rows, encoded as in the fit. A row that lacks an input is NaN."""
        import pandas as pd

        from jbayes._tables import table_of
        from jbayes.interop._design.new_rows import NewRows

        x, index = (
            NewRows(self._encoding, table_of(data)).design,
            data.index if isinstance(data, pd.DataFrame) else None,
        )
        return pd.DataFrame(x, index=index, columns=list(self._encoding.names))

    def predict(self, data: Any) -> Prediction | ResponsePrediction:
        """The predictive distribution of the response, with any transform of it, for each row of a data frame.

        A new group is drawn from the population, and a time after the last is a forecast. The response of ``cbind`` is
        the number of successes, in one trial unless the frame has the columns that count the trials.

        ``extrapolated`` flags the rows beyond the range of a basis, a spline or a ``poly``. Far beyond it, it warns.
        """
        from jbayes._tables import table_of
        from jbayes.interop._design.new_rows import NewRows
        from jbayes.interop._multilevel.rows import Reader

        if not self._is_regression:
            reader = Reader(self.result, table_of(data))
            return prediction_at(self.result, reader.points, _flagged(reader.beyond_range, reader.points.lacking))
        rows = NewRows(self._encoding, table_of(data))
        outside = _flagged(rows.beyond_range, lacking := np.isnan(rows.design).any(1))
        found = self.result.predict(np.nan_to_num(rows.design))
        location = np.where(lacking[:, None], np.nan, found.location)
        # The bands of an optimised fit are computed only if they are read.
        fields: Any = location, None, None, None, found.weight, outside
        return Prediction(*fields)._with_scales(lambda: (found.latent_scale, found.noise_scale, found.dof))

    def to_arviz(self, key: Array | None = None) -> Any:
        """The labelled draws, with the log likelihood and a predictive draw of each row, for which ``key`` serves.

        That is ``InferenceData`` before ArviZ 1.0, and a ``DataTree`` since. A loaded fit has only its posterior.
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
        title = f"{self.formula}, on {self.num_rows:,} rows"
        if self._is_regression:
            rows = [("intercept", self.intercept, "")] * bool(self.intercept) + list(self.summary().itertuples())
            return "\n".join([title, format_table(["term", "mean", "sd"], rows), *self.notes])
        table = self.summary().assign(ess=lambda own: own.ess_bulk.map("{:.0f}".format))
        rows = list(table[["mean", "sd", "q5", "q95", "ess"]].itertuples())
        title += f", {self.family} with {self.link} link"
        body = format_table(["term", "mean", "sd", "5%", "95%", "ESS"], rows)
        return "\n".join([title, body, repr(self.result.convergence), *self.notes])


def _flagged(beyond_range: np.ndarray | None, lacking: np.ndarray) -> np.ndarray | None:
    """Which rows are extrapolated, once those that are far out or lack an input have been warned of."""
    if beyond_range is not None:
        warn_if_far(beyond_range[1])
    if lacking.any():
        warn(f"Rows {describe_indices(lacking)} lack an input or a finite term. Their predictions are NaN.", FitWarning)
    return None if beyond_range is None else beyond_range[0]
