"""Parameters of a basis, set by the gradient of the evidence together with α and β."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from jbayes._linalg.ridge import terms_by_qr
from jbayes._linalg.rows import center_rows
from jbayes.basis import Basis
from jbayes.errors import DataError
from jbayes.models import suggest
from jbayes.regression import _evidence
from jbayes.regression._relevance import Groups, find_peak, group_means
from jbayes.regression._spectrum import Design, scaled_rows, target_rows

if TYPE_CHECKING:
    from jaxtyping import Array

# The evidence has many peaks in these, so each is first scanned: up to this factor either way, at so many points.
_SCANS = {"width": (8.0, 33), "period": (1.5, 1025)}
# The scale of the prior on any other change, whose unit is a width for a centre, and otherwise this part of the value.
_WIDTH, _RELATIVE_STEP = 2.0, 0.3
# A bump that hides between two rows shows them only its tail, which standardising blows up, and its peak with it. So a
# column may fade to this fraction of its first height. Beyond that it costs this many nats for each squared log.
_FAINTEST, _FADING_COST = 0.2, 20.0


def _names(basis: Basis) -> list[str | None]:
    """For each leaf, the name by which it can be tuned."""

    def name(last: Any) -> str | None:
        if isinstance(last, jax.tree_util.DictKey):
            return str(last.key)
        return last.name if getattr(last, "name", None) in (*_SCANS, "centers") else None

    return [name(path[-1]) for path, _ in jax.tree.leaves_with_path(basis)]


def as_tuned(tune: str | Sequence[str], basis: Basis | None) -> tuple[str, ...]:
    names = (tune,) if isinstance(tune, str) else tuple(tune)
    known = [] if basis is None else list(dict.fromkeys(filter(None, _names(basis))))
    for name in names:
        if name not in known:
            raise DataError(f"tune names {name!r}, which is no parameter of the basis. {suggest(str(name), known)}")
    return names


class Changes:
    """Changes to the named parameters of a basis, by the index of their leaf.

    They have no units: they are in the log of a width or period, in widths for a centre, or else relative.
    """

    def __init__(self, basis: Basis, names: tuple[str, ...]) -> None:
        (self._leaves, self._structure), self._labels = jax.tree.flatten(basis), _names(basis)
        self.chosen = {index: label for index, label in enumerate(self._labels) if label in names}
        self.none = {index: jnp.zeros_like(self._leaves[index]) for index in self.chosen}
        self.unravel = ravel_pytree(self.none)[1]

    def _moved(self, index: int, change: Array) -> Array:
        leaf = self._leaves[index]
        if self.chosen[index] in _SCANS:
            return leaf * jnp.exp(change)
        if self.chosen[index] == "centers" and self._labels[index + 1 : index + 2] == ["width"]:
            return leaf + change * self._leaves[index + 1]
        return leaf + _RELATIVE_STEP * change * jnp.where(leaf == 0, 1, jnp.abs(leaf))

    def basis_at(self, changes: dict[int, Array]) -> Basis:
        leaves = [self._moved(k, changes[k]) if k in changes else leaf for k, leaf in enumerate(self._leaves)]
        return jax.tree.unflatten(self._structure, leaves)

    def prior_widths(self) -> Array:
        """The scale of each change's prior, in the order of ``unravel``: half the reach of its scan, if it has one."""
        widths = {k: math.log(_SCANS[name][0]) / 2 if name in _SCANS else _WIDTH for k, name in self.chosen.items()}
        return ravel_pytree({k: zeros + widths[k] for k, zeros in self.none.items()})[0]


def tune_basis(
    basis: Basis,
    x: Array,
    y: Array,
    weights: Any,
    alpha: Any,
    beta: Any,
    names: tuple[str, ...],
    groups: Groups | None,
    intercept: bool,
    standardize: bool,
    optimizer: Any,
) -> tuple[Basis, Array, Array]:
    """The basis at the peak of the evidence, the changes that lead there, and whether it was reached."""
    own = Changes(basis, names)
    chosen, basis_at = own.chosen, own.basis_at
    targets, blank = target_rows(y, weights, intercept), jnp.zeros(0)
    design = Design(center_rows(y[:, None], weights).weight, blank, blank, blank, blank, intercept)

    def rows_at(changes: dict[int, Array]) -> Array:
        return scaled_rows(center_rows(basis_at(changes)._evaluate(x), weights), intercept, standardize)[0]

    changes = dict(own.none)
    squares = jnp.sum(rows_at(changes) ** 2, axis=0)
    groups = groups or (0,) * len(squares)
    size = group_means(groups, squares)
    first = 10 * design.weight / jnp.where(size > 0, size, 1)

    def log_heights(changes: dict[int, Array]) -> Array:
        columns = jnp.abs(basis_at(changes)._evaluate(x))
        seen = columns if weights is None else jnp.where(weights[:, None] > 0, columns, 0)
        return jnp.log(seen.max(0) + jnp.finfo(columns.dtype).tiny ** 0.5)

    least = log_heights(changes) + math.log(_FAINTEST)
    may_hide = standardize and not {"centers", "width"}.isdisjoint(names)

    def log_evidence(changes: dict[int, Array], logs: Array) -> Array:
        ratios = first * jnp.exp(logs) if alpha is None or beta is None else jnp.full_like(logs, beta / alpha)
        terms = terms_by_qr(rows_at(changes), targets, ratios[np.array(groups)])
        found = _evidence.log_evidence(design, terms, _evidence.noise_precision(design, terms, ratios[0], alpha, beta))
        faded = jnp.maximum(least - log_heights(changes), 0) if may_hide else jnp.zeros(())
        return found - _FADING_COST * jnp.sum(faded**2)

    logs = jnp.zeros_like(first)
    for index in (index for index, label in chosen.items() if label in _SCANS):
        reach, count = _SCANS[str(chosen[index])]
        grid = math.log(reach) * jnp.linspace(-1, 1, count)
        heights = lax.map(lambda change, k=index: log_evidence(changes | {k: changes[k] + change}, logs), grid)
        changes[index] += grid[jnp.argmax(jnp.where(jnp.isnan(heights), -jnp.inf, heights))]
    start, unravel = ravel_pytree((changes, logs))
    # A period is known far better than the rest, so each coordinate is measured in its own sds.
    slope = jax.grad(lambda point: log_evidence(*unravel(point)))
    diagonal = lax.map(lambda step: step @ (slope(start + 1e-5 * step) - slope(start)) / 1e-5, jnp.eye(len(start)))
    unit = lax.rsqrt(jnp.fmax(jnp.abs(diagonal), 1))
    peak, converged = find_peak(lambda u: log_evidence(*unravel(start + unit * u)), 0 * start, optimizer, design.dof)
    changes = unravel(start + unit * peak)[0]
    return basis_at(changes), ravel_pytree(changes)[0], converged
