"""A numerical check of derived conditionals against the model's own joint density, as a guard on the proofs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._backend import jit
from jbayes._core.precision import float_dtype, tracing
from jbayes.models import USUAL_COUNT, Target, Values, central_starts, run_at, working_bytes
from jbayes.planner._analysis.nodes import Point
from jbayes.planner._updates.base import Update, summarized
from jbayes.planner._updates.draft import Draft

if TYPE_CHECKING:
    from jaxtyping import Array

# A wrong conditional is wrong almost everywhere, so a few points find it.
_POINTS = 4
# A target up to this size draws as many starts as a run does, and so shares the program that finds them.
_SMALL_BYTES = 1 << 20
# The tolerance is this power of the machine epsilon, which leaves room for rounding in long sums.
_TOLERANCE_POWER = 0.6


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
@jit(compiler_options={"xla_backend_optimization_level": 0})
def _discrepancies(updates: list[Update], target: Target, points: Values) -> Array:
    def one(old: Values, new: Values) -> Array:
        return jnp.stack([discrepancy(update, target, old, {n: new[n] for n in update.names}) for update in updates])

    return jax.lax.map(lambda pair: one(*pair), (points, jax.tree.map(lambda leaf: leaf[::-1], points))).max(0)


def failures(target: Target, updates: Sequence[Update]) -> list[Update]:
    """The updates that disagree with the joint density at a few dispersed points. Under a trace, nothing is checked."""
    if tracing() or not updates:
        return []
    count = USUAL_COUNT if working_bytes(target) <= _SMALL_BYTES else _POINTS
    # Draws of a very strong prior lie so close together that rounding would swamp their differences.
    starts = central_starts(jax.random.key(0), target, count)[0]
    points = {name: np.asarray(value)[:_POINTS] for name, value in starts.items()}
    errors = np.asarray(_discrepancies(list(summarized(updates, target)), target, points))
    tolerance = np.finfo(float_dtype()).eps ** _TOLERANCE_POWER
    return [update for update, error in zip(updates, errors, strict=True) if error > tolerance]


def drop_what_fails_the_guard(draft: Draft, target: Target) -> None:
    failed = failures(target, [block.kernel for block in draft.blocks if isinstance(block.kernel, Update)])
    for block in draft.blocks:
        if block.kernel in failed:
            why = f"the {block.update} failed a numerical check against the joint density"
            draft.drop(block, dict.fromkeys(block.names, why))
