import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan

import jbayes as jb
from tests.planner.geweke import geweke
from tests.planner.zoo import ZOO, prior_of

QUICK = "regression", "rates"


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.quick) if n in QUICK else n for n in ZOO])
def test_the_expected_updates_keep_the_joint_distribution(name):
    variables, updates = ZOO[name]
    plans = []

    def planned(target):
        plans.append(jb.plan(target))
        return plans[0]

    p, moved = geweke(*prior_of(variables), planned)
    assert p > 1e-3
    assert moved > 0.3
    # The draws are judged first, so that a planted fault shows whether they alone would give it away.
    found = {frozenset(block.names): block.update for block in plans[0].blocks}
    assert found.keys() == {frozenset(names.split()) for names in updates}, plans[0]
    assert all(words in found[frozenset(names.split())] for names, words in updates.items()), plans[0]


@pytest.mark.slow
def test_a_markov_chain_is_drawn_whole_and_keeps_the_joint_distribution(lowers_for_cuda):
    def model():
        moves = numpyro.sample("moves", dist.Dirichlet(np.eye(3) + 1))
        mu = numpyro.sample("mu", dist.Normal(np.arange(3.0), 1.0))

        def step(state, _):
            state = numpyro.sample("state", dist.Categorical(moves[state]))
            numpyro.sample("y", dist.Normal(mu[state], 1.0))
            return state, None

        scan(step, 0, None, length=8)

    def planned(target):
        plan = jb.plan(target)
        assert all(words in repr(plan) for words in ("backward sampling", "exact Dirichlet", "exact Gaussian"))
        return plan

    prior = jb.from_numpyro(model)
    p, moved = geweke(prior, ["y"], planned)
    assert p > 1e-3
    assert moved > 0.3
    lowers_for_cuda(lambda key, y: jb.sample(key, prior.condition(y=y))["mu"], jax.random.PRNGKey(0), np.ones(8))


@pytest.mark.slow
def test_a_conditional_that_is_off_by_a_fifth_of_its_sd_fails():
    variables = dict(rate=dist.Gamma(2.0, 1.0), y=lambda rate: dist.Poisson(rate).expand([3]))

    def wrong(target):
        return jb.mcmc.gibbs({"rate": lambda y: dist.Gamma(2.6 + y.sum(), 4.0)})

    assert geweke(*prior_of(variables), wrong)[0] < 1e-6
