"""Covariance functions. A parameter that is None is set by the evidence."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._core.inputs import as_count, as_float, as_positive, require_finite
from jbayes._core.precision import entry_point
from jbayes._core.records import record, static
from jbayes._linalg.rows import center_rows, safe_sqrt
from jbayes.basis import Basis, brief, identity, learned_from, nonzero_length
from jbayes.errors import DataError, ModelError
from jbayes.regression import column_scales

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float

_PROFILES: dict[float, Callable[[Array], Array]] = {
    0.5: lambda r: jnp.exp(-r),
    1.5: lambda r: (1 + r) * jnp.exp(-r),
    2.5: lambda r: (1 + r + r * r / 3) * jnp.exp(-r),
}


class Kernel:
    """A covariance function: an immutable pytree. ``a + b`` adds two processes, and ``a * b`` multiplies covariances.

    In a product, the right factor's variance is 1 unless given.

    >>> kernel = jb.gp.rbf(1.0, 2.0) + jb.gp.periodic(2.0, 1.0, 0.5)
    >>> kernel([0.0], [0.0, 2.0]).round(3)
    array([[2.5  , 0.771]])
    """

    @entry_point
    def __call__(self, x: ArrayLike, x_other: ArrayLike | None = None) -> Float[Array, "n p"]:
        """The covariance of each row of ``x`` with each row of ``x_other``, or of ``x``."""
        a, b = as_inputs(x), as_inputs(x if x_other is None else x_other)
        if any(getattr(part, name) is None for part in parts(self) for name in part.parameters):
            raise ModelError("This kernel has parameters that are still to be learned. Use the kernel of a fit.")
        if a.shape[1] != b.shape[1]:
            raise DataError(f"x has {a.shape[1]} column(s) and x_other has {b.shape[1]}. Give the same inputs.")
        return _matrix(for_inputs(self, a.shape[1]), a, b)

    def on(self, *columns: int) -> Kernel:
        """The kernel on these input columns only, counted from 0."""
        if not columns:
            raise DataError("on() needs at least one column, as in kernel.on(0, 2).")
        chosen = tuple(as_count("A column of on()", column) for column in columns)

        def restrict(part: Part) -> Part:
            if part.columns is not None and max(part.columns) >= len(chosen):
                raise DataError(f"The kernel reads column {max(part.columns)}, but on() gives it {len(chosen)}.")
            own = chosen if part.columns is None else tuple(chosen[k] for k in part.columns)
            return dataclasses.replace(part, columns=own)

        return map_parts(restrict, self)

    def __add__(self, other: Kernel) -> Kernel:
        return _Sum(self, other) if isinstance(other, Kernel) else NotImplemented

    def __mul__(self, other: Kernel) -> Kernel:
        if not isinstance(other, Kernel):
            return NotImplemented
        # A product has one scale to learn.
        if isinstance(other, Part) and other.variance is None:
            other = dataclasses.replace(other, variance=np.float64(1))
        return _Product(self, other)

    def _between(self, a: Float[Array, "... d"], b: Float[Array, "... d"], pairs: bool) -> Array:
        """The matrix of all ``pairs`` of rows, or else its diagonal."""
        raise NotImplementedError


@jax.jit
def _matrix(kernel: Kernel, a: Array, b: Array) -> Array:
    return map_parts(lambda part: part.learn(part.select(a)), kernel)._between(a, b, True)


@record
class _Sum(Kernel):
    left: Kernel
    right: Kernel

    def _between(self, a: Array, b: Array, pairs: bool) -> Array:
        return self.left._between(a, b, pairs) + self.right._between(a, b, pairs)

    def __repr__(self) -> str:
        return f"{self.left!r} + {self.right!r}"


@record
class _Product(Kernel):
    left: Kernel
    right: Kernel

    def _between(self, a: Array, b: Array, pairs: bool) -> Array:
        return self.left._between(a, b, pairs) * self.right._between(a, b, pairs)

    def __repr__(self) -> str:
        return " * ".join(f"({part!r})" if isinstance(part, _Sum) else repr(part) for part in (self.left, self.right))


@record
class Part(Kernel):
    """A kernel that is not made of others. Its ``parameters`` are positive."""

    variance: Any
    columns: tuple[int, ...] | None = static()

    parameters = ("variance",)

    def select(self, x: Array) -> Array:
        return x if self.columns is None else x[:, np.array(self.columns)]

    def learn(self, x: Array) -> Part:
        """With whatever it takes from the training inputs."""
        return self

    def guesses(self, x: Array, roughness: Array) -> dict[str, Array]:
        """Starts for the parameters, at a variance of 1. ``roughness`` runs from 0 to 1 over the starts."""
        raise NotImplementedError

    def _shape(self, a: Array, b: Array, pairs: bool) -> Array:
        raise NotImplementedError

    def _between(self, a: Array, b: Array, pairs: bool) -> Array:
        return self.variance * self._shape(self.select(a), self.select(b), pairs)

    def _describe(self, call: str) -> str:
        given = (f"{name}={brief(value)}" for name in self.parameters if (value := getattr(self, name)) is not None)
        on = "" if self.columns is None else f".on({', '.join(map(str, self.columns))})"
        return f"{call}{', '.join(given)}".rstrip(", ") + f"){on}"


def parts(kernel: Kernel) -> list[Part]:
    return jax.tree.leaves(kernel, is_leaf=lambda node: isinstance(node, Part))


def map_parts(function: Callable[[Part], Part], kernel: Kernel) -> Kernel:
    return jax.tree.map(function, kernel, is_leaf=lambda node: isinstance(node, Part))


def _summed(function: Callable[..., Array], a: Array, b: Array, *parameters: Array) -> Float[Array, "n p"]:
    """Σ function(aᵢ - bᵢ, parametersᵢ) over the inputs, for every pair of rows. No N × N × D array is made."""
    columns = (a.T, b.T, *(jnp.broadcast_to(parameter, a.shape[1]) for parameter in parameters))

    def one(u: Array, v: Array, *own: Array) -> Array:
        return function(u[:, None] - v, *own)

    zeros = jnp.zeros((len(a), len(b)), a.dtype)
    return jax.lax.scan(lambda total, column: (total + jax.checkpoint(one)(*column), None), zeros, columns)[0]


@record
class _Stationary(Part):
    length_scale: Any
    nu: float = static()
    shared: bool = static()

    parameters = ("length_scale", "variance")  # type: ignore[assignment]

    def guesses(self, x: Array, roughness: Array) -> dict[str, Array]:
        """From about the diameter of the data down to twice their spacing."""
        span, size = nonzero_length(jnp.ptp(x, axis=0), x[0]), x.shape[1]
        length = span * math.sqrt(size) / 2 * min(4 / math.sqrt(size) * len(x) ** (-1 / size), 0.25) ** roughness
        return {"length_scale": length.mean() if self.shared else length, "variance": jnp.ones(())}

    def _shape(self, a: Array, b: Array, pairs: bool) -> Array:
        if not pairs:
            return jnp.ones(len(a), a.dtype)
        squares = _summed(lambda gap, inverse: (gap * inverse) ** 2, a, b, 1 / self.length_scale)
        return jnp.exp(-squares / 2) if self.nu == math.inf else _PROFILES[self.nu](safe_sqrt(2 * self.nu * squares))

    def __repr__(self) -> str:
        return self._describe("rbf(" if self.nu == math.inf else f"matern({self.nu}, ")


@record
class _Periodic(Part):
    period: Any
    length_scale: Any

    parameters = ("period", "length_scale", "variance")  # type: ignore[assignment]

    def guesses(self, x: Array, roughness: Array) -> dict[str, Array]:
        return {"period": self.period, "length_scale": 2 * 0.25**roughness, "variance": jnp.ones(())}

    def _shape(self, a: Array, b: Array, pairs: bool) -> Array:
        if not pairs:
            return jnp.ones(len(a), a.dtype)
        squares = _summed(lambda gap, p, s: (jnp.sin(math.pi * gap / p) / s) ** 2, a, b, self.period, self.length_scale)
        return jnp.exp(-2 * squares)

    def __repr__(self) -> str:
        return self._describe("periodic(")


@record
class _Features(Part):
    basis: Basis
    offset: Any
    scale: Any
    standardize: bool = static()

    def learn(self, x: Array) -> Part:
        if self.scale is not None:
            return self
        basis = learned_from(self.basis, x, jnp.ones(len(x), x.dtype))
        _, mean, rows = center_rows(basis._evaluate(x), None)
        scale = column_scales(mean, jnp.mean(rows**2, axis=0), self.standardize)[0]
        return dataclasses.replace(self, basis=basis, offset=mean * self.standardize, scale=scale)

    def guesses(self, x: Array, roughness: Array) -> dict[str, Array]:
        size = self._shape(x, x, False).mean()
        return {"variance": 1 / jnp.where(size > 0, size, 1)}

    def _shape(self, a: Array, b: Array, pairs: bool) -> Array:
        left, right = ((self.basis._evaluate(x) - self.offset) / self.scale for x in (a, b))
        return left @ right.T if pairs else jnp.sum(left * right, axis=1)

    def __repr__(self) -> str:
        return self._describe(f"features({self.basis!r}, ")


def as_inputs(x: Any) -> Float[Array, "n d"]:
    rows = as_float("x", x)
    if rows.ndim > 2:
        raise DataError(f"x must be shaped (N,) or (N, D), not {rows.shape}. For a batch, use jax.vmap or a loop.")
    require_finite("x", rows)
    return rows if rows.ndim == 2 else rows.reshape(-1, 1)


def for_inputs(kernel: Kernel, count: int) -> Kernel:
    """The kernel, checked against this many inputs, with any function of the user's keyed on what it computes."""

    def checked(part: Part) -> Part:
        if part.columns is not None and max(part.columns) >= count:
            raise DataError(f"The kernel reads column {max(part.columns)}, but x has {count}. They count from 0.")
        own = count if part.columns is None else len(part.columns)
        for name in part.parameters:
            if np.shape(value := getattr(part, name)) not in ((), (1,), (own,)):
                raise DataError(f"{name} has {len(value)} values, but the kernel gets {own} input(s). Give 1 or {own}.")
        if not isinstance(part, _Features):
            return part
        part.basis.size(own)
        return dataclasses.replace(part, basis=part.basis._keyed(own))

    return map_parts(checked, kernel)


