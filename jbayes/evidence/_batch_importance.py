"""Importance sampling about the one mode of each of many data sets, in programs that are mapped over them.

The search for modes and the checks are those of a single target. A data set that fails a check gets no result here.
On small models this is some ten times as fast as a call for each data set.
"""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._backend import Hosts
from jbayes._core import variates
from jbayes._core.memory import memory_limit
from jbayes._core.precision import float_dtype
from jbayes._solve.newton import Mode
from jbayes.evidence._batch_proposals import (
    PAIRS,
    REFIT_ROUNDS,
    Bent,
    along_lines,
    by_gradients,
    by_moments,
    draw_pairs,
)
from jbayes.evidence._estimate import Estimate
from jbayes.evidence._importance import MOST_ROUNDS, ROUND, count_rounds, from_weights
from jbayes.evidence._modes import MODEST, candidates, count_candidates, modes_at, smoothness_fault, starts_among
from jbayes.evidence._quadrature import NODES
from jbayes.evidence._reduced import Reduced, data_of, labelled, nearest_mode, reduce
from jbayes.evidence._stack import Member, Stack
from jbayes.evidence._tails import LINES, PROBES, has_heavy_tail, may_have_tail
from jbayes.models import Batch, without_leaves
from jbayes.planner import is_log_concave

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

# A bucket of fewer data sets does not repay compiling these programs beside those that its failures would need.
_FEWEST = 16
# So many data sets are worked on together, if memory allows. Each holds at most so many bytes of weights and searches.
_GROUP, _DATA_SET_BYTES = 128, 16 * MOST_ROUNDS * ROUND
# Newton's method costs about so many evaluations for each dimension.
_NEWTON_EVALUATIONS = 16
# A proposal is judged by so many rounds, and refitted if it would need more than that.
_FIRST_ROUNDS, _WORTH_REFITTING = 2, 3 * REFIT_ROUNDS
# An estimate that is so many nats for each dimension below Laplace's may come from a proposal that has left the mode.
# Far enough away, rounding makes the weights all equal, so that they pass every other check.
_SHORTFALL = 1.0
# A single target splits its key in a few. These streams lie beyond those, so the two routes share no draws.
_SEARCH_STREAM, _FIT_STREAM, _REFIT_STREAM, _DRAW_STREAM = range(1 << 16, (1 << 16) + 4)


def about_modes(key: Array, batch: Batch, method: str | None, tolerance: float, hosts: Hosts) -> dict[int, Any]:
    """The fields of the evidence, by index, of each data set that has one mode and passes the checks.

    One that may have a heavy tail has None. It must not get importance sampling again, which could miss the tail.
    """
    results: dict[int, Any] = {}
    if method in (None, "importance", "laplace"):
        for bucket in batch._buckets:
            if len(bucket.index) >= _FEWEST:
                results |= _of_bucket(key, bucket, list(batch.faults), method, tolerance, hosts)
    return results


def _suits(reduced: Reduced) -> bool:
    """A solver is left out, as one slow solution would hold up the others."""
    mappable = all(reduced.graph.variables[name].unconstrained_size is not None for name in reduced.continuous)
    return mappable and 0 < reduced.size <= MODEST and not smoothness_fault(reduced) and not reduced.solved


