"""The faults of a run in words: one sentence of each kind, about the component where it is worst."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jbayes.diagnostics._chain_tests import Suspects
from jbayes.diagnostics._ess import MIN_ESS
from jbayes.diagnostics._faults import Examination
from jbayes.diagnostics._rhat import MAX_RHAT


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _chains(suspects: Suspects, component: int) -> str:
    others = int(suspects.count[component]) - 1
    return f"Chain {suspects.first[component]}" + (f", like {_count(others, 'other')}," if others else "")


def _not_finite(run: Examination, worst: int, name: str) -> str:
    x = run.components.take(worst, worst + 1)[0]
    chain, draw = np.argwhere(~np.isfinite(x))[0]
    return (
        f"{name} is not finite: it is {x[chain, draw]} in chain {chain} at draw {draw}. "
        "Look for overflow, or for an improper posterior."
    )


def _frozen(run: Examination, worst: int, name: str) -> str:
    found, count = run.findings.chains, run.components.num_chains
    remedy = "Check the start, and shrink the proposal or lengthen the warm-up."
    if found.move_rate[worst] == 0:
        which = "Chain 0 is" if count == 1 else f"Chains 0 to {count - 1} are all"
        return f"{which} frozen: {name} never moves. {remedy}"
    return (
        f"{_chains(found.frozen, worst)} is frozen: it never moves in {name}, "
        f"although {100 * found.move_rate[worst]:.3g}% of all steps do. {remedy}"
    )


def _regions(run: Examination, worst: int, name: str) -> str:
    return (
        f"Chains sit in different regions of {name}: each has settled, yet {run.findings.chains.separation[worst]:.0%} "
        "of the variance lies between them. If these are separate modes, the draws do not weigh them correctly: use a "
        "kernel that crosses between them, or rule all but one out. Otherwise run longer chains."
    )


def _stragglers(run: Examination, worst: int, name: str) -> str:
    return (
        f"{_chains(run.findings.chains.stragglers, worst)} never enters the central 80% of {name}. "
        "Lengthen the warm-up; if it stays away, it has found another mode."
    )


def _too_short(run: Examination, *_: Any) -> str:
    return (
        f"With {_count(run.components.num_chains, 'chain')} of {_count(run.components.num_draws, 'draw')}, convergence "
        "cannot be judged. Take more draws, or pass superchains if groups of many chains share a start."
    )


def _rhat(run: Examination, worst: int, name: str) -> str:
    figures = run.findings.figures
    value = float(figures.rhat[worst])
    # The shortest form that still shows the figure to be over the limit.
    digits = next((d for d in (2, 3, 4) if round(value, d) > MAX_RHAT), 5)
    aspect = "spread" if figures.rhat_spread[worst] > figures.rhat_location[worst] else "location"
    if run.findings.chains.drift[worst] > max(0.01, (1 - 1 / value**2) / 2):
        cause = "all chains are still drifting the same way. Lengthen the warm-up."
    elif run.nested:
        cause = f"the superchains differ in {aspect}. Lengthen the warm-up, or give each superchain more draws."
    else:
        subject = "the chains" if run.components.num_chains > 1 else "the two halves of the chain"
        cause = f"{subject} differ in {aspect}. Run longer, or reparameterise the model."
    return f"{'Nested R-hat' if run.nested else 'R-hat'} is {value:.{digits}f} for {name}, above {MAX_RHAT}: {cause}"


def _ess(run: Examination, worst: int, name: str) -> str:
    figures = run.findings.figures
    value = float(figures.ess[worst])
    kind = "Tail" if figures.ess_tail[worst] < figures.ess_bulk[worst] else "Bulk"
    return (
        f"{kind} ESS is {math.floor(value)} for {name}, below {MIN_ESS}. "
        f"Take at least {math.ceil(MIN_ESS / value)} times as many draws."
    )


def explain(run: Examination) -> tuple[str, ...]:
    faults, figures, chains = run.faults, run.findings.figures, run.findings.chains
    # For each fault: the components that have it, how bad it is in each, and its sentence.
    table: list[tuple[Any, Any, Callable[[Examination, int, str], str]]] = [
        (faults.not_finite, faults.not_finite, _not_finite),
        (faults.frozen, np.where(chains.move_rate == 0, np.inf, chains.frozen.count), _frozen),
        (faults.regions, chains.separation, _regions),
        (faults.stragglers, chains.stragglers.count, _stragglers),
        (faults.too_short, faults.too_short, _too_short),
        (faults.rhat, figures.rhat, _rhat),
        (faults.ess, -figures.ess, _ess),
    ]
    reasons, names = [], run.components.names()
    for flags, badness, describe in table:
        if len(flagged := np.flatnonzero(flags)):
            worst = int(flagged[badness[flagged].argmax()])
            others = f" (and {_count(len(flagged) - 1, 'more component')})" if len(flagged) > 1 else ""
            reasons.append(describe(run, worst, names[worst] + others))
    return tuple(reasons)