def _parameter(name: str, value: Any, most_axes: int = 1) -> Any:
    if value is not None and (value := as_positive(name, value)).ndim > most_axes:
        raise DataError(f"{name} must be one number{', or one for each input' * most_axes}, not shaped {value.shape}.")
    return value


@entry_point
def rbf(length_scale: ArrayLike | None = None, variance: ArrayLike | None = None, *, shared: bool = False) -> Kernel:
    """variance · exp(-r²/2), with r = ‖(x - x′) / length_scale‖. Each input learns its own length, unless ``shared``.

    >>> jb.gp.rbf(2.0, 1.0)([0.0], [2.0]).round(4)
    array([[0.6065]])
    """
    return matern(math.inf, length_scale, variance, shared=shared)


@entry_point
def matern(
    nu: float = 2.5, length_scale: ArrayLike | None = None, variance: ArrayLike | None = None, *, shared: bool = False
) -> Kernel:
    """The Matérn kernel of smoothness ``nu``: 0.5, 1.5 or 2.5. The other arguments are those of :func:`rbf`.

    >>> jb.gp.matern(0.5, 2.0, 1.0)([0.0], [2.0]).round(4)
    array([[0.3679]])
    """
    if not isinstance(nu, float) or nu not in (*_PROFILES, math.inf):
        raise DataError(f"nu must be 0.5, 1.5 or 2.5, not {nu!r:.60}. For smoother curves, use rbf.")
    length_scale = _parameter("length_scale", length_scale)
    return _Stationary(_parameter("variance", variance, 0), None, length_scale, float(nu), bool(shared))


