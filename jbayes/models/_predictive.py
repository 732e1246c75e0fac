"""Prior and posterior predictive draws, and imputations."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import numpyro

from jbayes._core import variates
from jbayes._core.calls import one_call
from jbayes._core.inputs import require_finite
from jbayes._core.precision import array_module, tracing
from jbayes.errors import DataError, ModelError
from jbayes.models import _evaluate
from jbayes.models._axes import labelled_alike
from jbayes.models._coding import recoded, require_entries
from jbayes.models._conditioned import Conditioned, T, latent_arrays, leading_shape
from jbayes.models._conditioning import condition
from jbayes.models._gaps import gaps_of, without_gaps
from jbayes.models._labels import labels_of, relabelled
from jbayes.models._lengthening import holds, require_continuation
from jbayes.models._outline import Shape
from jbayes.models._predictor import Draw, Predictor, predicted, whole_observations
from jbayes.models._program import Values, suggest
from jbayes.models._traced import require_unchanged, untraced

if TYPE_CHECKING:
    from jaxtyping import Array

_TOO_MANY = "For means and intervals, use predict_intervals. Otherwise name fewer variables, or pass fewer draws."


def as_names(option: str, value: Any) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not all(isinstance(name, str) for name in names):
        raise DataError(f"{option} must be the name of a variable, or a list of names, not {value!r:.60}.")
    return tuple(dict.fromkeys(names))


def numbered(key: Array, values: Values, leading: Shape) -> Draw:
    """Posterior draws with these leading axes, each with a key of its own."""
    words = array_module().broadcast_to(jax.random.key_data(variates.as_key(key)), (*leading, 2))
    return Draw(words, np.arange(math.prod(leading), dtype=np.uint32).reshape(leading), dict(values))


def posterior_draws(key: Array, target: Conditioned, draws: Values, partial: bool) -> Draw:
    arrays = latent_arrays(target, labelled_alike(target, draws), "draws", partial)
    if target.latent and not arrays:
        raise DataError("draws holds no latent variable. For draws from the prior, use sample_prior.")
    for name, array in arrays.items():
        require_finite(name, array)
    return numbered(key, arrays, leading_shape(target, arrays))


def prepare(
    key: Array, target: Conditioned, draws: Values, inputs: Values, names: Any = (), lengthen: Any = ()
) -> tuple[Predictor, Draw]:
    """What predicts at the user's inputs, which may be labels, and the draws to predict from."""
    given, lengthen = posterior_draws(key, target, draws, True), as_names("lengthen", lengthen)
    inputs, labels = recoded(target, inputs, given.values, lengthen)
    if labels != labels_of(target):
        require_entries(target, unobserved_at(target, inputs, False, lengthen), labels)
    predictor = predictor_at(target, given.values, inputs, as_names("Each name", names), lengthen)
    if lengthen and not tracing():
        require_continuation(target, predictor, given, inputs)
    return dataclasses.replace(predictor, target=relabelled(predictor.target, labels)), given


def draw_all(predictor: Predictor, given: Draw) -> dict[str, Array]:
    size = _evaluate.working_bytes(predictor.target)
    return _evaluate.over_leading(predicted, predictor, given, given.number.shape, item_bytes=size, remedy=_TOO_MANY)


def sample_prior(key: Array, target: Conditioned, count: int) -> dict[str, Array]:
    return draw_all(predictor_at(target, (), {}, (), ()), numbered(key, {}, (count,)))


def imputed_names(target: Conditioned, names: Any) -> tuple[str, ...]:
    known = tuple(gaps_of(target.program))
    if not known:
        raise DataError("Nothing is missing. To mark missing values, give the observations as a masked array.")
    for name in (name for name in as_names("Each name", names) if name not in known):
        raise DataError(f"{name} has no missing entries. {suggest(name, known)}")
    return tuple(names) or known


def impute(key: Array, target: Conditioned, draws: Values, names: Any) -> dict[str, Array]:
    names, given = imputed_names(target, names), posterior_draws(key, target, draws, False)
    return _evaluate.over_leading(whole_observations, target, given, given.number.shape, names)


def run_in_numpyro(target: Conditioned, /, **inputs: Any) -> None:
    freed = [name for name in target.program.random_names if name in target.data and inputs.get(name, 0) is None]
    repeats = {name: _repeats(target, name) for name in freed}
    with one_call(new=False):
        if inputs:
            # The caller's handlers must not see the trial runs of a NumPyro model.
            with numpyro.handlers.block():
                require_unchanged(target.program)
                inputs = recoded(target, inputs, (), ())[0]
                target = dataclasses.replace(target, data={k: v for k, v in target.data.items() if k not in freed})
                target = condition(target, {name: value for name, value in inputs.items() if name not in freed})
        target.program.run_in_numpyro(_evaluate.inputs_of(target), repeats)


