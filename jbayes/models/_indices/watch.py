"""Evaluating a jaxpr while watching its lookups for strays: indices that are out of range."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jbayes._tracing.jaxprs import bind, callee, interpret, scan_operands, while_operands
from jbayes.models._indices.lookups import Lookup, Place

if TYPE_CHECKING:
    from jaxtyping import Array, Int

# Stands for no stray.
NONE = np.iinfo(np.int64).max
# Too little to take a parameter out of its range, and far more than rounding.
_NUDGE = 2.0**-10


class Watch:
    """One evaluation, which heeds the strays of each lookup that lie between its ``low`` and its ``high``.

    If ``shaken`` is given and true, such a stray reads or writes some other entry, which ``trial`` picks. A result that
    this changes depends on a stray.
    """

    def __init__(self, lookups: Sequence[Lookup], low: Any, high: Any, shaken: Any = None, trial: Any = 0) -> None:
        self.low, self.high, self.shaken, self.trial = low, high, shaken, trial
        self.at: dict[Place, list[tuple[int, Lookup]]] = collections.defaultdict(list)
        for number, lookup in enumerate(lookups):
            self.at[lookup.path].append((number, lookup))
        self.around = {path[:length] for path in self.at for length in range(len(path))}

    def __call__(self, program: Any, inputs: Sequence[Any]) -> tuple[list[Any], Int[Array, " lookup"]]:
        """The results, and the least stray of each lookup."""
        return self._run(program, (), inputs, jnp.full(len(self.low), NONE))

    def _run(self, program: Any, path: Place, inputs: Sequence[Any], least: Array) -> tuple[list[Any], Array]:
        numbers = itertools.count()

        def rule(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
            nonlocal least
            here = (*path, next(numbers))
            if here not in self.at and here not in self.around:
                # One with no result only prints.
                return bind(equation, operands) if equation.outvars else []
            results, least = (self._look_up if here in self.at else self._enter)(equation, here, operands, least)
            return results

        return interpret(program, inputs, rule), least

    def _look_up(self, equation: JaxprEqn, path: Place, operands: list[Any], least: Array) -> tuple[list[Any], Array]:
        name, strays = equation.primitive.name, []
        for number, lookup in self.at[path]:
            # A dynamic slice has an operand for each index, and the others have them along the last axis of one.
            place = {"dynamic_slice": 1 + lookup.component, "dynamic_update_slice": 2 + lookup.component}.get(name, 1)
            part: Any = ... if name.startswith("dynamic") else (..., lookup.component)
            indices = jnp.asarray(operands[place])
            index = indices[part].astype(np.int64)
            stray = (index > lookup.last) | ((index < 0) & (not lookup.drops_negative))
            stray &= (self.low[number] <= index) & (index <= self.high[number])
            least = least.at[number].min(jnp.min(index, where=stray, initial=NONE))
            if self.shaken is not None:
                strays.append(stray & self.shaken)
                other = jnp.where(strays[-1], self.trial % (lookup.last + 1), index)
                operands[place] = indices.at[part].set(other.astype(indices.dtype))
        (result,) = bind(equation, operands)
        if strays and name in ("gather", "dynamic_slice"):
            axes = equation.params["dimension_numbers"].offset_dims if name == "gather" else ()
            hit = jnp.expand_dims(functools.reduce(jnp.logical_or, strays), axes)
            result = jnp.where(hit, self._nudged(result), result)
        return [result], least

    def _nudged(self, value: Array) -> Array:
        """Another value, for an array whose entries are all alike."""
        if jnp.issubdtype(value.dtype, jnp.inexact):
            return jnp.where(value == 0, _NUDGE, value * (1 - _NUDGE))
        flipped = value == 0 if value.dtype == bool else value ^ 1
        return jnp.where(self.trial % 2 == 1, flipped, value)

    def _enter(self, equation: JaxprEqn, path: Place, operands: list[Any], least: Array) -> tuple[list[Any], Array]:
        name, params = equation.primitive.name, equation.params
        if (inner := callee(equation)) is not None:
            return self._run(inner, (*path, 0), operands, least)
        if name == "scan":
            return self._scan(equation, path, operands, least)
        if name == "while":
            return self._while(equation, path, operands, least)
        # Every branch is watched, as a latent variable may choose another.
        outcomes = []
        for number, branch in enumerate(params["branches"]):
            results, least = self._run(branch, (*path, number), operands[1:], least)
            outcomes.append(results)
        return [lax.select_n(operands[0], *cases) for cases in zip(*outcomes, strict=True)], least

    def _scan(self, equation: JaxprEqn, path: Place, operands: list[Any], least: Array) -> tuple[list[Any], Array]:
        (constants, carry, rows), params = scan_operands(equation, operands), equation.params
        count = len(carry)

        def step(state: Any, row: list[Any]) -> Any:
            results, least = self._run(params["jaxpr"], (*path, 0), [*constants, *state[0], *row], state[1])
            return (results[:count], least), results[count:]

        (carry, least), stacked = lax.scan(step, (carry, least), rows, params["length"], params["reverse"])
        return [*carry, *stacked], least

    def _while(self, equation: JaxprEqn, path: Place, operands: list[Any], least: Array) -> tuple[list[Any], Array]:
        (for_condition, for_body, start), params = while_operands(equation, operands), equation.params

        def going(carry: list[Any]) -> Array:
            return self._run(params["cond_jaxpr"], (*path, 1), [*for_condition, *carry], least)[0][0]

        def step(state: Any) -> Any:
            new, least = self._run(params["body_jaxpr"], (*path, 0), [*for_body, *state[0]], state[1])
            # A loop that has met vmap has a condition for each index of its values' leading axes.
            flags = going(state[0])
            spread = (lax.broadcast_in_dim(flags, jnp.shape(value), range(jnp.ndim(flags))) for value in new)
            return list(map(lax.select, spread, new, state[0])), least

        return lax.while_loop(lambda state: jnp.any(going(state[0])), step, (start, least))
