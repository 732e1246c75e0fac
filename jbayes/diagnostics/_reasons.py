"""The faults of a run in words: one sentence of each kind, about the component where it is worst."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jbayes._core.records import record
from jbayes.diagnostics._ess import MIN_ESS
from jbayes.diagnostics._figures import Figures
from jbayes.diagnostics._rhat import MAX_RHAT

if TYPE_CHECKING:
    from jaxtyping import Array, Bool

    from jbayes.diagnostics._components import Components
    from jbayes.diagnostics._screen import Screen, Suspects


@record
class Faults:
    """Which components have each fault, and whether the chains are too short to be compared at all."""

    not_finite: Bool[Array, " component"]
    frozen: Bool[Array, " component"]
    regions: Bool[Array, " component"]
    stragglers: Bool[Array, " component"]
    rhat: Bool[Array, " component"]
    ess: Bool[Array, " component"]
    too_short: bool


class Findings(NamedTuple):
    """The faults and what they rest on. ``exact`` tells which of the ``figures`` are rank-based, not estimated."""

    components: Components
    nested: bool
    faults: Faults
    screen: Screen
    figures: Figures
    exact: Bool[np.ndarray, " component"]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _worst(components: Components, flags: Any, badness: Any) -> tuple[int, str]:
    """The flagged component with the most ``badness``, and its name with a count of the others."""
    flagged = np.flatnonzero(flags)
    worst = int(flagged[np.argmax(np.asarray(badness)[flagged])])
    others = f" (and {_count(len(flagged) - 1, 'more component')})" if len(flagged) > 1 else ""
    return worst, components.name(worst) + others


def _chains(suspects: Suspects, component: int) -> str:
    others = int(suspects.count[component]) - 1
    return f"Chain {suspects.first[component]}" + (f", like {_count(others, 'other')}," if others else "")


def _not_finite(components: Components, flags: Any) -> str:
    worst, name = _worst(components, flags, flags)
    x = components.take(worst, worst + 1)[0]
    chain, draw = np.argwhere(~np.isfinite(x))[0]
    return (
        f"{name} is not finite: it is {x[chain, draw]} in chain {chain} at draw {draw}. "
        "Look for overflow, or for an improper posterior."
    )


def _frozen(components: Components, flags: Any, found: Screen) -> str:
    worst, name = _worst(components, flags, found.frozen.count)
    remedy = "Check the start, and shrink the proposal or lengthen the warm-up."
    if found.move_rate[worst] == 0:
        which = "Chain 0 is" if components.num_chains == 1 else f"Chains 0 to {components.num_chains - 1} are all"
        return f"{which} frozen: {name} never moves. {remedy}"
    return (
        f"{_chains(found.frozen, worst)} is frozen: it never moves in {name}, "
        f"although {100 * found.move_rate[worst]:.3g}% of all steps do. {remedy}"
    )


def _regions(components: Components, flags: Any, found: Screen) -> str:
    worst, name = _worst(components, flags, found.separation)
    return (
        f"Chains sit in different regions of {name}: each has settled, yet {found.separation[worst]:.0%} of the "
        "variance lies between them. If these are separate modes, the draws do not weigh them correctly: use a kernel "
        "that crosses between them, or rule all but one out. Otherwise run longer chains."
    )


def _stragglers(components: Components, flags: Any, found: Screen) -> str:
    worst, name = _worst(components, flags, found.stragglers.count)
    return (
        f"{_chains(found.stragglers, worst)} never enters the central 80% of {name}. "
        "Lengthen the warm-up; if it stays away, it has found another mode."
    )


def _rhat(findings: Findings) -> str:
    components, nested, faults, found, figures, exact = findings
    worst, name = _worst(components, faults.rhat, figures.rhat)
    value = float(figures.rhat[worst])
    # The shortest form that still shows the figure to be over the limit.
    digits = next((d for d in (2, 3, 4) if round(value, d) > MAX_RHAT), 5)
    aspect = "spread" if figures.rhat_spread[worst] > figures.rhat_location[worst] else "location"
    if found.drift[worst] > max(0.01, (1 - 1 / value**2) / 2):
        cause = "all chains are still drifting the same way. Lengthen the warm-up."
    elif nested:
        cause = f"the superchains differ in {aspect}. Lengthen the warm-up, or give each superchain more draws."
    else:
        subject = "the chains" if components.num_chains > 1 else "the two halves of the chain"
        cause = f"{subject} differ in {aspect}. Run longer, or reparameterise the model."
    kind = "Nested R-hat" if nested else "R-hat"
    return f"{kind} is {'' if exact[worst] else 'about '}{value:.{digits}f} for {name}, above {MAX_RHAT}: {cause}"


def _ess(components: Components, flags: Any, figures: Figures, exact: Any) -> str:
    worst, name = _worst(components, flags, -figures.ess)
    value = float(figures.ess[worst])
    kind = "Tail" if figures.ess_tail[worst] < figures.ess_bulk[worst] else "Bulk"
    # Batch means overstate a small ESS.
    return (
        f"{kind} ESS is {'' if exact[worst] else 'at most about '}{math.floor(value)} for {name}, below {MIN_ESS}. "
        f"Take at least {math.ceil(MIN_ESS / value)} times as many draws."
    )


def explain(findings: Findings) -> tuple[str, ...]:
    components, _, faults, found, figures, exact = findings
    reasons = []
    if faults.not_finite.any():
        reasons.append(_not_finite(components, faults.not_finite))
    for flags, describe in ((faults.frozen, _frozen), (faults.regions, _regions), (faults.stragglers, _stragglers)):
        if flags.any():
            reasons.append(describe(components, flags, found))
    if faults.too_short:
        reasons.append(
            f"With {_count(components.num_chains, 'chain')} of {_count(components.num_draws, 'draw')}, convergence "
            "cannot be judged. Take more draws, or pass superchains if groups of many chains share a start."
        )
    if faults.rhat.any():
        reasons.append(_rhat(findings))
    if faults.ess.any():
        reasons.append(_ess(components, faults.ess, figures, exact))
    return tuple(reasons)
