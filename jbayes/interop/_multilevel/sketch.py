"""A ``Model`` and its data, gathered one variable at a time."""

from __future__ import annotations

import dataclasses
import inspect
import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jbayes.interop._priors import rescaled
from jbayes.models import Model, Target
from jbayes.regression import FAMILIES, Marginal

# Draws of the latent variables, each with one leading axis.
Flat = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Node:
    """``function(*options, *parents)``, with the parents named in its signature, where a model looks for them."""

    function: Callable[..., Any]
    options: tuple[Any, ...]
    parents: tuple[str, ...]

    def __call__(self, **values: Any) -> Any:
        return self.function(*self.options, *(values[name] for name in self.parents))

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.Signature([inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in self.parents])


class Variable(NamedTuple):
    """Its name in the model, and how to get its draws from those of the latent variables."""

    name: str
    read: Callable[[Flat], np.ndarray]


class Sketch:
    """``per_row`` names the data that have an axis of rows. ``room`` has the least size of a variable, by its name.

    Every prior that is not ``unitless`` is made ``widen`` times as wide. The priors' parameters are data, so that other
    priors and other rows need no other compiled program.
    """

    def __init__(self, room: Mapping[str, int], widen: float) -> None:
        self.room, self.widen, self.sizes = room, widen, dict[str, int]()
        self.variables: dict[str, Node] = {}
        self.data: dict[str, Any] = {}
        self.per_row: set[str] = set()

    def given(self, wanted: str, value: Any, per_row: bool = False) -> str:
        self.data[name := self._free(wanted)] = np.asarray(value)
        self.per_row |= {name} if per_row else set()
        return name

    def add(self, wanted: str, function: Callable[..., Any], *parents: str, options: tuple[Any, ...] = ()) -> str:
        self.variables[name := self._free(wanted)] = Node(function, options, parents)
        return name

    def size(self, name: str, count: int) -> int:
        """How many groups or times a term gets. In a batch, the most of any subset: no row reads the rest."""
        self.sizes[name] = count
        return max(count, self.room.get(name, 0))

    def standard(self, wanted: str, shape: tuple[int, ...]) -> str:
        return self.add(wanted, _standard, options=(shape,))

    def alike(self, wanted: str, prior: Marginal, shape: tuple[int, ...] = (), unitless: bool = False) -> str:
        """A variable whose entries all have this prior."""
        return self._of_family(wanted, [prior], shape, unitless)

    def each(self, wanted: str, priors: Sequence[Marginal]) -> Variable:
        """A vector with a prior for each entry. Those of one family are one variable."""
        families = {prior.family: [k for k, own in enumerate(priors) if own.family == prior.family] for prior in priors}
        names = []
        for family, index in families.items():
            own = f"{wanted}_{family}" if len(families) > 1 else wanted
            names.append(self._of_family(own, [priors[k] for k in index], (len(index),)))
        order = np.argsort(np.concatenate(list(families.values()))).tolist()
        name = names[0] if len(names) == 1 else self.add(wanted, _joined, *names, options=(tuple(order),))
        return Variable(name, lambda draws: np.concatenate([draws[own] for own in names], axis=-1)[..., order])

    @property
    def layout(self) -> Any:
        """Equal for sketches that can be one batch."""
        shapes = ((name, array.shape[name in self.per_row :]) for name, array in self.data.items())
        return tuple(self.variables.items()), tuple(shapes)

    def model(self) -> Model:
        return Model(**self.variables)

    def target(self) -> Target:
        return self.model().condition(**self.data)

    def _of_family(self, wanted: str, priors: list[Marginal], shape: tuple[int, ...], unitless: bool = False) -> str:
        family = priors[0].family
        parameters = _parameters(priors if unitless else [rescaled(prior, self.widen) for prior in priors])
        if family == "Uniform":
            # Its ends are its support, which the planner can use only if it is the same for all data.
            return self.add(wanted, _uniform, options=(shape, *map(tuple, parameters.reshape(2, -1).tolist())))
        return self.add(wanted, _prior, self.given(f"{wanted}_prior", parameters), options=(family, shape))

    def _free(self, wanted: str) -> str:
        name = re.sub(r"[^0-9A-Za-z]+", "_", wanted).strip("_")
        while name in self.variables or name in self.data or keyword.iskeyword(name):
            name += "_"
        return name


def _parameters(priors: Sequence[Marginal]) -> np.ndarray:
    """A row for each of their family's parameters, which is one number if there is one prior."""
    found = np.array([[prior.parameters[field] for prior in priors] for field in FAMILIES[priors[0].family]], float)
    return found if len(priors) > 1 else found[:, 0]


def _prior(family: str, shape: tuple[int, ...], parameters: Any) -> dist.Distribution:
    return getattr(dist, family)(*parameters).expand(shape)


def _uniform(shape: tuple[int, ...], low: tuple[float, ...], high: tuple[float, ...]) -> dist.Distribution:
    return dist.Uniform(*(ends[0] if len(ends) == 1 else np.array(ends) for ends in (low, high))).expand(shape)


def _standard(shape: tuple[int, ...]) -> dist.Distribution:
    return dist.Normal(0.0, 1.0).expand(shape)


def _joined(order: tuple[int, ...], *parts: Any) -> Any:
    return jnp.concatenate(parts)[np.array(order)]
