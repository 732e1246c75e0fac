"""The kernel, the smoother matrix, the Occam factor and leave-one-out, against dense algebra in 80 digits."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import jbayes as jb
from jbayes.errors import DataError, FitWarning, MemoryLimitError
from jbayes.regression import equivalent_kernel, evidence_parts, fit, leave_one_out, smoother_matrix

ROWS = 8
WEIGHTS = np.array([1.0, 2.0, 0.0, 3.0, 0.5, 1.0, 1.0, 4.0])
ONES = np.ones(ROWS)
TEXTBOOK = dict(intercept=False, standardize=False)
TALL, WIDE = 3, 10


def problem(columns, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(ROWS, columns)) * rng.uniform(0.5, 3, columns) + 2
    return x, x[:, :3] @ [1.0, -2.0, 0.5] + 0.3 * rng.normal(size=ROWS) + 5


class Dense:
    """The model with its intercept as a column of ones whose prior precision is 0, in the caller's units."""

    def __init__(self, x, weights, alpha, beta, intercept=True, standardize=True):
        variance = np.average((x - np.average(x, 0, weights)) ** 2, 0, weights) if standardize else np.ones(x.shape[1])
        self.x, self.weights, self.beta, self.intercept = x, weights, mpmath.mpf(float(beta)), intercept
        self.precisions = [0] * intercept + [mpmath.mpf(float(alpha)) * float(v) for v in variance]

    def features(self, x):
        return mpmath.matrix((np.c_[np.ones(len(x)), x] if self.intercept else x).tolist())

    def precision(self, weights):
        design = self.features(self.x)
        return mpmath.diag(self.precisions) + self.beta * design.T * mpmath.diag(weights.tolist()) * design

    @mpmath.workdps(80)
    def kernel(self, x, other):
        found = self.beta * self.features(x) * self.precision(self.weights) ** -1 * self.features(other).T
        return np.array(found.tolist(), float)

    @mpmath.workdps(80)
    def refits(self, y):
        """The mean and sd of the curve at each row, from a fit without it."""
        found, design = [], self.features(self.x)
        for row in range(len(y)):
            weights = np.where(np.arange(len(y)) == row, 0, self.weights)
            solved = mpmath.lu_solve(self.precision(weights), design[row, :].T).T
            mean = self.beta * solved * design.T * mpmath.diag(weights.tolist()) * mpmath.matrix(y.tolist())
            found.append([mean[0], mpmath.sqrt((solved * design[row, :].T)[0])])
        return np.array(found, float).T

    @mpmath.workdps(80)
    def parts(self, y):
        design, weights, precision = self.features(self.x), self.weights.tolist(), self.precision(self.weights)
        mean = mpmath.lu_solve(precision, self.beta * design.T * mpmath.diag(weights) * mpmath.matrix(y.tolist()))

        def log_normal(value, precision):
            return (mpmath.log(precision / (2 * mpmath.pi)) - precision * value**2) / 2

        best = sum(w * log_normal(float(t) - f, self.beta) for w, t, f in zip(weights, y, design * mean, strict=True))
        prior = sum(log_normal(m, p) for m, p in zip(mean, self.precisions, strict=True) if p)
        return float(best), float(prior - mpmath.log(mpmath.det(precision / (2 * mpmath.pi))) / 2)


