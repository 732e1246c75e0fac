"""Regression from a formula and a pandas or Polars data frame."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np

from jbayes._core import variates
from jbayes._core.inputs import as_float, warn
from jbayes._tables import table_of
from jbayes.errors import DataError, FitWarning
from jbayes.interop._design.designs import MIN_ROWS, Design, Designs, build_designs
from jbayes.interop._design.new_rows import NewRows, inputs_of, require_seen
from jbayes.interop._design.regression import Regression
from jbayes.interop._fitted import FormulaFit
from jbayes.interop._priors import Priors
from jbayes.regression import Noise, Prior, sampled

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike

# The other names that are imported here are for the command line, which takes the same route to a fit.
__all__ = ["FormulaFit", "Priors", "fit"]


def fit(
    formula: str,
    data: Any,
    *,
    priors: Mapping[str, Any] | Literal["independent"] | None = None,
    weights: str | ArrayLike | None = None,
    ard: bool = False,
    noise: Noise = "gaussian",
    prior: Prior = "gaussian",
    noise_df: float | None = None,
    key: Array | None = None,
) -> FormulaFit:
    """A linear regression on the columns of a formula. Rows that lack a value are dropped, with a warning.

    The default prior does not depend on the origin or units of a column, or on a baseline level. Plain columns get
    Zellner and Siow's, and the functions of a basis are shrunk as in ``jb.regression.integrate``.

    Args:
        formula: Such as ``"y ~ bspline(x, 8) + group * log(z)"``.
        data: A pandas or Polars frame, or a dict of columns.
        priors: NumPyro distributions in the data's units, by the name of a term or a coefficient, ``"intercept"`` or
            ``"sigma"``. Such a fit is sampled. ``"independent"`` shrinks each column on its own, as a basis is shrunk.
        weights: How many times each row counts, or the name of a column that says so.
        ard: Whether to optimise one α for each number and each level instead, as ``jb.regression.fit`` does.
        noise: As for ``jb.regression.sample``, which any but Gaussian noise and weights need.
        prior: The same.
        noise_df: The same.
        key: A JAX random key, for a model that is sampled. By default that of the seed 0.

    >>> from jbayes.interop import formula
    >>> data = {"y": [1.0, 2.9, 5.1, 4.1, 5.9, 8.0], "x": [0, 1, 2] * 2, "site": list("aaabbb")}
    >>> formula.fit("y ~ x + site", data).coef.round(1).to_dict()
    {'x': 2.0, 'site[T.b]': 3.0}
    """
    if not isinstance(formula, str):
        raise DataError(f"The formula comes first, as text such as 'y ~ x', not a {type(formula).__name__}.")
    table = table_of(data)
    found = build_designs(table, [formula])
    (design,), used = found.designs, found.used(len(table))
    if not used.all():
        causes = "; ".join(f"{reason} in {len(rows):,}" for reason, rows in found.dropped.items())
        warn(f"{np.count_nonzero(~used):,} of {len(table):,} rows were dropped: {causes}.", FitWarning)
    if weights is not None:
        weights = as_float("weights", table.columns[table.find(weights)] if isinstance(weights, str) else weights)
        if np.shape(weights) != used.shape:
            raise DataError(f"weights has shape {np.shape(weights)}, but data has {len(table):,} rows.")
        weights = np.asarray(weights, float)[used]
    options: Any = dict(weights=weights, noise_df=noise_df, ard=bool(ard))
    model = Regression(design, found.y, found.intercept, noise, prior, priors, **options)
    result: Any
    source = None
    if model.is_exact:
        result = model.optimize() if ard else model.integrate()
    elif ard:
        raise DataError("ard optimises the priors of a Gaussian model. Leave out ard, or noise, prior and priors.")
    else:
        key = jax.random.key(0) if key is None else key
        draws, source = model.sample(key), (variates.fold_in(variates.as_key(key), 1), model)
        result = sampled(model.restated_draws(draws), draws.converged, noise, noise_df)
    described = model.described_priors(result if ard else None)
    return FormulaFit(found.response, result, len(found.y), tuple(found.notes), design.encoding, described, source)
