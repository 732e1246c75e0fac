"""Prior and posterior predictive draws."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jbayes._numerics import variates
from jbayes._numerics.inputs import require_finite
from jbayes._numerics.precision import array_module
from jbayes.errors import DataError, ModelError
from jbayes.models import _evaluate
from jbayes.models._distributions import draw
from jbayes.models._program import Values
from jbayes.models._variables import Shape, Variable, latent_arrays, leading_shape

if TYPE_CHECKING:
    from jaxtyping import Array

    from jbayes.models._target import Target


def sample_prior(key: Array, target: Target, num_draws: int) -> dict[str, Array]:
    return _simulate(key, target, {}, (num_draws,), {})


def predict(key: Array, target: Target, draws: Values, inputs: Values) -> dict[str, Array]:
    arrays = latent_arrays(target, draws, "draws", partial=True)
    if target.latent and not arrays:
        raise DataError("draws holds no latent variable. For draws from the prior, use sample_prior.")
    for name, array in arrays.items():
        require_finite(name, array)
    return _simulate(key, target, arrays, leading_shape(target, arrays), inputs)


def _simulate(key: Array, target: Target, draws: Values, leading: Shape, inputs: Values) -> dict[str, Array]:
    """Free the observed variables, fix those in ``draws``, and draw the rest, parents first."""
    freed = {name: v for name, v in target.variables.items() if v.role == "observed" and name not in inputs}
    data = {name: value for name, value in target.data.items() if name not in freed}
    unobserved = dataclasses.replace(target, data=data).condition(**inputs)
    for name in unobserved.latent:
        now, before = unobserved.variables[name], target.variables[name]
        if name in draws and now.shape != before.shape:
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


def _draw_rest(target: Target, entry: tuple[Any, ...], repeats: tuple[tuple[str, Shape], ...]) -> dict[str, Array]:
    words, index, given = entry
    key = variates.fold_in(variates.as_key(words), index)

    def choose(name: str, distribution: Any) -> Array:
        if name in given:
            return given[name]
        own, repeat = distribution.shape(), dict(repeats).get(name, ())
        own = (1,) * (len(repeat) - len(own)) + own
        repeat = (1,) * (len(own) - len(repeat)) + repeat
        shape = tuple(times if size == 1 else size for size, times in zip(own, repeat, strict=True))
        return draw(variates.fold_in(key, target.latent.index(name)), distribution, shape)

    values = _evaluate.run(target, choose).values
    return {name: value for name, value in values.items() if name not in given and name not in target.data}
