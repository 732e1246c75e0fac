"""The result of sampling."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpyro.distributions import constraints

from jbayes import diagnostics
from jbayes._numerics.records import format_table, record, static
from jbayes.models import Target
from jbayes.models._program import suggest

if TYPE_CHECKING:
    import pandas as pd
    from jaxtyping import Array, Float, Int

# A larger derived quantity, such as a mean for every row, is summarised only on request.
_SMALL_DERIVED = 20
# The highest diagonal that can vary in a matrix with this support. The entries above it are fixed or mirrored.
_FREE_DIAGONAL = {
    type(constraints.corr_cholesky): -1,
    type(constraints.corr_matrix): -1,
    type(constraints.lower_cholesky): 0,
    type(constraints.softplus_lower_cholesky): 0,
}


@record
class Draws(Mapping[str, Any]):
    """Posterior draws: a mapping from each name to an array shaped (chain, draw, ...).

    Derived quantities are computed from the latent variables each time that they are looked up.
    ``acceptance_rate``, ``num_undefined`` (proposals rejected for a NaN density) and ``num_divergent`` (of HMC's
    trajectories) are per chain and leave out warm-up. ``superchains`` gives the group of each chain, where groups of
    chains shared a start.
    """

    _latent: dict[str, Any]
    target: Target
    convergence: diagnostics.Convergence
    acceptance_rate: Float[Array, " chain"]
    num_undefined: Int[Array, " chain"]
    num_divergent: Int[Array, " chain"]
    superchains: Int[Array, " chain"] | None
    _names: tuple[str, ...] = static()
    _circular: tuple[str, ...] = static()

    # Mapping would compare the arrays with ==.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(f"There are no draws of {name!r}. {suggest(str(name), self._names)}")
        return self._latent[name] if name in self._latent else self.target.derived(self._latent, name)[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    @property
    def converged(self) -> Any:
        """Whether R-hat ≤ 1.01, ESS ≥ 400 and no chain is frozen. ``convergence.reasons`` says why not."""
        return self.convergence.converged

    def summary(self, *names: str) -> pd.DataFrame:
        """A table of estimates, Monte Carlo errors, ESS and R-hat, with a row for each component of these variables.

        By default it covers the latent variables, and the derived ones with up to 20 components.
        """
        variables = self.target.variables
        names = names or tuple(n for n in self if n in self._latent or variables[n].size <= _SMALL_DERIVED)
        circular = [name for name in self._circular if name in names]
        return diagnostics.summary({name: self[name] for name in names}, self.superchains, circular=circular)

    def to_arviz(self) -> Any:
        """The draws and observed data as ArviZ takes them: ``InferenceData`` before 1.0, and a ``DataTree`` since."""
        try:
            import arviz
        except ImportError:
            raise ImportError('to_arviz needs ArviZ. Install jbayes with its extra "arviz".') from None
        import xarray

        def dataset(arrays: Mapping[str, Any], *leading: str) -> xarray.Dataset:
            dims = {
                n: [*leading, *(f"{n}_dim_{i}" for i in range(np.ndim(v) - len(leading)))] for n, v in arrays.items()
            }
            data = xarray.Dataset({name: (dims[name], np.asarray(value)) for name, value in arrays.items()})
            return data.assign_coords({dim: np.arange(size) for dim, size in data.sizes.items()})

        observed = self.target.observations
        tree = xarray.DataTree.from_dict(
            {"posterior": dataset(dict(self), "chain", "draw"), "observed_data": dataset(observed)}
        )
        return arviz.from_datatree(tree) if arviz.__version__.startswith("0.") else tree

    def __repr__(self) -> str:
        shapes = [(name, np.shape(value)) for name, value in self._latent.items()]
        return f"{format_table(['variable', '(chain, draw, ...)'], shapes)}\n{self.convergence!r}"


def free_entries(target: Target, draws: Mapping[str, Any]) -> dict[str, Any]:
    """The draws without the entries that a support fixes, which would look frozen."""
    free = {}
    for name in target.latent:
        variable, value = target.variables[name], draws[name]
        if type(variable.support) in _FREE_DIAGONAL:
            value = value[(..., *np.tril_indices(variable.shape[-1], _FREE_DIAGONAL[type(variable.support)]))]
        if value.size and variable.unconstrained_size != 0:
            free[name] = value
    return free
