"""The types of this package that a file may hold, under names that never change."""

from jbayes._linalg.rows import RowSummary
from jbayes.regression._chain import Relevant, Tuned
from jbayes.regression._fit import Fit
from jbayes.regression._hyperpriors import Gamma
from jbayes.regression._insight import Seen, Stream
from jbayes.regression._integrate import IntegratedFit, _Hierarchy
from jbayes.regression._point import LadEstimate, LeastSquaresEstimate, MapEstimate
from jbayes.regression._posterior import Conditional, PlugIn
from jbayes.regression._quadrature import Optimized, Traced
from jbayes.regression._sampled import Sampled
from jbayes.regression._select import Selection, _Data
from jbayes.regression._set_priors import Marginal
from jbayes.regression._spectrum import Design, Response

SAVED_TYPES: dict[str, type] = {
    "formula.Marginal": Marginal,
    "regression.Conditional": Conditional,
    "regression.Design": Design,
    "regression.Fit": Fit,
    "regression.Gamma": Gamma,
    "regression.Hierarchy": _Hierarchy,
    "regression.IntegratedFit": IntegratedFit,
    "regression.LadEstimate": LadEstimate,
    "regression.LeastSquaresEstimate": LeastSquaresEstimate,
    "regression.MapEstimate": MapEstimate,
    "regression.Optimized": Optimized,
    "regression.PlugIn": PlugIn,
    "regression.Relevant": Relevant,
    "regression.Response": Response,
    "regression.RowSummary": RowSummary,
    "regression.Sampled": Sampled,
    "regression.Seen": Seen,
    "regression.Selection": Selection,
    "regression.SelectionData": _Data,
    "regression.Stream": Stream,
    "regression.Traced": Traced,
    "regression.Tuned": Tuned,
}
