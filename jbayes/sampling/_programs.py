"""The compiled parts of a run: its start, a chunk of steps, and the end of an adaptation window.

Each is written for one shard: some chains of each of some data sets. A step's key depends on the shard and the step's
number alone, so how a run is cut into chunks changes no draw.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._backend import in_blocks, jit, prefers_batch_last, vmap_last
from jbayes._core import variates
from jbayes.mcmc import Info, Kernel, Targets
from jbayes.models import Target, Values, evaluate, observe

if TYPE_CHECKING:
    from jaxtyping import Array

T = TypeVar("T")

# As in Stan, each adaptation window is longer than the last. Many chains learn from few steps, so the first is short.
_FIRST_WINDOW, _WINDOW_GROWTH = 5.0, 1.25


@dataclasses.dataclass(frozen=True)
class Lengths:
    num_warmup: int
    num_draws: int
    thin: int

    @property
    def total(self) -> int:
        return self.num_warmup + self.num_draws * self.thin

    @property
    def windows(self) -> list[int]:
        """The adaptation windows. They fill four fifths of warm-up.

        In the last fifth the tuning is frozen, so that the chains forget that it ever changed.
        """
        left, length, windows = self.num_warmup * 4 // 5, _FIRST_WINDOW, []
        while left > 0:
            windows.append(int(length) if left > 2 * length else left)
            left, length = left - windows[-1], _WINDOW_GROWTH * length
        return windows


class Shard(NamedTuple):
    """What a shard's chains run on: a ``target``, and the data of ``each`` data set unless it is the only one.

    With ``each``, the kernel's arrays have an axis of data sets too. Only the first ``live`` of them are wanted.
    """

    kernel: Any
    target: Target
    each: Values | None = None
    live: Any = None

    def map(self, function: Callable[..., T], *mapped: Any, last: bool = False) -> T:
        """``function(kernel, target, *mapped)``, for each data set if there are several. Their axis may be ``last``."""
        if self.each is None:
            return function(self.kernel, self.target, *mapped)

        def one(kernel: Kernel, own: Values, *rest: Any) -> T:
            return function(kernel, observe(self.target, own), *rest)

        arguments: Any = self.kernel, self.each, *mapped
        return vmap_last(one, *arguments) if last else jax.vmap(one)(*arguments)

    def apply(self, function: Callable[..., T], *mapped: Any, axes: Any = 0) -> T:
        """``function(shard, *mapped)``, for arrays that lead with data sets. The results have theirs on ``axes``.

        A lone data set loses that axis meanwhile: under ``vmap`` it would take both ways of every branch.
        """
        if self.each is None:
            results = function(self, *jax.tree.map(lambda leaf: leaf[0], mapped))
            return jax.tree.map(jnp.expand_dims, results, jax.tree.broadcast(axes, results))

        def block(kernel: Kernel, each: Values, *rest: Any) -> T:
            return function(Shard(kernel, self.target, each), *rest)

        return in_blocks(block, self.live, self.kernel, self.each, *mapped, axes=axes)


class Totals(NamedTuple):
    """For each chain, sums over the steps after warm-up."""

    steps: Any
    accepted: Any
    undefined: Any
    divergent: Any


class Carry(NamedTuple):
    """All that chains need to go on, but for the number of their next step. ``key`` holds a key's two words."""

    key: Array
    states: Any
    tuning: Any
    statistics: Any = None
    totals: Any = None


class Chunk(NamedTuple):
    """``count`` times ``thin`` steps from the number ``first`` on. They add to the totals if ``kept`` is 1."""

    first: Any
    count: Any
    thin: Any
    adapt_until: Any
    kept: Any


def _zeros_like(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), tree)


def _strong(tree: T) -> T:
    """A leaf that is weakly typed in some calls of a program and not in others would compile it twice."""
    return jax.tree.map(lambda leaf: lax.convert_element_type(leaf, leaf.dtype), tree)


def _move(tree: T, source: int, destination: int) -> T:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, source, destination), tree)


