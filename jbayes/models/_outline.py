"""Everything that a program computes, as one function of its data that is cheap to trace."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.ad_checkpoint import checkpoint_name
from numpyro.distributions.util import lazy_property

from jbayes._core.records import record, static
from jbayes.models._distributions import Weighted, base_support, log_prob
from jbayes.models._program import Program, Values, Visitor
from jbayes.models._stacking import Steps
from jbayes.models._variables import cast, require_shape

if TYPE_CHECKING:
    from jaxtyping import Array

# Start the names that mark, in a jaxpr, the value of a latent variable: one that is at an end of its range of whole
# numbers, and any other.
COUNT, OTHER = "jbayes count: ", "jbayes latent: "
# Stands for the upper end of a range that has none.
UNBOUNDED = 2**30


class Point(NamedTuple):
    """Where the latent variables lie: the whole numbers at their lowest or ``highest``, and the others by ``level``."""

    highest: Any
    level: Any


@record
class Site:
    """A term of the density, or a derived quantity. ``kinds`` and ``arrays`` together determine it.

    ``masked`` says that a mask or a weight may hide some entries. ``term`` is its log density, where that is needed.
    """

    name: str = static()
    role: str = static()
    kinds: tuple[str, ...] = static()
    masked: bool = static()
    arrays: list[Array]
    term: Array | None


def outline(
    program: Program, constants: Values, data: Values, point: Point, place: Callable[..., Array] | None = None
) -> list[Site]:
    """The sites of a program in order.

    A distribution of NumPyro's is given by its type and parameters, and any other by its density and its draws.
    With ``place(number, distribution, level)``, which gives the latent values, masked sites have their terms too.
    """
    sites: list[Site] = []
    latent: list[str] = []

    def choose(name: str, distribution: Any) -> Array:
        if name in data:
            require_shape(name, data[name], distribution)
            return cast(data[name], distribution)
        latent.append(name)
        if (ends := _ends(base_support(distribution))) is not None:
            value = jnp.broadcast_to(jnp.where(point.highest, ends[1], ends[0]), distribution.shape())
            return checkpoint_name(cast(value, distribution), COUNT + name)
        value = place(len(latent), distribution, point.level) if place else point.level
        return checkpoint_name(cast(jnp.broadcast_to(value, distribution.shape()), distribution), OTHER + name)

    def record(name: str, distribution: Any, value: Array) -> Array:
        if isinstance(distribution, dist.Unit):
            sites.append(Site(name, "factor", (_name(distribution),), False, [], jnp.asarray(distribution.log_factor)))
            return value
        require_shape(name, value, distribution)
        parts, term = _Parts(distribution), None
        if parts.opaque or (place and parts.masked):
            parts.add(base_support(distribution))
            term = log_prob(distribution, cast(value, distribution))
        if parts.own_class and name in latent and not place:
            parts.add(_draw(distribution))
        role = "latent" if name in latent else "given"
        sites.append(Site(name, role, tuple(parts.kinds), parts.masked, [value, *parts.arrays], term))
        return value

    derived = program.run({**constants, **data}, Visitor(choose, record))
    return [*sites, *(Site(name, "derived", (), False, [value], None) for name, value in derived.items())]


def _ends(support: Any) -> tuple[Any, Any] | None:
    if not support.is_discrete or support.event_dim:
        return None
    if type(support) is type(dist.constraints.boolean):
        return 0, 1
    return (
        (support.lower_bound, getattr(support, "upper_bound", UNBOUNDED)) if hasattr(support, "lower_bound") else None
    )


def _draw(distribution: Any) -> Any:
    try:
        return distribution.sample(jax.random.key(0))
    except Exception:
        # A density needs no sampler. Whoever asks for a draw gets this error.
        return None


def _name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


class _Parts:
    """What a distribution is made of, by name, since the order of its leaves differs between processes.

    It is ``opaque`` if these parts may not determine it, as where one of them is of the user's ``own_class``.
    """

    def __init__(self, distribution: Any) -> None:
        self.kinds: list[str] = []
        self.arrays: list[Any] = []
        self.opaque = self.own_class = self.masked = False
        self.add(distribution)

    def add(self, value: Any) -> None:
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            self.kinds.append("array")
            self.arrays.append(value)
        elif isinstance(value, int | float | str | None):
            self.kinds.append(repr(value))
        elif isinstance(value, tuple | list | Mapping):
            self.kinds.append(f"{len(value)} of")
            for part in sorted(value.items(), key=lambda item: str(item[0])) if isinstance(value, Mapping) else value:
                self.add(part)
        elif isinstance(value, Steps):
            step = value.of_step([jnp.zeros(array.shape[1:], array.dtype) for array in value.arrays])
            self.add((_name(value), value.batch_shape, value.arrays, step))
        elif type(value).__module__.partition(".")[0] in ("numpyro", "jbayes") and hasattr(value, "__dict__"):
            self._add_object(value)
        else:
            self.kinds.append(_name(value))
            self.opaque = self.own_class = True

    def _add_object(self, value: Any) -> None:
        def is_lazy(name: str) -> bool:
            return isinstance(getattr(type(value), name, None), lazy_property)

        self.kinds.append(_name(value))
        self.masked |= isinstance(value, dist.MaskedDistribution | Weighted)
        # What is worked out on request is there or not by chance, unless it is one of the parameters.
        self.opaque |= any(map(is_lazy, getattr(value, "arg_constraints", None) or ()))
        for name, part in sorted(vars(value).items()):
            if not (part is None or isinstance(part, weakref.ref) or name == "_validate_args" or is_lazy(name)):
                self.kinds.append(name)
                self.add(part)
