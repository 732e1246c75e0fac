import numpy as np
import pytest
from scipy import stats

from jbayes._core.precision import precision_scope
from jbayes.diagnostics._check import check_each
from jbayes.diagnostics._ranks import rank


@pytest.mark.parametrize("draws", [1, 2, 250, 30_000, 40_000])
def test_scores_are_those_of_average_ranks(draws):
    """Values that differ only in their last bits are the hard case for the quick sort."""
    z = np.random.default_rng(0).normal(size=(4, draws))
    x = np.stack([z, 1e13 + z, -1e15 + z, z.round(), z * 1e-320, np.where(z > 1, np.inf, z), np.sign(z) * 0.0, z**9])
    ranked = rank(x)
    flat = x.reshape(len(x), -1)
    np.testing.assert_array_equal(ranked.ordered, np.sort(flat))
    for found, values in ((ranked.bulk, flat), (ranked.folded, np.abs(flat - np.median(flat, 1, keepdims=True)))):
        expected = stats.norm.ppf((stats.rankdata(values, axis=1) - 3 / 8) / (flat.shape[1] + 1 / 4))
        np.testing.assert_allclose(found.reshape(flat.shape), expected, atol=1e-12)


def test_each_fault_of_a_small_data_set_is_found_among_sound_ones():
    x = np.random.default_rng(0).normal(size=(8, 40, 100, 2))
    x[1, 3, :, 0] = 0.1
    x[2, 5, 7, 1] = np.nan
    x[3, 5, 7, 1] = -np.inf
    x[4, :20, :, 1] += 1
    x[5, :, :, 0] = x[5, :, ::20, 0].repeat(20, 1)
    with precision_scope(np.float64):
        converged, shortfall, ess, _ = check_each({"x": x}, None, (), exactly=True)
    assert converged.tolist() == [True, False, False, False, False, False, True, True]
    assert (shortfall[converged] == 1).all()
    assert (ess[converged] > 3000).all()
    assert ess[5] < 400
