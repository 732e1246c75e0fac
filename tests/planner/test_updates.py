import numpyro.distributions as dist
import pytest

import jbayes as jb
from tests.planner.geweke import geweke
from tests.planner.zoo import ZOO, prior_of


@pytest.mark.parametrize("name", ZOO)
def test_the_expected_updates_keep_the_joint_distribution(name):
    variables, updates = ZOO[name]

    def planned(target):
        plan = jb.plan(target)
        found = {frozenset(block.names): block.update for block in plan.blocks}
        assert found.keys() == {frozenset(names.split()) for names in updates}, plan
        assert all(words in found[frozenset(names.split())] for names, words in updates.items()), plan
        return plan

    p, moved = geweke(*prior_of(variables), planned)
    assert p > 1e-3
    assert moved > 0.3


def test_a_slightly_wrong_conditional_fails():
    variables = dict(rate=dist.Gamma(2.0, 1.0), y=lambda rate: dist.Poisson(rate).expand([3]))

    def wrong(target):
        return jb.mcmc.gibbs({"rate": lambda y: dist.Gamma(2.3 + y.sum(), 4.0)})

    assert geweke(*prior_of(variables), wrong)[0] < 1e-6
