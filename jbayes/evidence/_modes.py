"""The modes of a reduced density, and the Laplace approximation at each."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._numerics import variates
from jbayes._numerics.lapack import unblocked
from jbayes._numerics.newton import Mode, climb
from jbayes._numerics.pieces import map_pieces
from jbayes.evidence._reduced import Reduced
from jbayes.evidence._reference import draw_reference
from jbayes.mcmc._smoothness import gradient_fault, stepwise
from jbayes.models import _evaluate
from jbayes.models._starts import dispersed_starts

if TYPE_CHECKING:
    from jaxtyping import Array, Float

_CANDIDATES, _STARTS = 256, 32
# A mode that is this many nats below the best in mass does not count.
_NEGLIGIBLE = 12.0


def smoothness_fault(reduced: Reduced) -> str | None:
    """Why the curvature says nothing of this density, if it does not."""
    if reduced.discrete:
        return f"{', '.join(reduced.discrete)} is discrete"
    if reduced.angles.any():
        return "it has an angle"
    given = reduced.given({})
    if fault := gradient_fault(given):
        return fault
    return f"it is piecewise constant in {', '.join(rough)}" if (rough := stepwise(given)) else None


@jax.jit
@unblocked
def candidates(key: Array, reduced: Reduced) -> Float[Array, "candidate size"]:
    """Dispersed starts and draws from the prior, by turns."""
    near_key, far_key = variates.split(key)
    near = dispersed_starts(near_key, _evaluate.observe(reduced.target, reduced.held), _CANDIDATES // 2)[0]
    far = jax.vmap(draw_reference, (0, None))(variates.split(far_key, _CANDIDATES // 2), reduced)[0]
    return jnp.stack([jax.vmap(reduced.locate)(near)[0], far], 1).reshape(_CANDIDATES, -1)


_climb_all = jax.jit(jax.vmap(lambda start, reduced: climb(lambda x: reduced.log_density(x, {}), start), (0, None)))


class Modes(NamedTuple):
    """The distinct modes that count, best first. They are ``complete`` if nothing suggests that one is missing."""

    modes: list[Mode]
    complete: bool


def find_modes(key: Array, reduced: Reduced) -> Modes:
    points = np.asarray(candidates(key, reduced))
    values = np.nan_to_num(reduced.log_densities(points), nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
    usable = np.flatnonzero(np.isfinite(values))
    if not len(usable):
        return Modes([], False)
    best = np.argsort(-values)[: min(_STARTS // 4, len(usable))]
    starts = points[np.resize(np.r_[best, np.setdiff1d(usable, best)], _STARTS)]
    ends = map_pieces(_climb_all, [starts], reduced, item_bytes=reduced.item_bytes * reduced.size)
    modes: list[Mode] = []
    visits: list[int] = []
    for index in np.argsort(-np.where(ends.found, ends.log_mass, -np.inf))[: ends.found.sum()]:
        mode = Mode(*(part[index] for part in ends))
        same = [np.linalg.norm(np.linalg.solve(m.root, mode.position - m.position)) < 0.1 for m in modes]
        if any(same):
            visits[int(np.argmax(same))] += 1
        elif not modes or mode.log_mass > modes[0].log_mass - _NEGLIGIBLE:
            modes.append(mode)
            visits.append(1)
    if not modes:
        return Modes([], False)
    # A search that stalls on high ground away from every mode may be on one that has no curvature.
    stalled = ends.position[~ends.found & (ends.log_density > modes[0].log_density - _NEGLIGIBLE)]
    distances = [np.linalg.norm(np.linalg.solve(m.root, (stalled - m.position).T), axis=0) for m in modes]
    return Modes(modes, min(visits) >= 3 and not np.any(np.min(distances, axis=0) > 10))
