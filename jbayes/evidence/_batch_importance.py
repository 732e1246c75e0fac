"""Importance sampling about the one mode of each of many data sets, in programs that are mapped over them.

The search for modes and the checks are those of a single target. A data set that fails a check gets no result here.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jbayes._backend import Hosts
from jbayes._core import variates
from jbayes._core.memory import memory_limit
from jbayes._core.precision import float_dtype
from jbayes._solve.newton import Mode, find_mode
from jbayes.evidence._estimate import Estimate, efficiency
from jbayes.evidence._importance import MOST_ROUNDS, ROUND, Proposal, count_rounds, from_weights, one_round, tail_index
from jbayes.evidence._modes import MODEST, candidates, count_candidates, modes_at, smoothness_fault, starts_among
from jbayes.evidence._proposals import REFIT_ROUNDS, by_gradients, by_moments
from jbayes.evidence._quadrature import NODES
from jbayes.evidence._reduced import Reduced, data_of, labelled, reduce
from jbayes.evidence._stack import Stack
from jbayes.models import Batch, without_leaves
from jbayes.planner import is_log_concave

if TYPE_CHECKING:
    from jaxtyping import Array, Int

# A bucket of fewer data sets does not repay compiling these programs beside those that its failures would need.
_FEWEST = 16
# So many data sets are worked on together, if memory allows. Each holds at most so many bytes of weights and searches.
_GROUP, _DATA_SET_BYTES = 128, 16 * MOST_ROUNDS * ROUND
# Newton's method costs about so many evaluations for each dimension.
_NEWTON_EVALUATIONS = 16
# A proposal is judged by so many rounds, and refitted if it would need more than that.
_FIRST_ROUNDS, _WORTH_REFITTING = 2, 3 * REFIT_ROUNDS
# Below this tail index, weights have a fifth moment, so that their standard error is itself well estimated.
_LIGHT_TAIL = 0.2
# A single target splits its key in a few. These streams lie beyond those, so the two routes share no draws.
_SEARCH_STREAM, _FIT_STREAM, _REFIT_STREAM, _DRAW_STREAM = range(1 << 16, (1 << 16) + 4)


def about_modes(key: Array, batch: Batch, method: str | None, tolerance: float, hosts: Hosts) -> dict[int, Any]:
    """The fields of the evidence, by index, of each data set that has one mode and passes the checks."""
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

    def group(number: int) -> list[tuple[int, dict[str, Any]]]:
        rows = good[number * size : (number + 1) * size]
        found, data = _estimates(stack, keys, rows, method, tolerance), stack.map(_data, 1, rows)
        return [
            (int(bucket.index[row]), found[row]._asdict() | {"_data": data and tuple(part[place] for part in data)})
            for place, row in enumerate(rows.tolist())
            if row in found
        ]

    hosts.deal(group, -(-len(good) // size), lambda _, pairs: results.update(pairs), alone=True)
    return {index: labels | own for index, own in results.items()}


def _estimates(
    stack: Stack, keys: np.ndarray, rows: Int[np.ndarray, " n"], method: str | None, tolerance: float
) -> dict[int, Estimate]:
    """By row, for those that can be trusted."""
    modes = _sole_modes(stack, keys, rows)
    if method == "laplace" or not modes:
        return {row: Estimate(mode.log_mass, np.float64(np.nan), "laplace") for row, mode in modes.items()}
    rows, size = np.array(list(modes)), stack.reduced.size
    proposals = stack.map(_fitted, _NEWTON_EVALUATIONS * size, rows, keys[rows], _stacked(list(modes.values())))
    # Quadrature reaches a tolerance that the most draws do not, and the far end of a heavy tail.
    few = method is None and size in NODES
    heaviest = _LIGHT_TAIL if few and not is_log_concave(stack.reduced.graph) else np.inf
    weights = _draw(stack, keys[rows], rows, proposals, tolerance, MOST_ROUNDS - few)
    kept = {row: logs for row, logs in zip(modes, weights, strict=True) if len(logs) and tail_index(logs) < heaviest}
    return {row: found for row, logs in kept.items() if not (found := from_weights(logs)).reasons}


def _draw(
    stack: Stack, keys: np.ndarray, rows: Int[np.ndarray, " n"], proposals: Proposal, tolerance: float, most: int
) -> list[np.ndarray]:
    """Each data set's log weights, enough to reach the tolerance. One that needs over ``most`` rounds has none.

    A proposal whose first rounds are poor is refitted, and those rounds are discarded.
    """
    logs, made = [np.zeros(0)] * len(rows), np.zeros(len(rows), int)

    def extend(counts: np.ndarray) -> np.ndarray:
        """Adds so many rounds to each, and gives the number that each then needs in all."""
        places, offsets = np.nonzero(np.arange(MOST_ROUNDS) < counts[:, None])
        own = jax.tree.map(lambda x: x[places], (keys, proposals))
        new = stack.map(_log_weights, ROUND, rows[places], *own, made[places] + offsets)
        for place, part in enumerate(_cut(new, counts)):
            logs[place], made[place] = np.append(logs[place], part), made[place] + len(part)
        return np.array([count_rounds(efficiency(own), tolerance, margin=1) for own in logs])

    needed = extend(np.full(len(rows), _FIRST_ROUNDS))
    if (poor := (needed > _WORTH_REFITTING) | [bool(from_weights(own).reasons) for own in logs]).any():
        own = jax.tree.map(lambda x: x[poor], (keys, proposals))
        proposals.center[poor], proposals.root[poor] = stack.map(_refitted, REFIT_ROUNDS * ROUND, rows[poor], *own)
        logs = [own[:0] if flag else own for own, flag in zip(logs, poor, strict=True)]
        needed = extend(_FIRST_ROUNDS * poor)
    # One large weight can make the need look far greater than it is, so the draws at most double at a time.
    have = np.array([len(own) // ROUND for own in logs])
    while (more := np.clip(needed - have, 0, have) * (needed <= most)).any():
        needed, have = extend(more), have + more
    return [own if count <= most else own[:0] for own, count in zip(logs, needed, strict=True)]


def _sole_modes(stack: Stack, keys: np.ndarray, rows: Int[np.ndarray, " n"]) -> dict[int, Mode]:
    """By row, for those that are proved to have one mode, or in which a search finds one and suggests no other."""
    reduced = stack.reduced
    if proved := is_log_concave(reduced.graph):
        starts = [np.zeros((1, reduced.size), float_dtype())] * len(rows)
    else:
        starts = list(map(starts_among, *stack.map(_candidates, count_candidates(reduced), rows, keys[rows])))
    if not (counts := np.array([len(own) for own in starts])).any():
        return {}
    ends = stack.map(_mode_from, _NEWTON_EVALUATIONS * reduced.size, rows.repeat(counts), np.concatenate(starts))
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


def _mode_from(reduced: Reduced, start: Array) -> Mode:
    return find_mode(lambda vector: reduced.log_density(vector, {}), start)


def _fitted(reduced: Reduced, words: Array, mode: Mode) -> Proposal:
    return by_gradients(_stream(words, _FIT_STREAM), reduced, Proposal.at(mode))


def _refitted(reduced: Reduced, words: Array, proposal: Proposal) -> Proposal:
    return by_moments(_stream(words, _REFIT_STREAM), reduced, proposal)


def _log_weights(reduced: Reduced, words: Array, proposal: Proposal, number: Array) -> Array:
    return one_round(_stream(words, _DRAW_STREAM), reduced, proposal, number)[1]
