import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbayes import basis
from jbayes.errors import DataError, MemoryLimitError, ModelError

X, NEW = np.random.default_rng(0).normal(size=(2, 12, 2)) * [1, 30]
WEIGHTS = np.array([2, 0, 1, 3, 0, 1, 1, 0, 2, 0, 1, 1])


def contrast(x, at):
    return jnp.tanh(at * (x[:, 0] > x[:, 1]))


def everything():
    """One of each family that learns. A new family is added here."""
    return (
        basis.polynomial(2)
        + basis.polynomial(3, orthogonal=True)
        + basis.gaussian(3).on(0) * basis.sigmoid(2).on(1)
        + basis.tanh(1)
        + basis.bspline(5)
        + basis.bspline(5, degree=1, knots="quantile")
        + basis.fourier(1)
        + basis.wavelet(2)
        + basis.wavelet(1, "db3").on(1)
    )


def with_the_rest():
    return everything() + basis.identity() + basis.from_function(contrast, at=1.0)


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "shift"), [(1e6, 0), (1e-6, 0), (1e200, 0), (1e-200, 0), (1, 1000)])
def test_units_and_origin_do_not_matter(scale, shift):
    moved = everything().learn(X * scale + shift)
    np.testing.assert_allclose(moved(NEW * scale + shift), everything().learn(X)(NEW), atol=1e-9)


def test_weights_repeat_rows_and_rows_of_weight_zero_have_no_effect():
    wild = np.where(WEIGHTS[:, None] > 0, X, 1e300)
    weighted, repeated = everything().learn(wild, WEIGHTS), everything().learn(np.repeat(X, WEIGHTS, axis=0))
    np.testing.assert_allclose(weighted(NEW), repeated(NEW), atol=1e-12)
    np.testing.assert_array_equal(weighted.outside(NEW), repeated.outside(NEW))


@pytest.mark.parametrize("value", [0.0, 0.1, -1e20])
def test_constant_inputs_give_constant_finite_features(value):
    constant = np.full_like(X, value)
    learned = everything().learn(constant)
    np.testing.assert_array_equal(learned(constant), np.tile(learned(constant)[0], (12, 1)))
    assert np.isfinite(learned(NEW)).all()


def test_outside_is_beyond_the_range_of_any_column_that_is_read():
    beyond = (X.min(0) > NEW) | (X.max(0) < NEW)
    assert 0 < beyond[:, 1].sum() < beyond.any(1).sum()
    np.testing.assert_array_equal(everything().learn(X).outside(NEW), beyond.any(1))
    np.testing.assert_array_equal(basis.identity().on(1).learn(X).outside(NEW), beyond[:, 1])
    assert not everything().learn(X).outside(X).any()


def test_sum_product_and_names():
    raw = basis.polynomial(2, center=0.0, scale=1.0)
    combined = (raw.on(0) + basis.identity().on(0)) * raw.on(1)
    a, b = X.T
    expected = {"a:b": a * b, "a:b^2": a * b**2, "a^2:b": a**2 * b, "a^2:b^2": (a * b) ** 2}
    expected |= {"a:b#2": a * b, "a:b^2#2": a * b**2}
    assert combined.names(["a", "b"]) == tuple(expected)
    np.testing.assert_allclose(combined(X), np.transpose(list(expected.values())))
    assert repr(combined).startswith("(polynomial(2, center=0, scale=1).on(0) + identity().on(0)) * poly")
    assert len(set(everything().names(["a", "b"]))) == everything().size(2) == everything()(X).shape[1]


def test_a_learned_basis_stays_as_it_is_and_can_be_pickled():
    learned = everything().learn(X)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(learned)).learn(NEW)(X), learned(X))
    mixed = (basis.polynomial(1).learn(X) + basis.polynomial(1)).learn(NEW)
    np.testing.assert_allclose([mixed.left.center, mixed.right.center], [X.mean(0), NEW.mean(0)])
    assert "bspline(5" in repr(learned)


