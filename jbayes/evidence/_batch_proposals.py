"""Proposals for a posterior that is too skewed for the normal at its mode. They are fitted in a compiled program."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from jbayes._core import variates
from jbayes._core.failures import defined
from jbayes._solve.newton import Mode
from jbayes.evidence._importance import ROUND, Proposal
from jbayes.evidence._stack import Member
from jbayes.evidence._tails import probed
from jbayes.mcmc import StudentTMixture, accept_finite

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# A round has so many antithetic pairs of draws.
PAIRS = ROUND // 2
# This share of the draws is from a Student-t with so few degrees of freedom that it meets a heavy tail often. Weights
# from a tail that is met seldom make the standard error too small.
_HEAVY_SHARE, _HEAVY_DOF = 0.25, 2
# That part is wider by this over the root of the dimension, since a normal's radius varies by about so much.
_HEAVY_REACH = 2.0
# A fit to gradients takes so many steps, each with so many antithetic pairs of draws for each dimension.
_STEPS, _PAIRS_PER_DIMENSION = 3, 8
# A variational fit is too narrow, by about the variance of the gradient that its line leaves. Weights are most even
# under a proposal that is wider again, so its variance grows by this multiple of that, and at most by this fraction.
_WIDENING, _MOST_WIDENING = 2.5, 0.5
# A fit to moments takes so many rounds of draws. Its sds are widened by this factor, which shortens the weights' tail.
REFIT_ROUNDS, _REFIT_WIDTH = 8, 1.04
# It needs so many effective draws for each dimension. With fewer, it would shrink to the few that have any weight.
_DRAWS_PER_DIMENSION = 2


class Bent(NamedTuple):
    """The distribution of center + root (z + bend · spread(z) · axis), where z is a normal with a Student-t part.

    A scale's posterior, or that of a logistic regression's weights, widens along one axis, so that points far from the
    axis lie further along it. The spread does not depend on z's place along the axis, so bending keeps volumes.
    """

    center: Float[Any, " size"]
    root: Float[Any, "size size"]
    axis: Float[Any, " size"]
    bend: Float[Any, ""]

    @property
    def straight(self) -> Proposal:
        return Proposal(self.center, self.root)

    def log_density(self, points: Float[Array, "n size"]) -> Float[Array, " n"]:
        white = self.straight.whiten(points)
        white -= self.bend * self.axis[:, None] * _spread(white, self.axis)
        return self.straight.log_density_at(jnp.sum(white**2, 0), _mixture(len(white)))


class Pairs(NamedTuple):
    """The log weights of each antithetic pair, and a control variate: the normal part's density over the proposal's."""

    logs: Float[Any, "2 pair"]
    control: Float[Any, " pair"]


def _mixture(size: int) -> StudentTMixture:
    return StudentTMixture(weight=_HEAVY_SHARE, dof=_HEAVY_DOF, width=1 + _HEAVY_REACH / size**0.5)


def _spread(white: Float[Array, "size n"], axis: Float[Array, " size"]) -> Float[Array, " n"]:
    """log(1 + r²/size), where r is the distance from the axis. That is how the log of a scale follows a location."""
    return jnp.log1p(jnp.maximum(jnp.sum(white**2, 0) - (axis @ white) ** 2, 0) / len(axis))


def _bent(normal: Proposal, direction: Array, white: Array, offsets: Array, weights: Array) -> Bent:
    """``normal``, bent by the weighted regression of the ``offsets`` along ``direction`` on the points' spread."""
    axis = direction / jnp.linalg.norm(direction)
    spread = _spread(white, axis)
    deviation = spread - (mean := weights @ spread)
    bend = (weights * deviation) @ (axis @ offsets) / (weights @ deviation**2)
    straight = Bent(*normal, jnp.zeros_like(axis), jnp.zeros_like(bend))
    found = Bent(normal.center - bend * mean * normal.root @ axis, normal.root, axis, bend)
    return accept_finite(straight, found, one_chain=True)[0] if len(axis) > 1 else straight


