"""The kernel for continuous variables about which nothing is known."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jbayes._core import variates
from jbayes.mcmc import _hmc, _independence
from jbayes.mcmc._acceptance import choose
from jbayes.mcmc._adaptation.hmc import HmcTuning
from jbayes.mcmc._adaptation.independence import FIRST_PROPOSAL, IndependenceAdaptation, IndependenceTuning
from jbayes.mcmc._gibbs import gibbs
from jbayes.mcmc._hmc import hmc
from jbayes.mcmc._independence import independence
from jbayes.mcmc._kernel import Adaptation, HmcMap, Info, Kernel, Schedule, Targets, VectorizedKernel
from jbayes.mcmc._noncentered import Noncentered
from jbayes.mcmc._random_walk import random_walk
from jbayes.mcmc._smoothness import gradient_fault, stepwise
from jbayes.models import Target, Values

if TYPE_CHECKING:
    from jaxtyping import Array

# Beyond these many dimensions a fitted approximation is seldom close enough, with a gradient and without one.
_MODEST, _FEW = 40, 5
# Independence proposals alone are used if, on average, a chain has rejected no more than this many since it accepted
# one. A step then makes about as many, up to the second figure.
_MOST_REJECTIONS, _MOST_REPEATS = 2.5, 8
# Fewer chains than this seldom meet the tails in which such proposals stick, and their R-hat passes only if draws are
# nearly independent. So they allow only the second figure, and a step makes about one autocorrelation time of them.
_MANY_CHAINS, _MOST_REJECTIONS_OF_FEW = 64, 1.0
# At a lower acceptance rate they are not worth making beside HMC.
_LEAST_RATE = 0.1
# The few chains of a data set learn slowly, and their R-hat passes in many components only if draws are independent.
_HMC_IN_A_BATCH = Schedule(num_warmup=300, thin=3)


def general_kernel(
    target: Target, alone: bool, batched: bool, scaled: tuple[str, ...] = (), dense: bool = False
) -> tuple[Kernel, str]:
    """The best kernel for the latent variables of ``target``, which are continuous, and the reason for it.

    ``alone`` is false for a block of a sweep. Those that are ``scaled`` have a prior whose scale is among them. With
    ``dense``, HMC's metric is so at any size. Only the shapes of the target's data count.
    """
    size, fault = target.unconstrained.size, gradient_fault(target)
    schedule = _HMC_IN_A_BATCH if batched else None
    smooth_kernel = learning_hmc((), schedule, dense)
    rough = () if fault else stepwise(target)
    if rough:
        fault = f"the density is piecewise constant in {', '.join(rough)}"
        if smooth := tuple(name for name in target.latent if name not in rough):
            sweep = gibbs({rough: random_walk(), smooth: smooth_kernel})
            return sweep, f"{fault}: a random walk there, and HMC for the rest"
    if fault and alone and size <= _FEW:
        return independence(), f"{fault}: a random walk, with independence proposals"
    if fault:
        return random_walk(), f"{fault}: a random walk"
    if scaled:
        description = f"HMC, with {', '.join(scaled)} non-centred as far as warm-up shows best"
        return learning_hmc(scaled, schedule, dense), description
    if alone and size <= (_FEW if batched else _MODEST):
        proposals = "independence proposals if warm-up shows that they work"
        description = f"HMC, with {proposals}" if batched else f"{proposals}, and HMC if not"
        return _HmcOrIndependence(smooth_kernel, both=batched), description
    if size == 1:
        return independence(), "one number: independence proposals and a random walk, mixed as warm-up shows best"
    return smooth_kernel, f"HMC, since the density has a gradient in all {size:,} dimensions"


def learning_hmc(scaled: tuple[str, ...], schedule: Schedule | None = None, dense: bool = False) -> Kernel:
    """Default HMC, which learns how far to non-centre any ``scaled`` variables."""
    fields: Any = vars(hmc(dense=dense or None)) | {"fixed": schedule}
    return Noncentered(**fields, names=scaled) if scaled else _hmc.Hamiltonian(**fields)


def mixes_kernels(kernel: Kernel) -> bool:
    """Whether it holds both HMC and independence proposals for a whole posterior."""
    return isinstance(kernel, _HmcOrIndependence)


class State(NamedTuple):
    """HMC's state and what its last trajectory did, and what the last gradient-free proposal was and did."""

    hmc: _hmc.State
    hmc_info: Info
    independent: Array
    accepted: Array
    started: Array


class Tuning(NamedTuple):
    """A step is ``repeats`` steps of the independence sampler, after one of HMC if it ``uses_hmc``.

    ``window`` counts the steps since the last retuning.
    """

    hmc: HmcTuning
    independence: IndependenceTuning
    uses_hmc: Array
    repeats: Array
    window: Array


