"""Checkpoints, Ctrl-C, extension and several hosts."""

import errno
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pytest

import jbayes as jb
from jbayes.errors import ConvergenceWarning, StorageError
from jbayes.sampling._chains import Chains
from tests.sampling import jobs


def start(*arguments, **environment):
    command = [sys.executable, "-m", "tests.sampling.jobs", *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=Path(__file__).parents[2], env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    )


def assert_same(first, second):
    np.testing.assert_array_equal(first["m"], second["m"])
    np.testing.assert_array_equal(first.acceptance_rate, second.acceptance_rate)
    np.testing.assert_array_equal(first.converged, second.converged)


@pytest.fixture
def often(monkeypatch):
    jobs.save_after_every_chunk(monkeypatch.setattr)


@pytest.fixture
def ctrl_c():
    """A shell's background job starts with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["single", "batch"])
def test_a_killed_process_resumes_bit_for_bit(name, tmp_path):
    """It dies before its first file is whole, in warm-up, between a write and its renaming, and among the draws.

    A batch also dies when the results of some data sets are written, and their states not yet removed.
    """
    out, sizes = tmp_path / "out.npz", []
    for seed, point in enumerate(["fsync 1", "advance 6", "replace 5", "advance 8"] + ["remove 1"] * (name == "batch")):
        assert start(name, out, tmp_path, KILL=point, PYTHONHASHSEED=str(seed)).wait(300) == -signal.SIGKILL
        sizes.append(sum(path.stat().st_size for path in (tmp_path / name).glob("*.npz")))
    assert sizes[0] == 0 < sizes[1] < sizes[3]
    partial, unbroken = jb.load(tmp_path / name)["m"], jobs.run(name)
    assert start(name, out, tmp_path, PYTHONHASHSEED="9").wait(300) == 0
    assert_same(jb.load(out)[name], unbroken)
    known = ~np.isnan(partial)
    assert known.any()
    np.testing.assert_array_equal(partial[known], unbroken["m"][..., : partial.shape[-1]][known])
    np.testing.assert_array_equal(jb.load(tmp_path / name)["m"], unbroken["m"])
    assert not list((tmp_path / name).glob("*.unfinished"))


@pytest.mark.quick
def test_two_hosts_share_the_work_and_get_the_same_results(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    hosts = [start("single,batch", tmp_path / f"{k}.npz", tmp_path, HOST=str(k), COORDINATOR=address) for k in (0, 1)]
    try:
        assert [host.wait(400) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    first, second = (jb.load(tmp_path / f"{k}.npz") for k in (0, 1))
    mean, sd = jobs.Y.sum(1) / 3.25, 3.25**-0.5
    for name, expected in (("single", mean[0]), ("batch", mean)):
        assert_same(first[name], second[name])
        assert 0.3 < first[f"{name} chunks"] / second[f"{name} chunks"] < 3
        table = first[name].summary()
        assert np.all(np.abs(table["mean"] - expected) < 5 * table["mcse_mean"])
        assert np.all(np.abs(table["sd"] - sd) < 5 * table["mcse_sd"])
    assert len(np.unique(first["single"]["m"][:, -1])) == 51
    for result in (first, second):
        np.testing.assert_allclose(result["evidence"].values["m"], jobs.Y[:3].mean(1), atol=1e-5)
        assert "differ in the key" in result["refusal"]


@pytest.mark.slow
def test_a_checkpoint_of_another_call_is_refused(tmp_path, monkeypatch):
    draws = jobs.run("single", checkpoint=tmp_path)
    others = {
        "the key": dict(key=1),
        "the data": dict(y=jobs.Y + 1e-12),
        "the settings": dict(thin=9),
        "the model": dict(
            model=jb.Model(m=lambda: dist.StudentT(30.0, 0.0, 2.0 + 1e-9), y=lambda m: dist.Normal(m, 1.0))
        ),
        "the model or the kernel": dict(kernel=jb.mcmc.mala()),
    }
    for part, options in others.items():
        with pytest.raises(StorageError, match=f"differs in {part}"):
            jobs.run("single", checkpoint=tmp_path, **options)
    monkeypatch.setattr(Chains, "advance", None)
    same = jb.Model(m=lambda: dist.StudentT(30.0, 0.0, 2.0), y=lambda m: dist.Normal(m, 1.0))
    assert_same(jobs.run("single", checkpoint=tmp_path, model=same, max_memory=1000), draws)


def test_a_call_that_finds_no_start_leaves_the_folder_free(tmp_path):
    nowhere = jb.Model(m=dist.Normal(), y=lambda m: dist.Normal(m, -1.0 - m**2))
    with pytest.raises(jb.errors.JbayesError, match="start"):
        jobs.run("single", checkpoint=tmp_path, model=nowhere)
    assert jobs.run("single", checkpoint=tmp_path).converged


@pytest.mark.usefixtures("often")
def test_a_full_disk_and_a_damaged_file_leave_the_last_good_state(tmp_path, monkeypatch):
    def full(descriptor):
        if len(list(tmp_path.glob("*-1-*.npz"))) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(StorageError, match=r"No space left.*checkpoint is as it was"):
            jobs.run("single", checkpoint=tmp_path)
    assert not list(tmp_path.glob("*.unfinished"))
    victim = sorted(tmp_path.glob("*-1-*.npz"))[1]
    content = bytearray(victim.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    victim.write_bytes(content)
    with pytest.raises(StorageError, match=f"{victim.name} is damaged.*Delete that file"):
        jobs.run("single", checkpoint=tmp_path)
    victim.unlink()
    assert_same(jobs.run("single", checkpoint=tmp_path), jobs.run("single"))


@pytest.mark.usefixtures("often", "ctrl_c")
def test_ctrl_c_keeps_what_was_drawn_and_the_run_can_be_extended(monkeypatch):
    whole = jobs.run("single", min_ess=None)

    def interrupted(name, count, counts=lambda run, _: run.lengths.num_warmup == 200):
        with monkeypatch.context() as patch:
            patch.setattr(Chains, "advance", jobs.signal_at(Chains, "advance", count, signal.SIGINT, counts))
            return jobs.run(name)

    with pytest.raises(KeyboardInterrupt):
        interrupted("single", 2)
    with pytest.warns(ConvergenceWarning, match="interrupted"):
        part = interrupted("single", 12)
    count = part["m"].shape[1]
    assert part.interrupted
    assert 0 < count < 100
    longer = part.extend(100 - count)
    assert_same(longer, whole)
    assert not longer.interrupted

    monkeypatch.setattr("jbayes._backend.workers._cores", lambda: 1)
    with pytest.warns(ConvergenceWarning, match="interrupted"):
        part = interrupted("batch", 60)
    assert 0 < part.converged.sum() < 71
    np.testing.assert_array_equal(np.isnan(part["m"]).any((1, 2)), ~part.converged)
    assert np.isfinite(part["m"][~part.converged]).any()
    with pytest.warns(ConvergenceWarning, match="interrupted before the search for other modes"):
        assert not interrupted("batch", 1, lambda run, _: run.lengths.num_warmup != 200).converged.any()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.slow
def test_running_summaries_judge_a_run_whose_draws_are_not_kept():
    target = jb.Model(x=dist.Normal(1e6, np.array([1.0, 1e-3]))).condition()
    options = dict(kernel=jb.mcmc.random_walk(), num_chains=16, thin=4)
    kept, summed = (jb.sample(jax.random.key(0), target, keep=keep, **options) for keep in (None, ()))
    assert summed.converged
    np.testing.assert_allclose(summed.summary()[["mean", "sd"]], kept.summary()[["mean", "sd"]], rtol=1e-6)
    np.testing.assert_allclose(summed.summary()["ess_bulk"], kept.summary()["ess_bulk"], rtol=0.5)
    modes = jb.Model(m=dist.Normal(0.0, 3.0), y=lambda m: dist.Normal(m**2, 0.2)).condition(y=16.0)
    with pytest.warns(ConvergenceWarning, match="By its running sums, m has R-hat"):
        jb.sample(jax.random.key(0), modes, keep=(), kernel=jb.mcmc.mala(), num_chains=16, thin=1)
