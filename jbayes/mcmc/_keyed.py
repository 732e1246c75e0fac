"""Kernels with the user's code in them, keyed on what that code computes."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._core.conversions import WrongConversion
from jbayes._core.precision import float_dtype
from jbayes._tracing.fingerprints import Fingerprint, trace_afresh
from jbayes.mcmc._gibbs import Gibbs
from jbayes.mcmc._kernel import Adaptation, Info, Kernel, Schedule, Targets
from jbayes.mcmc._user_moves import _Conditional, _MetropolisHastings
from jbayes.models import Target, Values, observe

if TYPE_CHECKING:
    from jaxtyping import Array

# A kernel is traced with this many chains, enough for one whose chains move each other.
_CHAINS = 16


def keyed_moves(kernel: Kernel, target: Target, batched: bool, names: tuple[str, ...] | None = None) -> Kernel:
    """The kernel of the variables ``names``, or of all, with each part of the user's as it is now."""
    if isinstance(kernel, Gibbs):
        blocks = zip(kernel.kernels, kernel.names, strict=True)
        return dataclasses.replace(kernel, kernels=tuple(keyed_moves(k, target, batched, own) for k, own in blocks))
    kernel = kernel.inner if isinstance(kernel, _Keyed) else kernel
    if type(kernel).__module__.startswith("jbayes.") and not isinstance(kernel, _Conditional | _MetropolisHastings):
        return kernel
    try:
        fingerprint = _fingerprint(kernel, target, batched, names or target.latent)
    except WrongConversion:
        raise
    except Exception:
        # It finds no program that was compiled before. A real fault comes back from the run.
        fingerprint = Fingerprint("", (object(),), nested=False, folded=False)
    return _Keyed(kernel, fingerprint)


def _fingerprint(kernel: Kernel, target: Target, batched: bool, names: tuple[str, ...]) -> Fingerprint:
    """Of all that a run asks of a kernel. Only for a batch is ``prepare`` compiled."""
    variables = {name: target.variables[name] for name in target.latent}
    values = {n: np.zeros((*v.shape, _CHAINS), int if v.discrete else float_dtype()) for n, v in variables.items()}
    leaves, structure = jax.tree.flatten((kernel if batched else kernel.prepare(target), target, values))

    def one_step(key: Array, progress: Array, *leaves: Array) -> list[Any]:
        kernel, target, values = jax.tree.unflatten(structure, leaves)
        kernel = kernel.prepare(target) if batched else kernel
        targets = Targets(target, {name: value for name, value in values.items() if name not in names})
        start, adaptation = targets.map(kernel.init, {name: values[name] for name in names}), kernel.adaptation
        given, state = jax.tree.map(lambda leaf: leaf[..., 0], (targets.given, start))
        tuning = adaptation.init(observe(target, given), state, _CHAINS)
        states, info = kernel.step_all(key, targets, start, tuning)
        tuning = adaptation.retune(*adaptation.update(tuning, states, info, progress), progress > 0)
        return jax.tree.leaves((start, states, info, tuning, targets.map(kernel.values, states)))

    return trace_afresh(one_step, jax.random.key(0), jnp.zeros(()), *leaves)[2]


@dataclasses.dataclass(frozen=True, eq=False)
class _Keyed(Kernel):
    inner: Kernel
    fingerprint: Fingerprint

    def prepare(self, target: Target) -> Kernel:
        with self.fingerprint.scope():
            return _Keyed(self.inner.prepare(target), self.fingerprint)

    def init(self, target: Target, values: Values) -> Any:
        with self.fingerprint.scope():
            return self.inner.init(target, values)

    def step(self, key: Array, target: Target, state: Any, tuning: Any) -> tuple[Any, Info]:
        with self.fingerprint.scope():
            return self.inner.step(key, target, state, tuning)

    def step_all(self, key: Array, targets: Targets, states: Any, tuning: Any) -> tuple[Any, Info]:
        with self.fingerprint.scope():
            return self.inner.step_all(key, targets, states, tuning)

    def values(self, target: Target, state: Any) -> Values:
        with self.fingerprint.scope():
            return self.inner.values(target, state)

    @property
    def adaptation(self) -> Adaptation:
        return self.inner.adaptation

    def schedule(self, target: Target) -> Schedule:
        return self.inner.schedule(target)
