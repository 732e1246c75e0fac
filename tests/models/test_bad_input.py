import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import jbayes as jb
from jbayes.errors import DataError, ModelError, PrecisionWarning

LINE = jb.Model(w=dist.Normal(0.0, 1.0).expand([2]), y=lambda w, X: dist.Normal(X @ w, 1.0))
X = np.ones((3, 2))


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        (dict(X=X, y=[0, np.nan, 1]), DataError, r"y\[1\] is nan.*Drop or fill"),
        (dict(X=X * np.inf, y=np.ones(3)), DataError, r"X\[0, 0\] is inf"),
        (dict(X=X, y=np.ones((3, 1))), DataError, r"y has shape \(3, 1\).*\(3,\)"),
        (dict(X=X, y=np.ones(4)), DataError, r"y has shape \(4,\)"),
        (dict(X=X, y=1.0), DataError, r"y has shape \(\)"),
        (dict(X=X, y=["a", "b", "c"]), DataError, "y must hold real numbers"),
        (dict(X=X.T, y=np.ones(2)), ModelError, r"function for y failed.*X: \(2, 3\)"),
        (dict(X=X, Y=np.ones(3)), ModelError, "no variable or input named 'Y'"),
        (dict(y=np.ones(3)), ModelError, r"y needs 'X'.*condition\(X=\.\.\.\)"),
    ],
)
def test_bad_data(values, error, message):
    with pytest.raises(error, match=message):
        LINE.condition(**values)


@pytest.mark.parametrize(
    ("law", "values", "message"),
    [
        (lambda p: dist.Gamma(1.0, p), dict(y=[1.0, -2.0]), r"y\[1\] is -2.0.*outside its support"),
        (lambda p: dist.Poisson(p), dict(y=[1, -2]), r"y\[1\] is -2.*outside its support"),
        (lambda p: dist.Poisson(p), dict(y=[1, 2.5]), r"y\[1\] is 2.5.*discrete"),
        (lambda p: dist.Bernoulli(p), dict(y=[2]), r"y\[0\] is 2"),
        (lambda p, n: dist.Binomial(n + 1, p), dict(n=[3, 3], y=[4, 5]), r"y\[1\] is 5"),
        (lambda p: dist.Dirichlet(p * jnp.ones(2)), dict(y=[[0.5, 0.5], [0.5, 0.6]]), r"y\[1\] is \[0.5 0.6\]"),
    ],
)
def test_data_outside_the_support(law, values, message):
    with pytest.raises(DataError, match=message):
        jb.Model(p=dist.Beta(1.0, 1.0), y=law).condition(**values)


def test_a_support_that_a_latent_variable_moves_is_not_an_error():
    target = jb.Model(top=dist.Exponential(1.0), y=lambda top: dist.Uniform(0.0, top)).condition(y=[5.0])
    assert target.log_density({"top": 4.0}) == -np.inf
    assert target.log_density({"top": 8.0}) == pytest.approx(-8 - np.log(8))


def test_ill_formed_models():
    with pytest.raises(ModelError, match=r"cycle: (a -> b -> a|b -> a -> b)"):
        jb.Model(a=lambda b: dist.Normal(b, 1.0), b=lambda a: dist.Normal(a, 1.0))
    with pytest.raises(ModelError, match=r"'sigam'.*Did you mean 'sigma'"):
        jb.Model(sigma=dist.HalfNormal(1.0), y=lambda sigam: dist.Normal(0.0, sigam)).condition(y=1.0)
    with pytest.raises(ModelError, match="a must be a NumPyro distribution"):
        jb.Model(a=1.0)
    with pytest.raises(ModelError, match="b is a derived quantity"):
        jb.Model(a=jb.flat(), b=lambda a: 2 * a).condition(b=1.0)
    with pytest.raises(ModelError, match="a must return a distribution or an array"):
        jb.Model(a=lambda: None).condition()


@pytest.mark.parametrize(
    ("values", "message"),
    [({}, "lacks w"), ({"w": np.ones((2, 1))}, r"w has shape \(2, 1\)"), ({"v": 1.0}, "'v', which is not a variable")],
)
def test_bad_values(values, message):
    with pytest.raises(DataError, match=message):
        LINE.condition(X=X, y=np.ones(3)).log_density(values)


def test_bad_log_densities():
    with pytest.raises(ModelError, match=r"scalar.*\(2,\)"):
        jb.from_log_density(lambda v: v["x"], {"x": np.ones(2)})
    with pytest.raises(DataError, match=r"x is -1.0.*outside its support"):
        jb.from_log_density(lambda v: v["x"], {"x": -1.0}, supports={"x": dist.constraints.positive})
    with pytest.raises(ModelError, match="supports names 'z'"):
        jb.from_log_density(lambda v: v["x"], {"x": 1.0}, supports={"z": dist.constraints.positive})


def test_a_float32_factor_is_warned_of():
    with pytest.warns(PrecisionWarning, match="x=lambda"):
        jb.Model(x=dist.MultivariateNormal(np.zeros(2), np.array([[1, 0.9], [0.9, 1]])))


def test_a_support_that_the_data_set_is_shown_and_checked_where_no_mask_hides_it():
    model = jb.Model(p=dist.Beta(1.0, 1.0), y=lambda p, n, seen: dist.Binomial(n, p).mask(seen))
    model.condition(n=np.array(3), seen=[True, False], y=[2, 5])
    with pytest.raises(DataError, match=r"y\[1\] is 5.*outside its support.*upper_bound=3"):
        model.condition(n=np.array(3), seen=[True, True], y=[2, 5])


def test_plain_data_are_checked_in_one_run_and_with_no_compilation(no_compilation):
    runs = []
    model = jb.Model(w=dist.Normal(0.0, 1.37), y=lambda w, x: runs.append(1) or dist.Poisson(jnp.exp(w * x)))
    LINE.condition(X=X, y=np.ones(3)).log_density({"w": np.ones(2)})
    with no_compilation():
        model.condition(x=[0.1, 0.2], y=[1, 2])
    assert len(runs) == 1


def test_a_parameter_may_be_fixed_before_the_inputs_come():
    model = jb.Model(a=dist.Normal(), w=dist.Normal(), y=lambda a, w, x: dist.Normal(a + w * x))
    held, rows = model.condition(w=0.5), np.array([[1.0, 2.0], [3.0, 4.0]])
    found = held.condition_each(x=rows, y=0.5 * rows).log_density({"a": np.zeros(2)})
    np.testing.assert_allclose(found, -2 * np.log(2 * np.pi) - 0.5**2 / 2)
    for use in (lambda: held.latent, lambda: held.condition_each(a=[0.0, 1.0]), lambda: held.condition(y=1.0)):
        with pytest.raises(ModelError, match="y needs 'x'"):
            use()
