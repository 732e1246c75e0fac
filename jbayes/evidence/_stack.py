"""The reduced densities of the data sets of a bucket, and a function of one of them mapped over many."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._backend import (
    Effort,
    jit,
    map_problems,
    map_slices,
    prefers_batch_last,
    shard_bytes,
    vmap_last,
    worker_devices,
)
from jbayes._core.memory import working_limit
from jbayes._core.platform import on_cpu
from jbayes._core.records import record
from jbayes.evidence._reduced import Reduced
from jbayes.models import Values, observe
from jbayes.planner import summarized

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

# A call should work through this many bytes, so that starting it costs little beside that.
_CALL_BYTES = 1 << 26
# So many points are evaluated together on a CPU. More would leave its cache.
_WIDEST_BLOCK = 128


@record
class Member(Reduced):
    """One data set's density in a compiled program. Many points are evaluated with their axis last, which is faster."""

    def log_densities(self, vectors: Float[Any, "n size"], states: Values | None = None) -> Any:
        return self._each(lambda vector: self.log_density(vector, {}), vectors)

    def gradients(self, vectors: Float[Array, "n size"]) -> Float[Array, "n size"]:
        return self._each(jax.grad(lambda vector: self.log_density(vector, {})), vectors)

    def _each(self, function: Callable[[Array], Array], vectors: Float[Array, "n size"]) -> Array:
        if not prefers_batch_last(width := math.gcd(len(vectors), self.batch_size, _WIDEST_BLOCK)):
            return lax.map(function, vectors, batch_size=min(len(vectors), self.batch_size))
        found = lax.map(lambda block: vmap_last(function, block), vectors.reshape(-1, width, self.size).swapaxes(1, 2))
        return jnp.moveaxis(found, -1, 1).reshape(len(vectors), *found.shape[1:-1])


class Stack(NamedTuple):
    """``reduced`` is that of any one data set, and ``each`` holds the arrays in which they differ, a row for each.

    No call takes more than ``widest`` problems.
    """

    reduced: Reduced
    each: Values
    widest: int

    def map(self, function: Callable[..., Any], evaluations: int, rows: Int[np.ndarray, " n"], *arguments: Any) -> Any:
        """``function(member, *arguments)`` for each of the ``rows``, which may repeat. The arguments lead with them.

        One problem evaluates the density about so many times. Any number of problems shares one compiled program.
        """
        budget = min(max(shard_bytes(), _CALL_BYTES), working_limit() / len(worker_devices()))
        width = int(np.clip(budget // (evaluations * self.reduced.item_bytes), 1, self.widest))

        def shard(part: slice) -> Any:
            places = np.minimum(np.arange(part.start, part.start + width), len(rows) - 1)
            own = {name: array[rows[places]] for name, array in self.each.items()}
            found = _mapped(function, width, self.reduced, own, jax.tree.map(lambda x: x[places], arguments))
            return jax.tree.map(lambda leaf: np.asarray(leaf)[: part.stop - part.start], found)

        return map_slices(shard, len(rows), width)


@jit(effort=Effort.ONE_CORE, static_argnums=(0, 1))
def _mapped(function: Callable[..., Any], width: int, reduced: Reduced, own: Values, arguments: Any) -> Any:
    # One problem fills a CPU's vectors with its points, and in a loop it waits for no other.
    batching, problems = "loop" if on_cpu() else "vmap", ((own, arguments), (width,))
    return map_problems(_of_member, function, batching=batching, problems=problems, reduced=(reduced, ()))


def _of_member(problem: tuple[Values, Any], reduced: Reduced, function: Callable[..., Any]) -> Array:
    own, arguments = problem
    target = observe(reduced.target, own)
    fields = vars(dataclasses.replace(reduced, target=target, integrals=summarized(reduced.integrals, target)))
    return function(Member(**fields), *arguments)
