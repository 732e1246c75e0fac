"""Running chains until they have done what was asked, and judging them."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm.auto import tqdm

from jbayes import diagnostics
from jbayes._numerics import variates
from jbayes._numerics.inputs import warn
from jbayes._numerics.pieces import Workers, memory_limit
from jbayes._numerics.precision import float_dtype, tracing
from jbayes.errors import ConvergenceWarning
from jbayes.mcmc import Kernel
from jbayes.mcmc._runner import Lengths, Run, Totals, run_traced
from jbayes.models import Target
from jbayes.models._evaluate import working_bytes
from jbayes.models._program import Values
from jbayes.sampling._draws import Draws, free_entries
from jbayes.sampling._settings import Settings
from jbayes.sampling._starts import superchains_for

if TYPE_CHECKING:
    from jaxtyping import Array

# From a key, the number of chains and each chain's superchain, the start of each chain.
Starter = Callable[["Array", int, np.ndarray | None], dict[str, Any]]

# Each further attempt: how many times longer than the first it is, and the largest shortfall that it is tried for.
_ATTEMPTS = ((4, sys.float_info.max), (16, 8))
# A larger share of divergent steps is a sign of a region that the chains cannot enter.
_MOST_DIVERGENT = 0.002


def run_chains(
    key: Array,
    target: Target,
    kernel: Kernel,
    starter: Starter,
    settings: Settings,
    *,
    nested: bool = True,
    reads_target: bool = True,
) -> Draws:
    """``nested`` says that ``starter`` honours superchains.

    A kernel that holds its own statistics in place of the data has ``reads_target=False``, and the data then stay where
    they are.
    """
    schedule, size = kernel.schedule(target), sum(target.variables[name].size for name in target.latent)
    work = schedule.work or working_bytes(target) // float_dtype().itemsize
    num_chains, lengths = settings.resolve(schedule, size, work)
    superchains = superchains_for(num_chains) if nested else None
    start_key, key = variates.split(variates.as_key(key))
    starts, kernel = starter(start_key, num_chains, superchains), kernel.prepare(target)
    seen = target if reads_target else Target(target.program)
    if tracing():
        return _judged(target, superchains, *run_traced(key, kernel, seen, starts, lengths))

    hidden = not sys.stderr.isatty() if settings.progress is None else not settings.progress
    bar = tqdm(total=0, unit="step", desc="Sampling", disable=hidden, delay=settings.progress is None)
    with bar, Workers() as workers:

        def attempt(key: Array, starts: Values, lengths: Lengths) -> tuple[Run, Draws]:
            bar.total += lengths.total
            run = Run(workers, key, kernel, seen, starts, work * float_dtype().itemsize, bar.update)
            run.warm_up(lengths)
            return run, _judged(target, superchains, run.draw(lengths.num_draws, lengths.thin), run.totals)

        (run, draws), first = attempt(key, starts, lengths), lengths
        for factor, most in _ATTEMPTS if settings.may_lengthen else ():
            if (draws.convergence._shortfall or math.inf) > most:
                break
            lengths = Lengths(factor * first.num_warmup, first.num_draws, factor * first.thin)
            starts = {name: value[:, -1].copy() for name, value in draws._latent.items()}
            del draws
            run, draws = attempt(variates.fold_in(key, 2**31 + factor), starts, lengths)
        if settings.min_ess:
            draws = _reach_ess(run, draws, lengths, settings, bar)
    _warn_of_faults(draws, run.totals)
    return draws


def _judged(target: Target, superchains: Any, values: Values, totals: Totals) -> Draws:
    free = free_entries(target, values)
    circular = tuple(name for name in free if target.variables[name].circular)
    names = tuple(name for name, variable in target.variables.items() if variable.role in ("latent", "derived"))
    convergence = diagnostics.check(free, superchains, circular=circular)
    rate, undefined, divergent = totals.accepted / totals.steps, *(count.astype(int) for count in totals[2:])
    return Draws(dict(values), target, convergence, rate, undefined, divergent, superchains, names, circular)


def _least_ess(draws: Draws) -> float:
    """Components that never change, such as a label that is certain, have no ESS."""
    free = free_entries(draws.target, draws._latent)
    table = diagnostics.summary(free, circular=draws._circular)
    return float(np.nanmin(table.loc[table["sd"] > 0, ["ess_bulk", "ess_tail"]].to_numpy(), initial=np.inf))


def _reach_ess(run: Run, draws: Draws, lengths: Lengths, settings: Settings, bar: Any) -> Draws:
    """Keep more draws of the same chains, with the tuning still frozen."""
    count, wanted = lengths.num_draws, float(settings.min_ess or 0)
    # Joining old draws to new ones holds each twice.
    room = int(memory_limit() / 2 // sum(value[:, 0].nbytes for value in draws._latent.values()))
    cap = min(settings.max_draws or 100 * count, room)
    while (ess := _least_ess(draws) if count >= 4 else 1.0) < wanted:
        if count >= cap:
            remedy = "Memory holds no more: raise thin" if count >= room else "Raise max_draws or thin"
            warn(f"ESS is {ess:,.0f} after {count:,} draws, below min_ess={wanted:g}. {remedy}.", ConvergenceWarning)
            break
        more = min(cap - count, math.ceil(count * min(1.15 * wanted / ess - 1, 9)))
        bar.total, count = bar.total + more * lengths.thin, count + more
        values = {name: np.concatenate([draws[name], new], 1) for name, new in run.draw(more, lengths.thin).items()}
        draws = dataclasses.replace(draws, _latent=values)
    return _judged(draws.target, draws.superchains, draws._latent, run.totals)


def _warn_of_faults(draws: Draws, totals: Totals) -> None:
    sentences = [] if draws.converged else ["The chains have not converged.", *draws.convergence.reasons]
    if (share := totals.divergent.sum() / totals.steps.sum()) > _MOST_DIVERGENT:
        sentences.append(
            f"HMC diverged in {share:.1%} of its steps, so the draws may miss a narrow part of the posterior. Write "
            "group effects in the non-centred form, or use jb.mcmc.hmc(target_acceptance=0.95)."
        )
    if sentences:
        warn(" ".join(sentences), ConvergenceWarning)
