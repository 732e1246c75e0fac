"""A ``cumsum`` or a ``scan`` as equations between its states, for all steps at once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jbayes._tracing import jaxprs
from jbayes.planner._analysis.nodes import Node, flatten

RECURRENT = frozenset(["cumsum", "scan"])
STATE = "state"


class Recurrence(NamedTuple):
    """Each of the ``states`` equals its entry of ``updates``, which reads the step before. No node here loops."""

    states: tuple[Node, ...]
    updates: tuple[Node, ...]
    outputs: tuple[Node, ...]


def recurrence_of(node: Node) -> Recurrence:
    """The outputs of one operation share it."""
    return _recurrence(node.source, node.inputs, tuple(sorted(node.params.items())))


@functools.lru_cache(maxsize=256)
def _recurrence(primitive: Any, inputs: tuple[Node, ...], items: tuple[tuple[str, Any], ...]) -> Recurrence:
    params, depends = dict(items), frozenset().union(*(node.depends for node in inputs))
    types, equations = _cumsum(inputs, params) if primitive.name == "cumsum" else _scan(primitive, inputs, params)
    states = tuple(Node(STATE, shape, dtype, depends, None) for shape, dtype in types)
    found = flatten(jax.make_jaxpr(equations)(_blanks(states), _blanks(inputs)), [*states, *inputs])
    return Recurrence(states, tuple(found[: len(states)]), tuple(found[len(states) :]))


def _blanks(nodes: tuple[Node, ...]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(node.shape, node.dtype) for node in nodes]


def _before(states: Any, start: Any, axis: int, reverse: bool) -> Any:
    """The state that enters each step."""
    if reverse:
        return jnp.concatenate([lax.slice_in_dim(states, 1, None, axis=axis), start], axis)
    return jnp.concatenate([start, lax.slice_in_dim(states, 0, -1, axis=axis)], axis)


def _cumsum(inputs: tuple[Node, ...], params: dict[str, Any]) -> tuple[list[Any], Callable[..., Any]]:
    def equations(states: list[Any], operands: list[Any]) -> Any:
        start = jnp.zeros_like(lax.slice_in_dim(operands[0], 0, 1, axis=params["axis"]))
        return _before(states[0], start, params["axis"], params["reverse"]) + operands[0], states[0]

    return [(inputs[0].shape, inputs[0].dtype)], equations


def _scan(primitive: Any, inputs: tuple[Node, ...], params: dict[str, Any]) -> tuple[list[Any], Callable[..., Any]]:
    body, length, reverse = params["jaxpr"], params["length"], params["reverse"]
    (equation,) = jax.make_jaxpr(functools.partial(primitive.bind, **params))(*_blanks(inputs)).eqns

    def equations(states: list[Any], operands: list[Any]) -> Any:
        constants, starts, rows = jaxprs.scan_operands(equation, operands)

        def step(carry: list[Any], own: list[Any]) -> list[Any]:
            return jaxprs.interpret(body, [*constants, *carry, *own])

        carry = [_before(x, start[None], 0, reverse) for x, start in zip(states, starts, strict=True)]
        results = jax.vmap(step, axis_size=length)(carry, rows)
        last = [lax.index_in_dim(x, 0 if reverse else length - 1, keepdims=False) for x in states]
        return results[: len(states)], last, results[len(states) :]

    carried = jaxprs.scan_operands(equation, list(inputs))[1]
    return [((length, *node.shape), node.dtype) for node in carried], equations
