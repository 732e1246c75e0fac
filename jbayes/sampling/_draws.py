"""The result of sampling."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import ItemsView, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jbayes import diagnostics
from jbayes._core.inputs import as_count, warn
from jbayes._core.precision import entry_point, precision_scope, to_numpy, tracing
from jbayes._core.records import format_table, record, static
from jbayes.diagnostics import COLUMNS, Running, explained, row_labels
from jbayes.errors import ConvergenceWarning, DataError
from jbayes.models import Batch, Target, dims_and_coords, evaluate, member_of, position_of, suggest, trimmed
from jbayes.sampling._arviz import MAX_SIZE, to_arviz
from jbayes.sampling._job import Earlier, Job, ResumeState, extension
from jbayes.sampling._programs import Totals
from jbayes.sampling._results import Results
from jbayes.sampling._runner import run
from jbayes.sampling._settings import Settings
from jbayes.sampling._verdict import MISSED, UNSEARCHED, angles, verdict, warn_of_rounding

if TYPE_CHECKING:
    import pandas as pd
    from jaxtyping import Array, Float, Int

# A larger derived quantity, such as a mean for every row, is summarised only on request.
_SMALL_DERIVED = 20
# A derived quantity is summarised so many numbers at a time.
_BLOCK = 1 << 25
_STARTLESS = "No start with a finite density was found or given. jb.sample(key, batch[{}]) names the cause."


@record
class Draws(Mapping[str, Any]):
    """Posterior draws: a mapping from each name to an array shaped (chain, draw, ...), or (data set, chain, draw, ...).

    Derived quantities are computed from the latent variables each time that they are looked up.
    ``acceptance_rate``, ``num_undefined`` (proposals rejected for a NaN density) and ``num_divergent`` (of HMC's
    trajectories) are per chain and leave out warm-up. ``superchains`` gives the group of each chain, where groups of
    chains shared a start. ``interrupted`` says that Ctrl-C ended the run. ``labels`` are those of a batch's data sets.
    """

    _stored: dict[str, Any]
    _running: dict[str, Running]
    target: Any
    convergence: diagnostics.Convergence
    acceptance_rate: Float[Array, "*batch chain"]
    num_undefined: Int[Array, "*batch chain"]
    num_divergent: Int[Array, "*batch chain"]
    _steps: Int[Array, "*batch chain"]
    superchains: Any
    _sequel: ResumeState | None
    # Those that can be looked up, those that a summary shows by default, and the angles.
    _names: tuple[str, ...] = static()
    _shown: tuple[str, ...] = static()
    _circular: tuple[str, ...] = static()
    labels: tuple[Any, ...] | None = static(default=None)
    interrupted: bool = static(default=False)
    # Loaded draws that have no target remember a digest of its data.
    _digest: str | None = static(default=None)
    # The items of `dims` and of `coords`.
    _dims: tuple[tuple[str, tuple[str | None, ...]], ...] = static(default=())
    _coords: tuple[tuple[str, tuple[Any, ...]], ...] = static(default=())

    # Mapping would compare the arrays with ==.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __getitem__(self, name: str) -> Any:
        if name in self._stored:
            return self._stored[name]
        if name in self._running:
            raise KeyError(f"The draws of {name} were not kept, but summary() has its estimates. Name it in keep=.")
        if name not in self._names:
            hint = " Large derived quantities need jb.load(path, target=target)." * (self.target is None)
            raise KeyError(f"There are no draws of {name!r}. {suggest(str(name), self._names)}{hint}")
        return self.target.derived(self._stored, name)[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def items(self) -> ItemsView[str, Any]:
        # NumPyro reads the items, and then maps over every leaf. That fails out of reach, with no message.
        if sys._getframe(1).f_globals.get("__name__") == "numpyro.infer.util":
            raise DataError(
                "NumPyro needs a plain dict, and must be told that the draws have an axis of chains: use "
                f"Predictive(model, dict(draws), batch_ndims={2 + self.batched}), or draws.target.predict(key, draws)."
            )
        return ItemsView(self)

    @property
    def batched(self) -> bool:
        """Whether these are the draws of a batch."""
        return self.labels is not None

    @property
    def coords(self) -> dict[str, tuple[Any, ...]]:
        """The labels along each labelled dimension, in the order of the draws' entries."""
        return dict(self._coords)

    @property
    def dims(self) -> dict[str, tuple[str | None, ...]]:
        """For each variable that has labels, the dimension along each of its own axes, or None."""
        return dict(self._dims)

    @property
    def converged(self) -> Any:
        """Whether the draws can be trusted, for each data set. ``convergence`` says why not.

        They can if R-hat ≤ 1.01, ESS ≥ 400, no chain is frozen, at most 0.2% of the steps diverge, and a search finds
        no other mode. The exact, independent draws that some batches get need only be 400 in number.
        """
        return self.convergence.converged

    def at(self, index: Any) -> Draws:
        """The draws of one data set of a batch, with its own target and all the reasons for its verdict.

        An integer is a position, and anything else a label.
        """
        if self.labels is None:
            raise DataError("at picks a data set of a batch, but these are the draws of one target.")
        index = position_of(self.labels, index)
        if not self._steps[index, 0]:
            raise DataError(f"Data set {index} has no draws: it is bad, or the run was interrupted before it.")
        fields = ("_stored", "_running", "acceptance_rate", "num_undefined", "num_divergent", "_steps")
        own: Any = {name: jax.tree.map(lambda array: array[index], getattr(self, name)) for name in fields}
        target, convergence = None, diagnostics.Convergence(bool(self.converged[index]))
        if self.target is not None:
            target = self.target[index]
            for field in ("_stored", "_running"):
                own[field] = {name: trimmed(target, name, value) for name, value in own[field].items()}
        one = dataclasses.replace(self, **own, target=target, convergence=convergence, _sequel=None, labels=None)
        return one if convergence or target is None else one._explained()

    @property
    def _totals(self) -> Totals:
        accepted = np.nan_to_num(self.acceptance_rate) * self._steps
        return Totals(self._steps, accepted, self.num_undefined, self.num_divergent)

    def _explained(self, searched: bool = False) -> Draws:
        """The draws of one target that the runner did not pass, with the reasons.

        If they show no fault themselves, the search for other modes did, unless they are known to be ``searched``.
        """
        found = verdict(self.target, self._stored, self._running, self.superchains, self._totals)
        if found and not searched:
            found = diagnostics.Convergence(False, (UNSEARCHED if self.interrupted else MISSED,))
        return dataclasses.replace(self, convergence=found)

    def extend(
        self,
        num_draws: int,
        *,
        max_memory: float | None = None,
        checkpoint: Any = None,
        distributed: bool = True,
        progress: bool | None = None,
    ) -> Draws:
        """These draws and ``num_draws`` more of each chain, judged together. The keywords are those of ``jb.sample``.

        Fresh draws of one target go on exactly as a longer run would have. The chains of a batch, and of loaded draws,
        go on from their last draws after another warm-up. A data set whose shortcut then proves unfit is drawn anew.

        >>> target = jb.Model(p=dist.Beta(1.0, 1.0), y=lambda p: dist.Binomial(8, p)).condition(y=6)
        >>> jb.sample(jax.random.key(0), target).extend(100)["p"].shape
        (16, 350)
        """
        state, num_draws = self._sequel, as_count("num_draws", num_draws, 1)
        if state is None or tracing():
            raise DataError(
                "Only the draws of an eager call of jb.sample can be extended, whole, and outside any trace."
            )
        if self.target is None:
            raise DataError("Loaded draws need their model to be extended. Use jb.load(path, target=target).")
        if self._running:
            raise DataError(f"The draws of {min(self._running)} were not kept, so the run cannot be extended.")
        options: Any = dict(max_memory=max_memory, checkpoint=checkpoint, distributed=distributed, progress=progress)
        settings = Settings(num_warmup=state.num_warmup, thin=state.thin, keep=tuple(self._stored), **options)
        arrays = self._stored, self._totals, np.asarray(self.converged)
        draws, totals, converged = arrays if self.batched else jax.tree.map(lambda array: array[None], arrays)
        earlier = Earlier(draws, totals, converged, state)
        with precision_scope(state.dtype):
            return to_numpy(draws_of(extension(self.target, settings, self.superchains, earlier, num_draws)))

    def summary(self, *names: str) -> pd.DataFrame:
        """A table of estimates, Monte Carlo errors, ESS and R-hat, with a row for each component of these variables.

        By default it covers the latent variables, and the derived ones with up to 20 components. A variable whose draws
        were not kept has no quantiles and no tail ESS. For a batch, the rows are indexed by data set and component.
        """
        import pandas as pd

        sets, blocks, shapes = len(self.labels or [None]), [], {}
        for name in dict.fromkeys(names or self._shown):
            if name in self._running:
                figures = vars(self._running[name])
                missing = np.full_like(figures["mean"], np.nan)
                rows, axes = np.stack([figures.get(column, missing) for column in COLUMNS], axis=-1), self.batched
                shapes[name] = missing.shape[axes:]
            elif name not in self._stored and name in self._names and not self.batched and self._is_large(name):
                shapes[name], rows = self.target.variables[name].shape, self._summary_in_blocks(name)
            else:
                value, circular = self[name], [name] * (name in self._circular)
                shapes[name], rows = value.shape[2 + self.batched :], np.zeros(0)
                if value.size:
                    rows = diagnostics.summary(
                        {name: value}, self.superchains, circular=circular, batched=self.batched
                    ).to_numpy()
            blocks.append(rows.reshape(sets, math.prod(shapes[name]), len(COLUMNS)))
        table = np.concatenate(blocks, axis=1).reshape(-1, len(COLUMNS))
        coords = self.coords
        ticks = {name: [coords[dim] if dim else None for dim in axes] for name, axes in self._dims}
        return pd.DataFrame(table, index=row_labels(shapes, self.labels, ticks), columns=COLUMNS)

    @property
    def _count(self) -> int:
        """The number of draws of all chains of one data set."""
        return math.prod(next(iter(self._stored.values())).shape[self.batched : 2 + self.batched])

    def _is_large(self, name: str) -> bool:
        return self.target.variables[name].size * self._count > _BLOCK

    def _summary_in_blocks(self, name: str) -> np.ndarray:
        """The rows of a derived quantity, whose draws are computed for a block of its entries at a time."""
        size = self.target.variables[name].size
        rows, width = np.empty((size, len(COLUMNS))), max(1, _BLOCK // self._count)
        for start in (min(start, size - width) for start in range(0, size, width)):
            block = entry_point(evaluate.derived_entries)(self.target, self._stored, name, start, width)
            rows[start : start + width] = diagnostics.summary({name: block}, self.superchains).to_numpy()
        return rows

    def to_arviz(
        self,
        key: Array | None = None,
        *,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, Any] | None = None,
        pointwise: bool = True,
        max_size: int = MAX_SIZE,
    ) -> Any:
        """The run as ArviZ takes it: ``InferenceData`` before 1.0, and a ``DataTree`` since.

        Args:
            key: For the predictive draws. By default one that follows from the run's.
            dims: Names for the axes of each variable. By default those of ``dims``, or a NumPyro model's plates.
            coords: The labels along each named axis.
            pointwise: Whether to add predictive draws and the pointwise log-likelihood.
            max_size: About the most numbers that those two may hold each, and the derived quantities together. What is
                larger is computed for evenly thinned draws, with a warning. Thinned derived quantities are in the group
                ``derived``, so that ``posterior`` keeps every draw.
        """
        return to_arviz(self, key, dims or {}, coords or {}, pointwise, as_count("max_size", max_size, 1))

    def __repr__(self) -> str:
        shapes = [(name, np.shape(value)) for name, value in self._stored.items()]
        shapes += [(name, "running summary") for name in self._running]
        axes = f"({'data set, ' * self.batched}chain, draw, ...)"
        return f"{format_table(['variable', axes], shapes)}\n{self.convergence!r}"


