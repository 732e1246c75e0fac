"""Draws as ArviZ takes them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from jbayes.sampling._draws import Draws


def to_arviz(draws: Draws) -> Any:
    try:
        import arviz
    except ImportError:
        raise ImportError('to_arviz needs ArviZ. Install jbayes with its extra "arviz".') from None
    import xarray

    def dataset(arrays: Mapping[str, Any], *sampled: str) -> xarray.Dataset:
        leading = ["data_set"] * draws.batched + list(sampled)
        dims = {n: [*leading, *(f"{n}_dim_{i}" for i in range(np.ndim(v) - len(leading)))] for n, v in arrays.items()}
        data = xarray.Dataset({name: (dims[name], np.asarray(value)) for name, value in arrays.items()})
        coords = {dim: list(draws.labels or ()) if dim == "data_set" else np.arange(n) for dim, n in data.sizes.items()}
        return data.assign_coords(coords).transpose(*sampled, ..., missing_dims="ignore")

    observed = {} if draws.target is None else draws.target.observations
    groups = {"posterior": dataset(dict(draws), "chain", "draw"), "observed_data": dataset(observed)}
    tree = xarray.DataTree.from_dict(groups)
    return arviz.from_datatree(tree) if arviz.__version__.startswith("0.") else tree
