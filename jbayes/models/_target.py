"""A model together with its data."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax

from jbayes._core.calls import one_call
from jbayes._core.inputs import as_count
from jbayes._core.precision import entry_point
from jbayes._core.records import format_table, record
from jbayes.models import _evaluate, _predictive
from jbayes.models._batches.batch import Batch, batch_of
from jbayes.models._conditioned import Conditioned
from jbayes.models._conditioning import condition
from jbayes.models._program import Values
from jbayes.models._unconstrained import Unconstrained

if TYPE_CHECKING:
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
        shape. Everything else becomes an array. All inputs must be there once a variable is observed.
        """
        with one_call(new=True):
            return condition(self, values)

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
        """The value of each observed variable, unless it depends on latent ones."""
        return _evaluate.observations(self)

    @property
    def unconstrained(self) -> Unconstrained:
        """The same density over one flat vector of real numbers."""
        return Unconstrained(self)

    @entry_point
    def log_density(self, values: Values) -> Array:
        """The joint log density of the latent ``values`` and the observations; -∞ outside the support."""
        return _evaluate.over_draws(_evaluate.stated_joint, self, values)

    @entry_point
    def log_likelihood(self, draws: Values) -> dict[str, Array]:
        """The log density of each single observation, for each observed variable."""
        return _evaluate.over_draws(_evaluate.pointwise, self, draws)

    @entry_point
    def derived(self, draws: Values, *names: str) -> dict[str, Array]:
        """The named derived quantities, or all of them."""
        return _evaluate.over_draws(_evaluate.derived, self, draws, names)

    @entry_point
    def sample_prior(self, key: Array, num_draws: int = 1000) -> dict[str, Array]:
        """Draws of the latent and derived variables from the prior, and of the data that they predict.

        >>> target = jb.Model(p=dist.Beta(2.0, 2.0), y=lambda p: dist.Bernoulli(p)).condition(y=[0, 1, 1])
        >>> {name: value.shape for name, value in target.sample_prior(jax.random.key(0), 50).items()}
        {'p': (50,), 'y': (50, 3)}
        """
        return _predictive.simulate(key, self, {}, (as_count("num_draws", num_draws, 1),), {})

    @entry_point
    def predict(self, key: Array, draws: Values, /, **inputs: Any) -> dict[str, Array]:
        """Posterior predictive draws of the observed and derived variables, one per draw, at new inputs if given.

        A latent variable that ``draws`` leaves out is drawn afresh given its parents, as for a new group.

        >>> model = jb.Model(w=dist.Normal(0.0, 1.0), y=lambda w, x: dist.Normal(w * x, 0.1))
        >>> target = model.condition(x=[1.0, 2.0], y=[0.5, 1.1])
        >>> target.predict(jax.random.key(0), {"w": np.full((4, 10), 0.5)}, x=[3.0, 4.0, 5.0])["y"].shape
        (4, 10, 3)
        """
        return _predictive.predict(key, self, draws, inputs)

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
