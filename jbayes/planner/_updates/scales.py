"""Updates of scales, precisions, variances and rates from sufficient statistics."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from jbayes._core import variates
from jbayes.mcmc import Info, Schedule, Targets, choose, metropolis
from jbayes.models import Target, Values
from jbayes.planner._analysis.graph import Graph
from jbayes.planner._analysis.nodes import Node, Point
from jbayes.planner._updates.base import Block, Unproved, each_chain
from jbayes.planner._updates.factors import Factor
from jbayes.planner._updates.natural_parameters import FromShares, Statistics, all_entries, require_plain_prior
from jbayes.planner._updates.scale_contributions import Carried, HalfCauchyPrior, ScaleShare, share_of
from jbayes.planner._updates.scale_mixtures import draw_precision

if TYPE_CHECKING:
    from jaxtyping import Array, Float


def is_positive(support: Any) -> bool:
    lowest = getattr(support, "lower_bound", None)
    return lowest is not None and not support.is_discrete and bool(np.all(np.asarray(lowest) >= 0))


def scale_block(graph: Graph, name: str, factors: Sequence[Factor], movable: Collection[str]) -> Block:
    """The update of a positive variable, or of a real one that is the log of a scale.

    ``movable`` are the Gaussian variables that it may rescale.
    """
    prior, support = require_plain_prior(graph, name), graph.variables[name].support
    logged = support is constraints.real
    if not (logged or is_positive(support)) or prior.entries.size != graph.variables[name].size:
        raise Unproved(f"{name} is no scale")
    try:
        shares = [share_of(graph, name, term, logged, factors) for term in graph.children(name)]
        reason = f"its powers scale {', '.join(str(share.term) for share in shares)}" if shares else "it has no child"
    except Unproved:
        if logged or (carried := _carried(graph, name, movable)) is None:
            raise
        shares, reason = [carried], f"it only multiplies {carried.term.name}, and their product is held fixed"
    names = (name, *(share.term.name for share in shares if isinstance(share, Carried)))
    exponents = {share.exponent for share in shares}
    own = None if logged else _prior_shares(graph, name, exponents)
    if own is not None and len(both := exponents | {share.exponent for share in own}) == 1:
        (exponent,) = both
        kernel = Scales(name, (*shares, *own), exponent, False, None)
        return Block(names, kernel, f"exact Gamma draw of {name}{'' if exponent == 1 else f'^{exponent:g}'}", reason)
    if not shares:
        raise Unproved(f"{name} has no child")
    exponent = max(shares, key=lambda share: share.term.log_prob.size).exponent
    miss = f"{prior} is not conjugate" if len(exponents) == 1 else "they need different powers for an exact draw"
    kernel = Scales(name, tuple(shares), exponent, logged, prior.entries)
    return Block(names, kernel, "Metropolis on sufficient statistics", f"{reason}, but {miss}")


def _carried(graph: Graph, name: str, movable: Collection[str]) -> Carried | None:
    for other in movable:
        with contextlib.suppress(Unproved):
            return Carried(graph, name, graph.terms[other])
    return None


def _prior_shares(graph: Graph, name: str, exponents: set[float]) -> list[ScaleShare] | None:
    prior = graph.terms[name]
    if prior.kind is dist.ImproperUniform:
        return [] if prior.support in (constraints.positive, constraints.nonnegative) else None
    if prior.kind is dist.HalfCauchy and exponents <= {-2}:
        return [HalfCauchyPrior(graph, name, prior)]
    with contextlib.suppress(Unproved):
        return [share_of(graph, name, prior, False, ())]
    return None


def _log_kernel(sums: Statistics, log: Array) -> Array:
    return sums[0.0] * log - sum(rate * jnp.exp(q * log) for q, rate in sums.items() if q)  # type: ignore[operator]


@dataclasses.dataclass(frozen=True, eq=False)
class Scales(FromShares):
    """Draws s^``exponent`` from a Gamma distribution, for all entries at once.

    If the log density ``prior`` is not None, that draw is only a proposal, and a random walk follows it.
    """

    shares: tuple[ScaleShare, ...]
    exponent: float
    logged: bool
    prior: Node | None

    def _log(self, value: Array) -> Array:
        return value if self.logged else jnp.log(value)

    def _value(self, log: Array) -> Array:
        return log if self.logged else variates.exp_positive(log)

    def step_all(self, key: Array, targets: Targets, states: Values, tuning: None) -> tuple[Values, Info]:
        keys, old = variates.split(key, 2 + len(self.shares)), states[self.name]
        precisions = {
            share.term.name: draw_precision(keys[index], share.term, *each_chain(share.mixing, targets, states))
            for index, share in enumerate(self.shares, 2)
            if share.mixed
        }
        sums = each_chain(self.statistics, targets, states, precisions)
        # On the log scale, the Jacobian adds 1 to A.
        sums[0.0] += not self.logged
        shape = sums[0.0] / self.exponent
        shape = shape if self.prior is None else jnp.maximum(shape, 0.5)
        log = (variates.log_gamma(keys[0], shape) - jnp.log(sums[self.exponent])) / self.exponent
        if self.prior is None:
            defined = all_entries(jnp.isfinite(log))
            new, info = choose(defined, self._value(log).reshape(old.shape), old), Info(defined, ~defined)
        else:
            new, info = self._correct(keys[1], targets, states, sums, shape, log)
        return self._with_carried(states, new), info

    def _correct(
        self,
        key: Array,
        targets: Targets,
        states: Values,
        sums: Statistics,
        shape: Array,
        drawn: Float[Array, "n chain"],
    ) -> tuple[Array, Info]:
        old, keys, prior = states[self.name], variates.split(key, 4), self.prior
        assert prior is not None
        proposal: Statistics = {0.0: shape * self.exponent, self.exponent: sums[self.exponent]}

        def visit(log: Array, value: Array) -> tuple[Array, Array, Array]:
            values = {**states, self.name: value.reshape(old.shape)}
            density = each_chain(lambda point: point[prior].ravel(), targets, values)
            return log, value, _log_kernel(sums, log) + density

        flat = old.reshape(drawn.shape)
        current, proposed = visit(self._log(flat), flat), visit(drawn, self._value(drawn))
        ratio = proposed[2] - current[2] + _log_kernel(proposal, current[0]) - _log_kernel(proposal, drawn)
        # An entry with no rows has no Gamma proposal. The walk alone moves it.
        current, jump = metropolis(keys[0], current, proposed, ratio)
        # The step suits the children. It is sometimes far shorter, in case the prior is the narrower.
        step = 3 / (abs(self.exponent) * jnp.sqrt(shape)) * jnp.exp(-5 * variates.uniform(keys[1], shape.shape) ** 3)
        log = current[0] + step * variates.proposal_noise(keys[2], shape.shape)
        proposed = visit(log, self._value(log))
        current, walk = metropolis(keys[3], current, proposed, proposed[2] - current[2])
        accepted = jnp.mean(jump.accepted | walk.accepted, axis=0, dtype=flat.dtype)
        return current[1].reshape(old.shape), Info(accepted, walk.undefined.sum(0))

    def _with_carried(self, values: Values, new: Array) -> dict[str, Array]:
        moved = {self.name: new}
        for share in self.shares:
            if isinstance(share, Carried):
                factor, other = (new / values[self.name]) ** (share.exponent / 2), values[share.term.name]
                chains = factor.shape[len(share.shape) :]
                moved[share.term.name] = (other.reshape(-1, *chains) * factor.reshape(-1, *chains)).reshape(other.shape)
        return moved

    def reachable(self, point: Point, values: Values) -> Values:
        return self._with_carried(point.inputs, values[self.name])

    def log_ratio(self, point: Point, values: Values) -> Array:
        sums = self.statistics(point)

        def log_density(point: Point) -> Array:
            log = self._log(point.inputs[self.name]).ravel()
            total = _log_kernel(sums, log).sum() + (0 if self.prior is None else point[self.prior].sum())
            for share in self.shares:
                if share.mixed:
                    t, dof = share.mixing(point)
                    total += jnp.sum(t * t / 2 - (dof + 1) / 2 * jnp.log1p(t * t / dof))
                if isinstance(share, Carried):
                    total -= share.exponent / 2 * share.term.nodes["value"].size * log.mean()
            return total

        return log_density(point.replace(values)) - log_density(point)

    def schedule(self, target: Target) -> Schedule:
        """Local scales of latent variables, as in the horseshoe, change slowly."""
        local = any(
            s.size > 1 and s.term.name != s.name and s.term.log_prob.size == s.size and s.exponent < 0
            for s in self.shares
        )
        return super().schedule(target)._replace(num_warmup=400 if local else 100, thin=4 if local else 1)
