"""A target without the masked latent variables that no term reads. They integrate to 1, so its evidence is the same.

``obs_mask`` makes such a variable, with an entry for every row.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

from jbayes.models._distributions import base_support
from jbayes.models._mask_analysis import masked_leaves
from jbayes.models._program import Program, Values, Visitor, Wrapper
from jbayes.models._variables import cast

if TYPE_CHECKING:
    from jaxtyping import Array

    from jbayes.models._target import Target


def without_leaves(target: Target, kept: Collection[str]) -> tuple[Target, tuple[str, ...]]:
    """The target, and the names of the variables that it has lost."""
    names = tuple(name for name in masked_leaves(target) if name not in kept)
    return dataclasses.replace(target, program=_Pruned(target.program, names)) if names else target, names


@dataclasses.dataclass(frozen=True)
class _Pruned(Wrapper):
    """The ``leaves`` have no term. They are shown as derived quantities, so that draws of them are passed over."""

    inner: Program
    leaves: tuple[str, ...]

    def run(self, data: Values, visit: Visitor) -> dict[str, Array]:
        blanks: dict[str, Array] = {}

        def choose(name: str, distribution: Any) -> Array:
            if name not in self.leaves:
                return visit.choose(name, distribution)
            blanks[name] = cast(base_support(distribution).feasible_like(jnp.zeros(distribution.shape())), distribution)
            return blanks[name]

        def record(name: str, distribution: Any, value: Array) -> Array:
            return value if name in self.leaves else visit.record(name, distribution, value)

        return self.inner.run(data, Visitor(choose, record, visit.keys)) | blanks
