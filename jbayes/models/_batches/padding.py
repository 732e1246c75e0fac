"""Data sets of unequal length as data sets of one length, whose spare rows a mask hides."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jbayes._core.precision import array_module
from jbayes.errors import ModelError
from jbayes.models._conditioned import Conditioned, T
from jbayes.models._program import Program, Values, Visitor, Wrapper

if TYPE_CHECKING:
    from jaxtyping import Array


# The key, in a padded target's data, of the true length of each set of arrays that are equally long.
LENGTHS = "the numbers of rows"
# Another bucket costs a compilation, so it must save this many rows, and this fraction of all rows.
_LEAST_ROWS, _LEAST_FRACTION = 1 << 16, 0.1


class Unpaddable(ModelError):
    """Padding would change the model. The message says why."""


class RowAxis(NamedTuple):
    """An axis of a variable whose real entries are the first ``lengths[group] + offset``."""

    name: str
    shape: tuple[int, ...]
    axis: int
    group: int
    offset: int


@dataclasses.dataclass(frozen=True)
class Padded(Wrapper):
    """A program whose observations count only up to the ``LENGTHS`` in its data."""

    inner: Program
    axes: tuple[RowAxis, ...]

    def run(self, data: Values, visit: Visitor) -> dict[str, Array]:
        def hide(name: str, distribution: Any) -> Any:
            real = real_entries(self, name, data[LENGTHS])
            return distribution if real is None else _masked(name, distribution, real)

        hiding = Visitor(
            lambda name, distribution: visit.choose(name, hide(name, distribution)),
            lambda name, distribution, value: visit.record(name, hide(name, distribution), value),
            visit.keys,
            visit.known,
        )
        return self.inner.run(data, hiding)


def real_entries(program: Program, name: str, lengths: Any) -> Any:
    """Which entries of a variable are no padding, after any leading axes of ``lengths``; None if all are."""
    xp, real, axes = array_module(), None, program.axes if isinstance(program, Padded) else ()
    for row in (row for row in axes if row.name == name):
        places = xp.arange(row.shape[row.axis]).reshape([-1 if k == row.axis else 1 for k in range(len(row.shape))])
        inside = places < xp.reshape(lengths[..., row.group] + row.offset, lengths.shape[:-1] + (1,) * places.ndim)
        real = inside if real is None else real & inside
    return real


def _masked(name: str, distribution: Any, real: Array) -> Any:
    if isinstance(distribution, dist.Independent):
        return dist.Independent(_masked(name, distribution.base_dist, real), distribution.reinterpreted_batch_ndims)
    kept = real.ndim - distribution.event_dim
    if any(size > 1 for size in real.shape[kept:]):
        raise Unpaddable(f"the rows of {name} are not independent")
    return distribution.mask(jnp.reshape(real, real.shape[:kept]))


def unpadded(target: T) -> T:
    """The target in which every row counts."""
    program = target.program.inner if isinstance(target.program, Padded) else target.program
    return dataclasses.replace(target, program=program, data={k: v for k, v in target.data.items() if k != LENGTHS})


def padded_program(target: Conditioned, longer: Sequence[Conditioned], lengths: Sequence[int]) -> Padded:
    """``longer[g]`` is ``target`` with one more row in group ``g``, which shows the axes that hold those rows."""
    axes = []
    for group, other in enumerate(longer):
        for name, variable in target.variables.items():
            grown = other.variables.get(name)
            if grown is None or len(grown.shape) != len(variable.shape):
                raise Unpaddable("its variables change with the number of rows")
            for axis in np.flatnonzero(np.subtract(grown.shape, variable.shape)).tolist():
                if variable.role not in ("observed", "derived") or grown.shape[axis] != variable.shape[axis] + 1:
                    raise Unpaddable(f"the shape of {name} changes with the number of rows")
                axes.append(RowAxis(name, variable.shape, axis, group, variable.shape[axis] - lengths[group]))
    return Padded(target.program, tuple(axes))


def by_size(lengths: np.ndarray) -> list[np.ndarray]:
    """A few buckets of the data sets whose ``lengths`` are shaped (data set, group), each in its original order."""
    sizes = lengths.sum(1)
    worthwhile = max(_LEAST_ROWS, _LEAST_FRACTION * sizes.sum())

    def split(order: np.ndarray) -> list[np.ndarray]:
        savings = np.arange(1, len(order) + 1) * (sizes[order[-1]] - sizes[order])
        cut = int(savings.argmax()) + 1
        return [np.sort(order)] if savings[cut - 1] < worthwhile else [*split(order[:cut]), *split(order[cut:])]

    return split(np.argsort(sizes, kind="stable"))


def length_groups(lengths: Mapping[str, np.ndarray]) -> list[list[str]]:
    """The names, in sets whose arrays are equally long in every data set."""
    groups: dict[bytes, list[str]] = {}
    for name, own in lengths.items():
        groups.setdefault(own.tobytes(), []).append(name)
    return list(groups.values())
