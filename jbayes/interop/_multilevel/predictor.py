"""The linear predictor η while its terms are being written, and the scale that their priors share."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import logsumexp

from jbayes.errors import DataError
from jbayes.interop._design.whitening import Rows
from jbayes.interop._multilevel.effects import Effect, mixing
from jbayes.interop._multilevel.links import LINKS
from jbayes.interop._multilevel.priors import PriorBook
from jbayes.interop._multilevel.sketch import Flat, Sketch
from jbayes.interop._multilevel.specification import Specification

if TYPE_CHECKING:
    from jaxtyping import Float, Int

# What a term leaves behind: the way from draws of its variables to its effect.
Restate = Callable[[Flat], Effect]


@dataclasses.dataclass(eq=False)
class Predictor:
    """η on the ``index`` rows of a specification, which count as often as their ``weights`` say.

    A categorical response has an η for each category but the first: the log odds against that one. Every variable then
    leads with an axis of these ``outcomes``. The sum of ``terms`` is mixed across them so that their priors treat all
    categories alike, and the ``unmixed`` terms are added as they are.
    """

    specification: Specification
    index: Int[np.ndarray, " row"]
    weights: Float[np.ndarray, " row"]
    sketch: Sketch
    book: PriorBook
    terms: list[str] = dataclasses.field(default_factory=list)
    unmixed: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def rows(self) -> Rows:
        return Rows(self.index, self.weights / self.weights.sum())

    @property
    def outcomes(self) -> tuple[int, ...]:
        own = self.specification
        return (len(own.response.levels) - 1,) if own.likelihood.family == "categorical" else ()

    @functools.cached_property
    def offset(self) -> Float[np.ndarray, " row"]:
        offsets = (call.values[self.index] for call in self.specification.calls if call.term.function == "offset")
        return sum(offsets, np.zeros(len(self.index)))

    def restated(self, draws: np.ndarray) -> np.ndarray:
        """Draws of a variable in ``terms`` as what they add to each η, with an axis of outcomes even if it has one."""
        return np.einsum("op,sp...->so...", mixing(*self.outcomes), draws) if self.outcomes else draws[:, None]

    def sd(self, values: np.ndarray) -> float:
        return float(np.sqrt(self.rows.weights @ (values - self.rows.mean(values)) ** 2))

    @functools.cached_property
    def unit(self) -> float:
        """The scale of a large effect: the link's own unit, or the sd of the response on that scale if it is more."""
        likelihood, y = self.specification.likelihood, self.specification.response.y[self.index]
        if likelihood.link == "identity":
            return self.sd(y - self.offset) or self.sd(y)
        if likelihood.link == "log" and likelihood.family != "gaussian":
            # Half a count keeps the logarithm of 0 finite.
            return max(LINKS["log"].unit, self.sd(np.log(y + likelihood.entry.discrete / 2) - self.offset))
        return LINKS[likelihood.link].unit

    @functools.cached_property
    def center(self) -> Float[np.ndarray, "*outcome"]:
        """About what η is without its offset, if no term has an effect."""
        likelihood, response, weights = self.specification.likelihood, self.specification.response, self.weights
        y, shift = response.y[self.index], self.rows.mean(self.offset)
        if likelihood.family == "ordinal":
            return np.asarray(0 - shift)
        if likelihood.family == "categorical":
            counts = np.bincount(y, weights, len(response.levels)) + 0.5
            return np.log(counts[1:] / counts[0])
        if likelihood.link == "log":
            if (total := weights @ y + likelihood.entry.discrete / 2) <= 0:
                raise DataError(f"The mean of {response.name!r} is not positive, so it cannot have link='log'.")
            return np.asarray(np.log(total) - logsumexp(self.offset, b=weights))
        mean = self.rows.mean(y)
        if likelihood.family == "binomial":
            trials = weights.sum() if response.trials is None else weights @ response.trials[self.index]
            mean = (weights @ y + 0.5) / (trials + 1)
        return np.asarray(LINKS[likelihood.link].forward(mean) - shift)

    @property
    def reach(self) -> float:
        """The scale of an effect that must also carry η from 0 to its centre, for want of an intercept."""
        return float(np.hypot(self.unit, np.abs(self.center).max()))

    @functools.cached_property
    def has_level(self) -> bool:
        """Whether the ordinary terms can add a constant, as an intercept or a category without one does."""
        if self.specification.intercept:
            return True
        x = self.specification.fixed.x[self.index]
        x = x / np.maximum(np.abs(x).max(axis=0), np.finfo(float).tiny)
        return bool(x.size) and np.allclose(x @ np.linalg.lstsq(x, np.ones(len(x)))[0], 1)

    def write(self) -> str:
        """The variable η."""
        sketch, terms, unmixed = self.sketch, self.terms, list(self.unmixed)
        has_offset = any(call.term.function == "offset" for call in self.specification.calls)
        # Without any column, the offset of 0 is what gives η its rows.
        if has_offset or not sketch.per_row:
            unmixed.append(sketch.given("offset", self.offset, per_row=True))
        if self.outcomes and terms:
            terms = [sketch.add("mixed", _mixed, *terms)]
        return sketch.add("eta", _total, *terms, *unmixed)


def _total(*terms: Any) -> Any:
    return functools.reduce(operator.add, terms)


def _mixed(*terms: Any) -> Any:
    total = _total(*terms)
    return mixing(len(total)) @ total
