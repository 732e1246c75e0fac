"""Running the chains of one target until they have done what was asked."""

from __future__ import annotations

import dataclasses
import itertools
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jbayes import diagnostics
from jbayes._backend import Workers, shard_size
from jbayes._core import variates
from jbayes._core.inputs import warn
from jbayes._core.memory import memory_limit
from jbayes._core.precision import float_dtype, tracing
from jbayes.errors import ConvergenceWarning, DataError
from jbayes.mcmc import ACCEPTANCES, Kernel, with_smaller_steps, with_usable_gradients
from jbayes.models import USUAL_COUNT, Target, Values, evaluate
from jbayes.planner import graph_of, is_linear, is_log_concave
from jbayes.sampling import _modes, _programs
from jbayes.sampling._draws import Draws, Sequel, counts, naming
from jbayes.sampling._identity import identity
from jbayes.sampling._programs import Carry, Lengths, Piece
from jbayes.sampling._record import Record
from jbayes.sampling._runner import Run
from jbayes.sampling._settings import Settings, step_bytes
from jbayes.sampling._starts import restarts, scout_starts, superchains_for
from jbayes.sampling._verdict import diverged, free_entries, running_figures, verdict, warn_of_faults, warn_of_rounding
from jbayes.sampling._watch import Watch

if TYPE_CHECKING:
    from jaxtyping import Array

# From a key, the number of chains and each chain's superchain, the start of each chain.
Starter = Callable[["Array", int, np.ndarray | None], dict[str, Any]]

# Each further attempt: how many times longer than the first it is, and the largest shortfall that it is tried for.
ATTEMPTS = ((4, sys.float_info.max), (16, 8))
# How often chains may move: out of poor modes, to one that a search found, and once more.
_MOST_MOVES = 3


def run_chains(
    key: Array,
    target: Target,
    kernel: Kernel,
    starter: Starter,
    settings: Settings,
    *,
    nested: bool,
    quiet: bool = False,
) -> Draws:
    """``nested`` says that ``starter`` honours superchains. A ``quiet`` run gives no warning, and Ctrl-C raises."""
    schedule = kernel.schedule(target)
    count, num_draws = settings.shape(target, schedule)
    settings.require_room(target, count, num_draws)
    if settings.min_ess and not {*target.latent} <= {*settings.kept(target)}:
        raise DataError("min_ess needs the draws of every latent variable. Leave keep out, or set num_draws instead.")
    lengths, superchains = settings.lengths(schedule, num_draws), superchains_for(count) if nested else None
    start_key, key = variates.split(variates.as_key(key))
    starts = starter(start_key, count, superchains)
    if tracing():
        values, totals = _programs.run_traced(key, kernel.prepare(target), kernel._sees(target), starts, lengths)
        fields, unjudged = counts(totals) | naming(target, values), diagnostics.Convergence(False)
        draws = Draws(dict(values), {}, convergence=unjudged, superchains=superchains, _sequel=None, **fields)
        return dataclasses.replace(draws, convergence=verdict(draws))

    with Workers() as workers:
        chains = Chains(workers, target, kernel, settings, starts, superchains, nested)
        chains.agree(key, starts, num_draws)
        with chains.watch.catching(not quiet):
            draws = _attempts(chains, key, starts, num_draws)
            if settings.min_ess:
                draws = _reach_ess(chains, draws, settings.min_ess)
    draws = dataclasses.replace(draws, interrupted=chains.watch.stopped)
    if not quiet:
        warn_of_faults(draws)
        if kernel._sees(target) is target:
            warn_of_rounding(target, chains.last)
    return draws


