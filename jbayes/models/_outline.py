"""A program's *outline*: its variables, and all that it computes as one function of its data that is cheap to trace.

One abstract run gives both. The jaxpr keys the compiled programs, and shows where an index may be out of range.
"""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.ad_checkpoint import checkpoint_name
from numpyro.distributions.util import lazy_property

from jbayes._core.inputs import is_tracer
from jbayes._core.precision import precision_scope
from jbayes._core.records import record, static
from jbayes._tracing.fingerprints import Fingerprint, trace_afresh
from jbayes._tracing.jaxprs import equations
from jbayes.models import distributions
from jbayes.models._program import ArrayTypes, Program, Values, Visitor, abstract
from jbayes.models.distributions import Kind, Steps, Weighted, base_support, cast, log_prob, require_shape

if TYPE_CHECKING:
    from jaxtyping import Array

Shape = tuple[int, ...]

# Start the names that mark, in a jaxpr, the value of a latent variable: one that is at an end of its range of whole
# numbers, and any other.
COUNT, OTHER = "jbayes count: ", "jbayes latent: "
# Stands for the upper end of a range that has none.
UNBOUNDED = 2**30


@dataclasses.dataclass(frozen=True)
class Variable:
    """One variable of a target. A *fixed* one is a parameter that was conditioned on; an *observed* one is data."""

    role: Literal["latent", "observed", "fixed", "derived"]
    shape: Shape
    discrete: bool = False
    circular: bool = False
    improper: bool = False
    # The shape of the distribution, which is smaller than `shape` where observations repeat it.
    own_shape: Shape = ()
    # None where the support depends on other values, or the variable is masked, unless it is latent and discrete.
    support: Any = None
    unconstrained_size: int | None = None
    masked: bool = False
    censored: bool = False
    # The key of its observations in the target's data, unless the program works them out.
    stored_as: str | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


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


class Outline(NamedTuple):
    """``jaxpr`` maps the data and a ``Point`` to the arrays of the ``sites``."""

    jaxpr: Any
    sites: list[Site]
    fingerprint: Fingerprint
    variables: dict[str, Variable]

    @property
    def largest(self) -> int:
        """The numbers in the largest array that it computes, such as a covariance matrix."""
        return max((getattr(out.aval, "size", 0) for step in equations(self.jaxpr) for out in step.outvars), default=0)


class Signature(NamedTuple):
    """What a program is traced on: its constants, the shape and kind of number of each array, and a precision."""

    constants: tuple[tuple[str, Any], ...]
    arrays: ArrayTypes
    precision: np.dtype

    @classmethod
    def of(cls, constants: tuple[tuple[str, Any], ...], types: ArrayTypes) -> Signature:
        """One key must serve eager calls and a caller's traces, so it is of the widest types."""
        wide = {"f": np.dtype(np.float64), "i": np.dtype(np.int64)}
        return cls(constants, tuple((name, shape, wide.get(own.kind, own)) for name, shape, own in types), wide["f"])

    def _arguments(self) -> tuple[Values, Point]:
        return abstract(self.arrays), Point(jax.ShapeDtypeStruct((), bool), jax.ShapeDtypeStruct((), self.precision))

    def variables(self, program: Program) -> dict[str, Variable]:
        """Those of the outline, without the cost of the rest."""
        run = _Run(program, self.constants)
        with precision_scope(self.precision):
            jax.eval_shape(run.derived, *self._arguments())
        return run.variables

    def outline(self, program: Program, nested: bool, place: Callable[..., Array] | None = None) -> Outline:
        """``nested`` is that of ``trace_afresh``, and ``place`` that of ``_Run``."""
        run = _Run(program, self.constants, place)
        with precision_scope(self.precision), jax.default_matmul_precision(None):
            return Outline(*trace_afresh(run.sites, *self._arguments(), nested=nested), run.variables)


