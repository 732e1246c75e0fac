"""``jb.regression.select``."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from scipy.special import gammaln, logit

from jbayes import diagnostics
from jbayes._backend import map_problems
from jbayes._core import variates
from jbayes._core.inputs import as_count, as_positive, as_probability, require_finite, warn
from jbayes._core.precision import entry_point, tracing
from jbayes._core.records import format_table
from jbayes.basis import Basis, identity
from jbayes.errors import ConvergenceWarning, DataError
from jbayes.regression._g_prior import FixedG, ZellnerSiow, gauss_rule, least_unexplained
from jbayes.regression._problem import as_problem, input_names, new_design
from jbayes.regression._subsets import BLOCK, Moments, Prior, advance_chain, enumerate_subsets
from jbayes.results import Evidence, Fingerprint, Prediction, fingerprint

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float

# Each column doubles the subsets to enumerate. A chain holds an M × M tableau, and each change to it costs O(M²).
_MOST_ENUMERATED, _MOST_COLUMNS = 20, 1000
# Enough chains that the spread of their means is a fair Monte Carlo error.
_CHAINS = 64
# The subsets that a prediction mixes, each of which costs a solve, and those that the result lists.
_MEMBERS, _LISTED = 1024, 100


@dataclasses.dataclass(frozen=True)
class _Data:
    """The means, the norms about them, and the Gram matrix of the normalised columns and, last, y."""

    rows: int
    mean: Float[np.ndarray, " m+1"]
    norm: Float[np.ndarray, " m+1"]
    gram: Float[np.ndarray, "m+1 m+1"]
    fingerprint: Fingerprint
    basis: Basis | None
    num_inputs: int
    labels: tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """The posterior over which columns matter. ``coef``, ``intercept`` and ``covariance`` are averaged over subsets.

    ``subsets`` are the 100 most probable, as rows of flags, with their ``probabilities``. From Gibbs chains those are
    frequencies in the draws, ``inclusion_se`` is the Monte Carlo error, and ``log_evidence`` is NaN.
    """

    inclusion: Float[np.ndarray, " m"]
    inclusion_se: Float[np.ndarray, " m"]
    coef: Float[np.ndarray, " m"]
    intercept: float
    covariance: Float[np.ndarray, "m m"]
    subsets: Bool[np.ndarray, "subset m"]
    probabilities: Float[np.ndarray, " subset"]
    log_evidence: float
    method: str
    converged: bool
    _data: _Data
    _g: float | None
    _members: tuple[np.ndarray, np.ndarray]

    @property
    def evidence(self) -> Evidence:
        """The evidence of the whole average, under p(σ²) = 1/σ², for ``jb.evidence.compare``."""
        data, improper = self._data.fingerprint, ("intercept", "noise_variance")
        return Evidence(np.float64(self.log_evidence), np.float64(0), data, "exact", improper=improper)

    @entry_point
    def predict(self, x: ArrayLike) -> Prediction:
        """The mixture over g and up to 1,024 subsets, which are picked at even steps through the posterior."""
        data, (subsets, masses) = self._data, self._members
        rows, outside = new_design(x, data.basis, data.num_inputs, data.labels, warns=True)
        rows, fits = (np.asarray(rows) - data.mean[:-1]) / data.norm[:-1], []
        for inside in subsets:
            inverse, own = np.linalg.inv(data.gram[:-1, :-1][inside][:, inside]), rows[..., inside]
            cross = data.gram[-1, :-1][inside]
            fits.append((own @ inverse @ cross, np.sum(own @ inverse * own, -1), 1 - cross @ inverse @ cross))
        fitted, leverage, unexplained = (np.stack(part, -1) for part in zip(*fits, strict=True))
        unexplained = np.clip(unexplained, least_unexplained(unexplained.dtype), 1)
        if self._g is None:
            u, weights = (part.T.astype(fitted.dtype) for part in gauss_rule(data.rows, unexplained, subsets.sum(1)))
        else:
            u, weights = np.full((2, 1, len(subsets)), [[[1 / (1 + self._g)]], [[1]]], fitted.dtype)
        variance = (unexplained + u * (1 - unexplained)) / (data.rows - 1)
        curve = variance * (1 / data.rows + (1 - u) * leverage[..., None, :])
        members = np.broadcast_arrays((1 - u) * fitted[..., None, :], np.sqrt(curve), np.sqrt(variance))
        location, latent, noise = (data.norm[-1] * part.reshape(*fitted.shape[:-1], u.size) for part in members)
        mixture: Any = np.full((1, 1), data.rows - 1.0), (weights * masses).reshape(1, -1), outside
        return Prediction(data.mean[-1] + location, latent, noise, *mixture)

    def __repr__(self) -> str:
        inputs = input_names(self._data.labels, self._data.num_inputs)
        names = (self._data.basis or identity()).names(inputs)
        rows = zip(names, self.inclusion, self.coef, np.sqrt(np.diagonal(self.covariance)), strict=True)
        table = format_table(["term", "inclusion", "mean", "sd"], sorted(rows, key=lambda row: -row[1]))
        return f"{table}\nBy {self.method}." + " The chains have not converged." * (not self.converged)


@entry_point
def select(
    x: ArrayLike,
    y: ArrayLike,
    *,
    basis: Basis | None = None,
    g: float | None = None,
    prior_inclusion: ArrayLike = 0.5,
    key: Array | None = None,
    num_draws: int = 500,
) -> Selection:
    """Which columns matter: a subset's weights are N(0, gσ²(ΦᵀΦ)⁻¹), with a flat intercept and p(σ²) ∝ 1/σ².

    Up to 20 columns, every subset is enumerated. Up to 1,000, there are 64 Gibbs chains. A subset whose columns depend
    on each other has no such prior, and gets probability 0.

    It takes one problem, without weights. With a given ``g``, a share 1/(1 + g) of the explained variance counts as
    noise. Up to 10 columns, ``predict`` mixes every subset.

    Args:
        x: Inputs, (N,) or (N, D).
        y: Targets, (N,).
        basis: Features of x to select among. By default its columns.
        g: By default it is integrated out under InverseGamma(1/2, N/2), the prior of Zellner and Siow (1980).
        prior_inclusion: The prior probability of each column, or of all. At ½, all subsets are equally likely.
        key: For the chains. By default ``jax.random.key(0)``.
        num_draws: The sweeps that each chain keeps, after a quarter as many.

    >>> x = np.random.default_rng(0).normal(size=(50, 4))
    >>> (jb.regression.select(x[:, :3], x[:, 0] + x[:, 3]).inclusion > 0.5).tolist()
    [True, False, False]
    """
    if tracing():
        raise DataError("regression.select cannot be traced. Call it outside jit, vmap and grad.")
    data = _summarize(x, y, basis)
    size, inclusion = len(data.gram) - 1, as_probability("prior_inclusion", prior_inclusion)
    g = None if g is None else as_positive("g", g)
    if (g is not None and np.ndim(g)) or inclusion.shape not in ((), (size,)):
        raise DataError(f"g must be one number, and prior_inclusion one number or one for each of {size} columns.")
    g_prior = ZellnerSiow.of(data.rows, size, data.gram.dtype) if g is None else FixedG(np.float64(data.rows - 1), g)
    prior = Prior(g_prior, np.broadcast_to(logit(inclusion), size))
    count = as_count("num_draws", num_draws, 1)
    if size <= _MOST_ENUMERATED:
        moments, weights, log_factor = jax.device_get(enumerate_subsets(data.gram, prior))
        error, method, converged = np.zeros(size), "enumeration", True
        # The bits of a subset's number are its flags.
        packed = np.arange(len(weights), dtype="<u4")[:, None].view(np.uint8)
    else:
        states, moments, error, converged = _by_chains(jax.random.key(0) if key is None else key, data, prior, count)
        packed, counts = np.unique(np.packbits(states.reshape(-1, size), 1, "little"), axis=0, return_counts=True)
        weights, method, log_factor = counts / counts.sum(), "gibbs", np.nan
    top = np.argpartition(weights, -min(_LISTED, len(weights)))[-_LISTED:]
    top = top[np.argsort(-weights[top])]
    if len(weights) <= _MEMBERS:
        picked, masses = np.flatnonzero(weights), weights[weights > 0]
    else:
        marks = np.searchsorted(np.cumsum(weights), (np.arange(_MEMBERS) + 0.5) / _MEMBERS)
        picked, masses = np.unique(marks, return_counts=True)
    units, half = data.norm[-1] / data.norm[:-1], (data.rows - 1) / 2
    coef, covariance = moments.first * units, moments.second - np.outer(moments.first, moments.first)
    # Where y has no noise, this difference is lost in rounding.
    np.fill_diagonal(covariance, np.maximum(covariance.diagonal(), np.finfo(coef.dtype).eps * moments.first**2))
    empty = gammaln(half) - half * (math.log(math.pi) + 2 * math.log(data.norm[-1])) - math.log(data.rows) / 2
    return Selection(
        np.minimum(moments.inclusion, 1),
        error,
        coef,
        data.mean[-1] - data.mean[:-1] @ coef,
        (covariance + covariance.T) / 2 * units * units[:, None],
        np.unpackbits(packed[top], 1, size, "little").astype(bool),
        weights[top],
        empty + log_factor,
        method,
        converged,
        data,
        None if g is None else float(g),
        (np.unpackbits(packed[picked], 1, size, "little").astype(bool), masses / masses.sum()),
    )


def _summarize(x: Any, y: Any, basis: Any) -> _Data:
    problem = as_problem(x, y, None, basis)
    if problem.batch:
        raise DataError(f"select takes one problem, not a batch of shape {problem.batch}. Loop over them.")
    count, size = problem.design.shape
    if not 1 <= size <= _MOST_COLUMNS or count < 4:
        raise DataError(f"select needs 4 or more rows and 1 to {_MOST_COLUMNS:,} columns, not {count:,} and {size:,}.")
    require_finite("x", problem.design)
    require_finite("y", problem.y)
    rows = np.column_stack([problem.design, problem.y])
    mean = rows[0] + (rows - rows[0]).mean(0)
    unit = np.abs(rows - mean).max(0)
    varies = unit > 4 * np.finfo(rows.dtype).eps * np.abs(mean)
    if not varies[-1]:
        raise DataError("y is constant, so no column can explain anything, and the noise is not identified.")
    rows = np.where(varies, rows - mean, 0) / np.where(varies, unit, 1)
    norm = np.where(varies, np.linalg.norm(rows, axis=0), 1)
    data = fingerprint(problem.y, np.ones(count))
    gram = rows.T @ rows / norm / norm[:, None]
    norm *= np.where(varies, unit, 1)
    return _Data(count, mean, norm, gram, data, problem.basis, problem.num_inputs, problem.labels)


def _by_chains(key: Any, data: _Data, prior: Prior, count: int) -> tuple[np.ndarray, Moments, np.ndarray, bool]:
    """The states, shaped (chain, draw, column), the moments, the errors of the inclusions, and the verdict."""
    key, size, blocks = variates.as_key(key), len(data.gram) - 1, -(-count // BLOCK)
    # The starts range from empty to half full.
    fullness = np.linspace(0, min(0.5, data.rows / (2 * size)), _CHAINS)[:, None]
    inside = np.asarray(variates.uniform(variates.fold_in(key, 2**31), (_CHAINS, size))) < fullness
    shared = {"key": (key, ()), "gram": (data.gram, ()), "prior": (prior, ())}
    kept, sums_by_chain = [], None
    for block in range(-max(blocks // 4, 1), blocks):
        indices = np.arange(_CHAINS, dtype=np.uint32) + np.uint32(_CHAINS * (block + blocks + 1))
        own = {"index": (indices, (_CHAINS,)), "inside": (inside, (_CHAINS,))}
        states, logs, sums = map_problems(advance_chain, item_bytes=1 << 17, batching="loop", **own, **shared)
        inside = states[:, -1]
        if block >= 0:
            kept.append((states, logs))
            sums_by_chain = sums if sums_by_chain is None else jax.tree.map(np.add, sums_by_chain, sums)
    means: Any = jax.tree.map(lambda total: total / (blocks * BLOCK), sums_by_chain)
    states, logs = (np.concatenate(part, 1) for part in zip(*kept, strict=True))
    verdict = diagnostics.check({"column": states.astype(np.int8), "log posterior": logs})
    error = np.std(means.inclusion, axis=0, ddof=1) / math.sqrt(_CHAINS)
    converged = bool(verdict.converged or np.all(states == states[0, 0]))
    if not converged:
        warn(" ".join(["The chains have not converged.", *verdict.reasons, "Raise num_draws."]), ConvergenceWarning)
    return states, jax.tree.map(lambda mean: mean.mean(0), means), error, converged