def step(kernel: Kernel, target: Target, carry: Carry, number: Any) -> tuple[Carry, Info]:
    """One transition of the chains of one data set."""
    states, info = _step_all(kernel, target, carry.key, jnp.asarray(number, np.uint32), carry.states, carry.tuning)
    return carry._replace(states=states), info


@jax.jit
def _step_all(kernel: Kernel, target: Target, key: Array, number: Array, states: Any, tuning: Any) -> tuple[Any, Info]:
    """Under ``jit`` it is traced once, for all the programs that hold it or need its shapes."""
    states, info = kernel.step_all(variates.fold_in(variates.as_key(key), number), Targets(target), states, tuning)
    return _strong(states), jax.tree.map(lambda leaf: jnp.asarray(leaf, float), info)


def _init(kernel: Kernel, target: Target, key: Array, starts: Values, first: Values | None) -> Carry:
    """All shards of a data set tune from the same ``first`` start, so that their statistics add up."""
    states = _strong(Targets(target).map(kernel.init, _move(starts, 0, -1)))
    count = len(jax.tree.leaves(starts)[0])
    state = jax.tree.map(lambda leaf: leaf[..., 0], states) if first is None else kernel.init(target, first)
    tuning = _strong(kernel.adaptation.init(target, state, count))
    carry = Carry(jax.random.key_data(key), states, tuning, None, Totals(*jnp.zeros((4, count))))
    statistics = jax.eval_shape(
        lambda: kernel.adaptation.update(tuning, states, step(kernel, target, carry, 0)[1], jnp.zeros(()))[1]
    )
    return carry._replace(statistics=_zeros_like(statistics))


def _advance(
    shard: Shard, carry: Carry, chunk: Chunk, rows: int, derived: tuple[str, ...] = (), last: bool = False
) -> tuple[Carry, Values]:
    """Record every ``thin``-th step's latent and ``derived`` values, in the first ``count`` of ``rows`` rows."""
    first, count, thin, adapt_until, kept = chunk
    each = functools.partial(shard.map, last=last)
    take_step = jax.jit(lambda carry, number: each(functools.partial(step, number=number), carry))

    @jax.jit
    def record(states: Any) -> Values:
        found = each(lambda kernel, target, own: jax.vmap(functools.partial(values, kernel, target), -1)(own), states)
        return found if last or shard.each is None else _move(found, 0, -1)

    def values(kernel: Kernel, target: Target, state: Any) -> Values:
        latent = kernel.values(target, state)
        return {**latent, **(evaluate.derived(target, latent, derived) if derived else {})}

    def summed_step(number: Array, state: tuple[Carry, Info]) -> tuple[Carry, Info]:
        carry, info = take_step(state[0], number)
        return carry, jax.tree.map(jnp.add, state[1], info)

    def row(index: Array, state: tuple[Carry, Values]) -> tuple[Carry, Values]:
        steps = first + (index + 1) * thin
        carry, sums = lax.fori_loop(steps - thin, steps, summed_step, (state[0], blank))

        def adapt(kernel: Kernel, target: Target, carry: Carry, sums: Info) -> tuple[Any, Any]:
            info, progress = jax.tree.map(lambda leaf: leaf / thin, sums), steps.astype(float) / adapt_until
            tuning, statistics = kernel.adaptation.update(carry.tuning, carry.states, info, progress)
            return tuning, jax.tree.map(jnp.add, carry.statistics, statistics)

        def add(kernel: Kernel, target: Target, totals: Totals, sums: Info) -> Totals:
            added = Totals(thin, sums.accepted, sums.undefined, sums.divergent)
            return jax.tree.map(lambda total, part: total + kept * part, totals, added)

        tuning, statistics = lax.cond(
            steps <= adapt_until, lambda: each(adapt, carry, sums), lambda: (carry.tuning, carry.statistics)
        )
        carry = carry._replace(tuning=tuning, statistics=statistics, totals=each(add, carry.totals, sums))
        return carry, jax.tree.map(
            lambda old, new: lax.dynamic_update_index_in_dim(old, new, index, 1), state[1], record(carry.states)
        )

    def buffer(leaf: Any) -> Array:
        return jnp.zeros((leaf.shape[0], rows, *leaf.shape[1:]), leaf.dtype)

    blank = _zeros_like(take_step.eval_shape(carry, first)[1])
    return lax.fori_loop(0, count, row, (carry, jax.tree.map(buffer, record.eval_shape(carry.states))))