def naming(target: Target | Batch, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of draws that follow from their target."""
    member = member_of(target)
    whole, variables = all(name in stored for name in member.latent), member.variables
    names = tuple(n for n, v in variables.items() if n in stored or (whole and v.role == "derived"))
    small = {name for name in names if name in stored or variables[name].size <= _SMALL_DERIVED}
    shown = tuple(name for name, variable in variables.items() if name in small or variable.role == "latent")
    labels = target.labels if isinstance(target, Batch) else None
    dims, coords = (tuple(own.items()) for own in dims_and_coords(member))
    fields = dict(_names=names, _shown=shown, _circular=angles(member, member.latent), _dims=dims, _coords=coords)
    return dict(target=target, labels=labels, **fields)


def counts(totals: Totals) -> dict[str, Any]:
    """The fields of draws that follow from their chains' totals."""
    with np.errstate(invalid="ignore"):
        rate = totals.accepted / totals.steps
    whole = jax.tree.map(lambda total: total.astype(int), totals)
    return dict(acceptance_rate=rate, num_undefined=whole.undefined, num_divergent=whole.divergent, _steps=whole.steps)


def draws_of(job: Job) -> Draws:
    """Run a job, and give its results their verdict."""
    results, state, interrupted = run(job)
    arrays = results["draws"], {name: Running(**own) for name, own in results["running"].items()}, results["totals"]
    stored, running, totals = jax.tree.map(lambda array: array[0], arrays) if job.lone else arrays
    if job.lone:
        stored = {name: array[:, : results["drawn"][0]] for name, array in stored.items()}
    converged = bool(results["converged"][0]) if job.lone else results["converged"]
    draws = Draws(
        {name: stored[name] for name in results["draws"]},
        running,
        convergence=diagnostics.Convergence(converged),
        superchains=job.superchains,
        _sequel=state,
        interrupted=interrupted,
        **counts(Totals(*np.moveaxis(totals, -2, 0))) | naming(job.target, stored),
    )
    if not job.lone:
        reasons = explained(converged | (results["drawn"] == 0), lambda k: draws.at(k).convergence.reasons).reasons
        draws = dataclasses.replace(draws, convergence=diagnostics.Convergence(converged, reasons))
    elif not converged:
        draws = draws._explained(searched=interrupted and results["searched"][0])
    if not job.quiet:
        _warn(job, draws, results)
    return draws


def _warn(job: Job, draws: Draws, results: Results) -> None:
    sentences, wanted = ["The run was interrupted, and these are its draws so far."] * draws.interrupted, job.rule.ess
    short = (results["ess"] < wanted) & bool(job.settings.min_ess) & results["finished"]
    if isinstance(batch := job.target, Batch):
        if not job.earlier:
            batch._warn_of_faults({int(k): _STARTLESS.format(k) for k in np.flatnonzero(results["startless"])})
        if (failed := ~draws.converged & (results["drawn"] > 0)).any():
            sentences += [f"The chains of {batch._describe(failed)} have not converged.", *draws.convergence.reasons]
        if (short := short & draws.converged).any():
            sentences += [f"In {batch._describe(short)}, ESS is below min_ess={wanted:g}. Raise num_draws."]
    else:
        if short[0]:
            count, ess = results["drawn"][0], results["ess"][0]
            remedy = "Memory holds no more: raise thin" if count >= job.affordable_draws else "Raise max_draws or thin"
            sentences += [f"ESS is {ess:,.0f} after {count:,} draws, below min_ess={wanted:g}. {remedy}."]
        if not draws.converged:
            sentences += ["The chains have not converged.", *draws.convergence.reasons]
    if sentences:
        warn(" ".join(sentences), ConvergenceWarning)
    if not job.earlier and (not job.lone or job.kernel._sees(job.target) is job.target):  # type: ignore[arg-type]
        warn_of_rounding(job.target, {name: x[0] if job.lone else x for name, x in results["last"].items()})
