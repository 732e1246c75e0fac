"""Fitting each group of a table on its own, as a batch."""

from __future__ import annotations

import warnings
from typing import Any

import jax
import numpy as np

from jbayes import diagnostics, evidence, regression
from jbayes.cli import _entries
from jbayes.cli._entries import EVIDENCE_TOLERANCE, Fitted, Options, Run, noting
from jbayes.interop.formula import Designs, Padded, one_of
from jbayes.models import by_size
from jbayes.sampling import sample, too_divergent

# The draws of each group, which pin a mean down to a sixtieth of its sd if they are independent.
_DRAWS = 4000


def fit_groups(data: Designs, members: list[np.ndarray], options: Options) -> list[Fitted]:
    """``members`` has the rows of each group. Groups of like size are fitted together."""
    found: dict[int, Fitted] = {}
    checked = options.checked(len(members))
    for number, index in enumerate(by_size(np.array([[len(rows)] for rows in members]))):
        key = jax.random.fold_in(jax.random.key(options.seed), number)
        bucket = _Bucket(data, [members[k] for k in index], options)
        found |= zip(index.tolist(), bucket.fit(key, [k in checked for k in index]), strict=True)
    return [found[k] for k in range(len(members))]


class _Bucket:
    """Groups of like size."""

    def __init__(self, data: Designs, members: list[np.ndarray], options: Options) -> None:
        self.data, self.members, self.options = data, members, options
        self.notes: list[list[str]] = [[] for _ in members]

    def fit(self, key: Any, checked: list[bool]) -> list[Fitted]:
        data, options, found = self.data, self.options, {}
        options.step(f"Weighing {len(data.designs)} formula(s) in {len(self.members):,} group(s)")
        keys = jax.random.split(key, (3, len(data.designs)))
        formulas = [
            Padded([options.regression(data, design, rows) for rows in self.members]) for design in data.designs
        ]
        fits, numbers = zip(*map(self._weigh, keys[0], formulas), strict=True)
        rankings = [_entries.ranked(data.designs, *own) for own in np.transpose(numbers, (2, 1, 0))]
        for best in sorted({best for _, best in rankings}):
            design, groups = data.designs[best], [k for k, (_, own) in enumerate(rankings) if own == best]
            options.step(f"Sampling {design.formula} in {len(groups):,} group(s)")
            runs = self._sample(keys[1, best], formulas[best], fits[best], groups)
            for k, (exact, run) in zip(groups, runs, strict=True):
                model = formulas[best].models[k]
                check_key = jax.random.fold_in(keys[2, best], k) if checked[k] else None
                found[k] = _entries.fitted(model, exact, rankings[k][0], run, check_key, options, self.notes[k])
        return [found[k] for k in range(len(self.members))]

    def _weigh(self, key: Any, formula: Padded) -> tuple[Any, Any]:
        """The exact fits, if there are any; and the optimised and integrated evidences with their errors."""
        unknown, text = np.full(len(self.members), np.nan), formula.models[0].design.formula
        # What the library says of a batch by index is noted here by group.
        with noting([]):
            if self.options.exact:
                optimized, fits = regression.fit(formula.x, formula.y, **formula.options), formula.integrate()
                self._note(~(optimized.noise_identified & fits.noise_identified), _entries.NOISELESS.format(text))
                return fits, (optimized.log_evidence, fits.log_evidence, 0 * fits.log_evidence)
            if len(self.data.designs) == 1:
                return None, (unknown,) * 3
            found = evidence.compute(key, formula.batch(np.arange(len(self.members))), tolerance=EVIDENCE_TOLERANCE)
        self._note(~found.reliable, f"{_entries.DISTRUST} the evidence of {text!r}: its estimate is not reliable.")
        return None, (unknown, found.log_evidence, found.se)

    def _note(self, flags: Any, text: str) -> None:
        for k in np.flatnonzero(flags):
            self.notes[k].append(text)

    def _sample(self, key: Any, formula: Padded, fits: Any, groups: list[int]) -> Any:
        """For each group: its exact fit if it has one, and the draws of its target."""
        if self.options.exact:
            for k in groups:
                own = one_of(fits, k)
                draws = {name: x[None] for name, x in own.sample(jax.random.fold_in(key, k), _DRAWS).items()}
                sound = bool(own.converged or not own.noise_identified)
                verdict = diagnostics.Convergence(sound, ("The quadrature did not converge.",) * (not sound))
                yield formula.models[k].restated(own), Run(draws, verdict, "exact")
            return
        with warnings.catch_warnings(action="ignore"):
            runs = sample(key, formula.batch(groups), num_draws=_DRAWS // 4, progress=False)
        if runs.interrupted:
            raise KeyboardInterrupt
        diverged = too_divergent(runs.num_divergent, runs._steps)
        for row, k in enumerate(groups):
            draws, verdict = {name: runs[name][row] for name in runs}, diagnostics.Convergence(True)
            if not runs.converged[row]:
                other = "HMC diverged." if diverged[row] else "The chains may hold only part of the posterior."
                verdict = diagnostics.Convergence(False, diagnostics.check(draws).reasons or (other,))
            if diverged[row]:
                self.notes[k].append("HMC diverged, so the draws may miss a narrow part of the posterior.")
            yield None, Run(draws, verdict, "MCMC")