@dataclasses.dataclass(frozen=True, eq=False)
class _HmcOrIndependence(VectorizedKernel):
    """HMC brings the chains to the posterior. Independence proposals join in, and take over if readily accepted.

    They are valid Metropolis-Hastings moves, so they free a chain from a mode only if that mode has little mass.
    A batch keeps ``both``: its few chains give a rough fit, and a shard pays for HMC if any data set needs it.
    """

    hmc: Any
    both: bool

    def _map_hmc(self, function: HmcMap, names: tuple[str, ...]) -> Kernel:
        changed = function(self.hmc, names)
        return dataclasses.replace(self, hmc=changed) if isinstance(changed, _hmc.Hamiltonian) else changed

    def init(self, target: Target, values: Values) -> State:
        no = jnp.zeros((), bool)
        return State(self.hmc.init(target, values), Info(no, no, divergent=no), no, no, no)

    def values(self, target: Target, state: State) -> Values:
        return self.hmc.values(target, state.hmc)

    def step_all(self, key: Array, targets: Targets, states: State, tuning: Tuning) -> tuple[State, Info]:
        hmc_key, key = variates.split(key)
        # Only HMC finds the density at a new start.
        uses_hmc = tuning.uses_hmc | ~states.started.all()
        idle = states.hmc, jax.tree.map(jnp.zeros_like, states.hmc_info)
        state, hmc_info = lax.cond(
            uses_hmc, lambda: self.hmc.step_all(hmc_key, targets, states.hmc, tuning.hmc), lambda: idle
        )

        def propose(index: Array, carry: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
            point, info = independence().step_all(variates.fold_in(key, index), targets, carry[0], tuning.independence)
            return point, carry[1] + info.accepted, carry[2] + info.undefined

        zeros = jnp.zeros_like(state.log_density)
        point = _independence.State(state.position, state.log_density, jnp.zeros_like(state.known))
        point, accepted, undefined = lax.fori_loop(0, tuning.repeats, propose, (point, zeros, zeros))
        known = state.known & (accepted == 0)
        state = state._replace(position=point.position, log_density=point.log_density, known=known)
        rate = (hmc_info.accepted + accepted) / (uses_hmc + tuning.repeats)
        info = Info(rate, hmc_info.undefined + undefined, divergent=hmc_info.divergent)
        return State(state, hmc_info, point.independent, accepted > 0, jnp.ones_like(states.started)), info

    @property
    def adaptation(self) -> Adaptation:
        return _Choice(self.hmc.adaptation, IndependenceAdaptation(None), self.both)

    def schedule(self, target: Target) -> Schedule:
        return self.hmc.fixed or Schedule(num_warmup=120 + 5 * target.unconstrained.size)


@dataclasses.dataclass(frozen=True, eq=False)
class _Choice(Adaptation):
    """Both kernels' adaptations, and after each window the choice between them."""

    hmc: Adaptation
    independence: Adaptation
    both: bool

    def init(self, target: Target, state: State, num_chains: int) -> Tuning:
        of_hmc, fit = (part.init(target, state.hmc, num_chains) for part in (self.hmc, self.independence))
        return Tuning(of_hmc, fit, jnp.ones((), bool), jnp.zeros((), int), jnp.zeros(()))

    def update(self, tuning: Tuning, states: State, info: Info, progress: Array) -> tuple[Tuning, Any]:
        of_hmc, hmc_sums = self.hmc.update(tuning.hmc, states.hmc, states.hmc_info, progress)
        point = _independence.State(states.hmc.position, states.hmc.log_density, states.independent)
        moved = jnp.where(states.independent, states.accepted, info.accepted > 0)
        fit, sums = self.independence.update(tuning.independence, point, Info(1.0 * moved), progress)
        of_hmc, chains = choose(tuning.uses_hmc, of_hmc, tuning.hmc), jnp.full((), float(len(moved)))
        return tuning._replace(hmc=of_hmc, independence=fit, window=tuning.window + 1), (hmc_sums, sums, chains)

    def retune(self, tuning: Tuning, statistics: Any, last: Array) -> Tuning:
        hmc_sums, sums, chain_steps = statistics
        of_hmc = choose(tuning.uses_hmc, self.hmc.retune(tuning.hmc, hmc_sums, last), tuning.hmc)
        fit = self.independence.retune(tuning.independence, sums, last)
        rejections, rate = sums.rejections / sums.proposed, sums.accepted / sums.proposed
        few = chain_steps < _MANY_CHAINS * tuning.window
        # HMC can be taken up again only while there is warm-up left to tune it.
        most = jnp.where(few, _MOST_REJECTIONS_OF_FEW, _MOST_REJECTIONS * jnp.where(last, 1, 0.5))
        enough = ((rejections < most) | (last & ~tuning.uses_hmc)) & (not self.both)
        wanted = jnp.nan_to_num(jnp.where(few, 1 + 2 * rejections, rejections))
        repeats = jnp.where(last & enough, jnp.clip(jnp.ceil(wanted), 1, _MOST_REPEATS), 1)
        useless = jnp.where(last, ~enough & ~(rate > _LEAST_RATE), fit.progress < FIRST_PROPOSAL)
        return Tuning(of_hmc, fit, ~enough | useless, jnp.where(useless, 0, repeats.astype(int)), jnp.zeros(()))