def assert_matches(result, dense, x, y, weights, atol=1e-10):
    new = x[::-1] * 1.5 - x.mean(0) / 2 + 0.1
    np.testing.assert_allclose(
        equivalent_kernel(result, new, x)[:, weights > 0], dense.kernel(new, x)[:, weights > 0], 1e-8, atol
    )
    np.testing.assert_allclose(smoother_matrix(result, x, weights), dense.kernel(x, x) * weights, 1e-8, atol)
    left_out, (mean, sd) = leave_one_out(result, x, y, weights), dense.refits(y)
    np.testing.assert_allclose(left_out.mean, mean, 1e-8, atol)
    np.testing.assert_allclose(left_out.latent_std, sd, 1e-8, atol**0.5 * np.isinf(result.beta))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("columns", "options"), [pytest.param(TALL, {}, marks=pytest.mark.quick), (WIDE, {}), (WIDE, TEXTBOOK)]
)
def test_everything_matches_dense_algebra(columns, options):
    x, y = problem(columns)
    result, dense = fit(x, y, weights=WEIGHTS, alpha=0.7, beta=3.0, **options), Dense(x, WEIGHTS, 0.7, 3.0, **options)
    assert_matches(result, dense, x, y, WEIGHTS)
    np.testing.assert_allclose(equivalent_kernel(result, x + 1), dense.kernel(x + 1, x + 1), 1e-9, 1e-12)
    parts = evidence_parts(result)
    np.testing.assert_allclose([parts.best_fit, parts.log_occam_factor], dense.parts(y), 1e-11)
    assert parts.log_occam_factor - parts.intercept_term < 0
    left_out = leave_one_out(result, x, y, WEIGHTS)
    np.testing.assert_allclose(left_out.std**2, left_out.latent_std**2 + 1 / 3)


def test_a_basis_and_optimised_precisions():
    x = np.linspace(-1, 2, ROWS)
    y = np.sin(2 * x) + problem(TALL)[1] / 100
    result = fit(x, y, basis=jb.basis.polynomial(TALL), weights=WEIGHTS)
    features, matrix = result.basis(x), smoother_matrix(result, x, WEIGHTS)
    dense = Dense(features, WEIGHTS, result.alpha, result.beta)
    np.testing.assert_allclose(equivalent_kernel(result, x + 1, x), dense.kernel(result.basis(x + 1), features), 1e-9)
    np.testing.assert_allclose(leave_one_out(result, x, y, WEIGHTS).mean, dense.refits(y)[0], 1e-9)
    np.testing.assert_allclose(matrix @ y, result.predict(x).mean, 1e-10)
    np.testing.assert_allclose(matrix.sum(1), 1, 1e-13)
    assert np.trace(matrix) == pytest.approx(result.effective_parameters + 1)


@pytest.mark.parametrize("case", ["indicator", "outlier", "heavy", "wide"])
def test_leverage_near_one(case):
    x, y = problem(WIDE if case == "wide" else TALL)
    weights = ONES.copy()
    if case == "indicator":
        x[:, 2] = np.arange(ROWS) == 4
    elif case == "outlier":
        x[4, 2] = 1e6
    elif case == "heavy":
        weights[4] = 1e12
    result, dense = fit(x, y, weights=weights, alpha=1e-14, beta=10.0), Dense(x, weights, 1e-14, 10.0)
    assert 1 - dense.kernel(x, x)[4, 4] * weights[4] < 1e-10
    left_out = leave_one_out(result, x, y, weights)
    np.testing.assert_allclose([left_out.mean, left_out.latent_std], dense.refits(y), 1e-7)


def test_infinite_alpha_is_the_weighted_mean():
    x, noise = problem(TALL)[0], np.random.default_rng(5).normal(size=ROWS)
    full, root = np.c_[ONES, x], np.sqrt(WEIGHTS)
    y = 3 + noise - full @ np.linalg.lstsq(full * root[:, None], noise * root)[0]
    result = fit(x, y, weights=WEIGHTS)
    assert np.isinf(result.alpha)
    dense = Dense(x, WEIGHTS, 1e30, result.beta)
    assert_matches(result, dense, x, y, WEIGHTS)
    parts = evidence_parts(result)
    np.testing.assert_allclose([parts.best_fit, parts.log_occam_factor], dense.parts(y), 1e-11)
    with pytest.raises(DataError, match="not those that were fitted"):
        leave_one_out(result, x, 2 * y - np.average(y, weights=WEIGHTS), WEIGHTS)


