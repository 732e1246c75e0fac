"""One NumPy array serves the user's float32 and jbayes's float64, in either order and by any route."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import jbayes as jb
from jbayes._core.conversions import fresh_leaves, on_fresh_views
from jbayes.errors import ModelError

pytestmark = pytest.mark.quick

Y = np.array([0.9, 1.5, 2.2])
EXACT = stats.norm.logpdf(0.3) + stats.norm(0.3 * np.array([1.1, 2.2, 3.3])).logpdf(Y).sum()


def held_in_float32(array):
    """The user's own program, which keeps JAX's conversion of the array alive."""
    program = jax.jit(lambda slope: slope * array)
    result = program(1)
    assert result.dtype.itemsize == 4
    np.testing.assert_allclose(result, array, rtol=1e-6)
    return program


def target_of(times_x):
    return jb.Model(m=dist.Normal(0.0, 1.0), y=lambda m: dist.Normal(times_x(m), 1.0)).condition(y=Y)


@dataclasses.dataclass(frozen=True)
class Holder:
    x: np.ndarray

    def times(self, m):
        return m * self.x


def by_module(x):
    module = types.ModuleType("data")
    module.x = x
    return lambda m: m * module.x


def by_container(x):
    table = {"columns": [x]}
    return lambda m: m * jnp.asarray(table["columns"][0])


ROUTES = {
    "closure": lambda x: lambda m: m * x,
    "global": lambda x: eval("lambda m: m * x", {"x": x}),
    "default": lambda x: lambda m, x=x: m * x,
    "partial": lambda x: functools.partial(jnp.multiply, x),
    "container": by_container,
    "method": lambda x: Holder(x).times,
    "module": by_module,
    "jitted helper": lambda x: jax.jit(lambda m: m * x),
    "scan": lambda x: lambda m: jax.lax.scan(lambda c, _: (c * x, None), jnp.full(3, m), length=1)[0],
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("ours_first", [False, True])
def test_an_array_that_a_model_reads(route, ours_first):
    x = np.array([1.1, 2.2, 3.3])
    kept = [] if ours_first else [held_in_float32(x)]
    target = target_of(ROUTES[route](x))
    assert target.log_density({"m": 0.3}) == pytest.approx(EXACT, rel=1e-14)
    with jax.enable_x64():
        kept.append(jax.make_jaxpr(target.log_density)({"m": 0.3}))
    kept.append(held_in_float32(x))
    assert jax.jit(target.log_density)({"m": 0.3}) == pytest.approx(EXACT, rel=1e-6)


def test_every_way_of_writing_a_model():
    x, order = np.array([3.3, 1.1, 2.2]), np.array([1, 2, 0])
    kept = [held_in_float32(array) for array in (x, order, Y)]

    def model():
        numpyro.sample("y", dist.Normal((numpyro.sample("m", dist.Normal()) * x)[order], 1.0), obs=Y)

    def density(values):
        return dist.Normal().log_prob(values["m"]) + dist.Normal((values["m"] * x)[order]).log_prob(Y).sum()

    scoped = numpyro.handlers.mask(model, True)
    for target in jb.from_numpyro(model), jb.from_numpyro(scoped), jb.from_log_density(density, {"m": 0.0}):
        assert target.log_density({"m": 0.3}) == pytest.approx(EXACT, rel=1e-14)
    assert kept


def test_arguments_results_and_a_targets_own_data():
    x = np.array([1.1, 2.2, 3.3])
    target = jb.Model(m=dist.Normal(0.0, 1.0), y=lambda m, x: dist.Normal(m * x, 1.0)).condition(x=x, y=Y)
    kept = [held_in_float32(array) for array in (x, target.observations["y"], target.data["x"])]
    kept.append(jax.make_jaxpr(target.log_density)({"m": 0.3}))
    kept.append(jax.make_jaxpr(numpyro.handlers.seed(target.to_numpyro(), 0))())
    assert target.log_density({"m": 0.3}) == pytest.approx(EXACT, rel=1e-14)
    fit = jb.regression.least_squares(x, Y)
    kept.append(held_in_float32(fit.coef))
    np.testing.assert_allclose(fit.predict(x), np.polyval(np.polyfit(x, Y, 1), x), rtol=1e-13)


def test_a_column_of_a_data_frame():
    frame = pd.DataFrame({"x": [1.1, 2.2, 3.3]})
    series = frame["x"]
    kept = held_in_float32(frame["x"].values), held_in_float32(series.values)
    for times_x in (lambda m: m * frame["x"].values), (lambda m: m * series.values):
        assert target_of(times_x).log_density({"m": 0.3}) == pytest.approx(EXACT, rel=1e-14)
    assert kept


def test_a_basis_of_a_function():
    knots = np.array([1.1, 2.2])
    kept = held_in_float32(knots)
    found = jb.basis.from_function(lambda x: x * knots)(np.array([1.0, 3.0]))
    np.testing.assert_allclose(found, np.outer([1.0, 3.0], knots), rtol=1e-15)
    assert kept


@pytest.mark.parametrize("use", [lambda m, x: m * x, lambda m, x: m * jnp.asarray(x), jax.lax.mul])
def test_an_array_that_cannot_be_found_is_an_error_and_no_wrong_number(use):
    class Data:
        x = np.array([1.1, 2.2, 3.3])

    kept = held_in_float32(Data.x)
    with pytest.raises(ModelError, match="remembers that array in float32"):
        target_of(lambda m: use(m, Data.x))
    with pytest.raises(ModelError, match="float32"):
        jb.from_numpyro(lambda: numpyro.sample("y", dist.Normal(use(numpyro.sample("m", dist.Normal()), Data.x))))
    assert target_of(lambda m: use(m, Data.x.copy())).log_density({"m": 0.3}) == pytest.approx(EXACT, rel=1e-14)
    assert kept


def test_such_an_array_serves_one_precision():
    class Data:
        x, single = np.array([1.1, 2.2, 3.3]), np.ones(3, np.float32)

    kept = held_in_float32(np.ones(3)), held_in_float32(Data.single)
    target = target_of(lambda m: m * Data.x * Data.single)
    assert target.log_density({"m": 0.3}) == pytest.approx(EXACT, rel=1e-14)
    with pytest.raises(ModelError, match="remembers that array in float64"):
        jax.jit(target.log_density)({"m": 0.3})
    assert kept


def test_nothing_of_the_users_is_changed_or_copied_in_vain():
    x, calls = np.ones(2), []
    table = {"x": x}

    def plain():
        return calls

    def reading(depth=0):
        calls.append(1)
        return reading(depth - 1) if depth else table["x"]

    assert on_fresh_views(plain) is plain
    found = on_fresh_views(reading)()
    assert found is not x
    assert found.base is x
    assert table["x"] is x
    assert calls == [1]


def test_a_dict_keeps_its_order_and_keys_of_any_type():
    given = {"b": np.ones(2), ("a", "c"): {1: np.ones(2), "z": None}}
    assert fresh_leaves(given, always=False) is given
    found = fresh_leaves(given)
    assert list(found) == list(given)
    assert found["a", "c"][1].base is given["a", "c"][1]
