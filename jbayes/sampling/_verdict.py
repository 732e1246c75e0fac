"""Judging what a run recorded, and the warnings that follow."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpyro.distributions import constraints

from jbayes import diagnostics
from jbayes._core.inputs import warn
from jbayes._core.precision import float_dtype, tracing
from jbayes.diagnostics import Running, check_each, from_sums
from jbayes.errors import ConvergenceWarning, PrecisionWarning
from jbayes.models import Batch, Target
from jbayes.planner import graph_of
from jbayes.sampling._record import Record

if TYPE_CHECKING:
    from jbayes.sampling._draws import Draws

# The highest diagonal that can vary in a matrix with this support. The entries above it are fixed or mirrored.
_FREE_DIAGONAL = {
    type(constraints.corr_cholesky): -1,
    type(constraints.corr_matrix): -1,
    type(constraints.lower_cholesky): 0,
    type(constraints.softplus_lower_cholesky): 0,
}
# A larger share of divergent steps is a sign of a region that the chains cannot enter.
_MOST_DIVERGENT = 0.002
# The parameters of a location-scale family that set its width.
_SCALES = frozenset(["scale", "scale_tril", "covariance_matrix", "precision_matrix"])
# Rounding is measured on this many chains, and may make a difference of log densities this far wrong.
_ROUNDED_CHAINS, _MOST_ROUNDING = 16, 0.03


def free_entries(target: Target, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The latent variables' draws or running figures, without the entries that a support fixes, which look frozen."""
    free = {}
    for name in (name for name in target.latent if name in arrays):
        variable, value = target.variables[name], arrays[name]
        if type(variable.support) in _FREE_DIAGONAL:
            index = (..., *np.tril_indices(variable.shape[-1], _FREE_DIAGONAL[type(variable.support)]))
            value = jax.tree.map(lambda leaf: leaf[index], value)  # noqa: B023
        if jax.tree.leaves(value)[0].size and variable.unconstrained_size != 0:
            free[name] = value
    return free


def angles(target: Target, names: Any) -> tuple[str, ...]:
    return tuple(name for name in names if target.variables[name].circular)


def running_figures(record: Record, drawn: int, superchains: Any) -> dict[str, Running]:
    axis, lengths = len(record.leading) - 1, (record.num_draws, drawn)
    return {
        name: from_sums(record.origins[name], sums, axis, lengths, superchains) for name, sums in record.sums.items()
    }


def judge(
    target: Target, stored: Mapping[str, Any], running: Mapping[str, Running], superchains: Any
) -> diagnostics.Convergence:
    free, summed = free_entries(target, stored), free_entries(target, running)
    found = diagnostics.Convergence(True)
    if free or not summed:
        found = diagnostics.check(free, superchains, circular=angles(target, free))
    if not (reasons := [reason for name, figures in summed.items() for reason in figures.reasons(name)]):
        return found
    shortfall = max(found._shortfall or 1, *(figures.shortfall().max() for figures in summed.values()))
    return diagnostics.Convergence(False, (*found.reasons, *reasons), float(shortfall))


def judge_each(
    member: Target, stored: Mapping[str, Any], running: Mapping[str, Running], superchains: Any, min_ess: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """For each data set: whether it has converged, and how many times longer it must run to do so with ``min_ess``."""
    free, count = free_entries(member, stored), len(jax.tree.leaves((stored, running))[0])
    converged, shortfall = np.ones(count, bool), np.ones(count)
    if free:
        converged, needed, ess = check_each(free, superchains, angles(member, free), exactly=bool(min_ess))
        # A fault that length does not measure, such as a frozen chain, still earns a longer run.
        shortfall = np.fmax(np.where(converged, 1, np.where(needed > 1, needed, 4)), (min_ess or 0) / ess)
    for figures in free_entries(member, running).values():
        converged = converged & (figures.shortfall().reshape(count, -1).max(1) <= 1)
        both = np.maximum(figures.shortfall(), figures.shortfall(min_ess or 0))
        shortfall = np.maximum(shortfall, both.reshape(count, -1).max(1))
    return converged, shortfall


def too_divergent(divergent: Any, steps: Any) -> Any:
    """From the counts of each chain, for each data set if there are several."""
    return divergent.sum(-1) > _MOST_DIVERGENT * steps.sum(-1)


def diverged(draws: Draws) -> Any:
    return too_divergent(draws.num_divergent, draws._steps)


def verdict(draws: Draws) -> diagnostics.Convergence:
    """What the draws of one target and their divergences show."""
    found = judge(draws.target, draws._stored, draws._running, draws.superchains)
    if tracing():
        return diagnostics.Convergence(found.converged & ~diverged(draws))
    if not diverged(draws):
        return found
    reason = (
        f"HMC diverged in {draws.num_divergent.sum() / draws._steps.sum():.1%} of its steps, so the draws may miss a "
        f"narrow part of the posterior. {_divergence_advice(draws.target)}"
    )
    return diagnostics.Convergence(False, (reason, *found.reasons), found._shortfall)


def _divergence_advice(target: Target) -> str:
    graph = graph_of(target)
    for name in sorted(graph.latent, key=lambda name: -graph.variables[name].size):
        term = graph.terms[name]
        scales = [parent for parent in graph.latent if term.uses(parent) & _SCALES]
        if scales and "loc" in term.nodes:
            return (
                f"{name} is scaled by {', '.join(scales)}, which makes a funnel. Write {name} in the non-centred form: "
                "a standard variable, times that scale."
            )
    return (
        "Its curvature varies too much for one step size. Give tighter priors to scales and to whatever the data say "
        "little about, and plot the draws in pairs to find a funnel, a sharp bend or a wall."
    )


def warn_of_faults(draws: Draws) -> None:
    sentences = []
    if isinstance(batch := draws.target, Batch):
        if (failed := ~draws.converged & (draws._steps[:, 0] > 0)).any():
            sentences += [f"The chains of {batch._describe(failed)} have not converged.", *draws.convergence.reasons]
    elif not draws.converged:
        sentences += ["The chains have not converged.", *draws.convergence.reasons]
    if draws.interrupted:
        sentences.insert(0, "The run was interrupted, and these are its draws so far.")
    if sentences:
        warn(" ".join(sentences), ConvergenceWarning)


def warn_of_rounding(target: Target | Batch, last: Mapping[str, np.ndarray]) -> None:
    """In float32, compare the log density at the chains' ``last`` values with that in float64."""
    if float_dtype() == np.float64:
        return
    chains = (slice(None),) * isinstance(target, Batch) + (slice(_ROUNDED_CHAINS),)
    values = {name: value[chains] for name, value in last.items()}
    rounded = np.asarray(inspect.unwrap(type(target).log_density)(target, values))
    with np.errstate(all="ignore"):
        spread = np.std(rounded - target.log_density(values), axis=-1)
        # With few chains, the spacing of the numbers is the surer measure.
        error = np.sqrt(2) * np.fmax(spread, np.abs(np.spacing(rounded)).max(-1) / np.sqrt(12))
    if (flags := error > _MOST_ROUNDING).any():
        where = f" in {target._describe(flags)}" if isinstance(target, Batch) else ""
        warn(
            f"In float32, rounding moves differences of the log density by about {np.nanmax(error):.2g}{where}, so "
            "the draws may be wrong. Leave dtype out to compute in float64.",
            PrecisionWarning,
        )