@pytest.mark.slow
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("columns", [TALL, WIDE])
@pytest.mark.filterwarnings("ignore:The noise is not identified")
def test_infinite_beta_is_the_limit(columns, traced):
    x, _ = problem(columns)
    x[:, 2] = np.arange(ROWS) == 4
    y = x @ (np.cos(np.arange(columns)) if columns == TALL else x.std(0) ** -1 * leading_direction(x)) + 1
    with jax.enable_x64(True):
        result = (jax.jit(fit) if traced else fit)(x, y, weights=ONES)
    assert np.isinf(result.beta)
    # A traced wide fit holds only a root of S, with singular values down to √ε, so half the digits are the most.
    atol = np.finfo(float).eps ** 0.5 if traced and columns == WIDE else 1e-10
    assert_matches(result, Dense(x, ONES, result.alpha, 1e30), x, y, ONES, atol)
    parts = evidence_parts(result)
    assert (parts.best_fit, parts.log_occam_factor) == (np.inf, -np.inf)
    assert "no finite sum" in repr(parts)
    if columns == WIDE:
        with pytest.warns(FitWarning, match="kernel is infinite"):
            assert np.all(np.diag(equivalent_kernel(result, x + 1)) == np.inf)


def leading_direction(x):
    """Weights along which a wide design's evidence is highest with no noise."""
    return np.linalg.svd((x - x.mean(0)) / x.std(0))[2][0]


def test_a_constant_target_and_a_constant_column():
    x = problem(TALL)[0]
    x[:, 1] = 0.1
    with pytest.warns(FitWarning, match="not identified"):
        result = fit(x, 7 * ONES, weights=ONES)
    left_out = leave_one_out(result, x, 7 * ONES, ONES)
    np.testing.assert_allclose([left_out.mean, left_out.std], [7 * ONES, 0 * ONES], atol=1e-13)
    full = np.c_[ONES, x[:, ::2]]
    np.testing.assert_allclose(smoother_matrix(result, x, ONES), full @ np.linalg.pinv(full), atol=1e-12)


@pytest.mark.parametrize(("scale", "shift"), [(1e6, 0), (1e-6, 0), (1, 1e7)])
def test_units_and_origin_do_not_matter(scale, shift):
    x, y = problem(TALL)
    moved_x, moved_y = x / scale + shift, y * scale + shift
    one, other = fit(x, y, weights=WEIGHTS), fit(moved_x, moved_y, weights=WEIGHTS)
    np.testing.assert_allclose(smoother_matrix(other, moved_x, WEIGHTS), smoother_matrix(one, x, WEIGHTS), atol=1e-7)
    expected, found = leave_one_out(one, x, y, WEIGHTS), leave_one_out(other, moved_x, moved_y, WEIGHTS)
    np.testing.assert_allclose([(found.mean - shift) / scale, found.std / scale], [expected.mean, expected.std], 1e-6)
    first, second = evidence_parts(one), evidence_parts(other)
    assert second.log_occam_factor - second.intercept_term == pytest.approx(
        first.log_occam_factor - first.intercept_term
    )


def test_other_data_are_noticed():
    x, y = problem(TALL)
    result, nudge = fit(x, y, weights=WEIGHTS), 0.01 * (np.arange(ROWS) == 5)
    for data in [(x, y + nudge, WEIGHTS), (x, y[::-1], WEIGHTS), (x[:, ::-1], y, WEIGHTS), (x, y, ONES)]:
        with pytest.raises(DataError, match="not those that were fitted"):
            leave_one_out(result, *data)
    with pytest.raises(DataError, match="not those that were fitted"):
        smoother_matrix(result, x + nudge[:, None], WEIGHTS)
    with pytest.raises(DataError, match=r"y\[5\] is nan"):
        leave_one_out(result, x, np.where(nudge, np.nan, y), WEIGHTS)
    with pytest.raises(DataError, match="y has shape"):
        leave_one_out(result, x, y[:, None], WEIGHTS)
    with pytest.raises(DataError, match="3 input"):
        smoother_matrix(result, y)
    with pytest.raises(DataError, match=r"result of jb\.regression\.fit"):
        evidence_parts(result.predict(x))
    shuffled = leave_one_out(result, x[::-1], y[::-1], WEIGHTS[::-1])
    np.testing.assert_allclose(shuffled.mean[::-1], leave_one_out(result, x, y, WEIGHTS).mean)


