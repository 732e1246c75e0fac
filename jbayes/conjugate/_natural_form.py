"""The natural form of an exponential family, on which both the family's own methods and its prior are built."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._core.inputs import as_float, require, require_finite
from jbayes._core.precision import entry_point, float_dtype, tracing
from jbayes._solve.newton import find_mode
from jbayes._tracing.keyed import keyed
from jbayes.conjugate._batched import Operand, apply, operand, report
from jbayes.errors import DataError, ModelError

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float

# Newton's method takes a few steps for each factor of 2 by which the units of the data put init off.
_MOST_STEPS = 2000
# An entry of T that the others explain but for this fraction of its variance is determined by them, to rounding.
_LEAST_PIVOT = 1e-13


@dataclasses.dataclass(frozen=True, eq=False)
class NaturalForm:
    """p(x | η) = h(x) exp(η · T(x) - A(η)). ``ExponentialFamily`` describes the fields."""

    statistic: Callable[[Array], ArrayLike]
    log_normalizer: Callable[[Array], ArrayLike]
    log_base_measure: Callable[[Array], ArrayLike] | None = None
    _: dataclasses.KW_ONLY
    init: Any
    lower: Any = -np.inf
    upper: Any = np.inf
    event_shape: tuple[int, ...] = ()
    sampler: Callable[[Array, Array], ArrayLike] | None = None

    def __post_init__(self) -> None:
        with jax.ensure_compile_time_eval(), jax.enable_x64(True):
            init = np.array(as_float("init", self.init), ndmin=1)
            require_finite("init", init)
            bounds = {name: as_float(name, vars(self)[name]) for name in ("lower", "upper")}
        for name, bound in bounds.items():
            if init.ndim != 1 or bound.shape not in ((), init.shape):
                raise DataError(f"init has shape {init.shape} and {name} {bound.shape}. Give vectors of one length.")
            vars(self)[name] = np.full(init.shape, bound)
        vars(self).update(init=init, event_shape=tuple(self.event_shape))
        require("init", init, (self.lower < init) & (init < self.upper), "it must lie between lower and upper.")
        self._check_functions()

    @entry_point
    def _check_functions(self) -> None:
        x, natural = (jax.ShapeDtypeStruct(shape, float_dtype()) for shape in (self.event_shape, self.init.shape))
        for name, argument, size in [
            ("statistic", x, self.init.size),
            ("log_normalizer", natural, 1),
            ("log_base_measure", x, 1),
        ]:
            if vars(self)[name] is None:
                continue
            vars(self)[name] = function = keyed(f"The family's {name}", vars(self)[name], argument)
            shape = jax.eval_shape(lambda a, function=function: jnp.asarray(function(a)), argument).shape
            if math.prod(shape) != size:
                raise ModelError(f"{name} returns shape {shape}, but must return {size} number(s) for this init.")
        if self.sampler is not None:
            vars(self)["sampler"] = keyed("The family's sampler", self.sampler, jax.random.key(0), natural)
        if not tracing() and not apply(_is_regular, Operand("init", self.init, 1), options=(self,)):
            raise ModelError(
                "log_normalizer must be finite at init, with a positive definite Hessian. Check its sign and init, "
                "and drop any entry of the statistic that the others determine."
            )

    def _terms(self, x: Array) -> tuple[Float[Array, " k"], Array]:
        """T(x) and log h(x)."""
        log_base = 0.0 if self.log_base_measure is None else self.log_base_measure(x)
        return jnp.asarray(self.statistic(x), x.dtype).ravel(), jnp.asarray(log_base, x.dtype).reshape(())

    def _is_possible(self, x: Array) -> Bool[Array, ""]:
        statistic, log_base = self._terms(x)
        return jnp.isfinite(statistic).all() & jnp.isfinite(log_base)

    def _normalizer(self, natural: Array) -> Array:
        return jnp.asarray(self.log_normalizer(natural), natural.dtype).reshape(())

    def _mean(self, natural: Array) -> Array:
        return jax.grad(self._normalizer)(natural)

    def _information(self, natural: Array) -> Array:
        return jax.hessian(self._normalizer)(natural)

    def _log_density(self, natural: Array, x: Array) -> Array:
        statistic, log_base = self._terms(x)
        return jnp.where(self._is_possible(x), log_base + self._kernel(natural, statistic, 1.0), -jnp.inf)

    def _within(self, natural: Array) -> Bool[Array, ""]:
        # JAX remembers its conversion of a NumPy array across precisions, so each trace gets a copy of its own.
        lower, upper = self.lower.astype(natural.dtype), self.upper.astype(natural.dtype)
        return ((lower < natural) & (natural < upper)).all() & jnp.isfinite(self._normalizer(natural))

    def _kernel(self, natural: Array, total: Array, count: ArrayLike) -> Array:
        """η · total - count A(η), and -∞ where η is not valid."""
        within = self._within(lax.stop_gradient(natural))
        safe = jnp.where(within, natural, self.init.astype(natural.dtype))
        return jnp.where(within, safe @ total - count * self._normalizer(safe), -jnp.inf)

    def _log_target(self, values: dict[str, Array], total: Array, count: Array) -> Array:
        return self._kernel(values["natural"], total, count)

    def _vector(self, name: str, value: ArrayLike) -> Operand:
        array = as_float(name, value)
        require_finite(name, array)
        return operand(name, array if array.ndim else array[None], ("k",), {"k": self.init.size})

    def _event_sizes(self) -> dict[str, int]:
        return {f"axis {axis}": size for axis, size in enumerate(self.event_shape)}

    def _observation(self, x: ArrayLike) -> Operand:
        sizes = self._event_sizes()
        data = operand("x", x, tuple(sizes), sizes)
        require_finite("x", data.array)
        return data

    def _natural(self, mean: Array, valid: Any) -> Array:
        natural = apply(natural_of, Operand("mean", mean, 1), options=(self,))
        if not tracing():
            report(
                np.isnan(np.asarray(natural)).any(-1) & valid,
                "The likelihood has no maximum: there are no data, or the average statistic is at or beyond the edge "
                "of its range, as when all observations are equal. Add data, or use a prior.",
            )
        return natural


def _is_regular(natural: Array, family: NaturalForm) -> Array:
    information = family._information(natural)
    pivots = jnp.diag(jnp.linalg.cholesky(information)) ** 2
    return family._within(natural) & (pivots > _LEAST_PIVOT * jnp.diag(information)).all()


def natural_of(mean: Float[Array, " k"], family: NaturalForm) -> Float[Array, " k"]:
    """The η with ∇A(η) = mean, which maximises the concave η · mean - A(η), or NaN if there is none."""

    def maximize(_: Any, start: Array) -> Array:
        objective = functools.partial(family._kernel, total=lax.stop_gradient(mean), count=1.0)
        mode = find_mode(objective, start, _MOST_STEPS, tolerance=jnp.finfo(start.dtype).eps)
        natural = mode.position + mode.step
        # Where the top is at infinity the decrement vanishes too, but the curvature keeps falling with each step.
        settled = mode.step @ family._information(natural) @ mode.step >= 0.75 * mode.decrement
        return jnp.where(mode.found & settled, natural, jnp.nan)

    return lax.custom_root(
        lambda natural: family._mean(natural) - mean,
        jnp.asarray(family.init.astype(mean.dtype)),
        maximize,
        lambda linear, change: jnp.linalg.solve(jax.jacfwd(linear)(change), change),
    )
