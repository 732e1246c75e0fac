"""Learning the size and covariance of a random walk's steps from all chains."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from jbayes._core.angles import wrap_where
from jbayes._core.inputs import as_float
from jbayes._core.records import record, static
from jbayes.errors import DataError
from jbayes.mcmc._ensemble import DENSE_LIMIT, transform
from jbayes.mcmc._kernel import Adaptation, Info
from jbayes.models import Target, unconstrained

if TYPE_CHECKING:
    from jaxtyping import Array, Float


@record
class Proposal:
    """A step is exp(log_scale) · factor · noise. ``factor`` and its ``inverse`` are matrices, or their diagonals."""

    log_scale: Float[Array, " chain"]
    factor: Float[Array, "size *size"]
    inverse: Float[Array, "size *size"]
    center: Float[Array, " size"]
    angles: tuple[bool, ...] = static()


class Statistics(NamedTuple):
    """Sums over steps and chains. The moments are of the positions, centred and whitened by the current proposal."""

    count: Array  # type: ignore[assignment]
    moves: Array
    log_scale: Array
    first: Float[Array, " size"]
    second: Float[Array, "size *size"]


@dataclasses.dataclass(frozen=True, eq=False)
class ShapeAdaptation(Adaptation):
    """Each chain steers its own scale, so one that starts far out catches up. All share one covariance.

    The last window ends by giving every chain the mean scale.
    """

    factor: Any
    dense: bool | None
    adapt: bool

    def init(self, target: Target, state: Any, num_chains: int) -> Proposal:
        size, angles = len(state.position), target.unconstrained.angles
        log_scale = jnp.zeros(num_chains)
        if self.factor is None:
            widths, slopes = _probe(lambda position: unconstrained.log_density(target, position), state.position)
            # On a steep slope half of all steps are accepted, however short, so they would be slow to grow.
            log_scale += self.adapt * jnp.log(jnp.clip(slopes.max() / 4, 1, 1e4))
            factor = 2.38 / math.sqrt(size) * jnp.where(angles, jnp.minimum(widths, 2), widths)
        else:
            factor = jnp.asarray(as_float("scale", self.factor))
            if len(factor) != size and factor.shape != (1,):
                raise DataError(
                    f"random_walk was given steps for {len(factor)} coordinates, but {', '.join(target.latent)} "
                    f"take {size} on the unconstrained scale."
                )
        if factor.ndim == 2:
            inverse = solve_triangular(factor, jnp.eye(size), lower=True)
        else:
            factor = jnp.broadcast_to(factor, size)
            dense = self.adapt and (1 < size <= DENSE_LIMIT if self.dense is None else self.dense)
            factor, inverse = (jnp.diag(factor), jnp.diag(1 / factor)) if dense else (factor, 1 / factor)
        return Proposal(log_scale, factor, inverse, state.position, tuple(angles.tolist()))

    def update(self, tuning: Proposal, states: Any, info: Info, progress: Array) -> tuple[Proposal, Statistics | None]:
        """A Robbins-Monro step toward the best acceptance rate, which falls from 0.44 in one dimension to 0.234."""
        if not self.adapt:
            return tuning, None
        aim, gain = 0.234 + 0.206 / len(tuning.center), 0.03 + 0.6 * (1 - progress) ** 3
        # On a flat circle every step is accepted, however long.
        longest = jnp.log(10 / jnp.abs(tuning.factor).max()) if all(tuning.angles) else 40
        log_scale = jnp.clip(tuning.log_scale + gain * (info.accepted - aim), -60, longest)
        white = transform(tuning.inverse, wrap_where(tuning.angles, states.position - tuning.center[:, None]))
        second = white @ white.T if tuning.factor.ndim == 2 else jnp.sum(white**2, axis=1)
        count = jnp.asarray(len(log_scale), log_scale.dtype)
        statistics = Statistics(count, info.accepted.sum(), log_scale.sum(), white.sum(axis=1), second)
        return dataclasses.replace(tuning, log_scale=log_scale), statistics

    def retune(self, tuning: Proposal, statistics: Statistics | None, last: Array) -> Proposal:
        """Move the covariance toward the window's, along the geodesic, by a share that grows with the moves seen."""
        if statistics is None:
            return tuning
        size, mean = len(tuning.center), statistics.first / statistics.count
        if tuning.factor.ndim == 2:
            covariance = statistics.second / statistics.count - jnp.outer(mean, mean)
            variances, axes = jnp.linalg.eigh(jnp.where(jnp.isfinite(covariance).all(), covariance, 0))
            stretch = _stretch(variances, statistics.moves / (statistics.moves + 10 + 2 * size**2))
            factor, inverse = tuning.factor @ axes * stretch, axes.T / stretch[:, None] @ tuning.inverse
        else:
            variances = statistics.second / statistics.count - mean**2
            stretch = _stretch(variances, statistics.moves / (statistics.moves + 10 + 10 * size))
            factor, inverse = tuning.factor * stretch, tuning.inverse / stretch
        center = wrap_where(tuning.angles, tuning.center + transform(tuning.factor, mean))
        log_scale = jnp.where(last, statistics.log_scale / statistics.count, tuning.log_scale)
        return Proposal(log_scale, factor, inverse, center, tuning.angles)


def _stretch(variances: Float[Array, " size"], share: Array) -> Float[Array, " size"]:
    """How much longer the steps along each axis get, with tr(Σ⁻¹ proposal), and so the acceptance rate, unchanged."""
    floor = jnp.finfo(variances.dtype).eps ** 0.5 * variances.max()
    goal = jnp.maximum(variances, floor) ** share
    stretch = jnp.sqrt(goal * jnp.mean(1 / goal))
    return jnp.where((floor > 0) & jnp.isfinite(stretch).all(), stretch, 1)


def _probe(log_density: Callable[[Array], Array], position: Float[Array, " size"]) -> tuple[Array, Array]:
    """For each coordinate, the step whose second difference is about 1, a conditional sd, and the slope over it."""

    def width(index: Array) -> tuple[Array, Array]:
        offsets = jnp.array([-1.0, 0.0, 1.0])[:, None] * (jnp.arange(len(position)) == index)

        def refine(_: Any, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            values = lax.map(log_density, position + carry[0] * offsets)
            bend = jnp.abs(values[0] - 2 * values[1] + values[2])
            change = jnp.where(jnp.isfinite(bend), jnp.clip(lax.rsqrt(bend), 1 / 30, 10), 0.25)
            return carry[0] * change, jnp.where(jnp.isfinite(bend), jnp.abs(values[2] - values[0]) / 2, 0)

        return lax.fori_loop(0, 12, refine, (jnp.ones((), position.dtype), jnp.zeros((), position.dtype)))

    return lax.map(width, jnp.arange(len(position)))
