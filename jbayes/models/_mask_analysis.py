"""Which latent variables of a target are masked, and which of their masked entries other terms read."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax

from jbayes._backend import map_problems
from jbayes._core.precision import entry_point, float_dtype
from jbayes.models import _evaluate
from jbayes.models._dependence import Mark, sources
from jbayes.models._distributions import base_support, core, is_scaled, is_switched_off, kept_entries, log_prob
from jbayes.models._masks import (
    MASKED,
    Kind,
    flat_key,
    has_standard,
    hidden_events,
    is_finite,
    is_normalised,
    masked_latents,
)
from jbayes.models._parameters import is_users
from jbayes.models._program import Values, Visitor
from jbayes.models._starts import USUAL_COUNT, dispersed_starts
from jbayes.models._variables import cast

if TYPE_CHECKING:
    from jaxtyping import Array

    from jbayes.models._target import Target


def with_pseudo_priors(target: Target) -> Target:
    """The target in whose density the masked entries of latent variables integrate to 1."""
    target = _evaluate.as_stated(target)
    if not any(target.variables[name].masked for name in target.latent):
        return target
    masked, flags = _settle(target)
    constants = tuple(sorted({**dict(target.constants), MASKED: masked.pairs}.items()))
    return _evaluate.observe(dataclasses.replace(target, constants=constants), flags)


def masked_leaves(target: Target) -> tuple[str, ...]:
    """The masked latent variables that no term reads, and that are known to integrate to 1."""
    return _analysis(_evaluate.as_stated(target)).leaves if masked_latents(target.constants) else ()


def flat_entries_of_each(shared: Target, each: Values) -> dict[str, Array]:
    """The flags that :func:`with_pseudo_priors` gave one data set, for all those along the first axis of ``each``."""
    names = [name for name in masked_latents(shared.constants) if flat_key(name) in shared.data]
    if not names:
        return {}
    size = USUAL_COUNT * _evaluate.working_bytes(_evaluate.observe(shared, {key: x[0] for key, x in each.items()}))
    arguments = {"own": (dict(each), next(iter(each.values())).shape[:1]), "shared": (shared, ())}
    return {flat_key(name): map_problems(_member_entries, name, item_bytes=size, **arguments) for name in names}


def _member_entries(own: Values, shared: Target, name: str) -> Array:
    return _read_entries(_evaluate.as_stated(_evaluate.observe(shared, own)), name)


def with_own_pseudo_priors(target: Target) -> Target:
    """The same evidence, with masked entries that follow their own distributions, as draws from the prior do."""
    pairs = tuple(
        (name, "own" if kind == "standard" else kind) for name, kind in masked_latents(target.constants).items()
    )
    constants = tuple((key, pairs if key == MASKED else value) for key, value in target.constants)
    return dataclasses.replace(target, constants=constants)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Masked:
    """``pairs`` is the target's constant. Other terms may read masked entries of the ``doubtful`` variables."""

    pairs: tuple[tuple[str, Kind], ...]
    doubtful: tuple[str, ...]
    leaves: tuple[str, ...]


@entry_point
def _settle(target: Target) -> tuple[_Masked, dict[str, Array]]:
    masked = _analysis(target)
    return masked, {flat_key(name): _read_entries(target, name) for name in masked.doubtful}


def _analysis(target: Target) -> _Masked:
    arrays, structure = jax.tree.flatten(target)
    return _analyse(structure, tuple((jax.typeof(x).shape, jax.typeof(x).dtype) for x in arrays), float_dtype())


@functools.lru_cache(maxsize=256)
def _analyse(structure: Any, types: tuple[Any, ...], precision: np.dtype) -> _Masked:
    distributions: dict[str, Any] = {}

    def run(mark: Mark, target: Target) -> tuple[dict[str, Array], dict[str, Array]]:
        terms, masks, latent = {}, {}, set()

        def choose(name: str, distribution: Any) -> Array:
            if name in target.data:
                return cast(target.data[name], distribution)
            latent.add(name)
            return mark(name, cast(jnp.zeros(distribution.shape()), distribution))

        def record(name: str, distribution: Any, value: Array) -> Array:
            if isinstance(distribution, dist.Unit):
                terms[name] = distribution.log_factor
            elif not is_switched_off(distribution):
                # A term reads its own variable only through its parameters, as in a scan.
                own = jnp.zeros_like(value) if name in latent else cast(value, distribution)
                terms[name] = log_prob(distribution, own)
            if name in latent and target.variables[name].masked:
                distributions[name], masks[name] = distribution, kept_entries(distribution)
            return value

        target.program.run(_evaluate.inputs_of(target), Visitor(choose, record))
        return terms, masks

    terms, masks = sources(run, structure.unflatten(jax.ShapeDtypeStruct(*each) for each in types))
    read = frozenset[str]().union(*terms.values())
    kinds: dict[str, Kind] = {}
    doubtful, leaves = [], []
    for name, distribution in distributions.items():
        # mask(False) on a variable that the model uses is NumPyro's way to write a flat prior.
        stated_flat = name in read and is_switched_off(distribution)
        if stated_flat or not (is_normalised(distribution) or has_standard(distribution)):
            if base_support(distribution).is_discrete:
                kinds[name] = "flat"
            continue
        kinds[name] = "own" if masks[name] else "standard"
        # obs_mask puts the observations in the place of the entries that it masks.
        replaced = name.endswith("_unobserved") and name.removesuffix("_unobserved") + "_observed" in terms
        if name in read and not replaced and not is_finite(base_support(distribution)):
            doubtful.append(name)
        if (
            name not in read
            and is_normalised(distribution)
            and not (is_scaled(distribution) or is_users(core(distribution)))
        ):
            leaves.append(name)
    return _Masked(tuple(kinds.items()), tuple(doubtful), tuple(leaves))


@functools.partial(jax.jit, static_argnums=1)
def _read_entries(target: Target, name: str) -> Array:
    """The masked events of a variable on which some term depends, at any of a few dispersed points.

    A run of events takes the values of another point at once. The run is halved if that changes a term, and doubled if
    not, so one trial settles the usual case, in which none is read.
    """
    target = lax.stop_gradient(target)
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
