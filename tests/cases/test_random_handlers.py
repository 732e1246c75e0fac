"""Models that compose NumPyro's handlers at random, against NumPyro's own log density and against enumeration."""

import contextlib
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import log_likelihood
from numpyro.infer.util import log_density
from scipy.special import logsumexp

import jbayes as jb

ROWS = 3
LOGITS = np.array([[0.3, -0.5, 0.1], [-1.0, 0.4, 0.0], [0.2, 0.9, -0.6]])


class Own(dist.Distribution):
    """A user's distribution, which declares no field."""

    support = dist.constraints.real

    def __init__(self, center):
        self.center = center
        super().__init__(jnp.shape(center))

    def log_prob(self, value):
        return -jnp.abs(value - self.center) - math.log(2)


# Each takes a location, and a flag for each row.
OUTCOMES = {
    "normal": lambda m, flag: dist.Normal(m, 1.0),
    "own": lambda m, flag: Own(m),
    "binary": lambda m, flag: dist.Bernoulli(logits=m),
    "left": lambda m, flag: dist.LeftCensoredDistribution(dist.Normal(m, 1.0), flag),
    "right": lambda m, flag: dist.RightCensoredDistribution(dist.Gumbel(m, 2.0), flag),
    "interval": lambda m, flag: dist.IntervalCensoredDistribution(dist.Logistic(m, 1.0), flag, False),
}


def random_model(seed):
    """A switch, then a label and two outcomes for each row, in a plate or a scan. Each site has its own handlers."""
    rng = np.random.default_rng(seed)
    stepped, states = seed % 2 == 1, int(rng.integers(2, 4))
    kinds = {"y": list(OUTCOMES)[seed // 2 % len(OUTCOMES)], "w": rng.choice(list(OUTCOMES))}
    choices = ["mask", "switch", "scale", "weights"]
    chosen = {name: rng.permutation(choices)[: rng.integers(3)] for name in ("z", "y", "w")}
    outer = rng.permutation([*choices, "scope"])[: rng.integers(3)]
    gappy = {name for name, kind in kinds.items() if kind == "binary"} & {str(rng.choice(list(kinds)))}
    conditioned = kinds["w"] != "binary" and rng.random() < 0.4

    def columns(kind=None):
        y = rng.normal(size=ROWS)
        y = 1 * (y > 0) if kind == "binary" else y[:, None] + [0, 1] if kind == "interval" else y
        mask, flag = (rng.permutation(ROWS) > 0 for _ in range(2))
        return {"y": y, "mask": mask, "flag": flag, "weights": rng.uniform(0.5, 2, ROWS)}

    def model(data, path=None):
        """NumPyro's own scan fails on a traced scale or in a scope. Given the labels' ``path``, a plate serves."""
        switch = numpyro.sample("switch", dist.Bernoulli(0.3))

        @contextlib.contextmanager
        def under(names, row):
            made = {
                "mask": lambda: handlers.mask(mask=row["mask"]),
                "switch": lambda: handlers.mask(mask=switch == 1),
                "scale": lambda: handlers.scale(scale=0.5),
                "weights": lambda: handlers.scale(scale=row["weights"]),
                "scope": lambda: handlers.scope(prefix="inner"),
            }
            with contextlib.ExitStack() as stack:
                for name in names:
                    stack.enter_context(made[name]())
                yield

        def step(last, rows):
            with under(chosen["z"], rows["z"]):
                z = numpyro.sample("z", dist.Categorical(logits=jnp.asarray(LOGITS)[last, :states]))
            for name, kind in kinds.items():
                row = rows[name]
                given = {} if conditioned and name == "w" else {"obs": row["y"]}
                given |= {"obs_mask": row["flag"]} if name in gappy else {}
                with under(chosen[name], row):
                    numpyro.sample(name, OUTCOMES[kind](0.7 * z - 0.4 * switch, row["flag"]), **given)
            return z, None

        with under(outer, data["outer"]), handlers.condition(data={"w": data["w"]["y"]} if conditioned else {}):
            if stepped and path is None:
                scan(step, jnp.zeros((), int), data)
            else:
                with numpyro.plate("rows", ROWS):
                    step(jnp.append(0, path[:-1]) if stepped else switch, data)

    return model, {name: columns(kinds.get(name)) for name in ("outer", "z", "y", "w")}, states


def enumerated(model, data, sizes, shapes):
    """Every joint state, NumPyro's log density and log likelihood there, and the log of what masked entries sum to."""
    each = [np.array(list(itertools.product(range(sizes[name]), repeat=math.prod(shapes[name])))) for name in sizes]
    picks = np.indices([len(own) for own in each]).reshape(len(each), -1)
    values = {name: own[pick].reshape(-1, *shapes[name]) for name, own, pick in zip(sizes, each, picks, strict=True)}

    def at(values):
        arguments = data, values.get("z", values.get("inner/z"))
        total, trace = log_density(model, arguments, {}, values)
        # A masked entry is known by its log probability, which is exactly 0.
        masked = {name: jnp.sum(trace[name]["fn"].log_prob(values[name]) == 0) for name in sizes}
        excess = sum(masked[name] * math.log(sizes[name]) for name in sizes)
        return total, excess, log_likelihood(model, values, *arguments, batch_ndims=0)

    with jax.enable_x64(True):
        data = jax.tree.map(jnp.asarray, data)
        return values, *jax.tree.map(np.asarray, jax.jit(jax.vmap(at))(values))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_the_density_the_log_likelihood_and_the_evidence(seed):
    model, data, states = random_model(seed)
    target = jb.from_numpyro(model, data)
    sizes = {name: states if name.endswith("z") else 2 for name in target.latent}
    shapes = {name: () if name == "switch" else (ROWS,) for name in target.latent}
    values, density, excess, pointwise = enumerated(model, data, sizes, shapes)
    np.testing.assert_allclose(target.log_density(values), density, rtol=1e-9)
    found = target.log_likelihood(values)
    assert set(found) == set(pointwise)
    for name, terms in pointwise.items():
        np.testing.assert_allclose(found[name], terms, rtol=1e-9)
    evidence = jb.evidence.compute(jax.random.key(seed), target)
    assert (evidence.method, evidence.log_evidence) == ("exact", pytest.approx(logsumexp(density - excess), rel=1e-9))
