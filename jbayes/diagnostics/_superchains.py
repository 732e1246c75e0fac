"""Groups of chains that share a start."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes._core.inputs import as_array, is_tracer
from jbayes._core.records import record
from jbayes.errors import DataError

if TYPE_CHECKING:
    from jaxtyping import Bool, Int


@record
class Superchains:
    """The chains of each superchain, as a table whose shorter rows end in an entry that is not ``present``."""

    members: Int[np.ndarray, "superchain member"]
    present: Bool[np.ndarray, "superchain member"]


def as_superchains(superchains: Any, num_chains: int) -> Superchains:
    """From a number of contiguous groups, or from one integer per chain."""
    given = as_array("superchains", superchains)
    if is_tracer(given):
        raise DataError("superchains fixes a shape, so it cannot be traced. Give a Python integer or a NumPy array.")
    if given.dtype.kind not in "iu" or given.shape not in ((), (num_chains,)):
        raise DataError(
            f"superchains must be a count or one integer for each of the {num_chains} chains, "
            f"not {given.dtype} of shape {given.shape}."
        )
    count = int(given) if given.ndim == 0 else len(np.unique(given))
    if not 2 <= count <= num_chains:
        raise DataError(f"There must be from 2 superchains up to one per chain ({num_chains}), not {count}.")
    ids = np.arange(num_chains) * count // num_chains if given.ndim == 0 else given
    order = np.argsort(ids, kind="stable")
    _, starts, sizes = np.unique(ids[order], return_index=True, return_counts=True)
    if sizes.max() - sizes.min() > 1:
        raise DataError(
            f"Superchains have from {sizes.min()} to {sizes.max()} chains, but their sizes may differ only by one. "
            "Drop chains from the larger ones."
        )
    place = np.arange(sizes.max())
    return Superchains(order[starts[:, None] + np.minimum(place, sizes[:, None] - 1)], place < sizes[:, None])
