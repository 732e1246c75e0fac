"""The rank-based figures that a summary shows and a verdict rests on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jbayes._core.precision import array_module
from jbayes._core.records import record
from jbayes.diagnostics._ess import ess_of_halves, ess_of_tails, has_ess, is_short
from jbayes.diagnostics._ranks import Ranked
from jbayes.diagnostics._rhat import Superchains, has_rhat, potential_scale_reduction

if TYPE_CHECKING:
    from jaxtyping import Array, Float


@record
class Figures:
    """R-hat and ESS of each component; NaN where there is none."""

    rhat_location: Float[Array, " component"]
    rhat_spread: Float[Array, " component"]
    ess_bulk: Float[Array, " component"]
    ess_tail: Float[Array, " component"]

    @property
    def rhat(self) -> Float[Array, " component"]:
        return array_module().fmax(self.rhat_location, self.rhat_spread)

    @property
    def ess(self) -> Float[Array, " component"]:
        return array_module().fmin(self.ess_bulk, self.ess_tail)


def rank_based_rhats(ranked: Ranked, superchains: Superchains | None, drift: bool = True) -> list[Array]:
    """For location and for spread."""
    return [potential_scale_reduction(*pair, ranked.bulk.shape[-1], superchains, drift) for pair in ranked.moments]


def rank_based_figures(
    x: Float[Array, "component chain draw"], ranked: Ranked, superchains: Superchains | None
) -> Figures:
    xp, (count, chains, draws) = array_module(), x.shape
    location = spread = bulk = tail = xp.full(count, xp.nan, x.dtype)
    if has_rhat(chains, draws, superchains):
        location, spread = rank_based_rhats(ranked, superchains)
    if has_ess(chains, draws):
        short = is_short(chains, draws)
        bulk, tail = ess_of_halves(ranked.bulk, short), ess_of_tails(x, ranked.ordered, short)
    return Figures(location, spread, bulk, tail)
