"""Awkward problems that share one shape, so that a whole batch of them compiles once."""

import numpy as np
import pytest


def _awkward(rng, kind, count, width):
    x = rng.normal(size=(count, width))
    coef = rng.normal(size=width) * (rng.random(width) < 0.6)
    noise, weights = rng.standard_t(3, count), np.ones(count)
    if kind in ("ties", "exact ties"):
        x, coef, noise = rng.integers(0, 3, x.shape) * 1.0, np.round(2 * coef), np.round(noise / 2)
    if kind == "duplicate columns":
        x[:, 3], x[:, 4] = x[:, 0], -2 * x[:, 1]
    if kind == "dummies":
        x[:, :3] = np.eye(3)[rng.integers(0, 3, count)]
    if kind == "constant columns":
        x[:, 1], x[:, 2] = 0.1, 0.0
    if kind == "correlated":
        x = x[:, :1] + 0.01 * x
    if kind == "powers":
        x = rng.random((count, 1)) ** np.arange(1, width + 1)
    if kind == "mixed units":
        x, coef = x * np.logspace(-2, 2, width), coef / np.logspace(-2, 2, width)
    if kind == "weights":
        weights = rng.integers(0, 4, count) * rng.random(count)
        weights[0] = 1
    if kind == "few rows":
        weights[rng.integers(1, 5) :] = 0
    y = x @ coef + 1 + noise * (not kind.startswith("exact"))
    if kind == "duplicate rows":
        x[count // 2 :], y[count // 2 :] = x[: count // 2], y[: count // 2]
    if kind == "constant y":
        y[:] = 7
    if kind == "binary y":
        y = (y > np.median(y)) * 1.0
    return x, y, weights


@pytest.fixture(scope="session")
def awkward():
    """``awkward(count, width, repeats)`` gives the kind of each problem, x, y and the weights."""
    kinds = ["plain", "ties", "exact", "exact ties", "duplicate columns", "dummies", "constant columns", "correlated"]
    kinds += ["powers", "mixed units", "weights", "few rows", "duplicate rows", "constant y", "binary y"]

    def make(count, width, repeats, seed=0):
        rng = np.random.default_rng(seed)
        problems = [_awkward(rng, kind, count, width) for kind in kinds * repeats]
        return kinds * repeats, *map(np.array, zip(*problems, strict=True))

    return make
