"""An index that is out of range is an error, unless the model says what is to happen or never uses the entry."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from numpyro.contrib.control_flow import scan
from scipy import stats

import jbayes as jb
from jbayes.errors import DataError, FitWarning, ModelError

KEY = jax.random.key(0)
G, Y, A = np.array([0, 1, 2, 0, 1, 2]), np.array([0.1, 1.2, 2.1, -0.2, 0.9, 1.8]), np.array([0.3, 1.0, 1.7])
PRIOR = stats.norm.logpdf(A).sum()


def model_of(mean):
    return jb.Model(a=dist.Normal(0.0, 1.0).expand([3]), y=lambda a, g: dist.Normal(mean(a, g), 1.0))


EFFECTS = model_of(lambda a, g: a[g])


def effects(g, y=None):
    a = numpyro.sample("a", dist.Normal(0.0, 1.0).expand([3]))
    numpyro.sample("y", dist.Normal(a[g], 1.0), obs=y)


def counted(g, y=None):
    a = numpyro.sample("a", dist.Normal(0.0, 1.0).expand([len(np.unique(g))]))
    numpyro.sample("y", dist.Normal(a[g], 1.0), obs=y)


def stepwise(g, y=None):
    a = numpyro.sample("a", dist.Normal(0.0, 1.0).expand([3]))
    scan(lambda _, row: (None, numpyro.sample("y", dist.Normal(a[row[0]], 1.0), obs=row[1])), None, (g, y))


def density(values, g, y):
    return dist.Normal().log_prob(values["a"]).sum() + dist.Normal(values["a"][g]).log_prob(y).sum()


@pytest.mark.parametrize(
    "make",
    [
        lambda g: EFFECTS.condition(g=g, y=Y),
        lambda g: jb.from_numpyro(effects, g, Y),
        lambda g: jb.from_numpyro(counted, g, Y),
        pytest.param(lambda g: jb.from_numpyro(stepwise, g, Y), marks=pytest.mark.slow),
        lambda g: jb.from_log_density(density, {"a": np.zeros(3)}, data={"g": g, "y": Y}),
    ],
)
def test_codes_that_start_at_one(make):
    with pytest.raises(DataError, match=r"g\[2\] is 3, .* size 3 at line \d+ of test_indices.* start at 1"):
        make(G + 1)
    assert make(G).log_density({"a": A}) == pytest.approx(PRIOR + stats.norm(A[G]).logpdf(Y).sum(), rel=1e-12)


def pick(a, g):
    return a[g]


@pytest.mark.quick
@pytest.mark.parametrize(
    "mean",
    [
        lambda a, g: jnp.take(a, g),
        lambda a, g: jnp.take_along_axis(a, g, 0),
        lambda a, g: jax.jit(pick)(a, g),
        lambda a, g: jax.vmap(pick, (None, 0))(a, g),
        lambda a, g: a[g[2]],
        lambda a, g: jnp.outer(jnp.ones(5), a)[g % 2 + 3, g],
        lambda a, g: jnp.zeros(3).at[g].add(jnp.tile(a, 2)).sum(),
        lambda a, g: jax.ops.segment_sum(jnp.tile(a, 2), g, 3).sum(),
        lambda a, g: lax.scan(lambda total, code: (total + a[code], total), 0.0, g)[0],
        lambda a, g: lax.fori_loop(0, g[1] + 4, lambda row, total: total + a[g[row]], 0.0),
        lambda a, g: lax.cond(a[0] > 0, lambda: a[g], lambda: jnp.zeros(6)),
        lambda a, g: a[0] + jnp.array([1, 1, 1])[g],
    ],
)
def test_every_way_to_index(mean):
    model = model_of(mean)
    model.condition(g=G, y=Y)
    with pytest.raises(DataError, match=r"g\[2\] is 3, .* size 3"):
        model.condition(g=G + 1, y=Y)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("mean", "codes", "expected"),
    [
        (pick, G - 3, A[G]),
        (lambda a, g: a.at[g].get(mode="clip"), G + 1, A[np.minimum(G + 1, 2)]),
        (lambda a, g: jnp.take(a, g, mode="wrap"), G + 3, A[G]),
        (lambda a, g: jnp.take(a, g, fill_value=0.0), G + 1, np.append(A, 0)[G + 1]),
        (lambda a, g: jnp.zeros(3).at[g].add(a[0], mode="drop").sum(), G + 1, 4 * A[0]),
        (lambda a, g: jax.ops.segment_sum(jnp.tile(a, 2), g, 3).sum(), G - 1, 2 * A[1:].sum()),
        (lambda a, g: jnp.where(g < 3, a[g], 0.0), G + 1, np.append(A, 0)[G + 1]),
        (lambda a, g: (g < 3) * a[g], G + 1, np.append(A, 0)[G + 1]),
        (lambda a, g: jnp.interp(g, jnp.arange(3.0), a), 5 * G, np.interp(5 * G, range(3), A)),
        (lambda a, g: jnp.repeat(a, g[:3], total_repeat_length=3).sum(), G[::-1], 2 * A[0] + A[1]),
    ],
)
def test_what_keeps_its_meaning(mean, codes, expected):
    found = model_of(mean).condition(g=codes, y=Y).log_density({"a": A})
    assert found == pytest.approx(PRIOR + stats.norm(expected).logpdf(Y).sum(), rel=1e-12)


def test_a_mode_counts_though_the_jaxpr_is_the_same():
    model_of(lambda a, g: a.at[g].add(1.0, mode="drop").sum()).condition(g=G + 1, y=Y)
    with pytest.raises(DataError, match="out of range"):
        model_of(lambda a, g: a.at[g].add(1.0).sum()).condition(g=G + 1, y=Y)


def test_indices_that_are_not_an_input():
    with pytest.raises(DataError, match=r"g\[0\] is -4, .* size 3"):
        EFFECTS.condition(g=G - 4, y=Y)
    with pytest.raises(DataError, match=r"computed from g is 4, .* size 3"):
        model_of(lambda a, g: a[2 * g]).condition(g=G, y=Y)
    for mean in (lambda a, g: a[G + 1], lambda a, g: a[3]):
        with pytest.raises(ModelError, match=r"the model computes is 3, .* size 3"):
            model_of(mean).condition(g=G, y=Y)
    with pytest.raises(DataError, match="g is 3"):
        jb.Model(a=dist.Normal(0.0, 1.0).expand([3]), shown=lambda a, g: a[g]).condition(g=np.array(3))


FROM_ONE = G + 1


def test_the_entry_that_is_named():
    with pytest.raises(DataError, match=r"FROM_ONE\[2\] is 3, .* start at 1"):
        jb.Model(a=dist.Normal(0.0, 1.0).expand([3]), y=lambda a: dist.Normal(a[FROM_ONE], 1.0)).condition(y=Y)
    with pytest.raises(DataError, match="computed from g is 3"):
        model_of(lambda a, g: a[g - 1]).condition(g=G + 2, y=Y)
    nested = jb.Model(a=dist.Normal(0.0, 1.0).expand([3]), y=lambda a, state, city: dist.Normal(a[state[city]], 1.0))
    with pytest.raises(DataError, match=r"state\[1\] is 3"):
        nested.condition(state=[0, 3, 1, 2], city=[3, 1], y=Y[:2])


def test_a_latent_index():
    def mixture(label):
        return jb.Model(z=label, y=lambda z: dist.Normal(jnp.asarray(A)[z], 1.0)).condition(y=0.4)

    mixture(dist.Categorical(np.full(3, 1 / 3)))
    with pytest.raises(ModelError, match=r"latent variable z can be 3, .* size 3"):
        mixture(dist.Categorical(np.full(4, 1 / 4)))
    with pytest.raises(ModelError, match="no upper bound"):
        mixture(dist.Poisson(1.0))


def test_masked_rows_may_hold_any_code():
    model = jb.Model(
        a=dist.Normal(0.0, 1.0).expand([3]), mu=lambda a, g: a[g], y=lambda mu, g: dist.Normal(mu, 1.0).mask(g != -99)
    )
    codes = np.array([-99, 1, 2, 0, 1, 2])
    expected = PRIOR + stats.norm(A[G]).logpdf(Y)[1:].sum()
    assert model.condition(g=codes, y=Y).log_density({"a": A}) == pytest.approx(expected, rel=1e-12)
    with pytest.raises(DataError, match=r"g\[5\] is 7"):
        model.condition(g=np.append(codes[:5], 7), y=Y)


def test_new_data_compile_nothing(no_compilation):
    EFFECTS.condition(g=G, y=Y)
    with no_compilation():
        EFFECTS.condition(g=G[::-1], y=-Y)


def test_prediction_for_an_unseen_group():
    for target, more in ((EFFECTS.condition(g=G, y=Y), {}), (jb.from_numpyro(effects, G, Y), {"y": None})):
        with pytest.raises(DataError, match=r"g\[1\] is 7, .* size 3"):
            target.predict(KEY, {"a": A}, g=np.array([0, 7]), **more)
        with pytest.raises(DataError, match=r"g is 7, .* size 3"):
            target.predict(KEY, {"a": A}, g=7, **more)


def test_numpyros_predictive_for_an_unseen_group():
    predictive = numpyro.infer.Predictive(EFFECTS.condition(g=G, y=Y).to_numpyro(), {"a": np.tile(A, (4, 1))})
    with pytest.raises(DataError, match=r"g\[5\] is 7"):
        predictive(KEY, g=np.append(G[:5], 7), y=None)


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [(6, 6, 6), (3, 6, 4)])
def test_a_batch_loses_only_that_data_set(lengths):
    codes = [g[:n] for g, n in zip((G, G + 1, G), lengths, strict=True)]
    batch = EFFECTS.condition_each(g=codes, y=[Y[:n] for n in lengths])
    assert list(batch.faults) == [1]
    assert "g[2] is 3" in batch.faults[1]
    values = {"a": np.tile(A, (3, 1))}
    expected = [PRIOR + stats.norm(A[G[:n]]).logpdf(Y[:n]).sum() for n in lengths]
    np.testing.assert_allclose(batch.log_density(values), [expected[0], np.nan, expected[2]], rtol=1e-12)
    with pytest.warns(FitWarning, match="2 of 3 data sets"):
        found = batch.predict(KEY, values, g=np.array([[0, 1], [0, 1], [0, 7]]))["y"]
    assert np.isnan(found).all(1).tolist() == [False, True, True]
    with pytest.raises(DataError, match=r"g\[1\] is 7"):
        batch.predict(KEY, values, g=np.array([0, 7]))


@pytest.mark.slow
def test_padding_hides_no_fault():
    model = jb.Model(b=dist.Normal(0.0, 1.0), y=lambda b, x, g: dist.Normal(b * x[g], 1.0))
    batch = model.condition_each(x=[Y, Y[:2], Y[:3]], g=[G, np.array([0, 3]), G[:3]], y=[Y, Y[:2], Y[:3]])
    assert list(batch.faults) == [1]
