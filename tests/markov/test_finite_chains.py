import itertools
from fractions import Fraction

import jax
import numpy as np
import pytest
from scipy import linalg, special, stats
from scipy.sparse.csgraph import connected_components

import jbayes as jb
from jbayes import markov
from jbayes.errors import DataError, FitWarning, MemoryLimitError, ModelError

KEY = jax.random.key(0)
WEIGHTS = np.array([3.0, 1.0, 0.5, 2.0])
PROPOSAL = np.array([[1, 2, 0, 1], [1, 0, 3, 0], [2, 1, 0, 1], [1, 0, 2, 1]]) / 4
CHAIN = np.random.default_rng(0).dirichlet(np.ones(4), 4)


def left_null_vector(matrix):
    vector = linalg.null_space(matrix.T - np.eye(len(matrix)))[:, 0]
    return vector / vector.sum()


def walk(states, up):
    """A walk on a line that steps up with this probability, and stays put at the ends."""
    matrix = up * np.eye(states, k=1) + (1 - up) * np.eye(states, k=-1)
    return matrix + np.diag(1 - matrix.sum(1).clip(0, 1))


@pytest.mark.quick
def test_two_states():
    matrix = markov.metropolis_matrix([3, 1], np.full((2, 2), 0.5))
    np.testing.assert_allclose(matrix, [[5 / 6, 1 / 6], [1 / 2, 1 / 2]], rtol=1e-15)
    np.testing.assert_array_equal(markov.metropolis_matrix([3, 1]), matrix)
    np.testing.assert_allclose(markov.stationary(matrix), [0.75, 0.25], rtol=1e-15)
    assert markov.spectral_gap(matrix) == pytest.approx(2 / 3)
    assert markov.is_irreducible(matrix)


@pytest.mark.slow
@pytest.mark.parametrize("weights", [WEIGHTS, np.array([3.0, 0.0, 0.0, 2.0])])
def test_metropolis_agrees_with_exact_arithmetic(weights):
    accept, matrix = np.ones((4, 4)), np.zeros((4, 4))
    for i, j in itertools.product(range(4), repeat=2):
        if weights[i] * PROPOSAL[i, j]:
            accept[i, j] = min(1, Fraction(weights[j] * PROPOSAL[j, i]) / Fraction(weights[i] * PROPOSAL[i, j]))
        matrix[i, j] += PROPOSAL[i, j] * accept[i, j]
        matrix[i, i] += PROPOSAL[i, j] * (1 - accept[i, j])
    np.testing.assert_allclose(markov.acceptance_matrix(weights, PROPOSAL), accept, rtol=1e-14)
    for scale in (1, 1e300, 1e-300):
        np.testing.assert_allclose(markov.metropolis_matrix(weights * scale, PROPOSAL), matrix, rtol=1e-14)
    logs = special.xlogy(1, weights) - 5000
    np.testing.assert_allclose(markov.metropolis_matrix(logs, PROPOSAL, log=True), matrix, rtol=1e-11)
    np.testing.assert_allclose(markov.stationary(matrix), weights / weights.sum(), rtol=1e-14)
    assert markov.detailed_balance_residual(matrix, weights) < 1e-16


def coordinate_update(weights, axis):
    states = list(np.ndindex(weights.shape))
    matrix = np.zeros((len(states), len(states)))
    for (i, old), (j, new) in itertools.product(enumerate(states), repeat=2):
        matrix[i, j] = weights[new] * (np.delete(old, axis) == np.delete(new, axis)).all()
    return matrix / matrix.sum(1, keepdims=True)


@pytest.mark.quick
def test_gibbs_agrees_with_enumeration():
    weights = np.random.default_rng(1).exponential(size=(2, 3, 4))
    weights[0, 1, 2] = 0
    first, second, third = (coordinate_update(weights, axis) for axis in range(3))
    systematic, random = markov.gibbs_matrix(weights), markov.gibbs_matrix(weights, "random")
    np.testing.assert_allclose(systematic, first @ second @ third, rtol=1e-13)
    np.testing.assert_allclose(random, (first + second + third) / 3, rtol=1e-13)
    np.testing.assert_allclose(markov.gibbs_matrix(weights, [2, 0]), third @ first, rtol=1e-13)
    both = np.stack([systematic, random])
    np.testing.assert_allclose(markov.stationary(both), [weights.ravel() / weights.sum()] * 2, rtol=1e-13)
    residuals = markov.detailed_balance_residual(both)
    assert residuals[1] < 1e-16
    flow = weights.reshape(-1, 1) / weights.sum() * (first @ second @ third)
    assert residuals[0] == pytest.approx(np.abs(flow - flow.T).max())


