"""The keywords of ``formula.fit``, checked."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jbayes._core.inputs import as_float, as_weights, require_some_weight, warn
from jbayes._tables import Table
from jbayes.errors import DataError, FitWarning
from jbayes.interop._multilevel.families import Likelihood, checked_link
from jbayes.interop._multilevel.syntax import Syntax
from jbayes.regression import Noise, Prior, checked_family

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    family: str = "gaussian"
    link: str | None = None
    priors: Any = None
    by: str | None = None
    weights: Any = None
    ard: bool = False
    noise: Any = "gaussian"
    prior: Any = "gaussian"
    noise_df: float | None = None
    key: Array | None = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        checked_link(self.family, self.link)
        if not isinstance(self.by, str | None):
            raise DataError(f"by must be the name of one column, not {self.by!r:.60}.")

    @property
    def own_key(self) -> Array:
        return jax.random.key(0) if self.key is None else self.key

    def is_regression(self, syntax: Syntax) -> bool:
        """Whether ``jb.regression`` can fit the formula."""
        return syntax.is_ordinary and checked_link(self.family, self.link) == "identity"

    def likelihood(self) -> Likelihood:
        """That of a formula that is no regression."""
        if self.ard:
            raise DataError("ard is for a Gaussian formula of ordinary terms. For sparsity, give prior='horseshoe'.")
        with jax.enable_x64():
            df = checked_family("noise", self.noise, Noise, self.noise_df).get("noise_df")
        checked_family("prior", self.prior, Prior, None)
        if self.noise != "gaussian" and self.family != "gaussian":
            raise DataError(f"noise is for the gaussian family, not the {self.family}. Leave it out.")
        link = checked_link(self.family, self.link)
        return Likelihood(self.family, link, self.noise, None if df is None else float(df))

    def weights_of(self, table: Table, used: Bool[np.ndarray, " row"]) -> Float[np.ndarray, " used"] | None:
        if (weights := self.weights) is None:
            return None
        with jax.enable_x64():
            weights = as_float("weights", table.columns[table.find(weights)] if isinstance(weights, str) else weights)
            if np.shape(weights) != used.shape:
                raise DataError(f"weights has shape {np.shape(weights)}, but data has {len(table):,} rows.")
            # The weight of a row that is dropped may be missing.
            weights = as_weights(np.asarray(weights)[used], int(used.sum()))
        require_some_weight(weights)
        return weights


def warn_of_dropped(dropped: Mapping[str, np.ndarray], count: int) -> list[str]:
    """The warning, if there is one, as a note."""
    if not dropped:
        return []
    causes = "; ".join(f"{reason} in {len(rows):,}" for reason, rows in dropped.items())
    warn(message := f"{sum(map(len, dropped.values())):,} of {count:,} rows were dropped: {causes}.", FitWarning)
    return [message]
