"""Chains of NumPyro's NUTS that find a target's posterior and sample it."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from scipy.special import entr

from jbayes._backend import map_indices
from jbayes._core import variates
from jbayes.diagnostics import mean_direction, unwrap
from jbayes.errors import InitializationError
from jbayes.models import dispersed_starts
from jbayes.validation._chain import PILOT_DRAWS, Run, run_chain
from jbayes.validation._space import Space
from jbayes.validation._whitening import fit_whitening

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

# So many of the draws give the first whitening.
_SUBSAMPLE = 1000
# Pilot runs are repeated at most this often, at Stan's default target acceptance rate.
_PILOT_ROUNDS, _PILOT_ACCEPTANCE = 4, 0.8
# A region whose log mass is this far below the best one's is negligible.
_NEGLIGIBLE = 15
# A chain that takes more leapfrog steps than this for a draw would gain from a better whitening.
_MANY_STEPS = 60
# Starts that are made from the draws lie this many times as far from their centre as a draw does.
_REACH = (1.0, 3.0, 1.0, 10.0)


def _entropy(states: Int[np.ndarray, "chain draw ..."]) -> Float[np.ndarray, " chain"]:
    """The sum over entries of the entropy of their frequencies."""
    flat = states.reshape(*states.shape[:2], -1)
    return np.sum([entr((flat == state).mean(1)).sum(1) for state in np.unique(flat)], axis=0)


class Sampler:
    """Chains that find the posterior from the draws and from dispersed starts, and then sample it on request."""

    def __init__(
        self, key: Array, space: Space, draws: dict[str, Any], num_chains: int, num_warmup: int, num_draws: int
    ) -> None:
        self.key, self.space, self.num_warmup, self.num_draws = key, space, num_warmup, num_draws
        self.target, self.angles = space.target, space.angles
        self._start(draws, num_chains)
        self._run_pilots()

    def _next_key(self) -> Array:
        self.key, key = variates.split(self.key)
        return key

    def _start(self, draws: dict[str, Any], num_chains: int) -> None:
        """Whiten by the draws, and start a third of the chains around them and the rest as if there were none."""
        far, _ = dispersed_starts(self._next_key(), self.target, num_chains)
        chains, length = next(iter(draws.values())).shape[:2]
        picks = np.divmod(np.linspace(0, chains * length - 1, _SUBSAMPLE).astype(int), length)
        both = {name: np.concatenate([far[name], draws[name][picks]]) for name in draws}
        vectors, states = self.space.locate(both, num_chains + _SUBSAMPLE)
        self.starts, self.states = vectors[:num_chains], {name: x[:num_chains] for name, x in states.items()}
        # A wrong draw may lie outside the support.
        usable = num_chains + np.flatnonzero(np.isfinite(vectors[num_chains:]).all(1))
        cloud = vectors[usable]
        if len(cloud) == 0:
            self.whitening = fit_whitening(np.zeros(len(self.angles)), np.zeros((1, len(self.angles))))
            return
        cloud[:, self.angles] = unwrap(cloud[:, self.angles], mean_direction(cloud[None][..., self.angles]))
        center = cloud.mean(0)
        self.whitening = fit_whitening(center, cloud)
        near = num_chains // 3
        chosen = np.linspace(0, len(cloud) - 1, near).astype(int)
        self.starts[:near] = center + np.resize(_REACH, near)[:, None] * (cloud[chosen] - center)
        for name, x in states.items():
            self.states[name][:near] = x[usable[chosen]]

    def _run(self, acceptance: float, count: int, thin: int) -> Run:
        """Warm up afresh and run each chain on from where it is."""
        keys = list(variates.split(self._next_key(), len(self.starts)))
        starts = self.whitening.to_white(np.where(self.angles, unwrap(self.starts, 0.0), self.starts))
        lengths = {"num_warmup": self.num_warmup, "num_draws": self.num_draws}

        def one(chain: int) -> Run:
            key, states = keys[chain], {name: x[chain, ...] for name, x in self.states.items()}
            return run_chain(key, starts[chain], states, self.space, self.whitening, acceptance, count, thin, **lengths)

        run = map_indices(one, len(starts))
        run = jax.tree.map(lambda x: x[:, :count] if x.ndim > 1 else x, run)
        run = dataclasses.replace(run, position=self.whitening.to_position(run.position))
        self.starts, self.states = jax.tree.map(lambda x: x[:, -1].copy(), (run.position, run.states))
        return run

    def _weighty(self, run: Run) -> Bool[np.ndarray, " chain"]:
        """The chains whose region is not negligible, by log mass ≈ mean log density + Σ log sd + Σ entropy."""
        size = run.position.shape[-1]
        white = self.whitening.to_white(run.position.reshape(-1, size)).reshape(run.position.shape)
        with np.errstate(all="ignore"):
            mass = run.log_density.mean(1) + np.log(np.maximum(white.std(1), 1e-12)).sum(1)
        mass += sum(map(_entropy, run.states.values()))
        if not np.isfinite(mass).any():
            raise InitializationError(
                f"NUTS found no start with a finite density for {', '.join(self.target.latent)}, neither among the "
                "draws nor elsewhere. Check that target.log_density is finite at the draws."
            )
        mass = np.where(np.isfinite(mass), mass, -np.inf)
        # The allowance for the error of that estimate grows with the number of terms.
        entries = sum(x[0].size for x in self.states.values())
        return mass > mass.max() - _NEGLIGIBLE - size / 4 - math.sqrt(entries) / 2

    def _refit(self, run: Run, chains: Bool[np.ndarray, " chain"]) -> None:
        """Whiten by these chains, each about its own mean, so that the distance between modes does not count."""
        position, size = run.position[chains, : run.gradient.shape[1]], run.position.shape[-1]
        offsets, slopes = ((x - x.mean(1, keepdims=True)).reshape(-1, size) for x in (position, run.gradient[chains]))
        self.whitening = fit_whitening(position.mean((0, 1)), offsets, self.whitening.position_gradient(slopes))

    def _run_pilots(self) -> None:
        """Run briefly until the whitening is good, then move chains that are lost to where the others are."""
        count = min(PILOT_DRAWS, self.num_draws)
        for number in range(_PILOT_ROUNDS):
            run = self._run(_PILOT_ACCEPTANCE, count, 1)
            weighty = self._weighty(run)
            self._refit(run, weighty)
            # A chain that is still far away gets one more round to arrive, or to find something better.
            if np.median(run.steps[weighty]) <= _MANY_STEPS * count and (number > 0 or weighty.all()):
                break
        lost = np.flatnonzero(~weighty)
        places = np.resize(np.flatnonzero(weighty), len(lost)), -1 - lost % count
        self.starts[lost] = run.position[places]
        for name, x in run.states.items():
            self.states[name][lost] = x[places]

    def sample(self, acceptance: float, thin: int) -> tuple[dict[str, Any], int]:
        """Draws of the latent variables, and the number of divergent transitions among the steps behind them."""
        run = self._run(acceptance, self.num_draws, thin)
        self._refit(run, np.ones(len(self.starts), bool))
        return self.space.values(run.position, run.states), int(run.divergences.sum())
