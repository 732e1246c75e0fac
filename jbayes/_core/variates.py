"""Random numbers for inner loops.

The generator is JAX's own, Threefry-2x32 with 20 rounds (Salmon et al., 2011), written as straight-line code. XLA then
fuses it into one vectorised loop, where on a CPU ``jax.random`` runs it as a rolled loop that is five times slower.
Keys are JAX keys, and as there, each is either split or drawn from, once.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._core.elementary import log, log1p, normal_quantile
from jbayes._core.inputs import is_key
from jbayes._core.precision import array_module, float_dtype, tracing
from jbayes.errors import DataError

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike

Shape = tuple[int, ...]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def as_key(key: Any) -> Array:
    """One typed Threefry key from any single JAX key, old-style ones included."""
    if is_key(key) and key.shape == ():
        if str(jax.random.key_impl(key)) == "threefry2x32":
            return key
        return _wrap(jax.random.bits(key, (2,), jnp.uint32))
    if getattr(key, "dtype", None) == np.uint32 and key.shape == (2,):
        return _wrap(key)
    raise DataError(f"key must be one JAX random key, such as jax.random.key(0), not {key!r:.60}.")


def host_generator(key: Any) -> np.random.Generator:
    """A NumPy generator that a key decides, for draws that are made outside a compiled program."""
    return np.random.default_rng(np.asarray(jax.random.key_data(as_key(key))))


def _wrap(words: Any) -> Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _rounds(words: Any, counter: Any) -> tuple[Any, Any]:
    """Two random 32-bit words for each counter, from the two of a key, in JAX or NumPy."""
    schedule = (words[0], words[1], words[0] ^ words[1] ^ _PARITY)
    left, right = schedule[0], counter + schedule[1]
    for block in range(5):
        for bits in _ROTATIONS[block % 2]:
            left = left + right
            right = ((right << np.uint32(bits)) | (right >> np.uint32(32 - bits))) ^ left
        left = left + schedule[(block + 1) % 3]
        right = right + (schedule[(block + 2) % 3] + np.uint32(block + 1))
    return left, right


@jax.jit
def _threefry(key: Array, counter: Array) -> tuple[Array, Array]:
    return _rounds(jax.random.key_data(key), counter)


def _words(key: Array, shape: Shape) -> tuple[Array, Array]:
    if math.prod(shape) >= 2**32:
        raise DataError(f"One key gives fewer than 2**32 random numbers, and shape {shape} needs more. Draw in parts.")
    return _threefry(key, lax.iota(np.uint32, math.prod(shape)).reshape(shape))


def fold_in(key: Array, index: ArrayLike) -> Array:
    """A new key for each ``index``. An eager call compiles nothing."""
    if not tracing():
        with np.errstate(over="ignore"):
            return _wrap(
                np.stack(_rounds(np.asarray(jax.random.key_data(key)), np.asarray(index).astype(np.uint32)), -1)
            )
    # Without float64, a Python int would have to fit in 31 bits.
    counter = jnp.asarray(np.uint32(index) if isinstance(index, int) else index).astype(np.uint32)
    words = jnp.stack(_threefry(key, counter), axis=-1)
    # XLA stores a quotient, and cannot see this 1. Otherwise each use of the key would derive it again.
    return _wrap(lax.div(words, (words | 1) & 1))


def split(key: Array, count: int = 2) -> Array:
    return fold_in(key, array_module().arange(count, dtype=np.uint32))


def _signed_unit(key: Array, shape: Shape, dtype: np.dtype) -> Array:
    """Uniform on the odd multiples of 2⁻⁵³ (2⁻²⁴ in float32) in (-1, 1), a grid that is symmetric and holds no 0."""
    high, low = _words(key, shape)
    if dtype == np.float32:
        return ((low.astype(np.int32) >> 7) | 1).astype(dtype) * 2.0**-24
    bits = (high.astype(np.int64) << 32) | low.astype(np.int64)
    return ((bits >> 10) | 1).astype(dtype) * 2.0**-53


def uniform(key: Array, shape: Shape = ()) -> Array:
    """Uniform on the open interval (0, 1)."""
    return jnp.abs(_signed_unit(key, shape, float_dtype()))


def stored_uniform(key: Array, shape: Shape) -> Array:
    """:func:`uniform` for several uses. XLA stores a quotient, and would otherwise compile the generator into each."""
    numbers = uniform(key, shape)
    return numbers / jnp.ceil(numbers)


def normal(key: Array, shape: Shape = ()) -> Array:
    """Standard normal, with tails out to 8.3 (5.4 in float32)."""
    return normal_quantile(_signed_unit(key, shape, float_dtype()))


def proposal_noise(key: Array, shape: Shape) -> Array:
    """Standard normal to single precision. It is exactly symmetric, which is all that a Metropolis proposal needs."""
    return normal_quantile(_signed_unit(key, shape, np.dtype(np.float32))).astype(float_dtype())


@jax.custom_jvp
def _gamma_above_one(key: Array, concentration: Array) -> Array:
    """Marsaglia and Tsang's (2000) rejection sampler. Each round redraws the whole array and keeps first successes."""
    d = concentration - 1 / 3
    c = lax.rsqrt(9 * d)

    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        count, cube = carry
        z = normal(fold_in(key, 2 * count), d.shape)
        log_u = log(uniform(fold_in(key, 2 * count + 1), d.shape))
        t = c * z
        # The bound is z²/2 + d(1 - v + log v) with v = (1 + t)³, arranged so that a huge d cancels nothing.
        series = -0.75 * t**4 * (1 - 0.8 * t + t * t * (2 / 3 - t * (4 / 7)))
        exact = 3 * (log1p(t) - t + t * t / 2) - t**3
        accept = (t > -1) & (log_u < d * jnp.where(jnp.abs(t) < 0.01, series, exact))
        return count + 1, jnp.where((cube == 0) & accept, (1 + t) ** 3, cube)

    pending = jnp.where((d > 0) & (d < jnp.inf), jnp.zeros_like(d), jnp.nan)
    return d * lax.while_loop(lambda carry: jnp.any(carry[1] == 0), attempt, (jnp.uint32(0), pending))[1]


