"""Which components of a run have which fault, by their rank-based figures and by the tests of single chains."""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jbayes._core.precision import array_module, tracing
from jbayes.diagnostics._chain_tests import ChainTests, chain_tests
from jbayes.diagnostics._components import Components
from jbayes.diagnostics._ess import MIN_ESS, has_ess
from jbayes.diagnostics._figures import Figures, rank_based_figures
from jbayes.diagnostics._ranks import rank
from jbayes.diagnostics._rhat import MAX_RHAT, Superchains, has_rhat, least_to_split, rhat_shortfall

if TYPE_CHECKING:
    from jaxtyping import Array, Bool

# Thinning leaves at least these many draws: few enough to be cheap, and enough for a good run to pass clearly. A group
# is what R-hat compares: a superchain, or else a chain.
_THINNED_CHAIN, _THINNED_GROUP, _THINNED_COMPONENT = 24, 384, 6144
# Thinned draws pass clearly if ESS, and the variance between groups, are this many times to the safe side of the limit.
_MARGIN = 1.5
# Chains that have settled apart will not meet soon, so they count as this many times too short.
_FAR_SHORT = 100.0


class Findings(NamedTuple):
    """What the draws of each component show."""

    finite: Bool[Array, " component"]
    varies: Bool[Array, " component"]
    figures: Figures
    chains: ChainTests


class Faults(NamedTuple):
    """Which components have each fault. All are ``too_short`` if the chains cannot be compared at all."""

    not_finite: Bool[Array, " component"]
    frozen: Bool[Array, " component"]
    regions: Bool[Array, " component"]
    stragglers: Bool[Array, " component"]
    too_short: Bool[Array, " component"]
    rhat: Bool[Array, " component"]
    ess: Bool[Array, " component"]


class Examination(NamedTuple):
    """The faults of a run, and what they rest on. It is ``nested`` if it has superchains."""

    components: Components
    nested: bool
    findings: Findings
    faults: Faults

    @property
    def converged(self) -> Bool[Array, " data_set"]:
        return ~self.components.by_set(functools.reduce(operator.or_, self.faults)).any(1)

    @property
    def shortfall(self) -> np.ndarray:
        """How many times longer each data set must run. ESS grows in proportion to the length."""
        faults, figures = self.faults, self.findings.figures
        with np.errstate(all="ignore"):
            needs = (
                np.where(faults.not_finite | faults.too_short, np.inf, 1.0),
                np.where(faults.regions, _FAR_SHORT, 1.0),
                np.where(faults.rhat, rhat_shortfall(figures.rhat), 1.0),
                np.where(faults.ess, MIN_ESS / figures.ess, 1.0),
            )
        return self.components.by_set(np.max(needs, axis=0)).max(1)


def examine(components: Components, superchains: Superchains | None, thin: bool, bulk_goal: float = 0) -> Examination:
    """Rank every component, and find its faults.

    Ranking long chains can take longer than sampling them, so they may be thinned first. Where what is left passes
    clearly, with a bulk ESS clearly above ``bulk_goal``, the draws in between could only add to the evidence.
    """

    def find(x: Array) -> Findings:
        ranked = rank(x, least_to_split(superchains))
        finite, varies = array_module().isfinite(x).all((1, 2)), ranked.ordered[:, 0] != ranked.ordered[:, -1]
        chains = chain_tests(x, ranked, components.count // components.num_sets)
        return Findings(finite, varies, rank_based_figures(x, ranked, superchains), chains)

    nested, sharing = superchains is not None, 1 if superchains is None else superchains.members.shape[1]
    kept = max(_THINNED_CHAIN, _THINNED_GROUP // sharing, _THINNED_COMPONENT // components.num_chains)
    if thin and not tracing() and (stride := components.num_draws // kept) > 1 and components.surely_finite():
        findings = components.thinned(stride).map(find)
        if doubtful := np.flatnonzero(~_passes_clearly(findings, 0 if nested else 2 / kept, bulk_goal)).tolist():
            for whole, part in zip(*map(jax.tree.leaves, (findings, components.map(find, doubtful))), strict=True):
                whole[doubtful] = part
    else:
        findings = components.map(find)
    return Examination(components, nested, findings, _faults(components, findings, nested))


def _passes_clearly(findings: Findings, allowance: float, bulk_goal: float) -> Bool[Array, " component"]:
    """Split R-hat² has an ``allowance`` of 1/n for the noise in a half-chain's mean, which all draws would not get."""
    figures, chains = findings.figures, findings.chains
    mixed = figures.rhat**2 - 1 + allowance < (MAX_RHAT**2 - 1) / _MARGIN
    precise = (figures.ess > _MARGIN * MIN_ESS) & (figures.ess_bulk > _MARGIN * bulk_goal)
    return mixed & precise & ~(chains.hint | (chains.separation > 0) | (chains.stragglers.count > 0))


def _faults(components: Components, findings: Findings, nested: bool) -> Faults:
    (finite, varies, figures, chains), shape = findings, (components.num_chains, components.num_draws)
    still: Any = chains.move_rate == 0 if components.num_draws > 1 else ~varies
    # An integer may well have only one likely value, unless nothing else moves either.
    still = still & (components.length > 1) & (~components.discrete | components.throughout_set(still))
    judged = finite & varies & ~still
    rhat = judged & (figures.rhat > MAX_RHAT)
    return Faults(
        not_finite=~finite,
        frozen=finite & (still | (chains.frozen.count > 0)),
        # Split R-hat sees separate regions itself, so there the test only gives the cause.
        regions=judged & (chains.separation > 0) & (rhat | nested),
        stragglers=judged & (chains.stragglers.count > 0),
        too_short=array_module().full_like(finite, not (has_ess(*shape) and (nested or has_rhat(*shape)))),
        rhat=rhat,
        ess=judged & (figures.ess < MIN_ESS),
    )
