"""Targets from NumPyro models."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import threading
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from jbayes._core.calls import one_call
from jbayes._core.conversions import WrongConversion, on_fresh_views
from jbayes._core.inputs import is_tracer
from jbayes._core.precision import float_dtype, precision_scope, tracing
from jbayes._tracing.fingerprints import Same
from jbayes.errors import JbayesError, ModelError
from jbayes.models._conditioning import condition
from jbayes.models._dependence import layout_of
from jbayes.models._missing import split_masks
from jbayes.models._numpyro.arguments import Constant, Form, Numbers, numbers_in, put_together, take_apart
from jbayes.models._numpyro.handler import Handler, Message, distribution_of, observation_of
from jbayes.models._numpyro.scan import CHOSEN, Scan
from jbayes.models._program import PREFIX, Layout, Program, Values, Visitor, Written, require_known, types_of
from jbayes.models._row_labels import with_row_labels
from jbayes.models._target import Target
from jbayes.models._traced import traced
from jbayes.models.distributions import Weighted

if TYPE_CHECKING:
    from jaxtyping import Array

# NumPyro has one stack of handlers for all threads, and shards of work are traced on several.
HANDLER_STACK = threading.RLock()


def from_numpyro(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Target:
    """The posterior of the NumPyro model ``fn(*args, **kwargs)``.

    Arrays and floats among the arguments are traced, so new data of the same shape compile nothing. Python ints, bools,
    strings and ``None`` are constants, and so is an array whose values the model needs concretely. The masked entries
    of a masked array are missing observations.

    >>> import numpyro
    >>> def model(x, y=None):
    ...     slope = numpyro.sample("slope", dist.Normal(0.0, 1.0))
    ...     numpyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)
    >>> jb.from_numpyro(model, np.array([1.0, 2.0]), y=np.array([0.5, 1.1]))
    variable      role  shape
    slope       latent     ()
    y         observed   (2,)
    """
    if not callable(fn):
        raise ModelError(f"from_numpyro needs the model function, then its arguments, not a {type(fn).__name__}.")
    try:
        inspect.signature(fn).bind(*args, **kwargs)
    except TypeError as error:
        raise ModelError(f"The arguments do not fit the model: {error}.") from None
    names = [p.name for p in _parameters(fn) if p.kind != p.KEYWORD_ONLY][: len(args)]
    names += [f"args[{index}]" for index in range(len(names), len(args))]
    program = _NumPyro(fn if isinstance(fn, types.MethodType) else Same(fn), tuple(names))
    with one_call(new=True):
        given, flags = split_masks(values := {**dict(zip(names, args, strict=True)), **kwargs})
        bound, data = program.bind({}, given)
        return with_row_labels(condition(Target(bound, data=data), flags), values)


def _parameters(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    return [p for p in inspect.signature(fn).parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


@dataclasses.dataclass(frozen=True)
class _NumPyro(Written):
    holder: Any
    positional: tuple[str, ...]
    arguments: tuple[tuple[str, Form], ...] = ()
    static: tuple[tuple[Numbers, Constant], ...] = ()
    # Whether a pandas series arrives as a plain array, and whether jax.numpy works at once on what is concrete.
    bare: bool = False
    eager: bool = False
    freed: frozenset[str] = frozenset()
    layout: Layout = dataclasses.field(default_factory=Layout)

    @property
    def function(self) -> Callable[..., Any]:
        return self.holder.value if isinstance(self.holder, Same) else self.holder

    @property
    def model(self) -> Hashable:
        return self.holder

    @property
    def functions(self) -> Iterable[Any]:
        return [self.function]

    @property
    def structure(self) -> Hashable:
        return self.layout, self.static_arrays

    @property
    def static_values(self) -> Mapping[str, Any]:
        plain = {name: form.value for name, form in self.arguments if isinstance(form, Constant)}
        integers = {name: value for name, value in plain.items() if isinstance(value, int)}
        return {form.label: constant.value for form, constant in self.static} | integers

    def as_written(self) -> Written:
        return dataclasses.replace(self, layout=Layout())

    @property
    def random_names(self) -> Collection[str]:
        return self.layout.names

    @property
    def static_arrays(self) -> tuple[str, ...]:
        return tuple(form.label for form, _ in self.static)

    def run(self, data: Values, visit: Visitor) -> dict[str, Array]:
        with HANDLER_STACK, jax.ensure_compile_time_eval() if self.eager else contextlib.nullcontext():
            sites = _Sites(visit, data, self.freed, self.tied_names, self.eager)
            with sites:
                self._call(data)
        return sites.derived

    def _call(self, data: Values) -> None:
        given = {name: put_together(form, data, dict(self.static), self.bare) for name, form in self.arguments}
        positional = [given.pop(name) for name in self.positional]
        on_fresh_views(self.function)(*positional, **given)

    def run_in_numpyro(self, data: Values, repeats: Mapping[str, tuple[int, ...]]) -> None:
        with numpyro.handlers.condition(data={name: data[name] for name in self.layout.names if name in data}):
            self._call(data)

    def _argument_names(self) -> list[str]:
        return list(dict.fromkeys([*dict(self.arguments), *(p.name for p in _parameters(self.function))]))

    def check_names(self, given: Collection[str]) -> None:
        require_known(given, [*self.layout.names, *self._argument_names()], "The model has no site or argument named")

    def without_observations(self, names: Collection[str]) -> Program:
        return dataclasses.replace(self, freed=self.freed | frozenset(names))

    def take_inputs(self, data: Values, values: Values) -> tuple[Program, dict[str, Any], Values]:
        """A name that is both an argument and a latent site means the site, unless that argument is None."""
        forms = dict(self.arguments)
        defaults = {p.name: p.default for p in _parameters(self.function)}

        def is_argument(name: str) -> bool:
            unset = forms[name] == Constant.of(None) if name in forms else defaults.get(name) is None
            return name in self._argument_names() and (unset or name not in self.layout.latent)

        inputs = {name: value for name, value in values.items() if is_argument(name)}
        rest = {name: value for name, value in values.items() if name not in inputs}
        return *self.bind({name: value for name, value in data.items() if name not in inputs}, inputs), rest

    def bind(self, data: Values, inputs: Values) -> tuple[_NumPyro, dict[str, Any]]:
        """The program and data with these arguments added or replaced."""
        forms = dict(self.arguments)
        stale = [numbers for name in inputs if name in forms for numbers in numbers_in(forms[name])]
        stale_keys = {key for numbers in stale for key in numbers.keys}
        arrays = {key: value for key, value in data.items() if key not in stale_keys}
        kept = (numbers for form in forms.values() for numbers in numbers_in(form) if numbers.columns is None)
        originals = {numbers: arrays[numbers.keys[0]] for numbers in kept if numbers.keys[0] in arrays}
        forms.update({name: take_apart(name, value, arrays, originals) for name, value in inputs.items()})
        static = tuple(pair for pair in self.static if pair[0] not in stale)
        draft = dataclasses.replace(self, arguments=tuple(forms.items()), static=static, layout=Layout())
        with contextlib.nullcontext() if tracing() else precision_scope(np.float64):
            program = _settle(draft, arrays, originals)
        return program, _without_static(arrays, program)


class _Sites(Handler):
    """Visits the sites of a model.

    A value in ``data`` replaces a site's own observation, and ``freed`` sites have theirs ignored. The observations of
    ``tied`` sites depend on latent variables. With ``eager``, an observation that is concrete stays so.
    """

    def __init__(
        self, visit: Visitor, data: Values, freed: Collection[str], tied: Collection[str], eager: bool
    ) -> None:
        super().__init__()
        self.visit, self.data, self.freed, self.tied, self.eager = visit, data, freed, tied, eager
        self.derived: dict[str, Array] = {}

    def observes(self, name: str, msg: Message) -> bool:
        return msg["value"] is not None and not msg.get(CHOSEN) and name not in self.data and name not in self.freed

    def deterministic(self, name: str, value: Array) -> None:
        if name in self.data:
            raise ModelError(f"{name} is a derived quantity, so it cannot be observed. Give it a distribution.")
        self.derived[name] = value

    def sample(self, msg: Message) -> None:
        name, distribution = msg["name"], distribution_of(msg)
        if isinstance(distribution, dist.Unit):
            msg["value"] = self.visit(name, distribution)
        elif self.observes(name, msg):
            # Such a site is not its distribution's child in the usual sense, so it must not look like one.
            shown = Weighted(distribution, 1.0) if name in self.tied else distribution
            value = self.visit(name, shown, observation_of(msg, distribution))
            # The model goes on with the visitor's copy, which shows what depends on this site.
            if (is_tracer(msg["value"]) or not self.eager) and value.shape == np.shape(msg["value"]):
                msg["value"] = value
        else:
            msg["value"] = self.visit(name, distribution, msg["value"] if msg.get(CHOSEN) else None)

    def scan(self, msg: Message) -> None:
        msg["value"] = Scan(msg, self.visit, self.observes).run()


@functools.lru_cache(maxsize=256)
def _choices(holder: Any) -> dict[Any, Any]:
    """How a model function last ran on each kind of arguments, which is tried first."""
    return {}


def _without_static(arrays: Values, program: _NumPyro) -> dict[str, Any]:
    static = {key for numbers, _ in program.static for key in numbers.keys}
    return {key: value for key, value in arrays.items() if key not in static}


def _settle(draft: _NumPyro, arrays: Values, originals: dict[Numbers, Any]) -> _NumPyro:
    """The program with as few static arrays as let the model run, found by trial."""
    errors: list[Exception] = []

    def attempt(labels: Collection[Numbers], bare: bool, eager: bool) -> _NumPyro | None:
        static = (*draft.static, *((numbers, Constant.of(originals[numbers])) for numbers in labels))
        program = dataclasses.replace(draft, static=static, bare=bare, eager=eager)
        data = {key: value for key, value in _without_static(arrays, program).items() if key.startswith(PREFIX)}
        try:
            layout = layout_of(traced(program, (), data), (), types_of(data), float_dtype())
            return dataclasses.replace(program, layout=layout)
        except WrongConversion:
            raise
        except Exception as error:
            errors.append(error)
            return None

    choices = _choices(draft.holder)
    concrete = tuple(n for n in originals if not any(is_tracer(arrays[key]) for key in n.keys))
    case = concrete, tuple(name for name, _ in draft.arguments), draft.freed
    if case in choices and (program := attempt(*choices[case])):
        return program
    everything = [numbers for _, form in draft.arguments for numbers in numbers_in(form)]
    manners = (False, True) if any(n.series or n.columns is not None for n in everything) else (False,)
    errors.clear()
    for labels, eager in (((), False), (concrete, False), (concrete, True)):
        for bare in manners:
            if program := attempt(labels, bare, eager):
                for numbers in labels:
                    fewer = tuple(other for other in labels if other != numbers)
                    for manner in manners:
                        if better := attempt(fewer, manner, eager):
                            program, labels, bare = better, fewer, manner
                            break
                if labels or bare or eager:
                    choices[case] = labels, bare, eager
                return program
    raise _explain(errors)


def _explain(errors: list[Exception]) -> Exception:
    """The error to show for a model that runs in no way. The later attempts had more that was concrete."""
    if own := [error for error in errors if isinstance(error, JbayesError)]:
        return own[0]
    error = errors[-1]
    remedy = (
        "It needs the value of a latent variable, or of a traced argument. Use jax.numpy, and jnp.where for a branch."
        if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
        else "Check the shapes of its arguments. To predict, give an observed argument as None or at its new size."
    )
    result = ModelError(f"The model failed with {type(error).__name__}: {str(error).partition(chr(10))[0]}\n{remedy}")
    result.__cause__ = error
    return result
