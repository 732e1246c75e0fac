"""The rank-based figures that a summary shows and a verdict rests on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jbayes._core.precision import array_module
from jbayes._core.records import record
from jbayes.diagnostics import _formulas as formulas
from jbayes.diagnostics._ranks import Ranked, rank

if TYPE_CHECKING:
    from jaxtyping import Array, Float

    from jbayes.diagnostics._superchains import Superchains

MAX_RHAT = 1.01
MIN_ESS = 400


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


def least_to_split(superchains: Superchains | None) -> int:
    """The fewest draws for which chains are halved. Split R-hat needs a variance within each half; nested does not."""
    return 4 if superchains is None else 2


def has_rhat(num_chains: int, num_draws: int, superchains: Superchains | None) -> bool:
    return superchains is not None or num_draws >= (4 if num_chains == 1 else 2)


def is_short(num_chains: int, num_draws: int) -> bool:
    """Whether effective sample sizes come from the variance between chains."""
    return num_chains > 1 and num_draws < formulas.SHORT_CHAIN


def has_ess(num_chains: int, num_draws: int) -> bool:
    return num_chains > 1 or num_draws >= formulas.SHORT_CHAIN


def rank_fully(x: Float[Array, "component chain draw"], superchains: Superchains | None) -> Ranked:
    return rank(x, ("ordered", "bulk", "folded"), least_to_split(superchains))


def exact_figures(ranked: Ranked, superchains: Superchains | None) -> Figures:
    xp, (count, *shape) = array_module(), ranked.values.shape
    location = spread = bulk = tail = xp.full(count, xp.nan, ranked.values.dtype)
    if has_rhat(shape[0], shape[1], superchains):
        location = formulas.rhat_of_scores(ranked.bulk, superchains)
        spread = formulas.rhat_of_scores(ranked.folded, superchains)
    if has_ess(*shape):
        bulk, tail = formulas.ess(ranked.bulk, is_short(*shape)), formulas.ess_tail(ranked, is_short(*shape))
    return Figures(location, spread, bulk, tail)
