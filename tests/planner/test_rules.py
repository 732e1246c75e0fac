"""A new update is one class and one row of the rules. Printing, the guard, pickling and the evidence then follow."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate

import jbayes as jb
from jbayes._core import variates
from jbayes.planner import _rules
from jbayes.planner._analysis import graph as graphs
from jbayes.planner._analysis.nodes import Unproved, literal
from jbayes.planner._updates.base import ExactDraw, each_chain
from jbayes.planner._updates.draft import Single

Y = np.array([0.7, 2.9, 1.8, 2.2])
MODEL = jb.Model(top=dist.Uniform(0.0, 10.0), y=lambda top: dist.Uniform(0.0, top))


@dataclasses.dataclass(frozen=True, eq=False)
class ParetoDraw(ExactDraw):
    """The upper end θ of n uniform values, under a uniform prior: p(θ) ∝ θ⁻ⁿ from the largest of them up."""

    prior: graphs.Term
    child: graphs.Term

    description = "exact Pareto draw"

    @classmethod
    def derive(cls, draft, name):
        prior, children = draft.graph.terms[name], draft.graph.children(name)
        if [term.kind for term in (prior, *children)] != [dist.Uniform] * 2 or literal(children[0].nodes["low"]) != 0:
            raise Unproved(f"{name} is not the upper end of uniform values")
        return cls(prior, children[0])

    @property
    def names(self):
        return (self.prior.name,)

    @property
    def reason(self):
        return f"it is the upper end of {self.child}"

    @property
    def count(self):
        return self.child.nodes["value"].size

    def _ends(self, point):
        return jnp.stack([point[self.child.nodes["value"]].max(), point[self.prior.nodes["high"]]])

    def step_all(self, key, targets, states, tuning):
        first, last = each_chain(self._ends, targets, states) ** (1 - self.count)
        new = (first + variates.uniform(key, first.shape) * (last - first)) ** (1 / (1 - self.count))
        return {self.prior.name: new}, jb.mcmc.Info()

    def log_ratio(self, point, values):
        return self.count * jnp.log(point.inputs[self.prior.name] / values[self.prior.name])

    def typical(self, point):
        return {self.prior.name: self._ends(point).mean()}

    def excess(self, point):
        first, last = self._ends(point) ** (1 - self.count)
        return jnp.log((first - last) / (self.count - 1)) + self.count * jnp.log(point.inputs[self.prior.name])


class Miscounted(ParetoDraw):
    count = 5


@pytest.fixture
def add_rule(monkeypatch):
    """Equal models share their cached plans, so a rule must not meet or outlive any."""
    graphs._graph.cache_clear()
    yield lambda kind: monkeypatch.setattr(_rules, "RULES", [*_rules.RULES, Single(graphs.is_positive, kind.derive)])
    graphs._graph.cache_clear()


@pytest.mark.slow
def test_one_row_adds_an_update(add_rule, assert_moments):
    add_rule(ParetoDraw)
    target = MODEL.condition(y=Y)
    plan = pickle.loads(pickle.dumps(jb.plan(target)))
    assert repr(plan) == "top: exact Pareto draw\n    it is the upper end of y ~ Uniform"
    mass, first, second = (integrate.quad(lambda t, k=k: t ** (k - 4) / 10, Y.max(), 10)[0] for k in range(3))
    draws = jb.sample(jax.random.key(0), target, kernel=plan)
    assert_moments(draws["top"], first / mass, np.sqrt(second / mass - (first / mass) ** 2))
    evidence = jb.evidence.compute(jax.random.key(0), target)
    assert (evidence.method, evidence.log_evidence) == ("exact", pytest.approx(np.log(mass), abs=1e-10))


@pytest.mark.slow
def test_the_guard_checks_an_added_update(add_rule):
    add_rule(Miscounted)
    assert "the exact Pareto draw failed a numerical check" in repr(jb.plan(MODEL.condition(y=Y)))
