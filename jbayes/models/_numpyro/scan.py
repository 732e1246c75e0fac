"""NumPyro's ``scan``, evaluated for all steps at once wherever that is possible.

Once the latent sequences are known, only the carries tie the steps together. A carry that does not depend on its own
past, such as a Markov state or a lag, is a shifted array. Only a true recurrence needs a loop, and that loop computes
nothing but the carry. The distributions then come from one ``vmap`` over the steps.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import lax
from numpyro.primitives import apply_stack

from jbayes._core import variates
from jbayes.errors import DataError, ModelError
from jbayes.models._dependence import Mark, Sliced, as_tracer, sources
from jbayes.models._numpyro.handler import RENAME, Handler, Message, distribution_of, numbers, observation_of
from jbayes.models._program import Choice, Values, Visitor
from jbayes.models.distributions import (
    base_support,
    cast,
    completed,
    draw,
    feasible_value,
    lengthened,
    parameters,
    require_shape,
    stack,
)

if TYPE_CHECKING:
    from jaxtyping import Array

# Flags a site's message whose value the visitor chose, so that it is not taken for an observation.
CHOSEN = "jbayes_chosen"


class _Step(Handler):
    """Collects the sites of one step. ``choose`` gives the value of those that the model does not observe."""

    def __init__(self, scan: Scan, index: Array, choose: Choice) -> None:
        super().__init__()
        self.owner, self.index, self.choose = scan, index, choose
        self.distributions: dict[str, Any] = {}
        self.values: dict[str, Array] = {}
        self.chosen: list[str] = []
        self.unobserved: list[str] = []

    def deterministic(self, name: str, value: Array) -> None:
        self.values[name] = value

    def sample(self, msg: Message) -> None:
        name = msg["name"]
        self.substitute(msg)
        distribution = distribution_of(msg)
        if isinstance(distribution, dist.Unit):
            self.distributions[name], self.values[name] = distribution, jnp.zeros(distribution.shape())
            return
        if msg["value"] is None:
            self.unobserved.append(name)
        else:
            self.values[name] = value = observation_of(msg, distribution)
            require_shape(name, value, distribution)
            distribution = distribution.expand(value.shape[: value.ndim - distribution.event_dim])
        self.distributions[name] = distribution
        if not self.owner.observes(self.owner.full_name(name), msg):
            self.chosen.append(name)
            self.values[name] = msg["value"] = self.choose(name, distribution)

    def substitute(self, msg: Message) -> None:
        """Apply the ``condition`` and ``substitute`` handlers that lie round the scan."""
        for kind, source in self.owner.substitutions:
            if kind == "replay":
                raise ModelError("handlers.replay round a scan is not supported. Use handlers.condition.")
            value = source(msg) if callable(source) else source.get(msg["name"])
            if value is None:
                continue
            msg["value"] = value = numbers(msg["name"], value)
            if value.ndim > len(msg["kwargs"]["sample_shape"] + msg["fn"].shape()):
                if len(value) != self.owner.length:
                    self.owner.given_steps[msg["name"]] = len(value)
                msg["value"] = value[jnp.minimum(self.index, len(value) - 1) if self.owner.given_steps else self.index]

    def scan(self, msg: Message) -> None:
        raise ModelError("A scan inside a scan is not supported. Use jax.lax.scan for an inner loop that has no site.")


class Scan:
    """One call of ``numpyro.contrib.control_flow.scan``."""

    def __init__(self, msg: Message, visit: Visitor, observes: Callable[[str, Message], bool]) -> None:
        self.body, init, xs, length, self.reverse = msg["args"]
        self.substitutions, self.visit, self.observes = msg["kwargs"]["substitute_stack"], visit, observes
        self.structure: Any
        leaves, self.structure = jax.tree.flatten(init)
        self.init = [numbers("The carry of a scan", leaf) for leaf in leaves]
        self.xs = self.in_order(jax.tree.map(lambda leaf: numbers("An input of a scan", leaf), xs))
        self.length = len(jax.tree.leaves(self.xs)[0]) if length is None else int(length)
        self.indices = jnp.arange(self.length)
        self.full_names: dict[str, str] = {}
        # The sites that a handler gives another number of steps. NumPyro forecasts in this way.
        self.given_steps: dict[str, int] = {}

    def in_order(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf[::-1], tree) if self.reverse else tree

    def full_name(self, name: str) -> str:
        return self.full_names.get(name, name)

    def step(self, carry: list[Array], index: Array, x: Any, choose: Choice) -> tuple[list[Array], Any, _Step]:
        sites = _Step(self, index, choose)
        with sites:
            new, y = self.body(self.structure.unflatten(carry), x)
        leaves = [jnp.asarray(leaf) for leaf in self.structure.flatten_up_to(new)]
        if (shapes := [leaf.shape for leaf in leaves]) != [leaf.shape for leaf in carry]:
            raise ModelError(
                f"A scan's carry starts with shapes {[leaf.shape for leaf in carry]}, but a step returns {shapes}. "
                "Broadcast the initial carry."
            )
        return leaves, y, sites

    def run(self) -> Any:
        """What NumPyro expects back: the last carry, the sites for the handlers outside, and the stacked outputs."""
        for name in self.probe()[0].values:
            self.full_names[name] = apply_stack({"type": RENAME, "name": name, "value": None})["value"]
        first, moving = self.probe()
        for name in first.unobserved:
            if self.reverse:
                raise ModelError(
                    f"The latent site {name!r} lies in a scan with reverse=True, where NumPyro gives its steps no one "
                    "order. Reverse the inputs instead."
                )
            if name in moving:
                raise ModelError(
                    f"The support of {name!r} depends on the carry of its scan, or on another site in it. Sample an "
                    "increment or a fraction instead, and make the site a deterministic function of that."
                )
        keys = {name: key for name in first.chosen if (key := self.visit.keys.get(self.full_name(name))) is not None}
        for name, count in self.given_steps.items():
            self.require_steps(name, count, name in first.chosen, name in keys)
        values = self.in_order(self.declare([name for name in first.chosen if name not in keys]))
        values.update(self.simulate(keys, values))
        carries, ys, messages = self.evaluate(self.carries(values), values)
        last = self.structure.unflatten([leaf[-1] for leaf in carries])
        return (self.length, None, last), (types.SimpleNamespace(trace=messages), ys)

    def require_steps(self, name: str, count: int, chosen: bool, drawn: bool) -> None:
        """A site may be given for fewer steps than the scan takes only if it is being lengthened from those."""
        problem = f"{name} is given for {count} steps, but its scan takes {self.length}."
        known = self.visit.known.get(self.full_name(name))
        if not chosen or count > self.length:
            raise DataError(f"{problem} Fit the given steps alone, or give every step and mask the missing ones.")
        if drawn and known is None:
            raise DataError(
                f"{problem} To keep those and draw the later ones, add {self.full_name(name)!r} to lengthen=."
            )
        if drawn and known is not None and len(known.values) != count:
            raise DataError(
                f"{problem} The fit had {len(known.values)}. Condition on the new data before you forecast."
            )

    def probe(self) -> tuple[_Step, set[str]]:
        """An abstract step, and the continuous sites whose support moves with the loop. It settles the carry's type."""
        found: list[Any] = []

        def one(mark: Mark, carry: list[Array], index: Array, x: Any) -> Any:
            def choose(name: str, distribution: Any) -> Array:
                return mark(name, cast(jnp.zeros(distribution.shape()), distribution))

            new, _, sites = self.step([mark("", leaf) for leaf in carry], index, x, choose)
            found.extend((sites, [leaf.dtype for leaf in new]))
            supports = {name: base_support(sites.distributions[name]) for name in sites.chosen}
            return {name: parameters(support) for name, support in supports.items() if not support.is_discrete}

        bounds = sources(one, self.init, *_one_step((self.indices, self.xs)))
        self.init = [leaf.astype(jnp.result_type(leaf, kind)) for leaf, kind in zip(self.init, found[1], strict=True)]
        return found[0], {name for name, origins in bounds.items() if any(origins)}

    def declare(self, names: list[str]) -> dict[str, Array]:
        """Ask the visitor for these sequences, showing it each step's distribution as if that step were the first."""
        if not names:
            return {}
        builders = {}

        def one(index: Array, x: Any) -> list[Array]:
            def choose(name: str, distribution: Any) -> Array:
                return as_tracer(feasible_value(distribution), index < 0)

            sites = self.step([as_tracer(leaf, index < 0) for leaf in self.init], index, x, choose)[2]
            arrays: list[Array] = []
            builders.update({name: stack(sites.distributions[name], self.length, arrays) for name in names})
            return arrays

        arrays, values = self.in_order(jax.vmap(one)(self.indices, self.xs)), {}
        for name in names:
            distribution = builders[name](arrays)
            values[name] = value = self.visit.choose(self.full_name(name), distribution)
            if value.shape != distribution.shape():
                raise DataError(
                    f"{name} has shape {value.shape}, but its scan makes {distribution.shape()}. Reshape it."
                )
        return values

    def simulate(self, keys: Values, values: Values) -> dict[str, Array]:
        """Draw the sites that have keys, one step after another."""

        def one(carry: list[Array], inputs: Any) -> tuple[list[Array], dict[str, Array]]:
            index, x, given = inputs

            def choose(name: str, distribution: Any) -> Array:
                if name in given:
                    return given[name]
                return cast(
                    self.draw_step(name, variates.fold_in(keys[name], index), distribution, index), distribution
                )

            new, _, sites = self.step(carry, index, x, choose)
            return _like(new, carry), {name: sites.values[name] for name in keys}

        return lax.scan(one, self.init, (self.indices, self.xs, values))[1] if keys else {}

    def draw_step(self, name: str, key: Array, distribution: Any, index: Array) -> Array:
        shape = distribution.shape()
        if (known := self.visit.known.get(self.full_name(name))) is None:
            return draw(key, distribution, shape)
        if known.seen is not None:
            return completed(key, distribution, *(array[index] for array in self.in_order(known)))
        if self.reverse:
            raise ModelError(f"{name} cannot be lengthened, as its scan has reverse=True. Reverse the inputs instead.")
        count = len(known.values)
        kept = lengthened(name, key, distribution, shape, known.values[jnp.minimum(index, count - 1)])
        return jnp.where(index < count, kept, draw(key, distribution, shape))

    def carries(self, values: Values) -> list[Array]:
        """The carry that enters each step."""
        inputs, form = jax.tree.flatten((self.indices, self.xs, values))
        size = len(self.init)

        def advance(*leaves: Array) -> list[Array]:
            index, x, given = jax.tree.unflatten(form, leaves[size:])
            return _like(self.step(list(leaves[:size]), index, x, lambda name, _: given[name])[0], self.init)

        sliced = Sliced(advance, *self.init, *_one_step(inputs))
        known = dict(enumerate(inputs, size))
        while unknown := [place for place in range(size) if place not in known]:
            group = min((_reach(sliced, place, set(known)) for place in unknown), key=len)
            known.update(self.solve(sliced, sorted(group), known))
        return [known[place] for place in range(size)]

    def solve(self, sliced: Sliced, group: list[int], known: dict[int, Array]) -> dict[int, Array]:
        """The leaves of the carry in ``group``, which read only each other and what is ``known`` for every step."""
        needs = sliced.needs(group)
        given = {place: known[place] for place in needs if place in known}
        start = {place: self.init[place] for place in group}
        if needs.isdisjoint(group):
            new = jax.vmap(lambda row: sliced(group, row), axis_size=self.length)(given)
            return {place: jnp.concatenate([start[place][None], new[place][:-1]]) for place in group}
        return lax.scan(lambda carry, row: (sliced(group, {**carry, **row}), carry), start, given, self.length)[1]

    def evaluate(self, carries: list[Array], values: Values) -> tuple[list[Array], Any, dict[str, Message]]:
        """Every step at once: the carries that leave them, the outputs, and a message for each site."""
        builders: dict[str, Any] = {}

        def one(carry: list[Array], index: Array, x: Any, given: Values) -> Any:
            new, y, sites = self.step(carry, index, x, lambda name, _: given[name])
            arrays: dict[str, list[Array]] = {name: [] for name in sites.values}
            for name in sites.values:
                known = name in sites.distributions
                builders[name] = stack(sites.distributions[name], self.length, arrays[name]) if known else None
            return _like(new, carry), (y, sites.values, arrays)

        new, rest = jax.vmap(one)(carries, self.indices, self.xs, values)
        ys, found, arrays = self.in_order(rest)
        messages = {}
        for name, builder in builders.items():
            msg = {"name": name, "value": found[name], "cond_indep_stack": [], "_control_flow_done": True}
            if builder is None:
                messages[name] = {**msg, "type": "deterministic"}
                continue
            messages[name] = {
                **msg,
                "type": "sample",
                "fn": builder(arrays[name]),
                "scale": None,
                "is_observed": name not in values,
                "args": (),
                "kwargs": {"rng_key": None, "sample_shape": ()},
                "intermediates": [],
                "infer": {},
                CHOSEN: name in values,
            }
        return new, ys, messages


def _reach(sliced: Sliced, place: int, known: set[int]) -> set[int]:
    """A leaf of the carry, and all that are not yet known and that it reads, directly or not."""
    group = {place}
    while more := sliced.needs(group) - known - group:
        group |= more
    return group


def _one_step(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), tree)


def _like(leaves: list[Array], models: list[Array]) -> list[Array]:
    return [leaf.astype(model.dtype) for leaf, model in zip(leaves, models, strict=True)]
