"""Minimising ½‖z - Rb‖² + Σ λⱼ|bⱼ| exactly, for columns of unit norm (or zero).

Proximal gradient steps guess the signs cheaply. An active-set method then solves for them and corrects them, and ends
after finitely many steps from any guess.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import lax

from jbayes._backend import in_small_batches
from jbayes._linalg import Dense
from jbayes._linalg.rows import triangular_root
from jbayes.regression._point._tools import epsilon, nonzero

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# So few power iterations fall short of the largest eigenvalue, so the step size allows for this multiple of it.
_POWER_STEPS, _MARGIN = 8, 1.2


def largest_eigenvalue(gram: Callable[[Array], Array], like: Float[Array, " m"]) -> Float[Array, ""]:
    """That of the matrix that ``gram`` multiplies by, roughly and from below, by power iteration."""

    def step(_: int, vector: Array) -> Array:
        return gram(vector / nonzero(jnp.linalg.norm(vector)))

    start = 2 * jnp.cos(jnp.arange(len(like), dtype=like.dtype) ** 2) + 1
    return jnp.maximum(jnp.linalg.norm(lax.fori_loop(0, _POWER_STEPS, step, start)), 1)


class Descent(NamedTuple):
    """``changed`` is the last step that altered a sign, and ``move`` the largest entry of the last gradient step."""

    steps: Array
    changed: Array
    move: Array
    age: Array
    coef: Array
    ahead: Array


def descend(
    downhill: Callable[[Array], Array], penalty: Array, start: Array, curvature: Array, more: Callable[[Descent], Array]
) -> Descent:
    """Accelerated proximal gradient steps (FISTA: Beck and Teboulle, 2009) with restarts, while ``more`` asks."""
    rate = 1 / (_MARGIN * curvature)

    def step(state: Descent) -> Descent:
        count, changed, _, age, coef, ahead = state
        moved = ahead + rate * downhill(ahead)
        new = moved - jnp.clip(moved, -rate * penalty, rate * penalty)
        age = jnp.where((ahead - new) @ (new - coef) > 0, 0, age + 1)
        changed = jnp.where((jnp.sign(new) != jnp.sign(coef)).any(), count, changed)
        return Descent(count + 1, changed, jnp.abs(new - ahead).max(), age, new, new + age / (age + 3) * (new - coef))

    zero = jnp.zeros((), start.dtype)
    return lax.while_loop(more, step, Descent(jnp.int32(0), jnp.int32(0), zero + jnp.inf, zero, start, start))


def _guess(root: Array, target: Array, penalty: Array, start: Array, curvature: Array) -> Array:
    """Descend until the signs have stood still for a while; or ``start``, if that leads nowhere better."""

    def objective(coef: Array) -> Array:
        return jnp.sum((target - root @ coef) ** 2) / 2 + penalty @ jnp.abs(coef)

    def more(state: Descent) -> Array:
        return (state.steps < 30 + 4 * len(root)) & (state.steps < 2 * state.changed + 6)

    coef = descend(lambda coef: (target - root @ coef) @ root, penalty, start, curvature, more).coef
    return jnp.where((objective(coef) <= objective(start)) & (jnp.count_nonzero(coef) <= len(root)), coef, start)


def active_slots(active: Array, rank: int) -> tuple[Array, Array]:
    """The indices of the active columns, padded with others to one more than ``rank``, and which of them count."""
    slots = lax.top_k(active.astype(jnp.float32), min(len(active), rank + 1))[1]
    return slots, active[slots]


@in_small_batches
def _direction(root: Array, residual: Array, penalty: Array, signs: Array) -> tuple[Array, Array]:
    """The Newton step (RᵀR)⁻¹(Rᵀr - λs) on the active columns, and whether those are dependent.

    If they are, it is a direction that leaves the fit alone and does not raise the penalty.
    """
    slots, used = active_slots(signs != 0, len(root))
    factor = triangular_root(jnp.column_stack([jnp.where(used, root[:, slots], 0), residual]))
    triangle, projected = factor[:-1, :-1], factor[:-1, -1]
    small = jnp.abs(jnp.diag(triangle)) < 16 * epsilon(root)
    first = used & small & (jnp.cumsum(small) == 1)
    dependent = first.any()
    gram = Dense.of_root(jnp.where(small[:, None] | ~used, jnp.eye(len(slots), dtype=root.dtype), triangle))
    # With no penalty any null direction is flat, and the signs pick the one in which a coefficient reaches zero.
    push = jnp.where(dependent & ~(penalty > 0).any(), signs, penalty * signs)
    pull = gram.whiten(push[slots])
    right = jnp.where(dependent, first * jnp.where(pull > 0, -1, 1), jnp.where(used, projected - pull, 0))
    return jnp.zeros_like(signs).at[slots].set(gram.unwhiten(right), unique_indices=True), dependent


class _State(NamedTuple):
    steps: Array
    done: Array
    coef: Array
    signs: Array


def solve_lasso(
    root: Float[Array, "k m"],
    target: Float[Array, " k"],
    penalty: Float[Array, " m"],
    start: Float[Array, " m"],
    curvature: Float[Array, ""],
) -> tuple[Float[Array, " m"], Array]:
    """A minimiser whose nonzero entries belong to independent columns, and whether the method ended by itself."""
    rounding = 4 * epsilon(root)

    def step(state: _State) -> _State:
        count, _, coef, signs = state
        direction, dependent = _direction(root, target - root @ coef, penalty, signs)
        reach = jnp.where(signs * direction < 0, -coef / direction, jnp.inf)
        length = jnp.minimum(reach.min(), jnp.where(dependent, jnp.inf, 1))
        coef = coef + length * direction
        blocked = (reach <= length) | (signs * coef < 0)
        coef, signs = jnp.where(blocked, 0, coef), jnp.where(blocked, 0, signs)

        slope = (target - root @ coef) @ root
        noise = rounding * (jnp.linalg.norm(target) + jnp.linalg.norm(jnp.abs(root) @ jnp.abs(coef)))
        excess = jnp.where(signs == 0, jnp.abs(slope) - penalty - 4 * noise, -1)
        solved = ~blocked.any()
        enters = solved & (excess > 0) & (jnp.arange(len(coef)) == jnp.argmax(excess))
        done = solved & ~enters.any()
        # At a knot of the path, a coefficient that is zero comes out as rounding error.
        coef = jnp.where(done & (jnp.abs(coef) <= noise), 0, coef)
        return _State(count + 1, done, coef, jnp.where(enters, jnp.sign(slope), signs))

    coef = _guess(root, target, penalty, start, curvature)
    state = _State(jnp.int32(0), jnp.bool_(False), coef, jnp.sign(coef))
    state = lax.while_loop(lambda state: ~state.done & (state.steps < 100 + 50 * len(root)), step, state)
    return state.coef, state.done
