"""The covariance, the bands and the draws of a fit that learned hyperparameters. Each is computed when asked for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jbayes._backend import map_problems
from jbayes._core import variates
from jbayes._core.lazy import in_scope, remembered
from jbayes._core.records import record
from jbayes._linalg import Dense
from jbayes._linalg.rows import safe_sqrt
from jbayes.regression._chain import Chained, Hyperparameters, Tuned
from jbayes.regression._posterior import noise_across, to_caller_units
from jbayes.regression._quadrature import NODES
from jbayes.regression._result import LinearResult
from jbayes.regression._spectrum import Design
from jbayes.regression._spread import Spread, draw_curves

if TYPE_CHECKING:
    from jaxtyping import Array, Float


@record
class Bands:
    """One problem's posterior and estimate. ``explored`` is what its chain gave, if it needs one."""

    posterior: Any
    explored: tuple[Spread, Hyperparameters] | None
    coef: Float[Array, " m"]
    intercept: Float[Array, ""]

    def _spread(self, design: Design) -> Spread:
        return self.posterior.spread(design) if self.explored is None else self.explored[0]

    def covariance(self, design: Design) -> Float[Array, "m m"]:
        spread = self._spread(design)
        rotation, scale = spread.design.rotation, spread.design.scale
        matrix = rotation @ spread.matrix[1:, 1:] @ rotation.T + spread.complement.matrix()
        return jnp.where(spread.dof <= 2, jnp.inf, matrix / scale[:, None] / scale / (1 - 2 / spread.dof))

    def scales(self, design: Design, x: Array, center: Array) -> tuple[Array, Array, Array]:
        """The scale of the curve about ``center`` at each row, that of the noise, and the degrees of freedom."""
        spread = self._spread(design)
        if isinstance(self.posterior, Tuned):
            squares = self.posterior.curve(design, self.explored, x, center, False)
        else:
            scaled = spread.design.scaled(x)
            rotated = jnp.pad(scaled @ spread.design.rotation, [(0, 0), (1, 0)], constant_values=1)
            along = jnp.maximum(jnp.sum(rotated @ spread.matrix * rotated, axis=1), 0)
            squares = along + spread.complement.variances_of(scaled)
        return safe_sqrt(squares)[:, None], safe_sqrt(spread.noise)[None, None], spread.dof[None, None]

    def draw(self, design: Design, key: Array, index: Array, num_draws: int) -> dict[str, Array]:
        spread, keys = self._spread(design), variates.split(variates.fold_in(key, index), 3)
        own, size, sds = spread.design, len(spread.matrix), safe_sqrt(jnp.diagonal(spread.matrix))
        units = jnp.where(sds > 0, sds, 1)
        # A diagonal just over 1 lets the correlations be factorised where an entry is certain, or two move as one.
        diagonal = 1 + 16 * size * jnp.finfo(sds.dtype).eps
        correlation = Dense.of(jnp.where(jnp.eye(size, dtype=bool), diagonal, spread.matrix / units[:, None] / units))
        errors = variates.normal(keys[0], (num_draws, size)) @ correlation.root * sds
        weights = errors[:, 1:] @ own.rotation.T + spread.complement.sample(noise_across(keys[1], own, num_draws))
        factors = variates.student_stretch(keys[2], spread.dof, (num_draws, 1))
        coef, intercept = to_caller_units(own, factors[:, 0] * errors[:, 0], factors * weights)
        return {"coef": self.coef + coef, **({"intercept": self.intercept + intercept} if own.intercept else {})}

    def tuned_curves(self, design: Design, key: Array, index: Array, x: Array, center: Array, num_draws: int) -> Array:
        matrix = self.posterior.curve(design, self.explored, x, center, True)
        return center + draw_curves(variates.fold_in(key, index), matrix, self._spread(design).dof, num_draws)


def ask(fit: LinearResult, method: str, *options: Any, size: int, **arguments: Any) -> Any:
    """``bands.method(design, *arguments, *options)`` for each problem. A chain is run only once for a fit."""
    batch, columns, explored = np.shape(fit.log_evidence), fit.coef.shape[-1], None
    posterior, coef, intercept = in_scope((fit._posterior, fit.coef, fit.intercept))
    work = 64 * (columns + 1) * (NODES + fit._design.eigenvalues.shape[-1])
    if isinstance(posterior, Tuned):
        work += 64 * columns * posterior.y.shape[-1]
    if isinstance(posterior, Chained):

        def run() -> tuple[Spread, Hyperparameters]:
            given = {**fit._arguments, "coef": (fit.coef, batch)}
            own: Any = {name: (in_scope(tree), shape) for name, (tree, shape) in given.items()}
            return map_problems(Chained.explore, item_bytes=work, **own)

        explored = in_scope(remembered(fit, "_explored", run))
    bands, design = Bands(posterior, explored, coef, intercept), in_scope(fit._design)
    arguments = {"fit": (bands, batch), "design": (design, np.shape(design.weight)), **arguments}
    return map_problems(getattr(Bands, method), *options, item_bytes=work + size, **arguments)
