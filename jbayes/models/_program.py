"""The one form that every way of writing a model takes."""

from __future__ import annotations

import abc
import dataclasses
import difflib
import inspect
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from jbayes._core.inputs import is_tracer
from jbayes.errors import ModelError

if TYPE_CHECKING:
    from jaxtyping import Array


Values = Mapping[str, Any]
# The name, shape and kind of number of each of some arrays.
ArrayTypes = tuple[tuple[str, tuple[int, ...], np.dtype], ...]
Choice = Callable[[str, Any], "Array"]

# Starts the key of an argument's array in a target's data, since a site may have the same name.
PREFIX = "argument "


class Known(NamedTuple):
    """Entries that a draw must keep: those of ``values`` that are ``seen``, or else all, as its first ones."""

    values: Array
    seen: Array | None = None


@dataclasses.dataclass(frozen=True)
class Visitor:
    """What a program is run with.

    ``choose(name, distribution)`` gives a variable's value, and ``record(name, distribution, value)`` takes its term
    and returns the value to go on with. A call does both. A scan needs a whole sequence before it knows the
    distribution, so it calls them apart, and shows ``choose`` one of the right shape and support only. It draws the
    variables that have ``keys`` itself, step by step, given any entries that are ``known``.
    """

    choose: Choice
    record: Callable[[str, Any, Array], Array] = lambda name, distribution, value: value
    keys: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    known: Mapping[str, Known] = dataclasses.field(default_factory=dict)

    def __call__(self, name: str, distribution: Any, value: Array | None = None) -> Array:
        if isinstance(distribution, dist.Unit):
            value = jnp.zeros(distribution.shape())
        return self.record(name, distribution, self.choose(name, distribution) if value is None else value)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The sites of a program, and what depends on the latent ones."""

    names: tuple[str, ...] = ()
    latent: tuple[str, ...] = ()
    # For each term of the density, the other sites that it reads.
    parents: tuple[tuple[str, frozenset[str]], ...] = ()
    # The sites whose observations depend on latent variables.
    tied: frozenset[str] = frozenset()
    # The observed sites whose mask no latent variable can move, and those of them whose support none can move either.
    fixed_mask: frozenset[str] = frozenset()
    fixed_support: frozenset[str] = frozenset()


class Program(abc.ABC):
    """The static part of a target. It is hashable, holds no data, and keys the compiled programs."""

    # False where the flat distributions only declare supports, and any priors are hidden in a term of the density.
    states_priors = True
    # Empty, unless the program works out its observations itself. It is from before any site was conditioned on.
    layout: Layout = Layout()

    @property
    @abc.abstractmethod
    def random_names(self) -> Collection[str]:
        """Every name whose value must be an array, should it be conditioned on."""

    @abc.abstractmethod
    def run(self, data: Values, visit: Visitor) -> dict[str, Array]:
        """Call ``visit(name, distribution)`` for the value of each variable, parents first; return the derived ones.

        A term of the density that belongs to no variable is visited as a ``Unit`` distribution. A program that works
        out an observation itself passes it as a third argument.
        """

    @property
    def labelled_inputs(self) -> Collection[str]:
        """The inputs that may be given as labels, and then arrive as codes."""
        return ()

    def check_names(self, given: Collection[str]) -> None:  # noqa: B027
        """Raise an error if one of these names cannot be conditioned on."""

    def missing_inputs(self, given: Collection[str]) -> list[str]:
        """One sentence for each input that is needed and not given."""
        return []

    @property
    def parents(self) -> Mapping[str, Collection[str]]:
        """The variables that each term reads, if the program knows."""
        return dict(self.layout.parents)

    def is_outcome(self, name: str, latent: Collection[str]) -> bool:
        """Whether an observed variable is data that the model explains, rather than a parameter held fixed."""
        if not (parents := self.parents):
            return False
        ancestors = set(parents[name])
        while more := set().union(*(parents[other] for other in ancestors)) - ancestors:
            ancestors |= more
        return not ancestors.isdisjoint(latent) or not any(name in others for others in parents.values())

    @property
    def model(self) -> Hashable:
        """What the programs of one model have in common, whatever their data."""
        return self

    @property
    def static_arrays(self) -> tuple[str, ...]:
        """The arrays that the model needs concretely. They are part of the program, so new values compile again."""
        return ()

    @property
    def tied_names(self) -> Collection[str]:
        """The observed variables whose values depend on latent ones."""
        return self.layout.tied

    def take_inputs(self, data: Values, values: Values) -> tuple[Program, dict[str, Any], Values]:
        """The program and data once it has taken the ``values`` that it stores in its own way, and the other values."""
        return self, dict(data), values

    def without_observations(self, names: Collection[str]) -> Program:
        """The program that ignores the observations that it works out for these variables."""
        return self

    def run_in_numpyro(self, data: Values, repeats: Mapping[str, tuple[int, ...]]) -> None:
        """Run as a NumPyro model. ``repeats`` are the shapes of repeated observations that are to be drawn afresh."""

        def choose(name: str, distribution: Any) -> Array:
            own = repeats.get(name, ())[: -distribution.event_dim or None]
            shape = jnp.broadcast_shapes(distribution.batch_shape, own)
            return numpyro.sample(name, distribution.expand(shape), obs=data.get(name))

        def record(name: str, distribution: Any, value: Array) -> Array:
            if isinstance(distribution, dist.Unit):
                numpyro.factor(name, distribution.log_factor)
            return value

        for name, value in self.run(data, Visitor(choose, record)).items():
            numpyro.deterministic(name, value)


class Written(Program):
    """A program of the user's own functions. A target holds it as a ``Traced``, once it has all its inputs."""

    @property
    @abc.abstractmethod
    def functions(self) -> Iterable[Any]:
        """What the user gave."""

    @property
    @abc.abstractmethod
    def structure(self) -> Hashable:
        """What its methods answer that a trace of it does not show."""

    @property
    def static_values(self) -> Mapping[str, Any]:
        """The numbers that it was given and holds itself, such as its ``static_arrays``."""
        return {}

    def as_written(self) -> Written:
        """The program without what jbayes has learnt from running it."""
        return self