def _of_bucket(
    key: Array, bucket: Any, bad: list[int], method: str | None, tolerance: float, hosts: Hosts
) -> dict[int, Any]:
    target, leaves = without_leaves(bucket.member(0), ())
    if not _suits(reduced := reduce(target, may_sum=method is None)):
        return {}
    size = min(hosts.gather(int(np.clip(memory_limit() // _DATA_SET_BYTES, 1, _GROUP))))
    stack, good = Stack(reduced, bucket.each, min(size, len(bucket.index))), np.flatnonzero(~np.isin(bucket.index, bad))
    keys = np.asarray(jax.random.key_data(variates.fold_in(key, bucket.index)))
    labels = vars(labelled(reduced, Estimate(None, None, ""))) | {"integrated": (*reduced.integrated, *leaves)}
    results: dict[int, Any] = {}

    def group(number: int) -> list[tuple[int, Any]]:
        rows = good[number * size : (number + 1) * size]
        found, data = _estimates(stack, keys, rows, method, tolerance), stack.map(_data, 1, rows)
        prints = {row: data and tuple(part[place] for part in data) for place, row in enumerate(rows.tolist())}
        return [(int(bucket.index[row]), own and own._asdict() | {"_data": prints[row]}) for row, own in found.items()]

    hosts.deal(group, -(-len(good) // size), lambda _, pairs: results.update(pairs), alone=True)
    return {index: own and labels | own for index, own in results.items()}


def _estimates(
    stack: Stack, keys: np.ndarray, rows: Int[np.ndarray, " n"], method: str | None, tolerance: float
) -> dict[int, Estimate | None]:
    """By row, for those that can be trusted, and None for those that may have a heavy tail."""
    modes = _sole_modes(stack, keys, rows)
    if method == "laplace" or not modes:
        return {row: Estimate(mode.log_mass, np.float64(np.nan), "laplace") for row, mode in modes.items()}
    rows, size = np.array(list(modes)), stack.reduced.size
    peaks = _stacked(list(modes.values()))
    proposals = stack.map(_fitted, _NEWTON_EVALUATIONS * size, rows, keys[rows], peaks)
    # Quadrature reaches a tolerance that the most draws do not.
    most = MOST_ROUNDS - (method is None and size in NODES)
    weights = _draw(stack, keys[rows], rows, proposals, tolerance, most)
    guarded = (method is None or stack.reduced.may_round) and may_have_tail(stack.reduced)
    probes = stack.map(along_lines, LINES * len(PROBES) * size, rows, proposals, peaks) if guarded else None
    found: dict[int, Estimate | None] = {}
    for place, (row, own) in enumerate(zip(modes, weights, strict=True)):
        if probes is not None and (has_heavy_tail(own.estimate, own.logs, probes[place]) or not own.is_sound()):
            found[row] = None
        elif own.count_rounds(tolerance) <= most and own.is_sound(modes[row].log_mass - _SHORTFALL * size):
            found[row] = own.estimate
    return found


class _Weights(NamedTuple):
    """The log of the mean weight of each antithetic pair, its control variate, and the estimate from them."""

    logs: Float[np.ndarray, " pair"]
    control: Float[np.ndarray, " pair"]
    estimate: Estimate

    @classmethod
    def of(cls, logs: np.ndarray, control: np.ndarray) -> _Weights:
        """The mean of w - β (c - 1), where β is the slope of the weights w on the control c (Owen and Zhou, 2000).

        That takes out the variance which the proposal's heavy part adds where the posterior has no use for it. What
        is left can be so small that a part which n pairs have not met matters. That adds 1/n to the error.
        """
        with np.errstate(all="ignore"):
            weights, centered = np.exp(logs - (top := logs.max()), dtype=float), control - control.mean(dtype=float)
            adjusted = weights - np.mean(weights * centered) / np.mean(centered**2) * (control - 1)
            se = np.hypot(adjusted.std(ddof=2) / adjusted.mean() / np.sqrt(len(logs)), 1 / len(logs))
            return cls(logs, control, Estimate(top + np.log(adjusted.mean()), se, "importance"))

    def count_rounds(self, tolerance: float) -> int:
        """How many reach a standard error of ``tolerance``. More draws would not mend weights that are very uneven."""
        if not np.isfinite(self.estimate.log_evidence):
            return 0
        return count_rounds(1 / (1 + len(self.logs) * self.estimate.se**2), tolerance, margin=ROUND / PAIRS)

    def is_sound(self, least: float = -np.inf) -> bool:
        """Whether they pass a single target's checks, and give a log evidence above ``least``."""
        return self.estimate.log_evidence > least and not from_weights(self.logs).reasons


def _draw(
    stack: Stack, keys: np.ndarray, rows: Int[np.ndarray, " n"], proposals: Bent, tolerance: float, most: int
) -> list[_Weights]:
    """Each data set's weights, enough to reach the tolerance. One that needs over ``most`` rounds stops short.

    A proposal that starts slowly or fails a check is refitted once, in place, and its rounds so far are discarded.
    """
    found: dict[int, _Weights] = {}
    made, needed = np.zeros((2, len(rows)), int)

    def extend(counts: np.ndarray) -> None:
        """Adds so many rounds to each, and updates the number that each needs in all."""
        places, offsets = np.nonzero(np.arange(MOST_ROUNDS) < counts[:, None])
        own = jax.tree.map(lambda x: x[places], (keys, proposals))
        new = stack.map(_log_weights, ROUND, rows[places], *own, made[places] + offsets)
        for place, *parts in zip(range(len(rows)), *(_cut(field, counts) for field in new), strict=True):
            if counts[place]:
                old = found[place][:2] if place in found else (part[:0] for part in parts)
                found[place] = _Weights.of(*map(np.append, old, parts))
                made[place], needed[place] = made[place] + counts[place], found[place].count_rounds(tolerance)

    more, refitted = np.full(len(rows), _FIRST_ROUNDS), np.zeros(len(rows), bool)
    while more.any():
        extend(more)
        have = np.array([len(found[place].logs) // PAIRS for place in range(len(rows))])
        # One large weight can make the need look far greater than it is, so the draws at most double at a time.
        judged, more = (more > 0) & ~refitted, np.clip(needed - have, 0, have) * (needed <= most)
        slow = (made == _FIRST_ROUNDS) & (needed > _WORTH_REFITTING)
        if poor := [place for place in found if judged[place] and (slow[place] or not found[place].is_sound())]:
            own = jax.tree.map(operator.itemgetter(poor), (keys, proposals))
            for field, new in zip(proposals, stack.map(_refitted, REFIT_ROUNDS * ROUND, rows[poor], *own), strict=True):
                field[poor] = new
            found = {place: own for place, own in found.items() if place not in poor}
            more[poor], refitted[poor] = _FIRST_ROUNDS, True
    return [found[place] for place in range(len(rows))]


def _sole_modes(stack: Stack, keys: np.ndarray, rows: Int[np.ndarray, " n"]) -> dict[int, Mode]:
    """By row, for those that are proved to have one mode, or in which a search finds one and suggests no other."""
    reduced = stack.reduced
    if proved := is_log_concave(reduced.graph):
        starts = [np.zeros((1, reduced.size), float_dtype())] * len(rows)
    else:
        starts = list(map(starts_among, *stack.map(_candidates, count_candidates(reduced), rows, keys[rows])))
    if not (counts := np.array([len(own) for own in starts])).any():
        return {}
    ends = stack.map(nearest_mode, _NEWTON_EVALUATIONS * reduced.size, rows.repeat(counts), np.concatenate(starts))
    searches = map(Mode, *(_cut(field, counts) for field in ends))
    found = {row: modes_at(own) for row, own in zip(rows.tolist(), searches, strict=True) if len(own.found)}
    return {row: modes[0] for row, (modes, complete) in found.items() if len(modes) == 1 and (complete or proved)}


def _cut(array: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
    return np.split(array, np.cumsum(counts)[:-1])


def _stacked(modes: list[Mode]) -> Mode:
    return Mode(*map(np.stack, zip(*modes, strict=True)))


def _stream(words: Array, number: int) -> Array:
    return variates.fold_in(variates.as_key(words), number)


def _data(reduced: Reduced) -> Any:
    return data_of(reduced.target)


def _candidates(reduced: Reduced, words: Array) -> tuple[Any, Any]:
    points = candidates(_stream(words, _SEARCH_STREAM), reduced)
    return points, reduced.log_densities(points)


def _fitted(member: Member, words: Array, mode: Mode) -> Bent:
    return by_gradients(_stream(words, _FIT_STREAM), member, mode)


def _refitted(member: Member, words: Array, proposal: Bent) -> Bent:
    return by_moments(_stream(words, _REFIT_STREAM), member, proposal)


def _log_weights(member: Member, words: Array, proposal: Bent, number: Array) -> tuple[Array, Array]:
    logs, control = draw_pairs(variates.fold_in(_stream(words, _DRAW_STREAM), number), member, proposal)[1]
    return jnp.logaddexp(*logs) - math.log(2), control
