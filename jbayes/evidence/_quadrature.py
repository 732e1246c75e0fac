"""Integrals over up to three dimensions, and sums over few states."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from scipy.special import logsumexp

from jbayes._core.failures import defined
from jbayes._solve.newton import Mode
from jbayes._solve.quadrature import trapezoid
from jbayes.evidence._estimate import Estimate
from jbayes.evidence._modes import about_mode
from jbayes.evidence._reduced import Reduced
from jbayes.mcmc import states_of

# The nodes along each axis that are tried in turn, by the number of dimensions.
NODES = {1: (257, 2049), 2: (45, 91, 255), 3: (41, 71)}
# Nodes are even in t, where x = 2 sinh t sds. They reach this far, by the number of dimensions.
_REACH = {1: 9.0, 2: 4.5, 3: 3.5}
# A finer grid is tried unless the error is below this, or the grid would work through more bytes than that.
_CLOSE, _MOST_WORK = 1e-6, 2e10
# So many nats below its mode, a density adds nothing even to the error.
DIED_AWAY = 25.0


def by_quadrature(reduced: Reduced, modes: Sequence[Mode], tolerance: float) -> Estimate | None:
    """The trapezoid rule about each mode, or None if it does not settle. Its error is that on half the nodes."""
    found = None
    for nodes in NODES[reduced.size]:
        if found and (found.se < _CLOSE or nodes**reduced.size * reduced.item_bytes > _MOST_WORK):
            break
        logs, errors = np.transpose([_about(reduced, modes, index, nodes) for index in range(len(modes))])
        total = logsumexp(logs)
        found = Estimate(total, np.exp(logs - total) @ errors, "quadrature")
    return found if found and found.se < tolerance / 5 else None


def _about(reduced: Reduced, modes: Sequence[Mode], index: int, nodes: int) -> tuple[float, float]:
    size, mode = reduced.size, modes[index]
    reach = _short_reach(reduced, mode) if reduced.solved else _REACH[size]
    axis, step = np.linspace(-reach, reach, nodes, retstep=True)
    t = np.stack(np.meshgrid(*[axis] * size, indexing="ij"), -1).reshape(-1, size)
    points, log_weights = about_mode(modes, index, 2 * np.sinh(t), np.log(2 * np.cosh(t)).sum(1))
    densities = reduced.log_densities(points)
    rule = trapezoid((defined(densities) + log_weights).reshape([nodes] * size), step)
    # What lies next to where the density is undefined stands, like the rim, for what may lie beyond.
    edge = ndimage.binary_dilation(~(densities < np.inf).reshape(rule.mass.shape))
    return rule.log_integral, rule.error + 100 * (rule.rim + rule.mass[edge].sum())


def _short_reach(reduced: Reduced, mode: Mode) -> float:
    """The reach at which the density has died away along each axis. A solver can take without end far beyond that."""
    axes = np.concatenate([mode.root.T, -mode.root.T])
    for reach in np.arange(1.5, _REACH[reduced.size], 0.25):
        ends = reduced.log_densities((mode.position + 2 * np.sinh(reach) * axes).astype(mode.position.dtype))
        if defined(ends).max() < mode.log_density - DIED_AWAY:
            return reach
    return _REACH[reduced.size]


def by_summing(reduced: Reduced) -> Estimate:
    """The sum over every state of the discrete variables, where nothing else is left."""
    variables = {name: reduced.graph.variables[name] for name in reduced.discrete}
    ranges = {name: states_of(variable) or range(0) for name, variable in variables.items()}
    codes, states = np.arange(math.prod(len(ranges[n]) ** v.size for n, v in variables.items())), {}
    for name, variable in variables.items():
        base = len(ranges[name])
        digits = codes[:, None] // base ** np.arange(variable.size) % base
        states[name], codes = ranges[name].start + digits.reshape(-1, *variable.shape), codes // base**variable.size
    logs = reduced.log_densities(np.zeros((len(codes), 0)), states)
    unknown = np.count_nonzero(np.isnan(logs))
    reasons = (f"The density is not defined at {unknown:,} states, which were left out.",) if unknown else ()
    return Estimate(logsumexp(defined(logs)), np.float64(0), "exact", reasons)
