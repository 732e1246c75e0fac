"""Latent Gaussian fields in many spellings, and models that only look like them. Each is a NumPyro model."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import sample
from numpyro.contrib.control_flow import scan

_rng = np.random.default_rng(0)
N, G = 60, 12
GROUP, OTHER = _rng.integers(0, G, N), _rng.integers(0, 9, N)
X, Y = _rng.normal(size=N), np.cumsum(_rng.normal(size=N)) / 2
GAPS = np.where(np.arange(N) == 7, 0, _rng.uniform(0.5, 2, N))
# The neighbours in a grid of 6 by 10.
_cells = np.arange(N).reshape(6, 10)
LEFT, RIGHT = np.r_[_cells[:-1].ravel(), _cells[:, :-1].ravel()], np.r_[_cells[1:].ravel(), _cells[:, 1:].ravel()]
ADJACENT = np.zeros((N, N))
ADJACENT[LEFT, RIGHT] = ADJACENT[RIGHT, LEFT] = 1


def normal(name, *shape, sd=1.0):
    return sample(name, dist.Normal(0.0, sd).expand(shape))


def scale(name, *shape):
    return sample(name, dist.HalfNormal(1.0).expand(shape))


def observe(mean):
    sample("y", dist.Normal(mean, scale("sigma")), obs=Y)


def slopes_as_a_matrix():
    lower = scale("sd", 2)[:, None] * sample("L", dist.LKJCholesky(2, 2.0))
    effects = normal("z", G, 2) @ lower.T + normal("mean", 2)
    observe(jnp.sum(effects[GROUP] * np.c_[np.ones(N), X], axis=1))


def centred_slopes():
    mean, lower = normal("mean", 2), scale("sd", 2)[:, None] * sample("L", dist.LKJCholesky(2, 2.0))
    with numpyro.plate("groups", G):
        effects = sample("effects", dist.MultivariateNormal(mean, covariance_matrix=lower @ lower.T))
    observe(effects[GROUP, 0] + effects[GROUP, 1] * X)


def crossed_design_matrices():
    first, second = normal("u", G, sd=jnp.exp(normal("log_sd"))), scale("sd") * normal("v", 9)
    observe(normal("a", sd=5.0) + np.eye(G)[GROUP] @ first + jnp.einsum("ij,j->i", np.eye(9)[OTHER], second))


def nested_with_missing_rows():
    region = sample("region", dist.Normal(normal("a"), scale("region_sd")).expand([5]))
    group = sample("group", dist.Normal(region[np.arange(G) % 5], scale("group_sd")))
    with numpyro.handlers.mask(mask=X > -1):
        sample("y", dist.Normal(jnp.take(group, GROUP), 0.3 * np.exp(X / 3)), obs=np.where(X > -1, Y, np.nan))


def random_walk():
    observe(normal("start") + sample("level", dist.GaussianRandomWalk(scale("step"), N)))


def uneven_cumsum():
    observe(normal("start") + jnp.cumsum(normal("drift") * GAPS + scale("step") * np.sqrt(GAPS) * normal("z", N)))


def decay_with_a_tied_time():
    kept = jnp.exp(-GAPS / scale("length"))
    shocks = scale("sd") * jnp.sqrt(1 - kept**2) * normal("z", N)
    observe(jax.lax.scan(lambda last, step: (step[0] * last + step[1],) * 2, normal("start"), (kept, shocks))[1])


def trend_by_two_cumsums():
    slope = jnp.cumsum(jnp.concatenate([jnp.zeros(1), normal("turns", N - 1, sd=scale("turn"))]))
    observe(jnp.cumsum(slope + scale("step") * normal("z", N)))


def centred_autoregression():
    step, phi, mean = scale("step"), sample("phi", dist.Uniform(-1, 1)), normal("mean")

    def move(last, _):
        return (sample("level", dist.Normal(mean + phi * (last - mean), step)),) * 2

    observe(scan(move, mean, None, length=N)[1])


def second_order_autoregression():
    step, phi = scale("step"), normal("phi", 2, sd=0.3)

    def move(lags, z):
        new = phi[0] * lags[0] + phi[1] * lags[1] + step * z
        return (new, lags[0]), new

    observe(jax.lax.scan(move, (normal("start"), 0.0), normal("z", N), reverse=True)[1])


def trend_and_season():
    sd = scale("sd", 3)

    def move(state, _):
        z = normal("z", 3) * sd
        slope = state[1] + z[1]
        season = jnp.concatenate([(z[2] - state[2].sum())[None], state[2][:-1]])
        return (state[0] + slope + z[0], slope, season), state[0] + season[0]

    observe(scan(move, (normal("level"), 0.0, normal("season", 3)), None, length=N)[1])


def state_space():
    transition, sd = np.array([[1.0, 1.0], [0.0, 0.8]]), scale("sd", 2)
    observe(sample("state", dist.GaussianStateSpace(N, transition, scale_tril=jnp.diag(sd)))[:, 0])


def shifts_added_by_index():
    observe(jnp.full(N, normal("a")).at[3 * GROUP[:30]].add(scale("sd") * normal("z", 30)))


def intrinsic_map():
    precision, phi = scale("precision"), sample("phi", dist.ImproperUniform(dist.constraints.real, (), (N,)))
    differences = jnp.sum((phi[LEFT] - phi[RIGHT]) ** 2.0)
    numpyro.factor("icar", (N - 1) / 2 * jnp.log(precision) - precision / 2 * differences)
    sample("sum", dist.Normal(phi.sum(), 0.06), obs=0.5)
    observe(normal("a") + phi)


def centred_map_and_walk():
    phi, walk = normal("phi", N, sd=10.0), jnp.cumsum(scale("step") * normal("z", N))
    numpyro.factor("icar", -jnp.sum(jnp.square(phi[LEFT] - phi[RIGHT])) / 2)
    level = sample("a", dist.ImproperUniform(dist.constraints.real, (), ()))
    observe(level + scale("sd") * (phi - phi.mean()) + (walk - walk.mean()) * X)


def effects_that_sum_to_zero():
    observe(normal("a") + sample("effects", dist.ZeroSumNormal(scale("sd"), (G,)))[GROUP])


def map_as_a_quadratic_form():
    rho, phi = sample("rho", dist.Beta(2, 2)), normal("phi", N, sd=3.0)
    numpyro.factor("car", -(ADJACENT.sum(0) @ phi**2 - rho * phi @ ADJACENT @ phi) / 2)
    observe(scale("sd") * phi)


def map_as_a_precision_matrix():
    share, laplacian = sample("share", dist.Beta(2, 2)), np.diag(ADJACENT.sum(0)) - ADJACENT
    precision = (share * laplacian + (1 - share) * jnp.eye(N)) / scale("sd") ** 2
    observe(sample("phi", dist.MultivariateNormal(normal("a"), precision_matrix=precision)))


def season_and_moving_average_by_convolution():
    season, weights = normal("season", N, sd=3.0), jnp.append(1.0, sample("weight", dist.Uniform(0.0, 1.0)))
    sums = jnp.convolve(season, jnp.ones(4), "valid")
    numpyro.factor("sums", dist.Normal(0.0, scale("drift")).log_prob(sums).sum())
    observe(season + jnp.convolve(weights, scale("sd") * normal("shocks", N))[:N])


GAUSSIAN = [
    slopes_as_a_matrix,
    centred_slopes,
    crossed_design_matrices,
    nested_with_missing_rows,
    random_walk,
    uneven_cumsum,
    decay_with_a_tied_time,
    trend_by_two_cumsums,
    centred_autoregression,
    second_order_autoregression,
    trend_and_season,
    state_space,
    shifts_added_by_index,
    intrinsic_map,
    centred_map_and_walk,
    effects_that_sum_to_zero,
    map_as_a_quadratic_form,
    map_as_a_precision_matrix,
    season_and_moving_average_by_convolution,
]


def effects():
    return scale("sd") * normal("z", N) + normal("a")


def squared_effects():
    sample("y", dist.Normal(effects() ** 2, 0.3), obs=4 + Y / 10)


def heavy_tailed_noise():
    """One group's two rows lie far apart."""
    sample("y", dist.Cauchy(effects(), 0.3), obs=np.stack([Y, Y + 3 * (np.arange(N) == 5)]))


