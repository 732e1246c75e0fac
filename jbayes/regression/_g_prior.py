"""What a subset of columns is worth under Zellner's g-prior, with g given or integrated out.

With p columns and the fraction r of y left unexplained, the Bayes factor over no column is
(1 + g)^((N - 1 - p)/2) (1 + g r)^(-(N - 1)/2), and the least-squares weights lose the fraction u = 1/(1 + g).
Zellner and Siow (1980) give g the prior InverseGamma(1/2, N/2), which makes that of the weights a Cauchy distribution.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jbayes._core.elementary import polynomial

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# The nodes of the trapezoid rule in log g span the integrand down to this many nats below its peak. Both this rule and
# the cubics between so many knots in r are right to about 1e-8.
_NODES, _DEPTH, _KNOTS = 128, 28.0, 384
# No peak or end lies further out in log g, and so many halvings find one well within the integrand's width.
_FARTHEST, _HALVINGS = 128.0, 16
# A Gauss rule with so many values of g has the exact mean and variance of a prediction, and five more moments in u.
_GAUSS_NODES = 4


class FixedG(NamedTuple):
    """``dof`` is N - 1."""

    dof: Any
    g: Any

    def log_factor(self, unexplained: Array, columns: Array) -> Array:
        misfit = jnp.log1p(self.g * jnp.maximum(unexplained, 0))
        return ((self.dof - columns) * jnp.log1p(self.g) - self.dof * misfit) / 2

    def shrinkage(self, unexplained: Array, columns: Array) -> tuple[Array, Array]:
        """The posterior means of u and u²."""
        return 1 / (1 + self.g), (1 + self.g) ** -2


class ZellnerSiow(NamedTuple):
    """Tables by p and r: of the log Bayes factor plus (N - 1)/2 log r, and of the logs of the means of u and u²."""

    dof: Any
    cubics: Float[Array, "3 4 columns interval"]

    @classmethod
    def of(cls, rows: int, most_columns: int, dtype: np.dtype) -> ZellnerSiow:
        return cls(dtype.type(rows - 1), _cubics(rows, most_columns, dtype))

    def _read(self, table: int, unexplained: Array, columns: Array) -> Array:
        least = least_unexplained(unexplained.dtype)
        place = jnp.log1p(-jnp.log(jnp.clip(unexplained, least, 1))) / _spacing(least)
        interval = jnp.clip(place.astype(int) - 1, 0, _KNOTS - 4)
        return polynomial([power[columns, interval] for power in self.cubics[table]], place - interval)

    def log_factor(self, unexplained: Array, columns: Array) -> Array:
        log_r = jnp.log(jnp.clip(unexplained, least_unexplained(unexplained.dtype), 1))
        return self._read(0, unexplained, columns) - self.dof / 2 * log_r

    def shrinkage(self, unexplained: Array, columns: Array) -> tuple[Array, Array]:
        """The posterior means of u and u²."""
        return jnp.exp(self._read(1, unexplained, columns)), jnp.exp(self._read(2, unexplained, columns))


def least_unexplained(dtype: Any) -> float:
    """A smaller fraction is mostly rounding error, which must not decide between subsets that all fit exactly."""
    return float(np.finfo(dtype).eps) ** 0.8


def _spacing(least: float) -> float:
    """The knots are even in log(1 - log r)."""
    return math.log1p(-math.log(least)) / (_KNOTS - 1)


@functools.lru_cache(maxsize=8)
def _cubics(rows: int, most_columns: int, dtype: np.dtype) -> Any:
    """The coefficients of the cubic through each four neighbouring knots, highest power first."""
    unexplained, tables = np.exp(-np.expm1(_spacing(least_unexplained(dtype)) * np.arange(_KNOTS))), []
    for columns in range(most_columns + 1):
        u, weights, log_total = _posterior(rows, unexplained, columns)
        tables.append([log_total, np.log(np.sum(weights * u, -1)), np.log(np.sum(weights * u * u, -1))])
    windows = np.lib.stride_tricks.sliding_window_view(np.array(tables), 4, axis=-1)
    return np.einsum("ck,ptik->tcpi", np.linalg.inv(np.vander(np.arange(4.0))), windows, order="C").astype(dtype)


def _posterior(rows: int, unexplained: np.ndarray, columns: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Values of u, their posterior weights, and the log Bayes factor plus (N - 1)/2 log r."""
    odds, dof = 1 / unexplained - 1, rows - 1

    def log_integrand(log_g: np.ndarray) -> np.ndarray:
        g = np.exp(log_g)
        return (
            math.log(rows / (2 * math.pi)) - log_g - rows / g - columns * np.log1p(g) - dof * np.log1p(odds / (1 + g))
        ) / 2

    def rises(log_g: np.ndarray) -> np.ndarray:
        g = np.exp(log_g)
        return rows / g + g / (1 + g) * (dof * odds / (1 + g + odds) - columns) > 1

    far = np.full(odds.shape, _FARTHEST)
    peak = _bisect(rises, -far, far)
    top = log_integrand(peak)
    low, high = (_bisect(lambda log_g: log_integrand(log_g) > top - _DEPTH, peak, end) for end in (-far, far))
    log_g, step = np.linspace(low, high, _NODES, retstep=True)
    weights = np.exp(log_integrand(log_g) - top)
    return 1 / (1 + np.exp(log_g.T)), (weights / weights.sum(0)).T, top + np.log(weights.sum(0) * step)


def _bisect(holds: Callable[[np.ndarray], np.ndarray], inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    for _ in range(_HALVINGS):
        middle = (inside + outside) / 2
        within = holds(middle)
        inside, outside = np.where(within, middle, inside), np.where(within, outside, middle)
    return outside


def gauss_rule(rows: int, unexplained: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each subset, a few values of u and their weights, which stand for its posterior (Golub and Welsch, 1969)."""
    u, weights, _ = _posterior(rows, unexplained.astype(float), columns)
    powers = (u / np.sum(weights * u, -1, keepdims=True) - 1)[..., None] ** np.arange(_GAUSS_NODES)
    polynomials = np.linalg.qr(np.sqrt(weights)[..., None] * powers).Q
    nodes, vectors = np.linalg.eigh(polynomials.mT @ (u[..., None] * polynomials))
    return nodes, vectors[:, 0] ** 2
