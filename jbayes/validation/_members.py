"""The data sets of a batch that are worth checking."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes._core.variates import host_generator
from jbayes.diagnostics import check_each
from jbayes.errors import DataError
from jbayes.models import Batch, Target, is_blank, trimmed
from jbayes.sampling import angles, free_entries

if TYPE_CHECKING:
    from jaxtyping import Array


def sample_of(
    key: Array, batch: Batch, draws: Any, num_worst: int, num_random: int
) -> dict[int, tuple[Target, dict[str, Any]]]:
    """By index, the target and the draws of the worst data sets and of some others, if they have any draws."""
    arrays, quality = batch._latent(draws), np.full((2, len(batch)), np.nan)
    members: dict[int, Any] = {}
    for bucket in batch._buckets:
        member, rows = bucket.member(0), slice(None) if len(bucket.index) == len(batch) else bucket.index
        own = free_entries(member, {name: trimmed(member, name, array[rows]) for name, array in arrays.items()})
        converged, _, ess, _ = check_each(own, getattr(draws, "superchains", None), angles(member, own), exactly=True)
        quality[:, rows] = np.nan_to_num(ess), converged
        members |= {index: (bucket, row) for row, index in enumerate(bucket.index.tolist())}
    first = next(array for array in arrays.values() if array.size).reshape(len(batch), -1)[:, 0]
    usable = [
        k for k in np.lexsort(quality).tolist() if k in members and k not in batch.faults and not is_blank(first[k])
    ]
    chosen = usable[:num_worst] + host_generator(key).permutation(usable[num_worst:])[:num_random].tolist()
    if not chosen:
        raise DataError("No data set is left to check. Raise num_worst or num_random, and pass draws of this batch.")
    # The padded targets of a bucket share one compilation of NUTS.
    targets = {index: members[index][0].member(members[index][1]) for index in chosen}
    return {k: (own, {name: trimmed(own, name, x[k]) for name, x in arrays.items()}) for k, own in targets.items()}
