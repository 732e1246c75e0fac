"""More rows than memory: iterators of chunks, and the same map and merge on Dask."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jbayes as jb
from jbayes.errors import DataError


def chunk(seed, rows=2000, dependent=False):
    """Far from 0, drifting from chunk to chunk, and with a column that is constant in most chunks."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows + seed, 4)) + np.array([1e7, seed, 0, 0])
    x[:, 2] *= seed == 2
    x[:, 3] = x[:, 1] + 1e-7 * x[:, 3] if dependent else x[:, 3]
    return x, x @ [1.0, -2.0, 0.5, 1.0] + rng.normal(size=len(x))


def whole(chunks):
    return tuple(map(np.concatenate, zip(*chunks, strict=True)))


@pytest.mark.slow
@pytest.mark.parametrize("dependent", [False, True])
def test_chunks_give_the_fit_to_all_rows(dependent, no_compilation):
    chunks = [chunk(seed, dependent=dependent) for seed in range(6)]
    state, (x, y) = jb.regression.stream(4).update_from(iter(chunks)), whole(chunks)
    fit = state.fit(alpha=2.0, beta=1.0, standardize=False)
    stacked = np.vstack([x - x.mean(0), np.sqrt(2) * np.eye(4)])
    np.testing.assert_allclose(fit.coef, np.linalg.lstsq(stacked, np.r_[y - y.mean(), np.zeros(4)])[0], rtol=1e-7)
    np.testing.assert_allclose(state.integrate().log_evidence, jb.regression.integrate(x, y).log_evidence, atol=1e-5)
    with no_compilation():
        state.update_from(chunk(seed, dependent=dependent) for seed in range(6, 12))


def test_no_chunk_is_kept():
    jb.regression.stream(4).update(*chunk(0, 20_000))
    tracemalloc.start()
    try:
        state = jb.regression.stream(4).update_from(chunk(seed, 20_000) for seed in range(100))
        assert tracemalloc.get_traced_memory()[1] < 10 * 20_000 * 5 * 8
    finally:
        tracemalloc.stop()
    assert state.weight == 100 * 20_000 + 4950


def test_a_conjugate_pair_reads_chunks_in_each_form():
    counts = np.random.default_rng(0).poisson(3.0, 90)
    chunks = [counts[:30], (counts[30:50],), dict(counts=counts[50:], weights=np.full(40, 2.0)), counts[:0]]
    posterior = jb.conjugate.GammaPoisson(2.0, 1.0).update_from(iter(chunks))
    exact = stats.gamma(2 + counts.sum() + counts[50:].sum(), scale=1 / 131)
    np.testing.assert_allclose([posterior.mean, posterior.std], [exact.mean(), exact.std()])


def test_a_bad_chunk_is_named():
    empty, (x, y) = jb.regression.stream(4), chunk(0)
    frame = pd.DataFrame(x, columns=list("abcd"))
    for chunks, message in (
        ([(x, y), (x, np.where(np.arange(len(y)) == 7, np.nan, y))], r"In chunk 1: y\[7\]"),
        ([(frame, y), (frame[list("bacd")], y)], "Chunk 1 has the columns"),
        ([x], "Chunk 0 must be a tuple"),
        (x, "iterator of chunks"),
    ):
        with pytest.raises(DataError, match=message):
            empty.update_from(chunks)


@pytest.mark.slow
def test_map_and_merge_on_a_local_dask_cluster():
    import dask.array as da
    from dask import delayed
    from dask.distributed import Client, LocalCluster

    x, y = whole([chunk(seed) for seed in range(6)])
    xs, ys = da.from_array(x, (2500, 4)).to_delayed().ravel(), da.from_array(y, 2500).to_delayed()
    empty, prior = jb.regression.stream(4), jb.conjugate.GaussianGamma(0.0, 1e-20, 1.0, 1.0)
    streams = [delayed(empty.update)(*pair) for pair in zip(xs, ys, strict=True)]
    while len(streams) > 1:
        streams = [*streams[2:], delayed(jb.regression.Stream.merge)(*streams[:2])]
    statistics = delayed(sum)([delayed(prior.statistics)(part) for part in ys])
    options = dict(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        state, total = client.compute([streams[0], statistics], sync=True)
    np.testing.assert_allclose(state.fit().coef, jb.regression.fit(x, y).coef, rtol=1e-7)
    posterior = prior.update(total)
    np.testing.assert_allclose([posterior.location, posterior.rate], [y.mean(), 1 + len(y) * y.var() / 2], rtol=1e-9)