def test_gibbs_on_a_batch_with_empty_lines_and_islands():
    matrices = markov.gibbs_matrix([[[1, 3], [0, 0]], [[1, 0], [0, 1]]], num_axes=2)
    np.testing.assert_allclose(matrices.sum(-1), 1)
    with pytest.warns(FitWarning, match="index 1 are reducible"):
        np.testing.assert_allclose(markov.stationary(matrices), [[0.25, 0.75, 0, 0], [np.nan] * 4])


@pytest.mark.slow
def test_closed_classes_of_random_sparse_chains():
    rng = np.random.default_rng(2)
    matrices = rng.exponential(size=(400, 6, 6)) * (rng.random((400, 6, 6)) < 0.25) + 0.1 * np.eye(6)
    matrices /= matrices.sum(-1, keepdims=True)
    with pytest.warns(FitWarning, match="reducible"):
        found = markov.stationary(matrices)
    kinds = set()
    for matrix, pi, irreducible, gap in zip(
        matrices, found, markov.is_irreducible(matrices), markov.spectral_gap(matrices), strict=True
    ):
        count, labels = connected_components(matrix, connection="strong")
        closed = [c for c in range(count) if not matrix[labels == c][:, labels != c].any()]
        kinds.add((count == 1, len(closed) == 1))
        assert irreducible == (count == 1)
        assert gap == pytest.approx(1 - np.sort(np.abs(linalg.eigvals(matrix)))[-2], abs=1e-10)
        if len(closed) == 1:
            np.testing.assert_allclose(pi, left_null_vector(matrix), atol=1e-11)
            np.testing.assert_array_equal(pi > 0, labels == closed[0])
        else:
            assert np.isnan(pi).all()
            assert gap == 0
    assert len(kinds) == 3


def test_a_reducible_chain_is_an_error_that_names_states():
    with pytest.raises(ModelError, match=r"reducible.*states 1, 3 lie in 2 different closed classes"):
        markov.stationary(np.kron(np.eye(2), np.full((2, 2), 0.5)))


@pytest.mark.slow
def test_a_large_chain_and_tiny_probabilities_keep_their_digits():
    dense = np.random.default_rng(3).dirichlet(np.full(100, 0.1), 100)
    np.testing.assert_allclose(markov.stationary(dense), left_null_vector(dense), rtol=1e-11)
    for up in (0.01, 0.9999):
        logs = special.log_softmax(np.arange(100) * np.log(up / (1 - up)))
        np.testing.assert_allclose(markov.stationary(walk(100, up)), np.exp(logs), rtol=1e-10, atol=1e-300)
        exact = 1 - 2 * np.sqrt(up * (1 - up)) * np.cos(np.pi / 100)
        assert markov.spectral_gap(walk(100, up)) == pytest.approx(exact, rel=1e-10)


def test_sticky_periodic_and_single_state_chains():
    sticky, flip = [[1, 1e-30], [3e-30, 1]], [[0, 1], [1, 0]]
    np.testing.assert_allclose(markov.stationary(sticky), [0.75, 0.25])
    np.testing.assert_allclose(markov.spectral_gap(sticky), 4e-30)
    np.testing.assert_allclose(markov.stationary(flip), [0.5, 0.5])
    assert markov.spectral_gap(flip) < 1e-15
    assert markov.stationary([[1]]) == markov.spectral_gap([[1]]) == 1
    assert not markov.simulate(KEY, [[1]], 3).any()


def test_simulation_follows_each_matrix_of_a_batch():
    matrices = np.stack([PROPOSAL, CHAIN])
    paths = markov.simulate(KEY, matrices, 50, num_chains=2000)
    assert paths.shape == (2, 2000, 50)
    assert stats.chisquare(np.bincount(paths[..., 0].ravel())).pvalue > 1e-3
    for matrix, path in zip(matrices, paths, strict=True):
        counts = np.bincount((4 * path[:, :-1] + path[:, 1:]).ravel(), minlength=16).reshape(4, 4)
        expected, possible = counts.sum(1, keepdims=True) * matrix, matrix > 0
        assert not counts[~possible].any()
        assert stats.chisquare(counts[possible], expected[possible], ddof=3).pvalue > 1e-3
    assert len(np.unique(paths.reshape(-1, 50), axis=0)) == 4000


def test_simulated_chains_have_the_law_of_the_matrix_power():
    matrix = walk(11, 0.6)
    paths = markov.simulate(KEY, matrix, 13, num_chains=20_000, init=3)
    assert (paths[:, 0] == 3).all()
    assert stats.chisquare(np.bincount(paths[:, -1]), 20_000 * np.linalg.matrix_power(matrix, 12)[3]).pvalue > 1e-3


