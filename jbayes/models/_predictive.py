"""Prior and posterior predictive draws."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import numpyro

from jbayes._core import variates
from jbayes._core.calls import one_call
from jbayes._core.inputs import require_finite
from jbayes._core.precision import array_module
from jbayes.errors import DataError, ModelError
from jbayes.models import _evaluate
from jbayes.models._conditioned import Conditioned, T, latent_arrays, leading_shape
from jbayes.models._conditioning import condition
from jbayes.models._outline import Shape, Variable
from jbayes.models._program import Values
from jbayes.models._traced import require_unchanged, untraced
from jbayes.models.distributions import draw

if TYPE_CHECKING:
    from jaxtyping import Array


def predict(key: Array, target: Conditioned, draws: Values, inputs: Values) -> dict[str, Array]:
    arrays = latent_arrays(target, draws, "draws", partial=True)
    if target.latent and not arrays:
        raise DataError("draws holds no latent variable. For draws from the prior, use sample_prior.")
    for name, array in arrays.items():
        require_finite(name, array)
    return simulate(key, target, arrays, leading_shape(target, arrays), inputs)


def run_in_numpyro(target: Conditioned, /, **inputs: Any) -> None:
    freed = [name for name in target.program.random_names if name in target.data and inputs.get(name, 0) is None]
    repeats = {name: _repeats(target.variables[name]) for name in freed}
    with one_call(new=False):
        if inputs:
            # The caller's handlers must not see the trial runs of a NumPyro model.
            with numpyro.handlers.block():
                require_unchanged(target.program)
                target = dataclasses.replace(target, data={k: v for k, v in target.data.items() if k not in freed})
                target = condition(target, {name: value for name, value in inputs.items() if name not in freed})
        target.program.run_in_numpyro(_evaluate.inputs_of(target), repeats)


def _freed(target: Conditioned, inputs: Values) -> dict[str, Variable]:
    observed = {name: v for name, v in target.variables.items() if v.role == "observed"}
    freed = {name: v for name, v in observed.items() if inputs.get(name) is None}
    # A NumPyro model may need its observed argument for a size or for lags, and holding it would leave no prediction.
    return freed or {name: v for name, v in observed.items() if name not in target.data}


def unobserved_at(target: T, inputs: Values, checked: bool = True) -> T:
    """The same model at new inputs, with the variables that are to be predicted latent."""
    require_unchanged(target.program)
    freed = _freed(target, inputs)
    data = {name: value for name, value in target.data.items() if name not in freed}
    program = untraced(target.program).without_observations(freed)
    return condition(dataclasses.replace(target, program=program, data=data), inputs, checked)


def simulate(key: Array, target: Conditioned, draws: Values, leading: Shape, inputs: Values) -> dict[str, Array]:
    """Free the observed variables, fix those in ``draws``, and draw the rest, parents first."""
    freed, unobserved = _freed(target, inputs), unobserved_at(target, inputs)
    for name in unobserved.latent:
        now = unobserved.variables[name]
        if name in draws and now.shape != (before := target.variables[name]).shape:
            raise DataError(
                f"At these inputs {name} has shape {now.shape}, but its draws have shape {before.shape}. "
                f"Leave {name} out of the draws to have it drawn afresh."
            )
        if name not in draws and now.improper:
            raise ModelError(f"{name} has no proper distribution to draw from. Give it one, or condition on a value.")
    repeats = tuple((name, _repeats(variable)) for name, variable in freed.items())
    index = np.arange(math.prod(leading), dtype=np.uint32).reshape(leading)
    words = jax.random.key_data(variates.as_key(key))
    words = array_module().broadcast_to(words, (*leading, 2))
    return _evaluate.over_leading(_draw_rest, unobserved, (words, index, dict(draws)), leading, repeats)


def _repeats(variable: Variable) -> Shape:
    """The size of each axis along which the observations repeat their distribution, and 1 on the others."""
    own = (1,) * (len(variable.shape) - len(variable.own_shape)) + variable.own_shape
    return tuple(size if size != own_size else 1 for size, own_size in zip(variable.shape, own, strict=True))


def _draw_rest(target: Conditioned, entry: tuple[Any, ...], repeats: tuple[tuple[str, Shape], ...]) -> dict[str, Array]:
    words, index, given = entry
    key = variates.fold_in(variates.as_key(words), index)
    keys = {name: variates.fold_in(key, number) for number, name in enumerate(target.latent) if name not in given}

    def choose(name: str, distribution: Any) -> Array:
        if name in given:
            return given[name]
        own, repeat = distribution.shape(), dict(repeats).get(name, ())
        own = (1,) * (len(repeat) - len(own)) + own
        repeat = (1,) * (len(own) - len(repeat)) + repeat
        shape = tuple(times if size == 1 else size for size, times in zip(own, repeat, strict=True))
        return draw(keys[name], distribution, shape)

    values = _evaluate.run(target, choose, keys).values
    return {name: value for name, value in values.items() if name in keys or target.variables[name].role == "derived"}
