"""HMC for hierarchies, in a partially non-centred form that warm-up learns.

An entry x whose prior has a latent location μ and scale σ gets the coordinate u, where

    x = μ + k (u - (1 - w) μ),    1/k² = w σ₀²/σ² + 1 - w.

With w = 0 it is centred, which suits an entry that the data pin down. With w = 1 it is non-centred, which suits one
that only its prior holds. In between, k follows the entry's conditional sd, so u keeps its width in the neck of a
funnel. Any w and σ₀ give the same posterior. In a multivariate normal vector, μ and σ are those given the entries
before.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from jbayes.mcmc import _hmc
from jbayes.mcmc._acceptance import choose
from jbayes.mcmc._adaptation.noncentering import Noncentering, NoncenteringAdaptation, NoncenteringTuning
from jbayes.mcmc._kernel import Adaptation, Info, Targets
from jbayes.models import Target, Values, unconstrained
from jbayes.models.distributions import unwrap

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# Each has a location and a scale on the unconstrained scale.
LOCATION_SCALE = frozenset([dist.Normal, dist.LogNormal, dist.StudentT, dist.Cauchy, dist.Laplace])
# So has each entry of a multivariate normal vector. Each is compiled apart, so this is the most that it may have.
LONGEST_VECTOR = 6
# A scale must span this many floating-point numbers about its location.
_FEWEST_SPACINGS = 4


class Point(NamedTuple):
    """An unconstrained position x, and each entry's μ and log σ there. Those are 0 for an entry that has none."""

    position: Float[Array, "size *chain"]
    loc: Float[Array, "size *chain"]
    log_scale: Float[Array, "size *chain"]


def _moved(form: Noncentering | None, free: Array, loc: Any, scale: Any) -> Point:
    # A prior that ``scan`` builds may hold stand-ins. Any map that is finite leaves the posterior as it is.
    usable = jnp.broadcast_to(jnp.isfinite(loc) & jnp.isfinite(scale) & (scale > 0), free.shape)
    loc, log_scale = jnp.where(usable, loc, 0), jnp.log(jnp.where(usable, scale, 1))
    return Point(free if form is None else form.position(free, loc, log_scale), loc, log_scale)


def _in_turn(form: Noncentering | None, free: Array, prior: dist.MultivariateNormal) -> Point:
    """With x = μ + L z, entry k has the location μₖ + Σⱼ Lₖⱼ zⱼ over j < k, and the scale Lₖₖ."""
    loc, lower, points = prior.loc, prior.scale_tril, []
    for k in range(free.shape[-1]):
        own = jax.tree.map(lambda x: x[..., k], form)  # noqa: B023
        points.append(point := _moved(own, free[..., k], loc[..., k], lower[..., k, k]))
        loc = loc + lower[..., k] * ((point.position - point.loc) * jnp.exp(-point.log_scale))[..., None]
    return jax.tree.map(lambda *entries: jnp.stack(entries, -1), *points)


class State(NamedTuple):
    """``hmc`` is in the coordinates u that the last step had."""

    point: Point
    hmc: _hmc.State


@dataclasses.dataclass(frozen=True, eq=False)
class Noncentered(_hmc.Hamiltonian):
    """``names`` are the variables whose entries may be non-centred."""

    names: tuple[str, ...] = ()

    def _place(self, form: Noncentering | None, target: Target, vector: Array) -> tuple[Point, Array]:
        """The point at these coordinates and their log density. With no ``form``, they are a position."""
        parts: dict[tuple[int, int], Point] = {}

        def move(name: str, distribution: Any, entries: slice, free: Array) -> Array:
            prior: Any = unwrap(distribution) if name in self.names else None
            own = jax.tree.map(lambda x: x[entries].reshape(free.shape), form)
            if type(prior) is dist.MultivariateNormal:
                point = _in_turn(own, free, prior)
            else:
                point = _moved(own, free, *((prior.loc, prior.scale) if type(prior) in LOCATION_SCALE else (0.0, 1.0)))
            parts[entries.start, entries.stop] = jax.tree.map(jnp.ravel, point)
            return point.position

        log_density = unconstrained.log_density(target, vector, move)
        point = Point(*map(jnp.concatenate, zip(*(parts[key] for key in sorted(parts)), strict=True)))
        return point, log_density if form is None else log_density + form.log_stretch(point.log_scale).sum()

    def init(self, target: Target, values: Values) -> State:  # type: ignore[override]
        state = super().init(target, values)
        return State(self._place(None, target, state.position)[0], state)

    def values(self, target: Target, state: State) -> Values:  # type: ignore[override]
        return unconstrained.to_values(target, state.point.position)

    def step_all(self, key: Array, targets: Targets, states: State, tuning: NoncenteringTuning) -> tuple[State, Info]:  # type: ignore[override]
        place = functools.partial(self._place, tuning.form)
        coordinates = jax.vmap(tuning.form.coordinates, -1, -1)(*states.point)
        # The form may have changed since the density was found.
        inner = states.hmc._replace(position=coordinates, known=jnp.zeros_like(states.hmc.known))
        inner, info = self._step(key, targets, inner, tuning.hmc, lambda *at: place(*at)[1])
        point = choose(info.accepted, targets.map(place, inner.position)[0], states.point)
        # Where σ is lost in the rounding of μ, the model's density is not the one that was written.
        lost = jnp.exp(point.log_scale) < _FEWEST_SPACINGS * jnp.finfo(point.loc.dtype).eps * jnp.abs(point.loc)
        return State(point, inner), info._replace(divergent=info.divergent | lost.any(0))

    @property
    def adaptation(self) -> Adaptation:
        return NoncenteringAdaptation(super().adaptation)