@pytest.mark.quick
def test_batches_and_traces_equal_single_problems():
    batch = np.stack([X, 2 * X + 1, NEW])
    expected = [with_the_rest().learn(x, WEIGHTS)(NEW) for x in batch]
    learned = with_the_rest().learn(batch, WEIGHTS)
    assert learned.batch_shape == (3,)
    np.testing.assert_allclose(learned(NEW), expected, atol=1e-12)
    traced = jax.jit(jax.vmap(lambda spec, x: spec.learn(x, WEIGHTS)(NEW), (None, 0)))(with_the_rest(), batch)
    assert traced.dtype == np.float32
    np.testing.assert_allclose(traced, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_parameters_are_leaves_with_the_right_gradients():
    spec = basis.gaussian(centers=[-1.0, 1.0], width=0.7) + basis.fourier(2, period=3.0) + basis.bspline(knots=[0.1])
    learned = (spec + basis.polynomial(2, orthogonal=True)).learn(X[:, 0])
    rng = np.random.default_rng(1)
    direction, mix = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), learned), rng.normal(size=(12, 13))

    def score(candidate):
        return (mix * candidate(NEW[:, 0])).sum()

    with jax.enable_x64(True):
        gradient = jax.jit(jax.grad(score))(learned)
    slope = sum(np.vdot(*pair) for pair in zip(jax.tree.leaves(gradient), jax.tree.leaves(direction), strict=True))
    up, down = (score(jax.tree.map(lambda p, d, h=h: p + h * d, learned, direction)) for h in (1e-6, -1e-6))
    assert slope == pytest.approx((up - down) / 2e-6, rel=1e-6)
    with pytest.raises(dataclasses.FrozenInstanceError):
        learned.left = None


@pytest.mark.slow
def test_compiles_once_and_for_cuda(no_compilation, lowers_for_cuda):
    def use(x):
        learned = with_the_rest().learn(x)
        return learned(x), learned.outside(x)

    use(X)
    with no_compilation():
        use(NEW)
    lowers_for_cuda(use, X)
    assert jax.tree.structure(basis.gaussian(3, width=1)) == jax.tree.structure(basis.gaussian(3, width=2.5))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: basis.polynomial(20)(np.ones((2, 50))), ModelError, "about 1e17 columns"),
        (lambda: (basis.bspline(400) * basis.bspline(400)).names(["x"]), ModelError, "160,000 columns"),
        (lambda: basis.gaussian(100_000)(np.zeros(10**6)), MemoryLimitError, "design matrix"),
        (lambda: basis.polynomial(2.5), DataError, "degree must be an integer"),
        (lambda: basis.polynomial(2, scale=0), DataError, "scale is 0"),
        (lambda: basis.polynomial(2, center=[1, 2, 3])(X), DataError, "center has 3 values"),
        (lambda: basis.polynomial(2, center=0, scale=1)([1, 1e200]), DataError, r"\[1, 1\] is inf"),
        (lambda: basis.gaussian(), DataError, "either a count or centers"),
        (lambda: basis.gaussian(0), DataError, "at least 1"),
        (lambda: basis.gaussian(3, bounds=(1, 1)), DataError, "low must be below high"),
        (lambda: basis.gaussian(centers=np.ones((4, 3)))(X), DataError, "centers has 3 column"),
        (lambda: basis.bspline(3), DataError, "at least 4"),
        (lambda: basis.bspline(knots=[2, 1]), DataError, "increasing"),
        (lambda: basis.bspline(knots=[2], bounds=(0, 1)), DataError, "within bounds"),
        (lambda: basis.fourier(2, period=-1), DataError, "period is -1"),
        (lambda: basis.wavelet(3, "sym4"), DataError, "family must be"),
        (lambda: basis.wavelet(40), DataError, "levels must be at most"),
        (lambda: basis.identity()([1, np.nan]), DataError, r"x\[1\] is nan"),
        (lambda: basis.identity().learn([]), DataError, "no rows"),
        (lambda: basis.identity().learn([1, 2], [0, 0]), DataError, "sum of weights"),
        (lambda: basis.identity().learn([1, 2], [1]), DataError, "one per row"),
        (lambda: basis.identity().on(2)(X), DataError, "reads column 2"),
        (lambda: everything().learn(X)(X[:, 0]), DataError, "learned from 2 input"),
        (lambda: basis.from_function(np.sin)(X), ModelError, "jax.numpy"),
        (lambda: basis.from_function(lambda x: x.T)(X), ModelError, "one row of features"),
        (lambda: basis.from_function(jnp.sin, names=["a"])(X), ModelError, "names has 1"),
        (lambda: basis.identity() + 1, TypeError, "unsupported"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
