"""Latent Gaussian fields: what is recognised, that the map is exact, and the draws and evidence that come of it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.flatten_util import ravel_pytree
from numpyro.infer.util import log_density
from scipy import special, stats

import jbayes as jb
from jbayes._backend import jit
from jbayes.planner._analysis.nodes import Node, Point, flatten
from jbayes.planner._fields import approximation, gaussian, whitening
from jbayes.planner._fields.density import Density, data_nodes
from jbayes.planner._fields.hyperparameters import hyperparameters_at
from jbayes.planner._fields.kernel import FieldKernel, Shared
from jbayes.planner._fields.polynomials import Polynomials
from jbayes.planner._fields.products import convolution_pairs
from jbayes.planner._fields.trajectory import Held
from tests.planner import fields
from tests.planner.geweke import geweke

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)


def printed(target):
    return " ".join(repr(jb.plan(target)).split())


def moments(grid, log_density):
    weights = special.softmax(log_density)
    return weights @ grid, np.sqrt(weights @ grid**2 - (weights @ grid) ** 2)


@pytest.mark.parametrize("model", fields.GAUSSIAN)
def test_every_spelling_is_integrated_out_exactly(model):
    """Whatever the noise, the weight is the marginal density, here from the dense Hessian of NumPyro's log density."""
    target, rng = jb.from_numpyro(model), np.random.default_rng(1)
    with jax.enable_x64():
        (found,) = whitening.whitenings_of(target)
        field = found.field
        position = rng.normal(-0.3, 0.3, field.graph.dimension(field.hyperparameters))
        maps = {name: dist.biject_to(target.variables[name].support) for name in field.names}
        zeros, unravel = ravel_pytree(
            {n: np.zeros(own.inverse_shape(target.variables[n].shape)) for n, own in maps.items()}
        )

        @jit
        def weights(found, noise):
            values, factor = found.factor(target.data, {}, np.tile(position[:, None], 3))
            return found.log_weight(factor, values, found.gaussian.sample(factor, noise), noise)

        @jax.jit
        def expansion(vector):
            values, log_jacobian = hyperparameters_at(field, target.data, position)

            def joint(vector):
                return (
                    log_density(model, (), {}, values | {n: maps[n](x) for n, x in unravel(vector).items()})[0]
                    + log_jacobian
                )

            return *jax.value_and_grad(joint)(vector), -jax.hessian(joint)(vector)

        ours, (value, slope, precision) = jax.device_get(
            (weights(found, rng.normal(size=(found.gaussian.size, 3))), expansion(zeros))
        )
    marginal = value + slope @ np.linalg.solve(precision, slope) / 2 - np.linalg.slogdet(precision / (2 * np.pi))[1] / 2
    assert not field.predictors
    np.testing.assert_allclose(ours, marginal, atol=1e-5)


@pytest.mark.parametrize("model", fields.TRAPS)
def test_what_only_looks_like_a_field_is_refused_with_a_reason(model):
    text = printed(jb.from_numpyro(model))
    assert "is not sampled as a latent Gaussian field: " in text
    assert "first tries a latent" not in text


@pytest.mark.parametrize("seed", range(8))
def test_any_convolution_is_read_as_its_matrix(seed):
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 2
    layouts = ["".join(rng.permutation([*first, *"HW"[:rank]])) for first in ("NC", "OI", "NC")]
    signal = rng.normal(size=[dict(N=2, C=3, H=9, W=8)[axis] for axis in layouts[0]])
    kernel = rng.normal(size=[dict(O=4, I=3, H=3, W=2)[axis] for axis in layouts[1]])
    strides, *dilations = rng.integers(1, 3, (3, rank)).tolist()
    padding = rng.integers(-1, 4, (rank, 2)).tolist()

    def convolve(signal, kernel):
        return jax.lax.conv_general_dilated(signal, kernel, strides, padding, *dilations, tuple(layouts))

    with jax.enable_x64():
        inputs = [Node("input", x.shape, x.dtype, frozenset(), name) for name, x in (("s", signal), ("k", kernel))]
        (node,), expected = (
            flatten(jax.make_jaxpr(convolve)(signal, kernel), inputs),
            np.ravel(convolve(signal, kernel)),
        )
    found = convolution_pairs(node, *(Polynomials.of(x.size, x.ravel()) for x in (signal, kernel))).summed(node.size)
    np.testing.assert_allclose(np.bincount(found.rows, found.constants, node.size), expected, atol=1e-12)


