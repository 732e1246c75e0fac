"""Plain NumPyro models at default settings, against outside answers."""

import jax
import numpy as np
import numpyro
import pytest
from numpyro.infer import MCMC, NUTS

import jbayes as jb
from bench import nuts, plain_models, posteriors

KEY = jax.random.key(0)


@pytest.mark.slow
@pytest.mark.parametrize("name", posteriors.MODELS)
def test_posteriordb(name, reference_dir):
    problem = posteriors.load(name)
    assert problem.reference
    assert problem.faults(jb.sample(KEY, problem.target())) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pumps", "G3", "lasso"])
def test_published(name, reference_dir):
    problem = plain_models.load(name)
    assert problem.reference
    assert problem.faults(jb.sample(KEY, problem.target())) == []


def by_nuts(model, *arguments, **options):
    with jax.enable_x64():
        mcmc = MCMC(NUTS(model, **options), num_warmup=500, num_samples=4000, progress_bar=False)
        mcmc.run(KEY, *arguments)
        return jax.device_get(mcmc.get_samples(group_by_chain=True))


@pytest.mark.slow
def test_crossed_effects_agree_with_nuts():
    problem = plain_models.load("crossed_effects", subjects=20, items=12, rows=300)
    nuts.check_moments(jb.sample(KEY, problem.target()), by_nuts(problem.model, *problem.args))


def summed_mixture(centers, y):
    d = numpyro.distributions
    weights = numpyro.sample("weights", d.Dirichlet(np.full(3, 2.0)))
    mu = numpyro.sample("mu", d.Normal(centers, 1.0))
    precision = numpyro.sample("precision", d.Gamma(2.0, 2.0).expand([3]))
    numpyro.sample("y", d.MixtureSameFamily(d.Categorical(weights), d.Normal(mu, precision**-0.5)), obs=y)


def summed_chain(centers, y):
    d = numpyro.distributions
    moves = numpyro.sample("moves", d.Dirichlet(np.ones((3, 3))))
    mu = numpyro.sample("mu", d.Normal(centers, 1.0))
    sigma = numpyro.sample("sigma", d.HalfNormal(2.0))

    def step(chances, density):
        joint = chances @ moves * density
        return joint / joint.sum(), jax.numpy.log(joint.sum())

    densities = jax.numpy.exp(d.Normal(mu, sigma).log_prob(y[:, None]))
    numpyro.factor("y", jax.lax.scan(step, np.eye(3)[0], densities)[1].sum())


@pytest.mark.slow
@pytest.mark.parametrize(("name", "summed"), [("mixture", summed_mixture), ("hidden_markov", summed_chain)])
def test_sampled_labels_agree_with_nuts_on_the_summed_model(name, summed):
    problem = plain_models.load(name)
    theirs = by_nuts(summed, *problem.args, init_strategy=numpyro.infer.init_to_mean)
    nuts.check_moments(jb.sample(KEY, problem.target()), theirs)
