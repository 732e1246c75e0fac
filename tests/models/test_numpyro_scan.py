import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from numpyro.contrib.control_flow import scan
from scipy import stats

import jbayes as jb
from jbayes.errors import ModelError
from jbayes.models._evaluate import joint, run_at
from jbayes.models._starts import dispersed_starts
from jbayes.models.distributions import log_prob, unwrap
from jbayes.models.distributions._stacking import PARAMETERS, stack

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
Y, Z, STATES = RNG.normal(size=5), RNG.normal(size=5), np.array([0, 0, 1, 1, 0])
MOVES = np.array([[0.9, 0.1], [0.3, 0.7]])


def hmm(y, moves):
    means = sample("means", dist.Normal(0.0, 3.0).expand([len(moves)]))

    def step(state, y):
        state = sample("z", dist.Categorical(moves[state]))
        sample("y", dist.Normal(means[state], 1.0), obs=y)
        return state, None

    scan(step, 0, y)


def ar2(y):
    a = sample("a", dist.Normal(0.0, 1.0))

    def step(lags, _):
        mean = numpyro.deterministic("mean", a * lags[0] - 0.5 * lags[1])
        return (sample("y", dist.Normal(mean, 0.1)), lags[0]), None

    with handlers.condition(data={"y": y[2:]}):
        scan(step, (y[1], y[0]), None, length=len(y) - 2)


def garch(y):
    a = sample("a", dist.Uniform(0.0, 1.0))

    def step(carry, y):
        count, last, variance = carry
        variance = 0.1 + a * last**2 + 0.3 * variance
        return (count + 1, sample("y", dist.Normal(count, jnp.sqrt(variance)), obs=y), variance), variance

    (*_, last), variances = scan(step, (0, 0, 1.0), y, reverse=True)
    numpyro.factor("outputs", last + variances[1])


def window(y):
    a = sample("a", dist.Normal(0.0, 1.0).expand([2]))

    def step(lags, y):
        return jnp.concatenate([sample("y", dist.Normal(lags @ a, 1.0), obs=y)[None], lags[:-1]]), None

    scan(step, jnp.zeros(2), y)


@pytest.mark.quick
def test_a_markov_chain_is_a_shift_with_its_real_distributions(same_density):
    values = {"means": np.array([-1.0, 1.0]), "z": STATES}
    target = same_density(hmm, values, Y, MOVES)
    assert "scan[" not in str(jax.make_jaxpr(joint)(target, values))
    with jax.enable_x64(True):
        found = run_at(target, values).distributions
    assert type(unwrap(found["z"])) is dist.CategoricalProbs
    np.testing.assert_array_equal(found["z"].probs, MOVES[[0, *STATES[:-1]]])
    np.testing.assert_array_equal(unwrap(found["y"]).loc, values["means"][STATES])
    assert target.variables["z"].support.upper_bound == 1


@pytest.mark.slow
def test_lags_and_conditioning_round_the_scan(same_density):
    target = same_density(ar2, {"a": 0.7}, Y)
    assert "scan[" not in str(jax.make_jaxpr(joint)(target, {"a": 0.7}))
    np.testing.assert_array_equal(target.observations["y"], Y[2:])
    np.testing.assert_allclose(target.derived({"a": 0.7})["mean"], 0.7 * Y[1:-1] - 0.5 * Y[:-2])
    # Each predicted step follows the predicted ones, not the observed.
    path = np.c_[np.tile(Y[:2], (4000, 1)), target.predict(KEY, {"a": np.full(4000, 0.7)})["y"]]
    shocks = (path[:, 2:] - 0.7 * path[:, 1:-1] + 0.5 * path[:, :-2]) / 0.1
    np.testing.assert_allclose(shocks.T @ shocks / 4000, np.eye(3), atol=4 * np.sqrt(2 / 4000))


def test_a_recurrence_stays_a_loop(same_density, lowers_for_cuda):
    target = same_density(garch, {"a": 0.4}, Y)
    assert str(jax.make_jaxpr(joint)(target, {"a": 0.4})).count("scan[") == 2
    lowers_for_cuda(jax.grad(lambda a: target.log_density({"a": a})), np.float32(0.4))


def test_a_loop_over_data_alone_reads_no_latent_variable(same_density):
    values = {"a": np.array([0.3, -0.2])}
    target = same_density(window, values, Y)
    loop = next(e for e in jax.make_jaxpr(joint)(target, values).eqns if e.primitive.name == "scan")
    assert len(loop.invars) == 2
    assert target.program.tied_names == frozenset()


def panel(y, lower, seen):
    spread = sample("spread", dist.HalfNormal(1.0))

    def step(level, row):
        y, lower, seen = row
        with numpyro.plate("units", 3):
            level = sample("level", dist.TruncatedNormal(level, spread, low=lower))
            with handlers.mask(mask=seen), handlers.scale(scale=0.5):
                sample("y", dist.StudentT(4.0, level, 1.0), obs=y)
            numpyro.factor("penalty", -level)
        sample("free", dist.ImproperUniform(dist.constraints.greater_than(lower), (), (2,)))
        sample("pair", dist.Normal(level[:2], spread).to_event(1), obs=y[:2])
        return level, None

    with handlers.scale(scale=2.0):
        scan(step, jnp.zeros(3), (y, lower, seen))


