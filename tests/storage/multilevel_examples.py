"""Files with every type that a multilevel formula saves, and what those answered. Later releases must read them.

``python -m tests.storage.multilevel_examples`` writes any that is absent.
"""

import dataclasses
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import jbayes as jb
from jbayes.interop import formula

FILE = Path(__file__).with_name("fixtures") / "multilevel.npz"
GAUSSIAN_FILE = FILE.with_name("gaussian_prediction.npz")
ROWS = {"x": [0.2, 0.7, 0.5], "g": ["a", "new", "c"], "t": [3, 26, 30], "n": [4, 9, 1], "e": [0.0, 0.5, 1.0]}


def answers(saved):
    fit, counts = saved["comparison"].results["full"], saved["prediction"]
    found = fit.predict(ROWS)
    return [found.mean, found.std, counts.mean, fit.summary()["mean"].to_numpy(), saved["comparison"].summary().values]


def thinned(fit):
    """With every 25th draw, which keeps the file small."""

    def thin(value):
        return value[::25] if np.shape(value)[:1] == (fit.result.num_draws,) else value

    arrays = [{k: thin(v) for k, v in vars(e).items() if isinstance(v, np.ndarray)} for e in fit.result.effects]
    effects = tuple(dataclasses.replace(effect, **own) for effect, own in zip(fit.result.effects, arrays, strict=True))
    return dataclasses.replace(fit, result=dataclasses.replace(fit.result, effects=effects))


def write():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": np.linspace(0, 1, 24), "g": list("abc") * 8, "t": rng.permutation(24), "n": 9})
    data = data.assign(e=rng.uniform(size=24), y=rng.binomial(9, 0.4, 24))
    terms = {"full": "s(x, k=4) + (x | g) + ar(t) + offset(e)", "none": "1"}
    found = formula.compare({k: f"cbind(y, n - y) ~ {own}" for k, own in terms.items()}, data, family="binomial")
    found = dataclasses.replace(found, results={name: thinned(fit) for name, fit in found.results.items()})
    results = {"comparison": found, "prediction": found.results["none"].predict(ROWS)}
    jb.save(FILE, {"results": results, "answers": answers(results)})


def write_gaussian():
    data = {"x": [0.0, 0.1, 0.3, 0.4, 0.6, 0.6], "y": [1.0, 1.4, 1.1, 2.0, 1.8, 2.3]}
    found = formula.fit("y ~ x", data).predict(ROWS)
    jb.save(GAUSSIAN_FILE, {"prediction": found, "answers": found.summary().to_numpy(float)})


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        for file, writer in {FILE: write, GAUSSIAN_FILE: write_gaussian}.items():
            if not file.exists():
                writer()