def test_a_precision_matrix_keeps_its_zeros():
    ring = np.roll(np.eye(300), 1, 0) + np.roll(np.eye(300), -1, 0)
    model = jb.Model(
        tau=dist.Gamma(2.0, 1.0),
        rho=dist.Uniform(0.0, 1.0),
        phi=lambda tau, rho, ring: dist.MultivariateNormal(precision_matrix=tau * (jnp.diag(ring.sum(1)) - rho * ring)),
        y=lambda phi: dist.Normal(phi, 1.0),
    )
    with jax.enable_x64():
        (found,) = whitening.whitenings_of(model.condition(ring=ring, y=np.sin(np.arange(300))))
    # Less than a dense matrix has entries in one triangle, let alone products in its factorisation.
    assert found.work < 300**2 / 2


def test_a_dense_design_is_refused_unread_and_a_sparse_one_is_read(monkeypatch):
    rng = np.random.default_rng(0)
    model = jb.Model(
        sd=dist.HalfNormal(1.0),
        w=lambda sd: dist.Normal(0.0, sd).expand([200]),
        y=lambda w, x: dist.Poisson(jnp.exp(w @ x.T)),
    )
    sparse, y = np.eye(200)[rng.integers(200, size=600)], rng.poisson(2.0, 600)
    assert "first tries a latent" in printed(model.condition(x=sparse, y=y))
    monkeypatch.delattr("jbayes.planner._fields.whitening.read")
    assert "too dense" in printed(model.condition(x=sparse + 0.01, y=y))


def test_many_dense_columns_get_a_field_only_if_they_are_collinear_or_smoothed():
    rng = np.random.default_rng(0)
    model = jb.Model(
        sd=dist.HalfNormal(1.0),
        w=lambda sd: dist.Normal(0.0, sd).expand([70]),
        y=lambda w, x: dist.Bernoulli(logits=x @ w),
    )
    x, y = rng.normal(size=(400, 70)), rng.integers(2, size=400)
    plain = printed(model.condition(x=x, y=y))
    assert "first tries a latent" not in plain
    assert "well conditioned" in plain
    assert "first tries a latent" in printed(model.condition(x=x.cumsum(1) / 8, y=y))
    lags = jb.Model(
        sd=dist.HalfNormal(1.0),
        z=dist.Normal().expand([70]),
        y=lambda sd, z, x: dist.Bernoulli(logits=x @ jnp.cumsum(sd * z)),
    )
    assert "first tries a latent" in printed(lags.condition(x=x, y=y))


def walk(steps):
    return jb.Model(
        step=dist.HalfNormal(1.0),
        z=dist.Normal().expand([steps]),
        y=lambda step, z: dist.Normal(1e6 + jnp.cumsum(step * z), 0.5),
    )


def kalman(steps, y):
    """For each sd of a walk's steps: the joint log density, and the last level's mean and variance."""
    logs, mean, variance = stats.halfnorm.logpdf(steps), 0 * steps, 0 * steps
    for value in y:
        variance = variance + steps**2
        if not np.isnan(value):
            logs, gain = logs + stats.norm.logpdf(value, mean, np.sqrt(variance + 0.25)), variance / (variance + 0.25)
            mean, variance = mean + gain * (value - mean), (1 - gain) * variance
    return logs, mean, variance


