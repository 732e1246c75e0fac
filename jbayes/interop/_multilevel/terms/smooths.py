"""Penalised splines as mixed models (Wood, 2017, Generalized Additive Models, sections 5.3.1 and 5.8).

A natural cubic spline f has the prior exp(-λ ∫ f″²). Its straight part is an ordinary term, and the rest is Z z sd.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes.errors import DataError
from jbayes.interop._multilevel.effects import Smooth, natural_splines
from jbayes.interop._multilevel.predictor import Predictor, Restate
from jbayes.interop._multilevel.sketch import Flat
from jbayes.interop._multilevel.specification import Call
from jbayes.regression import Marginal

if TYPE_CHECKING:
    from jaxtyping import Float

_LEAST_KNOTS = 3


def write_smooth(predictor: Predictor, call: Call) -> Restate:
    sketch, name, x = predictor.sketch, call.term.name, call.values[predictor.index]
    distinct = np.unique(x)
    if (count := min(call.term.options["k"], len(distinct))) < _LEAST_KNOTS:
        raise DataError(f"{name} needs k and the number of distinct values to be {_LEAST_KNOTS} or more, not {count}.")
    knots = np.quantile(distinct, np.linspace(0, 1, count))
    basis, root = natural_splines(knots, x), _bends(knots)
    # What a straight line explains is taken out, so that the line's coefficient is the curve's overall trend.
    line = np.vander((knots - predictor.rows.mean(x)) / predictor.sd(x), 2)
    root -= line @ np.linalg.lstsq(predictor.rows.rooted(basis @ line), predictor.rows.rooted(basis @ root))[0]
    root /= np.linalg.norm(predictor.rows.rooted(basis @ root))
    # Most of the prior's variance is in one broad bend, so a curve with many turns needs an sd far above the unit.
    prior = predictor.book.choose(f"sd({name})", Marginal("HalfCauchy", {"scale": predictor.unit}), name)
    sd, z = sketch.alike(f"sd_{name}", prior), sketch.standard(f"z_{name}", (*predictor.outcomes, count - 2))
    design = sketch.given(f"basis_{name}", basis @ root, per_row=True)
    predictor.terms.append(sketch.add(f"term_{name}", _curve, design, z, sd))

    def restate(draws: Flat) -> Smooth:
        heights = draws[sd][:, None, None] * predictor.restated(draws[z]) @ root.T
        return Smooth(name, call.encoding, knots, heights, draws[sd])

    return restate


def _bends(knots: np.ndarray) -> Float[np.ndarray, "knot bend"]:
    """R, such that the spline through the heights R z has ∫ f″² = ‖z‖², on knots scaled to span 1.

    With the second differences D and the Gram matrix B of f″, which is linear between knots, the penalty is DᵀB⁻¹D.
    """
    gaps = np.diff(knots) / (knots[-1] - knots[0])
    differences = np.diff(np.diff(np.eye(len(knots)), axis=0) / gaps[:, None], axis=0)
    gram = np.diag((gaps[:-1] + gaps[1:]) / 3) + np.diag(gaps[1:-1] / 6, 1) + np.diag(gaps[1:-1] / 6, -1)
    left, singular, _ = np.linalg.svd(np.linalg.lstsq(differences, np.linalg.cholesky(gram))[0], full_matrices=False)
    return left * singular


def _curve(design: Any, z: Any, sd: Any) -> Any:
    return (design @ (sd * z).T).T
