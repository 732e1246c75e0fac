"""Estimates and a verdict from sums over blocks of draws, for variables whose draws are not kept.

R-hat and ESS are those of the values and of their squared deviations, where kept draws would have them of ranks.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes._core.inputs import label
from jbayes._core.records import record
from jbayes.diagnostics._ess import MIN_ESS, ess_of_batches
from jbayes.diagnostics._rhat import as_superchains, potential_scale_reduction, rhat_shortfall

if TYPE_CHECKING:
    from jaxtyping import Float

# The fourth power gives the error of the sd.
POWERS = 4
# All chains together have about this many blocks, which are long enough to count as independent.
_BLOCKS, _SHORTEST_BLOCK = 64, 16


def num_blocks(num_chains: int, num_draws: int) -> int:
    """The blocks of one chain, an even number."""
    return 2 * max(1, min(_BLOCKS // (2 * num_chains), num_draws // (2 * _SHORTEST_BLOCK)))


def block_of(draw: Any, blocks: int, num_draws: int) -> Any:
    return draw * blocks // num_draws


@record
class Running:
    """Figures with the shape of one variable, after any axis of data sets. ``rhat`` is ∞ where a chain is frozen."""

    mean: Float[np.ndarray, "..."]
    sd: Float[np.ndarray, "..."]
    mcse_mean: Float[np.ndarray, "..."]
    mcse_sd: Float[np.ndarray, "..."]
    ess_bulk: Float[np.ndarray, "..."]
    rhat: Float[np.ndarray, "..."]

    def shortfall(self) -> np.ndarray:
        """How many times longer a run must be for each component to pass: at most 1 if it does."""
        with np.errstate(all="ignore"):
            needed = np.maximum(rhat_shortfall(self.rhat), MIN_ESS / self.ess_bulk)
        return np.where(np.isnan(needed), np.inf, needed)

    def reasons(self, name: str) -> tuple[str, ...]:
        shortfall = self.shortfall()
        if not np.any(shortfall > 1):
            return ()
        worst: Any = np.unravel_index(shortfall.argmax(), shortfall.shape)
        return (
            f"By its running sums, {label(name, worst)} has R-hat {self.rhat[worst]:.3f} and ESS "
            f"{self.ess_bulk[worst]:,.0f}. Run longer, or keep its draws to learn why.",
        )


def from_sums(
    origins: np.ndarray, sums: np.ndarray, axis: int, lengths: tuple[int, int], superchains: Any = None
) -> Running:
    """``sums`` has (chain, block, power) from ``axis`` on. ``lengths`` are the draws planned and those made."""
    shape, chains = origins.shape[:axis] + origins.shape[axis + 1 :], origins.shape[axis]
    counts = np.bincount(block_of(np.arange(lengths[1]), sums.shape[axis + 1], lengths[0]))
    sums = np.moveaxis(sums, (axis, axis + 1, axis + 2), (-2, -1, 0))[..., : len(counts)]
    raw = sums.reshape(POWERS, -1, chains, len(counts)) / counts
    discrete, start = origins.dtype.kind != "f", np.moveaxis(origins, axis, -1).reshape(-1, chains, 1).astype(float)

    def overall(values: np.ndarray) -> np.ndarray:
        return values.mean(1) @ (counts / counts.sum())

    with np.errstate(all="ignore"):
        mean = start[:, 0, 0] + overall(start - start[:, :1] + raw[0])
        gap = start - mean[:, None, None]
        first, second, fourth = (
            gap**n + sum(math.comb(n, k) * gap ** (n - k) * raw[k - 1] for k in range(1, n + 1)) for n in (1, 2, 4)
        )
        variance, missing = np.maximum(overall(second), 0), np.full(len(mean), np.nan)
        spread = np.maximum(overall(fourth) - variance**2, 0)
        ess, ess_of_squares, rhat = missing, missing, missing
        if (half := len(counts) // 2) and counts[0] > 1:
            groups, n = as_superchains(superchains, chains), int(counts[:half].sum())

            def figures(values: Any, squares: Any, total: Any) -> tuple[Any, Any]:
                values, squares = (x[..., : 2 * half].reshape(len(x), chains, 2, half) for x in (values, squares))
                ess, means = ess_of_batches(values, total, n // half), values.mean(-1)
                variances = np.maximum(squares.mean(-1) - means**2, 0) * (n / (n - 1))
                rhat = potential_scale_reduction(means, variances, n, groups)
                return np.where(total > 0, ess, np.inf), rhat

            (ess, location), (ess_of_squares, width) = figures(first, second, variance), figures(second, fourth, spread)
            # A variable with two equally likely values has squared deviations that are all but constant.
            rhat = np.where(spread > 0.1 * variance**2, np.fmax(location, width), location)
            rhat = np.where(variance > 0, rhat, 1.0 if discrete else np.inf)
            rhat = np.where(not discrete and (raw[1] == 0).all(2).any(1), np.inf, rhat)
        sd = np.sqrt(variance * (1 + 1 / max(chains * counts.sum() - 1, 1)))
        mcse_sd = np.sqrt(spread / (4 * ess_of_squares * np.where(variance > 0, variance, 1)))
        return Running(*(np.reshape(x, shape) for x in (mean, sd, sd / np.sqrt(ess), mcse_sd, ess, rhat)))