def _of_inner(name: str) -> Any:
    return property(lambda self: getattr(self.inner, name))


class Wrapper(Program):
    """A program that runs another in its own way."""

    inner: Program

    states_priors = _of_inner("states_priors")
    layout = _of_inner("layout")
    model = _of_inner("model")
    parents = _of_inner("parents")
    random_names = _of_inner("random_names")
    labelled_inputs = _of_inner("labelled_inputs")
    static_arrays = _of_inner("static_arrays")
    check_names = _of_inner("check_names")
    missing_inputs = _of_inner("missing_inputs")


def suggest(name: str, known: Collection[str]) -> str:
    """A sentence that helps with an unknown name."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The names are: {', '.join(known) or 'none'}."


def require_known(given: Iterable[str], known: Collection[str], problem: str) -> None:
    """Raise an error for the first unknown name, which follows the words ``problem``."""
    for name in given:
        if name not in known:
            raise ModelError(f"{problem} {name!r}. {suggest(name, known)}")


def arguments(owner: str, function: Callable[..., Any]) -> dict[str, bool]:
    """The names of the arguments of ``function``, and whether each is required."""
    result = {}
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ModelError(
                f"The function for {owner} takes {parameter}, but arguments are matched by name. "
                "Wrap it in a lambda that names each one."
            )
        result[parameter.name] = parameter.default is parameter.empty
    return result


def is_pandas(value: Any, *kinds: str) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, tuple(getattr(pandas, kind) for kind in kinds))


def frozen(array: Any, dtype: Any = None) -> Any:
    """A copy that the caller cannot change later, with floats in float64. A tracer stays as it is."""
    if not is_tracer(array):
        dtype = np.dtype(array.dtype if dtype is None else dtype)
        array = np.array(array, np.float64 if dtype.kind == "f" else dtype)
        array.flags.writeable = False
    return array


def types_of(data: Values) -> ArrayTypes:
    """What a trace on these arrays depends on."""
    return tuple((name, own.shape, own.dtype) for name in sorted(data) for own in [jax.typeof(data[name])])


def abstract(types: ArrayTypes) -> dict[str, jax.ShapeDtypeStruct]:
    """Arrays of these types to trace on, in the precision of the current scope."""
    return {name: jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype)) for name, shape, dtype in types}
