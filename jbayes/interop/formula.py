"""Regressions, generalised linear and multilevel models from a formula and a pandas or Polars data frame."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from jbayes._tables import table_of
from jbayes.errors import DataError, ModelError
from jbayes.interop._by_row import NewGroups, add_new_groups, in_new_groups, new_group_notes
from jbayes.interop._comparison import FormulaComparison, compare_fits
from jbayes.interop._design.batches import Padded, one_of, subsets_of
from jbayes.interop._design.designs import Design, Designs, build_designs
from jbayes.interop._design.new_rows import NewRows, inputs_of
from jbayes.interop._design.regression import Regression
from jbayes.interop._fit_models import fit_model, fit_models
from jbayes.interop._fit_regressions import fit_regressions
from jbayes.interop._fitted import FormulaFit
from jbayes.interop._multilevel.prediction import GaussianPrediction, ResponsePrediction
from jbayes.interop._multilevel.specification import specify
from jbayes.interop._multilevel.syntax import split
from jbayes.interop._priors import Priors
from jbayes.interop._settings import Settings
from jbayes.interop._subsets import GroupFits
from jbayes.regression import Noise, Prior

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike

# The other names that are imported here are for the command line, which takes the same route to a fit.
__all__ = [
    "FormulaComparison",
    "FormulaFit",
    "GaussianPrediction",
    "GroupFits",
    "Priors",
    "ResponsePrediction",
    "compare",
    "fit",
]


def fit(
    formula: str,
    data: Any,
    *,
    family: str = "gaussian",
    link: str | None = None,
    priors: Mapping[str, Any] | Literal["independent"] | None = None,
    by: str | None = None,
    weights: str | ArrayLike | None = None,
    ard: bool = False,
    noise: Noise = "gaussian",
    prior: Prior = "gaussian",
    noise_df: float | None = None,
    key: Array | None = None,
) -> Any:
    """The posterior of a formula, as a :class:`FormulaFit`. Rows that lack a value are dropped, with a warning.

    A Gaussian formula of ordinary terms is a linear regression, which is solved exactly. Any other becomes a ``Model``,
    which ``jb.sample`` samples. The default priors do not depend on the origin or units of a column, or on a baseline.

    The families have these parameters of their own:

    - ``gaussian``: ``sigma``, the scale of the noise.
    - ``binomial``: none. Of two labels, the second in order is the success, and a note says so.
    - ``negative_binomial`` and ``gamma``: ``shape``, with the variances μ + μ²/shape and μ²/shape.
    - ``zero_inflated_poisson``: ``zero_inflation``, the probability of an extra zero.
    - ``beta``: ``precision``, with the variance μ(1 - μ)/(1 + precision).
    - ``ordinal``: ``cutpoint(low|middle)`` and so on, in place of the intercept. P(y ≤ k) = F(cutpoint[k] - η), so a
      positive coefficient means higher levels. Text levels need a stated order.
    - ``categorical``: each coefficient once for each label but the first, as ``x[label]``, in log odds against it.

    Args:
        formula: Such as ``"y ~ s(x) + treatment * log(z) + (1 | site)"``.
        data: A pandas or Polars frame, or a dict of columns.
        family: ``"gaussian"``, ``"binomial"``, ``"poisson"``, ``"negative_binomial"``, ``"zero_inflated_poisson"``,
            ``"gamma"``, ``"beta"``, ``"ordinal"`` or ``"categorical"``.
        link: By default the identity for a Gaussian, the logit for probabilities, and otherwise the logarithm.
        priors: NumPyro distributions in the data's units, by the name of a term or of a row of the summary. Such a fit
            is sampled. ``"independent"`` shrinks each column on its own, as a basis is shrunk.
        by: A column. Each of its labels gets a fit of its own, and the result is a :class:`GroupFits`. Each subset gets
            the priors that it would get alone, but levels, and what ``scale`` or a basis learns, come from the whole
            frame. A subset that cannot be fitted is left out, with a warning. Linear regressions under ``ard``, and
            sampled ones with ``weights``, ``noise_df`` or priors that are set, are fitted one after another.
        weights: How many times each row counts, or the name of a column that says so.
        ard: For a linear regression, whether to optimise one α for each number and each level instead, as
            ``jb.regression.fit`` does.
        noise: For the Gaussian family, heavier tails, as in ``jb.regression.sample``.
        prior: A sparse prior on the coefficients, as in ``jb.regression.sample``.
        noise_df: The degrees of freedom of Student-t noise.
        key: A JAX random key, for a model that is sampled. By default that of the seed 0.

    >>> from jbayes.interop import formula
    >>> data = {"y": [1.0, 2.9, 5.1, 4.1, 5.9, 8.0], "x": [0, 1, 2] * 2, "site": list("aaabbb")}
    >>> formula.fit("y ~ x + site", data).coef.round(1).to_dict()
    {'x': 2.0, 'site[T.b]': 3.0}
    """
    return _fit_all([formula], data, Settings(family, link, priors, by, weights, ard, noise, prior, noise_df, key))[0]


def compare(formulas: Sequence[Any] | Mapping[Any, Any], data: Any = None, **options: Any) -> FormulaComparison:
    """Weigh formulas by their evidence, and again with the scales of their priors halved and doubled.

    That rescales the priors of the intercept, the coefficients, the sds and ``sigma``, those that were set included.
    Beside any other fit, a linear regression counts with its ``proper_evidence``, since its intercept is otherwise
    flat. Counts or categories cannot be weighed against a density.

    Args:
        formulas: A list, or a dict by name, of formulas or of fits to the same rows, whose families may differ.
        data: For formulas, the frame. They are fitted to the rows that all of them can use.
        options: For formulas, the keywords of :func:`fit`, but for ``by``.

    >>> from jbayes.interop import formula
    >>> data = {"y": [1.0, 2.9, 5.1, 4.1, 5.9, 8.0], "x": [0, 1, 2] * 2, "site": list("aaabbb")}
    >>> found = formula.compare(["y ~ x", "y ~ x + site"], data)
    >>> found.best, bool(found.sensitivity.stable)
    ('y ~ x + site', True)
    """
    if isinstance(formulas, str) or not isinstance(formulas, Sequence | Mapping) or not formulas:
        raise DataError("compare takes a list or a dict of formulas or fits, such as ['y ~ x', 'y ~ x + (1 | g)'].")
    given = list(formulas.values() if isinstance(formulas, Mapping) else formulas)
    if all(isinstance(own, FormulaFit) for own in given):
        if data is not None or options:
            raise DataError("Fits are compared as they are. Leave out the data and the keywords.")
        fits = given
    elif options.get("by") is not None or not all(isinstance(own, str) for own in given):
        raise DataError("compare takes formulas, or fits of all the rows. Under by, compare the fits of one label.")
    else:
        fits = _fit_all(given, data, Settings(**options))
    names = list(formulas) if isinstance(formulas, Mapping) else [own.formula for own in fits]
    if not isinstance(formulas, Mapping) and len(set(names)) < len(names):
        names = [f"{own.formula}, {own.family} with {own.link} link" for own in fits]
    if len(set(names)) < len(names):
        raise ModelError(f"{max(names, key=names.count)!r} is given twice. Give each once, or name them in a dict.")
    return compare_fits(dict(zip(names, fits, strict=True)))


def _fit_all(texts: list[str], data: Any, settings: Settings) -> list[Any]:
    for text in (text for text in texts if not isinstance(text, str)):
        raise DataError(f"The formula comes first, as text such as 'y ~ x', not a {type(text).__name__}.")
    table, syntaxes = table_of(data), list(map(split, texts))
    if all(map(settings.is_regression, syntaxes)):
        return fit_regressions(texts, table, settings)
    return fit_models(syntaxes, table, settings)
