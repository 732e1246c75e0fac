"""Fitting each group of a table on its own, as a batch."""

from __future__ import annotations

import warnings
from typing import Any

import jax
import numpy as np

from jbayes import diagnostics, evidence, regression
from jbayes.cli import _parts
from jbayes.cli._parts import Fitted, Options, noting
from jbayes.interop._designs import Designs
from jbayes.models import Batch
from jbayes.models._padding import by_size
from jbayes.regression._hierarchy import batch_of_regressions
from jbayes.regression._problem import as_problem
from jbayes.regression._sampled import sampled
from jbayes.sampling import sample
from jbayes.sampling._verdict import diverged
from jbayes.validation import crosscheck

_DRAWS = 4000
# NUTS checks the first group, and some others at even steps.
_CHECKED = 4


def fit_groups(data: Designs, members: list[np.ndarray], options: Options) -> list[Fitted]:
    """``members`` has the rows of each group. Groups of like size are fitted together."""
    found: dict[int, Fitted] = {}
    checked = set(np.linspace(0, len(members) - 1, _CHECKED * options.crosscheck).astype(int).tolist())
    for number, index in enumerate(by_size(np.array([[len(rows)] for rows in members]))):
        key = jax.random.fold_in(jax.random.key(options.seed), number)
        bucket = _Bucket(data, [members[k] for k in index], options)
        found |= zip(index.tolist(), bucket.fit(key, [k in checked for k in index]), strict=True)
    return [found[k] for k in range(len(members))]


class _Bucket:
    """Short groups are padded with rows of weight 0."""

    def __init__(self, data: Designs, members: list[np.ndarray], options: Options) -> None:
        self.data, self.members, self.options = data, members, options
        lengths = np.array([len(rows) for rows in members])
        self.rows = np.stack([np.resize(rows, lengths.max()) for rows in members])
        self.weights = 1.0 * (np.arange(lengths.max()) < lengths[:, None])
        self.notes: list[list[str]] = [[] for _ in members]

    def fit(self, key: Any, checked: list[bool]) -> list[Fitted]:
        data, options, found = self.data, self.options, {}
        options.step(f"Weighing {len(data.designs)} formula(s) in {len(self.members):,} group(s)")
        keys = jax.random.split(key, (3, len(data.designs)))
        fits, numbers = zip(*(self._weigh(own, d) for own, d in zip(keys[0], data.designs, strict=True)), strict=True)
        rankings = [_parts.ranked(data.designs, *own) for own in np.transpose(numbers, (2, 1, 0))]
        for best in sorted({best for _, best in rankings}):
            design, groups = data.designs[best], [k for k, (_, own) in enumerate(rankings) if own == best]
            options.step(f"Sampling {design.formula} in {len(groups):,} group(s)")
            runs = self._sample(keys[1, best], design, fits[best], groups)
            for k, (result, draws, verdict) in zip(groups, runs, strict=True):
                entries = {
                    "ranking": rankings[k][0],
                    "posterior": _parts.posterior(draws, design, options.noise, "exact" if options.exact else "MCMC"),
                    "convergence": _parts.convergence(verdict, design),
                    "crosscheck": self._check(keys[2, best], design, k, draws) if checked[k] else None,
                    "notes": self.notes[k],
                }
                found[k] = Fitted(design, result, entries)
        return [found[k] for k in range(len(self.members))]

    def _batch(self, design: Any, groups: Any) -> Batch:
        rows, members, y = self.rows[groups], [self.members[k] for k in groups], self.data.y
        with jax.enable_x64():
            padded = as_problem(design.x[rows], y[rows], self.weights[groups], None)
            xs, ys = [design.x[own] for own in members], [y[own] for own in members]
            return batch_of_regressions(xs, ys, padded, intercept=self.data.intercept, **self.options.model)

    def _weigh(self, key: Any, design: Any) -> tuple[Any, Any]:
        """The exact fits, if there are any; and the optimised and integrated evidences with their errors."""
        unknown = np.full(len(self.members), np.nan)
        # What the library says of a batch by index is noted here by group.
        with noting([]):
            if self.options.exact:
                arrays, settings = (design.x[self.rows], self.data.y[self.rows]), self.data.intercept
                optimized = regression.fit(*arrays, weights=self.weights, intercept=settings)
                fits = regression.integrate(*arrays, weights=self.weights, intercept=settings)
                self._note(
                    ~(optimized.noise_identified & fits.noise_identified), _parts.NOISELESS.format(design.formula)
                )
                return fits, (optimized.log_evidence, fits.log_evidence, 0 * fits.log_evidence)
            if len(self.data.designs) == 1:
                return None, (unknown,) * 3
            found = evidence.compute(key, self._batch(design, np.arange(len(self.members))), tolerance=0.02)
        self._note(~found.reliable, f"The evidence of {design.formula!r} is not reliable.")
        return None, (unknown, found.log_evidence, found.se)

    def _note(self, flags: Any, text: str) -> None:
        for k in np.flatnonzero(flags):
            self.notes[k].append(text)

    def _sample(self, key: Any, design: Any, fits: Any, groups: list[int]) -> Any:
        """For each group: its regression, its draws and their verdict."""
        if self.options.exact:
            for k in groups:
                own = jax.tree.map(lambda leaf: leaf[k], fits)  # noqa: B023
                draws = {name: x[None] for name, x in own.sample(jax.random.fold_in(key, k), _DRAWS).items()}
                sound = bool(own.converged or not own.noise_identified)
                yield own, draws, diagnostics.Convergence(sound, ("The quadrature did not converge.",) * (not sound))
            return
        with warnings.catch_warnings(action="ignore"):
            runs = sample(key, self._batch(design, groups), num_draws=_DRAWS // 4, progress=False)
        if runs.interrupted:
            raise KeyboardInterrupt
        for row in range(len(groups)):
            draws = {name: runs[name][row] for name in runs}
            verdict = diagnostics.Convergence(True) if runs.converged[row] else diagnostics.check(draws)
            if diverged(runs)[row]:
                self.notes[groups[row]].append("HMC diverged, so the draws may miss a narrow part of the posterior.")
            yield sampled(draws, verdict.converged, self.options.noise, None), draws, verdict

    def _check(self, key: Any, design: Any, group: int, draws: Any) -> dict[str, Any]:
        self.options.step("Running NUTS")
        rows, settings = self.members[group], {"intercept": self.data.intercept, **self.options.model}
        with noting(self.notes[group]):
            target = regression.target(design.x[rows], self.data.y[rows], **settings)
            return _parts.comparison(crosscheck(jax.random.fold_in(key, group), target, draws), design)