def _freed(target: Conditioned, inputs: Values, lengthen: Collection[str]) -> list[str]:
    """The observed variables that are to be predicted."""
    observed = [name for name, variable in target.variables.items() if variable.role == "observed"]
    given = without_gaps(untraced(target.program), target.data)[1]
    # A NumPyro model may need its observed argument for a size or for lags, and holding it would leave no prediction.
    freed = [name for name in observed if inputs.get(name) is None] or [name for name in observed if name not in given]
    return [name for name in observed if name in freed or name in lengthen]


def unobserved_at(target: T, inputs: Values, checked: bool = True, lengthen: Collection[str] = ()) -> T:
    """The same model at new inputs, with the variables that are to be predicted latent."""
    require_unchanged(target.program)
    freed = _freed(target, inputs, lengthen)
    data = {name: value for name, value in target.data.items() if name not in freed}
    program = untraced(target.program).without_observations(freed)
    return condition(dataclasses.replace(target, program=program, data=data), inputs, checked)


def predictor_at(
    target: Conditioned, drawn: Collection[str], inputs: Values, names: tuple[str, ...], lengthen: tuple[str, ...]
) -> Predictor:
    """It frees the observed variables, keeps those that are ``drawn``, and draws the rest, parents first."""
    freed, new = _freed(target, inputs, lengthen), unobserved_at(target, inputs, True, lengthen)
    # The missing entries of new data are others than those of the fit.
    renewed = {gap.latent for gap in gaps_of(new.program).values() if not inputs.keys().isdisjoint(gap.sources)}
    kept = tuple(name for name in new.latent if name in drawn and name not in lengthen and name not in renewed)
    variables, repeats = new.variables, tuple((name, _repeats(target, name)) for name in freed)
    results = tuple(
        n for n, own in variables.items() if own.role == "derived" or (own.role == "latent" and n not in kept)
    )
    fitted = target if any(name in freed for name in lengthen) else None
    predictor = Predictor(new, fitted, kept, lengthen, repeats, names or results)
    changed = [name for name in kept if variables[name].shape != target.variables[name].shape]
    for name in lengthen:
        _require_longer(target, predictor, name, name in drawn or name in freed, changed)
    for name in changed:
        raise DataError(
            f"At these inputs {name} has shape {variables[name].shape}, but its draws have shape "
            f"{target.variables[name].shape}. To keep them as its first entries and draw the others, pass "
            f"lengthen={[*lengthen, *changed]}. Leave {name} out of the draws to have all of it drawn afresh."
        )
    for name in (name for name in new.latent if name not in kept and variables[name].improper):
        raise ModelError(f"{name} has no proper distribution to draw from. Give it one, or condition on a value.")
    for name in (name for name in names if name not in results):
        raise DataError(f"{name!r} is not among the variables that are predicted. {suggest(name, results)}")
    return predictor


def _require_longer(target: Conditioned, predictor: Predictor, name: str, has_values: bool, changed: list[str]) -> None:
    new = predictor.target
    if name not in target.variables:
        raise DataError(f"lengthen names {name!r}, which is no variable. {suggest(name, target.variables)}")
    if (role := target.variables[name].role) in ("derived", "fixed"):
        hint = f" Those whose shapes change are: {', '.join(changed)}." * bool(changed)
        raise DataError(f"lengthen takes latent and observed variables, but {name} is {role}.{hint}")
    if not has_values:
        raise DataError(f"To lengthen {name}, the draws must hold it.")
    if name not in new.latent or name in target.program.tied_names:
        raise DataError(
            f"{name} cannot be lengthened, as these inputs or other variables give its values. Leave it out."
        )
    old, shape = target.variables[name].shape, predictor.shape_of(name, new.variables[name].shape)
    if not holds(shape, old):
        raise DataError(
            f"{name} cannot be lengthened from shape {old} to {shape}. The inputs must cover the fitted entries, and "
            "then the new ones."
        )


def _repeats(target: Conditioned, name: str) -> Shape:
    """The size of each axis along which the observations repeat their distribution, and 1 on the others."""
    shape, own = target.variables[name].shape, gaps_of(target.program).get(name, target.variables[name]).own_shape
    own = (1,) * (len(shape) - len(own)) + own
    return tuple(size if size != own_size else 1 for size, own_size in zip(shape, own, strict=True))
