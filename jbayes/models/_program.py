"""The one form that every way of writing a model takes."""

from __future__ import annotations

import abc
import difflib
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from jbayes.errors import ModelError

if TYPE_CHECKING:
    from jaxtyping import Array

Values = Mapping[str, Any]
Visitor = Callable[[str, Any], "Array"]


class Program(abc.ABC):
    """The static part of a target. It is hashable, holds no data, and keys the compiled programs."""

    @property
    @abc.abstractmethod
    def random_names(self) -> Collection[str]:
        """Every name whose value must be an array, should it be conditioned on."""

    @abc.abstractmethod
    def run(self, data: Values, visit: Visitor) -> dict[str, Array]:
        """Call ``visit(name, distribution)`` for the value of each variable, parents first; return the derived ones.

        A term of the density that belongs to no variable is visited as a ``Unit`` distribution.
        """

    @abc.abstractmethod
    def check_names(self, given: Collection[str]) -> None:
        """Raise an error if one of these names cannot be conditioned on."""

    @abc.abstractmethod
    def missing_inputs(self, given: Collection[str]) -> list[str]:
        """One sentence for each input that is needed and not given."""

    @abc.abstractmethod
    def is_outcome(self, name: str, latent: Collection[str]) -> bool:
        """Whether an observed variable is data that the model explains, rather than a parameter held fixed."""


def suggest(name: str, known: Collection[str]) -> str:
    """A sentence that helps with an unknown name."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The names are: {', '.join(known) or 'none'}."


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
