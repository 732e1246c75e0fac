"""A formula's posterior as ArviZ takes it, and its draws of the response."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jbayes._core.extras import optional
from jbayes._tables import Table
from jbayes.interop._multilevel.effects import Series
from jbayes.interop._multilevel.laws import log_probability
from jbayes.interop._multilevel.posterior import Posterior
from jbayes.interop._multilevel.rows import Observations, Reader

# The groups with a number for each draw and row are thinned to about this many numbers each.
_MOST_POINTWISE = 1 << 26


def replicates(posterior: Posterior, table: Table, rng: np.random.Generator, stride: int) -> np.ndarray:
    """A new response for each row, shaped (draw, row), from every ``stride``-th draw."""
    points = Reader(posterior, table).points
    return np.hstack([posterior.law(points[k], stride).rvs(random_state=rng) for k in posterior.chunks(points)])


def to_arviz(posterior: Posterior, response: str, data: Observations | None, rng: np.random.Generator) -> Any:
    """Without ``data`` there is only the posterior."""
    arviz = optional("arviz", "arviz", "to_arviz")
    import xarray

    length = posterior.num_draws // posterior.num_chains
    variables, coords = _labelled(posterior)
    sampled = {"chain": np.arange(posterior.num_chains), "draw": np.arange(length)}
    groups = {"posterior": xarray.Dataset(variables, sampled | coords)}
    if data is not None:
        name, rows = _safe(response), {"row": data.table.positions}
        name += "_" * (name in ("row", *sampled))
        least = math.ceil(posterior.num_draws * len(data.y) / _MOST_POINTWISE)
        stride = next(k for k in range(min(least, length), length + 1) if length % k == 0)
        points, weights = Reader(posterior, data.table).points, 1 if data.weights is None else data.weights
        logs = [log_probability(posterior.law(points[k], stride), data.y[k]) for k in posterior.chunks(points)]
        pointwise = {
            "log_likelihood": weights * np.hstack(logs),
            "posterior_predictive": replicates(posterior, data.table, rng, stride),
        }
        for group, array in pointwise.items():
            own = ("chain", "draw", "row"), array.reshape(posterior.num_chains, -1, len(data.y))
            groups[group] = xarray.Dataset({name: own}, sampled | {"draw": sampled["draw"][::stride]} | rows)
        levels = {"levels": list(map(str, posterior.levels))} if posterior.levels else {}
        groups["observed_data"] = xarray.Dataset({name: ("row", data.y, levels)}, rows)
    tree = xarray.DataTree.from_dict({k: own.assign_attrs(inference_library="jbayes") for k, own in groups.items()})
    return arviz.from_datatree(tree) if arviz.__version__.startswith("0.") else tree


def _labelled(posterior: Posterior) -> tuple[dict[str, Any], dict[str, Any]]:
    """The rows of the summary, the group effects as ``1|g``, and the latent series; and the labels of their axes."""
    variables: dict[str, Any] = {_safe(name): (("chain", "draw"), x) for name, x in posterior.parameters().items()}
    coords: dict[str, Any] = {}

    def axis(wanted: str, labels: Any) -> str:
        name = _safe(wanted)
        while name in (*variables, "chain", "draw") or list(coords.get(name, labels)) != list(labels):
            name += "_"
        coords[name] = labels
        return name

    def add(name: str, draws: np.ndarray, last: str) -> None:
        outcomes = [axis("category", list(posterior.categories))] if posterior.categories else []
        own = posterior.by_chain(draws if outcomes else draws[:, 0])
        variables[_safe(name)] = ("chain", "draw", *outcomes, last), own

    for effect in posterior.effects:
        if isinstance(effect, Series):
            add(effect.name, effect.states, axis("time", effect.times))
    for group in posterior.groups:
        for k, term in enumerate(group.terms):
            add(f"{term}|{group.name}", group.effects[..., k], axis(group.name, group.labels))
    return variables, coords


def _safe(name: str) -> str:
    """A tree of data sets reads / as a path."""
    return name.replace("/", "÷")
