"""A user's program, keyed on what it computed when its target was made."""

from __future__ import annotations

import dataclasses
import types
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jbayes._core.calls import once_a_call
from jbayes._core.precision import float_dtype, precision_scope, tracing
from jbayes._tracing.fingerprints import Fingerprint, trace_afresh
from jbayes.errors import ModelError
from jbayes.models._outline import Point, outline
from jbayes.models._program import Program, Values, Visitor, Wrapper, Written

if TYPE_CHECKING:
    from jaxtyping import Array


class Signature(NamedTuple):
    """What a program is traced on: its constants, the shape and kind of number of each array, and a precision."""

    constants: tuple[tuple[str, Any], ...]
    arrays: tuple[tuple[str, tuple[int, ...], np.dtype], ...]
    precision: np.dtype

    def trace(self, program: Program, nested: bool, place: Any = None) -> tuple[Any, Any, Fingerprint]:
        """The jaxpr of the program's outline, as a function of the data and a ``Point``; see ``trace_afresh``."""

        def whole(data: Values, point: Point) -> Any:
            return outline(program, dict(self.constants), data, point, place)

        with precision_scope(self.precision), jax.default_matmul_precision(None):
            data = {name: _abstract(shape, dtype) for name, shape, dtype in self.arrays}
            return trace_afresh(whole, data, Point(_abstract((), bool), _abstract((), float)), nested=nested)


def _abstract(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))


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
        self.current()
        with self.fingerprint.scope():
            return self.inner.run(data, visit)

    def run_in_numpyro(self, data: Values, repeats: Mapping[str, tuple[int, ...]]) -> None:
        self.current()
        with self.fingerprint.scope():
            self.inner.run_in_numpyro(data, repeats)

    def check_data(self, target: Any) -> None:
        self.inner.check_data(target)


def traced(program: Written, constants: tuple[tuple[str, Any], ...], data: Values) -> Traced:
    """The program as it is now, for data of these shapes. It raises whatever the model raises."""
    # One key must serve eager calls and a caller's traces, so it is always of the widest types.
    wide = {"f": np.dtype(np.float64), "i": np.dtype(np.int64)}
    kinds = {name: jax.typeof(value) for name, value in sorted(data.items())}
    arrays = tuple((name, own.shape, wide.get(own.dtype.kind, own.dtype)) for name, own in kinds.items())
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


def require_unchanged(program: Program) -> None:
    """Raise an error if a program no longer computes what it did when its target was made."""
    if isinstance(program, Traced):
        program.current()
    elif isinstance(program, Wrapper):
        require_unchanged(program.inner)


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
