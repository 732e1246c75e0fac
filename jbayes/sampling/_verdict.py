"""Judging what a run recorded, and the warnings that follow."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from numpyro.distributions import constraints

from jbayes import diagnostics
from jbayes._core.inputs import warn
from jbayes._core.precision import float_dtype, tracing
from jbayes.diagnostics import Mixing, Running, check_each, from_sums
from jbayes.errors import PrecisionWarning
from jbayes.models import Batch, Target
from jbayes.planner import ROUNDING, SCALES, graph_of, is_linear
from jbayes.sampling._programs import Totals
from jbayes.sampling._record import Record
from jbayes.sampling._stopping import FAILED_WARMUP

MISSED = (
    "A search from other starts found a mode that the chains never visit and that may hold a share of the mass, so the "
    "draws describe only a part of the posterior. Start chains in each mode with init=, or rule all but one out."
)
UNSEARCHED = "The run was interrupted before the search for other modes had ended."
# The highest diagonal that can vary in a matrix with this support. The entries above it are fixed or mirrored.
_FREE_DIAGONAL = {
    type(constraints.corr_cholesky): -1,
    type(constraints.corr_matrix): -1,
    type(constraints.lower_cholesky): 0,
    type(constraints.softplus_lower_cholesky): 0,
}
# A larger share of divergent steps is a sign of a region that the chains cannot enter.
_MOST_DIVERGENT = 0.002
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
    lengths = record.num_draws, drawn
    return {name: from_sums(record.origins[name], sums, 1, lengths, superchains) for name, sums in record.sums.items()}


def judge_each(
    member: Target, stored: Mapping[str, Any], running: Mapping[str, Running], superchains: Any, **effort: Any
) -> Mixing:
    """``effort`` says how well the ESS must be known, as in :func:`check_each`."""
    free, count = free_entries(member, stored), len(jax.tree.leaves((stored, running))[0])
    mixed, shortfall, ess, apart = np.ones(count, bool), np.ones(count), np.full(count, np.inf), np.zeros(count, bool)
    if free:
        mixed, needed, ess, apart = check_each(free, superchains, angles(member, free), **effort)
        # Length does not measure a fault such as a frozen chain, and going on would not mend it.
        shortfall = np.where(mixed, 1, np.where(needed > 1, needed, FAILED_WARMUP))
    for figures in free_entries(member, running).values():
        needed = figures.shortfall().reshape(count, -1).max(1)
        mixed, shortfall = mixed & (needed <= 1), np.maximum(shortfall, needed)
        ess = np.fmin(ess, np.fmin.reduce(figures.ess_bulk.reshape(count, -1), 1))
    return Mixing(mixed, shortfall, np.fmax(ess, 1), apart)


def too_divergent(divergent: Any, steps: Any) -> Any:
    """From the counts of each chain, for each data set if there are several."""
    return divergent.sum(-1) > _MOST_DIVERGENT * steps.sum(-1)


def verdict(
    target: Target, stored: Mapping[str, Any], running: Mapping[str, Running], superchains: Any, totals: Totals
) -> diagnostics.Convergence:
    """What the draws of one target and their divergences show, with the reasons."""
    free, summed = free_entries(target, stored), free_entries(target, running)
    found, diverged = diagnostics.Convergence(True), too_divergent(totals.divergent, totals.steps)
    if free or not summed:
        found = diagnostics.check(free, superchains, circular=angles(target, free))
    if tracing():
        return diagnostics.Convergence(found.converged & ~diverged)
    reasons = (*found.reasons, *(reason for name, figures in summed.items() for reason in figures.reasons(name)))
    if diverged and totals.undefined.any() and is_linear(target):
        reasons = (ROUNDING, *reasons)
    elif diverged:
        share = totals.divergent.sum() / totals.steps.sum()
        narrow = f"HMC diverged in {share:.1%} of its steps, so the draws may miss a narrow part of the posterior."
        reasons = (f"{narrow} {_divergence_advice(target)}", *reasons)
    return diagnostics.Convergence(bool(found) and not reasons, reasons)


def _divergence_advice(target: Target) -> str:
    graph = graph_of(target)
    for name in sorted(graph.latent, key=lambda name: -graph.variables[name].size):
        term = graph.terms[name]
        scales = [parent for parent in graph.latent if term.uses(parent) & SCALES]
        if scales and "loc" in term.nodes:
            return (
                f"{name} is scaled by {', '.join(scales)}, which makes a funnel. Unless jb.plan shows {name} as "
                "non-centred, write it so: a standard variable, times that scale. Or keep the scale's prior from 0."
            )
    return (
        "Its curvature varies too much for one step size. Give tighter priors to scales and to whatever the data say "
        "little about, and plot the draws in pairs to find a funnel, a sharp bend or a wall."
    )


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
