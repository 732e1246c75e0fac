"""Posterior draws for the estimators that need them: the user's, once checked, or else new ones."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes import diagnostics
from jbayes._core.inputs import require_finite
from jbayes.diagnostics import mean_direction, unwrap
from jbayes.errors import DataError
from jbayes.evidence._reduced import Reduced
from jbayes.models import Values, latent_arrays, leading_shape, observe
from jbayes.sampling import Draws, sample_quietly

if TYPE_CHECKING:
    from jaxtyping import Array

# Fewer posterior draws than this cannot fit a proposal, and more than that are thinned.
_LEAST_DRAWS, _MOST_DRAWS = 256, 65_536


def posterior_draws(key: Array, reduced: Reduced) -> Draws:
    return sample_quietly(key, observe(reduced.target, reduced.held))


def thinned(draws: Values, names: Collection[str], most: int) -> tuple[dict[str, Any], tuple[int, int]]:
    """At most about so many draws along one leading axis, and the (chain, draw) shape that they came from."""
    chains, length = draws[next(iter(names))].shape[:2]
    kept = {name: draws[name][:, :: -(-chains * length // most)] for name in names}
    shape = next(iter(kept.values())).shape[:2]
    return {name: value.reshape(-1, *value.shape[2:]) for name, value in kept.items()}, shape


def checked_draws(reduced: Reduced, draws: Any, names: Collection[str]) -> tuple[dict[str, Any], tuple[int, int]]:
    """The draws of these variables, :func:`thinned`."""
    # A Draws would compute each derived quantity on being read.
    stored = draws._stored if isinstance(draws, Draws) else draws
    arrays = latent_arrays(observe(reduced.target, reduced.held), stored, "draws", partial=True)
    if missing := [name for name in names if name not in arrays]:
        raise DataError(f"draws lacks {', '.join(missing)}. Give every latent variable.")
    if len(shape := leading_shape(reduced.target, arrays)) != 2 or math.prod(shape) < _LEAST_DRAWS:
        raise DataError(f"draws must lead with (chain, draw) and hold {_LEAST_DRAWS} or more, not {shape}.")
    for name, value in arrays.items():
        require_finite(name, value)
    return thinned(arrays, names, _MOST_DRAWS)


def require_inside(vectors: np.ndarray) -> None:
    if not np.isfinite(vectors).all():
        raise DataError("Some draws lie outside the support or on its edge. Pass draws of this target.")


def faults(draws: Any, vectors: np.ndarray) -> tuple[str, ...]:
    verdict = draws.convergence if isinstance(draws, Draws) else diagnostics.check({"draws": vectors})
    return () if verdict.converged else ("The chains have not converged.", *verdict.reasons)


def posterior_vectors(key: Array, reduced: Reduced, draws: Any) -> tuple[np.ndarray, Reduced, tuple[str, ...]]:
    """Draws as (chain, draw, size), the density with each angle's turn centred on them, and what is wrong with them."""
    if draws is None:
        draws = posterior_draws(key, reduced)
    values, shape = checked_draws(reduced, draws, reduced.continuous)
    vectors, angles = reduced.locate_all(values)[0].reshape(*shape, -1), reduced.angles
    require_inside(vectors)
    center = np.where(angles, mean_direction(vectors), 0)
    vectors = np.where(angles, unwrap(vectors, center), vectors)
    return vectors, dataclasses.replace(reduced, center=center.astype(vectors.dtype)), faults(draws, vectors)
