"""R-hat from the means and variances of half-chains: split (Vehtari et al., 2021) or nested (Margossian et al., 2024).

Those may be of normal scores or of running sums. Like all formulas of this package, it compiles under a trace and also
runs as it is on NumPy arrays, which spares a verdict any compilation.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.special

from jbayes._core.inputs import as_array, is_tracer
from jbayes._core.precision import array_module
from jbayes._core.records import record
from jbayes.errors import DataError

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

MAX_RHAT = 1.01


@record
class Superchains:
    """The chains of each superchain, as a table whose shorter rows end in an entry that is not ``present``."""

    members: Int[np.ndarray, "superchain member"]
    present: Bool[np.ndarray, "superchain member"]


def as_superchains(superchains: Any, num_chains: int) -> Superchains | None:
    """From a number of contiguous groups, or from one integer per chain."""
    if superchains is None:
        return None
    given = as_array("superchains", superchains)
    if is_tracer(given):
        raise DataError("superchains fixes a shape, so it cannot be traced. Give a Python integer or a NumPy array.")
    if given.dtype.kind not in "iu" or given.shape not in ((), (num_chains,)):
        raise DataError(
            f"superchains must be a count or one integer for each of the {num_chains} chains, "
            f"not {given.dtype} of shape {given.shape}."
        )
    count = int(given) if given.ndim == 0 else len(np.unique(given))
    if not 2 <= count <= num_chains:
        raise DataError(f"There must be from 2 superchains up to one per chain ({num_chains}), not {count}.")
    ids = np.arange(num_chains) * count // num_chains if given.ndim == 0 else given
    order = np.argsort(ids, kind="stable")
    _, starts, sizes = np.unique(ids[order], return_index=True, return_counts=True)
    if sizes.max() - sizes.min() > 1:
        raise DataError(
            f"Superchains have from {sizes.min()} to {sizes.max()} chains, but their sizes may differ only by one. "
            "Drop chains from the larger ones."
        )
    place = np.arange(sizes.max())
    return Superchains(order[starts[:, None] + np.minimum(place, sizes[:, None] - 1)], place < sizes[:, None])


def least_to_split(superchains: Superchains | None) -> int:
    """The fewest draws for which chains are halved. Split R-hat needs a variance within each half; nested does not."""
    return 4 if superchains is None else 2


def has_rhat(num_chains: int, num_draws: int, superchains: Superchains | None = None) -> bool:
    return superchains is not None or num_draws >= (4 if num_chains == 1 else 2)


def moments(parts: Float[Array, "... n"]) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """The mean and variance along the last axis. Equal values, and a single one, have variance exactly 0."""
    xp, n, deviations = array_module(), parts.shape[-1], parts - parts[..., :1]
    mean = deviations.mean(-1)
    deviations -= mean[..., None]
    return parts[..., 0] + mean, xp.vecdot(deviations, deviations) / max(n - 1, 1)


def potential_scale_reduction(
    means: Float[Array, "component chain half"],
    variances: Float[Array, "component chain half"],
    n: int,
    superchains: Superchains | None,
    drift: bool = True,
) -> Float[Array, " component"]:
    """R-hat = √((n - 1)/n + B/W), with B the variance of the means of groups, and W the mean variance within them.

    The groups are the half-chains, of ``n`` draws. For nested R-hat they are the superchains, and 1 stands for
    (n - 1)/n. With ``drift``, the first and the second halves of a superchain count as two.
    """
    if superchains is not None:
        means, variances = _of_superchains(means, variances, superchains, drift)
    between = moments(means.reshape(len(means), -1))[1]
    return array_module().sqrt(((n - 1) / n if superchains is None else 1) + between / variances.mean((1, 2)))


def _of_superchains(means: Array, variances: Array, superchains: Superchains, drift: bool) -> tuple[Array, Array]:
    """A superchain's variance is that of its half-chains' means, plus the mean of their variances."""
    xp, weight = array_module(), superchains.present.astype(means.dtype)
    size = weight.sum(1)[None, None] * (1 if drift else means.shape[2])

    def grouped(value: Array) -> Float[Array, "component half superchain member"]:
        return xp.take(value.swapaxes(1, 2), superchains.members, axis=2)

    def total(value: Array) -> Float[Array, "component #half superchain"]:
        sums = xp.einsum("khgm,gm->khg", value, weight)
        return sums if drift else sums.sum(1, keepdims=True)

    means = grouped(means - means[:, :1, :1])
    center = total(means) / size
    between = total((means - center[..., None]) ** 2) / xp.maximum(size - 1, 1)
    return center, between + total(grouped(variances)) / size


def rhat_shortfall(rhat: Any) -> Any:
    """How many times longer a run must be to pass, as R-hat² - 1 falls in proportion to the length."""
    return (rhat**2 - 1) / (MAX_RHAT**2 - 1)


def draws_to_pass(num_chains: int, num_components: int, chance: float) -> float:
    """How many independent draws each chain needs, so that some component's R-hat fails with only this ``chance``.

    With half-chains of n draws, n (R-hat² - 1) + 1 is a χ² over its degrees of freedom, for location and for spread.
    """
    dof = 2 * num_chains - 1
    return 2 * (scipy.special.chdtri(dof, chance / (2 * max(num_components, 1))) / dof - 1) / (MAX_RHAT**2 - 1)
