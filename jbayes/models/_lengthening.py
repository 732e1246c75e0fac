"""The check that a longer model is the fitted one with more entries.

Only then is a draw of the posterior, continued by the model, a draw from the posterior of the longer model.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jbayes._core.precision import to_numpy
from jbayes.errors import DataError, ModelError
from jbayes.models import _evaluate
from jbayes.models._conditioned import Conditioned
from jbayes.models._evaluate import Trace
from jbayes.models._gaps import SEEN, without_gaps
from jbayes.models._outline import Shape
from jbayes.models._predictor import Draw, Predictor
from jbayes.models._program import PREFIX, Values
from jbayes.models._traced import untraced
from jbayes.models.distributions import (
    PseudoPrior,
    feasible_value,
    grown_axis,
    is_sequence,
    kept_entries,
    leading,
    stepwise_log_prob,
    whole_of,
)

if TYPE_CHECKING:
    from jaxtyping import Array

# In nats for each entry. The Cholesky factor of a Gaussian process may be good to only a few digits.
_TOLERANCE = 1e-3


def holds(new: Shape, old: Shape) -> bool:
    """Whether an array of the ``new`` shape has room for one of the ``old``."""
    return len(new) == len(old) and all(a >= b for a, b in zip(new, old, strict=True))


def require_continuation(fitted: Conditioned, predictor: Predictor, given: Draw, inputs: Values) -> None:
    """Raise an error if, at the first draw, lengthening changes the distribution of what was fitted."""
    if not given.number.size:
        return
    given = jax.tree.map(lambda array: array[(0,) * given.number.ndim], given)
    observed = [name for name, variable in fitted.variables.items() if variable.role == "observed"]
    replaced = _replaced_inputs(fitted, predictor.target)
    if replaced and (kept := [name for name in predictor.lengthen if name in observed]):
        raise DataError(
            f"To lengthen the observed {kept[0]}, {replaced[0]} must begin with the values that it had in the fit. "
            "Put the new entries after those."
        )
    # Other inputs make other rows, which need not be like the fitted ones.
    same_rows = not replaced and _are_comparable(predictor.target, inputs)
    compared = tuple(name for name in observed if same_rows and name in predictor.target.latent)
    changed, moved = to_numpy(_departures(fitted, predictor, given, compared))
    for name in (name for name in fitted.variables if changed.get(name, False)):
        left = [other for other in compared if other not in predictor.lengthen]
        raise ModelError(
            f"At these inputs, the fitted entries of {name} have another distribution than in the fit, so the draws do "
            "not hold for them. "
            + f"If the model reads earlier values of {' or '.join(left)}, add that to lengthen=. Otherwise: "
            * bool(left)
            + "Each input must begin with the values that it had, and no entry may depend on how many follow it, as "
            "through a mean, or a time scaled by the length."
        )
    for name in (name for name, flag in moved.items() if flag):
        raise ModelError(
            f"{name} depends on the new entries of {' or '.join(predictor.lengthen)}, so those cannot be drawn from "
            "their own distribution. Fit the model at its full length, with the later observations masked."
        )


def _arrays(target: Conditioned) -> dict[str, Any]:
    """The arrays of numbers that the user gave, those that are part of the program included."""
    program, data = without_gaps(untraced(target.program), target.data)
    held = {PREFIX + name: np.asarray(own) for name, own in getattr(program, "static_values", {}).items()}
    numbers = {key: array for key, array in held.items() if array.ndim and array.dtype.kind in "biuf"}
    return {key: array for key, array in (data | numbers).items() if not key.startswith(SEEN)}


def _replaced_inputs(fitted: Conditioned, target: Conditioned) -> list[str]:
    """The arrays that do not begin with the values that they had, where those were seen."""
    found, arrays = [], _arrays(target)
    for key, old in _arrays(fitted).items():
        new, seen = arrays.get(key, old), fitted.data.get(SEEN + (name := key.removeprefix(PREFIX)), np.True_)
        if not holds(new.shape, old.shape) or np.any(seen & ~np.isclose(new[leading(old.shape)], old, 1e-9, 0, True)):
            found.append(name)
    return found


def _are_comparable(target: Conditioned, inputs: Values) -> bool:
    """Whether :func:`_replaced_inputs` sees all of these inputs. A NumPyro model may take any object."""
    names = {key.removeprefix(PREFIX).partition("[")[0] for key in _arrays(target)}
    return all(name in names or isinstance(value, int | str | None) for name, value in inputs.items())


@functools.partial(jax.jit, static_argnums=3)
def _departures(
    fitted: Conditioned, predictor: Predictor, given: Draw, observed: Collection[str]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Whether the old entries of each variable have another distribution; and whether other terms read new ones."""
    new, other = predictor.run(given), predictor.run(given, 1)

    def choose(name: str, distribution: Any) -> Array:
        if name in given.values:
            return given.values[name]
        shape, value = distribution.shape(), new.values.get(name)
        return (
            value[leading(shape)] if value is not None and holds(value.shape, shape) else feasible_value(distribution)
        )

    old = _evaluate.run(fitted, choose)
    names = (name for name in {*predictor.lengthen, *observed} if holds(new.values[name].shape, old.values[name].shape))
    changed = {name: _differs(name, old, new, name in predictor.lengthen, name in fitted.latent) for name in names}
    terms = [
        name for name, own in new.distributions.items() if isinstance(own, dist.Unit) and type(own) is not PseudoPrior
    ]
    return changed, {name: ~_close(new.log_probs[name], other.log_probs[name]) for name in (*terms, *predictor.kept)}


def _differs(name: str, old: Trace, new: Trace, lengthened: bool, latent: bool) -> Array:
    before, after, value = old.distributions[name], new.distributions[name], new.values[name]
    block, axis = leading(old.values[name].shape), grown_axis(old.values[name].shape, value.shape)
    if not lengthened:
        if -axis <= whole_of(after).event_dim:
            # The later entries of such a sequence would ignore the data.
            return jnp.asarray(is_sequence(after))
        value = value.at[block].set(old.values[name].astype(value.dtype))
    same = _close(
        stepwise_log_prob(name, whole_of(before), value[block], axis),
        stepwise_log_prob(name, after, value, axis)[block],
    )
    # The draws of an entry that was masked say nothing about it.
    return ~same | (latent and (kept_entries(before) != kept_entries(after)[block]).any())


def _close(these: Array, those: Array) -> Array:
    return jnp.allclose(these, those, rtol=1e-9, atol=_TOLERANCE, equal_nan=True)
