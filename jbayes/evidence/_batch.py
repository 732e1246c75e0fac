"""The evidence of each data set of a batch."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._backend import Hosts, map_problems
from jbayes._core import variates
from jbayes._core.inputs import warn
from jbayes._core.precision import to_numpy, tracing
from jbayes.diagnostics import explained
from jbayes.errors import ConvergenceWarning, DataError, InitializationError, ModelError
from jbayes.evidence._estimate import Estimate
from jbayes.evidence._reduced import NOT_FINITE, Reduced, data_of, labelled, reduce
from jbayes.models import Batch, Target, Values, join, observe
from jbayes.results import Evidence, Fingerprint
from jbayes.sampling import digest

if TYPE_CHECKING:
    from jaxtyping import Array


def _whole(own: Values, reduced: Reduced) -> tuple[Array, Fingerprint | None]:
    target = observe(reduced.target, own)
    return dataclasses.replace(reduced, target=target).log_density(jnp.zeros(0), {}), data_of(target)


def _whole_each(bucket: Any, reduced: Reduced) -> tuple[Array, Fingerprint | None]:
    own, shared = (bucket.each, bucket.index.shape), (dataclasses.replace(reduced, target=bucket.shared), ())
    return map_problems(_whole, item_bytes=reduced.item_bytes, own=own, reduced=shared)


def exact_evidences(batch: Batch) -> Evidence | None:
    """All at once, if every latent variable can be integrated out."""
    reductions = [reduce(bucket.member(0), may_sum=True) for bucket in batch._buckets]
    if any(reduced.continuous or reduced.discrete for reduced in reductions):
        return None
    parts = list(map(_whole_each, batch._buckets, reductions))
    labels = labelled(reductions[0], Estimate(None, None, "exact"))
    if tracing():
        batch._only_bucket()
        return dataclasses.replace(labels, log_evidence=parts[0][0], se=jnp.zeros(len(batch)), _data=parts[0][1])
    indices, lost = [bucket.index for bucket in batch._buckets], np.isin(np.arange(len(batch)), list(batch.faults))
    logs, data = jax.tree.map(lambda *own: join(len(batch), list(zip(indices, own, strict=True)), lost), *parts)
    good, reason = logs < np.inf, NOT_FINITE.format(", ".join(labels.integrated) or "nothing")
    if not good.any():
        raise ModelError(reason)
    batch._warn_of_faults(dict.fromkeys(np.flatnonzero(~good & ~lost).tolist(), reason))
    numbers: Any = dict(log_evidence=np.where(good, logs, np.nan), se=np.where(good, 0.0, np.nan), _data=data)
    return dataclasses.replace(labels, **numbers, methods=tuple(np.where(good, "exact", None)), _reliable=good)  # type: ignore[call-overload]


def for_each(
    key: Array,
    batch: Batch,
    distributed: bool,
    one: Callable[[Array, int, Target], dict[str, Any]],
    at_once: Callable[[Hosts], dict[int, dict[str, Any]]] | None = None,
) -> dict[int, dict[str, Any]]:
    """``one(key, index, target)`` for each data set that allows it, on all cores, devices and hosts.

    The targets of a bucket have one shape, so they share their compiled programs. ``at_once`` comes first, and gives
    the results of any data sets that then need no call of their own.
    """
    if tracing():
        raise ModelError("Only an exact evidence can be traced, and this one is not. Call it outside jit and vmap.")
    hosts, bad = Hosts.of(distributed), batch.faults
    if hosts.count > 1:
        hosts.require_same({"the key": digest(jax.random.key_data(key)), "the data": digest(batch._buckets)})
    settled = at_once(hosts) if at_once else {}
    done = bad.keys() | settled.keys()
    places = [(k, b, row) for b in batch._buckets for row, k in enumerate(b.index.tolist()) if k not in done]
    results: dict[int, Any] = {}

    def task(number: int) -> dict[str, Any] | str:
        index, bucket, row = places[number]
        try:
            found = to_numpy(one(variates.fold_in(key, index), index, bucket.member(row)))
        except (DataError, ModelError, InitializationError) as error:
            return str(error)
        return found | {"_data": found["_data"] and tuple(found["_data"])}

    # The first one compiles, and fills the planner's caches, before the threads start.
    hosts.deal(task, min(len(places), 1), results.__setitem__)
    hosts.deal(lambda n: task(n + 1), len(places[1:]), lambda n, result: results.__setitem__(n + 1, result))
    by_index = dict(sorted((settled | {places[number][0]: result for number, result in results.items()}).items()))
    faults = {index: result for index, result in by_index.items() if isinstance(result, str)}
    if len(faults) == len(by_index):
        raise ModelError(faults[min(faults)])
    batch._warn_of_faults(faults)
    return {index: result for index, result in by_index.items() if index not in faults}


def stacked(count: int, results: dict[int, Any], pick: Callable[[Any], Any]) -> Any:
    """Arrays with an axis of ``count`` data sets, blank where there is no result."""

    def stack(*leaves: Any) -> np.ndarray:
        parts = [(np.array([index]), np.asarray(leaf)[None]) for index, leaf in zip(results, leaves, strict=True)]
        return join(count, parts, np.zeros(count, bool))

    return jax.tree.map(stack, *map(pick, results.values()))


def gathered(batch: Batch, results: dict[int, dict[str, Any]], what: str) -> dict[str, Any]:
    """The fields of the batch's evidence from those of its data sets. It warns of those that are not reliable."""
    log_evidence, se, data, reliable = stacked(
        len(batch), results, lambda own: (own["log_evidence"], own["se"], own["_data"], not own["reasons"])
    )
    failed = np.isin(np.arange(len(batch)), [index for index, own in results.items() if own["reasons"]])
    if reasons := explained(~failed, lambda index: results[index]["reasons"]).reasons:
        warn(" ".join([f"The {what} of {batch._describe(failed)} is not reliable.", *reasons]), ConvergenceWarning)
    methods = tuple(results[index]["method"] if index in results else None for index in range(len(batch)))
    used = ", ".join(name for name, _ in collections.Counter(filter(None, methods)).most_common())
    labels = {name: next(iter(results.values()))[name] for name in ("integrated", "optimized", "improper")}
    numbers = dict(log_evidence=log_evidence, se=se, _data=data and Fingerprint(*data), _reliable=reliable)
    return labels | numbers | dict(method=used, methods=methods, reasons=reasons)
