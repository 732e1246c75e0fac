"""A user's program, keyed on what its outline computed when its target was made."""

from __future__ import annotations

import dataclasses
import types
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes._core.calls import once_a_call
from jbayes._core.precision import float_dtype, tracing
from jbayes._tracing.fingerprints import Fingerprint
from jbayes.errors import ModelError
from jbayes.models._outline import Outline, Signature
from jbayes.models._program import Program, Values, Visitor, Wrapper, Written, types_of

if TYPE_CHECKING:
    from jaxtyping import Array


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
    # The numbers in the largest array that it computes.
    largest: int = dataclasses.field(compare=False)

    def current(self) -> Outline:
        """The outline, if it is still what it was."""
        outline = _outline(self.inner, self.signature, self.fingerprint.nested)
        if outline.fingerprint.contradicts(self.fingerprint):
            values = _checksums(self.inner)
            changed = [repr(name) for name, content in self.outside.items() if values.get(name) != content]
            raise ModelError(
                f"The model reads {' or '.join(changed) or 'a value'} from outside its arguments, and that has changed "
                "since this target was made. Pass it as an argument, or make the target again."
                + " A model must also draw no random numbers of its own."
                * (not changed)
            )
        return outline

    def run(self, data: Values, visit: Visitor) -> dict[str, Array]:
        with self._scope():
            return self.inner.run(data, visit)

    def run_in_numpyro(self, data: Values, repeats: Mapping[str, tuple[int, ...]]) -> None:
        with self._scope():
            self.inner.run_in_numpyro(data, repeats)

    def _scope(self) -> Any:
        if self.current().jaxpr.consts and float_dtype() != self.signature.precision:
            # A trace in this precision finds any array that JAX remembers in the other.
            _outline(self.inner, self.signature._replace(precision=float_dtype()), self.fingerprint.nested)
        return self.fingerprint.scope()


def traced(program: Written, constants: tuple[tuple[str, Any], ...], data: Values) -> Traced:
    """The program as it is now, for data of these shapes. It raises whatever the model raises."""
    signature = Signature.of(constants, types_of(data))
    try:
        outline = _outline(program, signature, False)
    except (TypeError, ModelError):
        if not tracing() or float_dtype() == signature.precision:
            raise
        # A model that is built under a trace in single precision may run in no other.
        signature = signature._replace(precision=float_dtype())
        outline = _outline(program, signature, False)
    return Traced(program, program.structure, outline.fingerprint, signature, _checksums(program), outline.largest)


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


def _outline(program: Written, signature: Signature, nested: bool) -> Outline:
    plain = program.as_written()
    return once_a_call((plain, signature), lambda: signature.outline(plain, nested))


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
