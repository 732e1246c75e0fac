"""Accepting or rejecting a proposal. This is the one place where NaN becomes a rejection."""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, TypeVar

import jax
import jax.numpy as jnp

from jbayes._core import variates
from jbayes.mcmc._kernel import Info

if TYPE_CHECKING:
    from jaxtyping import Array

T = TypeVar("T")


def choose(accept: Array, proposed: T, current: T) -> T:
    return jax.tree.map(lambda new, old: jnp.where(accept, new, old), proposed, current)


def is_defined(log_density: Array) -> Array:
    """False for NaN and +∞. A density of zero is defined."""
    return log_density < jnp.inf


def acceptance_probability(log_ratio: Array) -> Array:
    """min(1, exp(log_ratio)), or 0 where that is not defined."""
    return jnp.where(is_defined(log_ratio), jnp.exp(jnp.minimum(log_ratio, 0)), 0)


def metropolis(key: Array, current: T, proposed: T, log_ratio: Array) -> tuple[T, Info]:
    """Accept with the :func:`acceptance_probability`, for one chain or all."""
    return metropolis_at(variates.uniform(key, log_ratio.shape), current, proposed, log_ratio)


def metropolis_at(uniform: Array, current: T, proposed: T, log_ratio: Array) -> tuple[T, Info]:
    """:func:`metropolis` with its uniform numbers given."""
    defined = is_defined(log_ratio)
    # XLA stores a quotient, whereas a bare uniform would be generated again for each coordinate that uses it.
    accept = defined & (jnp.exp(log_ratio) / uniform > 1)
    return choose(accept, proposed, current), Info(accept, ~defined)


def accept_finite(current: T, drawn: T, *, one_chain: bool = False) -> tuple[T, Info]:
    """Accept an exact draw in each chain where all of it is finite."""
    flags = (jnp.isfinite(x).reshape(-1, *(() if one_chain else x.shape[-1:])).all(0) for x in jax.tree.leaves(drawn))
    finite = functools.reduce(operator.and_, flags)
    return choose(finite, drawn, current), Info(finite, ~finite)