@pytest.mark.slow
def test_plates_masks_scales_and_supports_inside(same_density):
    arguments = RNG.normal(size=(5, 3)), -np.arange(5.0), STATES == 0
    values = {"spread": 0.8, "level": RNG.uniform(size=(5, 3)), "free": RNG.uniform(size=(5, 2))}
    target = same_density(panel, values, *arguments)
    free = np.log(values["level"] - arguments[1][:, None]), np.log(values["free"] - arguments[1][:, None])
    vector = np.concatenate([[np.log(0.8)], *map(np.ravel, free)])
    np.testing.assert_allclose(target.unconstrained.to_vector(values), vector)
    expected = target.log_density(values) + vector.sum()
    assert target.unconstrained.log_density(vector) == pytest.approx(expected, rel=1e-12)
    drawn = target.predict(KEY, {"spread": np.full(50, 3.0), "free": np.ones((50, 5, 2))})
    assert np.all(drawn["level"] > arguments[1][:, None])
    assert drawn["y"].shape == (50, 5, 3)


def test_a_scope_round_the_scan_and_conditioning_by_name():
    target = jb.from_numpyro(handlers.scope(hmm, "m"), Y, MOVES).condition(**{"m/z": STATES})
    means = np.array([-1.0, 1.0])
    expected = np.log(MOVES[[0, *STATES[:-1]], STATES]).sum() + stats.norm(means[STATES]).logpdf(Y).sum()
    assert target.log_density({"m/means": means}) == pytest.approx(expected + stats.norm(0, 3).logpdf(means).sum())


@pytest.mark.slow
def test_a_static_array_beside_a_scan():
    def model(y, sizes):
        garch(y[: int(jnp.sum(sizes))])

    target = jb.from_numpyro(model, np.r_[Y, Z], np.array([2, 3]))
    assert target.program.static_arrays == ("sizes",)
    assert target.log_density({"a": 0.4}) == pytest.approx(jb.from_numpyro(garch, Y).log_density({"a": 0.4}))


@pytest.mark.slow
def test_prior_draws_and_starts_follow_the_chain():
    moves = np.array([[0.5, 0.5, 0.0], [0.0, 0.5, 0.5], [0.0, 0.0, 1.0]])
    target = jb.from_numpyro(hmm, np.zeros(40), moves)
    last = target.sample_prior(KEY, 4000)["z"][:, 2]
    expected = np.linalg.matrix_power(moves, 3)[0]
    np.testing.assert_allclose(np.bincount(last) / 4000, expected, atol=4 * np.sqrt(0.25 / 4000))
    assert dispersed_starts(KEY, target, 4)[1].all()


@pytest.mark.slow
@pytest.mark.parametrize("family", list(PARAMETERS), ids=lambda family: family.__name__)
def test_a_rebuilt_family_keeps_its_density(family):
    def of_step(shift):
        given = {}
        for number, name in enumerate(PARAMETERS[family]):
            constraint = family.arg_constraints[name]
            shape = (2,) * (number == 0) + (3,) * constraint.event_dim
            value = 0.2 + shift + 0.1 * jnp.arange(np.prod(shape)).reshape(shape) / 6 + 0.4 * (name == "high")
            given[name] = 4 if name == "total_count" else jnp.tril(value) if name == "scale_tril" else value
        if family is dist.CategoricalProbs:
            given["probs"] /= given["probs"].sum(-1, keepdims=True)
        return family(**given)

    def one(shift):
        distribution, arrays = of_step(shift), []
        builders.append(stack(distribution, 4, arrays))
        value = distribution.support.feasible_like(jnp.zeros(distribution.shape()))
        return arrays, value, distribution.log_prob(value.astype(int) if distribution.is_discrete else value)

    def both(shifts):
        arrays, value, expected = jax.vmap(one)(shifts)
        whole = builders[0](arrays)
        assert type(unwrap(whole)) is family
        assert whole.batch_shape == (4, 2)
        return log_prob(whole, value.astype(int) if whole.is_discrete else value), expected

    builders = []
    np.testing.assert_allclose(*jax.jit(both)(np.arange(4) / 20), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (lambda c, _: (sample("z", dist.Uniform(c, c + 1)), None), {}, "support of 'z' depends on the carry"),
        (lambda c, _: (sample("z", dist.Normal(c)), None), {"reverse": True}, "'z' lies in a scan with reverse"),
        (lambda c, _: scan(lambda c, _: (c, None), c, Y), {}, "scan inside a scan"),
        (lambda c, _: (sample("z", dist.Normal(c + Y)), None), {}, "Broadcast the initial carry"),
        (lambda c, _: (numpyro.param("p", 1.0), None), {}, r"param\('p'\)"),
    ],
)
def test_refusals(step, options, message):
    with pytest.raises(ModelError, match=message):
        jb.from_numpyro(lambda: scan(step, 0.0, Y, **options))
