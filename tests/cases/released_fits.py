"""Formula fits as version 462786c saved them, and what it predicted from them. The files never change.

They were written by running this file with that version on the path.
"""

import contextlib
import io
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jbayes as jb
from jbayes.cli import main
from jbayes.interop import formula

FOLDER = Path(__file__).parent / "fixtures"
ROWS = {"x": [1.5, 2.5, 3.5, 3.0], "z": [1.5, 3.0, 2.5, 1.8], "site": ["a", "b", "c", "a"], "g": ["u", "v", "u", "v"]}


def answers(fit):
    found = fit.predict(ROWS)
    return np.concatenate([found.mean, found.std, found.latent_std, fit.summary().to_numpy().ravel()])


def write():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.uniform(1, 4, 48), "z": rng.uniform(1, 4, 48), "site": list("abc") * 16})
    data = data.assign(g=list("uv") * 24, y=np.sin(data.x) + data.z * (data.site == "b") + 0.3 * rng.normal(size=48))
    fits = {
        "plain": formula.fit("y ~ x + z * site", data),
        "bases": formula.fit("y ~ bspline(x, 5):g + C(site, Sum) + poly(z, 2) + cr(z, df=3) + scale(x)", data),
        "logical": formula.fit("y ~ I((x > 2) + (z > 2)) + I(-(x > 3)) + C((x > 2) * (z > 2))", data),
        "ard": formula.fit("y ~ x + z * site", data, ard=True),
        "sampled": formula.fit("y ~ x + z", data, noise="student_t", key=jax.random.key(0)),
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(SystemExit):
        data.to_csv(file := f"{folder}/data.csv", index=False)
        with contextlib.redirect_stdout(io.StringIO()):
            main(["fit", file, "y ~ x + z * site", "--by", "g", "--save", str(FOLDER / "released-groups.npz")])
    jb.save(FOLDER / "released-fits.npz", fits)
    groups = jb.load(FOLDER / "released-groups.npz").fits
    np.savez(FOLDER / "released-answers.npz", **{name: answers(fit) for name, fit in (fits | groups).items()})


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        write()
