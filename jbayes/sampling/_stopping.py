"""The stopping rule: whether a data set has enough effective draws, and if not, what it does next.

It counts draws and never seconds, so a key gives one result. Chains that fall short go on and keep their draws, unless
warm-up itself failed.
"""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from jbayes.mcmc import ACCEPTANCES

# The effective draws that a default run of one target aims at. A data set of a batch needs only to converge.
DEFAULT_ESS = 1000
# Chains that need this many times their length have not been tuned, or have not reached the posterior.
FAILED_WARMUP = 8
# A new warm-up saves nothing below that, and may not help. So chains that can go on do, up to this many first lengths.
_WORTH_A_WARMUP = 24
# Each new warm-up is this many times as long as one that failed, up to this many times the first.
_WARMUP_GROWTH, LONGEST_WARMUP = 4, 16
# How many times its first length a run may reach, for one target and for each of the many data sets of a batch.
LONGEST_RUN, LONGEST_BATCH_RUN = 256, 32
# A shortcut goes on while it falls short by less than the first factor, as some do by chance, up to the second times
# its first length. That takes about as long as the plan would to compile or to warm up.
BY_CHANCE, _LONGEST_SHORTCUT = 4, 8
# More draws aim this far beyond the estimate of those needed, which is noisy, and within these factors.
_MARGIN, _GROWTH = 1.15, (1.15, 10)
# More steps aim as far, and within these. The data sets of a batch always take the most, so that they share stages.
LEAST_THINNING, MOST_THINNING = 1.2, 2
# How often chains may move: out of poor modes, to one that a search found, and once more.
_MOST_MOVES = 3


class Stage(NamedTuple):
    """What data sets must have in common to step together. ``thin`` and ``warmup`` multiply the first lengths.

    It is ``planned`` unless it runs the plan's shortcut. Of its ``num_draws``, ``kept`` are there already. If there are
    ``steps_taken``, the chains go on from where they stood, with no warm-up. With ``nuts``, NUTS replaces HMC.
    """

    planned: bool
    thin: int
    warmup: int
    num_draws: int
    kept: int = 0
    steps_taken: int = 0
    nuts: bool = False


class Attempt(NamedTuple):
    """A data set's next stage; and how often it has been given smaller steps, been moved, and been run."""

    stage: Stage
    retries: int = 0
    moves: int = 0
    number: int = 0


class Outcome(NamedTuple):
    """What an attempt showed, after so many ``steps``. It is ``sound`` unless a shortcut proved unfit.

    The chains have ``mixed`` if R-hat and ESS pass, and otherwise need about ``shortfall`` times their length. They may
    have settled ``apart``, have ``diverged``, have ``missed`` a mode, or have been ``stuck`` in one of no mass.
    """

    steps: int
    sound: bool
    mixed: bool
    shortfall: float
    ess: float
    apart: bool
    diverged: bool
    missed: bool
    stuck: bool


