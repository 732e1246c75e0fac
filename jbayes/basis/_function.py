"""The inputs as they are, and features of the user's own."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jbayes._core.inputs import as_float, require_finite
from jbayes._core.precision import entry_point, float_dtype
from jbayes._core.records import record, static
from jbayes._tracing.keyed import Keyed, keyed, plain
from jbayes.basis._base import Basis
from jbayes.basis._family import Family, as_bounds
from jbayes.errors import ModelError

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike


@entry_point
def identity(*, bounds: ArrayLike | None = None) -> Basis:
    """The input columns, unchanged.

    >>> jb.basis.identity()([1.0, 2.0])
    array([[1.],
           [2.]])
    """
    return Identity(*as_bounds(bounds), num_inputs=None)


@entry_point
def from_function(
    function: Callable[..., Array],
    *,
    names: Sequence[str] | None = None,
    bounds: ArrayLike | None = None,
    **parameters: ArrayLike,
) -> Basis:
    """The features ``function(x, **parameters)``, where x is always shaped (N, D) and the result (N, M) or (N,).

    The function is written with ``jax.numpy`` and treats each row on its own. The parameters are leaves of the basis.

    The basis takes the values of the function's globals when it learns. If they change afterwards, a learned basis
    keeps its meaning or raises an error.

    >>> hinge = jb.basis.from_function(lambda x, at: jnp.maximum(x - at, 0), names=["hinge"], at=1.0)
    >>> hinge([0.0, 3.0])
    array([[0.],
           [2.]])
    """
    if not callable(function):
        raise ModelError(f"from_function needs a function of x, not {function!r:.60}.")
    values = {name: as_float(name, value) for name, value in parameters.items()}
    for name, value in values.items():
        require_finite(name, value)
    labels = None if names is None else (names,) if isinstance(names, str) else tuple(map(str, names))
    return Function(*as_bounds(bounds), num_inputs=None, parameters=values, function=function, labels=labels)


@record
class Identity(Family):
    def _count(self, num_inputs: int) -> int:
        return num_inputs

    def _names(self, columns: tuple[str, ...]) -> Iterable[str]:
        return columns

    def _evaluate(self, x: Array) -> Array:
        return x

    def __repr__(self) -> str:
        return self._describe("identity")


@record
class Function(Family):
    parameters: dict[str, Any]
    function: Callable[..., Array] = static()
    labels: tuple[str, ...] | None = static()

    @property
    def _name(self) -> str:
        name = getattr(plain(self.function), "__name__", "")
        return name if name.isidentifier() else "f"

    def _example(self, num_inputs: int) -> tuple[Any, dict[str, Any]]:
        def shaped(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, float_dtype())

        skip = len(self.batch_shape)
        parameters = {name: shaped(*jnp.shape(value)[skip:]) for name, value in self.parameters.items()}
        return shaped(_PROBE_ROWS, num_inputs), parameters

    def _keyed(self, num_inputs: int) -> Function:
        if isinstance(self.function, Keyed):
            return self
        x, parameters = self._example(num_inputs)
        with _explained():
            function = keyed("The function of from_function", self.function, x, **parameters)
        return dataclasses.replace(self, function=function)

    def _count(self, num_inputs: int) -> int:
        function = self._keyed(num_inputs).function
        count = _apply.eval_shape(function, *self._example(num_inputs)).shape[1]
        if self.labels is not None and len(self.labels) != count:
            raise ModelError(f"{self._name} makes {count} feature(s), but names has {len(self.labels)}. Give one each.")
        return count

    def _names(self, columns: tuple[str, ...]) -> Iterable[str]:
        call, count = f"{self._name}({','.join(columns)})", self._count(len(columns))
        return self.labels or ([call] if count == 1 else [f"{call}[{index}]" for index in range(count)])

    def _evaluate(self, x: Array) -> Array:
        return _apply(self._keyed(x.shape[1]).function, x, self.parameters)

    def __repr__(self) -> str:
        return self._describe("from_function", self._name, **self.parameters)


# The function is traced on this many rows to count its features.
_PROBE_ROWS = 7


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise ModelError(
            "The function of from_function cannot be traced. Write it with jax.numpy, and with jnp.where for `if`."
        ) from error


@jax.jit(static_argnums=0)
def _apply(function: Callable[..., Array], x: Array, parameters: dict[str, Array]) -> Array:
    with _explained():
        features = jnp.asarray(function(x, **parameters), x.dtype)
    if features.ndim not in (1, 2) or len(features) != len(x):
        raise ModelError(
            f"The function of from_function turned x of shape {x.shape} into shape {features.shape}. "
            "It must return one row of features for each row of x."
        )
    return features[:, None] if features.ndim == 1 else features
