"""Running the chains of one target until they have done what was asked."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jbayes import diagnostics
from jbayes._numerics import variates
from jbayes._numerics.inputs import warn
from jbayes._numerics.memory import memory_limit
from jbayes._numerics.pieces import Workers, piece_size
from jbayes._numerics.precision import float_dtype, tracing
from jbayes.errors import ConvergenceWarning, DataError
from jbayes.mcmc import Kernel, _programs
from jbayes.mcmc._programs import Carry, Lengths, Piece
from jbayes.mcmc._record import Record
from jbayes.mcmc._runner import Run
from jbayes.models import Target
from jbayes.models._program import Values
from jbayes.sampling._draws import Draws, Sequel, counts, naming
from jbayes.sampling._identity import identity
from jbayes.sampling._settings import Settings, step_bytes
from jbayes.sampling._starts import restarts, superchains_for
from jbayes.sampling._verdict import free_entries, judge, running_figures, warn_of_faults, warn_of_rounding
from jbayes.sampling._watch import Watch

if TYPE_CHECKING:
    from jaxtyping import Array

# From a key, the number of chains and each chain's superchain, the start of each chain.
Starter = Callable[["Array", int, np.ndarray | None], dict[str, Any]]

# Each further attempt: how many times longer than the first it is, and the largest shortfall that it is tried for.
ATTEMPTS = ((4, sys.float_info.max), (16, 8))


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
    if tracing():
        starts = starter(start_key, count, superchains)
        values, totals = _programs.run_traced(key, kernel.prepare(target), kernel._sees(target), starts, lengths)
        convergence, fields = judge(target, values, {}, superchains), counts(totals) | naming(target, values)
        return Draws(dict(values), {}, convergence=convergence, superchains=superchains, _sequel=None, **fields)

    with Workers() as workers:
        chains = Chains(workers, target, kernel, settings, count, superchains)
        starts = starter(start_key, count, superchains)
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
    """``count`` chains of one target, in pieces of ``size``. ``last`` holds their latest values.

    A longer attempt begins at ``restarts``, so that any separate modes that they have found stay in sight.
    """

    def __init__(
        self, workers: Workers, target: Target, kernel: Kernel, settings: Settings, count: int, superchains: Any
    ) -> None:
        self.workers, self.target, self.kernel, self.settings = workers, target, kernel, settings
        self.count, self.superchains, self.schedule = count, superchains, kernel.schedule(target)
        self.watch, chain_bytes = Watch(settings, "step"), step_bytes(target, self.schedule)
        budget = settings.budget(chain_bytes, "One chain")
        self.size = piece_size(-(-count // self.watch.hosts.count), chain_bytes, budget=budget)
        piece = Piece(kernel.prepare(target), kernel._sees(target))
        self._pieces = {device: jax.device_put(piece, device) for device in set(workers.devices)}
        self.last: Values = {}
        self.restarts: Values = {}

    def agree(self, key: Array, starts: Values, num_draws: int) -> None:
        parts = key, self.target, [(self.target, self.kernel)], starts, self.settings, (self.count, num_draws)
        self.size = self.watch.agree(lambda: identity(*parts), size=self.size)["size"]

    def run(
        self, stage: str, key: Array, starts: Values, lengths: Lengths, factor: int, after: Sequel | None = None
    ) -> Draws | None:
        """Draws that are not yet judged, or None if Ctrl-C came first. They may go on ``after`` others' carries."""

        def begin(index: int, device: Any) -> tuple[Piece, Carry]:
            rows = np.arange(index * self.size, (index + 1) * self.size) % self.count
            own, first = ({name: value[at] for name, value in starts.items()} for at in (rows, 0))
            return self._pieces[device], _programs.begin(
                self._pieces[device], jax.device_put(key, device), index, own, first
            )

        record = Record(self.target.variables, self.settings.kept(self.target), (self.count,), lengths.num_draws)
        run = Run(self.workers, self.watch.hosts, self.size, begin, record, lengths, after.next_step if after else 0)
        if after:
            run.set_leaves(after.carries or [])
        self.watch.drive(run, stage)
        if not run.drawn:
            return None
        self.last, stored = record.last, {name: value[:, : run.drawn] for name, value in record.draws.items()}
        self.restarts = restarts(record)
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
        convergence = judge(self.target, draws._stored, draws._running, self.superchains)
        return dataclasses.replace(draws, convergence=convergence)

    def further(self, stage: str, draws: Draws, num_draws: int) -> Draws:
        """``draws`` and more of the same chains, with the tuning still frozen. They are not yet judged."""
        sequel: Any = draws._sequel
        thin = self.settings.lengths(self.schedule, num_draws, int(sequel.factor), sequel.next_step).thin
        starts = {name: draws._stored[name][:, -1] for name in self.target.latent}
        more = self.run(stage, variates.as_key(sequel.key), starts, Lengths(0, num_draws, thin), sequel.factor, sequel)
        return draws if more is None else joined(draws, more)


def joined(first: Draws, second: Draws) -> Draws:
    """The second, with the first one's draws before its own."""
    stored = {name: np.concatenate([first[name], new], 1 + first.batched) for name, new in second._stored.items()}
    return dataclasses.replace(second, _stored=stored)


def _attempts(chains: Chains, key: Array, starts: Values, num_draws: int) -> Draws:
    settings, draws = chains.settings, None
    spare = 2 * settings.result_bytes(chains.target, chains.count, num_draws) < memory_limit()
    for number, (factor, most) in enumerate([(1, 0), *ATTEMPTS * settings.may_lengthen]):
        if draws is not None:
            if chains.watch.stopped or (draws.convergence._shortfall or math.inf) > most:
                break
            starts, draws = chains.restarts, draws if spare else None
        own_key = variates.fold_in(key, 2**31 + factor) if number else key
        new = chains.run(
            f"attempt{number}", own_key, starts, settings.lengths(chains.schedule, num_draws, factor), factor
        )
        # After Ctrl-C, the attempt that has come further stands.
        if new is not None and (draws is None or new._steps[0] >= draws._steps[0]):
            draws = chains.judged(new)
        if draws is None:
            raise KeyboardInterrupt
        del new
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