class _Run:
    """Runs a program at a ``Point``, and notes its ``variables``.

    With ``place(number, distribution, level)``, which gives the latent values, masked sites have their terms too.
    """

    def __init__(self, program: Program, constants: Any, place: Callable[..., Array] | None = None) -> None:
        self.program, self.constants, self.place = program, constants, place
        self.variables: dict[str, Variable] = {}

    def derived(self, data: Values, point: Point, each: Callable[[str, Any, Array], None] | None = None) -> Values:
        """The derived quantities. ``each`` is shown the name, the distribution and the value of every term."""
        latent: list[str] = []
        kinds = distributions.masked_latents(self.constants)

        def choose(name: str, distribution: Any) -> Array:
            if name in data:
                require_shape(name, data[name], distribution)
                return cast(data[name], distribution)
            latent.append(name)
            if (ends := _ends(base_support(distribution))) is not None:
                value = jnp.broadcast_to(jnp.where(point.highest, ends[1], ends[0]), distribution.shape())
                return checkpoint_name(cast(value, distribution), COUNT + name)
            value = self.place(len(latent), distribution, point.level) if self.place else point.level
            return checkpoint_name(cast(jnp.broadcast_to(value, distribution.shape()), distribution), OTHER + name)

        def record(name: str, distribution: Any, value: Array) -> Array:
            if not isinstance(distribution, dist.Unit):
                key = name if name in data else next((key for key in data if data[key] is value), None)
                self.variables[name] = _variable(distribution, None if name in latent else value, kinds.get(name), key)
            if each:
                each(name, distribution, value)
            return value

        derived = self.program.run({**dict(self.constants), **data}, Visitor(choose, record))
        for name, value in derived.items():
            self.variables[name] = Variable("derived", value.shape, not jnp.issubdtype(value.dtype, jnp.floating))
        return derived

    def sites(self, data: Values, point: Point) -> list[Site]:
        sites: list[Site] = []
        derived = self.derived(data, point, lambda *term: sites.append(self._site(*term)))
        return [*sites, *(Site(name, "derived", (), False, [value], None) for name, value in derived.items())]

    def _site(self, name: str, distribution: Any, value: Array) -> Site:
        """A distribution of NumPyro's is given by its type and parameters, and any other by its density and draws."""
        if isinstance(distribution, dist.Unit):
            return Site(name, "factor", (_name(distribution),), False, [], jnp.asarray(distribution.log_factor))
        require_shape(name, value, distribution)
        parts, term, latent = _Parts(distribution), None, self.variables[name].role == "latent"
        if parts.opaque or (self.place and parts.masked):
            parts.add(base_support(distribution))
            term = log_prob(distribution, cast(value, distribution))
        if parts.own_class and latent and not self.place:
            parts.add(_draw(distribution))
        return Site(
            name, "latent" if latent else "given", tuple(parts.kinds), parts.masked, [value, *parts.arrays], term
        )


def _variable(distribution: Any, observed: Array | None, kind: Kind | None, key: str | None) -> Variable:
    """``kind`` is that of the pseudo-prior of its masked entries, if it has one."""
    own_shape = tuple(distribution.shape())
    support, masked = base_support(distribution), distributions.is_masked(distribution)
    # Masked data may lie outside the support, and no conjugate rule knows a masked prior.
    binding = not masked or (support.is_discrete and (observed is None or kind is not None))
    constant = binding and not any(map(is_tracer, distributions.parameters(support)))
    flat = isinstance(distributions.core(distribution), dist.ImproperUniform)
    return Variable(
        role="latent" if observed is None else "observed",
        shape=own_shape if observed is None else observed.shape,
        discrete=bool(support.is_discrete),
        circular=distributions.is_circular(distribution),
        improper=flat if kind in ("standard", "own") else distributions.is_improper(distribution),
        own_shape=own_shape,
        support=support if constant else None,
        unconstrained_size=distributions.unconstrained_size(distribution),
        masked=masked,
        censored=distributions.is_censored(distribution),
        stored_as=key,
    )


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
