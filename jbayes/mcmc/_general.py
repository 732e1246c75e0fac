"""The kernel for continuous variables about which nothing is known."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jbayes._core import variates
from jbayes.mcmc import _hmc, _independence
from jbayes.mcmc._gibbs import gibbs
from jbayes.mcmc._hmc import hmc
from jbayes.mcmc._independence import FIRST_JUMP, Approximation, FitAdaptation, independence
from jbayes.mcmc._kernel import Adaptation, Ensemble, HmcMap, Info, Kernel, Schedule, Targets, choose
from jbayes.mcmc._random_walk import random_walk
from jbayes.mcmc._smoothness import gradient_fault, stepwise
from jbayes.mcmc._trajectory import Dynamics
from jbayes.models import Target, Values

if TYPE_CHECKING:
    from jaxtyping import Array

# Beyond these many dimensions a fitted approximation is seldom close enough, with a gradient and without one.
_MODEST, _FEW = 40, 5
# Jumps alone are used if, on average, a chain has rejected no more than this many since its last.
_MOST_REFUSALS = 2.5
# The few chains of a data set learn slowly, and their R-hat passes in many components only if draws are independent.
_HMC_IN_A_BATCH = Schedule(num_warmup=300, thin=3)


def general_kernel(target: Target, alone: bool, batched: bool) -> tuple[Kernel, str]:
    """The best kernel for the latent variables of ``target``, which are continuous, and the reason for it.

    ``alone`` is false for a block of a sweep. Only the shapes of the target's data count.
    """
    size, fault = target.unconstrained.size, gradient_fault(target)
    flow = dataclasses.replace(hmc(), fixed=_HMC_IN_A_BATCH if batched else None)  # type: ignore[type-var]
    rough = () if fault else stepwise(target)
    if rough:
        fault = f"the density is piecewise constant in {', '.join(rough)}"
        if smooth := tuple(name for name in target.latent if name not in rough):
            return gibbs({rough: random_walk(), smooth: flow}), f"{fault}: a random walk there, and HMC for the rest"
    if fault and alone and size <= _FEW:
        return independence(), f"{fault}: a random walk, with independence proposals"
    if fault:
        return random_walk(), f"{fault}: a random walk"
    if alone and batched and size <= _FEW:
        return _JumpOrFlow(flow, both=True), "HMC, with independence proposals if warm-up shows that they work"
    if alone and not batched and size <= _MODEST:
        return _JumpOrFlow(hmc()), "independence proposals if warm-up shows that they work, and HMC if not"
    if size == 1:
        return independence(), "one number: independence proposals and a random walk, mixed as warm-up shows best"
    return flow, f"HMC, since the density has a gradient in all {size:,} dimensions"


class State(NamedTuple):
    """HMC's state, what its last trajectory did, and what the last gradient-free proposal did."""

    flow: _hmc.State
    flow_info: Info
    jumped: Array
    landed: Array
    started: Array


class Tuning(NamedTuple):
    """A step is ``repeats`` gradient-free moves, after a trajectory if it ``flows``."""

    dynamics: Dynamics
    fit: Approximation
    flows: Array
    repeats: Array


