"""Error rates of the verdict. Autocorrelated exact draws stand in for NUTS, so that many seeds are cheap."""

import collections

import numpy as np
import pytest
import scipy.signal
import scipy.stats

from jbayes.diagnostics._components import Components
from jbayes.validation._compare import compare
from jbayes.validation._crosscheck import _judge

SHAPES = {
    "normal": lambda z: z,
    "skewed": lambda z: -scipy.special.log_ndtr(z),
    "lognormal": np.exp,
    "cauchy": lambda z: np.tan(np.pi * (scipy.special.ndtr(z) - 0.5)),
}


def chains(rng, shape, rho):
    noise = rng.normal(size=shape)
    noise[:, 1:] *= np.sqrt(1 - rho**2)
    return scipy.signal.lfilter([1], [1, -rho], noise, axis=1)


def verdicts(repeats, name, shape=(4, 1000, 1), rho=0.2, change=lambda x: x, circular=()):
    found = collections.Counter()
    for seed in range(repeats):
        rng = np.random.default_rng(seed)
        ours, theirs = SHAPES[name](chains(rng, shape, rho)), SHAPES[name](chains(rng, (12, 750, shape[2]), 0.3))
        ours[..., 0] = change(ours[..., 0])
        ours, theirs = Components({"x": ours}, circular), Components({"x": theirs}, circular)
        found[_judge(compare(ours, theirs), ours.names(), [], 0)[0]] += 1
    return found


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_good_draws_agree(name):
    assert verdicts(60, name, (4, 1000, 2))["agrees"] >= 57


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "rho"), [((4, 1000, 50), 0.2), ((4000, 1, 2), 0.0), ((2000, 12, 2), 0.95)])
def test_many_parameters_and_many_short_chains_agree(shape, rho):
    assert verdicts(20, "normal", shape, rho)["agrees"] >= 19


CHANGES = {
    "shift": lambda x: x + 0.2 * x.std(),
    "wider": lambda x: np.median(x) + 1.2 * (x - np.median(x)),
    "narrower": lambda x: np.median(x) + 0.8 * (x - np.median(x)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("change", CHANGES)
def test_errors_are_rejected(name, change):
    found = verdicts(20, name, change=CHANGES[change])
    assert found["disagrees"] >= 19
    assert found["agrees"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("draws", "rho"), [(1, 0.0), (25, 0.0), (100, 0.0), (1000, 0.99)])
def test_weak_draws_do_not_hide_an_error(change, draws, rho):
    assert verdicts(40, "normal", (4, draws, 1), rho, CHANGES[change])["agrees"] <= 2


def test_poorly_mixed_draws_are_inconclusive_not_wrong():
    assert verdicts(40, "normal", rho=0.995)["inconclusive"] >= 38


def test_a_few_wild_draws_do_not_agree():
    def spoil(x):
        x[0, ::250] = 25
        return x

    assert verdicts(5, "normal", change=spoil)["agrees"] == 0


def test_whole_turns_of_an_angle_do_not_count():
    assert verdicts(20, "normal", change=lambda x: x % (2 * np.pi), circular=["x"])["agrees"] >= 19
    assert verdicts(5, "normal", change=lambda x: x + 0.2, circular=["x"])["disagrees"] == 5


def discrete_verdicts(repeats, ours, theirs, entries, rho=0.6):
    found = collections.Counter()
    for seed in range(repeats):
        rng = np.random.default_rng(seed)
        sides = ((ours, (4, 2000, entries), 0.2), (theirs, (12, 750, entries), rho))
        a, b = (Components({"k": f(scipy.special.ndtr(chains(rng, shape, r))).astype(int)}) for f, shape, r in sides)
        found[_judge(compare(a, b), a.names(), [], 0)[0]] += 1
    return found


@pytest.mark.slow
def test_labels_from_fair_to_never_seen_agree():
    def labels(u):
        return (u < np.geomspace(1e-6, 0.5, 40)) * np.resize([1, 2], 40)

    assert discrete_verdicts(20, labels, labels, 40)["agrees"] >= 19


@pytest.mark.parametrize(("ours", "theirs"), [(0.6, 0.5), (0.05, 0.0), (0.0, 0.05), (0.0, 1.0)])
def test_a_wrong_probability_is_rejected(ours, theirs):
    assert discrete_verdicts(10, lambda u: u < ours, lambda u: u < theirs, 1)["disagrees"] == 10


def test_counts_agree_and_a_wrong_spread_does_not():
    poisson, narrower = scipy.stats.poisson(9).ppf, scipy.stats.binom(25, 0.36).ppf
    assert discrete_verdicts(10, poisson, poisson, 1)["agrees"] >= 9
    assert discrete_verdicts(10, narrower, poisson, 1)["disagrees"] == 10
