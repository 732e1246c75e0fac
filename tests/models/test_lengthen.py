"""Forecasts and new groups, against a Kalman filter and the closed forms of Gaussian models."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import jbayes as jb
from jbayes.errors import DataError, ModelError

KEY = jax.random.key(0)
STEP, NOISE, PAST, FUTURE, COUNT = 0.7, 0.5, 6, 4, 20_000
Y = np.array([0.4, 1.9, 1.2, 2.8, 3.9, 3.1])


def kalman_forecast(y, persistence=1.0):
    """The mean and sd of each later observation, where the state starts at 0."""
    mean, variance, found = 0.0, 0.0, []
    for value in [*y, *[np.nan] * FUTURE]:
        mean, variance = persistence * mean, persistence**2 * variance + STEP**2
        found.append((mean, np.sqrt(variance + NOISE**2)))
        if not np.isnan(value):
            gain = variance / (variance + NOISE**2)
            mean, variance = mean + gain * (value - mean), (1 - gain) * variance
    return np.transpose(found[len(y) :])


def exact_states(y, persistence=1.0):
    """Independent draws of the states given the data."""
    steps = (np.eye(len(y)) - persistence * np.eye(len(y), k=-1)) / STEP
    covariance = np.linalg.inv(steps.T @ steps + np.eye(len(y)) / NOISE**2)
    return np.random.default_rng(0).multivariate_normal(covariance @ y / NOISE**2, covariance, (4, COUNT // 4))


def in_a_scan(n, y=None, persistence=1.0):
    def step(last, _):
        level = numpyro.sample("x", dist.Normal(persistence * last, STEP))
        return level, level

    numpyro.sample("y", dist.Normal(scan(step, 0.0, None, n)[1], NOISE), obs=y)


def with_a_future(y, future=0):
    """NumPyro's own way to write a forecast."""

    def step(last, _):
        level = numpyro.sample("x", dist.Normal(last, STEP))
        return level, numpyro.sample("y", dist.Normal(level, NOISE))

    with numpyro.handlers.condition(data={"y": y}):
        scan(step, 0.0, None, len(y) + future)


def seen(**variables):
    return jb.Model(**variables, y=lambda level: dist.Normal(level, NOISE)).condition(n=PAST, y=Y)


def walk_covariance(n):
    return STEP**2 * jnp.minimum(*jnp.meshgrid(*[jnp.arange(1.0, n + 1)] * 2))


