"""Regression from a formula and a pandas or Polars data frame."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes import regression
from jbayes._numerics.inputs import as_float, warn
from jbayes.errors import DataError, FitWarning
from jbayes.interop._designs import build_designs
from jbayes.interop._fitted import FormulaFit
from jbayes.interop._frames import table_of
from jbayes.regression._hierarchy import Noise, Prior
from jbayes.regression._sampled import sampled

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike

__all__ = ["FormulaFit", "fit"]


def fit(
    formula: str,
    data: Any,
    *,
    weights: str | ArrayLike | None = None,
    ard: bool = False,
    noise: Noise = "gaussian",
    prior: Prior = "gaussian",
    noise_df: float | None = None,
    key: Array | None = None,
) -> FormulaFit:
    """``jb.regression.integrate`` on the columns of a formula. Rows that lack a value are dropped, with a warning.

    Args:
        formula: Such as ``"y ~ bspline(x, 8) + group * log(z)"``.
        data: A pandas or Polars frame, or a dict of columns.
        weights: How many times each row counts, or the name of a column that says so.
        ard: Whether to optimise one α for each column instead, as ``jb.regression.fit`` does.
        noise: As for ``jb.regression.sample``, which any but Gaussian noise and weights need.
        prior: The same.
        noise_df: The same.
        key: A JAX random key, for a model that is sampled.

    >>> from jbayes.interop import formula
    >>> data = {"y": [1.0, 2.9, 5.1, 4.1, 5.9, 8.0], "x": [0, 1, 2] * 2, "site": list("aaabbb")}
    >>> formula.fit("y ~ x + site", data).coef.round(1).to_dict()
    {'x': 2.0, 'site[T.b]': 3.0}
    """
    if not isinstance(formula, str):
        raise DataError(f"The formula comes first, as text such as 'y ~ x', not a {type(formula).__name__}.")
    table = table_of(data)
    found = build_designs(table, [formula])
    (design,), used = found.designs, np.ones(len(table), bool)
    for rows in found.dropped.values():
        used[rows] = False
    if not used.all():
        causes = "; ".join(f"{reason} in {len(rows):,}" for reason, rows in found.dropped.items())
        warn(f"{np.count_nonzero(~used):,} of {len(table):,} rows were dropped: {causes}.", FitWarning)
    if weights is not None:
        weights = as_float("weights", table.columns[table.find(weights)] if isinstance(weights, str) else weights)
        if np.shape(weights) != used.shape:
            raise DataError(f"weights has shape {np.shape(weights)}, but data has {len(table):,} rows.")
    options: Any = dict(intercept=found.intercept, weights=None if weights is None else np.asarray(weights)[used])
    result: Any
    if (noise, prior, noise_df) == ("gaussian", "gaussian", None):
        solve: Any = regression.fit if ard else regression.integrate
        result = solve(design.x, found.y, **options | ({"ard": True} if ard else {}))
    elif ard or key is None:
        raise DataError("This noise or prior is sampled. Pass key=jax.random.key(0), and leave ard out.")
    else:
        draws = regression.sample(key, design.x, found.y, noise=noise, prior=prior, noise_df=noise_df, **options)
        result = sampled(draws, draws.converged, noise, noise_df)
    return FormulaFit(found.response, result, len(found.y), tuple(found.notes), design.encoding)
