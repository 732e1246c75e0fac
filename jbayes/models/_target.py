"""A model together with its data."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jbayes._core.calls import one_call
from jbayes._core.inputs import as_count
from jbayes._core.precision import entry_point, tracing
from jbayes._core.records import format_table, record
from jbayes.models import _evaluate, _predictive
from jbayes.models._axes import dims_and_coords, labelled_alike
from jbayes.models._batches.batch import Batch, batch_of
from jbayes.models._coding import coded
from jbayes.models._conditioned import Conditioned
from jbayes.models._conditioning import condition
from jbayes.models._gaps import gaps_of
from jbayes.models._intervals import interval_tables
from jbayes.models._program import Values
from jbayes.models._row_labels import with_row_labels
from jbayes.models._unconstrained import Unconstrained

if TYPE_CHECKING:
    import pandas as pd
    from jaxtyping import Array


@record
class Target(Conditioned):
    """A model conditioned on data: a pytree whose leaves are the data, so new data of one shape compile nothing.

    Get one from :meth:`Model.condition`, :func:`from_numpyro` or :func:`from_log_density`. The methods that take
    ``values`` or ``draws`` take a dict of the latent variables, with any leading axes in common, such as (chain, draw).
    """

    def condition(self, /, **values: Any) -> Target:
        """Give more inputs or observations, or replace earlier ones.

        An input that is a Python int, bool, string or ``None`` is a constant of the compiled program, so it can set a
        shape. Everything else becomes an array. A parameter may be fixed at any time, but all inputs must be there
        once the outcome, a variable that no other reads, is observed.

        The masked entries of a masked array are missing observations. A ``Model`` gets a text or categorical input
        ``g`` as codes from 0, and the number of its labels as the input ``num_g``.

        Data are copied, and floats are kept in float64. An index out of range is an error, here and in :meth:`predict`.
        That covers ``a[g]``, ``take``, ``.at[g]``, ``segment_sum`` and dynamic slices, also inside ``jit`` and loops,
        and a discrete latent index is tried at both ends of its support. These are no error: a negative index within
        range, a call with the keyword ``mode`` or ``fill_value``, and an entry that a mask or a ``where`` then
        discards.

        >>> model = jb.Model(a=lambda num_g: dist.Normal().expand([num_g]), y=lambda a, g: dist.Normal(a[g], 1.0))
        >>> target = model.condition(g=["oak", "ash", "oak"], y=np.ma.masked_invalid([0.3, 1.2, np.nan]))
        >>> target.dims, target.coords
        ({'a': ('g',)}, {'g': ('ash', 'oak')})
        """
        with one_call(new=True):
            return with_row_labels(condition(*coded(self, values)), values)

    def condition_each(self, groups: Any = None, /, **values: Any) -> Batch[Target]:
        """A batch of targets, one for each entry of the values' leading axis, which share what this one was given.

        A value may be a list of arrays that differ in length. With ``groups``, a label for each row of a long table,
        the values are that table's columns. A bad data set is flagged, and leaves the others' results unchanged.

        >>> model = jb.Model(rate=dist.Gamma(2.0, 1.0), y=lambda rate: dist.Poisson(rate))
        >>> batch = model.condition_each(["b", "a", "b", "c"], y=[3, 5, 4, -1])
        >>> batch.labels, batch[1].observations["y"], list(batch.faults)
        (('a', 'b', 'c'), array([3, 4]), [2])
        """
        return batch_of(self, groups, values)

    @property
    def observations(self) -> dict[str, Any]:
        """The value of each observed variable, unless it depends on latent ones. Missing entries are masked."""
        found = _evaluate.observations(self)
        if tracing():
            return found
        seen = {name: self.data[gap.flags] for name, gap in gaps_of(self.program).items()}
        return {name: np.ma.array(x, mask=~np.asarray(seen[name])) if name in seen else x for name, x in found.items()}

    @property
    def coords(self) -> dict[str, tuple[Any, ...]]:
        """The labels along each labelled dimension, in the order of their codes."""
        return dims_and_coords(self)[1]

    @property
    def dims(self) -> dict[str, tuple[str | None, ...]]:
        """For each variable that has labels, the dimension along each of its axes, or None."""
        return dims_and_coords(self)[0]

    @property
    def unconstrained(self) -> Unconstrained:
        """The same density over one flat vector of real numbers."""
        return Unconstrained(self)

    @entry_point
    def log_density(self, values: Values) -> Array:
        """The joint log density of the latent ``values`` and the observations; -∞ outside the support.

        It is NaN where a distribution's parameter is invalid.
        """
        return _evaluate.over_draws(_evaluate.stated_joint, self, labelled_alike(self, values))

    @entry_point
    def log_likelihood(self, draws: Values) -> dict[str, Array]:
        """The log density of each single observation, for each observed variable."""
        return _evaluate.over_draws(_evaluate.pointwise, self, labelled_alike(self, draws))

    @entry_point
    def derived(self, draws: Values, *names: str) -> dict[str, Array]:
        """The named derived quantities, or all of them."""
        return _evaluate.over_draws(_evaluate.derived, self, labelled_alike(self, draws), names)

    @entry_point
    def sample_prior(self, key: Array, num_draws: int = 1000) -> dict[str, Array]:
        """Draws of the latent and derived variables from the prior, and of the data that they predict.

        >>> target = jb.Model(p=dist.Beta(2.0, 2.0), y=lambda p: dist.Bernoulli(p)).condition(y=[0, 1, 1])
        >>> {name: value.shape for name, value in target.sample_prior(jax.random.key(0), 50).items()}
        {'p': (50,), 'y': (50, 3)}
        """
        return _predictive.sample_prior(key, self, as_count("num_draws", num_draws, 1))

    @entry_point
    def predict(
        self, key: Array, draws: Values, /, *names: str, lengthen: str | Iterable[str] = (), **inputs: Any
    ) -> dict[str, Array]:
        """Posterior predictive draws of the observed and derived variables, one per draw, at new inputs if given.

        A latent variable that ``draws`` leaves out is drawn afresh given its parents, and is among the results.

        Args:
            names: The variables to return. By default all that are predicted.
            lengthen: The variables that have more entries at these inputs, as for later times or new groups. Each keeps
                its draws, or its observations, as its first entries. The model draws the others given those.
                Any other change of shape is an error that lists the names to pass, and a variable whose shape stays
                keeps its draws entry by entry. Except under a caller's ``jit``, the first draw is used to check that
                the longer model says the same of the fitted entries. That covers the observations too if every array
                that is passed begins with its fitted values; otherwise the rows are taken to be new ones.

        >>> model = jb.Model(x=lambda n: dist.GaussianRandomWalk(1.0, n), y=lambda x: dist.Normal(x, 0.1))
        >>> target, draws = model.condition(n=2, y=[0.5, 1.1]), {"x": np.tile([0.5, 1.0], (4, 10, 1))}
        >>> later = target.predict(jax.random.key(0), draws, n=5, lengthen="x")
        >>> later["y"].shape, later["x"].ravel()[:2]
        ((4, 10, 5), array([0.5, 1. ]))
        """
        return _predictive.draw_all(*_predictive.prepare(key, self, draws, inputs, names, lengthen))

    @entry_point
    def predict_intervals(
        self,
        key: Array,
        draws: Values,
        /,
        *names: str,
        level: float = 0.95,
        lengthen: str | Iterable[str] = (),
        max_memory: float | None = None,
        **inputs: Any,
    ) -> dict[str, pd.DataFrame]:
        """The ``mean``, ``sd``, ``lower`` and ``upper`` of what :meth:`predict` draws: a table for each variable.

        A table has a row for each entry. It is indexed by label, or by the index that the pandas inputs along its rows
        share, or else by position. The draws are made in chunks, and never all held.

        Effects are indexed by their labels, with new ones after the known. A table of rows has the labelled inputs as
        columns.

        Args:
            level: The probability of the central interval from ``lower`` to ``upper``.
            max_memory: The bytes that the draws in hand may take. By default 512 MiB.

        >>> model = jb.Model(w=dist.Normal(0.0, 1.0), y=lambda w, x: dist.Normal(w * x, 1.0))
        >>> target, draws = model.condition(x=[1.0, 2.0], y=[0.5, 1.1]), {"w": np.full(20_000, 0.5)}
        >>> target.predict_intervals(jax.random.key(0), draws, x=[10.0, 20.0])["y"].round()
           mean   sd  lower  upper
        0   5.0  1.0    3.0    7.0
        1  10.0  1.0    8.0   12.0
        """
        predictor, given = _predictive.prepare(key, self, draws, inputs, names, lengthen)
        return interval_tables(self, inputs, predictor, given, level, max_memory)

    @entry_point
    def impute(self, key: Array, draws: Values, /, *names: str) -> dict[str, Array]:
        """For each draw, the named variables with their missing entries filled in; by default all that have any.

        >>> model = jb.Model(m=dist.Normal(0.0, 1.0), y=lambda m: dist.Normal(m, 0.01))
        >>> target = model.condition(y=np.ma.masked_invalid([4.0, np.nan]))
        >>> target.impute(jax.random.key(0), {"m": np.array([3.0, 5.0])})["y"].round()
        array([[4., 3.],
               [4., 5.]])
        """
        return _predictive.impute(key, self, draws, names)

    def to_numpyro(self) -> Callable[..., None]:
        """A NumPyro model of this posterior, which needs no argument.

        Its keywords replace inputs and observations, and ``y=None`` leaves one out, as ``Predictive`` needs.

        >>> from numpyro.infer import Predictive
        >>> target = jb.Model(p=dist.Beta(1.0, 1.0), y=lambda p: dist.Bernoulli(p)).condition(y=[0, 1, 1])
        >>> Predictive(target.to_numpyro(), {"p": np.full(10, 0.6)})(jax.random.key(0), y=None)["y"].shape
        (10, 3)
        """
        return functools.partial(_predictive.run_in_numpyro, self)

    def __repr__(self) -> str:
        missing = self.program.missing_inputs([*self.data, *dict(self.constants)])
        if missing or not all(hasattr(leaf, "shape") for leaf in jax.tree.leaves(self)):
            return f"Target(given: {', '.join(self.data) or 'nothing'})"
        rows = ((name, variable.role, variable.shape) for name, variable in self.variables.items())
        return format_table(["variable", "role", "shape"], rows)