def products_of_effects():
    sample("y", dist.Bernoulli(logits=normal("ability", N) * normal("slope", 20)[:, None]), obs=X[:20, None] < Y)


def nonlinear_path():
    step = scale("step")
    observe(jax.lax.scan(lambda last, z: (3 * jnp.sin(last) + step * z,) * 2, 0.0, normal("z", N))[1])


def loop_in_a_loop():
    sd = scale("sd")
    path = jax.lax.scan(lambda state, z: (jnp.cumsum(state) + sd * z,) * 2, jnp.zeros(2), normal("z", N, 2))[1]
    observe(path[:, 1])


def shocks_used_twice():
    phi, z = sample("phi", dist.Uniform(-1, 1)), normal("z", N)
    observe(
        jax.lax.scan(lambda last, z: (phi * last + z,) * 2, 0.0, z)[1] + jax.lax.cumsum(scale("sd") * z, reverse=True)
    )


def loop_without_a_gradient():
    observe(
        jax.lax.while_loop(
            lambda state: state[0] < 3, lambda state: (state[0] + 1, jnp.tanh(state[1])), (0, effects())
        )[1]
    )


def sorted_effects():
    sample("y", dist.Normal(jnp.sort(effects()), 0.3), obs=np.sort(Y))


def contaminated_slope():
    """Half of the rows want a steep positive slope, and half a negative one."""
    logits = normal("slope", sd=10.0) * np.tile([1.0, -1.0], N // 2) + scale("sd") * normal("z", N) / 10
    sample("y", dist.Bernoulli(probs=0.3 + 0.69 * jax.nn.sigmoid(logits - 4)), obs=np.ones((3, N)))


TRAPS = [
    squared_effects,
    heavy_tailed_noise,
    products_of_effects,
    nonlinear_path,
    sorted_effects,
    contaminated_slope,
    loop_in_a_loop,
    shocks_used_twice,
    loop_without_a_gradient,
]
