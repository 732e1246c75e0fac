"""The predictive distribution of a regression."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp, ndtri

from jbayes._core.inputs import as_float, as_probability, require_finite
from jbayes._core.lazy import eagerly
from jbayes._core.precision import array_module, entry_point, tracing
from jbayes._core.records import format_table, record
from jbayes._core.special import student_cdf, student_log_density
from jbayes._solve.roots import find_root
from jbayes.errors import DataError

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float

_SCALES = ("latent_scale", "noise_scale", "dof")


@record
class Prediction:
    """What a model expects at each of several points: a mixture of Student-t distributions, often with one member.

    ``std`` and ``interval`` describe a new observation. ``latent_std`` and ``interval(latent=True)`` describe the
    curve, without the noise. Each point is described on its own; ``fit.sample_curves`` gives joint draws.

    The fields broadcast against each other, and their last axis runs over the members of the mixture. A member is
    Gaussian where ``dof`` is infinite. For a fit with a basis, ``extrapolated`` flags the points beyond its range.

    >>> prediction = jb.regression.fit([[-1.0], [1.0]], [-1.0, 1.0], alpha=2.0, beta=4.0).predict([[0.0], [1.0]])
    >>> prediction.mean.round(3), prediction.std.round(3)
    (array([0. , 0.8]), array([0.612, 0.689]))
    """

    location: Float[Array, "*batch point member"]
    latent_scale: Float[Array, "*#batch #point #member"]
    noise_scale: Float[Array, "*#batch #point #member"]
    dof: Float[Array, "*#batch #point #member"]
    weight: Float[Array, "*#batch #point #member"]
    extrapolated: Bool[Array, "*#batch point"] | None = None

    @classmethod
    def _single(cls, location: Any, latent_scale: Any, noise_scale: Any, dof: Any = np.inf) -> Prediction:
        """One Student-t or Gaussian distribution at each point."""
        xp = array_module()
        fields = (location, latent_scale, noise_scale, dof, 1.0)
        return cls(*(xp.asarray(field, location.dtype)[..., None] for field in fields))

    def _with_scales(self, compute: Callable[[], tuple[Array, Array, Array]]) -> Self:
        """The same mean with the ``latent_scale``, ``noise_scale`` and ``dof`` that ``compute`` gives.

        An eager prediction calls it only once one of those is read, so that its mean comes at no further cost.
        """
        if tracing():
            return dataclasses.replace(self, **dict(zip(_SCALES, compute(), strict=True)))
        pending = object.__new__(type(self))
        vars(pending).update({name: value for name, value in vars(self).items() if name not in _SCALES})
        vars(pending)["_compute"] = compute
        return pending

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name not in _SCALES or "_compute" not in vars(self):
                raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
            vars(self).update(zip(_SCALES, eagerly(self._compute), strict=True))
            return vars(self)[name]

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def mean(self) -> Float[Array, "*batch point"]:
        """The expected value, of both the curve and a new observation."""
        return (self.weight * self.location).sum(-1)

    @property
    def std(self) -> Float[Array, "*batch point"]:
        """The standard deviation of a new observation; infinite with 2 degrees of freedom or fewer."""
        return self._std(latent=False)

    @property
    def latent_std(self) -> Float[Array, "*batch point"]:
        """The standard deviation of the curve."""
        return self._std(latent=True)

    def _scale(self, latent: bool) -> Array:
        return self.latent_scale if latent else array_module().hypot(self.latent_scale, self.noise_scale)

    def _std(self, latent: bool) -> Array:
        xp, scale, heavy = array_module(), self._scale(latent), self.dof <= 2
        variance = scale**2 / (1 - 2 / xp.where(heavy, 3, self.dof)) + (self.location - self.mean[..., None]) ** 2
        return xp.where((heavy & (scale > 0)).any(-1), np.inf, xp.sqrt((self.weight * variance).sum(-1)))

    @entry_point
    def quantile(self, probability: ArrayLike, *, latent: bool = False) -> Float[Array, "*batch point"]:
        """The value that a new observation (or the curve) falls below with this probability."""
        p = as_probability("probability", probability)
        if not tracing() and self.location.shape[-1] > 1 and not np.any(self._scale(latent)):
            return _among_points(self, p)
        gaussian = self.location.shape[-1] == 1 and not tracing() and bool(np.isinf(self.dof).all())
        return _quantile(self, p, latent, gaussian)

    @entry_point
    def interval(self, level: float = 0.95, *, latent: bool = False) -> tuple[Array, Array]:
        """The lower and upper ends of the central interval that holds a new observation (or the curve)."""
        mass = as_probability("level", level)
        return self.quantile((1 - mass) / 2, latent=latent), self.quantile((1 + mass) / 2, latent=latent)

    @entry_point
    def log_density(self, y: ArrayLike) -> Float[Array, "*batch point"]:
        """The log predictive density of each observation in ``y``."""
        values, shape = as_float("y", y), self.location.shape[:-1]
        require_finite("y", values)
        if values.ndim and shape and values.shape[-1] != shape[-1] and shape[-1] != 1:
            raise DataError(f"y has shape {values.shape}, but the prediction has shape {shape}. Give one per point.")
        return _log_density(self, values, False)

    def __repr__(self) -> str:
        if not isinstance(self.location, np.ndarray) or self.location.ndim != 2:
            return f"Prediction(shape={np.shape(self.location)[:-1]})"
        rows = zip(range(len(self.location)), self.mean, self.std, self.latent_std, strict=True)
        return format_table(["point", "mean", "std", "latent_std"], rows, limit=10)


def _among_points(prediction: Prediction, probability: Any) -> Any:
    """The quantile of members that have no spread, as the curves of posterior draws."""
    location, weight = np.broadcast_arrays(prediction.location, prediction.weight)
    order = location.argsort(-1)
    below = np.take_along_axis(weight, order, -1).cumsum(-1)[..., :-1] < probability[..., None]
    return np.where(below.sum(-1, keepdims=True) == np.arange(order.shape[-1]), np.sort(location), 0).sum(-1)


@functools.partial(jax.jit, static_argnums=2)
def _log_density(prediction: Prediction, y: Array, latent: bool) -> Array:
    scale = prediction._scale(latent)
    members = student_log_density((y[..., None] - prediction.location) / scale, prediction.dof) - jnp.log(scale)
    point_mass = jnp.where(y[..., None] == prediction.location, jnp.inf, -jnp.inf)
    return logsumexp(jnp.where(scale == 0, point_mass, members) + jnp.log(prediction.weight), axis=-1)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _quantile(prediction: Prediction, probability: Array, latent: bool, gaussian: bool) -> Array:
    scale = prediction._scale(latent)
    width = (prediction.weight * scale).sum(-1)
    start = prediction.mean + ndtri(probability) * width
    if gaussian:
        return start

    def cdf(y: Array) -> Array:
        return (prediction.weight * student_cdf((y[..., None] - prediction.location) / scale, prediction.dof)).sum(-1)

    root = find_root(cdf, lambda y: jnp.exp(_log_density(prediction, y, latent)), probability, start, width)
    return jnp.where(width > 0, root, start)
