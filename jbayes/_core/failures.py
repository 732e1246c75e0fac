"""How compiled code marks what has failed, since it cannot raise an error."""

from __future__ import annotations

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._core.precision import array_module

T = TypeVar("T")


def nan_unless(good: Any, tree: T) -> T:
    """A problem that failed is NaN throughout."""
    return jax.tree.map(lambda leaf: jnp.where(good, leaf, jnp.nan), tree)


def defined(logs: Any) -> Any:
    """Log densities in which a point with no defined density, NaN or +∞, has none. It is in NumPy unless traced."""
    return array_module().where(logs < np.inf, logs, -np.inf)