def test_one_row_leaves_nothing_for_the_intercept():
    (x, y), weights = problem(TALL), 2.0 * (np.arange(ROWS) == 3)
    with pytest.raises(DataError, match="single row"):
        leave_one_out(fit(x, y, weights=weights, alpha=1.0, beta=1.0), x, y, weights)


@pytest.mark.slow
def test_a_bad_problem_spoils_no_other():
    x, y = problem(TALL)
    targets = np.stack([y, y + x[:, 0], np.where(np.arange(ROWS), y, np.nan)])
    with pytest.warns(FitWarning, match="Problems 2"):
        batch = fit(x, targets, weights=WEIGHTS)
    one = fit(x, y, weights=WEIGHTS)
    with pytest.warns(FitWarning, match="In problems 1, x, y"):
        left_out = leave_one_out(batch, x, targets + np.c_[[0, 1, 0]], WEIGHTS)
    pairs = [
        (left_out.mean, leave_one_out(one, x, y, WEIGHTS).mean),
        (equivalent_kernel(batch, x), equivalent_kernel(one, x)),
        (smoother_matrix(batch, x, WEIGHTS), smoother_matrix(one, x, WEIGHTS)),
        (evidence_parts(batch).best_fit, evidence_parts(one).best_fit),
    ]
    for found, expected in pairs:
        np.testing.assert_allclose(found[0], expected, 1e-7)
        assert np.isnan(found[2]).all()
    assert np.isnan(left_out.mean[1]).all()


def test_a_square_that_cannot_fit_is_refused():
    result, x = fit(*problem(TALL), weights=WEIGHTS), np.zeros((2_000_000, TALL))
    for function in (equivalent_kernel, smoother_matrix):
        with pytest.raises(MemoryLimitError, match="2,000,000"):
            function(result, x)


def everything(x, y, weights, **given):
    result = fit(x, y, weights=weights, **given)
    left_out, parts = leave_one_out(result, x, y, weights), evidence_parts(result)
    kernel, matrix = equivalent_kernel(result, x + 1, x), smoother_matrix(result, x, weights)
    return left_out.mean @ ONES, left_out.std @ ONES, parts.log_occam_factor, kernel[0, 1], matrix[0, 1]


@pytest.mark.slow
def test_derivatives_match_finite_differences():
    (x, y), (dx, dy) = problem(WIDE), problem(WIDE, 1)

    def along(step):
        return everything(x + step * dx, y + step * dy, WEIGHTS * (1 + step * dy), alpha=0.7 + step, beta=3 - step)

    with jax.enable_x64(True):
        found = np.array(jax.jit(jax.jacrev(lambda step: jnp.stack(along(step))))(0.0))
    np.testing.assert_allclose(found, np.subtract(along(1e-6), along(-1e-6)) / 2e-6, 1e-6)


@pytest.mark.slow
def test_single_precision_fits_are_recognised():
    x, y = problem(TALL)
    single, double = (fit(x, y, weights=WEIGHTS, alpha=0.7, beta=3.0, dtype=t) for t in (np.float32, np.float64))
    np.testing.assert_allclose(
        leave_one_out(single, x, y, WEIGHTS).mean, leave_one_out(double, x, y, WEIGHTS).mean, 1e-4
    )


@pytest.mark.slow
def test_compiles_once_and_lowers_for_cuda(no_compilation, lowers_for_cuda):
    everything(*problem(TALL), WEIGHTS, alpha=0.7, beta=3.0)
    with no_compilation():
        everything(*problem(TALL, 1), ONES, alpha=2.0, beta=1.0)
    lowers_for_cuda(lambda *data: everything(*data, alpha=0.7, beta=3.0), *problem(WIDE), WEIGHTS)