@dataclasses.dataclass(frozen=True)
class StoppingRule:
    """A data set stops once it has converged with this ``ess``. Until then it takes the remedies that it is allowed.

    Its draws may grow to ``most_draws``, for ``min_ess`` alone or for any shortfall if they ``grow_to_converge``. Its
    thinning and warm-up may grow by ``most_thin`` and ``most_warmup``, the first by ``least_thinning`` or more at a
    time. ``first`` is its first stage on the plan, and with a ``final`` rule it takes no remedy but that. A shortcut
    gives way once it falls short by ``patience``. One that ``persists`` first takes the remedies that the plan would.
    """

    first: Stage
    ess: float = 0
    most_draws: int = 0
    grow_to_converge: bool = False
    most_thin: int = 1
    least_thinning: float = MOST_THINNING
    most_warmup: int = 1
    may_retry: bool = False
    may_move: bool = False
    may_use_nuts: bool = False
    thin_for_ess: bool = False
    final: bool = False
    patience: float = BY_CHANCE
    persists: bool = False

    def next(self, attempt: Attempt, outcome: Outcome) -> Attempt | None:
        """None if the data set has converged, or no remedy is likely to help."""
        stage, attempt = attempt.stage, attempt._replace(number=attempt.number + 1)
        if not outcome.sound:
            return Attempt(self.first._replace(kept=0), attempt.retries, number=attempt.number)
        needed = self.ess / outcome.ess if outcome.mixed else outcome.shortfall
        if self.final or (outcome.mixed and needed <= 1 and not (outcome.diverged or outcome.missed or outcome.stuck)):
            return None
        smaller = outcome.diverged and not outcome.stuck and self.may_retry and attempt.retries + 1 < len(ACCEPTANCES)
        anew = attempt._replace(stage=stage._replace(kept=0, steps_taken=0), retries=attempt.retries + smaller)

        if (outcome.missed or outcome.stuck) and self.may_move and attempt.moves < _MOST_MOVES:
            return anew._replace(moves=attempt.moves + 1)
        if stage.planned:
            return self._remedy(attempt, anew, outcome, needed)
        if self.persists:
            briefer = dataclasses.replace(self, most_thin=min(self.most_thin, LONGEST_BATCH_RUN), may_use_nuts=False)
            remedy = briefer._remedy(attempt, anew, outcome, needed)
            # Chains whose length the user has fixed need only be on their way.
            served = outcome.mixed or (briefer.most_thin == 1 and needed < FAILED_WARMUP)
            return (
                remedy
                if remedy or (served and not (outcome.diverged or outcome.missed))
                else self._on_the_plan(attempt)
            )
        if smaller and not attempt.retries and needed <= self.patience:
            return anew
        return self._after_shortcut(attempt, outcome, needed)

    def _remedy(self, attempt: Attempt, anew: Attempt, outcome: Outcome, needed: float) -> Attempt | None:
        """``anew`` is the attempt that starts again, with smaller steps if those are called for."""
        stage, smaller = attempt.stage, anew.retries > attempt.retries
        # Chains that diverge are more often stuck than untuned, and smaller steps cost less than a longer warm-up.
        failed = not outcome.mixed and FAILED_WARMUP <= needed < math.inf and not (smaller and not attempt.retries)
        if failed and stage.nuts:
            return None
        if failed and self._needs_longer_warmup(stage, needed):
            thin = min(_WARMUP_GROWTH * stage.thin, self.most_thin)
            return anew._replace(stage=anew.stage._replace(thin=thin, warmup=_WARMUP_GROWTH * stage.warmup))
        if smaller:
            return anew
        if outcome.missed or (outcome.mixed and outcome.diverged and not self.most_draws):
            return None
        if longer := self._more_draws(stage, outcome, needed) or self._more_steps(stage, outcome, needed):
            return attempt._replace(stage=longer)
        if failed and self._tries_nuts(stage, outcome):
            return anew._replace(stage=self.first._replace(nuts=True))
        return None

    def _after_shortcut(self, attempt: Attempt, outcome: Outcome, needed: float) -> Attempt | None:
        """It goes on if it lacks only draws, or has nearly mixed. Otherwise the plan takes over."""
        stage = attempt.stage
        nearly = needed <= self.patience and stage.thin < _LONGEST_SHORTCUT
        if not (outcome.missed or outcome.diverged) and (nearly or (outcome.mixed and self.most_draws)):
            longer = self._more_draws(stage, outcome, needed) or self._more_steps(stage, outcome, needed)
            if longer or outcome.mixed:
                return longer and attempt._replace(stage=longer)
        return self._on_the_plan(attempt)

    def _on_the_plan(self, attempt: Attempt) -> Attempt:
        """Fewer draws would not replace those that the results hold."""
        return Attempt(self.first._replace(num_draws=attempt.stage.num_draws), number=attempt.number)

    def _needs_longer_warmup(self, stage: Stage, needed: float) -> bool:
        """One longer warm-up is tried however far short the chains fall, since that says little of untuned ones."""
        length = stage.thin * needed
        if length < min(_WORTH_A_WARMUP, self.most_thin):
            return False
        return stage.warmup < self.most_warmup and (stage.warmup == 1 or length <= self.most_thin)

    def _tries_nuts(self, stage: Stage, outcome: Outcome) -> bool:
        """Where all else has failed, no one length of trajectory may suit. But NUTS cannot join separate regions.

        Its steps may cost ten times as much, so it gets one run of the first length to show that it does better.
        """
        return self.may_use_nuts and stage.warmup > 1 and stage.num_draws == self.first.num_draws and not outcome.apart

    def _more_draws(self, stage: Stage, outcome: Outcome, needed: float) -> Stage | None:
        count = stage.num_draws
        if not self.grow_to_converge:
            needed = self.ess / outcome.ess
        if count >= self.most_draws or needed <= 1 or (self.grow_to_converge and count * needed > self.most_draws):
            return None
        more = math.ceil(count * min(max(_MARGIN * needed, _GROWTH[0]), _GROWTH[1]))
        return stage._replace(num_draws=min(more, self.most_draws), kept=count, steps_taken=outcome.steps)

    def _more_steps(self, stage: Stage, outcome: Outcome, needed: float) -> Stage | None:
        """The chains go on, and the earlier draws are thinned to make room. So the draws keep their shape."""
        thin = math.ceil(stage.thin * min(max(_MARGIN * needed, self.least_thinning), MOST_THINNING))
        if needed <= 1 or max(stage.thin * needed, thin) > self.most_thin or (outcome.mixed and not self.thin_for_ess):
            return None
        return stage._replace(thin=thin, kept=stage.num_draws * stage.thin // thin, steps_taken=outcome.steps)