def test_a_path_and_its_evidence_match_a_kalman_filter(assert_moments, no_compilation):
    rng, grid = np.random.default_rng(2), np.linspace(0.1, 0.6, 2000)
    y = np.cumsum(0.3 * rng.normal(size=400)) + 0.5 * rng.normal(size=400)
    logs, mean, variance = kalman(grid, y)
    target, weights = walk(400).condition(y=1e6 + y), special.softmax(logs)
    assert "A run first tries a latent Gaussian field: Metropolis on step with z integrated out" in printed(target)
    draws = jb.sample(KEY, target, kernel=jb.plan(target), num_warmup=300)
    assert draws._sequel.shortcut
    longer = draws.extend(50)
    assert_moments(longer["step"], *moments(grid, logs))
    sd = np.sqrt(weights @ (variance + mean**2) - (weights @ mean) ** 2)
    assert_moments(longer["step"] * longer["z"].sum(-1), weights @ mean, sd)
    with no_compilation():
        assert jb.sample(KEY, walk(400).condition(y=1e6 - y), num_warmup=300)._sequel.shortcut
    evidence = jb.evidence.compute(KEY, target, draws=draws)
    assert evidence.se < 0.006
    assert abs(evidence.log_evidence - special.logsumexp(logs) - np.log(grid[1] - grid[0])) < 4 * evidence.se


def test_steps_that_rounding_would_lose_are_left_to_the_plan(assert_moments):
    """A tenth of this posterior has steps below 10⁻⁸ of the noise, where no factorisation of the states is precise."""
    y, grid = 5 + np.random.default_rng(3).normal(size=70), np.linspace(-50, 3, 1000)
    target = jb.Model(
        log_step=dist.Normal(0.0, 10.0),
        start=dist.Normal(0.0, 10.0),
        z=dist.Normal().expand([70]),
        y=lambda log_step, start, z: dist.Normal(jnp.cumsum(jnp.append(start, jnp.exp(log_step) * z))[1:], 1.0),
    ).condition(y=y)
    walked = np.minimum.outer(*[np.arange(1, 71)] * 2)
    fits = [stats.multivariate_normal.logpdf(y, cov=100 + np.eye(70) + np.exp(2 * own) * walked) for own in grid]
    logs = stats.norm.logpdf(grid, 0, 10) + fits
    assert "first tries a latent Gaussian field" in printed(target)
    draws = jb.sample(KEY, target)
    assert not draws._sequel.shortcut
    assert_moments(draws["log_step"], *moments(grid, logs))
    evidence = jb.evidence.compute(KEY, target)
    assert abs(evidence.log_evidence - special.logsumexp(logs) - np.log(grid[1] - grid[0])) < 4 * evidence.se + 1e-4


