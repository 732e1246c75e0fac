"""One predictive draw from one posterior draw."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from jbayes._core import variates
from jbayes._core.records import record, static
from jbayes.models import _evaluate
from jbayes.models._conditioned import Conditioned
from jbayes.models._evaluate import Trace
from jbayes.models._gaps import Parts, gaps_of
from jbayes.models._outline import Shape
from jbayes.models._program import Known, Values
from jbayes.models.distributions import completed, draw, lengthened, whole_of

if TYPE_CHECKING:
    from jaxtyping import Array

# Folded into a draw's key for what is drawn of the fitted target. No target has this many latent variables.
_FITTED = 2**30


class Draw(NamedTuple):
    """A posterior draw's ``values``, the ``words`` of the call's key, and the ``number`` that is folded into it."""

    words: Any
    number: Any
    values: dict[str, Any]

    @property
    def key(self) -> Array:
        return variates.fold_in(variates.as_key(self.words), self.number)


@record
class Predictor:
    """``target`` is the model at the new inputs, in which all that is to be drawn is latent.

    The ``kept`` variables take a draw's values. Those to ``lengthen`` take them as their first entries, or else the
    observations of the ``fitted`` target. ``repeats`` are the shapes in which observations repeat their distributions,
    and ``names`` are the results.
    """

    target: Conditioned
    fitted: Conditioned | None
    kept: tuple[str, ...] = static()
    lengthen: tuple[str, ...] = static()
    repeats: tuple[tuple[str, Shape], ...] = static()
    names: tuple[str, ...] = static()

    def shape_of(self, name: str, own: Shape) -> Shape:
        """The shape in which a variable is drawn, given that of its distribution."""
        repeat = dict(self.repeats).get(name, ())
        own = (1,) * (len(repeat) - len(own)) + tuple(own)
        repeat = (1,) * (len(own) - len(repeat)) + repeat
        return tuple(times if size == 1 else size for size, times in zip(own, repeat, strict=True))

    def run(self, given: Draw, other_continuation: Any = None) -> Trace:
        """With ``other_continuation``, an integer, only the new entries of what is lengthened get other noise."""
        key, first = given.key, {name: given.values[name] for name in self.lengthen if name in given.values}
        if self.fitted is not None:
            first |= whole_observations(self.fitted, given, tuple(name for name in self.lengthen if name not in first))
        keys = {name: variates.fold_in(key, k) for k, name in enumerate(self.target.latent) if name not in self.kept}
        if other_continuation is not None:
            keys |= {name: variates.fold_in(keys[name], other_continuation) for name in first}

        def choose(name: str, distribution: Any) -> Array:
            if name in self.kept:
                return given.values[name]
            shape = self.shape_of(name, distribution.shape())
            if name in first:
                return lengthened(name, keys[name], distribution, shape, first[name])
            return draw(keys[name], distribution, shape)

        return _evaluate.run(self.target, choose, keys, {name: Known(values) for name, values in first.items()})


def predicted(predictor: Predictor, given: Draw) -> dict[str, Array]:
    values = predictor.run(given).values
    return {name: values[name] for name in predictor.names}


def whole_observations(target: Conditioned, given: Draw, names: tuple[str, ...]) -> dict[str, Array]:
    """The data of these variables, with each missing entry drawn given the others and a posterior draw."""
    key, gaps = variates.fold_in(given.key, _FITTED), gaps_of(target.program)
    keys = {name: variates.fold_in(key, k) for k, name in enumerate(target.variables)}
    values: Values = given.values
    trace = _evaluate.run(
        target,
        lambda name, own: values[name] if name in values else draw(keys[name], own, own.shape()),
        {name: keys[name] for name in target.latent if name not in values},
    )
    found = {
        name: trace.values[name] if name in gaps else trace.observations.get(name, trace.values[name]) for name in names
    }
    for name in found.keys() & gaps.keys():
        parts = Parts(gaps[name], _evaluate.inputs_of(target))
        if latent := gaps[name].latent:
            found[name] = parts.joined(found[name], trace.values[latent])
        else:
            found[name] = completed(keys[name], whole_of(trace.distributions[name]), found[name], parts.seen)
    return found
