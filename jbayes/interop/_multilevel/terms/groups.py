"""Group effects: b[j] ~ N(0, diag(sd) C diag(sd)) for each group j, written non-centred, with C ~ LKJ."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np
import numpyro.distributions as dist

from jbayes.errors import DataError
from jbayes.interop._design.whitening import prior_root
from jbayes.interop._multilevel.effects import GroupEffects
from jbayes.interop._multilevel.predictor import Predictor, Restate
from jbayes.interop._multilevel.priors import POSITIVE, half_normal
from jbayes.interop._multilevel.sketch import Flat
from jbayes.interop._multilevel.specification import Grouping
from jbayes.regression import Marginal

if TYPE_CHECKING:
    from jaxtyping import Float

# Uniform over correlation matrices (Lewandowski, Kurowicka and Joe, 2009).
_UNIFORM = Marginal("LKJ", {"concentration": 1.0})


def write_groups(predictor: Predictor, grouping: Grouping) -> Restate:
    sketch, name = predictor.sketch, grouping.name
    cells, index = np.unique(grouping.codes[predictor.index], axis=0, return_inverse=True)
    _check_groups(predictor, grouping, cells)
    terms = ("1",) * grouping.intercept + tuple(grouping.slopes.names)
    x = np.pad(grouping.slopes.x[predictor.index], [(0, 0), (int(grouping.intercept), 0)], constant_values=1)
    root, sds, correlation = _priors(predictor, grouping, terms, x)
    shape, width = (*predictor.outcomes, sketch.size(name, len(cells))), len(sds)
    groups, factor = sketch.given(f"index_{name}", index.ravel(), per_row=True), None
    columns = [sketch.given(f"slopes_{name}", x @ root, per_row=True)] if grouping.slopes.names else []
    if width == 1:
        sd = sketch.alike(f"sd_{name}", sds[0])
        z, read_sd = sketch.standard(f"z_{name}", shape), lambda draws: draws[sd][:, None]
        predictor.terms.append(sketch.add(f"term_{name}", _one_effect, groups, z, sd, *columns))
    else:
        sd, read_sd = sketch.each(f"sd_{name}", sds)
        if correlation is not None:
            concentration = sketch.given(f"cor_{name}_prior", correlation.parameters["concentration"])
            factor = sketch.add(f"cor_{name}", dist.LKJCholesky, concentration, options=(width,))
        z = sketch.standard(f"z_{name}", (*shape, width))
        parents = groups, z, sd, *columns, *filter(None, [factor])
        predictor.terms.append(sketch.add(f"term_{name}", _several_effects, *parents))

    def restate(draws: Flat) -> GroupEffects:
        loadings = root @ (read_sd(draws)[:, :, None] * (np.eye(width) if factor is None else draws[factor]))
        standard = predictor.restated(draws[z][..., None] if width == 1 else draws[z])[:, :, : len(cells)]
        effects, covariance = standard @ loadings.mT[:, None], loadings @ loadings.mT
        head = grouping.columns, grouping.levels, cells, grouping.slopes.encoding, terms
        return GroupEffects(*head, correlation is not None, effects, covariance)

    return restate


def _check_groups(predictor: Predictor, grouping: Grouping, cells: np.ndarray) -> None:
    if len(cells) == 1:
        label = ":".join(str(levels[k]) for levels, k in zip(grouping.levels, cells[0], strict=True))
        raise DataError(
            f"The group {grouping.name!r} has one level, {label!r}, in the rows used, so nothing shows how its levels "
            "vary. Take its term out of the formula."
        )
    response = predictor.specification.response
    single = response.trials is None or response.trials.max() <= 1
    has_own_noise = {"gaussian": True, "binomial": single}.get(predictor.specification.likelihood.family, False)
    if len(cells) == predictor.weights.sum() and has_own_noise:
        predictor.notes.append(f"Each level of {grouping.name!r} has one row, so only the prior tells it from noise.")


def _priors(
    predictor: Predictor, grouping: Grouping, terms: tuple[str, ...], x: np.ndarray
) -> tuple[Float[np.ndarray, "term weight"], list[Marginal], Marginal | None]:
    """T, such that a group's effects are T w, and the priors of the sds and the correlations of w.

    By default T centres and scales correlated slopes, and gives each level of a category a weight, so that no origin or
    baseline matters. Independent effects, and those with a prior that is set, are in the user's own coordinates.
    """
    book, name, unit = predictor.book, grouping.name, predictor.unit if predictor.has_level else predictor.reach
    root = _root(predictor, grouping)
    scales = np.linalg.norm(root, axis=1) if grouping.correlated else (predictor.rows.weights @ x**2) ** -0.5
    whole = f"{grouping.slopes.formula}{'|' if grouping.correlated else '||'}{name}"
    given = [book.find_one(f"sd({term}|{name})", f"({whole})", whole, within=POSITIVE) for term in terms]
    sds = [own or half_normal(unit * scale) for own, scale in zip(given, scales, strict=True)]
    for term, prior, own in zip(terms, sds, given, strict=True):
        book.record(f"sd({term}|{name})", prior, own is not None)
    pairs = [f"cor({a},{b}|{name})" for a, b in itertools.combinations(terms, 2) if grouping.correlated]
    correlation = book.find_lkj([*pairs, f"cor({name})"], len(terms)) if pairs else None
    for pair in pairs:
        book.record(pair, correlation or _UNIFORM, correlation is not None)
    if not pairs or correlation or any(given):
        return np.eye(len(terms)), sds, (correlation or _UNIFORM) if pairs else None
    book.notes.append(f"The default priors of {name} are on centred, scaled slopes, and these sds are about as wide.")
    return root, [half_normal(unit)] * root.shape[1], _UNIFORM


def _root(predictor: Predictor, grouping: Grouping) -> Float[np.ndarray, "term weight"]:
    slopes = grouping.slopes
    seen, unseen = prior_root(slopes.x, slopes.structure, predictor.rows, grouping.intercept, sparse=True)
    if unseen.size:
        name = slopes.names[int(np.abs(unseen).max(axis=1).argmax())]
        raise DataError(f"The slope of {name} in {grouping.name!r} is constant, or a combination of the other slopes.")
    if not grouping.intercept:
        return seen
    return np.block([[1, -predictor.rows.mean(slopes.x[predictor.index]) @ seen], [np.zeros((len(seen), 1)), seen]])


def _one_effect(groups: Any, z: Any, sd: Any, slopes: Any = None) -> Any:
    effects = (sd * z)[..., groups]
    return effects if slopes is None else effects * slopes[:, 0]


def _several_effects(groups: Any, z: Any, sd: Any, slopes: Any, factor: Any = None) -> Any:
    effects = sd * (z if factor is None else z @ factor.T)
    return sum(effects[..., k][..., groups] * slopes[:, k] for k in range(slopes.shape[1]))
