"""The exact Gibbs sampler for Gaussian noise and weights, in the eigenbasis of the design.

The planner can sample this model too, but its first answer takes three times as long.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from jbayes._core import variates
from jbayes._linalg import Complement, Diagonal
from jbayes.mcmc import Info, Kernel, Schedule, Targets
from jbayes.models import Target, Values
from jbayes.regression._hyperpriors import Gamma
from jbayes.regression._posterior import to_caller_units
from jbayes.regression._spectrum import Design, Response

if TYPE_CHECKING:
    from jaxtyping import Array, Float


class _State(NamedTuple):
    """α, β, the weights along the design's rotation, and standard normal noise for the intercept and the complement."""

    alpha: Float[Array, "*chain"]
    beta: Float[Array, "*chain"]
    rotated: Float[Array, "k *chain"]
    noise: Float[Array, "spare *chain"]


@dataclasses.dataclass(frozen=True, eq=False)
class SpectralGibbs(Kernel):
    """A sweep in the eigenbasis: the weights given α and β, then α and β given the weights.

    The intercept, and the directions about which the data say nothing, are integrated out of those two steps and drawn
    after them. Otherwise a wide design would pin α to its last value.
    """

    design: Design
    response: Response
    alpha: Gamma
    beta: Gamma

    def _sees(self, target: Target) -> Target:
        return Target(target.program)

    def init(self, target: Target, values: Values) -> _State:
        columns, directions = self.design.rotation.shape
        spare = self.design.intercept + columns * self.design.has_complement
        return _State(values["alpha"], values["beta"], jnp.zeros(directions), jnp.zeros(spare))

    def step(self, key: Array, target: Target, state: _State, tuning: None) -> tuple[_State, Info]:
        design, response, chains = self.design, self.response, state.alpha.shape
        eigenvalues, projection = (v.reshape(-1, *[1] * len(chains)) for v in (design.eigenvalues, response.projection))
        normal_key, gamma_key = variates.split(key)
        normals = variates.normal(normal_key, (len(state.rotated) + len(state.noise), *chains))
        noise, spare = jnp.split(normals, [len(state.rotated)])
        precision, shift = Diagonal(state.alpha + state.beta * eigenvalues), jnp.sqrt(eigenvalues) * projection
        informed = jnp.where(eigenvalues > 0, precision.eliminate(state.beta * shift, noise).draw, 0)
        misfit = response.residual + jnp.sum((projection - jnp.sqrt(eigenvalues) * informed) ** 2, axis=0)
        shapes = jnp.stack([self.alpha.concentration + design.rank / 2, self.beta.concentration + design.dof / 2])
        gammas = variates.gamma(gamma_key, shapes.reshape(2, *[1] * len(chains)), (2, *chains))
        alpha = gammas[0] / (self.alpha.rate + jnp.sum(informed**2, axis=0) / 2)
        beta = gammas[1] / (self.beta.rate + misfit / 2)
        rotated = jnp.where(eigenvalues > 0, informed, noise * jax.lax.rsqrt(alpha))
        return _State(alpha, beta, rotated, spare), Info(jnp.ones(chains), jnp.zeros(chains))

    def step_all(self, key: Array, targets: Targets, states: _State, tuning: None) -> tuple[_State, Info]:
        return self.step(key, targets.shared, states, tuning)

    def values(self, target: Target, state: _State) -> Values:
        design = self.design
        across = Complement(design.rotation, 1 / state.alpha).sample(state.noise[design.intercept :])
        coef, intercept = to_caller_units(design, self.response.offset, design.rotation @ state.rotated + across)
        values = {"alpha": state.alpha, "beta": state.beta, "coef": coef}
        if design.intercept:
            values["intercept"] = intercept + state.noise[0] * jax.lax.rsqrt(design.weight * state.beta)
        return values

    def schedule(self, target: Target) -> Schedule:
        """The precisions mix more slowly the more weights there are for each row."""
        columns, rows = self.design.rotation.shape[1], target.variables["y"].size
        thin = 1 + min(8 * columns // rows + columns // 25, 15)
        return Schedule(num_warmup=100 * thin, thin=thin, work=len(self.design.scale) + 3)
