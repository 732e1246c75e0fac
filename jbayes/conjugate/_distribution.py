"""What every prior, posterior and predictive distribution can do."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._core import variates
from jbayes._core.inputs import as_count, as_probability, label, require_finite
from jbayes._core.memory import require_memory
from jbayes._core.precision import array_module, entry_point
from jbayes._core.records import format_cell, format_table
from jbayes.conjugate._batched import Batched, Operand, apply, operand
from jbayes.errors import DataError

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike

_SHOWN_ROWS = 12


class Distribution(Batched):
    """A distribution, or a batch of them, that computes in float64.

    Where it has one variable, summaries and draws are arrays. Where it has two, they are dicts by name. A subclass
    writes ``_moments`` and ``_quantile`` (or ``_marginals``), ``_draw`` and ``_log_density`` for one problem.

    >>> predictive = jb.conjugate.GammaPoisson(2.0, 1.0).update([3, 5, 4]).predictive()
    >>> float(predictive.mean), [float(end) for end in predictive.interval(0.9)]
    (3.5, [1.0, 7.0])
    """

    # The own axes of each variable.
    _variables: ClassVar[dict[str, tuple[str, ...]]] = {"value": ()}

    def _marginals(self) -> dict[str, Any]:
        raise NotImplementedError

    def _moments(self) -> tuple[Any, Any]:
        """The mean and the standard deviation."""
        moments = {name: marginal._moments() for name, marginal in self._marginals().items()}
        return {name: pair[0] for name, pair in moments.items()}, {name: pair[1] for name, pair in moments.items()}

    def _quantile(self, probability: Array) -> Any:
        return {name: marginal._quantile(probability) for name, marginal in self._marginals().items()}

    def _draw(self, key: Array, count: int) -> Any:
        raise NotImplementedError

    def _log_density(self, value: Any) -> Array:
        raise NotImplementedError

    def _apply(self, function: Callable[..., Any], *arguments: Operand, options: Any = (), work: int = 0) -> Any:
        """The one way from the formulas to the public methods."""
        return apply(function, self, *arguments, options=options, work=work)

    def _entries(self) -> int:
        """How many numbers one draw holds."""
        sizes = self._sizes()
        return sum(math.prod(sizes[axis] for axis in axes) for axes in self._variables.values())

    @property
    @entry_point
    def mean(self) -> Any:
        """The expected value. A Student-t variable with too few degrees of freedom to have one gives its centre."""
        return self._apply(type(self)._moments)[0]

    @property
    @entry_point
    def std(self) -> Any:
        """The standard deviation of each entry; infinite where the tails are too heavy for one."""
        return self._apply(type(self)._moments)[1]

    @entry_point
    def quantile(self, probability: ArrayLike) -> Any:
        """The smallest value that each entry, taken alone, stays at or below with this probability."""
        level = as_probability("probability", probability)
        return self._apply(type(self)._quantile, Operand("probability", level), work=100 * self._entries())

    @entry_point
    def interval(self, level: ArrayLike = 0.95) -> Any:
        """The lower and upper ends of the central interval of each entry; a dict of such pairs for two variables."""
        mass = as_probability("level", level)
        lower, upper = self.quantile((1 - mass) / 2), self.quantile((1 + mass) / 2)
        return {name: (lower[name], upper[name]) for name in lower} if isinstance(lower, dict) else (lower, upper)

    @entry_point
    def sample(self, key: Array, num_draws: int = 1000) -> Any:
        """Independent draws, shaped (*batch, num_draws, ...)."""
        count, batch = as_count("num_draws", num_draws, 1), self.batch_shape
        size = count * self._entries()
        require_memory(8 * size * math.prod(batch), "The draws", "Lower num_draws, or draw for fewer problems.")
        words = Operand("key", jax.random.key_data(variates.as_key(key)), 1)
        index = Operand("index", array_module().arange(math.prod(batch), dtype=np.uint32).reshape(batch))
        return self._apply(_draw_problem, words, index, options=(count,), work=8 * size)

    @entry_point
    def log_density(self, value: Any) -> Array:
        """The log density, or log probability, at ``value``, whose leading axes broadcast against the batch.

        It is -∞ outside the support.
        """
        return self._apply(_log_density_at, *self._point(value))

    def _point(self, value: Any) -> list[Operand]:
        """A value of the variables, checked."""
        names = list(self._variables)
        if len(names) == 1 and not isinstance(value, Mapping):
            value = {names[0]: value}
        if not isinstance(value, Mapping) or set(value) != set(names):
            raise DataError(f"{type(self).__name__} needs the value as a dict with the keys {names}.")
        operands = [operand(name, value[name], axes, self._sizes()) for name, axes in self._variables.items()]
        for name, array, _ in operands:
            require_finite(name, array)
        return operands

    def _pack(self, arrays: tuple[Array, ...]) -> Any:
        return arrays[0] if len(arrays) == 1 else dict(zip(self._variables, arrays, strict=True))

    def _is_concrete(self) -> bool:
        leaves = jax.tree.leaves(self)
        return all(
            isinstance(x, np.ndarray | np.generic | jax.Array) and not isinstance(x, jax.core.Tracer) for x in leaves
        )

    def _title(self) -> str:
        scalars = [name for name, axes in self._axes.items() if not axes and not name.startswith("_")]
        return f"{type(self).__name__}({', '.join(f'{name}={format_cell(vars(self)[name])}' for name in scalars)})"

    def _table(self) -> str:
        mean, std = self.mean, self.std
        rows: list[tuple[str, Any, Any]] = []
        for name in self._variables:
            means, stds = (mean[name], std[name]) if isinstance(mean, dict) else (mean, std)
            shown = itertools.islice(np.ndindex(means.shape), _SHOWN_ROWS)
            rows += [(label(name, index), means[index], stds[index]) for index in shown]
        hidden = self._entries() - len(rows)
        return format_table(["", "mean", "std"], rows) + (f"\n... and {hidden} more rows" if hidden else "")

    def __repr__(self) -> str:
        if not self._is_concrete():
            return f"{type(self).__name__}(...)"
        if self.batch_shape:
            return f"{type(self).__name__}(batch_shape={self.batch_shape})"
        return f"{self._title()}\n{self._table()}"


def _draw_problem(distribution: Distribution, words: Array, index: Array, count: int) -> Any:
    return distribution._draw(variates.fold_in(variates.as_key(words), index), count)


def _log_density_at(distribution: Distribution, *arrays: Array) -> Array:
    return jnp.asarray(distribution._log_density(distribution._pack(arrays)))
