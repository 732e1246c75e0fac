"""Which latent variables of a target are masked, which of their entries other terms read, and which no term reads."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._core.precision import entry_point, float_dtype
from jbayes.models import _evaluate
from jbayes.models._conditioned import Conditioned, T
from jbayes.models._dependence import site_sources
from jbayes.models._program import ArrayTypes, Program, Values, Visitor, Wrapper, types_of
from jbayes.models._starts import USUAL_COUNT, dispersed_starts
from jbayes.models.distributions import (
    MASKED,
    Kind,
    base_support,
    core,
    feasible_value,
    flat_key,
    has_standard,
    hidden_events,
    is_finite,
    is_masked,
    is_normalised,
    is_scaled,
    is_switched_off,
    is_users,
    masked_latents,
)

if TYPE_CHECKING:
    from jaxtyping import Array


def with_pseudo_priors(target: T) -> T:
    """The target in whose density the masked entries of latent variables integrate to 1, from one as stated."""
    if not any(target.variables[name].masked for name in target.latent):
        return target
    masked, flags = _settle(target)
    constants = tuple(sorted({**dict(target.constants), MASKED: masked.pairs}.items()))
    return _evaluate.observe(dataclasses.replace(target, constants=constants), flags)


def flat_entries_of_each(shared: Conditioned, each: Values) -> dict[str, Array]:
    """The flags that :func:`with_pseudo_priors` gave one data set, for all those along the first axis of ``each``."""
    names = [name for name in masked_latents(shared.constants) if flat_key(name) in shared.data]
    return {flat_key(n): _evaluate.over_data_sets(_read_entries, shared, each, n, runs=USUAL_COUNT) for n in names}


def with_own_pseudo_priors(target: T) -> T:
    """The same evidence, with masked entries that follow their own distributions, as draws from the prior do."""
    pairs = tuple(
        (name, "own" if kind == "standard" else kind) for name, kind in masked_latents(target.constants).items()
    )
    constants = tuple((key, pairs if key == MASKED else value) for key, value in target.constants)
    return dataclasses.replace(target, constants=constants)


@dataclasses.dataclass(frozen=True)
class _Masked:
    """``pairs`` is the target's constant. Other terms may read masked entries of the ``doubtful`` variables."""

    pairs: tuple[tuple[str, Kind], ...]
    doubtful: tuple[str, ...]
    leaves: tuple[str, ...]


@entry_point
def _settle(target: Conditioned) -> tuple[_Masked, dict[str, Array]]:
    masked = _analysis(target)
    return masked, {flat_key(name): _read_entries(target, name) for name in masked.doubtful}


def _analysis(target: Conditioned) -> _Masked:
    return _analyse(target.program, target.constants, types_of(target.data), float_dtype())


@functools.lru_cache(maxsize=256)
def _analyse(program: Program, constants: tuple[Any, ...], types: ArrayTypes, precision: np.dtype) -> _Masked:
    found = site_sources(program, dict(constants), types)
    off = [name for name, distribution in found.distributions.items() if is_switched_off(distribution)]
    terms = {name: origins for name, origins in found.term.items() if name not in off}
    read = frozenset[str]().union(*terms.values())
    kinds: dict[str, Kind] = {}
    doubtful, leaves = [], []
    for name, distribution in found.distributions.items():
        if name not in found.latent or not is_masked(distribution):
            continue
        # mask(False) on a variable that the model uses is NumPyro's way to write a flat prior.
        if (name in read and name in off) or not (is_normalised(distribution) or has_standard(distribution)):
            if base_support(distribution).is_discrete:
                kinds[name] = "flat"
            continue
        kinds[name] = "standard" if found.mask[name].isdisjoint(found.latent) else "own"
        # obs_mask puts the observations in the place of the entries that it masks.
        replaced = name.endswith("_unobserved") and name.removesuffix("_unobserved") + "_observed" in terms
        if name in read and not replaced and not is_finite(base_support(distribution)):
            doubtful.append(name)
        integrates = is_normalised(distribution) and not (is_scaled(distribution) or is_users(core(distribution)))
        if name not in read and integrates:
            leaves.append(name)
    return _Masked(tuple(kinds.items()), tuple(doubtful), tuple(leaves))


@functools.partial(jax.jit, static_argnums=1)
def _read_entries(target: Conditioned, name: str) -> Array:
    """The masked events of a variable on which some term depends, at any of a few dispersed points.

    A run of events takes the values of another point at once. The run is halved if that changes a term, and doubled if
    not, so one trial settles the usual case, in which none is read.
    """
    target = lax.stop_gradient(_evaluate.as_stated(target))
    points, usable = dispersed_starts(jax.random.key(0), target, USUAL_COUNT)[:2]
    hidden = jax.vmap(lambda point: hidden_events(_evaluate.run_at(target, point).distributions[name]))(points)
    old, new, shape = points[name], jnp.roll(points[name], 1, 0), hidden.shape[1:]
    places = jnp.arange(hidden[0].size).reshape(shape)

    def terms(value: Array) -> Values:
        return jax.vmap(lambda point: _evaluate.run_at(target, point).log_probs)({**points, name: value})

    def trial(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        start, length, read = carry
        chosen = (start <= places) & (places < start + length)
        moved = jnp.where(jnp.expand_dims(hidden & chosen, range(hidden.ndim, old.ndim)), new, old)
        # One compiled body gives both, so rounding cannot tell them apart.
        both = lax.map(terms, jnp.stack([old, moved])).values()
        changed = jnp.any(usable & jnp.stack([(a != b).any(tuple(range(1, a.ndim))) for a, b in both]))
        settled = ~changed | (length == 1)
        read |= chosen & changed & settled
        return start + settled * length, jnp.where(changed, (length + 1) // 2, 2 * length), read

    first = jnp.asarray(0), jnp.asarray(places.size), jnp.zeros(shape, bool)
    return lax.while_loop(lambda carry: carry[0] < places.size, trial, first)[2]


def without_leaves(target: T, kept: Collection[str]) -> tuple[T, tuple[str, ...]]:
    """The target without the masked latent variables that no term reads, and their names.

    They integrate to 1, so the evidence is the same. ``obs_mask`` makes such a variable, with an entry for every row.
    """
    leaves = _analysis(_evaluate.as_stated(target)).leaves if masked_latents(target.constants) else ()
    names = tuple(name for name in leaves if name not in kept)
    return dataclasses.replace(target, program=_Pruned(target.program, names)) if names else target, names


@dataclasses.dataclass(frozen=True)
class _Pruned(Wrapper):
    """The ``leaves`` have no term. They are shown as derived quantities, so that draws of them are passed over."""

    inner: Program
    leaves: tuple[str, ...]

    def run(self, data: Values, visit: Visitor) -> dict[str, Array]:
        blanks: dict[str, Array] = {}

        def choose(name: str, distribution: Any) -> Array:
            if name not in self.leaves:
                return visit.choose(name, distribution)
            blanks[name] = feasible_value(distribution)
            return blanks[name]

        def record(name: str, distribution: Any, value: Array) -> Array:
            return value if name in self.leaves else visit.record(name, distribution, value)

        return self.inner.run(data, dataclasses.replace(visit, choose=choose, record=record)) | blanks
