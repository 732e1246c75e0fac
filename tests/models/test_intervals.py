"""What is computed in parts, to bound its memory, is what the whole draws give."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import jbayes as jb
from jbayes.errors import DataError, MemoryLimitError, ThinningWarning
from jbayes.sampling import _draws

KEY = jax.random.key(0)
X = np.linspace(-1, 1, 37)
MODEL = jb.Model(
    w=dist.Normal(),
    twice=lambda w: 2 * w,
    mean=lambda w, x: 1e9 + jnp.cumsum(w * x),
    y=lambda w, x: dist.Poisson(jnp.exp(w * x)),
)
TARGET = MODEL.condition(x=X, y=np.ones(37, int))


@pytest.fixture(scope="module")
def draws():
    return jb.sample(KEY, TARGET, num_chains=7, num_draws=143)


@pytest.mark.slow
@pytest.mark.parametrize(("level", "max_memory"), [(0.9, None), (0.9, 31_000), (0.01, 400_000), (0.9999, 8000)])
def test_intervals_are_those_of_the_predictive_draws(draws, level, max_memory):
    tables = TARGET.predict_intervals(KEY, draws, level=level, max_memory=max_memory)
    whole = TARGET.predict(KEY, draws)
    assert tables.keys() == whole.keys()
    for name, table in tables.items():
        x = whole[name].reshape(1001, -1)
        tail = 100 * (1 - level) / 2
        ends = (
            np.percentile(x, tail + 1e-10, 0, method="lower"),
            np.percentile(x, 100 - tail - 1e-10, 0, method="higher"),
        )
        np.testing.assert_allclose(table[["lower", "upper"]].T, ends, rtol=1e-14)
        np.testing.assert_allclose(table["mean"], x.mean(0), rtol=1e-12)
        np.testing.assert_allclose(table["sd"], x.std(0, ddof=1), rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_angles_and_undefined_draws():
    model = jb.Model(m=dist.Normal(), root=lambda m: jnp.sqrt(m), y=lambda m: dist.VonMises(jnp.full((2, 3), 3.1), 9.0))
    tables = model.condition(y=np.zeros((2, 3))).predict_intervals(KEY, {"m": np.linspace(-0.01, 1, 4000)})
    assert tables["root"].isna().all(axis=None)
    row = tables["y"].loc[1, 2]
    ends = stats.vonmises(9.0).interval(0.95)
    np.testing.assert_allclose(
        np.exp(1j * row[["mean", "lower", "upper"]]), np.exp(1j * (3.1 + np.r_[0, ends])), atol=0.06
    )
    assert row["lower"] < row["mean"] < row["upper"]


@pytest.mark.slow
@pytest.mark.optimized
def test_the_draws_in_hand_keep_to_the_budget():
    target = jb.Model(m=dist.Normal(), y=lambda m: dist.Uniform(m, m + 1)).condition(y=np.full(5000, 0.5))
    values, budget = {"m": np.zeros(2000)}, 12e6
    target.predict_intervals(KEY, values, max_memory=budget)
    tracemalloc.start()
    table = target.predict_intervals(KEY, values, max_memory=budget)["y"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # All the draws would take 80 MB.
    assert peak < 1.1 * budget
    assert abs(table["upper"].mean() - 0.975) < 1e-3


def test_tables_line_up_with_the_frames_rows(no_compilation):
    model = jb.Model(
        w=dist.Normal().expand([3]), twice=lambda w: 2 * w, m=lambda w, x, z: w[0] * x + z, y=lambda m: dist.Normal(m)
    )
    old = pd.DataFrame({"x": [1.0, 2.0, 3.0], "z": 0.0, "y": 1.0}, [2, 0, 1])
    target, values, new = model.condition(**old), {"w": np.ones((9, 3))}, old[::-1].set_axis(list("abc"))

    def indexes(target, **inputs):
        tables = target.predict_intervals(KEY, values, **inputs)
        return [list(tables[name].index) for name in ("twice", "m", "y")]

    plain = [0, 1, 2]
    assert indexes(target) == indexes(target, z=np.ones(3)) == [plain, [2, 0, 1], [2, 0, 1]]
    with no_compilation():
        assert indexes(target, x=new.x, z=new.z) == indexes(model.condition(**new)) == [plain, [*"abc"], [*"abc"]]
    assert indexes(target, x=new.x) == indexes(target, x=np.ones(3), z=np.ones(3)) == [plain] * 3
    same = jax.jit(lambda target: target)
    assert indexes([same(target), same(model.condition(**(new + 1)))][1]) == [plain] * 3


def test_a_numpyro_models_tables_have_its_frames_index():
    def model(frame, y=None):
        mean = numpyro.deterministic("mean", numpyro.sample("w", dist.Normal()) * frame["x"].values)
        numpyro.sample("y", dist.Normal(mean), obs=y)

    frame = pd.DataFrame({"x": [1.0, 2.0, 3.0], "y": 1.0}, pd.date_range("2020-01-01", periods=3))
    target = jb.from_numpyro(model, frame[["x"]], frame.y)
    for rows, inputs in [(frame, {}), (frame[::-2], {"frame": frame[["x"]][::-2], "y": None})]:
        tables = target.predict_intervals(KEY, {"w": np.ones(9)}, **inputs)
        pd.testing.assert_series_equal(tables["mean"]["mean"], rows.x, check_names=False, check_freq=False)
        assert tables["y"].index.equals(rows.index)


def test_bad_requests():
    values = {"w": np.zeros(1000)}
    with pytest.raises(DataError, match="strictly between 0 and 1"):
        TARGET.predict_intervals(KEY, values, level=95)
    with pytest.raises(DataError, match="Did you mean 'mean'"):
        TARGET.predict_intervals(KEY, values, "means")
    with pytest.raises(MemoryLimitError, match="in bytes"):
        TARGET.predict_intervals(KEY, values, max_memory=2)
    with pytest.raises(MemoryLimitError, match="use predict_intervals"):
        TARGET.predict(KEY, {"w": np.zeros(10**6)}, x=np.zeros(10**6))


@pytest.mark.slow
def test_a_large_derived_quantity_is_summarised_in_blocks(draws, monkeypatch):
    whole = jb.diagnostics.summary({"mean": draws["mean"]})
    monkeypatch.setattr(_draws, "_BLOCK", 10_010)
    monkeypatch.setattr(jb.Target, "derived", None)
    np.testing.assert_allclose(draws.summary("mean"), whole, rtol=1e-9)


@pytest.mark.quick
@pytest.mark.slow
def test_arviz_gets_thinned_draws_of_what_is_too_large(draws):
    with pytest.warns(ThinningWarning, match="The group derived has mean, .* for 36 of each chain's 143 draws"):
        data = draws.to_arviz(max_size=10_000)
    np.testing.assert_array_equal(data["posterior"]["twice"], 2 * draws["w"])
    kept = draws["w"][:, data["derived"]["draw"]]
    np.testing.assert_allclose(data["derived"]["mean"], 1e9 + kept[..., None] * np.cumsum(X), rtol=1e-14)
    kept = draws["w"][:, data["log_likelihood"]["draw"]]
    np.testing.assert_allclose(data["log_likelihood"]["y"], stats.poisson.logpmf(1, np.exp(kept[..., None] * X)))
    assert max(data["derived"]["mean"].size, data["posterior_predictive"]["y"].size) <= 10_000
    assert draws.to_arviz()["posterior"]["mean"].shape == (7, 143, 37)