class Chains:
    """Chains of one target, in pieces of ``size``. ``dispersed`` says that jbayes chose their first ``starts``.

    ``last`` holds their latest values. A longer attempt begins at ``restarts``, so that any separate modes that they
    have found stay in sight. They are ``searched`` once a search has found no mode that they miss.
    """

    def __init__(
        self,
        workers: Workers,
        target: Target,
        kernel: Kernel,
        settings: Settings,
        starts: Values,
        superchains: Any,
        dispersed: bool,
    ) -> None:
        kernel = with_usable_gradients(kernel, target, starts)
        self.workers, self.target, self.kernel, self.settings = workers, target, kernel, settings
        self.count, self.superchains, self.dispersed = len(starts[target.latent[0]]), superchains, dispersed
        self.schedule = kernel.schedule(target)
        self.watch, chain_bytes = Watch(settings, "step"), step_bytes(target, self.schedule)
        budget = settings.budget(chain_bytes, "One chain")
        self.size = shard_size(-(-self.count // self.watch.hosts.count), chain_bytes, budget=budget)
        self._prepared, self._searches = kernel.prepare(target), 0
        self._finds: _modes.Finds | None = None
        self.last: Values = {}
        self.restarts: Values = {}
        self._ends: Values = {}
        self.start_anew(0)

    def start_anew(self, retries: int) -> None:
        """Get ready for another warm-up, after this many ``retries`` for divergences."""
        piece = Piece(with_smaller_steps(self._prepared, retries), self.kernel._sees(self.target))
        self._pieces = {device: jax.device_put(piece, device) for device in set(self.workers.devices)}
        self.searched = self._missed = False

    def agree(self, key: Array, starts: Values, num_draws: int) -> None:
        parts = key, self.target, [(self.target, self.kernel)], starts, self.settings, (self.count, num_draws)
        self.size = self.watch.agree(lambda: identity(*parts), size=self.size)["size"]

    def _drive(
        self, stage: str, key: Array, starts: Values, lengths: Lengths, keep: Any, after: Sequel | None = None
    ) -> Run:
        def begin(index: int, device: Any) -> tuple[Piece, Carry]:
            rows = np.arange(index * self.size, (index + 1) * self.size) % self.count
            own, first = ({name: value[at] for name, value in starts.items()} for at in (rows, 0))
            return self._pieces[device], _programs.begin(
                self._pieces[device], jax.device_put(key, device), index, own, first
            )

        record = Record(self.target.variables, keep, (self.count,), lengths.num_draws)
        run = Run(self.workers, self.watch.hosts, self.size, begin, record, lengths, after.next_step if after else 0)
        if after:
            run.set_leaves(after.carries or [])
        self.watch.drive(run, stage)
        return run

    def run(
        self, stage: str, key: Array, starts: Values, lengths: Lengths, factor: int, after: Sequel | None = None
    ) -> Draws | None:
        """Draws that are not yet judged, or None if Ctrl-C came first. They may go on ``after`` others' carries."""
        run = self._drive(stage, key, starts, lengths, self.settings.kept(self.target), after)
        if not run.drawn:
            return None
        record = run.record
        self.last, stored = record.last, {name: value[:, : run.drawn] for name, value in record.draws.items()}
        self.restarts, self._ends = restarts(record), record.ends
        options = self.settings.num_warmup, self.settings.thin, float_dtype().name
        words, state = np.asarray(jax.random.key_data(key)), (run.leaves(), self.size, run.first_step + run.done)
        return Draws(
            stored,
            running_figures(record, run.drawn, self.superchains),
            convergence=diagnostics.Convergence(False),
            superchains=self.superchains,
            _sequel=Sequel(words, np.int64(factor), np.False_, *options, self.kernel, *state),
            **counts(run.totals) | naming(self.target, stored),
        )

    def judged(self, draws: Draws) -> Draws:
        """With their verdict. Chains that agree with each other have converged if a search finds no other mode."""
        convergence = verdict(draws)
        if convergence and not self.searched and self._needs_search():
            if fault := self._search(draws):
                convergence = diagnostics.Convergence(False, (fault,))
            self.searched = not fault
        return dataclasses.replace(draws, convergence=convergence)

    def _needs_search(self) -> bool:
        """The modes of a linear model are few and wide, so enough dispersed chains are a search in themselves."""
        if self.kernel._sees(self.target) is not self.target or is_log_concave(graph_of(self.target)):
            return False
        return not (self.dispersed and self.count >= USUAL_COUNT and is_linear(self.target))

    def _places(self, draws: Values, ends: Values) -> _modes.Places:
        def log_density(values: Values) -> Any:
            return evaluate.over_leading(evaluate.joint, self.target, values, (self.count, 2))

        return _modes.places_of(self.target, draws, ends, log_density)

    def _scouts(self, key: Array, starts: Values, lengths: Lengths) -> list[_modes.Places]:
        """Where a run of scouts settles; nothing after Ctrl-C."""
        self._searches += 1
        if not self.watch.stopped:
            keep = _modes.kept(self.target, self.settings)
            record = self._drive(f"search{self._searches:03}", key, starts, lengths, keep).record
        return [] if self.watch.stopped else [self._places(record.draws, record.ends)]

    def _search(self, draws: Draws) -> str | None:
        """What a search for other modes holds against these draws, if anything."""
        sequel: Any = draws._sequel
        key, lengths = variates.fold_in(variates.as_key(sequel.key), 2**32 - 1), _modes.scout_lengths(self.schedule)
        chains, scouts = self._places(draws._stored, self._ends), list[_modes.Places]()
        for number in range(_modes.rounds(self.count)):
            starts = scout_starts(variates.fold_in(key, 2 * number + 1), self.target, self.count, self.superchains)
            if self._finds is not None and not number:
                starts = self._finds.revisiting(starts)
            scouts += self._scouts(variates.fold_in(key, 2 * number + 2), starts, lengths)
        if not self.watch.stopped and (finds := _modes.finds_of(scouts, chains)).missed:
            # A scout may only have been slow to leave. Letting it go on costs far less than another run.
            longer = dataclasses.replace(lengths, num_warmup=self.schedule.num_warmup)
            if scouts := self._scouts(variates.fold_in(key, 0), finds.scouts, longer):
                finds = _modes.finds_of(scouts, chains)
        if self.watch.stopped:
            return _modes.UNSEARCHED
        self._finds, self._missed = finds, bool(finds.missed)
        return _modes.MISSED if self._missed else None

    def better_starts(self, draws: Draws) -> Values | None:
        """Other starts, if the chains missed a mode or some of them are stranded."""
        if self._missed and self._finds is not None:
            return self._finds.starts
        if self.kernel._sees(self.target) is not self.target:
            return None
        lost = _modes.stranded(self._places(draws._stored, self._ends))
        return _modes.regrouped(self.restarts, lost) if lost.any() else None

    def further(self, stage: str, draws: Draws, num_draws: int) -> Draws:
        """``draws`` and more of the same chains, with the tuning still frozen. They are not yet judged."""
        sequel: Any = draws._sequel
        thin = self.settings.lengths(self.schedule, num_draws, int(sequel.factor), sequel.next_step).thin
        starts = {name: draws._stored[name][:, -1] for name in self.target.latent}
        more = self.run(stage, variates.as_key(sequel.key), starts, Lengths(0, num_draws, thin), sequel.factor, sequel)
        return draws if more is None else joined(draws, more)


def retries_for(factor: Any) -> Any:
    """How careful the warm-up of an extension is. Draws do not say how often they diverged, but how long they ran."""
    return np.sum([factor >= longer for longer in (2, 4)], axis=0)


def joined(first: Draws, second: Draws) -> Draws:
    """The second, with the first one's draws before its own."""
    stored = {name: np.concatenate([first[name], new], 1 + first.batched) for name, new in second._stored.items()}
    return dataclasses.replace(second, _stored=stored)


class _Attempt(NamedTuple):
    """How often a run has been made longer, given smaller steps, and moved to other starts."""

    longer: int = 0
    smaller: int = 0
    moved: int = 0

    @property
    def factor(self) -> int:
        return ATTEMPTS[self.longer - 1][0] if self.longer else 1


def _next_attempt(chains: Chains, draws: Draws, attempt: _Attempt) -> tuple[_Attempt, Values] | None:
    """The remedy for a run that has not converged, and the starts for it; None if there is none left to try."""
    settings, (longer, smaller, moved) = chains.settings, attempt
    if settings.num_warmup != 0 and smaller + 1 < len(ACCEPTANCES):
        smaller += bool(diverged(draws))
    if chains.dispersed and moved < _MOST_MOVES and (starts := chains.better_starts(draws)) is not None:
        return _Attempt(longer, smaller, moved + 1), starts
    if settings.may_lengthen and longer < len(ATTEMPTS):
        longer += (draws.convergence._shortfall or math.inf) <= ATTEMPTS[longer][1]
    return None if (longer, smaller, moved) == attempt else (_Attempt(longer, smaller, moved), chains.restarts)


def _attempts(chains: Chains, key: Array, starts: Values, num_draws: int) -> Draws:
    settings, attempt, draws = chains.settings, _Attempt(), None
    spare = 2 * settings.result_bytes(chains.target, chains.count, num_draws) < memory_limit()
    for number in itertools.count():
        own_key = variates.fold_in(key, 2**31 + number) if number else key
        lengths = settings.lengths(chains.schedule, num_draws, attempt.factor)
        chains.start_anew(attempt.smaller)
        new = chains.run(f"attempt{number}", own_key, starts, lengths, attempt.factor)
        # After Ctrl-C, the attempt that has come further stands.
        if new is not None and (draws is None or new._steps[0] >= draws._steps[0]):
            draws = chains.judged(new)
        if draws is None:
            raise KeyboardInterrupt
        del new
        if draws.converged or chains.watch.stopped or not (remedy := _next_attempt(chains, draws, attempt)):
            break
        (attempt, starts), draws = remedy, draws if spare else None
    assert draws is not None
    return draws


def _least_ess(draws: Draws) -> float:
    """Components that never change, such as a label that is certain, have no ESS."""
    free = free_entries(draws.target, draws._stored)
    table = diagnostics.summary(free, circular=[name for name in draws._circular if name in free])
    return float(np.nanmin(table.loc[table["sd"] > 0, ["ess_bulk", "ess_tail"]].to_numpy(), initial=np.inf))


def _reach_ess(chains: Chains, draws: Draws, wanted: float) -> Draws:
    count, number = next(iter(draws._stored.values())).shape[1], 0
    # Joining old draws to new ones holds each twice.
    room = int(memory_limit() / 2 // sum(value[:, 0].nbytes for value in draws._stored.values()))
    cap = min(chains.settings.max_draws or 100 * count, room)
    while not chains.watch.stopped and (ess := _least_ess(draws) if count >= 4 else 1.0) < wanted:
        if count >= cap:
            remedy = "Memory holds no more: raise thin" if count >= room else "Raise max_draws or thin"
            warn(f"ESS is {ess:,.0f} after {count:,} draws, below min_ess={wanted:g}. {remedy}.", ConvergenceWarning)
            break
        more = min(cap - count, math.ceil(count * min(1.15 * wanted / ess - 1, 9)))
        draws, count, number = chains.further(f"more{number:03}", draws, more), count + more, number + 1
    return chains.judged(draws) if number else draws
