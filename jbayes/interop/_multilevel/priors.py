"""Which prior each parameter gets: the one that the user has set by name, or else its default."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpyro.distributions as dist

from jbayes.errors import DataError
from jbayes.interop._priors import Priors, chosen_priors, is_independent, marginals_of, spelling
from jbayes.models import suggest
from jbayes.regression import Marginal

POSITIVE, PROBABILITY, CORRELATION = (0.0, math.inf), (0.0, 1.0), (-1.0, 1.0)


def normal(loc: float, scale: float) -> Marginal:
    return Marginal("Normal", {"loc": float(loc), "scale": float(scale)})


def half_normal(scale: float) -> Marginal:
    return Marginal("HalfNormal", {"scale": float(scale)})


class PriorBook:
    """Hands out what ``priors=`` sets, and records each parameter's prior as it will print."""

    def __init__(self, priors: Any) -> None:
        self.chosen = {_key(name): (name, prior) for name, prior in chosen_priors(priors).items()}
        self.independent = is_independent(priors)
        self.marginals: dict[str, Marginal] = {}
        self.notes: list[str] = []
        self._given: list[str] = []
        self._known: dict[Any, str] = {}

    def find(self, *names: str, count: int = 1) -> list[Marginal] | None:
        """The priors of ``count`` numbers, if any of these names is set. The first of them counts."""
        if (found := self._lookup(names)) is None:
            return None
        return marginals_of(*found, count)

    def find_one(self, *names: str, within: tuple[float, float]) -> Marginal | None:
        if (found := self.find(*names)) is None:
            return None
        low, high = _support(found[0])
        if low < within[0] or high > within[1]:
            example = "dist.HalfNormal" if within == POSITIVE else f"dist.Uniform({within[0]:g}, {within[1]:g})"
            where = "is positive" if within == POSITIVE else f"lies between {within[0]:g} and {within[1]:g}"
            raise DataError(f"The prior of {names[0]} is {found[0]}, but {names[0]} {where}. Try {example}.")
        return found[0]

    def find_lkj(self, names: Sequence[str], size: int) -> Marginal | None:
        if (found := self._lookup(names)) is None:
            return None
        name, prior = found
        if isinstance(prior, Marginal) and prior.family == "LKJ":
            return prior
        if type(prior) not in (dist.LKJ, dist.LKJCholesky) or prior.batch_shape or prior.event_shape != (size, size):
            raise DataError(f"The prior of {name!r} must be dist.LKJ({size}, concentration), not {prior!r:.60}.")
        return Marginal("LKJ", {"concentration": float(np.asarray(getattr(prior, "base_dist", prior).concentration))})

    def choose(self, name: str, default: Marginal, *others: str, within: tuple[float, float] = POSITIVE) -> Marginal:
        """The prior that is set under ``name`` or under one of its ``others``, or else the default."""
        found = self.find_one(name, *others, within=within)
        self.record(name, found or default, found is not None)
        return found or default

    def record(self, name: str, marginal: Marginal, given: bool) -> None:
        if name in self.marginals:
            raise DataError(
                f"The formula has two parameters named {name!r}. Give each term once, or rename the column."
            )
        self.marginals[name] = marginal
        self._given += [name] * given

    def close(self) -> Priors:
        """All the priors, once every parameter has asked for its own."""
        for name, _ in (entry for key, entry in self.chosen.items() if key not in self._known):
            hint = suggest(str(name), list(self._known.values()))
            raise DataError(f"priors names {name!r}, which is no term or parameter of the formula. {hint}")
        return Priors(self.marginals, tuple(self._given), "\n".join(dict.fromkeys(self.notes)), self.independent)

    def _lookup(self, names: Sequence[str]) -> tuple[Any, Any] | None:
        self._known |= {_key(name): name for name in names}
        return next((self.chosen[_key(name)] for name in names if _key(name) in self.chosen), None)


def _key(name: Any) -> tuple[str, ...]:
    return spelling("intercept" if name == "Intercept" else str(name))


def _support(marginal: Marginal) -> tuple[float, float]:
    if marginal.family == "Uniform":
        return marginal.parameters["low"], marginal.parameters["high"]
    return PROBABILITY if marginal.family == "Beta" else POSITIVE if marginal.is_positive else (-math.inf, math.inf)


def one_or_each(book: PriorBook, terms: Mapping[str, list[int]], names: Sequence[str]) -> dict[int, Marginal]:
    """The priors that are set on coefficients, by position. A coefficient's own name counts before its term's."""
    found: dict[int, Marginal] = {}
    for name, own in [*terms.items(), *((name, [k]) for k, name in enumerate(names))]:
        if marginals := book.find(name, count=len(own)):
            found |= zip(own, marginals, strict=True)
    return found