@dataclasses.dataclass(frozen=True, eq=False)
class _JumpOrFlow(Ensemble):
    """HMC brings the chains to the posterior. Jumps then join in, and take over if the chains accept them readily.

    A jump is a valid Metropolis-Hastings move, so it frees a chain from a mode only if that mode has little mass.
    A batch keeps ``both``: its few chains give a rough fit, and a piece pays for HMC if any data set needs it.
    """

    flow: Any
    both: bool = False

    def _map_hmc(self, function: HmcMap, names: tuple[str, ...]) -> Kernel:
        flow = function(self.flow, names)
        return dataclasses.replace(self, flow=flow) if isinstance(flow, _hmc.Hamiltonian) else flow

    def init(self, target: Target, values: Values) -> State:
        no = jnp.zeros((), bool)
        return State(self.flow.init(target, values), Info(no, no, divergent=no), no, no, no)

    def values(self, target: Target, state: State) -> Values:
        return self.flow.values(target, state.flow)

    def step_all(self, key: Array, targets: Targets, states: State, tuning: Tuning) -> tuple[State, Info]:
        flow_key, jump_key = variates.split(key)
        # Only a trajectory finds the density at a new start.
        flows = tuning.flows | ~states.started.all()
        idle = states.flow, jax.tree.map(jnp.zeros_like, states.flow_info)
        flow, flow_info = lax.cond(
            flows, lambda: self.flow.step_all(flow_key, targets, states.flow, tuning.dynamics), lambda: idle
        )

        def jump(index: Array, carry: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
            point, info = independence().step_all(variates.fold_in(jump_key, index), targets, carry[0], tuning.fit)
            return point, carry[1] + info.accepted, carry[2] + info.undefined

        zeros = jnp.zeros_like(flow.log_density)
        point = _independence.State(flow.position, flow.log_density, jnp.zeros_like(flow.known))
        point, landings, undefined = lax.fori_loop(0, tuning.repeats, jump, (point, zeros, zeros))
        flow = flow._replace(position=point.position, log_density=point.log_density, known=flow.known & (landings == 0))
        accepted = (flow_info.accepted + landings) / (flows + tuning.repeats)
        info = Info(accepted, flow_info.undefined + undefined, divergent=flow_info.divergent)
        return State(flow, flow_info, point.jumped, landings > 0, jnp.ones_like(states.started)), info

    @property
    def adaptation(self) -> Adaptation:
        return _Choice(self.flow.adaptation, FitAdaptation(None), self.both)

    def schedule(self, target: Target) -> Schedule:
        return self.flow.fixed or Schedule(num_warmup=120 + 5 * target.unconstrained.size)


@dataclasses.dataclass(frozen=True, eq=False)
class _Choice(Adaptation):
    dynamics: Adaptation
    fit: Adaptation
    both: bool

    def init(self, target: Target, state: State, num_chains: int) -> Tuning:
        dynamics, fit = (part.init(target, state.flow, num_chains) for part in (self.dynamics, self.fit))
        return Tuning(dynamics, fit, jnp.ones((), bool), jnp.zeros((), int))

    def update(self, tuning: Tuning, states: State, info: Info, progress: Array) -> tuple[Tuning, Any]:
        dynamics, flow_sums = self.dynamics.update(tuning.dynamics, states.flow, states.flow_info, progress)
        point = _independence.State(states.flow.position, states.flow.log_density, states.jumped)
        moved = jnp.where(states.jumped, states.landed, info.accepted > 0)
        fit, fit_sums = self.fit.update(tuning.fit, point, Info(1.0 * moved), progress)
        dynamics = choose(tuning.flows, dynamics, tuning.dynamics)
        return tuning._replace(dynamics=dynamics, fit=fit), (flow_sums, fit_sums)

    def retune(self, tuning: Tuning, statistics: Any, last: Array) -> Tuning:
        flow_sums, fit_sums = statistics
        dynamics = choose(tuning.flows, self.dynamics.retune(tuning.dynamics, flow_sums, last), tuning.dynamics)
        fit = self.fit.retune(tuning.fit, fit_sums, last)
        refusals, landing = fit_sums.refusals / fit_sums.jumps, fit_sums.landings / fit_sums.jumps
        # HMC can be taken up again only while there is warm-up left to tune it.
        enough = (refusals < _MOST_REFUSALS * jnp.where(last, 1, 0.5)) | (last & ~tuning.flows)
        enough &= not self.both
        repeats = jnp.where(last & enough, jnp.clip(jnp.ceil(jnp.nan_to_num(refusals)), 1, 8), 1).astype(int)
        useless = jnp.where(last, ~enough & ~(landing > 0.1), fit.progress < FIRST_JUMP)
        return Tuning(dynamics, fit, ~enough | useless, jnp.where(useless, 0, repeats))
