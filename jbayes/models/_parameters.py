"""The arrays that a distribution or a constraint holds.

As a pytree, a user's own class shows only the fields that it declares, and loses the others when it is rebuilt. So its
attributes are read instead.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpyro.distributions import Distribution, constraints


def is_users(node: Any) -> bool:
    """Whether it is a distribution or a constraint of a user's own class."""
    package = type(node).__module__.partition(".")[0]
    return isinstance(node, Distribution | constraints.Constraint) and package not in ("numpyro", "jbayes")


def parameters(tree: Any) -> list[Any]:
    """Like ``jax.tree.leaves``."""
    found: list[Any] = []
    for leaf in jax.tree.leaves(tree, is_users):
        found += filter(_is_array, parameters(vars(leaf))) if is_users(leaf) else [leaf]
    return found


def map_parameters(function: Callable[[Any], Any], tree: Any) -> Any:
    """Like ``jax.tree.map``, in the order of :func:`parameters`."""

    def one(node: Any) -> Any:
        if not is_users(node):
            return function(node)
        twin = copy.copy(node)
        vars(twin).update(map_parameters(lambda leaf: function(leaf) if _is_array(leaf) else leaf, vars(node)))
        return twin

    return jax.tree.map(one, tree, is_leaf=is_users)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)