@_gamma_above_one.defjvp
def _gamma_tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    draw = _gamma_above_one(*primals)
    return draw, lax.random_gamma_grad(primals[1], draw) * tangents[1]


def log_gamma(key: Array, concentration: ArrayLike, shape: Shape | None = None) -> Array:
    """The log of a Gamma(concentration, 1) draw, which does not underflow however small the concentration is.

    G(a) = G(a + 1) U^(1/a). A concentration that is not positive and finite gives NaN.
    """
    a = jnp.asarray(concentration, float_dtype())
    a = jnp.where(a > 0, a, jnp.nan)
    a = a if shape is None else jnp.broadcast_to(a, shape)
    boosted = _gamma_above_one(fold_in(key, 0), a + 1)
    return log(boosted) + log(uniform(fold_in(key, 1), a.shape)) / a


def gamma(key: Array, concentration: ArrayLike, shape: Shape | None = None, rate: ArrayLike | None = None) -> Array:
    """A Gamma(concentration, rate) draw. One that would underflow is the smallest normal number, never 0."""
    logs = log_gamma(key, concentration, shape)
    return exp_positive(logs if rate is None else logs - jnp.log(rate))


def dirichlet(key: Array, concentration: ArrayLike, shape: Shape | None = None) -> Array:
    """Gamma draws over their sum along the last axis, which ``shape`` includes. No entry is 0."""
    return exp_positive(jax.nn.log_softmax(log_gamma(key, concentration, shape)))


def beta(key: Array, a: ArrayLike, b: ArrayLike, shape: Shape) -> Array:
    """A Beta(a, b) draw, strictly between 0 and 1."""
    logs = log_gamma(key, jnp.stack([jnp.broadcast_to(a, shape), jnp.broadcast_to(b, shape)]))
    limits = jnp.finfo(logs.dtype)
    return jnp.clip(jax.nn.sigmoid(logs[0] - logs[1]), limits.tiny, 1 - limits.epsneg)


def student_stretch(key: Array, dof: Array, shape: Shape) -> Array:
    """Draws of √(ν / χ²), which turn Gaussian draws into Student-t ones. They are held where products stay finite."""
    half = jnp.where(jnp.isinf(dof), 1, dof / 2)
    log_stretch = jnp.where(jnp.isinf(dof), 0, jnp.log(half) - log_gamma(key, half, shape)) / 2
    return jnp.exp(jnp.minimum(log_stretch, 0.75 * float(np.log(jnp.finfo(log_stretch.dtype).max))))


def binomial(key: Array, trials: Array, probability: Array) -> Array:
    """How many of ``trials`` uniform points fall below ``probability``, by order statistics (Devroye, 1986, chapter X).

    The i-th smallest is Beta(i, trials + 1 - i), and each round leaves about the square root of the count to be drawn.
    ``jax.random.binomial`` loses its acceptance test to rounding at huge counts.
    """

    def narrow(state: tuple[Array, ...]) -> tuple[Array, ...]:
        step, total, left, p = state
        size = jnp.maximum(left, 1)
        rank = jnp.clip(jnp.ceil(size * p), 1, size)
        logs = log_gamma(fold_in(key, step), jnp.stack([rank, size - rank + 1]))
        point = jax.nn.sigmoid(logs[0] - logs[1])
        below = (point <= p) & (p > 0)
        total = total + jnp.where(below & (left > 0), rank, 0)
        p = jnp.where(below, jnp.where(p < 1, (p - point) / (1 - point), 1), p / point)
        return step + 1, total, jnp.where(below, size - rank, rank - 1), p

    trials, probability = lax.stop_gradient(jnp.broadcast_arrays(trials, probability))
    # The count starts as NaN if an argument is.
    state: tuple[Array, ...] = (jnp.uint32(0), 0 * trials * probability, trials, probability)
    return lax.while_loop(lambda state: (state[2] > 0).any(), narrow, state)[1]


def poisson(key: Array, mean: Array) -> Array:
    """How many arrivals of a unit-rate process come before ``mean``. The m-th comes at a Gamma(m) time.

    m is so large that it comes later, but for a probability under 1e-30; the arrivals before it are then uniform.
    ``jax.random.poisson`` works in single precision.
    """
    first, second = split(key)
    mean = lax.stop_gradient(mean)
    rank = jnp.ceil(2 * mean) + 150
    return binomial(second, rank - 1, jnp.minimum(mean / gamma(first, rank), 1))


def exp_positive(log_value: Array) -> Array:
    """``exp``, held within the positive and finite normal numbers."""
    limits = jnp.finfo(log_value.dtype)
    return jnp.clip(jnp.exp(log_value), limits.tiny, limits.max)
