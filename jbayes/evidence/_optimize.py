"""``jb.evidence.optimize``."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax

from jbayes._numerics import variates
from jbayes._numerics.inputs import as_count, warn
from jbayes._numerics.lapack import unblocked
from jbayes._numerics.optimize import LBFGS, as_optimizer, minimize
from jbayes._numerics.pieces import map_pieces
from jbayes._numerics.precision import entry_point, float_dtype, tracing
from jbayes._numerics.records import record, static
from jbayes._numerics.special import LOG_2PI
from jbayes.errors import ConvergenceWarning, DataError, FitWarning, ModelError
from jbayes.evidence._compute import MOST_LAPLACE, evidence_of, labelled, require_target
from jbayes.evidence._estimate import Estimate
from jbayes.evidence._from_draws import climb_by_draws
from jbayes.evidence._modes import candidates, climb, smoothness_fault
from jbayes.evidence._reduced import Reduced, reduce
from jbayes.models import Target, _evaluate, _unconstrained
from jbayes.models._program import suggest
from jbayes.models._starts import dispersed_starts
from jbayes.planner._graph import graph_of
from jbayes.results import Evidence

if TYPE_CHECKING:
    from jaxtyping import Array, Float

_MAX_STEPS, _RESTARTS = 5000, 4
# An optimum is reached when a Newton step would gain less than this, and is flat if an sd there is above that.
_LAST_GAIN, _FLAT = 1e-7, 30.0
_SCAN = np.arange(-70.0, 71.0, 2.0)
_KINKED = (dist.Laplace, dist.AsymmetricLaplace)


@record
class Optimum(Evidence):
    """The evidence at the hyperparameters that maximise it.

    ``curvature`` is minus the Hessian of the log evidence in the unconstrained ``values``, flattened parents first.
    ``optima`` lists the distinct optima that the starts led to, best first, as pairs of values and log evidence.
    ``gradients`` says what was followed: the ``"exact"`` evidence, its ``"laplace"`` approximation, or ``"draws"``.
    """

    values: dict[str, Any] = dataclasses.field(kw_only=True)
    curvature: Float[Array, "size size"] = dataclasses.field(kw_only=True)
    optima: tuple[tuple[dict[str, Any], Any], ...] = dataclasses.field(kw_only=True)
    converged: bool = static(kw_only=True)
    gradients: str = static(kw_only=True)

    def _rows(self) -> list[tuple[str, Any]]:
        values = [(name, np.array2string(np.asarray(v), precision=5, threshold=6)) for name, v in self.values.items()]
        return [*values, *super()._rows(), ("converged", self.converged), ("distinct optima", len(self.optima))]

    __repr__ = Evidence.__repr__


@entry_point
def optimize(
    key: Array,
    target: Target,
    over: str | Sequence[str],
    *,
    optimizer: Any = None,
    hyperprior: bool = False,
    num_starts: int = 8,
    gradients: Literal["laplace", "draws"] | None = None,
) -> Optimum:
    """Empirical Bayes: the values of the variables ``over`` that maximise the evidence, with the rest integrated out.

    The rest is integrated exactly where that can be proved, and otherwise by a differentiable Laplace approximation.
    Where that is poor, at a kink or for discrete variables, the gradients come from posterior draws.

    Args:
        key: A JAX random key.
        target: The priors of the variables ``over`` give their supports and the starts. ``jb.flat`` will do.
        over: Their names.
        optimizer: Any optax optimiser. By default L-BFGS.
        hyperprior: Whether to maximise the evidence times their prior density. ``log_evidence`` never includes that.
        num_starts: How many dispersed starts to climb from. Gradients from draws use one.
        gradients: ``"laplace"`` or ``"draws"``, to choose between those two.

    >>> model = jb.Model(
    ...     sd=jb.flat(support=dist.constraints.positive),
    ...     mean=lambda sd: dist.Normal(0.0, sd),
    ...     y=lambda mean: dist.Normal(mean, 3.0),
    ... )
    >>> result = jb.evidence.optimize(jax.random.key(0), model.condition(y=5.0), over=["sd"])
    >>> round(float(result.values["sd"]), 4), result.method, result.converged
    (4.0, 'exact', True)
    """
    require_target(target, "evidence.optimize")
    if tracing():
        raise ModelError("evidence.optimize cannot be traced. Call it outside jit, vmap and grad.")
    if gradients not in (None, "laplace", "draws"):
        raise DataError(f"gradients must be 'laplace' or 'draws', not {gradients!r:.60}.")
    optimizer, count = as_optimizer(optimizer) or LBFGS, as_count("num_starts", num_starts, 1)
    target, names = _freed(target, [over] if isinstance(over, str) else list(over))
    keys = list(variates.split(variates.as_key(key), 4))
    drawn, finite = jax.device_get(dispersed_starts(keys[0], target, max(count, 16)))
    if not finite.any():
        raise ModelError("No start with a finite density was found. Check the data and the model's parameters.")
    drawn = {name: value[np.resize(np.flatnonzero(finite), len(finite))] for name, value in drawn.items()}
    space = _evaluate.observe(target, {name: drawn[name][0] for name in target.latent if name not in names})
    starts = space.unconstrained.to_vector({name: drawn[name] for name in names})
    reduced = reduce(target, {name: drawn[name][0] for name in names}, () if hyperprior else names)
    gradients = _choose(reduced, gradients)

    if gradients == "draws":
        position, curvature, reasons = climb_by_draws(keys[1], reduced, space, np.median(starts, axis=0), optimizer)
        positions, heights = position[None], np.zeros(1)
    else:
        inner = np.asarray(candidates(keys[1], reduced))[0] if reduced.size else np.zeros(0, float_dtype())
        positions, heights, curvature, reasons = _climb_all(
            _Objective(reduced, space, inner), starts[:count], optimizer
        )
    optima = [space.unconstrained.to_values(position) for position in positions]
    if gradients == "draws":
        evidence = evidence_of(keys[2], target, optima[0], names)
        heights += evidence.log_evidence
    else:
        heights -= [_log_prior(space, values) if hyperprior else 0 for values in optima]
        se = np.float64(0 if gradients == "exact" else np.nan)
        unscored = dataclasses.replace(reduced, dropped=reduced.dropped | {*names})
        evidence = labelled(unscored, Estimate(heights[0], se, gradients))
    if reasons or evidence.reasons:
        warn(" ".join(["The optimum is not reliable.", *reasons, *evidence.reasons]), ConvergenceWarning)
    else:
        _warn_if_flat(space, curvature)
    fields: Any = vars(evidence) | {"optimized": names, "reasons": (*reasons, *evidence.reasons)}
    found = tuple(zip(optima, heights, strict=True))
    return Optimum(
        **fields, values=optima[0], curvature=curvature, optima=found, converged=not reasons, gradients=gradients
    )


def _freed(target: Target, over: list[str]) -> tuple[Target, tuple[str, ...]]:
    """The target with these variables latent, and their names parents first. One that was fixed starts about there."""
    if not over:
        raise DataError("over names no variable. For the evidence alone, use jb.evidence.compute.")
    for name in over:
        variable = target.variables.get(name) if isinstance(name, str) else None
        if variable is None or variable.role not in ("latent", "fixed"):
            raise ModelError(
                f"over names {name!r}, which is no parameter of the model. {suggest(str(name), target.latent)} "
                "To optimise an input, make it a variable with a jb.flat prior."
            )
        if variable.unconstrained_size is None:
            raise ModelError(f"{name} has no gradient to follow. Condition on each of its values, and compare them.")
    fixed = {name: (target.data[name] * 1.0, np.full((), 0.5)) for name in over if name in target.data}
    data = {name: value for name, value in target.data.items() if name not in fixed}
    target = dataclasses.replace(target, data=data, starts=target.starts | fixed)
    graph = graph_of(target)
    for name in over:
        if others := sorted(graph.terms[name].parents - {*over}):
            raise ModelError(f"The prior of {name} depends on {others[0]}. Add that to over, or condition on it.")
    return target, tuple(name for name in target.latent if name in over)


def _choose(reduced: Reduced, asked: str | None) -> Any:
    if not reduced.size and not reduced.discrete:
        return "exact"
    fault = smoothness_fault(reduced) or (reduced.size > MOST_LAPLACE and f"{reduced.size:,} dimensions are left")
    if asked == "laplace" and fault:
        raise ModelError(f"The Laplace approximation cannot be used: {fault}. Use gradients='draws'.")
    terms = [term for term in reduced.graph.touching(reduced.continuous) if term.kind in _KINKED]
    kinked = any(not term.nodes or term.nodes["residual"].depends & {*reduced.continuous} for term in terms)
    return asked or ("draws" if fault or kinked else "laplace")


def _log_prior(space: Target, values: dict[str, Any]) -> Any:
    terms = _evaluate.run_at(space, jax.tree.map(jnp.asarray, values)).log_probs
    return sum(np.sum(terms[name]) for name in values)


@record
class _Objective:
    """The log evidence as a function of the unconstrained hyperparameters. Modes are sought from ``inner``."""

    reduced: Reduced
    space: Target
    inner: Any

    def __call__(self, position: Array) -> Array:
        reduced = dataclasses.replace(self.reduced, held=_unconstrained.to_values(self.space, position))
        if not reduced.size:
            return reduced.log_density(self.inner, {})
        fixed = lax.stop_gradient(reduced)
        mode = climb(lambda vector: fixed.log_density(vector, {}), self.inner)

        def white(offset: Array) -> Array:
            return reduced.log_density(mode.position + mode.root @ offset, {})

        # One Newton step from the mode stays there, and has the mode's derivative.
        offset = jax.grad(white)(jnp.zeros(reduced.size))
        log_det = jnp.linalg.slogdet(-jax.hessian(white)(offset))[1] - 2 * jnp.linalg.slogdet(mode.root)[1]
        return jnp.where(mode.found, white(offset) + (reduced.size * LOG_2PI - log_det) / 2, jnp.nan)


@functools.cache
def _ascent(optimizer: Any) -> Any:
    def one(frame: tuple[Array, Array], objective: _Objective) -> Array:
        start, root = frame
        tolerance = jnp.finfo(start.dtype).eps ** 0.4
        white = minimize(lambda u: -objective(start + root @ u), 0 * start, optimizer, tolerance, _MAX_STEPS)[0]
        return start + root @ white

    return jax.jit(jax.vmap(one, (0, None)))


@jax.jit
@unblocked
def _slope(objective: _Objective, position: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(objective)(position)


def _inspect(objective: _Objective, position: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, Any]:
    """The value, the curvature, a root of its absolute inverse, and what a Newton step would gain.

    The curvature comes from differences of the gradient, first over a guessed step and then over a part of an sd.
    """
    value, gradient = jax.device_get(_slope(objective, position))
    widest = 1 + np.abs(position)
    units = widest
    for share in (1e-6, 1e-4):
        steps = np.diag(share * units)
        rises = [np.subtract(*(_slope(objective, position + side * step)[1] for side in (-1, 1))) for step in steps]
        curvature = np.array(rises) / (2 * share * units[:, None])
        with np.errstate(all="ignore"):
            units = np.fmin(np.abs(np.diagonal(curvature)) ** -0.5, 100 * widest)
    curvature = (curvature + curvature.T) / 2
    if not np.isfinite(value + curvature.sum()):
        return -np.inf, curvature, np.eye(len(position)), np.inf
    bends, axes = np.linalg.eigh(curvature * units * units[:, None])
    root = units[:, None] * axes / np.sqrt(np.maximum(np.abs(bends), 1e-4))
    return value, curvature, root, np.sum((gradient @ root) ** 2) / 2 if bends[0] > -1e-3 else np.inf


def _off_plateau(objective: _Objective, position: np.ndarray) -> np.ndarray:
    """A scale that starts many powers of ten too small has no gradient. So each flat coordinate is scanned."""
    height, curvature = _inspect(objective, position)[:2]
    for step in np.eye(len(position), dtype=position.dtype)[np.abs(np.diagonal(curvature)) < _FLAT**-2]:
        trials = position + _SCAN[:, None].astype(position.dtype) * step
        heights = np.nan_to_num([_slope(objective, trial)[0] for trial in trials], nan=-np.inf, posinf=-np.inf)
        if heights.max() > height + 1e-3:
            position, height = trials[heights.argmax()], heights.max()
    return position


def _climb_all(objective: _Objective, starts: Any, optimizer: Any) -> tuple[Any, Any, Any, tuple[str, ...]]:
    """The distinct optima, their heights, the curvature at the best, and what is wrong.

    Starts that stop short go on in coordinates whitened by the curvature there, so units do not hold them back.
    """
    positions, roots = starts, np.stack([np.eye(starts.shape[1])] * len(starts))
    size = objective.reduced.item_bytes * (1 + objective.reduced.size)
    for _ in range(_RESTARTS):
        positions = map_pieces(_ascent(optimizer), [(positions, roots)], objective, item_bytes=size)
        positions = np.array([_off_plateau(objective, position) for position in positions])
        heights, curvatures, roots, gains = map(
            np.array, zip(*(_inspect(objective, p) for p in positions), strict=True)
        )
        reached = gains < _LAST_GAIN + 100 * np.finfo(positions.dtype).eps * np.abs(heights)
        if np.all(reached | (heights == -np.inf)):
            break
    if not np.isfinite(heights).any():
        raise ModelError(
            "The evidence is not finite at any start. Give each variable that the data leave undetermined a proper "
            "prior, or try gradients='draws'."
        )
    order = np.argsort(-heights - 1e-5 * reached)
    kept = [order[0]]
    for index in (index for index in order[1:] if reached[index]):
        gaps = [(heights[k] - heights[index], positions[index] - positions[k], curvatures[k]) for k in kept]
        if all(drop > 1e-4 or gap @ curvature @ gap > 1 for drop, gap, curvature in gaps):
            kept.append(index)
    reasons = () if reached[order[0]] else ("The optimiser did not converge. The evidence may grow without bound.",)
    return positions[kept], heights[kept], curvatures[order[0]], reasons


def _warn_if_flat(space: Target, curvature: np.ndarray) -> None:
    """A constrained variable whose unconstrained value runs off lies at the edge of its support."""
    variables = space.variables
    owners = [name for name in space.latent for _ in range(variables[name].unconstrained_size or 0)]
    bounded = (name for name, bend in zip(owners, np.diagonal(curvature), strict=True) if bend < _FLAT**-2)
    if names := dict.fromkeys(name for name in bounded if variables[name].support is not dist.constraints.real):
        warn(
            f"The evidence is flat in {', '.join(names)} at the optimum, which lies at the edge of the support or is "
            "not identified. The value stands for that limit.",
            FitWarning,
        )
