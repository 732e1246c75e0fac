"""A program with its data.

All that evaluates, checks or draws from a model works on a ``Conditioned``. ``Target`` is one with the user's methods.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, TypeVar

import numpy as np

from jbayes._core.inputs import as_array, as_float, is_tracer, require
from jbayes._core.precision import float_dtype, tracing
from jbayes._core.records import record, static
from jbayes.errors import DataError, ModelError
from jbayes.models._outline import Shape, Signature, Variable
from jbayes.models._program import PREFIX, Program, Values, suggest, types_of
from jbayes.models._traced import Traced, traced_within


@dataclasses.dataclass(frozen=True)
class RowLabels:
    """The index of each pandas input, with a checksum of its data. All compare equal, so none keys a program."""

    of: Mapping[str, tuple[Any, tuple[int, ...]]] = dataclasses.field(default_factory=dict, compare=False, repr=False)


@record
class Conditioned:
    """A pytree whose leaves are the data. The rest keys the compiled programs."""

    program: Program = static()
    constants: tuple[tuple[str, Any], ...] = static(default=())
    data: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The centre of the starts and their spread on the unconstrained scale, for variables whose priors do not tell.
    starts: dict[str, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    row_labels: RowLabels = static(default=RowLabels())

    @property
    def variables(self) -> Mapping[str, Variable]:
        """Each variable's ``role`` and ``shape``, and whether it is ``discrete``, ``circular`` or ``improper``."""
        return _describe(self.program, Signature.of(self.constants, types_of(self.data)))

    @property
    def latent(self) -> tuple[str, ...]:
        """The names of the variables to be inferred, parents first."""
        return tuple(name for name, variable in self.variables.items() if variable.role == "latent")


T = TypeVar("T", bound=Conditioned)


@functools.lru_cache(maxsize=256)
def _describe(program: Program, signature: Signature) -> Mapping[str, Variable]:
    if missing := program.missing_inputs([*dict(signature.constants), *(name for name, _, _ in signature.arrays)]):
        raise ModelError(missing[0])
    if isinstance(program, Traced) and signature == program.signature:
        found = dict(program.current().variables)
    else:
        # An eager call will run the model in float64, and the model may run in no other precision.
        found = (signature._replace(precision=float_dtype()) if tracing() else signature).variables(program)
    latent = [name for name, variable in found.items() if variable.role == "latent"]
    for name, variable in found.items():
        if variable.role == "observed" and not program.is_outcome(name, latent):
            found[name] = dataclasses.replace(variable, role="fixed")
    return MappingProxyType(found)


def inspectable(target: Conditioned) -> Traced | None:
    """The user's program, if it can be run at once in float64: neither it nor the data hold a caller's tracer."""
    program = traced_within(target.program)
    if program is None or program.signature.precision != np.float64:
        return None
    return None if any(map(is_tracer, [*target.data.values(), *program.current().jaxpr.consts])) else program


def key_of(target: Conditioned, name: str) -> str | None:
    """Where a target keeps the array of this name; None if it is part of the program."""
    return next((key for key in (name, PREFIX + name) if key in target.data), None)


def latent_size(target: Conditioned) -> int:
    """How many numbers its latent variables hold."""
    return sum(target.variables[name].size for name in target.latent)


def latent_arrays(target: Conditioned, values: Values, what: str, partial: bool = False) -> dict[str, Any]:
    """The latent variables among ``values``, as arrays. Derived quantities are passed over."""
    variables, latent = target.variables, target.latent
    if not isinstance(values, Mapping):
        raise DataError(f"{what} must be a dict with an array for each of: {', '.join(latent)}.")
    for name in values:
        if name not in variables:
            raise DataError(f"{what} names {name!r}, which is not a variable. {suggest(name, latent)}")
        if variables[name].role in ("observed", "fixed"):
            raise DataError(f"{what} names {name!r}, which is observed. Leave it out, or condition on the new value.")
    if not partial and (missing := [name for name in latent if name not in values]):
        raise DataError(f"{what} lacks {', '.join(missing)}. Give every latent variable, or condition on it.")
    arrays = {}
    for name in latent:
        if name in values:
            arrays[name] = array = (as_array if variables[name].discrete else as_float)(name, values[name])
            if variables[name].discrete and array.dtype.kind == "f":
                require(name, array, array % 1 == 0, "its distribution is discrete, so it must be a whole number.")
    return arrays


def leading_shape(target: Conditioned, arrays: Values) -> Shape:
    """The axes, such as (chain, draw), that all the arrays have in front of their variables' own."""
    leading: dict[Shape, str] = {}
    for name, array in arrays.items():
        shape = target.variables[name].shape
        extra = array.ndim - len(shape)
        if extra < 0 or array.shape[extra:] != shape:
            raise DataError(f"{name} has shape {array.shape}, but in this target it has shape {shape}. Reshape it.")
        leading[array.shape[:extra]] = name
    if len(leading) > 1:
        found = ", ".join(f"{name} has {shape}" for shape, name in leading.items())
        raise DataError(f"The variables must have the same leading axes, but {found}. Reshape them.")
    return next(iter(leading), ())
