"""The evidence of a Gaussian field with large crossed factors, by importance sampling of its hyperparameters.

Given those, the field integrates out exactly. Each draw costs one dense factorisation, so there are few.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from jbayes._backend import map_slices, one_blas_thread, worker_devices
from jbayes._core import variates
from jbayes._core.failures import defined
from jbayes.errors import ModelError
from jbayes.evidence._defensive import defended, unless_cut_off
from jbayes.evidence._estimate import Estimate
from jbayes.evidence._importance import from_weights
from jbayes.planner import CrossedField

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# With a larger dense matrix than this, the fewest draws would take many times as long as sampling.
_MOST_DENSE = 3000
# The draws take about as long as so many of LAPACK's multiplications, a minute of one core, but number between these.
_WORK, _FEWEST, _MOST = 1.5e12, 512, 2048
# The variance of a weight, over its squared mean, is seldom more than this.
_VARIANCE = 0.25
# A thread holds about so many bytes for each entry of the dense matrix, and all threads together at most that many.
_BYTES_PER_ENTRY, _MOST_BYTES = 40, 1 << 30


def require_affordable(field: CrossedField) -> None:
    if field.dense_size > _MOST_DENSE:
        raise ModelError(
            f"The evidence of this model needs a dense matrix of the {field.dense_size:,} effects outside its largest "
            f"crossed factor, and the most is {_MOST_DENSE:,}. Compare predictions of held-out rows instead."
        )


def by_crossed_field(
    key: Array, field: CrossedField, positions: Float[np.ndarray, "draw size"], tolerance: float
) -> Estimate:
    """``positions`` are posterior draws of the hyperparameters."""
    rng = variates.host_generator(key)
    threads = int(np.clip(_MOST_BYTES // (_BYTES_PER_ENTRY * field.dense_size**2), 1, len(worker_devices())))

    def log_densities(points: np.ndarray) -> np.ndarray:
        streams = rng.spawn(len(points))

        def some(rows: slice) -> np.ndarray:
            return np.array(list(map(field.log_weight, points[rows], streams[rows])))

        with one_blas_thread():
            return map_slices(some, len(points), -(-len(points) // threads))

    proposal, hidden = defended(positions, log_densities)
    points = proposal.draw(rng, int(np.clip(min(_VARIANCE / tolerance**2, _WORK / field.work), _FEWEST, _MOST)))
    logs = log_densities(points) - proposal.log_density(points)
    return unless_cut_off(from_weights(defined(logs)), hidden + np.isnan(logs).mean())
