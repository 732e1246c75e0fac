import jax
import numpy as np
import pytest
from jax import lax
from scipy import stats

import jbayes as jb
from jbayes.errors import DataError, FitWarning, MemoryLimitError, ModelError
from jbayes.regression import fit, leave_one_out, stream

ROWS, COLUMNS = 24, 4
TEXTBOOK = dict(alpha=2.0, beta=5.0, intercept=False, standardize=False)


def problem(seed=0, rows=ROWS):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, COLUMNS)) * [1, 10, 0.1, 2] + 3
    return x, x @ [1.0, -0.2, 5.0, 0.0] + rng.normal(size=rows), rng.choice([0, 0.5, 1, 3], rows)


def row_by_row(state, *data):
    for row in zip(*data, strict=True):
        state = state.update(*row)
    return state


def assert_same(one, other, index=(), rtol=1e-7):
    for name in ("coef", "intercept", "alpha", "beta", "log_evidence", "effective_parameters", "covariance"):
        np.testing.assert_allclose(getattr(one, name)[index], getattr(other, name), rtol, 1e-12, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("options", [pytest.param({}, marks=pytest.mark.quick), TEXTBOOK])
def test_order_and_splitting_do_not_matter(options):
    for seed in range(4):
        x, y, weights = problem(seed)
        first, second, third = np.random.default_rng(seed).permutation(ROWS).reshape(3, -1)
        one = row_by_row(stream(COLUMNS), x[first], y[first], weights[first])
        other = stream(COLUMNS).update(x[second], y[second], weights[second]).update(x[third], y[third], weights[third])
        merged = stream(COLUMNS).merge(other).merge(one).merge(stream(COLUMNS))
        result, expected = merged.fit(**options), fit(x, y, weights=weights, **options)
        assert merged.weight == weights.sum()
        assert_same(result, expected)
    np.testing.assert_allclose(leave_one_out(result, x, y, weights).std, leave_one_out(expected, x, y, weights).std)


def test_a_scan_from_the_prior_gives_the_evidence_one_row_at_a_time():
    x, y, _ = problem()

    def step(state, row):
        score = state.fit(**TEXTBOOK).predict(row[0][None]).log_density(row[1])
        return state.update(*row), score

    with jax.enable_x64(True):
        state, scores = lax.scan(step, stream(COLUMNS), (x, y))
    expected = stats.multivariate_normal(cov=np.eye(ROWS) / 5 + x @ x.T / 2).logpdf(y)
    np.testing.assert_allclose([np.sum(np.array(scores)), state.fit(**TEXTBOOK).log_evidence], expected, 1e-9)
    assert jax.tree.map(np.shape, jax.tree.leaves(state)) == jax.tree.map(np.shape, jax.tree.leaves(stream(COLUMNS)))


def test_no_rows_give_the_prior_and_few_rows_keep_the_null_space():
    prior = stream(COLUMNS).fit(**TEXTBOOK)
    np.testing.assert_allclose(prior.covariance, np.eye(COLUMNS) / 2)
    assert prior.log_evidence == pytest.approx(0)
    state = row_by_row(stream(COLUMNS), [[1, 0, 0, 0], [0, 2, 0, 0]], [1, 2], [1, 1])
    found = state.fit(alpha=1.0, beta=1.0, intercept=False, standardize=False)
    np.testing.assert_allclose(found.covariance, np.diag([1 / 2, 1 / 5, 1, 1]), atol=1e-14)
    with pytest.raises(DataError, match="add rows with update"):
        stream(COLUMNS).fit()
    with pytest.raises(DataError, match="none to tell the noise"):
        stream(COLUMNS).update(np.ones(COLUMNS), 1.0, 1.0).fit()


def test_many_rows_far_from_the_origin():
    x, y, weights = problem(rows=20_000)
    x[:, 3] = 2 * x[:, 0]

    def streamed(x, y):
        with jax.enable_x64(True):
            return lax.scan(add_row, stream(COLUMNS), (x, y, weights))[0].fit()

    far = x + np.array([0, 1e9, 0, 0])
    assert_same(streamed(far, y + 1e9), fit(far, y + 1e9, weights=weights))
    with pytest.warns(FitWarning, match="not identified"):
        exact = streamed(x, x @ [1.0, 2.0, 3.0, 2.0])
    np.testing.assert_allclose(exact.coef, [2.5, 2, 3, 1.25], 1e-9)


def add_row(state, row):
    return state.update(*row), None


def test_a_basis_must_have_learned():
    x, y = np.linspace(0, 1, ROWS), problem()[1]
    for basis in (jb.basis.gaussian(COLUMNS), np.sin):
        with pytest.raises(ModelError, match="learned already"):
            stream(basis=basis)
    basis = jb.basis.gaussian(COLUMNS).learn(x)
    state = stream(basis=basis).update(x, y + 20 * x)
    with pytest.warns(jb.errors.ModelCheckWarning, match="beyond the training range"):
        found, expected = state.fit().predict(x + 0.5), fit(x, y + 20 * x, basis=basis).predict(x + 0.5)
    np.testing.assert_allclose([found.mean, found.std], [expected.mean, expected.std], 1e-7)
    np.testing.assert_array_equal(found.extrapolated, x > 0.5)
    assert state.merge(state).weight == 2 * ROWS
    for other in (stream(basis=jb.basis.gaussian(COLUMNS).learn(2 * x)), stream(COLUMNS)):
        with pytest.raises(ModelError, match="different columns"):
            state.merge(other)


@pytest.mark.slow
def test_a_bad_problem_spoils_no_other():
    x, y, weights = problem()
    targets = np.stack([y, np.where(np.arange(ROWS) == 3, np.nan, y)])
    with pytest.warns(FitWarning, match="Problems 1"):
        state = stream(COLUMNS).update(x, targets, weights)
    with pytest.warns(FitWarning, match="Problems 1"):
        result = state.fit()
    assert_same(result, fit(x, y, weights=weights), 0)
    assert np.isnan(result.coef[1]).all()


def test_bad_input_and_empty_chunks():
    x, y, weights = (part[:8] for part in problem())
    state = stream(COLUMNS).update(x, y, weights)
    padded = state.update(x[:0], y[:0]).update(1e9 * x, y, 0 * weights)
    assert_same(padded.fit(**TEXTBOOK), state.fit(**TEXTBOOK))
    for data, message in [
        ((x[0], np.nan, 1.0), r"y\[0\] is nan"),
        ((x, y[:, None]), "y has shape"),
        ((y, y), "4 input"),
        ((x, y, -1 - weights), "not negative"),
    ]:
        with pytest.raises(DataError, match=message):
            state.update(*data)
    with pytest.raises(DataError, match="holds NaN"):
        jax.jit(add_row)(state, (x[0], y[0], -1.0))[0].fit()
    with pytest.raises(MemoryLimitError):
        stream(1_000_000)


@pytest.mark.slow
def test_derivatives_pass_through_singular_states():
    (x, y, _), (dx, dy, _) = problem(), problem(1)

    def evidence(step):
        rows = x + step * dx, y + step * dy
        return lax.scan(add_row, stream(COLUMNS), rows)[0].fit(alpha=2 + step, beta=1.0).log_evidence

    def expected(step):
        features, n = (x + step * dx) / (x + step * dx).std(0), ROWS
        contrasts = np.linalg.svd(np.ones((n, 1)))[0][:, 1:]
        covariance = contrasts.T @ (np.eye(n) + features @ features.T / (2 + step)) @ contrasts
        return stats.multivariate_normal(cov=covariance).logpdf((y + step * dy) @ contrasts) - np.log(n) / 2

    with jax.enable_x64(True):
        found = np.array(jax.jit(jax.value_and_grad(evidence))(0.0))
    np.testing.assert_allclose(found, [expected(0), (expected(1e-6) - expected(-1e-6)) / 2e-6], 1e-6)


def test_compiles_once_and_lowers_for_cuda(no_compilation, lowers_for_cuda):
    state = row_by_row(stream(COLUMNS), *problem())
    state.merge(state).fit(**TEXTBOOK)
    with no_compilation():
        row_by_row(state, *problem(1)).merge(state).fit(**TEXTBOOK)
    lowers_for_cuda(lambda *data: state.update(*data).merge(state).fit(**TEXTBOOK), *problem())


def test_the_evidence_names_only_what_was_optimised():
    state = stream(COLUMNS).update(*problem())
    assert state.fit().evidence.optimized == ("alpha", "beta")
    assert state.integrate().evidence.optimized == ()
