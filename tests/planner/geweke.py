"""A joint-distribution test (Geweke, 2004) from exact starts.

Parameters drawn from the prior are a posterior draw for the data drawn from them. So a valid kernel leaves the joint
distribution of the two unchanged, and any function of them has the same mean before and after.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats

from jbayes._backend import jit
from jbayes.mcmc._adaptation.independence import IndependenceTuning
from jbayes.mcmc._kernel import Targets
from jbayes.models._evaluate import observe, run_at

_REPLICATES, _STEPS, _CHAINS = 4000, 4, 2


def _with_proposals(tuning):
    """Adaptation starts with no independence proposals."""

    def change(part):
        return (
            dataclasses.replace(part, walk_probability=jnp.full((), 0.5))
            if isinstance(part, IndependenceTuning)
            else part
        )

    return jax.tree.map(change, tuning, is_leaf=lambda part: isinstance(part, IndependenceTuning))


def geweke(prior, leaves, make_kernel, retune=_with_proposals):
    """The least p-value, corrected for the number of functions, and the least share of replicates where one moved."""
    drawn = prior.sample_prior(jax.random.key(1), _REPLICATES + 1)
    first = prior.condition(**{name: drawn[name][0] for name in leaves})
    kernel = make_kernel(first)

    def features(target, values):
        terms = {f"log p({name})": term for name, term in run_at(target, values).log_probs.items()}
        return {**values, **terms}

    def replicate(key, drawn, tuning):
        target, values = observe(first, {n: drawn[n] for n in leaves}), {n: drawn[n] for n in first.latent}
        prepared, start = kernel.prepare(target), jax.tree.map(lambda x: jnp.stack([x] * _CHAINS, -1), values)

        def step(states, key):
            new = prepared.step_all(key, Targets(target), states, tuning)[0]
            return jax.tree.map(lambda a, b: a.astype(b.dtype), new, states), None

        states = jax.lax.scan(step, Targets(target).map(prepared.init, start), jax.random.split(key, _STEPS))[0]
        last = prepared.values(target, jax.tree.map(lambda x: x[..., -1], states))
        return jax.vmap(features, (None, 0))(target, jax.tree.map(lambda *both: jnp.stack(both), values, last))

    @jit
    def run(drawn):
        # The tuning comes from a replicate that takes no part.
        prepared, rest = kernel.prepare(first), jax.tree.map(lambda x: x[1:], drawn)
        state = prepared.init(first, {name: drawn[name][0] for name in first.latent})
        tuning = retune(prepared.adaptation.init(first, state, _CHAINS))
        return jax.vmap(replicate, (0, 0, None))(jax.random.split(jax.random.key(2), _REPLICATES), rest, tuning)

    with jax.enable_x64():
        both = jax.tree.map(lambda x: np.asarray(x, float).reshape(_REPLICATES, 2, -1), run(drawn))
    before, after = ({name: x[:, side] for name, x in both.items()} for side in (0, 1))
    moved = min(np.mean((before[name] != after[name]).any(1)) for name in first.latent)
    return _least_p(before, after), moved


def _least_p(before, after):
    changes = []
    for name in before:
        assert np.isfinite(after[name]).all(), name
        # Pooled ranks are bounded, and treat the two sides alike.
        ranks = (scipy.stats.rankdata(np.concatenate([before[name], after[name]]), axis=0) - 0.5) / _REPLICATES - 1
        for feature in (ranks, ranks**2):
            change = np.subtract(*np.split(feature, 2))
            changes.append(np.c_[change, change.sum(1)])
    change = np.hstack(changes)
    change = change[:, np.abs(change).max(0) > 1e-9]
    z = change.sum(0) / np.sqrt((change**2).sum(0))
    return 2 * len(z) * scipy.stats.norm.sf(np.abs(z).max())
