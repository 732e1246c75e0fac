import json
import os

import jax
import numpy as np
import pytest
from scipy import stats

import jbayes as jb
from jbayes.errors import DataError, StorageError
from jbayes.storage._types import TYPES
from tests.storage import examples, multilevel_examples

VERSIONS = sorted(examples.FIXTURES.glob("version*"))


def header_of(path):
    with np.load(path) as arrays:
        return arrays["header"].tobytes().decode()


def rewritten(path, old, new):
    with np.load(path) as arrays:
        header = np.frombuffer(header_of(path).replace(old, new).encode(), np.uint8)
        np.savez(changed := path.with_name("changed.npz"), **{**arrays, "header": header})
    return changed


@pytest.mark.quick
@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_files_of_every_version_give_the_answers_that_they_gave(folder, tmp_path):
    loaded, expected = jb.load(folder / "results.npz", functions=[examples.hinge]), np.load(folder / "answers.npz")
    jb.save(tmp_path / "again.npz", loaded)
    for saved in (loaded, jb.load(tmp_path / "again.npz", functions=[examples.hinge])):
        for name, own in examples.answers(saved).items():
            for k, leaf in enumerate(jax.tree.leaves(own)):
                np.testing.assert_allclose(leaf, expected[f"{name} {k}"], rtol=1e-7, atol=1e-12, err_msg=name)
        assert saved["batch"].labels == (examples.DAYS[0], examples.DAYS[-1])
        assert all(repr(result) for result in saved.values())
    for name in ("checkpoint", "batch-checkpoint"):
        np.testing.assert_array_equal(jb.load(folder / name)["m"], expected[name])


def test_saved_multilevel_fits_answer_as_they_did():
    saved = jb.load(multilevel_examples.FILE)
    for found, expected in zip(multilevel_examples.answers(saved["results"]), saved["answers"], strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9)
    saved = jb.load(multilevel_examples.GAUSSIAN_FILE)
    np.testing.assert_allclose(saved["prediction"].summary().to_numpy(float), saved["answers"], rtol=1e-9)


def test_the_fixtures_hold_every_type():
    formulas = multilevel_examples.FILE, multilevel_examples.GAUSSIAN_FILE
    headers = "".join(map(header_of, [*(folder / "results.npz" for folder in VERSIONS), *formulas]))
    assert [name for name in TYPES if f'"type": {json.dumps(name)}' not in headers] == []


@pytest.mark.slow
def test_loaded_draws_go_on_with_their_target(tmp_path, assert_moments):
    model = jb.Model(
        m=examples.dist.Normal(0.0, 1.0), rows=lambda m, y: m + y, y=lambda m: examples.dist.Normal(m, 1.0)
    )
    target, path = model.condition(y=np.ones(24)), tmp_path / "draws"
    draws = jb.sample(jax.random.key(0), target, num_chains=8)
    jb.save(path, draws)
    with pytest.raises(KeyError, match="target=target"):
        jb.load(path)["rows"]
    with pytest.raises(DataError, match="need their model"):
        jb.load(path).extend(5)
    with pytest.raises(StorageError, match="other data"):
        jb.load(path, target=model.condition(y=np.zeros(24)))
    longer = jb.load(path, target=target).extend(500)
    np.testing.assert_array_equal(longer["rows"][:, :500], draws["rows"])
    assert len(np.unique(longer["m"])) == 8000
    assert_moments(longer["m"][:, 500:], 24 / 25, 0.2)


@pytest.mark.slow
@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_draws_of_every_version_can_be_extended(folder, tmp_path):
    saved, precision = jb.load(folder / "results.npz", functions=[examples.hinge]), np.linspace(0.01, 15, 3000)
    jb.save(tmp_path / "draws", saved["draws"])
    found = jb.load(tmp_path / "draws", target=examples.MODEL.condition(y=(y := examples.Y))).extend(3000)["m"]
    np.testing.assert_array_equal(found[:, :12], saved["draws"]["m"])
    weights = [s * np.exp(-s) * stats.multivariate_normal(cov=1 + np.eye(len(y)) / s).pdf(y) for s in precision]
    expected = np.average(precision * y.sum() / (1 + len(y) * precision), weights=weights)
    assert abs(found.mean() - expected) < 4 * jb.diagnostics.mcse_mean(found) < 0.03


def test_a_file_is_refused_with_its_cause(tmp_path):
    path = tmp_path / "fit.npz"
    jb.save(path, jb.regression.fit(examples.X, examples.Y, basis=jb.basis.from_function(examples.hinge, at=0.3)))
    with pytest.raises(StorageError, match=r"the function hinge\. Pass it in functions="):
        jb.load(path)
    for old, new, message in (
        (f'"version": {examples.VERSION}', '"version": 99', "format version 99. Upgrade"),
        ('"regression.Fit"', '"os.system"', "does not know"),
        ('"coef"', '"__class__"', "damaged"),
    ):
        with pytest.raises(StorageError, match=message):
            jb.load(rewritten(path, old, new), functions=[examples.hinge])
    np.savez(tmp_path / "pickled.npz", header=np.array([{}], object))
    (tmp_path / "cut.npz").write_bytes(path.read_bytes()[:-100])
    for name in ("pickled.npz", "cut.npz"):
        with pytest.raises(StorageError, match="damaged"):
            jb.load(tmp_path / name)


def test_a_failed_save_leaves_the_old_file(tmp_path):
    jb.save(path := tmp_path / "a.npz", {"x": np.arange(3), "=1+1": "text"})
    for result in (examples.MODEL, np.array([print])):
        with pytest.raises(StorageError, match="cannot be saved"):
            jb.save(path, result)
    assert jb.load(path)["=1+1"] == "text"
    assert os.listdir(tmp_path) == ["a.npz"]
