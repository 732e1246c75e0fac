"""The density of the shared coordinates, with each independent group integrated out by quadrature.

The rule is adaptive Gauss-Hermite quadrature (Liu and Pierce, 1994), whose one-node case is Laplace's approximation.
All groups move to their next node together, so a node costs one evaluation of the model. The gradient is the posterior
mean of that of the joint density (Fisher's identity), which needs no second derivative.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._backend import jit
from jbayes._core.failures import defined
from jbayes._core.precision import tracing
from jbayes._core.records import record
from jbayes._core.special import LOG_2PI
from jbayes._solve.multistart import search_from
from jbayes._solve.newton import Mode, find_mode
from jbayes._solve.quadrature import hermite_rule
from jbayes.evidence._groups import Groups, terms_of
from jbayes.evidence._modes import distinct_ends, log_claim
from jbayes.evidence._reduced import Reduced
from jbayes.evidence._tails import PROBES

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# The nodes along each axis that are tried in turn, until two rules in a row differ by less than this in all.
ORDERS, SETTLED = (3, 5, 8, 12, 18, 27, 40, 60, 90, 135), 1e-3
# A rule that has not settled may be closing in on a heavy tail, which leaves up to so many times its last change.
UNSETTLED = 5
# Every rule is padded to this many nodes, so that all share one compiled program.
_MOST_NODES = 18**3
# The modes of each group are sought from so many dispersed points, with so many of Newton's steps at most.
_SEARCHES, _NEWTON_STEPS = 32, 100


class Rule(NamedTuple):
    """The first ``used`` nodes count."""

    nodes: Any
    log_weights: Any
    used: Any

    @classmethod
    def of(cls, order: int, size: int, dtype: Any) -> Rule:
        return cls._padded(*hermite_rule(order, size), dtype)

    def beyond(self) -> Rule:
        """A rough rule for what lies past these nodes along each axis, if the density is normal in the others."""
        size, nodes = self.nodes.shape[1], np.asarray(self.nodes)
        far = PROBES[np.abs(np.sinh(PROBES)) > nodes.max()]
        log_weights = np.log(np.cosh(far) * (PROBES[1] - PROBES[0])) + (size - 1) * LOG_2PI / 2
        return self._padded(np.kron(np.eye(size), np.sinh(far)[:, None]), np.tile(log_weights, size), nodes.dtype)

    @classmethod
    def _padded(cls, nodes: np.ndarray, log_weights: np.ndarray, dtype: Any) -> Rule:
        parts = (np.resize(part, (_MOST_NODES, *part.shape[1:])).astype(dtype) for part in (nodes, log_weights))
        return cls(jax.device_put(next(parts)), jax.device_put(next(parts)), np.int32(len(nodes)))


class Integrated(NamedTuple):
    """The log density, its gradients, the log integral of each group, and their modes."""

    log_density: Any
    by_shared: Any
    by_held: Any
    logs: Any
    modes: Mode


@record
class Marginal:
    """``starts`` has a layer for each mode of the group that has most. The other groups repeat their best."""

    whole: Reduced
    groups: Groups
    starts: Float[np.ndarray, "mode group width"]
    rule: Rule

    @classmethod
    def of(cls, whole: Reduced, groups: Groups, point: Float[np.ndarray, " size"]) -> Marginal:
        rule = Rule.of(ORDERS[0], groups.members.shape[1], point.dtype)
        return cls(whole, groups, np.append(point, point[:1] * 0)[groups.members][None], rule)

    @property
    def size(self) -> int:
        return len(self.groups.shared)

    @property
    def work(self) -> int:
        """The work of one evaluation, of which Newton's method takes about as much as ten nodes."""
        return self.whole.work * len(self.starts) * (int(self.rule.used) + 10)

    def at(self, shared: Float[np.ndarray, " shared"]) -> Integrated:
        return jax.device_get(_integrated(self, shared))

    def slopes(self, vectors: Float[np.ndarray, "n shared"]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The log densities, and their gradients in the held variables."""
        own = jax.device_put(self)
        found = [_integrated(own, vector)[:3:2] for vector in vectors]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *jax.device_get(found))

    def log_densities(self, vectors: Float[np.ndarray, "n shared"]) -> np.ndarray:
        return lax.map(lambda at: self._integrate(at).log_density, vectors) if tracing() else self.slopes(vectors)[0]

    def mode_from(self, start: Float[np.ndarray, " shared"]) -> Mode:
        return jax.device_get(_mode_from(self, start))

    def searched(self, shared: np.ndarray, points: Float[np.ndarray, "n size"]) -> Marginal:
        """The same with the modes of each group that count, sought from its starts and from dispersed points."""
        layers = [*self.starts, *(Marginal.of(self.whole, self.groups, p).starts[0] for p in points[:_SEARCHES])]
        rough = dataclasses.replace(self, rule=Rule.of(1, self.starts.shape[-1], shared.dtype))
        ends = search_from(lambda layer: dataclasses.replace(rough, starts=layer[None]).at(shared).modes, layers)
        ends = Mode(*(field[:, 0] for field in ends))
        return dataclasses.replace(self, starts=ends.position[distinct_ends(ends)[0], np.arange(len(layers[0]))])

    def settled(self, shared: np.ndarray) -> tuple[Marginal, float]:
        """The same with enough nodes and with starts at the modes, and the error, from the rule before."""
        width, last, error = self.starts.shape[-1], None, np.inf
        for order in (order for order in ORDERS if order**width <= _MOST_NODES):
            marginal = dataclasses.replace(self, rule=Rule.of(order, width, shared.dtype))
            found = marginal.at(shared)
            if not found.modes.found.all():
                return marginal, np.inf
            error, last = np.inf if last is None else np.abs(found.logs - last.logs).sum(), found
            if error < SETTLED:
                break
        return dataclasses.replace(marginal, starts=found.modes.position), error * (1 if error < SETTLED else UNSETTLED)

    def mass_missed(self, shared: np.ndarray) -> float:
        """The share of each group's integral that lies past the nodes, summed over the groups."""
        tails = dataclasses.replace(self, rule=self.rule.beyond()).at(shared).logs
        return float(np.nansum(np.exp(tails - self.at(shared).logs)))

    def _sums(self, held: Any, shared: Array, own: Float[Array, "group width"]) -> Float[Array, " group+1"]:
        """The log density by group, and last the rest of it. A coordinate that only pads is standard normal."""
        groups, size = self.groups, self.whole.size
        vector = jnp.zeros(size).at[groups.shared].set(shared).at[groups.members].set(own, mode="drop")
        sums = groups.sums(terms_of(vector, dataclasses.replace(self.whole, held=held)))
        return sums.at[:-1].add(-jnp.where(groups.members == size, own**2 + LOG_2PI, 0).sum(1) / 2)

    def _integrate(self, shared: Array) -> Integrated:
        held, rule = self.whole.held, self.rule

        def by_group(own: Array) -> Array:
            return self._sums(held, shared, own)[:-1]

        modes = lax.map(lambda start: find_mode(by_group, start, _NEWTON_STEPS), self.starts)
        log_dets = modes.log_mass - modes.log_density - self.starts.shape[-1] * LOG_2PI / 2
        whiten = jnp.linalg.inv(modes.root) if len(self.starts) > 1 else None

        def node(index: Array) -> tuple[Array, Array]:
            layer, place = jnp.divmod(index, rule.used)
            own = modes.position[layer] + jnp.sum(modes.root[layer] * rule.nodes[place], -1)
            log_weights = rule.log_weights[place] + log_dets[layer]
            if whiten is not None:
                squares = jnp.sum(jnp.sum(whiten * (own - modes.position)[..., None, :], -1) ** 2, -1)
                log_weights += jax.nn.log_softmax(log_claim(modes.log_density, squares), axis=0)[layer]
            return own, log_weights

        def add_mass(index: Array, logs: Array) -> Array:
            own, log_weights = node(index)
            return jnp.logaddexp(logs, defined(by_group(own) + log_weights))

        def add_gradient(index: Array, carry: tuple[Any, Array]) -> tuple[Any, Array]:
            own, log_weights = node(index)
            weights = jnp.exp(by_group(own) + log_weights - logs)
            # A node without weight may have no finite gradient either.
            counts = (weights > jnp.finfo(weights.dtype).eps) & (weights < jnp.inf)
            own = jnp.where(counts[:, None], own, modes.position[0])
            sums, pull = jax.vjp(functools.partial(self._sums, own=own), held, shared)
            gradients = pull(jnp.append(jnp.where(counts, weights, 0), 1 / count.astype(sums.dtype)))
            return jax.tree.map(jnp.add, carry[0], gradients), sums[-1]

        count = rule.used * len(self.starts)
        logs = lax.fori_loop(np.int32(0), count, add_mass, jnp.full(log_dets.shape[1], -jnp.inf, shared.dtype))
        nothing = jax.tree.map(jnp.zeros_like, (held, shared)), jnp.zeros(())
        (by_held, by_shared), rest = lax.fori_loop(np.int32(0), count, add_gradient, nothing)
        return Integrated(logs.sum() + rest, by_shared, by_held, logs, modes)


_integrated = jit(Marginal._integrate)


@jit
def _mode_from(marginal: Marginal, start: Array) -> Mode:
    return find_mode(lambda shared: marginal._integrate(shared)[:2], start, _NEWTON_STEPS, gives_gradient=True)