def _retune(kernel: Kernel, target: Target, carry: Carry, pooled: Any, last: Array) -> Carry:
    statistics = carry.statistics if pooled is None else pooled
    tuning = kernel.adaptation.retune(carry.tuning, statistics, last)
    return carry._replace(tuning=_strong(tuning), statistics=_zeros_like(statistics))


# The three programs of an eager run, in the form of ``_backend.Program``. ``common`` holds what all shards
# share of a ``Shard``, and ``own`` holds its other fields by name.


def init(_: None, common: tuple[Shard, Array], own: tuple[dict[str, Any], Any]) -> tuple[Carry, None]:
    """Each data set has its starts, and two numbers that make its key: those of its attempt and of its shard."""
    (shared, key), (fields, inputs) = common, own

    def one(kernel: Kernel, target: Target, numbers: Array, starts: Values, first: Values | None) -> Carry:
        return _init(kernel, target, variates.fold_in(variates.fold_in(key, numbers[0]), numbers[1]), starts, first)

    return shared._replace(**fields).apply(lambda shard, *mapped: shard.map(one, *mapped), *inputs), None


def advance(
    carry: Carry, common: tuple[Shard, Chunk], own: dict[str, Any], rows: int, derived: tuple[str, ...]
) -> tuple[Carry, Values]:
    """The draws are shaped (chain, row, ..., data set), since the host has to copy them anyway."""
    shared, chunk = common

    def block(shard: Shard, carry: Carry) -> tuple[Carry, Values]:
        if shard.each is None or not prefers_batch_last(len(carry.key)):
            return _advance(shard, carry, chunk, rows, derived)
        kernel, each, carry = _move((shard.kernel, shard.each, carry), 0, -1)
        carry, draws = _advance(Shard(kernel, shard.target, each), carry, chunk, rows, derived, last=True)
        return _move(carry, -1, 0), draws

    return shared._replace(**own).apply(block, carry, axes=(0, -1))


def retune(carry: Carry, common: tuple[Shard, Array], own: tuple[dict[str, Any], Any]) -> tuple[Carry, None]:
    """From the statistics pooled over a data set's shards, or None for its own. It is told of the last window."""
    (shared, last), (fields, pooled) = common, own
    one = functools.partial(_retune, last=last)
    return shared._replace(**fields).apply(lambda shard, *mapped: shard.map(one, *mapped), carry, pooled), None


# The same steps under a caller's trace, where loops take the place of the host.


@jit(static_argnums=4)
def warm_up(key: Array, kernel: Kernel, target: Target, starts: Values, lengths: Lengths) -> Carry:
    windows = lengths.windows
    ends = jnp.array([0, *np.cumsum(windows), lengths.num_warmup], int)

    def window(carry: Carry, index: Array) -> tuple[Carry, None]:
        chunk = Chunk(ends[index], ends[index + 1] - ends[index], 1, sum(windows), 0.0)
        carry = _advance(Shard(kernel, target), carry, chunk, 1)[0]
        retuned = functools.partial(_retune, kernel, target, carry, None, index == len(windows) - 1)
        return lax.cond(index < len(windows), retuned, lambda: carry), None

    return lax.scan(window, _init(kernel, target, key, starts, None), jnp.arange(len(windows) + 1))[0]


@jit(static_argnums=4)
def run_traced(key: Array, kernel: Kernel, target: Target, starts: Values, lengths: Lengths) -> tuple[Values, Totals]:
    carry = warm_up(key, kernel, target, starts, lengths)
    chunk = Chunk(lengths.num_warmup, lengths.num_draws, lengths.thin, 0, 1.0)
    carry, draws = _advance(Shard(kernel, target), carry, chunk, lengths.num_draws)
    return draws, carry.totals