@pytest.mark.slow
def test_gradients():
    def log_probability(weights):
        return jax.numpy.log(markov.stationary(markov.metropolis_matrix(weights, PROPOSAL))[0])

    def gap(logits):
        return markov.spectral_gap(jax.nn.softmax(logits))

    with jax.enable_x64(True):
        np.testing.assert_allclose(jax.jit(jax.grad(log_probability))(WEIGHTS), np.eye(4)[0] / 3 - 1 / 6.5)
        gradient = jax.jit(jax.grad(gap))(np.log(CHAIN))
    steps = 1e-6 * np.eye(16).reshape(4, 4, 4, 4)
    moved = special.softmax(np.log(CHAIN) + np.stack([steps, -steps]), axis=-1)
    up, down = np.sort(np.abs(np.linalg.eigvals(moved)))[..., -2]
    np.testing.assert_allclose(gradient, (down - up) / 2e-6, atol=1e-8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: markov.metropolis_matrix([1, 1], [[0.5, 0.5], [0.5, 0.4]]), DataError, r"proposal\[1\] is 0.9.*to 1"),
        (lambda: markov.stationary(CHAIN.T), DataError, "transpose"),
        (lambda: markov.stationary([[1.5, -0.5], [0, 1]]), DataError, r"matrix\[0, 1\] is -0.5"),
        (lambda: markov.spectral_gap([[np.nan, 1], [0, 1]]), DataError, r"matrix\[0, 0\] is nan"),
        (lambda: markov.is_irreducible([[0.5, 0.5]]), DataError, "square"),
        (lambda: markov.metropolis_matrix([1, -1]), DataError, r"weights\[1\].*log=True"),
        (lambda: markov.metropolis_matrix([0, np.nan], log=True), DataError, r"weights\[1\]"),
        (lambda: markov.metropolis_matrix([0, 0]), DataError, "some state must be possible"),
        (lambda: markov.metropolis_matrix([1, 2], PROPOSAL), DataError, "2 states, but proposal has 4"),
        (lambda: markov.metropolis_matrix([]), DataError, "shape"),
        (lambda: markov.gibbs_matrix(np.ones((2, 2)), "backward"), DataError, "order must be"),
        (lambda: markov.gibbs_matrix(np.ones((2, 2)), [2]), DataError, "from 0 to 1"),
        (lambda: markov.gibbs_matrix(np.ones((1000, 1000))), MemoryLimitError, "1,000,000 states"),
        (lambda: markov.simulate(KEY, CHAIN, 5, init=[0, 4]), DataError, r"init\[1\] is 4"),
        (lambda: markov.simulate(KEY, CHAIN, 5, init=0.5), DataError, "whole number"),
        (lambda: markov.simulate(KEY, CHAIN, 5, init=[0, 1], num_chains=3), DataError, "one per chain"),
        (lambda: markov.simulate(KEY, CHAIN, 10**9, num_chains=10**5), MemoryLimitError, "fewer chains"),
        (lambda: markov.simulate(0, CHAIN, 5), DataError, "key"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_bad_input_under_a_trace_gives_no_plausible_number():
    def use(matrix):
        return markov.metropolis_matrix(WEIGHTS, matrix), markov.stationary(matrix), markov.simulate(KEY, matrix, 3)

    matrix, pi, path = jax.jit(use)(CHAIN * 0.9)
    assert np.isnan(matrix).all()
    assert np.isnan(pi).all()
    assert (path == -1).all()


@pytest.mark.slow
def test_compiles_once_and_for_cuda(no_compilation, lowers_for_cuda):
    def use(weights, proposal):
        matrix = jb.markov.metropolis_matrix(weights, proposal)
        questions = markov.stationary, markov.is_irreducible, markov.detailed_balance_residual
        built = markov.acceptance_matrix(weights, proposal), markov.gibbs_matrix(weights.reshape(2, 2))
        return built, [question(matrix) for question in questions], markov.simulate(KEY, matrix, 3)

    use(WEIGHTS, PROPOSAL), markov.spectral_gap(PROPOSAL)
    with no_compilation():
        use(WEIGHTS + 1, CHAIN), markov.spectral_gap(CHAIN)
    lowers_for_cuda(use, WEIGHTS, PROPOSAL)
    # JAX lowers the general eigenvalue solver for CUDA, but refuses to export it.
    jax.jit(markov.spectral_gap).trace(CHAIN).lower(lowering_platforms=("cuda",))
