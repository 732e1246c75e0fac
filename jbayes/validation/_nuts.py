"""NumPyro's NUTS on a target's unconstrained density."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import NUTS

from jbayes._numerics import variates
from jbayes._numerics.pieces import Workers
from jbayes._numerics.records import record
from jbayes.diagnostics._components import mean_direction, unwrap
from jbayes.errors import InitializationError
from jbayes.models._starts import dispersed_starts
from jbayes.validation._whitening import Whitening, fit_whitening

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

    from jbayes.models import Target

_SUBSAMPLE = 1000
_SCOUT_DRAWS = 100
_SCOUT_ROUNDS = 4
# A chain that takes more leapfrog steps than this for a draw would gain from a better whitening.
_MANY_STEPS = 60
# Starts that are made from the draws lie this many times as far from their centre as a draw does.
_REACH = (1.0, 3.0, 1.0, 10.0)


@record
class Run:
    """The draws of several chains. Gradients, kept for a short run only, are of minus the log density."""

    position: Float[np.ndarray, "chain draw size"]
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


@functools.partial(jax.jit, static_argnames=("num_warmup", "num_draws"))
def run_chain(
    key: Array,
    start: Float[Array, " size"],
    target: Target,
    whitening: Whitening,
    acceptance: float,
    count: int,
    thin: int,
    *,
    num_warmup: int,
    num_draws: int,
) -> Run:
    """One chain in whitened coordinates, which fills the first ``count`` of its ``num_draws`` places."""
    space = target.unconstrained

    def potential(v: Array) -> Array:
        x = whitening.to_position(v)
        return -space.log_density(x) - _log_window(x[np.flatnonzero(space.angles)]).sum()

    kernel = NUTS(potential_fn=potential, target_accept_prob=acceptance, max_tree_depth=(8, 10))

    def step(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Run]:
        state, run = kernel.sample(carry[0], (), {}), carry[1]
        place, kept = jnp.maximum(index - num_warmup, 0) // thin, index >= num_warmup
        return state, Run(
            position=run.position.at[place].set(state.z),
            gradient=run.gradient.at[place].set(state.z_grad, mode="drop"),
            log_density=run.log_density.at[place].set(-state.potential_energy),
            steps=run.steps + kept * state.num_steps,
            divergences=run.divergences + (kept & state.diverging),
        )

    shapes = (num_draws, space.size), (min(num_draws, _SCOUT_DRAWS), space.size), (num_draws,)
    zeros: list[Any] = [*(jnp.zeros(shape, start.dtype) for shape in shapes), *jnp.zeros(2, int)]
    state = kernel.init(key, num_warmup, start, (), {})
    return jax.lax.fori_loop(0, num_warmup + count * thin, step, (state, Run(*zeros)))[1]


class Sampler:
    """Chains that find the posterior from the draws and from dispersed starts, and then sample it on request."""

    def __init__(
        self, key: Array, target: Target, draws: dict[str, Any], num_chains: int, num_warmup: int, num_draws: int
    ) -> None:
        self.key, self.target, self.num_warmup, self.num_draws = key, target, num_warmup, num_draws
        self.angles = target.unconstrained.angles
        self._start(draws, num_chains)
        self._scout()

    def _next_key(self) -> Array:
        self.key, key = variates.split(self.key)
        return key

    def _start(self, draws: dict[str, Any], num_chains: int) -> None:
        """Whiten by the draws, and start a third of the chains around them and the rest as if there were none."""
        far, _ = dispersed_starts(self._next_key(), self.target, num_chains)
        chains, length = next(iter(draws.values())).shape[:2]
        picks = np.divmod(np.linspace(0, chains * length - 1, _SUBSAMPLE).astype(int), length)
        both = {name: np.concatenate([far[name], draws[name][picks]]) for name in draws}
        self.starts, cloud = np.split(self.target.unconstrained.to_vector(both), [num_chains])
        # A wrong draw may lie outside the support.
        cloud = cloud[np.isfinite(cloud).all(1)]
        if len(cloud) == 0:
            self.whitening = fit_whitening(np.zeros(len(self.angles)), np.zeros((1, len(self.angles))))
            return
        cloud[:, self.angles] = unwrap(cloud[:, self.angles], mean_direction(cloud[None][..., self.angles]))
        center = cloud.mean(0)
        self.whitening = fit_whitening(center, cloud)
        near = num_chains // 3
        chosen = cloud[np.linspace(0, len(cloud) - 1, near).astype(int)]
        self.starts[:near] = center + np.resize(_REACH, near)[:, None] * (chosen - center)

    def _run(self, acceptance: float, count: int, thin: int) -> Run:
        """Warm up afresh and run each chain on from where it is."""
        keys = list(variates.split(self._next_key(), len(self.starts)))
        starts = self.whitening.to_white(np.where(self.angles, unwrap(self.starts, 0.0), self.starts))
        lengths = {"num_warmup": self.num_warmup, "num_draws": self.num_draws}
        with Workers() as workers:
            shared = {device: jax.device_put((self.target, self.whitening), device) for device in set(workers.devices)}

            def task(chain: int) -> Run:
                device = workers.device(chain)
                key = jax.device_put(keys[chain], device)
                return run_chain(key, starts[chain], *shared[device], acceptance, count, thin, **lengths)

            run = jax.tree.map(lambda *leaves: np.stack(leaves), *workers.map(task, len(starts)))
        position = self.whitening.to_position(run.position[:, :count])
        self.starts = position[:, -1].copy()
        return Run(position, run.gradient, run.log_density[:, :count], run.steps, run.divergences)

    def _weighty(self, run: Run) -> Bool[np.ndarray, " chain"]:
        """The chains whose region is not negligible, by log mass ≈ mean log density + Σ log sd."""
        size = run.position.shape[-1]
        white = self.whitening.to_white(run.position.reshape(-1, size)).reshape(run.position.shape)
        with np.errstate(all="ignore"):
            mass = run.log_density.mean(1) + np.log(np.maximum(white.std(1), 1e-12)).sum(1)
        if not np.isfinite(mass).any():
            raise InitializationError(
                f"NUTS found no start with a finite density for {', '.join(self.target.latent)}, neither among the "
                "draws nor elsewhere. Check that target.log_density is finite at the draws."
            )
        mass = np.where(np.isfinite(mass), mass, -np.inf)
        # The allowance for the error of that estimate grows with the number of terms.
        return mass > mass.max() - 15 - size / 4

    def _refit(self, run: Run, chains: Bool[np.ndarray, " chain"]) -> None:
        """Whiten by these chains, each about its own mean, so that the distance between modes does not count."""
        position, size = run.position[chains, : run.gradient.shape[1]], run.position.shape[-1]
        offsets, slopes = ((x - x.mean(1, keepdims=True)).reshape(-1, size) for x in (position, run.gradient[chains]))
        self.whitening = fit_whitening(position.mean((0, 1)), offsets, self.whitening.position_gradient(slopes))

    def _scout(self) -> None:
        """Run briefly until the whitening is good, then move chains that are lost to where the others are."""
        count = min(_SCOUT_DRAWS, self.num_draws)
        for number in range(_SCOUT_ROUNDS):
            run = self._run(0.8, count, 1)
            weighty = self._weighty(run)
            self._refit(run, weighty)
            # A chain that is still far away gets one more round to arrive, or to find something better.
            if np.median(run.steps[weighty]) <= _MANY_STEPS * count and (number > 0 or weighty.all()):
                break
        lost = np.flatnonzero(~weighty)
        self.starts[lost] = run.position[np.resize(np.flatnonzero(weighty), len(lost)), -1 - lost % count]

    def sample(self, acceptance: float, thin: int) -> tuple[dict[str, Any], int]:
        """Draws of the latent variables, and the number of divergent transitions among the steps behind them."""
        run = self._run(acceptance, self.num_draws, thin)
        self._refit(run, np.ones(len(self.starts), bool))
        values = self.target.unconstrained.to_values(run.position)  # type: ignore[arg-type]
        return values, int(run.divergences.sum())