def draw_pairs(key: Array, member: Member, proposal: Bent) -> tuple[Float[Array, "size draw"], Pairs]:
    """A round of draws from z and -z, which halves the cost of drawing and cancels much of what skewness is left."""
    (center, root, axis, bend), size, keys = proposal, member.size, variates.split(key)
    # Noise in single precision moves the estimate by about 1e-7, which is far below any error that draws can reach.
    noise = variates.proposal_noise(keys[0], (size, PAIRS))
    mixture = _mixture(size)
    white = mixture.draw(noise, variates.uniform(keys[1], (mixture.num_uniforms, PAIRS)))
    middle, step = center[:, None] + (bend * root @ axis)[:, None] * _spread(white, axis), root @ white
    points = jnp.concatenate([middle + step, middle - step], 1)
    squares = jnp.sum(white**2, 0)
    logs = member.log_densities(points.T).reshape(2, PAIRS) - proposal.straight.log_density_at(squares, mixture)
    core, heavy = mixture.log_parts(squares, size)
    return points, Pairs(defined(logs), jax.nn.sigmoid(core - heavy) / (1 - _HEAVY_SHARE))


def along_lines(member: Member, proposal: Bent, mode: Mode) -> Float[Array, "2 line*probe"]:
    """The log densities of the posterior and of the proposal, at the points that probe for a heavy tail."""
    return probed(member, mode.position, mode.root, proposal.log_density)[1]


def by_gradients(key: Array, member: Member, mode: Mode) -> Bent:
    """Steps from the mode towards the variational normal approximation, which is then bent and widened.

    Each regresses the gradient on draws of the last approximation, and takes the normal that has this line as its
    gradient. That needs no weights, so it works where few draws about the mode are effective.
    """
    half, eye = variates.normal(key, (member.size, _PAIRS_PER_DIMENSION * member.size)), jnp.eye(member.size)
    # With a mean of 0 and a covariance of I, least squares is an average.
    half = solve_triangular(jnp.linalg.cholesky(half @ half.T / half.shape[1]), eye, lower=True) @ half
    white = jnp.concatenate([half, -half], 1)
    count = white.shape[1]

    def step(_: Array, carry: tuple[Proposal, Array]) -> tuple[Proposal, Array]:
        center, root = carry[0]
        slopes = root.T @ member.gradients((center[:, None] + root @ white).T).T
        mean, cross = slopes.mean(1), slopes @ white.T / count
        covariance = jnp.linalg.inv(precision := -(cross + cross.T) / 2)
        new = Proposal(center + root @ (covariance @ mean), root @ jnp.linalg.cholesky(covariance))
        return accept_finite(carry, (new, slopes - mean[:, None] + precision @ white), one_chain=True)[0]

    (center, root), residuals = lax.fori_loop(0, _STEPS, step, (Proposal.at(mode), jnp.zeros_like(white)))
    # A skewed posterior's mean lies along the axis from its mode.
    direction = solve_triangular(root, center - mode.position, lower=True)
    found = _bent(Proposal(center, root), direction, white, residuals, jnp.full(count, 1 / count))
    return found._replace(root=root * jnp.sqrt(1 + jnp.minimum(_WIDENING * jnp.mean(residuals**2), _MOST_WIDENING)))


def by_moments(key: Array, member: Member, proposal: Bent) -> Bent:
    """With the posterior's mean and covariance, from weighted draws of ``proposal``."""
    points, pairs = lax.map(lambda own: draw_pairs(own, member, proposal), variates.split(key, REFIT_ROUNDS))
    points, weights = points.swapaxes(0, 1).reshape(member.size, -1), jax.nn.softmax(pairs.logs.ravel())
    fit = Proposal.fit(points.T, weights)
    white = fit.whiten(points.T)
    direction = white @ (weights * _spread(white, jnp.zeros(member.size)))
    enough = weights @ weights < 1 / (_DRAWS_PER_DIMENSION * member.size)
    widened = fit._replace(root=jnp.where(enough, _REFIT_WIDTH * fit.root, jnp.nan))
    return accept_finite(proposal, _bent(widened, direction, white, white, weights), one_chain=True)[0]
