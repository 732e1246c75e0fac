"""``jb.regression.compare_bases``."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._core.inputs import require_finite
from jbayes._core.memory import require_memory
from jbayes._core.precision import entry_point, to_numpy, tracing
from jbayes.basis import Basis, learned_from
from jbayes.errors import DataError
from jbayes.evidence import Comparison, compare
from jbayes.regression._fit import fit_reduced
from jbayes.regression._integrate import integrate_reduced
from jbayes.regression._problem import as_problem
from jbayes.regression._reduce import reduce
from jbayes.regression._result import LinearResult
from jbayes.regression._spectrum import Design

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike


@entry_point
def compare_bases(
    x: ArrayLike,
    y: ArrayLike,
    bases: Mapping[Any, Basis],
    *,
    priors: Mapping[Any, float] | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    alpha_prior: Any = None,
    beta_prior: Any = None,
    intercept: bool = True,
    standardize: bool = True,
    weights: ArrayLike | None = None,
) -> Comparison:
    """Fit each of a family of bases and compare them, as one batch, so that compiling does not grow with their number.

    α and β are integrated out, as by :func:`integrate`, unless both are given. ``priors`` are the models', as for
    ``jb.evidence.compare``.

    >>> x = np.linspace(-1, 1, 30)
    >>> y = x**3 + np.random.default_rng(0).normal(0, 0.02, 30)
    >>> jb.regression.compare_bases(x, y, {degree: jb.basis.polynomial(degree) for degree in range(8)}).best
    3
    """
    problem, given = as_problem(x, y, weights, None), (alpha, beta) != (None, None)
    if not isinstance(bases, Mapping) or not bases or not all(isinstance(basis, Basis) for basis in bases.values()):
        raise DataError("bases must be a dict of bases by name, such as {3: jb.basis.polynomial(3)}.")
    if problem.batch or tracing() or any(basis.batch_shape for basis in bases.values()):
        raise DataError("compare_bases takes one data set, outside jit. For a batch, use jb.evidence.compare.")
    if given and (alpha is None or beta is None or alpha_prior is not None or beta_prior is not None):
        raise DataError("Give both alpha and beta and no priors on them, or neither.")
    require_finite("x", problem.design)
    require_finite("y", problem.y)
    sizes = [basis.size(problem.num_inputs) for basis in bases.values()]
    require_memory(8 * len(sizes) * len(problem.y) * max(sizes), "The designs", "Compare fewer bases at a time.")
    repeats = np.ones(len(problem.y)) if problem.weights is None else problem.weights
    keyed = [basis._keyed(problem.num_inputs) for basis in bases.values()]
    learned, designs = to_numpy(_expand(keyed, problem.design, repeats))
    data = reduce(dataclasses.replace(problem, design=designs), intercept, standardize)
    fits = to_numpy(fit_reduced(data, alpha, beta) if given else integrate_reduced(data, alpha_prior, beta_prior))
    results = {name: _single(fits, k, learned[k], sizes[k]) for k, name in enumerate(bases)}
    comparison = compare(results, priors)
    best = list(bases).index(comparison.best)
    results[comparison.best]._check_residuals(dataclasses.replace(problem, design=designs[best, :, : sizes[best]]))
    return comparison


@jax.jit
def _expand(bases: list[Basis], x: Array, weights: Array) -> tuple[list[Basis], Array]:
    """Columns of zeros change no evidence, and give the designs one width."""
    learned = [learned_from(basis, x, weights) for basis in bases]
    designs = [basis._evaluate(x) for basis in learned]
    width = max(design.shape[1] for design in designs)
    return learned, jnp.stack([jnp.pad(design, [(0, 0), (0, width - design.shape[1])]) for design in designs])


def _single(fits: LinearResult, index: int, basis: Basis, size: int) -> LinearResult:
    """One fit of the batch without its padding, which lies in the directions about which the data say nothing."""
    one = jax.tree.map(lambda leaf: leaf[index], dataclasses.replace(fits, _data=None))
    design, real = one._design, one._design.eigenvalues > 0
    offset, scale, rotation = design.offset[:size], design.scale[:size], design.rotation[:size, real]
    design = Design(design.weight, offset, scale, rotation, design.eigenvalues[real], design.intercept)
    posterior = jax.tree.map(lambda leaf: leaf[real] if leaf.ndim else leaf, one._posterior)
    data = jax.tree.map(lambda leaf: leaf[index], fits._data)
    return dataclasses.replace(one, coef=one.coef[:size], _design=design, _posterior=posterior, basis=basis, _data=data)
