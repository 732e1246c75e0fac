"""Looking for a heavy tail that importance sampling has missed, and that would leave its estimate and error too low.

A heavy-tailed prior or an outlier gives one coordinate a tail, which draws in all directions seldom meet. So the
density is probed along the line through the mode in each coordinate. It computes in NumPy unless it is traced.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.special

from jbayes._core.precision import array_module
from jbayes.evidence._estimate import Estimate
from jbayes.evidence._quadrature import NODES

if TYPE_CHECKING:
    from jaxtyping import Float

# The points on a line are even in t, and lie sinh t sds from the mode. They reach some 80,000 sds.
PROBES = np.linspace(-12.0, 12.0, 64)
# Below this tail index, weights have a fifth moment, so that their standard error is itself well estimated.
_LIGHT_TAIL = 0.2
# One of n weights that is √n times their mean makes up much of their variance, so that it must be rare. Points count as
# seldom met from this share of that weight. Their mass may be this share of the error, which leaves 94% coverage.
_SELDOM, _MOST_MISSED = 0.25, 0.3


def tail_index(logs: np.ndarray) -> float:
    """Hill's (1975) estimate from the largest weights. Their variance is infinite from ½ on."""
    top = np.sort(logs)[-int(2 * math.sqrt(len(logs))) :]
    return float(np.mean(top[1:] - top[0])) if np.isfinite(top[0]) else math.inf


def probe_offsets(inverse_root: Float[Any, "size size"]) -> Float[Any, "size size*probe"]:
    """From the mode, coordinate by coordinate, in the conditional sds of a normal with this whitening matrix."""
    xp, size = array_module(), len(inverse_root)
    return ((xp.eye(size) / xp.linalg.norm(inverse_root, axis=0))[..., None] * np.sinh(PROBES)).reshape(size, -1)


@np.errstate(all="ignore")
def has_heavy_tail(estimate: Estimate, logs: np.ndarray, probes: Float[np.ndarray, "2 size*probe"]) -> bool:
    """From an estimate's log weights, and the log densities of the posterior and of the proposal at the ``probes``.

    The tail index counts in few dimensions only, since in more of them mere skewness makes it large.
    """
    heights, scores = np.reshape(probes, (2, -1, len(PROBES)))
    shares = scipy.special.softmax(heights + np.log(np.cosh(PROBES)), axis=1)
    missed = shares[heights - scores > estimate.log_evidence + np.log(_SELDOM * len(logs) ** 0.5)].sum()
    return missed > _MOST_MISSED * estimate.se or (len(heights) in NODES and tail_index(logs) >= _LIGHT_TAIL)
