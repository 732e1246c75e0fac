"""The walkers of a jaxpr, against JAX's own evaluation and dependences that can be read off by eye."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._tracing import jaxprs
from jbayes._tracing.summands import summands

WEIGHTS = np.arange(3.0, dtype=np.float32)


def nested(a, b, c, d):
    # It takes two turns of the scan for c to reach the first entry of the carry.
    (first, *_), _ = lax.scan(lambda carry, w: ((carry[1] * w, carry[2], jnp.sin(c)), w), (a, a, a), WEIGHTS)
    counted = lax.while_loop(lambda x: x < b, lambda x: x + 1, a)
    return first, counted, lax.cond(d > 0, lambda: a, lambda: b), jax.checkpoint(lambda x, y: jax.nn.relu(x))(d, a)


ARGUMENTS = 1.0, 3.5, 2.0, -1.0
PROGRAM = jax.make_jaxpr(nested)(*ARGUMENTS)


def test_inlining_every_call_changes_no_result():
    def inline(equation, operands):
        inner = jaxprs.callee(equation)
        return jaxprs.bind(equation, operands) if inner is None else jaxprs.interpret(inner, operands, inline)

    np.testing.assert_allclose(jaxprs.interpret(PROGRAM, ARGUMENTS, inline), nested(*ARGUMENTS))


def test_equations_are_found_at_any_depth():
    assert {"scan", "sin", "lt", "max"} <= {equation.primitive.name for equation in jaxprs.equations(PROGRAM)}


def test_facts_pass_through_calls_loops_and_branches():
    def rule(equation, operands):
        inside = jaxprs.propagate_inside(
            equation, operands, lambda inner, facts, _: jaxprs.propagate(inner, facts, rule)
        )
        return [frozenset().union(*operands)] * len(equation.outvars) if inside is None else inside

    found = jaxprs.propagate(PROGRAM, list(map(frozenset, "abcd")), rule)
    assert found == list(map(frozenset, ["ac", "ab", "abd", "d"]))


def test_summands_add_up_and_keep_the_entries_of_each_sum_apart():
    def total(x):
        inner = jax.jit(lambda y: jnp.sum(y * WEIGHTS) / 4 - 2.0)(x)
        return 3 * (inner - jnp.sum(jnp.exp(x))) + jnp.sum(WEIGHTS > 0) + jnp.max(x)

    x = np.array([0.5, -1.0, 2.0], np.float32)
    expected = [*(0.75 * x * WEIGHTS), -6, *(-3 * np.exp(x)), 2, 2]
    np.testing.assert_allclose(jax.jit(lambda x: summands(total, x))(x), expected, rtol=1e-6)