GROUPS = np.repeat(np.arange(150), 8)
SPELLINGS = {
    "centred": dict(u=lambda sd: dist.Normal(0.0, sd).expand([150]), y=lambda u, g: dist.Bernoulli(logits=u[g] - 1)),
    "non-centred": dict(u=dist.Normal().expand([150]), y=lambda u, sd, g: dist.Bernoulli(logits=sd * u[g] - 1)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_binary_groups_and_their_evidence_match_quadrature(spelling, assert_moments):
    rng, grid = np.random.default_rng(4), np.linspace(0.5, 3, 500)
    y = rng.random(len(GROUPS)) < special.expit(1.5 * rng.normal(size=150)[GROUPS] - 1)
    nodes, weights = np.polynomial.hermite_e.hermegauss(120)
    effects, hits = grid[:, None, None] * nodes, np.bincount(GROUPS, y)[:, None]
    each = np.exp(hits * special.log_expit(effects - 1) + (8 - hits) * special.log_expit(1 - effects)) * weights
    logs = stats.lognorm.logpdf(grid, 1) + np.log(each.sum(-1) / weights.sum()).sum(-1)
    first, second = (special.softmax(logs) @ ((each * effects**k).sum(-1) / each.sum(-1))[:, 0] for k in (1, 2))

    target = jb.Model(sd=dist.LogNormal(), **SPELLINGS[spelling]).condition(g=GROUPS, y=y)
    assert "with like rows of y merged" in printed(target)
    draws = jb.sample(KEY, target)
    assert draws._sequel.shortcut
    assert_moments(draws["sd"], *moments(grid, logs))
    assert_moments(
        draws["u"][..., 0] * (1 if spelling == "centred" else draws["sd"]), first, np.sqrt(second - first**2)
    )
    if spelling == "centred":
        evidence = jb.evidence.compute(KEY, target, draws=draws, tolerance=0.02)
        assert evidence.se < 0.04
        assert abs(evidence.log_evidence - special.logsumexp(logs) - np.log(grid[1] - grid[0])) < 4 * evidence.se


def test_the_spread_of_effects_mixes_as_their_means_do():
    """A trajectory past a quarter turn shows only in the folded draws, whose ESS falls to 0.6 of their number."""
    rng = np.random.default_rng(0)
    y = rng.poisson(np.exp(rng.normal(size=150) / 2)[GROUPS])
    model = jb.Model(sd=dist.LogNormal(), u=SPELLINGS["centred"]["u"], y=lambda u, g: dist.Poisson(jnp.exp(u[g])))
    u = jb.sample(KEY, model.condition(g=GROUPS, y=y))["u"]
    assert np.median(jb.diagnostics.ess_bulk(np.abs(u - u.mean((0, 1))))) > 0.72 * u[..., 0].size


def test_the_gaussian_is_fitted_where_a_large_sd_of_few_binary_rows_lies(monkeypatch):
    """Laplace's approximation puts it far too low, and the sd then mixes several times as slowly."""
    rng, grid, g = np.random.default_rng(4), np.linspace(0, 2, 200), np.repeat(np.arange(300), 4)
    y = rng.random(len(g)) < special.expit(2.5 * rng.normal(size=300)[g])
    nodes, weights = np.polynomial.hermite_e.hermegauss(120)
    chances = special.expit(np.exp(grid)[:, None, None] * nodes)
    each = stats.binom.pmf(np.bincount(g, y)[:, None], 4, chances) @ weights
    mean, sd = moments(grid, stats.norm.logpdf(grid) + np.log(each).sum(1))

    fits, check = [], approximation._Fit.is_concave
    monkeypatch.setattr(approximation._Fit, "is_concave", lambda fit: fits.append(fit) or check(fit))
    model = jb.Model(
        sd=dist.LogNormal(), u=dist.Normal().expand([300]), y=lambda u, sd: dist.Bernoulli(logits=sd * u[g])
    )
    assert "latent Gaussian field" in printed(model.condition(y=y))
    assert abs(fits[0].position.item() - mean) < 2 * sd


def test_crossed_factors_that_fill_in_are_swept_in_blocks(monkeypatch, assert_moments):
    monkeypatch.setattr(gaussian, "_FREE_PRODUCTS", 0)
    monkeypatch.setattr(gaussian, "_PRODUCTS_PER_UNKNOWN", 12)
    rng = np.random.default_rng(5)
    rows, columns = rng.integers(0, 30, 200), rng.integers(0, 20, 200)
    y = 1 + rng.normal(size=30)[rows] + 0.5 * rng.normal(size=20)[columns] + rng.normal(size=200)
    target = jb.Model(
        a=dist.Normal(0.0, 3.0),
        row_sd=dist.HalfNormal(1.0),
        column_sd=dist.HalfNormal(1.0),
        row=lambda row_sd: dist.Normal(0.0, row_sd).expand([30]),
        column=dist.Normal().expand([20]),
        y=lambda a, row, column, column_sd: dist.Normal(a + row[rows] + column_sd * column[columns], 1.0),
    ).condition(y=y)
    assert "row_sd with a, row integrated out, and a draw of those 31 numbers; then Metropolis on column_sd" in printed(
        target
    )
    draws = jb.sample(KEY, target)
    assert draws._sequel.shortcut

    grid, design = np.linspace(0.02, 2.5, 70), np.c_[np.ones(200), np.eye(30)[rows], np.eye(20)[columns]]
    first, second = (axis.ravel() for axis in np.meshgrid(grid, grid))
    sds = np.c_[np.full(len(first), 3), np.tile(first, (30, 1)).T, np.tile(second, (20, 1)).T]
    precision = design.T @ design + np.eye(51) / sds[:, None] ** 2
    means = np.linalg.solve(precision, (design.T @ y)[:, None])[..., 0]
    logs = (means @ design.T @ y - np.linalg.slogdet(precision)[1] - first**2 - second**2) / 2 - np.log(sds).sum(1)
    assert_moments(draws["row_sd"], *moments(first, logs))
    assert_moments(draws["column_sd"], *moments(second, logs))
    mean, spread = moments(means[:, 0], logs)
    assert_moments(draws["a"], mean, np.sqrt(spread**2 + special.softmax(logs) @ np.linalg.inv(precision)[:, 0, 0]))


class FromGivenValues(FieldKernel):
    """It starts where it is told to, and keeps its Gaussian for other data, which that then fits badly."""

    def prepare(self, target):
        graph = self.whitening.field.graph
        density = Density([Point(target.data)[node] for node in data_nodes(graph)], {}, graph)
        return dataclasses.replace(self, source=dataclasses.replace(self.whitening, density=density))

    def init(self, target, values):
        state, own = super().init(target, values), self.whitening
        values, factor = own.factor(target.data, {}, state.theta.position[:, None])
        noise = own.gaussian.whiten(factor, vector := state.held.vector[:, None])
        weight = own.log_weight(factor, values, vector, noise)[0]
        held = (
            state.held
            if self.is_gaussian
            else jax.tree.map(lambda x: x[..., 0], Held(values, vector, factor.error < 1, factor, noise))
        )
        return state._replace(theta=state.theta._replace(log_density=weight), held=held)


@pytest.mark.parametrize("family", [lambda eta: dist.Normal(eta, 2.0), lambda eta: dist.Poisson(jnp.exp(eta))])
def test_the_joint_distribution_is_kept_whatever_the_gaussian(family, monkeypatch):
    on_tapes = gaussian.Columns.on_tapes
    monkeypatch.setattr(gaussian.Columns, "on_tapes", lambda self, sites, _, last: on_tapes(self, sites, True, last))
    prior = jb.Model(
        sd=dist.LogNormal(-0.7, 0.4),
        a=dist.Normal(0.0, 0.5),
        u=lambda a, sd: dist.Normal(a, sd).expand([3]),
        y=lambda u: family(u[np.array([0, 1, 1, 2])]),
    ).condition()

    def retune(tuning):
        metric = dataclasses.replace(tuning.theta.metric, powers=jnp.array([0.45]))
        return tuning._replace(
            theta=dataclasses.replace(tuning.theta, metric=metric, walk_probability=jnp.full((), 0.3))
        )

    with jax.enable_x64():
        p, moved = geweke(prior, ["y"], lambda target: FromGivenValues(*whitening.whitenings_of(target)), retune)
    assert p > 1e-3
    assert moved > 0.5


def test_a_step_lowers_for_cuda(monkeypatch):
    for module in ("_backend.compiling", "_linalg.tape"):
        monkeypatch.setattr(f"jbayes.{module}.on_cpu", lambda: False)
    target = jb.Model(sd=dist.LogNormal(), **SPELLINGS["centred"]).condition(
        g=GROUPS, y=np.arange(1200) % 2 == GROUPS % 3
    )

    def step(kernel, target, values):
        state = kernel.init(target, values)
        return kernel.step(KEY, target, state, kernel.adaptation.init(target, state, 1))

    with jax.enable_x64():
        traced = jax.jit(step).trace(
            FieldKernel(*whitening.whitenings_of(target)), target, dict(sd=1.0, u=np.zeros(150))
        )
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" in text
    assert "callback" not in text
    assert "xla_cpu" not in text


def test_a_batch_of_paths_with_gaps_of_their_own(assert_moments):
    rng = np.random.default_rng(6)
    y = np.cumsum(rng.normal(size=(3, 80)) * [[0.2], [0.5], [1.0]], axis=1) + 0.5 * rng.normal(size=(3, 80))
    seen = rng.random(y.shape) > 0.2
    batch = jb.Model(
        step=lambda most: dist.TruncatedNormal(0.0, 1.0, low=0.0, high=most),
        level=lambda step: dist.GaussianRandomWalk(step, 80),
        y=lambda level, seen: dist.Normal(level, 0.5).mask(seen),
    ).condition_each(y=y, seen=seen, most=[2.5, 2.5, 1.0])
    assert "Each data set first tries a latent Gaussian field" in printed(batch)
    draws = jb.sample(KEY, batch, num_draws=1000)
    assert draws._sequel.shortcut.all()
    for own, values, kept, most in zip(draws["step"], y, seen, [2.5, 2.5, 1.0], strict=True):
        grid = np.linspace(0.01, most, 2000)
        assert_moments(own, *moments(grid, kalman(grid, np.where(kept, values, np.nan))[0]))


HERDS = jb.Model(
    sd=dist.LogNormal(),
    u=lambda sd: dist.Normal(0.0, sd).expand([45]),
    y=lambda u, x, exposure, seen: dist.Poisson(exposure * jnp.exp(x * u)).mask(seen),
)


def herds():
    """Each data set has its own number of rows, covariate, exposure, gaps and sd."""
    rng, data = np.random.default_rng(10), dict(x=[], exposure=[], seen=[], y=[])
    for rows, exposure, sd in [(4, 0.5, 1.5), (3, 5.0, 0.3), (4, 1e6, 0.002)]:
        x = rng.uniform(-1, 1, (rows, 45))
        y = rng.poisson(exposure * np.exp(x * sd * rng.normal(size=45)))
        for own, value in zip(data.values(), [x, exposure + 0 * x, rng.random(x.shape) > 0.2, y], strict=True):
            own.append(value)
    return data


def test_a_ragged_batch_of_counts_matches_quadrature(assert_moments, no_compilation):
    batch = HERDS.condition_each(**(data := herds()))
    assert "Each data set first tries a latent Gaussian field: HMC" in printed(batch)
    draws = jb.sample(KEY, batch, num_draws=1000)
    assert draws._sequel.shortcut.all()
    # A Gaussian that fitted another data set would need a longer run.
    assert (draws._sequel.factor == 1).all()
    for k, (x, exposure, seen, y) in enumerate(zip(*data.values(), strict=True)):
        grid = np.geomspace(0.1, 5, 200) * [1.5, 0.3, 0.002][k]
        effects = np.linspace(-4, 4, 2001) * grid[-1]
        logs = np.sum(seen * stats.poisson.logpmf(y, exposure * np.exp(x * effects[:, None, None])), 1)
        priors, likelihoods = stats.norm.pdf(effects, 0, grid[:, None]), special.softmax(logs, 0)
        logs = stats.norm.logpdf(np.log(grid)) + np.log(each := priors @ likelihoods).sum(1)
        first, second = (
            special.softmax(logs) @ (priors @ (effects**n * likelihoods[:, 0]) / each[:, 0]) for n in (1, 2)
        )
        assert_moments(draws["sd"][k], *moments(grid, logs))
        assert_moments(draws["u"][k, ..., 0], first, np.sqrt(second - first**2))
    others = HERDS.condition_each(**data | dict(x=[-x for x in data["x"]]))
    with no_compilation():
        assert jb.sample(KEY, others, num_draws=1000)._sequel.shortcut.all()


def test_the_fit_to_each_data_set_lowers_for_cuda(monkeypatch):
    for module in ("_backend.compiling", "_linalg.tape"):
        monkeypatch.setattr(f"jbayes.{module}.on_cpu", lambda: False)
    each = {name: np.stack([value[:3] for value in values[::-1]]) for name, values in herds().items()}

    def step(data):
        own = kernel.prepare(target := HERDS.condition(**data))
        state = own.init(target, dict(sd=jnp.ones(()), u=np.zeros(45)))
        return own.step(KEY, target, state, own.adaptation.init(target, state, 1))

    with jax.enable_x64():
        first = HERDS.condition(**{name: value[0] for name, value in each.items()})
        kernel = FieldKernel(Shared(*whitening.whitenings_of(first, frozenset(each))))
        text = jax.jit(jax.vmap(step)).trace(each).lower(lowering_platforms=("cuda",)).as_text()
    assert "callback" not in text
    assert "xla_cpu" not in text


def test_a_batch_says_why_it_is_left_to_the_sweep():
    model, rng = jb.Model(sd=dist.LogNormal(), **SPELLINGS["centred"]), np.random.default_rng(11)
    text = printed(model.condition_each(g=[GROUPS, GROUPS[::-1]], y=rng.random((2, 1200)) < 0.3))
    assert "latent Gaussian field: g differs between data sets, which must share their indices" in text
    floored = jb.Model(
        sd=dist.LogNormal(), u=SPELLINGS["centred"]["u"], y=lambda u: dist.Poisson(1 + jnp.exp(u[GROUPS]))
    )
    assert "so some data sets may have several modes" in printed(floored.condition_each(y=rng.poisson(8, (2, 1200))))


def test_a_short_autoregression_whose_noise_may_vanish(assert_moments):
    y, lags = np.random.default_rng(7).normal(size=10), np.subtract.outer(np.arange(10), np.arange(10))
    target = jb.Model(
        rho=dist.Uniform(0.0, 0.9),
        sigma=dist.HalfNormal(),
        z=dist.Normal().expand([10]),
        y=lambda rho, sigma, z: dist.Normal(jax.lax.scan(lambda x, e: (rho * x + e,) * 2, 0.0, z)[1], sigma),
    ).condition(y=y)
    draws, grid = jb.sample(KEY, target), (np.arange(200) + 0.5) / 50
    roots = [np.tril(rho ** np.abs(lags)) for rho in (np.arange(20) + 0.5) * 0.045]
    logs = [[stats.multivariate_normal.logpdf(y, cov=r @ r.T + s**2 * np.eye(10)) for s in grid] for r in roots]
    assert draws.converged
    assert "latent Gaussian field" in printed(target.condition_each(y=[y, -y]))
    assert_moments(draws["sigma"], *moments(grid, special.logsumexp(logs, 0) - grid**2 / 2))


def test_a_batch_of_short_walks_converges_though_either_sd_may_vanish(assert_moments):
    rng, times = np.random.default_rng(8), np.arange(1, 13)
    y = np.cumsum(rng.normal(size=(16, 12)) * rng.uniform(size=(16, 1)), axis=1) + 0.3 * rng.normal(size=(16, 12))
    batch = jb.Model(
        step=dist.HalfNormal(),
        sigma=dist.HalfNormal(),
        z=dist.Normal().expand([12]),
        y=lambda step, sigma, z: dist.Normal(jnp.cumsum(step * z), sigma),
    ).condition_each(y=y)
    draws, grid = jb.sample(KEY, batch), (np.arange(400) + 0.5) / 100
    assert draws.converged.all()
    assert draws._sequel.shortcut.all()
    # Monte Carlo errors are themselves rough in a run that has only just converged.
    draws = jb.sample(KEY, batch, thin=40)
    eigenvalues, axes = np.linalg.eigh(np.minimum.outer(times, times))
    variances = grid[:, None, None] ** 2 * eigenvalues + grid[:, None] ** 2
    for sigma, own in zip(draws["sigma"], y @ axes, strict=True):
        logs = -np.sum(np.log(variances) + own**2 / variances, -1) / 2 - np.add.outer(grid**2, grid**2) / 2
        assert_moments(sigma, *moments(grid, special.logsumexp(logs, 0)))


def test_a_batch_of_dense_designs_is_sampled_from_its_sums(monkeypatch):
    monkeypatch.setattr(whitening, "_whitenings", lambda *_: pytest.fail("A field was built in vain."))
    x = np.random.default_rng(9).normal(size=(2, 60, 24))
    batch = jb.Model(
        sd=dist.HalfNormal(),
        w=lambda sd: dist.Normal(0.0, sd).expand([24]),
        y=lambda w, x: dist.Normal(x @ w, 1.0),
    ).condition_each(x=x, y=x.sum(-1))
    assert "latent Gaussian field" not in printed(batch)
    assert "integrated out" in printed(batch)
