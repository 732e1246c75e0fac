"""What a transition matrix says of its chain."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._backend import map_problems
from jbayes._core.inputs import describe_indices, warn
from jbayes._core.precision import entry_point, tracing
from jbayes.errors import FitWarning, ModelError
from jbayes.markov._inputs import as_stochastic, as_weights, log_of_weights, normalize_rows, require_same_states
from jbayes.markov._reduction import generator, log_stationary, solve_stationary

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float


@entry_point
def stationary(matrix: ArrayLike) -> Float[Array, "*batch s"]:
    """The distribution π with πP = π. States that the chain leaves for good get exactly 0.

    A chain with several closed classes has no single answer. That is an error, or in a batch NaN and a warning.

    Nothing is subtracted, so even a probability of 1e-200 has nearly full relative accuracy.

    >>> jb.markov.stationary([[5 / 6, 1 / 6], [1 / 2, 1 / 2]])
    array([0.75, 0.25])
    """
    chains = as_stochastic("matrix", matrix)
    probabilities, closed = map_problems(_stationary, matrix=(chains, chains.shape[:-2]))
    if not tracing():
        _report_closed_classes(np.asarray(closed) > 0)
    return probabilities


@entry_point
def detailed_balance_residual(
    matrix: ArrayLike, weights: ArrayLike | None = None, *, log: bool = False
) -> Float[Array, "*batch"]:
    """The largest |πᵢ Pᵢⱼ - πⱼ Pⱼᵢ|, which is 0 for a reversible chain.

    π is ``weights`` (or their logs, if ``log`` is true) normalised, by default the stationary distribution.

    >>> float(jb.markov.detailed_balance_residual([[0.5, 0.5], [0.5, 0.5]], [3, 1]).round(12))
    0.25
    """
    chains = as_stochastic("matrix", matrix)
    target, log = (stationary(chains), False) if weights is None else (as_weights(weights, log), bool(log))
    require_same_states(target, "matrix", chains)
    return map_problems(_imbalance, log, matrix=(chains, chains.shape[:-2]), weights=(target, target.shape[:-1]))


@entry_point
def is_irreducible(matrix: ArrayLike) -> Bool[Array, "*batch"]:
    """Whether the chain can get from every state to every other.

    It reads only which entries are positive.

    >>> jb.markov.is_irreducible([[[0.0, 1.0], [1.0, 0.0]], [[1.0, 0.0], [0.5, 0.5]]])
    array([ True, False])
    """
    chains = as_stochastic("matrix", matrix)
    return map_problems(_irreducible, matrix=(chains, chains.shape[:-2]))


@entry_point
def spectral_gap(matrix: ArrayLike) -> Float[Array, "*batch"]:
    """1 - |λ₂|, where λ₂ is the eigenvalue of second largest modulus. The chain forgets its start like |λ₂|ᵗ.

    It is 0 for a periodic chain, and for one with several closed classes. One state alone has a gap of 1.

    Its absolute error is about 1e-16 times the largest probability of leaving a state, or more where λ₂ is a repeated
    eigenvalue of a chain that is not reversible. On a GPU, JAX finds the eigenvalues on the host, and ``jax.export``
    refuses that call.

    >>> float(jb.markov.spectral_gap([[0.9, 0.1], [0.2, 0.8]]).round(12))
    0.3
    """
    chains = as_stochastic("matrix", matrix)
    return map_problems(_spectral_gap, matrix=(chains, chains.shape[:-2]))


def _report_closed_classes(closed: np.ndarray) -> None:
    several = closed.sum(-1) > 1
    remedy = "Add moves between the classes, or pass the rows and columns of one class."
    if several.ndim == 0 and several:
        raise ModelError(
            f"The chain is reducible, and has no single stationary distribution: states {describe_indices(closed)} lie "
            f"in {closed.sum()} different closed classes, which it never leaves. {remedy}"
        )
    if several.any():
        warn(
            f"The chains at index {describe_indices(several)} are reducible, with several closed classes and no single "
            f"stationary distribution, so their result is NaN. {remedy}",
            FitWarning,
        )


def _stationary(matrix: Array) -> tuple[Array, Array]:
    return solve_stationary(normalize_rows(matrix))


def _imbalance(matrix: Array, weights: Array, log: bool) -> Array:
    flux = jax.nn.softmax(log_of_weights(weights, log))[:, None] * normalize_rows(matrix)
    return jnp.abs(flux - flux.T).max()


def _reaches_all(edges: Bool[Array, "s s"]) -> Bool[Array, ""]:
    """Whether every state can be reached from state 0. Each round follows the edges of one more reached state."""

    def visit(_: Array, marks: tuple[Array, Array]) -> tuple[Array, Array]:
        reached, visited = marks
        state = jnp.argmax(reached & ~visited)
        return reached | edges[state], visited.at[state].set(True)

    nothing = jnp.zeros(len(edges), bool)
    return lax.fori_loop(0, len(edges), visit, (nothing.at[0].set(True), nothing))[0].all()


def _irreducible(matrix: Array) -> Array:
    return _reaches_all(matrix > 0) & _reaches_all(matrix.T > 0)


def _spectral_gap(matrix: Array) -> Array:
    """From the eigenvalues μ = λ - 1 of D^½ (P - I) D^-½ with D = diag π, as 1 - |λ| = -(2 Re μ + |μ|²) / (1 + |λ|).

    That matrix is symmetric for a reversible chain, whose own eigenvalues can be too ill-conditioned to compute.
    """
    matrix = normalize_rows(matrix)
    if len(matrix) == 1:
        return matrix[0, 0]
    logs, closed = log_stationary(lax.stop_gradient(matrix))
    transient = logs == -jnp.inf
    half = jnp.where(transient, 0, logs / 2)
    # Moves from transient to recurrent states make the matrix block triangular, so they move no eigenvalue.
    within = (transient[:, None] == transient) & ((matrix > 0) | jnp.eye(len(matrix), dtype=bool))
    mu = jnp.linalg.eigvals(generator(matrix) * jnp.exp(jnp.where(within, half[:, None] - half, -jnp.inf)))
    gaps = -(2 * mu.real + mu.real**2 + mu.imag**2) / (1 + jnp.abs(1 + mu))
    gap = jnp.sort(gaps)[1]
    return jnp.where((closed.sum() > 1) | (gap <= 0), 0, gap)
