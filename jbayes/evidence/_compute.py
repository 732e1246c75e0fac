"""``jb.evidence.compute``."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Literal, get_args

import jax.numpy as jnp
import numpy as np

from jbayes._backend import Hosts, jit
from jbayes._core import variates
from jbayes._core.inputs import warn
from jbayes._core.precision import entry_point, tracing
from jbayes.errors import ConvergenceWarning, DataError, ModelError
from jbayes.evidence import _quadrature
from jbayes.evidence._annealing import by_field
from jbayes.evidence._batch import exact_evidences, for_each, gathered
from jbayes.evidence._batch_importance import about_modes
from jbayes.evidence._defensive import with_tails
from jbayes.evidence._estimate import Estimate
from jbayes.evidence._importance import Proposal, by_bridge, by_importance, compile_importance_ahead, held_to_mode
from jbayes.evidence._modes import MODEST, Modes, find_modes, smoothness_fault
from jbayes.evidence._posterior import posterior_vectors
from jbayes.evidence._reduced import NOT_FINITE, Reduced, labelled, reduce
from jbayes.evidence._smc import by_tempering
from jbayes.evidence._tails import may_have_tail
from jbayes.models import (
    Batch,
    Target,
    Values,
    member_of,
    trimmed,
    without_leaves,
)
from jbayes.planner import (
    count_states,
    require_target,
)
from jbayes.results import Evidence
from jbayes.sampling import Draws

if TYPE_CHECKING:
    from jaxtyping import Array

Method = Literal["exact", "quadrature", "importance", "bridge", "smc", "laplace"]

# The Laplace approximation factorises a dense matrix, of at most this size.
MOST_LAPLACE = 500
# A larger standard error is itself too uncertain to be quoted.
_LARGEST_SE = 0.5


@entry_point
def compute(
    key: Array,
    target: Target | Batch,
    *,
    method: Method | None = None,
    draws: Values | None = None,
    tolerance: float = 0.005,
    distributed: bool = True,
) -> Evidence:
    """The log marginal likelihood of a target's observations, with its standard error. It warns if that is unreliable.

    What the planner proves conjugate is integrated out exactly. What is left gets the first of these that passes its
    own checks: quadrature in up to three dimensions, importance sampling about a single mode, bridge sampling from
    converged chains, tempered sequential Monte Carlo.

    What can be integrated out is a Gaussian block, alone or with a precision that scales all of it; Gamma, Beta,
    Dirichlet and Wishart variables; and independent labels and Markov chains. Of blocks that share a term, it
    integrates those that leave the least. An estimate that falls short of a known mode's mass is not reliable. For a
    target from ``from_log_density``, the result is the integral of the density as written. The model may hold a solver
    that has only a reverse-mode gradient, such as ``odeint``. A Gaussian field with large crossed factors may
    have up to 3,000 effects beside the largest one's. Beyond that it raises :class:`~jbayes.errors.ModelError`.

    The data sets of a batch are computed one by one if they may have several modes or fail a check, if the model holds
    a solver, if fewer than 16 share a shape, or if ``draws`` or a ``method`` other than ``"importance"`` or
    ``"laplace"`` is given. Unless the posterior is proved log-concave, the search for modes takes most of a batch's
    time. In up to three dimensions a data set gets quadrature if draws cannot reach the tolerance. One that shows a
    heavy tail, and is not proved log-concave, gets quadrature, a bridge that is checked along the tail, or SMC.

    Args:
        key: A JAX random key.
        target: Parameters that it is conditioned on stay fixed, and their priors do not count. Each data set of a
            batch gets its own method and verdict.
        method: One of those by name, ``"exact"``, or ``"laplace"`` for the approximation at the highest mode.
        draws: Posterior draws, shaped (chain, draw, ...), to fit the proposal to in place of new ones.
        tolerance: The standard error to aim for. Effort is capped, so read ``se``.
        distributed: Whether processes that ``jax.distributed`` has joined share the data sets of a batch.

    >>> model = jb.Model(p=dist.Beta(1.0, 1.0), y=lambda p: dist.Binomial(9, p))
    >>> result = jb.evidence.compute(jax.random.key(0), model.condition(y=6))
    >>> result.method, round(float(np.exp(result.log_evidence)), 6)
    ('exact', 0.1)
    """
    require_target(member_of(target), "evidence.compute")
    if method is not None and method not in get_args(Method):
        raise DataError(f"method must be one of {', '.join(map(repr, get_args(Method)))}, not {method!r:.60}.")
    if not isinstance(tolerance, numbers.Real) or not 0 < float(tolerance) < math.inf:
        raise DataError(f"tolerance must be a positive number, not {tolerance!r:.60}.")
    if draws is not None and method not in (None, "importance", "bridge"):
        raise DataError(f"method={method!r} has no use for draws. Leave one of the two out.")
    if isinstance(target, Batch):
        return _of_batch(variates.as_key(key), target, method, draws, float(tolerance), distributed)
    result = evidence_of(variates.as_key(key), target, {}, (), method, draws, float(tolerance))
    if result.reasons:
        warn(" ".join(["The evidence is not reliable.", *result.reasons]), ConvergenceWarning)
    return result


def _of_batch(
    key: Array, batch: Batch, method: Method | None, draws: Any, tolerance: float, distributed: bool
) -> Evidence:
    if (exact := exact_evidences(batch)) is not None:
        return exact
    arrays = None if draws is None else batch._latent(draws, partial=True)
    heavy: set[int] = set()

    def one(key: Array, index: int, target: Target) -> dict[str, Any]:
        own: Any = arrays and {name: trimmed(target, name, array[index]) for name, array in arrays.items()}
        own = draws.at(index) if isinstance(draws, Draws) else own
        return vars(evidence_of(key, target, {}, (), method, own, tolerance, heavy_tail=index in heavy))

    def at_once(hosts: Hosts) -> dict[int, Any]:
        found = about_modes(key, batch, method, tolerance, hosts) if draws is None else {}
        heavy.update(index for index, own in found.items() if own is None)
        return {index: own for index, own in found.items() if own is not None}

    return Evidence(**gathered(batch, for_each(key, batch, distributed, one, at_once), "evidence"))


def evidence_of(
    key: Array,
    target: Target,
    held: Values,
    unscored: Collection[str],
    method: Method | None = None,
    draws: Values | None = None,
    tolerance: float = 0.005,
    heavy_tail: bool = False,
) -> Evidence:
    """A posterior that is known to have a ``heavy_tail`` gets no importance sampling about its mode."""
    target, leaves = without_leaves(target, [*held, *unscored])
    reduced = reduce(target, held, unscored, may_sum=method in (None, "exact"))
    left = (*reduced.continuous, *reduced.discrete)
    if not left:
        found = Estimate(_whole(reduced), np.float64(0), "exact")
        if not tracing() and not found.log_evidence < np.inf:
            raise ModelError(NOT_FINITE.format(", ".join(reduced.integrated) or "nothing"))
    elif tracing():
        raise ModelError(f"Only an exact evidence can be traced, and {', '.join(left)} cannot be integrated exactly.")
    elif count_states(reduced.graph, left) < math.inf and method in (None, "exact"):
        found = _quadrature.by_summing(reduced)
    else:
        found, reduced = _estimate(key, reduced, unscored, method, draws, tolerance, heavy_tail)
        if found.method != "laplace" and not found.reasons and not found.se < _LARGEST_SE:
            found = found._replace(reasons=(f"Its standard error is {found.se:.2g}.",))
    result = labelled(reduced, found)
    return dataclasses.replace(result, integrated=(*result.integrated, *leaves))


@jit
def _whole(reduced: Reduced) -> Array:
    return reduced.log_density(jnp.zeros(0), {})


def _estimate(
    key: Array,
    reduced: Reduced,
    unscored: Collection[str],
    method: Method | None,
    draws: Any,
    tolerance: float,
    heavy_tail: bool,
) -> tuple[Estimate, Reduced]:
    """The first method that passes its checks, and the reduction that it used."""
    keys, left = list(variates.split(key, 5)), ", ".join((*reduced.continuous, *reduced.discrete))
    rng = variates.host_generator(keys[0])
    for name in reduced.continuous:
        if reduced.graph.variables[name].unconstrained_size is None:
            raise ModelError(f"NumPyro cannot map the support of {name} to real numbers. Condition on it.")
    if method == "exact":
        raise ModelError(f"{left} cannot be integrated out exactly. Leave method out.")

    found = by_field(keys[4], reduced, draws, tolerance) if method is None else None
    # In many dimensions no other method would do better.
    if found and (not found.reasons or reduced.size > MOST_LAPLACE):
        return found, dataclasses.replace(reduced, integrals=())

    modes = Modes([], False)

    @functools.cache
    def is_modest_and_smooth() -> bool:
        return reduced.size <= MODEST and not smoothness_fault(reduced)

    def checked(found: Estimate) -> Estimate:
        return held_to_mode(rng, reduced, modes.modes[0], found) if modes.modes else found

    def tempered() -> tuple[Estimate, Reduced]:
        kept = reduce(reduced.target, reduced.held, unscored, keep_prior=True)
        return checked(by_tempering(keys[1], kept, tolerance)), kept

    if method == "smc" or (method is None and reduced.discrete):
        return tempered()
    if reduced.discrete:
        raise ModelError(f"method={method!r} needs continuous variables, but {left} is left. Use method='smc'.")
    if method in ("laplace", "quadrature"):
        return _at_modes(keys[2], reduced, method, tolerance), reduced
    few = reduced.size in _quadrature.NODES and method is None
    if method != "bridge" and (few or draws is None) and is_modest_and_smooth():
        reduced.compile_ahead()
        if not (few or heavy_tail):
            compile_importance_ahead(keys[4], reduced)
        modes = find_modes(keys[2], reduced)
    if few and modes.complete and (found := _quadrature.by_quadrature(reduced, modes.modes, tolerance)):
        return found, reduced
    if len(modes.modes) > 1 and method is None:
        return tempered()
    if modes.complete and len(modes.modes) == 1 and draws is None and not heavy_tail:
        found = by_importance(keys[4], reduced, Proposal.at(modes.modes[0]), tolerance)
        if method or not found.reasons:
            return found, reduced
    vectors, centered, faults = posterior_vectors(keys[3], reduced, draws)
    may_temper = method is None and not reduced.may_be_infinite
    if faults and may_temper:
        return tempered()
    if method == "importance":
        found = by_importance(keys[4], centered, Proposal.fit(vectors.reshape(-1, reduced.size)), tolerance)
    else:
        found = checked(by_bridge(rng, centered, vectors))
        if method is None and not found.reasons and may_have_tail(reduced) and is_modest_and_smooth():
            fit = Proposal.at(modes.modes[0]) if modes.modes else Proposal.fit(vectors.reshape(-1, reduced.size))
            found = with_tails(variates.fold_in(keys[1], 1), reduced, fit, found, tolerance)
    return tempered() if found.reasons and may_temper else (found._replace(reasons=(*faults, *found.reasons)), reduced)


def _at_modes(key: Array, reduced: Reduced, method: str, tolerance: float) -> Estimate:
    most = MOST_LAPLACE if method == "laplace" else max(_quadrature.NODES)
    if fault := smoothness_fault(reduced) or (reduced.size > most and f"{reduced.size:,} dimensions are left"):
        raise ModelError(f"method={method!r} needs a smooth density in up to {most} dimensions, but {fault}.")
    modes, complete = find_modes(key, reduced)
    if not modes:
        raise ModelError(f"method={method!r} needs a mode with curvature, and none was found. Leave method out.")
    if method == "laplace":
        reasons = (f"The Laplace approximation is of one of {len(modes)} modes.",) if len(modes) > 1 else ()
        return Estimate(modes[0].log_mass, np.float64(np.nan), "laplace", reasons)
    found = _quadrature.by_quadrature(reduced, modes, math.inf) or Estimate(np.nan, np.nan, "quadrature")
    sound = complete and found.se < tolerance
    return found if sound else found._replace(reasons=("The quadrature did not settle, or may have missed a mode.",))
