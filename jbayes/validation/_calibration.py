"""Simulation-based calibration (Talts, Betancourt, Simpson, Vehtari and Gelman, 2018).

A parameter that is drawn from the prior ranks uniformly among the draws given its own data.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import bdtr

from jbayes._core import variates
from jbayes._core.inputs import as_array, as_count, label
from jbayes._core.precision import entry_point, tracing
from jbayes._core.records import format_table
from jbayes.errors import ConvergenceWarning, DataError, ModelError
from jbayes.models import Batch, Target
from jbayes.planner import require_latent
from jbayes.sampling import free_entries, sample

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Int

# The truth is ranked among this many draws, so there are 100 ranks. Far apart in their chains, they hardly correlate.
NUM_DRAWS = 99
# The counts that are tested: of ranks below each cut, and of those that near to either end.
_CUTS, _ENDS = np.array([1, 5, 10, 25, 50, 75, 90, 95, 99]), np.array([1, 5, 10, 25])
# The probability that a right sampler fails.
_FALSE_ALARMS = 1e-3
# With fewer, only a gross error would show.
_LEAST_DATA_SETS = 100


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """``ranks`` has, for each component and the joint log density, the truth's rank from 0 to 99 in each data set.

    A component fails if its p-value is below ``threshold``. ``num_unconverged`` data sets are counted like the others.
    """

    ranks: dict[str, Int[np.ndarray, " data_set"]]
    p_values: dict[str, float]
    threshold: float
    reasons: tuple[str, ...]
    num_unconverged: int

    @property
    def calibrated(self) -> bool:
        """Whether no fault was found. A right sampler fails at most once in 1,000 calls."""
        return not self.reasons

    def __repr__(self) -> str:
        rows = [(name, np.mean(abs(own - 49.5) < 45), self.p_values[name]) for name, own in self.ranks.items()]
        table = format_table(["quantity", "90% coverage", "p"], sorted(rows, key=lambda row: row[2]), limit=10)
        count = len(self.ranks["log density"])
        verdict = f"{'Calibrated' if self.calibrated else 'Not calibrated'} on {count:,} data sets."
        notes = [f"The chains of {self.num_unconverged:,} did not converge."] * bool(self.num_unconverged)
        return "\n".join([table, " ".join([verdict, *notes]), *(f"- {reason}" for reason in self.reasons[:5])])


@entry_point
def calibrate(
    key: Array,
    target: Target,
    sampler: Callable[[Array, Batch], Mapping[str, ArrayLike]] = sample,
    *,
    num_data_sets: int = 1000,
) -> Calibration:
    """Simulate data sets from the prior, sample them as one batch, and test where the true values rank.

    The truth is ranked among 99 evenly spaced draws, which are taken to be independent, with ties broken at random.
    Exact binomial tests, with Bonferroni's bound, compare the shares of true values below 9 quantiles and outside 4
    central intervals. The joint log density is tested too, which exposes a sampler that ignores the data. To show a
    fault of half the size takes four times as many data sets.

    Args:
        key: A JAX random key.
        target: It gives the inputs, and the shapes of the observations. Its priors must be proper.
        sampler: Takes a key and a batch, and returns the latent variables' draws, shaped (data set, chain, draw, ...).
            For another kernel, pass ``functools.partial(jb.sample, kernel=...)``.
        num_data_sets: At least 100. With 1,000, a shift of 0.25 sd or a 25% error in the sd nearly always shows.

    >>> target = jb.Model(p=dist.Beta(1.0, 1.0), y=lambda p: dist.Binomial(10, p)).condition(y=3)
    >>> def exact(key, batch):
    ...     y = batch.observations["y"].reshape(-1, 1, 1)
    ...     return {"p": np.random.default_rng(0).beta(1 + y, 11 - y, size=(len(y), 1, 99))}
    >>> jb.validation.calibrate(jax.random.key(0), target, exact).calibrated
    True
    """
    if tracing() or not isinstance(target, Target):
        raise ModelError("calibrate takes one target, as from model.condition(...), and cannot be traced.")
    require_latent(target, "calibrate")
    count = as_count("num_data_sets", num_data_sets, _LEAST_DATA_SETS)
    observed = [name for name, variable in target.variables.items() if variable.role == "observed"]
    if not observed:
        raise ModelError("calibrate needs an observed variable to simulate. Condition on data of the right shape.")
    prior_key, sample_key, tie_key = variates.split(variates.as_key(key), 3)
    truth = target.sample_prior(prior_key, count)
    batch = target.condition_each(**{name: truth[name] for name in observed})
    if batch.faults:
        fault = next(iter(batch.faults.values()))
        raise ModelError(f"The prior gives data that the model refuses: {fault} Use a narrower prior.")
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        draws = sampler(sample_key, batch)
    values = {name: _after_truth(name, truth[name], draws) for name in target.latent}
    # The density depends on the data, so it exposes a sampler that ignores them and returns the prior.
    quantities = {
        label(name, index): x[(slice(None), slice(None), *index)]
        for name, x in free_entries(target, values).items()
        for index in np.ndindex(x.shape[2:])
    } | {"log density": batch.log_density(values)}
    unconverged = np.count_nonzero(~np.asarray(getattr(draws, "converged", True)))
    return _judged(variates.host_generator(tie_key), quantities, int(unconverged))


def _after_truth(name: str, truth: Any, draws: Mapping[str, Any]) -> np.ndarray:
    """For each data set, the true value and then evenly spaced draws."""
    x: Any = as_array(name, draws[name]) if name in draws else np.zeros(0)
    if x.ndim != truth.ndim + 2 or (len(x), *x.shape[3:]) != truth.shape or x.shape[1] * x.shape[2] < NUM_DRAWS:
        raise DataError(
            f"The sampler must return {name} shaped (data set, chain, draw, ...), with {len(truth):,} data sets and at "
            f"least {NUM_DRAWS} draws of each, but it has shape {x.shape}."
        )
    chain, draw = np.divmod(np.linspace(0, x.shape[1] * x.shape[2] - 1, NUM_DRAWS).astype(int), x.shape[2])
    return np.concatenate([truth[:, None], x[:, chain, draw]], axis=1)


def _judged(rng: np.random.Generator, quantities: dict[str, Any], unconverged: int) -> Calibration:
    """Each count is binomial for a right sampler. Bonferroni's bound covers all counts of all quantities."""
    ranks, p_values, reasons, threshold = {}, {}, [], _FALSE_ALARMS / len(quantities)
    levels = np.r_[_CUTS, 2 * _ENDS] / (NUM_DRAWS + 1)
    for name, x in quantities.items():
        # Ties are broken at random, as a discrete variable needs.
        own = ranks[name] = (x[:, 1:] < x[:, :1]).sum(1) + rng.integers((x[:, 1:] == x[:, :1]).sum(1) + 1)
        counts = np.r_[(own[:, None] < _CUTS).sum(0), (np.minimum(own, NUM_DRAWS - own)[:, None] < _ENDS).sum(0)]
        tails = np.minimum(bdtr(counts, len(x), levels), bdtr(len(x) - counts, len(x), 1 - levels))
        p_values[name], worst = min(1.0, 2 * len(levels) * float(tails.min())), int(tails.argmin())
        if lacking := np.count_nonzero(np.isnan(x).any(1)):
            reasons.append(f"{name} is NaN in {lacking:,} data set(s).")
        elif p_values[name] < threshold:
            level, found = levels[worst], counts[worst] / len(x)
            where = f"below the {level:.0%} quantile" if worst < len(_CUTS) else f"outside the {1 - level:.0%} interval"
            reasons.append(f"The true {name} is {where} in {found:.1%} of the data sets, not {level:.0%}.")
    return Calibration(ranks, p_values, threshold, tuple(reasons), unconverged)
