"""A numerical check of derived conditionals against the model's own joint density, as a guard on the proofs."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._backend import Effort, jit
from jbayes._core import variates
from jbayes._core.precision import float_dtype, tracing
from jbayes.mcmc import choose
from jbayes.models import Target, Values, central_starts, run_at, shared_count
from jbayes.planner._analysis.graph import graph_of
from jbayes.planner._analysis.nodes import Point
from jbayes.planner._updates.base import Update, summarized
from jbayes.planner._updates.draft import Draft

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# A wrong conditional is wrong almost everywhere, so a few points find it.
_POINTS = 4
# The tolerance is this power of the machine epsilon, which leaves room for rounding in long sums.
_TOLERANCE_POWER = 0.6
_passed: weakref.WeakSet[Update] = weakref.WeakSet()


def _discrepancies_at(updates: list[Update], target: Target, old: Values, new: Values) -> Float[Array, " update"]:
    """The error in the log ratio of each block's ``new`` values to the ``old``, relative to the terms that change."""
    inputs = {**target.data, **old}
    moves = [update.reachable(Point(inputs), {name: new[name] for name in update.names}) for update in updates]
    found = jnp.stack([update.log_ratio(Point(inputs), move) for update, move in zip(updates, moves, strict=True)])

    def visit(before: Values, step: tuple[Array, Values]) -> tuple[Values, tuple[Any, Any]]:
        after = {name: log.astype(float) for name, log in run_at(target, step[1]).log_probs.items()}
        before = choose(step[0] == 0, after, before)
        changes = [(after[name] - log, jnp.abs(after[name]) + jnp.abs(log)) for name, log in before.items()]
        return before, (sum(c.sum() for c, _ in changes), sum(jnp.where(c != 0, s, 0).sum() for c, s in changes))

    # One copy of the model serves the old values and then each block's, so a term that stays the same cancels exactly.
    values = jax.tree.map(lambda *leaves: jnp.stack(leaves), dict(old), *({**old, **move} for move in moves))
    blank: Values = {name: jnp.zeros(term.log_prob.shape) for name, term in graph_of(target).terms.items()}
    expected, size = (sums[1:] for sums in jax.lax.scan(visit, blank, (jnp.arange(1 + len(moves)), values))[1])
    error = jnp.abs(found - expected) / (1 + size)
    return jnp.where(jnp.isfinite(expected), jnp.where(jnp.isnan(error), jnp.inf, error), 0)


@jit(effort=Effort.ONCE)
def _discrepancies(updates: list[Update], target: Target, points: Values) -> Array:
    pairs = points, jax.tree.map(lambda leaf: leaf[::-1], points)
    return jax.lax.map(lambda pair: _discrepancies_at(updates, target, *pair), pairs).max(0)


def failures(target: Target, updates: Sequence[Update]) -> list[Update]:
    """The updates that disagree with the joint density at a few dispersed points. Under a trace, nothing is checked.

    An update that has passed once is not checked again, unless other data may make it round badly.
    """
    updates = [update for update in updates if update not in _passed]
    if tracing() or not updates:
        return []
    # Draws of a very strong prior lie so close together that rounding would swamp their differences.
    starts = central_starts(variates.as_key(np.zeros(2, np.uint32)), target, shared_count(target, _POINTS))[0]
    points = {name: np.asarray(value)[:_POINTS] for name, value in starts.items()}
    errors = np.asarray(_discrepancies(list(summarized(updates, target)), target, points))
    tolerance = np.finfo(float_dtype()).eps ** _TOLERANCE_POWER
    failed = [update for update, error in zip(updates, errors, strict=True) if error > tolerance]
    _passed.update(update for update in updates if not (update in failed or update.may_round_badly))
    return failed


def drop_what_fails_the_guard(draft: Draft, target: Target) -> None:
    failed = failures(target, [block.kernel for block in draft.blocks if isinstance(block.kernel, Update)])
    for block in draft.blocks:
        if block.kernel in failed:
            why = f"the {block.update} failed a numerical check against the joint density"
            draft.drop(block, dict.fromkeys(block.names, why))
