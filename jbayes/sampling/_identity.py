"""What makes two calls the same call, in a form that is equal in any two processes."""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import numpyro
from jax.extend.core import ClosedJaxpr, Literal

from jbayes._core.inputs import is_key
from jbayes._core.precision import float_dtype
from jbayes._tracing.jaxprs import equations
from jbayes.mcmc import Kernel
from jbayes.models import Target, probe
from jbayes.sampling._programs import Lengths, run_traced
from jbayes.sampling._settings import Settings

# Raise this when the stages of a run, or the layout of a kernel's state, change. An older run then cannot go on.
_RECIPE = 12


def identity(
    key: Any, data: Any, samplers: Sequence[tuple[Target, Kernel]], starts: Any, settings: Settings, shape: Any
) -> dict[str, str]:
    """A digest of each part of a call, under the words that an error calls it by."""
    deciding = settings.num_warmup, settings.thin, float(settings.min_ess or 0), settings.max_draws
    return {
        "the versions of jbayes, JAX and NumPyro": f"{_RECIPE} {jax.__version__} {numpyro.__version__}",
        "the key": digest(jax.random.key_data(key)),
        "the data": digest(data),
        "the model or the kernel": digest([_program(*sampler) for sampler in samplers]),
        "the starts": digest(starts),
        "the settings": repr((*shape, *deciding, settings.kept(samplers[0][0]), float_dtype().name)),
    }


def digest(tree: Any) -> str:
    state = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        array = np.ascontiguousarray(leaf)
        state.update(f"{array.dtype}{array.shape}".encode())
        state.update(array.reshape(-1).view(np.uint8).data)
    return state.hexdigest()


def _program(target: Target, kernel: Kernel) -> list[Any]:
    """The variables, the density at one point, and the operations and constants of a run, whose order may vary."""
    variables = [(name, target.variables[name]) for name in target.latent]

    def run(key: Any, kernel: Kernel, target: Target) -> Any:
        starts = {n: jax.numpy.zeros((2, *v.shape), int if v.discrete else float) for n, v in variables}
        return run_traced(key, kernel.prepare(target), target, starts, Lengths(10, 1, 1))

    parts = collections.Counter(_parts(jax.make_jaxpr(run)(jax.random.key(0), kernel, target)))
    # How often a constant is listed depends on what JAX has cached.
    counted = sorted(f"{part} {count if is_operation else ''}" for (is_operation, part), count in parts.items())
    held = sorted(map(digest, jax.tree.leaves(kernel)))
    figures = [f"{figure:.5e}" for figure in np.ravel(probe(target)[0])]
    return [repr([(name, v.shape) for name, v in variables]), repr(kernel.schedule(target)), *figures, *counted, *held]


def _parts(program: Any) -> Iterator[tuple[bool, str]]:
    yield from map(_constant, program.consts)
    for equation in equations(program):
        plain = sorted((name, value) for name, value in equation.params.items() if type(value) in (int, float))
        yield True, f"{equation.primitive.name}{[pair for pair in plain if not pair[0].endswith('consts')]}"
        yield from (_constant(operand.val) for operand in equation.invars if isinstance(operand, Literal))
        for inner in jax.tree.leaves(equation.params):
            yield from map(_constant, inner.consts if isinstance(inner, ClosedJaxpr) else ())


def _constant(value: Any) -> tuple[bool, str]:
    return False, digest(np.asarray(jax.random.key_data(value) if is_key(value) else value))