# Each is the target, and what its variable x is of the states.
WALKS = {
    "scan": lambda: (jb.from_numpyro(in_a_scan, PAST, Y), lambda x: x),
    "walk": lambda: (seen(x=lambda n: dist.GaussianRandomWalk(STEP, n), level=lambda x: x), lambda x: x),
    "cumsum": lambda: (
        seen(x=lambda n: dist.Normal().expand([n]).to_event(1), level=lambda x: STEP * jnp.cumsum(x)),
        lambda x: np.diff(x, prepend=0) / STEP,
    ),
    "process": lambda: (
        seen(x=lambda n: dist.MultivariateNormal(jnp.full(n, 3.0), walk_covariance(n)), level=lambda x: x - 3),
        lambda x: x + 3,
    ),
    "state space": lambda: (
        seen(x=lambda n: dist.GaussianStateSpace(n, jnp.eye(1), STEP**2 * jnp.eye(1)), level=lambda x: x[:, 0]),
        lambda x: x[..., None],
    ),
    "transformed": lambda: (
        seen(
            x=lambda n: dist.TransformedDistribution(dist.GaussianRandomWalk(STEP, n), dist.transforms.ExpTransform()),
            level=lambda x: jnp.log(x),
        ),
        np.exp,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", WALKS)
def test_a_forecast_is_the_kalman_filters(form, assert_moments):
    target, of_states = WALKS[form]()
    x = of_states(exact_states(Y))
    found = target.predict(KEY, {"x": x}, n=PAST + FUTURE, lengthen="x")
    np.testing.assert_array_equal(found["x"][:, :, :PAST], x)
    assert_moments(found["y"][..., PAST:], *kalman_forecast(Y))
    # The steps are drawn jointly, and not each from its marginal distribution.
    assert_moments(np.diff(found["y"][..., PAST - 1 :]), 0.0, np.sqrt(STEP**2 + 2 * NOISE**2))


@pytest.mark.quick
@pytest.mark.slow
def test_a_forecast_from_a_fit_with_a_gap(assert_moments):
    y = np.where(np.arange(PAST) == 4, np.nan, Y)
    target = jb.from_numpyro(in_a_scan, PAST, np.ma.masked_invalid(y), 0.8)
    draws = jb.sample(KEY, target)
    found = target.predict(KEY, draws, "y", n=PAST + FUTURE, lengthen=["x", "y"])["y"]
    assert_moments(found[..., PAST:], *kalman_forecast(y, 0.8))
    assert np.all(found[..., :4] == Y[:4])
    assert found[..., 4].std() > NOISE


@pytest.mark.slow
def test_a_scan_that_is_given_only_its_first_steps(assert_moments):
    target, draws = jb.from_numpyro(with_a_future, Y), {"x": exact_states(Y)}
    with pytest.raises(DataError, match="add 'y' to lengthen="):
        target.predict(KEY, draws, future=FUTURE, lengthen="x")
    with pytest.raises(DataError, match="Condition on the new data"):
        target.predict(KEY, draws, y=np.append(Y, 2.0), future=FUTURE, lengthen=["x", "y"])
    with pytest.raises(DataError, match="given for 6 steps, but its scan takes 10"):
        jb.from_numpyro(with_a_future, Y, FUTURE)
    found = target.predict(KEY, draws, future=FUTURE, lengthen=["x", "y"])["y"]
    assert np.all(found[..., :PAST] == Y)
    assert_moments(found[..., PAST:], *kalman_forecast(Y))


def autoregression(y):
    drift = numpyro.sample("drift", dist.Normal().expand([len(y)]).to_event(1))

    def step(last, row):
        return (numpyro.sample("y", dist.Normal(0.5 * last + row[0], 1.0), obs=row[1]),) * 2

    scan(step, 0.0, (drift, y))


@pytest.mark.slow
def test_an_autoregression_goes_on_from_its_data(assert_moments):
    target, draws = jb.from_numpyro(autoregression, Y), {"drift": np.zeros((4, COUNT // 4, PAST))}
    longer, ahead = np.append(Y, np.zeros(FUTURE)), np.arange(1, FUTURE + 1)
    with pytest.raises(ModelError, match="reads earlier values of y, add that to lengthen="):
        target.predict(KEY, draws, y=longer, lengthen="drift")
    with pytest.raises(DataError, match="y must begin with the values that it had"):
        target.predict(KEY, draws, y=0 * longer, lengthen=["drift", "y"])
    found = target.predict(KEY, draws, y=longer, lengthen=["drift", "y"])["y"]
    assert_moments(found[..., PAST:], Y[-1] * 0.5**ahead, np.sqrt(2 * (1 - 0.25**ahead) / 0.75))


@pytest.mark.slow
def test_an_observed_gaussian_process_is_conditioned_on_its_data(assert_moments):
    model = jb.Model(
        s=dist.HalfNormal(), y=lambda s, n: dist.MultivariateNormal(0.0, walk_covariance(n) + s**2 * jnp.eye(n))
    )
    y = np.where(np.arange(PAST) == 5, np.nan, Y)
    target, draws = model.condition(n=PAST, y=np.ma.masked_invalid(y)), {"s": np.full((4, COUNT // 4), NOISE)}
    assert_moments(target.predict(KEY, draws, n=PAST + FUTURE, lengthen="y")["y"][..., PAST:], *kalman_forecast(y))


def hierarchy(groups, g, y=None):
    mu = numpyro.sample("mu", dist.Normal(1.0, 2.0))
    with numpyro.plate("groups", groups):
        a = numpyro.sample("a", dist.Normal(mu, 1.5))
    numpyro.sample("y", dist.Normal(a[g], NOISE), obs=y)


@pytest.mark.quick
@pytest.mark.slow
def test_new_groups_of_a_normal_hierarchy(assert_moments):
    g, new = np.array([0, 0, 1, 2, 2, 2]), np.array([1, 3, 3, 4])
    both = np.append(g, new)
    joint = 4 + 1.5**2 * (both[:, None] == both) + NOISE**2 * np.eye(10)
    gain = np.linalg.solve(joint[:6, :6], joint[:6, 6:]).T
    mean, covariance = 1 + gain @ (Y - 1), joint[6:, 6:] - gain @ joint[:6, 6:]
    target = jb.from_numpyro(hierarchy, 3, g, Y)
    draws = jb.sample(KEY, target)
    with pytest.raises(DataError, match=r"pass lengthen=\['a'\]"):
        target.predict(KEY, draws, groups=5, g=new)
    found = target.predict(KEY, draws, groups=5, g=new, lengthen="a")["y"]
    # Two rows of one new group share its effect, and two new groups share only the mean.
    contrasts = np.vstack([np.eye(4), [0, 1, -1, 0], [0, 1, 0, -1]])
    assert_moments(found @ contrasts.T, contrasts @ mean, np.sqrt(np.diag(contrasts @ covariance @ contrasts.T)))


def test_new_rows_of_a_model_that_counts_its_groups_itself():
    def counted(g, y=None):
        a = numpyro.sample("a", dist.Normal().expand([len(np.unique(g))]))
        numpyro.sample("y", dist.Normal(a[g], 1e-9), obs=y)

    target = jb.from_numpyro(counted, np.array([0, 1]), Y[:2])
    found = target.predict(KEY, {"a": np.array([5.0, 6.0])}, g=np.array([1, 2, 0]), lengthen="a")
    np.testing.assert_allclose(found["y"], [6, found["a"][2], 5], atol=1e-7)


@pytest.mark.slow
def test_later_steps_and_new_groups_at_once(assert_moments):
    def panel(n, groups):
        def step(last, _):
            return (numpyro.sample("x", dist.Normal(last, STEP)),) * 2

        scan(step, jnp.zeros(groups), None, n)
        numpyro.sample("w", dist.GaussianRandomWalk(jnp.full(groups, STEP), n))

    draws = {"x": np.full((4, 2000, 2, 1), 5.0), "w": np.full((4, 2000, 1, 2), 5.0)}
    found = jb.from_numpyro(panel, 2, 1).predict(KEY, draws, n=4, groups=2, lengthen=["x", "w"])
    for paths in (found["x"], found["w"].swapaxes(2, 3)):
        assert np.all(paths[..., :2, 0] == 5)
        assert_moments(paths[..., 2:, 0], 5.0, STEP * np.sqrt([1, 2]))
        assert_moments(paths[..., 1], 0.0, STEP * np.sqrt([1, 2, 3, 4]))


@pytest.mark.slow
def test_hidden_states_go_on_by_their_transition_matrix():
    moves = np.array([[0.9, 0.1], [0.3, 0.7]])

    def chain(n):
        scan(lambda last, _: (numpyro.sample("z", dist.Categorical(jnp.asarray(moves)[last])), None), 0, None, n)

    found = jb.from_numpyro(chain, 2).predict(KEY, {"z": np.tile([0, 1], (COUNT, 1))}, n=4, lengthen="z")["z"]
    for steps in (1, 2):
        expected = np.linalg.matrix_power(moves, steps)[1, 1]
        assert stats.binomtest(found[:, 1 + steps].sum(), COUNT, expected).pvalue > 1e-3


@pytest.mark.slow
def test_each_data_set_of_a_batch_is_forecast(assert_moments):
    model = jb.Model(x=lambda n: dist.GaussianRandomWalk(STEP, n), y=lambda x: dist.Normal(x, NOISE))
    batch, draws = model.condition(n=PAST).condition_each(y=[Y, -Y]), {"x": np.stack([*map(exact_states, (Y, -Y))])}
    found = batch.predict(KEY, draws, "y", n=PAST + FUTURE, lengthen=["x", "y"])["y"]
    for own, y in zip(found, (Y, -Y), strict=True):
        assert np.all(own[..., :PAST] == y)
        assert_moments(own[..., PAST:], *kalman_forecast(y))
    scaled = jb.Model(x=lambda n: dist.GaussianRandomWalk(1 / n, n), y=lambda x: dist.Normal(x, NOISE))
    with pytest.raises(ModelError, match="fitted entries of x have another distribution"):
        scaled.condition(n=PAST).condition_each(y=[Y, -Y]).predict(KEY, draws, n=7, lengthen="x")


def independent(n):
    return dist.Normal().expand([n])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (dict(x=lambda n: dist.GaussianRandomWalk(n**-0.5, n)), "fitted entries of x have another"),
        (dict(level=lambda x: x - x.mean()), "fitted entries of y have another"),
        (dict(level=lambda x: jnp.cumsum(x[::-1])), "fitted entries of y have another"),
        (dict(x=lambda n: independent(n).mask(jnp.arange(n) < n - 1)), "fitted entries of x have another"),
        (dict(smooth=lambda x: dist.Unit(-jnp.sum(jnp.diff(x) ** 2))), "smooth depends on the new entries of x"),
        (dict(x=lambda n: dist.ZeroSumNormal(1.0, (n,))), "a ZeroSumNormal ties its entries together"),
        (dict(x=lambda n: jb.flat(n)), "x has no proper distribution"),
    ],
)
def test_a_model_that_changes_when_it_is_lengthened_is_refused(variables, message):
    target = seen(**{"x": independent, "level": lambda x: x, **variables})
    with pytest.raises(ModelError, match=message):
        target.predict(KEY, {"x": Y - Y.mean()}, n=PAST + 1, lengthen="x")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(n=8), r"x has shape \(8,\).*lengthen=\['x'\]"),
        (dict(n=3, lengthen="x"), r"from shape \(6,\) to \(3,\)"),
        (dict(n=8, lengthen="level"), "level is derived. Those whose shapes change are: x"),
        (dict(n=8, lengthen="xx"), "Did you mean 'x'"),
        (dict(n=8, lengthen=True), "lengthen must be the name of a variable"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(DataError, match=message):
        seen(x=independent, level=lambda x: x).predict(KEY, {"x": Y}, **options)
