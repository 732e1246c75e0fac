"""The trajectory of the No-U-Turn sampler (Hoffman and Gelman, 2014): NumPyro's tree, over our leapfrog and metric."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from numpyro.infer import hmc_util

from jbayes.mcmc._acceptance import is_defined
from jbayes.mcmc._integrator import DIVERGENCE_THRESHOLD, IntegratorState, leapfrog
from jbayes.mcmc._metric import Metric

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# A position, and the log density and its gradient there.
Point = tuple["Array", "Array", "Array"]


class Tree(NamedTuple):
    """The ``point`` drawn from a trajectory, and the mean probability of accepting one of its points.

    One that merely ends at the edge of the support is not ``divergent``. It is ``undefined`` if it met NaN.
    """

    point: Point
    acceptance_probability: Array
    undefined: Array
    divergent: Array


def _kinetic_energy(_: Any, momentum: Float[Array, " size"]) -> Array:
    return momentum @ momentum / 2


def grow_tree(
    key: Array,
    density_and_gradient: Callable[[Array], tuple[Array, Array]],
    metric: Metric,
    start: Point,
    momentum: Float[Array, " size"],
    step_size: Array,
    depths: tuple[Array, int],
) -> Tree:
    """For one chain. The trajectory doubles at most ``depths[0]`` times, which is never more than ``depths[1]``."""

    def step(signed_size: Array, _: Any, state: Any) -> tuple[Any, ...]:
        (position, log_density), momentum, _, gradient = state
        here = IntegratorState(position, log_density, gradient, metric.whiten_gradient(gradient), momentum)
        there = leapfrog(density_and_gradient, metric, here, signed_size)
        potential = jnp.where(jnp.isfinite(there.log_density), -there.log_density, jnp.inf)
        return (there.position, there.log_density), there.momentum, potential, there.gradient

    first, white = (start[:2], momentum, -start[1], start[2]), jnp.ones_like(momentum)
    tree = hmc_util.build_tree(step, _kinetic_energy, first, white, step_size, key, DIVERGENCE_THRESHOLD, depths)

    def left_the_support(end: tuple[Array, Array], last: Array) -> Array:
        kinetic_change = _kinetic_energy(None, last) - _kinetic_energy(None, momentum)
        return ~jnp.isfinite(end[1]) & (kinetic_change < DIVERGENCE_THRESHOLD)

    outside = left_the_support(tree.z_left, tree.r_left) | left_the_support(tree.z_right, tree.r_right)
    undefined = outside & ~(is_defined(tree.z_left[1]) & is_defined(tree.z_right[1]))
    probability = tree.sum_accept_probs / tree.num_proposals
    return Tree((*tree.z_proposal, tree.z_proposal_grad), probability, undefined, tree.diverging & ~outside)
