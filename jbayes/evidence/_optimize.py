"""``jb.evidence.optimize``."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jbayes._core import variates
from jbayes._core.inputs import as_count, warn
from jbayes._core.precision import entry_point, tracing
from jbayes._core.records import record, static
from jbayes._solve.optimize import LBFGS, as_optimizer
from jbayes.errors import ConvergenceWarning, DataError, FitWarning, ModelError
from jbayes.evidence._ascent import FLAT, num_candidates
from jbayes.evidence._batch import for_each, gathered, stacked
from jbayes.evidence._compute import evidence_of
from jbayes.evidence._modes import MODEST
from jbayes.evidence._reduced import labelled, reduce
from jbayes.evidence._search import search
from jbayes.models import Batch, Target, dispersed_starts, evaluate, member_of, suggest, without_leaves
from jbayes.planner import graph_of, require_target
from jbayes.results import Evidence

if TYPE_CHECKING:
    from jaxtyping import Array, Float


@record
class Optimum(Evidence):
    """The evidence at the hyperparameters that maximise it.

    ``curvature`` is minus the Hessian of the log evidence in the unconstrained ``values``, flattened parents first.
    ``optima`` lists the distinct optima that the starts led to, best first, as pairs of values and log evidence.
    ``gradients`` says what led to the optimum: the ``"exact"`` evidence, its ``"laplace"`` approximation, the
    ``"quadrature"`` or ``"importance"`` sampling that corrected that, or posterior ``"draws"``.
    For a batch, the values, the curvature, ``optima`` and ``converged`` have an entry for each data set.
    """

    values: dict[str, Any] = dataclasses.field(kw_only=True)
    curvature: Float[Array, "size size"] = dataclasses.field(kw_only=True)
    optima: tuple[Any, ...] = dataclasses.field(kw_only=True)
    converged: Any = dataclasses.field(kw_only=True)
    gradients: str = static(kw_only=True)

    def _rows(self) -> list[tuple[str, Any]]:
        values = [(name, np.array2string(np.asarray(v), precision=5, threshold=6)) for name, v in self.values.items()]
        return [*values, *super()._rows(), ("converged", self.converged), ("distinct optima", len(self.optima))]

    __repr__ = Evidence.__repr__


@entry_point
def optimize(
    key: Array,
    target: Target | Batch,
    over: str | Sequence[str],
    *,
    optimizer: Any = None,
    hyperprior: bool = False,
    num_starts: int = 8,
    gradients: Literal["laplace", "draws"] | None = None,
    distributed: bool = True,
) -> Optimum:
    """Empirical Bayes: the values of the variables ``over`` that maximise the evidence, with the rest integrated out.

    The rest is integrated exactly where that can be proved. Otherwise Laplace's approximation finds the way, and
    quadrature or importance sampling corrects it. Where neither serves, the gradients come from posterior draws.

    Quadrature serves a few dimensions, or any number of groups of up to 3 that are independent given a few more.
    Importance sampling serves more, and groups that share up to 100, as crossed effects do. Draws serve Laplace priors
    or noise, discrete variables, and whatever fails its checks; the evidence at the end then comes from
    :func:`compute`. With over 40 dimensions in groups, or with a solver, Newton's method starts without the
    approximation, unless there is an ``optimizer``. The approximation alone takes up to 500 dimensions. An optimum at
    the edge of a support, such as a scale of 0, gets a warning.

    Args:
        key: A JAX random key.
        target: The priors of the variables ``over`` give their supports and the starts. ``jb.flat`` will do. Each
            data set of a batch gets its own optimum.
        over: Their names.
        optimizer: Any optax optimiser. By default L-BFGS.
        hyperprior: Whether to maximise the evidence times their prior density. ``log_evidence`` never includes that.
        num_starts: How many starts to search from. Gradients from draws use one.
        gradients: ``"laplace"`` for that approximation unchecked, or ``"draws"`` to go straight to those.
        distributed: Whether processes that ``jax.distributed`` has joined share the data sets of a batch.

    >>> model = jb.Model(
    ...     sd=jb.flat(support=dist.constraints.positive),
    ...     mean=lambda sd: dist.Normal(0.0, sd),
    ...     y=lambda mean: dist.Normal(mean, 3.0),
    ... )
    >>> result = jb.evidence.optimize(jax.random.key(0), model.condition(y=5.0), over=["sd"])
    >>> round(float(result.values["sd"]), 4), result.method, result.converged
    (4.0, 'exact', True)
    """
    require_target(member_of(target), "evidence.optimize")
    if tracing():
        raise ModelError("evidence.optimize cannot be traced. Call it outside jit, vmap and grad.")
    if gradients not in (None, "laplace", "draws"):
        raise DataError(f"gradients must be 'laplace' or 'draws', not {gradients!r:.60}.")
    optimizer, count = as_optimizer(optimizer) or LBFGS, as_count("num_starts", num_starts, 1)
    key, names = variates.as_key(key), [over] if isinstance(over, str) else list(over)
    options = names, optimizer, hyperprior, count, gradients
    if not isinstance(target, Batch):
        fields = _optimum(key, target, *options)
        if fields["reasons"]:
            warn(" ".join(["The optimum is not reliable.", *fields["reasons"]]), ConvergenceWarning)
        _warn_if_flat(fields.pop("flat"), "")
        return Optimum(**fields)

    _freed(member_of(target), names)
    results, size = for_each(key, target, distributed, lambda key, _, own: _optimum(key, own, *options)), len(target)
    fields = stacked(size, results, lambda own: {name: own[name] for name in ("values", "curvature", "converged")})
    fields |= gathered(target, results, "optimum")
    flat = np.array([bool(index in results and results[index]["flat"]) for index in range(size)])
    _warn_if_flat([name for own in results.values() for name in own["flat"]], f" for {target._describe(flat)}")
    optima = tuple(results[index]["optima"] if index in results else () for index in range(size))
    return Optimum(**fields, optima=optima, gradients=results[min(results)]["gradients"])


def _optimum(
    key: Array, target: Target, over: list[str], optimizer: Any, hyperprior: bool, count: int, gradients: Any
) -> dict[str, Any]:
    """The fields of an ``Optimum``, and under ``"flat"`` the variables in which a reliable one is flat."""
    (target, names), keys = _freed(target, over), list(variates.split(key, 3))
    target, leaves = without_leaves(target, names)
    # Only the shapes of the held values matter until a start is known.
    blanks = {name: np.zeros(target.variables[name].shape) for name in names}
    reduced = reduce(target, blanks, () if hyperprior else names)
    # Wide starts are of use only where the evidence is cheap enough to screen them by.
    wide = reduced.size <= MODEST
    drawn, finite = jax.device_get(dispersed_starts(keys[0], target, num_candidates(reduced, count), wide))
    if not finite.any():
        raise ModelError("No start with a finite density was found. Check the data and the model's parameters.")
    drawn = {name: value[np.resize(np.flatnonzero(finite), len(finite))] for name, value in drawn.items()}
    space = evaluate.observe(target, {name: drawn[name][0] for name in target.latent if name not in names})
    points: Any = space.unconstrained.to_vector({name: drawn[name] for name in names})
    center: Any = np.median(points, axis=0)
    reduced = dataclasses.replace(reduced, held=space.unconstrained.to_values(center))

    found = search(keys[1], reduced, space, points, count, optimizer, gradients)
    optima = [space.unconstrained.to_values(position) for position in found.positions]
    if found.gradients == "draws":
        evidence = evidence_of(keys[2], target, optima[0], names)
        heights = np.array([evidence.log_evidence])
    else:
        heights = found.heights - [_log_prior(space, values) if hyperprior else 0 for values in optima]
        unscored = dataclasses.replace(reduced, dropped=reduced.dropped | {*names})
        evidence = labelled(unscored, found.estimate._replace(log_evidence=heights[0], reasons=()))
    reasons = (*found.estimate.reasons, *evidence.reasons)
    return vars(evidence) | {
        "integrated": (*evidence.integrated, *leaves),
        "optimized": names,
        "reasons": reasons,
        "values": optima[0],
        "curvature": found.curvature,
        "optima": tuple(zip(optima, heights, strict=True)),
        "converged": not reasons,
        "gradients": found.gradients,
        "flat": [] if reasons else _flat_in(space, found.curvature),
    }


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


def _log_prior(space: Target, values: dict[str, Any]) -> Any:
    terms = evaluate.run_at(space, jax.tree.map(jnp.asarray, values)).log_probs
    return sum(np.sum(terms[name]) for name in values)


def _flat_in(space: Target, curvature: np.ndarray) -> list[str]:
    """A constrained variable whose unconstrained value runs off lies at the edge of its support."""
    variables = space.variables
    owners = [name for name in space.latent for _ in range(variables[name].unconstrained_size or 0)]
    bounded = (name for name, entry in zip(owners, np.diagonal(curvature), strict=True) if entry < FLAT**-2)
    return [name for name in bounded if variables[name].support is not dist.constraints.real]


def _warn_if_flat(names: list[str], where: str) -> None:
    if names:
        warn(
            f"The evidence is flat in {', '.join(dict.fromkeys(names))} at the optimum{where}, which lies at the edge "
            "of the support or is not identified. The value stands for that limit.",
            FitWarning,
        )
