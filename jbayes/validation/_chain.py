"""One chain of NumPyro's NUTS, with its Gibbs sweeps between the steps if there are discrete variables."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import NUTS, DiscreteHMCGibbs

from jbayes._backend import jit
from jbayes._core.records import record
from jbayes.models import HANDLER_STACK, Values
from jbayes.validation._space import Space
from jbayes.validation._whitening import Whitening

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

# The length of a pilot run, which serves only to fit the whitening.
PILOT_DRAWS = 100
# No variable can have this name.
_VECTOR = "the real vector"


@record
class Run:
    """The draws of several chains. Gradients, kept for a pilot run only, are of minus the log density."""

    position: Float[np.ndarray, "chain draw size"]
    states: dict[str, Int[np.ndarray, "chain draw ..."]]
    gradient: Float[np.ndarray, "chain draw size"]
    log_density: Float[np.ndarray, "chain draw"]
    steps: Int[np.ndarray, " chain"]
    divergences: Int[np.ndarray, " chain"]


def _log_window(angle: Array) -> Array:
    """log w, up to a constant, for w(u) = σ(2(u + 3π)) - σ(2(u - 3π)).

    The density is periodic in an angle, so a chain could wander off for ever. Σₖ w(u + 2πk) telescopes to a constant,
    so this factor confines it to three turns and leaves the distribution on the circle as it is.
    """
    return jax.nn.log_sigmoid(2 * (angle + 3 * np.pi)) + jax.nn.log_sigmoid(2 * (3 * np.pi - angle))


def _kernel(log_density: Callable[[Array, Values], Array], space: Space, acceptance: float) -> Any:
    """NumPyro's kernel over a dict of the vector and the states."""
    options = {"target_accept_prob": acceptance, "max_tree_depth": (8, 10)}
    if not space.counts:
        return NUTS(potential_fn=lambda point: -log_density(point[_VECTOR], {}), **options)

    def model() -> None:
        vector = numpyro.sample(_VECTOR, dist.Normal().expand(space.angles.shape).mask(False))
        states = {
            name: numpyro.sample(
                name, dist.Categorical(logits=np.zeros(n)).expand(space.lowest[name].shape).mask(False)
            )
            for name, n in space.counts
        }
        numpyro.factor("the log density", log_density(vector, states))

    return DiscreteHMCGibbs(NUTS(model, **options))


@jit(static_argnames=("num_warmup", "num_draws"))
def run_chain(
    key: Array,
    start: Float[Array, " size"],
    states: Values,
    space: Space,
    whitening: Whitening,
    acceptance: float,
    count: int,
    thin: int,
    *,
    num_warmup: int,
    num_draws: int,
) -> Run:
    """One chain in whitened coordinates, which fills the first ``count`` of its ``num_draws`` places."""

    @jax.jit
    def log_density(v: Array, states: Values) -> Array:
        x = whitening.to_position(v)
        return space.log_density(x, states) + _log_window(x[np.flatnonzero(space.angles)]).sum()

    kernel = _kernel(log_density, space, acceptance)

    def step(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Run]:
        state, run = kernel.sample(carry[0], (), {}), carry[1]
        nuts = state.hmc_state if states else state
        place, kept = jnp.maximum(index - num_warmup, 0) // thin, index >= num_warmup
        return state, Run(
            position=run.position.at[place].set(state.z[_VECTOR]),
            states={name: run.states[name].at[place].set(state.z[name]) for name in states},
            gradient=run.gradient.at[place].set(nuts.z_grad[_VECTOR], mode="drop"),
            log_density=run.log_density.at[place].set(-nuts.potential_energy),
            steps=run.steps + kept * nuts.num_steps,
            divergences=run.divergences + (kept & nuts.diverging),
        )

    def room(value: Any, length: int = num_draws) -> Any:
        return jnp.zeros((length, *value.shape), value.dtype)

    zero: Any = jnp.zeros((), int)
    empty = Run(room(start), jax.tree.map(room, states), room(start, PILOT_DRAWS), room(start[0]), zero, zero)
    with HANDLER_STACK, numpyro.handlers.block(hide_fn=lambda _: True):
        state = kernel.init(key, num_warmup, {_VECTOR: start, **states}, (), {})
        return jax.lax.fori_loop(0, num_warmup + count * thin, step, (state, empty))[1]
