"""Taking a group of data sets from their starts to their verdicts: run, judge, ask the stopping rule, and repeat."""

from __future__ import annotations

import collections
from typing import Any

import jax
import numpy as np

from jbayes.diagnostics import MIN_ESS, Mixing
from jbayes.models import blank, trimmed, without_padding
from jbayes.planner import MANY_CHAINS, is_exact, is_multilevel, with_nuts
from jbayes.sampling._chains import Chains, Span
from jbayes.sampling._data_sets import DataSets
from jbayes.sampling._job import SERVED_BY
from jbayes.sampling._mode_search import STREAMS, Found, any_arrived_late, locate, search
from jbayes.sampling._modes import regrouped, stuck
from jbayes.sampling._record import Record, Room, new_room, rows_of
from jbayes.sampling._results import Results, no_results
from jbayes.sampling._starts import restarts
from jbayes.sampling._stopping import FAILED_WARMUP, MOST_THINNING, Attempt, Outcome, Stage
from jbayes.sampling._verdict import judge_each, running_figures, too_divergent


class Group:
    """The data sets at some ``rows`` of a bucket, whose draws go into ``room``.

    Each has its own attempts, and waits in ``_queue`` for others that are to run the same stage. For one target,
    ``resume`` holds the carries and the number of the step that follow the draws in ``results``.
    """

    def __init__(self, sets: DataSets, rows: np.ndarray, room: Room) -> None:
        self.sets, self.job, self._rows = sets, sets.job, rows
        self.results: Results = no_results(self.job, sets.member, sets.index[: len(rows)], room)
        self.resume: tuple[list[np.ndarray] | None, int] = None, 0
        self._queue: dict[Stage, list[int]] = collections.defaultdict(list)
        self._carries: dict[int, list[np.ndarray]] = {}
        first = self.job.rule.first._replace(planned=sets.sampler.shortcut is None)
        self._attempts = [Attempt(first)] * len(rows)
        if self.job.earlier:
            self._take_earlier()

    def _take_earlier(self) -> None:
        """Each data set goes on with the kernel and the lengths that served it."""
        job, results, index = self.job, self.results, self.results["index"]
        assert job.earlier is not None
        draws, totals, converged, state = job.earlier
        for name, array in results["draws"].items():
            array[:, :, : job.num_earlier] = trimmed(self.sets.member, name, draws[name][index])
        for name, array in results["last"].items():
            array[:] = results["draws"][name][:, :, job.num_earlier - 1]
        results["totals"][:], results["searched"][:] = np.stack(totals, 1)[index], converged[index]
        results["drawn"][~job.skipped[index]] = job.num_earlier
        for name in SERVED_BY:
            results[name][:] = np.broadcast_to(getattr(state, name), converged.shape)[index]
        if state.missed:
            results["missed"][:] = state.missed[0][index]
            for name, array in results["modes"].items():
                array[:] = trimmed(self.sets.member, name, state.missed[1][name][index])
        results["shortcut"] &= self.sets.sampler.shortcut is not None
        for row in range(len(index)):
            factor, shortcut, retries, warmup, nuts = (results[name][row].item() for name in SERVED_BY)
            stage = job.rule.first._replace(planned=not shortcut, thin=factor, warmup=warmup, nuts=nuts)
            self._attempts[row] = Attempt(stage, retries)
        if state.carries is not None and state.size == self.sets.sampler.layout.chains_per_shard:
            self.resume = state.carries, state.next_step
            self._carries[0] = [leaf[0] for leaf in state.carries]
            self._attempts[0] = Attempt(stage._replace(steps_taken=state.next_step), self._attempts[0].retries)

    def run(self) -> None:
        """Fill the results, until every data set has stopped or Ctrl-C comes."""
        if self.job.lone and self.job.num_chains < MANY_CHAINS:
            self.sets.compile_ahead(self._attempts[0].stage.planned)
        if not self.sets.watch.stopped:
            self._find_starts()
        while self._queue and not self.sets.watch.stopped:
            waiting = sorted(self._queue.pop(stage := min(self._queue)))
            for rows in self._lots(np.array(waiting)):
                if not self.sets.watch.stopped:
                    self._attempt(stage, rows)
        self._blank()

    def _lots(self, rows: np.ndarray) -> list[np.ndarray]:
        size = self.sets.sampler.layout.sets_at_once
        return [rows[first : first + size] for first in range(0, len(rows), size)]

    def _find_starts(self) -> None:
        count, wanted = len(self._rows), ~self.job.skipped[self.results["index"]]
        everyone = self.sets.first_starts(np.arange(len(self.sets.index)))
        self._starts, usable = jax.tree.map(lambda array: np.array(array[:count]), everyone)
        self.results["startless"] = wanted & ~usable
        self._finish(np.flatnonzero(~(wanted & usable)))
        # HMC is valid whatever its gradient, so one target pays for a check only once a run has fallen well short.
        self._unchecked = jax.tree.map(np.copy, self._starts) if self.job.lone else None
        if self.job.earlier:
            self._mend_gradients()
        elif self.job.lone and self.sets.sampler.may_have_other_modes:
            # The search will need this program, which costs nothing while the others compile.
            self.sets.log_density(self._rows, {name: np.stack([x, x], 2) for name, x in self._starts.items()})
        for row in np.flatnonzero(wanted & usable).tolist():
            self._queue[self._attempts[row].stage].append(row)

    def _mend_gradients(self) -> bool:
        """Whether the kernel has changed, so that the chains go back to their first starts."""
        starts, self._unchecked = self._unchecked, None
        if starts is None or self._carries or not self.sets.mend_gradients(starts):
            return False
        self._starts = starts
        return True

    def _finish(self, rows: Any) -> None:
        self.results["finished"][rows] = True
        self.sets.watch.count_finished(len(rows))

    def _attempt(self, stage: Stage, rows: np.ndarray) -> None:
        job, sets, attempts = self.job, self.sets, [self._attempts[row] for row in rows.tolist()]
        streams = STREAMS * np.array([attempt.number for attempt in attempts])
        sets.retries[rows] = [attempt.retries for attempt in attempts]
        if stage.nuts and not stage.steps_taken:
            sets.change_kernel(with_nuts(sets.sampler.kernel))
        sets.prepare(stage.planned, self._starts)
        record, kept = self._record(stage, rows)
        lengths = job.settings.lengths(
            sets.sampler.schedule(stage.planned), stage.num_draws - kept, stage.warmup, stage.thin, stage.steps_taken
        )
        carries = None
        if stage.steps_taken:
            carries = [np.stack(parts) for parts in zip(*map(self._carries.pop, rows.tolist()), strict=True)]
        elif not stage.kept:
            self.results["searched"][rows] = False
        starts = {name: value[rows] for name, value in self._starts.items()}
        chains = sets.run(stage.planned, rows, streams, starts, record, Span(lengths, stage.steps_taken, kept), carries)
        if chains.drawn <= kept:
            return
        sound, running = self._take(stage, rows, chains)
        if chains.drawn == stage.num_draws:
            self._decide(stage, rows, chains, streams, sound, running)

    def _record(self, stage: Stage, rows: np.ndarray) -> tuple[Record, int]:
        """A record for this stage, and how many draws it already holds."""
        job, member, draws, drawn = self.job, self.sets.member, self.results["draws"], self.results["drawn"]
        # Running sums cannot be thinned, so they start afresh.
        held, kept = int(drawn[rows].max()), 0 if self.results["running"] else stage.kept
        # It draws straight into the results, unless they hold draws that should outlast a Ctrl-C and can.
        fits = all(array.shape[2] == stage.num_draws for array in draws.values())
        in_place = fits and (held == kept or job.affordable_draws < stage.num_draws)
        room: Room = (lambda name, shape, _: rows_of(draws[name], rows, shape)) if in_place else new_room
        record = Record(member, job.settings.kept(member), (len(rows), job.num_chains, stage.num_draws), room)
        for name, array in record.draws.items() if kept else ():
            if kept < held or not np.may_share_memory(array, draws[name]):
                # As evenly spaced as whole numbers allow, and ending with the last.
                chosen = held - 1 - np.arange(kept)[::-1] * held // kept
                array[:, :, :kept] = draws[name][np.ix_(rows, np.arange(job.num_chains), chosen)]
        if in_place:
            drawn[rows] = kept
        return record, kept

    def _take(self, stage: Stage, rows: np.ndarray, chains: Chains) -> tuple[np.ndarray, dict[str, Any]]:
        """Keep what was drawn, unless a shortcut was unfit or Ctrl-C left fewer draws than there were."""
        job, results, record, totals = self.job, self.results, chains.record, chains.totals()
        # Proposals about a mode report it as a divergence if they find mass that they do not cover.
        sound = (stage.planned or job.lone or is_multilevel(self.sets.sampler.shortcut)) | ~totals.divergent.any(1)
        taken = sound & (chains.drawn >= results["drawn"][rows])
        running, summed = running_figures(record, chains.drawn, job.superchains), np.stack(totals, 1)
        if stage.kept and not stage.steps_taken:
            summed += results["totals"][rows]
        found = dict(last=record.last, totals=summed, running={name: vars(own) for name, own in running.items()})
        alike = dict(drawn=chains.drawn, factor=stage.thin, shortcut=not stage.planned, converged=False)
        alike |= dict(warmup=stage.warmup, nuts=stage.nuts)
        found |= {name: np.full(len(rows), value) for name, value in alike.items()}
        found["retries"] = self.sets.retries[rows]
        if not job.lone:
            found["draws"] = record.draws
        elif taken.all():
            results["draws"], self.resume = record.draws, (chains.carries(), chains.first_step + chains.done)
        _assign({name: results[name] for name in found}, rows, found, taken)
        results["converged"][rows[~sound]] = False
        return sound, running

    def _decide(
        self, stage: Stage, rows: np.ndarray, chains: Chains, streams: np.ndarray, sound: np.ndarray, running: Any
    ) -> None:
        """Judge a finished stage, and queue the data sets that the stopping rule does not stop."""
        job, sets, results, record = self.job, self.sets, self.results, chains.record
        exact = not stage.planned and is_exact(sets.sampler.shortcut)
        total = job.num_chains * stage.num_draws
        if exact and total >= max(MIN_ESS, job.rule.ess) and (not job.earlier or results["searched"][rows].all()):
            # Each is worth one draw. R-hat could only raise false alarms, in one data set of a hundred.
            mixing = Mixing(sound, np.ones(len(rows)), np.full(len(rows), float(total)), np.zeros(len(rows), bool))
        else:
            effort: Any = dict(exactly=True) if job.settings.min_ess else dict(bulk_goal=job.rule.ess)
            mixing = judge_each(sets.member, record.draws, running, job.superchains, **effort)
        mixed, shortfall, ess, _ = mixing
        diverged = too_divergent(results["totals"][rows, 3], results["totals"][rows, 0])
        if not (stage.planned or job.earlier or is_multilevel(job.shortcut)) and stage.num_draws == job.num_draws:
            # Even one may be the sign of a funnel, which the plan would remove.
            diverged = results["totals"][rows, 3].any(1)
        passed, missed, lost = sound & mixed & ~diverged, np.zeros(len(rows), bool), np.zeros(len(rows), bool)
        if exact or not (passed.any() and sets.sampler.may_have_other_modes):
            results["searched"][rows] |= passed
        owed = passed & ~results["searched"][rows]
        failed = sound & (shortfall >= FAILED_WARMUP) & (job.rule.may_move and sets.sampler.sees_density)

        going_on = ~passed | (ess < job.rule.ess)
        starts = restarts(record) if going_on.any() or owed.any() else None
        if starts and (owed.any() or failed.any()):
            where = locate(sets, rows, record)
            lost = (poor := stuck(where) & failed[:, None]).any(1)
            starts = regrouped(starts, poor)
            if owed.any() and job.rule.may_move:
                lost |= owed & any_arrived_late(sets, rows, record)
                going_on |= lost
            if owed.any():
                known = Found(results["missed"], {}, results["modes"])
                before = jax.tree.map(lambda array: array[rows[owed]], known)
                if (found := search(sets, stage.planned, rows[owed], streams[owed], where.of(owed), before)) is None:
                    return
                missed[owed], results["searched"][rows[owed]] = found.missed, ~found.missed
                _assign(known, rows[owed], found._replace(starts={}), np.ones(owed.sum(), bool))
                _assign(starts, np.flatnonzero(owed), found.starts, found.missed & job.rule.may_move)
        results["converged"][rows], results["ess"][rows] = passed & ~missed, ess
        if starts:
            _assign(self._starts, rows, starts, sound)

        steps, carries, queued = chains.first_step + chains.done, None, np.zeros(len(rows), bool)
        for k in np.flatnonzero(going_on | missed).tolist():
            row, facts = int(rows[k]), (sound, *mixing, diverged, missed, lost)
            attempt = job.rule.next(self._attempts[row], Outcome(steps, *(fact[k].item() for fact in facts)))
            explained = attempt and attempt.number == 1 and (attempt.stage.steps_taken or attempt.moves)
            explained = explained or (attempt and attempt.stage.steps_taken and shortfall[k] < MOST_THINNING)
            # A field's kernel does not use the gradients that would be mended.
            explained = explained or (job.samples_field and not (attempt.stage if attempt else stage).planned)
            if not (passed[k] or explained) and self._mend_gradients():
                attempt, results["drawn"][row] = Attempt(job.rule.first, number=self._attempts[row].number + 1), 0
            if attempt:
                self._attempts[row], queued[k] = attempt, True
                self._queue[attempt.stage].append(row)
                if attempt.stage.steps_taken:
                    carries = carries or self.resume[0] or chains.carries()
                    self._carries[row] = [leaf[k] for leaf in carries]
        self._finish(rows[~queued])

    def _blank(self) -> None:
        """Blank the padding, and what was not drawn."""
        results, bucket = self.results, self.sets.sampler.bucket
        for name, array in results["draws"].items():
            for row in np.flatnonzero(results["drawn"] < array.shape[2]):
                array[row, :, results["drawn"][row] :] = blank(array.dtype)
            if not self.job.lone:
                results["draws"][name] = without_padding(bucket, self._rows, name, array)


def _assign(whole: Any, rows: np.ndarray, parts: Any, chosen: np.ndarray) -> None:
    """Put the ``chosen`` rows of each part into these ``rows`` of its whole, unless it is a view of them already."""

    def assign(array: np.ndarray, part: np.ndarray) -> None:
        if not np.may_share_memory(array, part):
            array[rows[chosen]] = part if chosen.all() else part[chosen]

    jax.tree.map(assign, whole, parts)