@entry_point
def periodic(period: ArrayLike, length_scale: ArrayLike | None = None, variance: ArrayLike | None = None) -> Kernel:
    """variance · exp(-2 Σ sin²(π(x - x′)/period) / length_scale²). ``fit(..., tune="period")`` refines the period.

    >>> jb.gp.periodic(7.0, 1.0, 1.0)([0.0], [14.0]).round(4)
    array([[1.]])
    """
    if period is None:
        raise DataError("periodic needs a period. Give a close guess, and refine it with tune='period'.")
    lengths = _parameter("period", period), _parameter("length_scale", length_scale)
    return _Periodic(_parameter("variance", variance, 0), None, *lengths)


@entry_point
def features(basis: Basis, variance: ArrayLike | None = None, *, standardize: bool = True) -> Kernel:
    """variance · φ(x)ᵀφ(x′): a regression on a basis, with α = 1/variance.

    With ``standardize``, each feature is centred and divided by its sd over the training rows.

    >>> jb.gp.features(jb.basis.identity(), 2.0, standardize=False)([1.0], [3.0])
    array([[6.]])
    """
    if not isinstance(basis, Basis) or basis.batch_shape:
        raise DataError(f"features needs one basis from jb.basis, such as jb.basis.polynomial(3), not {basis!r:.60}.")
    return _Features(_parameter("variance", variance, 0), None, basis, None, None, bool(standardize))


def linear(variance: ArrayLike | None = None, *, standardize: bool = True) -> Kernel:
    """variance · xᵀx′: :func:`features` of the inputs themselves.

    >>> jb.gp.linear(1.0)([0.0, 2.0])
    array([[ 1., -1.],
           [-1.,  1.]])
    """
    return features(identity(), variance, standardize=standardize)
