"""A user's program, keyed on what it computed when its target was made.

What is traced is the program's *outline*: all that it computes, as one function of its data that is cheap to trace.
"""

from __future__ import annotations

import dataclasses
import types
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.ad_checkpoint import checkpoint_name
from numpyro.distributions.util import lazy_property

from jbayes._core.calls import once_a_call
from jbayes._core.precision import float_dtype, precision_scope, tracing
from jbayes._core.records import record, static
from jbayes._tracing.fingerprints import Fingerprint, trace_afresh
from jbayes.errors import ModelError
from jbayes.models._program import ArrayTypes, Program, Values, Visitor, Wrapper, Written, abstract, types_of
from jbayes.models.distributions import Steps, Weighted, base_support, cast, log_prob, require_shape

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


class Signature(NamedTuple):
    """What a program is traced on: its constants, the shape and kind of number of each array, and a precision."""

    constants: tuple[tuple[str, Any], ...]
    arrays: ArrayTypes
    precision: np.dtype

    def trace(self, program: Program, nested: bool, place: Any = None) -> tuple[Any, Any, Fingerprint]:
        """The jaxpr of the program's outline, as a function of the data and a ``Point``; see ``trace_afresh``."""

        def whole(data: Values, point: Point) -> Any:
            return outline(program, dict(self.constants), data, point, place)

        with precision_scope(self.precision), jax.default_matmul_precision(None):
            point = Point(jax.ShapeDtypeStruct((), bool), jax.ShapeDtypeStruct((), self.precision))
            return trace_afresh(whole, abstract(self.arrays), point, nested=nested)


@dataclasses.dataclass(frozen=True)
class Traced(Wrapper):
    """Equal to another that computes the same, whatever functions they are written with.

    It refuses to run once its functions compute something else. So nothing that is cached under it is of another model.
    """

    inner: Written = dataclasses.field(compare=False)
    structure: Hashable
    fingerprint: Fingerprint
    signature: Signature = dataclasses.field(compare=False)
    # Only for the wording of an error.
    outside: Mapping[str, Hashable] = dataclasses.field(compare=False)

    def current(self) -> Any:
        """The jaxpr of the outline, if it is still what it was."""
        program, _, now = _trace(self.inner, self.signature, self.fingerprint.nested)
        if now.contradicts(self.fingerprint):
            values = _checksums(self.inner)
            changed = [repr(name) for name, content in self.outside.items() if values.get(name) != content]
            raise ModelError(
                f"The model reads {' or '.join(changed) or 'a value'} from outside its arguments, and that has changed "
                "since this target was made. Pass it as an argument, or make the target again."
                + " A model must also draw no random numbers of its own."
                * (not changed)
            )
        return program

    def run(self, data: Values, visit: Visitor) -> dict[str, Array]:
        with self._scope():
            return self.inner.run(data, visit)

    def run_in_numpyro(self, data: Values, repeats: Mapping[str, tuple[int, ...]]) -> None:
        with self._scope():
            self.inner.run_in_numpyro(data, repeats)

    def _scope(self) -> Any:
        if self.current().consts and float_dtype() != self.signature.precision:
            # A trace in this precision finds any array that JAX remembers in the other.
            _trace(self.inner, self.signature._replace(precision=float_dtype()), self.fingerprint.nested)
        return self.fingerprint.scope()


def traced(program: Written, constants: tuple[tuple[str, Any], ...], data: Values) -> Traced:
    """The program as it is now, for data of these shapes. It raises whatever the model raises."""
    # One key must serve eager calls and a caller's traces, so it is always of the widest types.
    wide = {"f": np.dtype(np.float64), "i": np.dtype(np.int64)}
    arrays = tuple((name, shape, wide.get(dtype.kind, dtype)) for name, shape, dtype in types_of(data))
    signature = Signature(constants, arrays, wide["f"])
    try:
        fingerprint = _trace(program, signature, False)[2]
    except (TypeError, ModelError):
        if not tracing() or float_dtype() == signature.precision:
            raise
        # A model that is built under a trace in single precision may run in no other.
        signature = signature._replace(precision=float_dtype())
        fingerprint = _trace(program, signature, False)[2]
    return Traced(program, program.structure, fingerprint, signature, _checksums(program))


def untraced(program: Program) -> Program:
    return program.inner if isinstance(program, Traced) else program


def traced_within(program: Program) -> Traced | None:
    """The user's program inside any wrappers."""
    while isinstance(program, Wrapper) and not isinstance(program, Traced):
        program = program.inner
    return program if isinstance(program, Traced) else None


def require_unchanged(program: Program) -> None:
    """Raise an error if a program no longer computes what it did when its target was made."""
    if (own := traced_within(program)) is not None:
        own.current()


def _trace(program: Written, signature: Signature, nested: bool) -> tuple[Any, Any, Fingerprint]:
    plain = program.as_written()
    return once_a_call((plain, signature), lambda: signature.trace(plain, nested))


def _checksums(program: Written) -> dict[str, Hashable]:
    values = outside_values(program.functions)
    return {name: zlib.crc32(np.asarray(value).tobytes()) for name, value in values.items()}


def outside_values(functions: Iterable[Callable[..., Any]]) -> dict[str, Any]:
    """The numbers and NumPy arrays that these functions name as a global or hold in a closure."""
    named: dict[str, Any] = {}
    for function in functions:
        if isinstance(function, types.FunctionType):
            named |= {name: function.__globals__.get(name) for name in function.__code__.co_names}
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            named |= {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
    return {name: value for name, value in named.items() if isinstance(value, int | float | np.ndarray | np.number)}
