"""Text and categorical inputs."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import jbayes as jb
from jbayes.errors import DataError, ModelError

KEY = jax.random.key(0)
TREES, Y = ["oak", "ash", "oak", "elm", "ash"], np.array([9.0, -9.0, 11.0, 0.0, -11.0])
MODEL = jb.Model(
    z=lambda num_tree: dist.Normal().expand([num_tree]),
    other=dist.Normal().expand([3]),
    effect=lambda z: 10 * z,
    y=lambda effect, tree: dist.Normal(effect[tree], 1.0),
)
TARGET = MODEL.condition(tree=TREES, y=Y)
# Of ash, elm and oak.
PRECISIONS = 0.01 + np.array([2, 1, 2])
MEANS = np.array([-20, 0, 20]) / PRECISIONS


@pytest.fixture(scope="module")
def draws():
    return jb.sample(KEY, TARGET)


@pytest.mark.parametrize(
    ("column", "labels"),
    [
        (np.array(TREES), ("ash", "elm", "oak")),
        (pd.Series(TREES), ("ash", "elm", "oak")),
        (pd.Series(TREES, dtype=object), ("ash", "elm", "oak")),
        (pl.Series(TREES), ("ash", "elm", "oak")),
        (pl.Series(TREES, dtype=pl.Categorical), ("ash", "elm", "oak")),
        (pl.Series(TREES, dtype=pl.Enum(["oak", "elm", "ash"])), ("oak", "elm", "ash")),
        (pd.Series(pd.Categorical(TREES, ["oak", "yew", "elm", "ash"])), ("oak", "yew", "elm", "ash")),
        (pd.Categorical([308, 10**17 + 1, 308, 10**17, 10**17 + 1]), (308, 10**17, 10**17 + 1)),
    ],
)
def test_a_column_becomes_codes_of_its_labels(column, labels):
    target = MODEL.condition(tree=column, y=Y)
    assert target.coords == {"tree": labels}
    z = dict(zip(labels, np.linspace(-1, 1, len(labels)), strict=True))
    found = target.log_likelihood({"z": np.array([*z.values()]), "other": np.zeros(3)})["y"]
    np.testing.assert_allclose(found, stats.norm.logpdf(Y, [10 * z[label] for label in column]))


@pytest.mark.parametrize(
    ("mean", "dims"),
    [
        (lambda b, g, h: b[g, h], ("g", "h")),
        (lambda b, g: b[:, g].sum(0), (None, "g")),
        (lambda b, g: (b @ jnp.tril(jnp.ones((3, 3))))[g][:, 0], ("g", None)),
        (lambda b, g: jnp.take(jnp.cumsum(b, 0).T[1], g), ("g", None)),
        (lambda b, g: jax.lax.map(lambda k: b[0, k], g), (None, "g")),
        (lambda b, g: jax.vmap(lambda k: b[k] @ b[0])(g), ("g", None)),
        (lambda b, g: b[::-1][g, 0], None),
    ],
)
def test_an_axis_is_labelled_by_what_indexes_it_and_not_by_its_size(mean, dims):
    model = jb.Model(b=dist.Normal().expand([3, 3]), mean=mean, y=lambda mean, g, h: dist.Normal(mean, 1.0))
    assert model.condition(g=TREES, h=list("xyzzy"), y=Y).dims == ({"b": dims} if dims else {})


@pytest.mark.quick
@pytest.mark.slow
def test_labels_are_in_summaries_and_arviz_and_survive_saving(draws, tmp_path):
    assert draws.dims == {"z": ("tree",), "effect": ("tree",)}
    jb.save(tmp_path / "draws", draws)
    for own in (draws, jb.load(tmp_path / "draws"), jb.load(tmp_path / "draws", target=TARGET)):
        table = own.summary("effect", "other")
        assert list(table.index) == ["effect[ash]", "effect[elm]", "effect[oak]", "other[0]", "other[1]", "other[2]"]
        assert np.all(np.abs(table["mean"][:3] - MEANS) < 4 * table["mcse_mean"][:3])
        np.testing.assert_array_equal(own.to_arviz()["posterior"]["z"].sel(tree="oak"), draws["z"][..., 2])
    assert pickle.loads(pickle.dumps(TARGET.constants)) == TARGET.constants


@pytest.mark.slow
def test_prediction_goes_by_label(draws, assert_moments):
    # On its own, this column would have other codes.
    found = TARGET.predict(KEY, draws, tree=pd.Categorical(["oak", "elm"], ["oak", "yew", "elm"]))["y"]
    assert_moments(found, MEANS[[2, 1]], np.sqrt(1 + 1 / PRECISIONS[[2, 1]]))
    new = dict(tree=["alder", "oak", "alder"], lengthen="z")
    assert_moments(TARGET.predict(KEY, draws, **new)["y"], [0, MEANS[2], 0], np.sqrt([101, 1 + 1 / 2.01, 101]))
    tables = TARGET.predict_intervals(KEY, draws, **new)
    assert list(tables["effect"].index) == ["ash", "elm", "oak", "alder"]
    assert tables["effect"].loc["oak", "mean"] == pytest.approx(draws["effect"][..., 2].mean())
    assert list(tables["y"]["tree"]) == new["tree"]


@pytest.mark.slow
def test_held_out_rows_must_have_the_labels_of_the_draws(draws):
    other = MODEL.condition(tree=["elm", "oak", "yew"], y=Y[:3])
    for call in (other.log_likelihood, other.log_density, other.derived, lambda draws: other.predict(KEY, draws)):
        with pytest.raises(DataError, match="other labels along tree"):
            call(draws)
    held_out = MODEL.condition(tree=pd.Categorical(["oak"], draws.coords["tree"]), y=[1.0])
    np.testing.assert_allclose(held_out.log_likelihood(draws)["y"], stats.norm.logpdf(1, draws["effect"][..., 2:]))


def test_inputs_that_index_one_axis_share_their_labels():
    model = jb.Model(
        skill=lambda num_home: dist.Normal().expand([num_home]),
        lead=lambda skill, home, away: skill[home] - skill[away],
        y=lambda lead: dist.Normal(lead, 1.0),
    )
    home, away, skill = ["b", "d"], ["a", "b"], {"skill": np.array([1.0, 10.0, 100.0])}
    for given in (model.condition(home=home, away=away), model.condition(home=home).condition(away=away)):
        target = given.condition(y=Y[:2])
        assert target.coords == dict.fromkeys(["away", "home"], ("a", "b", "d"))
        np.testing.assert_array_equal(target.derived(skill)["lead"], [9, 90])
    found = target.predict(KEY, skill, home=["c", "a"], away=["e", "c"], lengthen="skill")
    c, e = found["skill"][3:]
    np.testing.assert_allclose(found["lead"], [c - e, 1 - c])


@pytest.mark.slow
def test_a_batch_has_the_labels_of_its_whole_table():
    batch = MODEL.condition_each([0, 0, 1, 1, 1], tree=pd.Series(TREES), y=Y)
    values = {"z": np.array([[1.0, 2.0, 3.0]] * 2), "other": np.zeros((2, 3))}
    np.testing.assert_allclose(batch.log_likelihood(values)["y"][1], stats.norm.logpdf(Y[2:], [30, 20, 10]))
    assert batch[0].coords == TARGET.coords
    assert np.all(np.abs(batch.predict(KEY, values, tree=["oak", "elm"])["y"] - [30, 20]) < 5)


VALUES = {"z": np.zeros(3), "other": np.zeros(3)}
SIZED = jb.Model(z=dist.Normal().expand([3]), y=lambda z, tree: dist.Normal(z[tree], 1.0))
SLOPE = jb.Model(b=dist.Normal(), y=lambda b, dose: dist.Normal(b * dose, 1.0))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: TARGET.predict(KEY, VALUES, tree=["oaks"]), DataError, r"Did you mean 'oak'.*lengthen=\['z'\]"),
        (lambda: TARGET.predict(KEY, VALUES, tree=[0, 1], lengthen="z"), DataError, "held labels such as 'ash'"),
        (lambda: TARGET.condition(tree=[0] * 5).predict(KEY, VALUES, tree=TREES), DataError, "held numbers in the fit"),
        (lambda: MODEL.condition(tree=[None, *TREES[1:]], y=Y), DataError, r"tree\[0\] has no label"),
        (lambda: SLOPE.condition(dose=pd.Categorical([1, 2, 4, 8, 8]), y=Y), DataError, "computes with it as with"),
        (
            lambda: SIZED.condition(tree=TREES, y=Y).predict(KEY, {"z": np.zeros(3)}, tree=["yew"], lengthen="z"),
            ModelError,
            "an argument named num_tree",
        ),
    ],
)
def test_bad_labels(call, error, message):
    with pytest.raises(error, match=message):
        call()
