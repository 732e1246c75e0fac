import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jbayes._backend import vmap_last
from jbayes._core import variates
from jbayes._core.precision import precision_scope

pytestmark = pytest.mark.quick
RNG = np.random.default_rng(0)
SHARED, DESIGN = RNG.normal(size=(4, 20)), RNG.uniform(1, 2, (200, 170))


def halve_until_small(a, b):
    return lax.while_loop(lambda s: jnp.abs(s[1]).max() > b[0] ** 2, lambda s: (s[0] + 1, s[1] / 2), (0, a))


def draws(a, b):
    key = variates.fold_in(jax.random.key(0), jnp.abs(1e6 * b[0]).astype(int))
    return variates.gamma(key, a**2), jax.random.normal(key, (2,)), jax.random.key_data(jax.random.split(key))


def long_products(a, b, terms):
    x, v = jnp.sin(a[..., None] * jnp.arange(terms)), jnp.cos(b[:, None] * jnp.arange(terms))
    return (
        v[0] @ v[1],
        x[0] @ v[0],
        v[:2] @ x[1].T,
        jnp.einsum("ijk,jk->ji", x, v),
        jnp.einsum("kij,lk->lji", x.transpose(2, 0, 1), v[:2]),
        jnp.einsum("ijk,jk->i", x, v),
        x[0].at[0, -1].set(jnp.inf) @ (2 + v[0]),
    )


FUNCTIONS = {
    "elementwise": lambda a, b: (jnp.where(a > b, a * 2, SHARED[0, :4]), jnp.clip(a, -0.5, b[0] ** 2), a[:, :1] + b),
    "logs": lambda a, b: (jnp.log(a), jnp.log1p(b), a**-0.5, (a * a) ** b, 2.0**b),
    "long logs and joins": lambda a, b: jnp.concatenate([jnp.log1p(jnp.repeat(a.ravel() ** 2, 30)), jnp.log(b)]),
    "shapes": lambda a, b: (a.T.reshape(2, 6), a[None, ::-1, 1:], jnp.stack([b, SHARED[:, 0]], 1), jnp.r_[b, 1.0]),
    "reordered": lambda a, b: lax.reshape(a, (12,), (1, 0)),
    "products": lambda a, b: (a @ b, b @ b, a @ a.T, a @ SHARED, SHARED.T @ b, (a @ SHARED) @ SHARED.T),
    "batched products": lambda a, b: (
        jnp.einsum("ij,kj->jki", a, a[:2]),
        jnp.einsum("ijk,kj->i", a.reshape(2, 2, 3), a[:, :2]),
        lax.dot_general(a, b, (((), ()), ((), ()))),
        (a > 0).astype(int) @ jnp.arange(4),
        (a / 0) @ jnp.abs(b),
        a[:0] @ b,
    ),
    "long products": lambda a, b: [long_products(a, b, terms) for terms in (17, 32, 35, 200)],
    "a large design": lambda a, b: jax.grad(lambda v: jnp.log(DESIGN @ v).sum())(jnp.resize(a**2, 170)),
    "others": lambda a, b: (a.sum(0), jnp.sort(b), a[jnp.argmax(b[:3])], jnp.linalg.cholesky(a @ a.T), a.at[1].add(b)),
    "control": lambda a, b: (lax.cond(b[0] > 0, jnp.sin, jnp.cos, a), lax.scan(lambda c, x: (c * x, c), b, a)),
    "loop": halve_until_small,
    "mapped loop": lambda a, b: jax.vmap(halve_until_small, (0, None))(a[:, None] * a, b),
    "derivative": lambda a, b: jax.grad(lambda v: jax.nn.softplus(a @ v).sum())(b),
    "constant": lambda a, b: (1.0, SHARED, jnp.arange(3)),
    "random": draws,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_agrees_with_a_loop(name):
    """Four problems, so that an axis of theirs could be mistaken for one of length 4."""
    rng, function = np.random.default_rng(1), FUNCTIONS[name]
    a, b = rng.normal(size=(3, 4, 4)), rng.normal(size=(4, 4))
    with precision_scope(np.float64):
        found = jax.jit(lambda *arrays: vmap_last(function, *arrays))(a, b)
        each = [jax.jit(function)(a[..., k], b[..., k]) for k in range(4)]
    for result, *parts in zip(*map(jax.tree.leaves, (found, *each)), strict=True):
        np.testing.assert_allclose(result, np.stack(parts, -1), rtol=1e-11, strict=True)
