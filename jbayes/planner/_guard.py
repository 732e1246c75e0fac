"""A numerical check of derived conditionals against the model's own joint density, as a guard on the proofs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._backend import jit
from jbayes._core.precision import float_dtype
from jbayes.models import USUAL_COUNT, Target, Values, central_starts, run_at, working_bytes
from jbayes.planner._analysis.nodes import Point
from jbayes.planner._updates.base import Block, Update

if TYPE_CHECKING:
    from jaxtyping import Array

_POINTS, _SMALL_BYTES = 4, 1 << 20


def discrepancy(update: Update, target: Target, old: Values, new: Values) -> Array:
    """The error in the log ratio of a block's ``new`` values to the ``old``, relative to the terms that change."""
    point = Point({**target.data, **old})
    new = update.reachable(point, new)
    before, after = (run_at(target, values).log_probs for values in (old, {**old, **new}))
    changes = [(after[name] - log, jnp.abs(after[name]) + jnp.abs(log)) for name, log in before.items()]
    expected = sum(change.sum() for change, _ in changes)
    size = sum(jnp.where(change != 0, size, 0).sum() for change, size in changes)
    error = jnp.abs(update.log_ratio(point, new) - expected) / (1 + size)
    return jnp.where(jnp.isfinite(expected), jnp.where(jnp.isnan(error), jnp.inf, error), 0)


# It runs once, so it is not worth optimising.
@jit(static_argnums=0, compiler_options={"xla_backend_optimization_level": 0})
def _discrepancies(names: tuple[tuple[str, ...], ...], updates: list[Update], target: Target, points: Values) -> Array:
    def one(old: Values, new: Values) -> Array:
        blocks = zip(updates, names, strict=True)
        return jnp.stack([discrepancy(update, target, old, {n: new[n] for n in own}) for update, own in blocks])

    return jax.lax.map(lambda pair: one(*pair), (points, jax.tree.map(lambda leaf: leaf[::-1], points))).max(0)


def failures(target: Target, blocks: Sequence[Block], updates: Sequence[Update]) -> list[Block]:
    """The blocks whose prepared ``updates`` disagree with the joint density, at a few dispersed points."""
    count = USUAL_COUNT if working_bytes(target) <= _SMALL_BYTES else _POINTS
    # Draws of a very strong prior lie so close together that rounding would swamp their differences.
    starts = central_starts(jax.random.key(0), target, count)[0]
    points = {name: np.asarray(value)[:_POINTS] for name, value in starts.items()}
    errors = np.asarray(_discrepancies(tuple(block.names for block in blocks), list(updates), target, points))
    return [block for block, error in zip(blocks, errors, strict=True) if error > np.finfo(float_dtype()).eps ** 0.6]
