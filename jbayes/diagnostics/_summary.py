"""The table of estimates and diagnostics."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes._core.inputs import first_few, warn
from jbayes._core.precision import entry_point, tracing
from jbayes.diagnostics._components import Components, in_groups, is_batch, mean_direction
from jbayes.diagnostics._ess import has_ess, is_short
from jbayes.diagnostics._figures import rank_based_figures
from jbayes.diagnostics._mcse import mcse_of_mean, mcse_of_sd, standardize
from jbayes.diagnostics._ranks import quantile, rank
from jbayes.diagnostics._rhat import Superchains, as_superchains, least_to_split
from jbayes.errors import ConvergenceWarning, DataError

if TYPE_CHECKING:
    import pandas as pd
    from jaxtyping import ArrayLike

COLUMNS = ["mean", "sd", "q5", "median", "q95", "mcse_mean", "mcse_sd", "ess_bulk", "ess_tail", "rhat"]


def _rows(x: Any, superchains: Superchains | None) -> tuple[np.ndarray, np.ndarray]:
    """A row of the table for each component, and whether its draws are finite."""
    shape, ranked = x.shape[1:], rank(x, least_to_split(superchains))
    figures, (deviation, unit) = rank_based_figures(x, ranked, superchains), standardize(x)
    missing = np.full(len(x), np.nan)
    columns = [
        x.mean((1, 2)),
        unit * deviation.std((1, 2), ddof=1) if x[0].size > 1 else missing,
        *(quantile(ranked.ordered, p) for p in (0.05, 0.5, 0.95)),
        *(f(x, is_short(*shape)) if has_ess(*shape) else missing for f in (mcse_of_mean, mcse_of_sd)),
        figures.ess_bulk,
        figures.ess_tail,
        figures.rhat,
    ]
    return np.stack(columns, axis=1), np.isfinite(x).all((1, 2))


def _direction(x: Any) -> np.ndarray:
    """The mean direction μ and its Monte Carlo error, which is that of sin(θ - μ) divided by E cos(θ - μ)."""
    center = mean_direction(x.transpose(1, 2, 0))
    turn, shape = x - center[:, None, None], x.shape[1:]
    error = mcse_of_mean(np.sin(turn), is_short(*shape)) if has_ess(*shape) else np.nan
    return np.stack([center, error / np.cos(turn).mean((1, 2))], axis=1)


def _table(components: Components, superchains: Any) -> tuple[np.ndarray, np.ndarray]:
    """The rows, shaped (data set, component, column), and which of them are of finite draws."""
    groups = as_superchains(superchains, components.num_chains)
    rows, finite = components.map(lambda shard: _rows(shard, groups))
    if components.circular.any():
        angles = np.flatnonzero(components.circular).tolist()
        rows[np.ix_(angles, [COLUMNS.index("mean"), COLUMNS.index("mcse_mean")])] = components.map(_direction, angles)
    return components.by_set(np.where(finite[:, None], rows, np.nan)), components.by_set(finite)


def row_labels(
    shapes: Mapping[str, tuple[int, ...]],
    data_sets: Sequence[Any] | None,
    ticks: Mapping[str, Sequence[Sequence[Any] | None]] | None = None,
) -> pd.Index:
    """``ticks`` has, for some variables, the labels along each axis or None. Other entries go by position."""
    import pandas as pd

    names = []
    for name, shape in shapes.items():
        axes = [own or range(n) for own, n in zip((ticks or {}).get(name, [None] * len(shape)), shape, strict=True)]
        names += [f"{name}[{', '.join(map(str, at))}]" if at else name for at in itertools.product(*axes)]
    if data_sets is None:
        return pd.Index(names)
    return pd.MultiIndex.from_product(
        [pd.Index(data_sets, tupleize_cols=False), names], names=["data set", "component"]
    )


@entry_point
def summary(
    arrays: Mapping[str, ArrayLike],
    superchains: int | ArrayLike | None = None,
    *,
    circular: Iterable[str] = (),
    batched: bool | None = None,
) -> pd.DataFrame:
    """Estimates, their Monte Carlo errors, ESS and R-hat, with a row for each component of (chain, draw, ...) arrays.

    With ``superchains``, the R-hat is :func:`nested_rhat` with ``drift=True``. With fewer than 10 draws in a chain, ESS
    comes from the variance between chains. The variables named in ``circular`` are angles in radians: ``mean`` is the
    mean direction, and the other columns describe the draws unwrapped to within π of it. ``batched`` is as for
    :func:`check`. The rows are then indexed by data set and component, and are NaN where the draws are.

    A figure that does not exist is NaN: R-hat of a constant, or of one draw per chain without superchains, and ESS of a
    single chain of fewer than 10 draws. A component with a value that is not finite gets a row of NaN and a warning.

    >>> w = np.random.default_rng(0).normal([0.0, 5.0], size=(4, 1000, 2))
    >>> jb.diagnostics.summary({"w": w})[["median", "sd", "rhat"]].round(1).abs()
          median   sd  rhat
    w[0]     0.0  1.0   1.0
    w[1]     5.0  1.0   1.0
    """
    import pandas as pd

    if tracing():
        raise DataError("summary returns a pandas table, so it cannot be traced. Use check, rhat or ess_bulk there.")
    if is_batch(arrays, batched):
        given = dict(arrays) if isinstance(arrays, Mapping) else arrays
        rows = in_groups(given, circular, lambda components: _table(components, superchains)[0])
        labels = getattr(arrays, "labels", range(len(rows)))
        index = row_labels({name: np.shape(array)[3:] for name, array in given.items()}, labels)
        return pd.DataFrame(rows.reshape(-1, len(COLUMNS)), index=index, columns=COLUMNS)
    components = Components(arrays, circular)
    (rows,), (finite,) = _table(components, superchains)
    table = pd.DataFrame(rows, index=components.names(), columns=COLUMNS)
    if not finite.all():
        bad = first_few(table.index[~finite], limit=1)
        warn(f"Some draws of {bad} are not finite, so those rows are NaN.", ConvergenceWarning)
    return table
