"""The evidence as the best fit times an Occam factor."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._backend import map_problems
from jbayes._core.precision import entry_point
from jbayes._core.records import format_table, record
from jbayes._core.slopes import with_slope
from jbayes._core.special import LOG_2PI
from jbayes.regression._fit import Fit
from jbayes.regression._insight import _fitted
from jbayes.regression._posterior import Conditional
from jbayes.regression._spectrum import Design

if TYPE_CHECKING:
    from jaxtyping import Array, Float

_NOISELESS = "beta is infinite: the fit is exact and the posterior has no width, so the parts have no finite sum."


@record
class EvidenceParts:
    """``best_fit + log_occam_factor = log_evidence``.

    ``intercept_term`` is the part of ``log_occam_factor`` that comes from the intercept's flat prior. It depends on
    the units of y and can be positive. The rest is never positive.
    """

    best_fit: Float[Array, "*batch"]
    log_occam_factor: Float[Array, "*batch"]
    intercept_term: Float[Array, "*batch"]
    log_evidence: Float[Array, "*batch"]

    def __repr__(self) -> str:
        if not isinstance(self.best_fit, np.floating):
            return f"EvidenceParts(batch={np.shape(self.best_fit)})"
        rows = [("best_fit", self.best_fit), ("log_occam_factor", self.log_occam_factor)]
        rows += [("  of which intercept_term", self.intercept_term)] * bool(self.intercept_term)
        table = format_table(["part", "nats"], [*rows, ("log_evidence", self.log_evidence)])
        return f"{table}\n\n{_NOISELESS}" if np.isinf(self.best_fit) else table


@entry_point
def evidence_parts(fit: Fit) -> EvidenceParts:
    """Split the log evidence into the log likelihood at the posterior mean m, and the log Occam factor.

    The Occam factor is p(m) |2πS|^½, the prior's density at m times the posterior's volume. Its log is
    -α‖m‖²/2 - ½ Σₖ log(1 + βλₖ/α), and an intercept adds ½ log(2π/(Nβ)). Where β = ∞ the parts are +∞ and -∞.

    Nothing is charged for having optimised α and β. To rank models, use :func:`integrate`.

    >>> fit = jb.regression.fit([-1, 0, 1], [-1, 0, 2], alpha=1.0, beta=1.0, intercept=False, standardize=False)
    >>> jb.regression.evidence_parts(fit)
    part                 nats
    best_fit          -3.2568
    log_occam_factor  -1.0493
    log_evidence      -4.3061
    """
    fit, _ = _fitted.as_fit(fit)
    batch = np.shape(fit.log_evidence)
    return map_problems(_parts, **fit._arguments, coef=(fit.coef, batch), log_evidence=(fit.log_evidence, batch))


def _log_narrowing(design: Design, given: Conditional) -> Array:
    """log |I + (β/α)ΦᵀΦ|, which is twice the log of the prior's volume over the posterior's."""
    eigenvalues, penalty = lax.stop_gradient((design.eigenvalues, _fitted.shrinkage_penalty(given)))
    value = jnp.log1p(jnp.where(eigenvalues == 0, 0, eigenvalues / penalty)).sum()
    if design.has_complement:
        return value
    # In a fit that is being differentiated, the rotation is a square root of that matrix's inverse.
    return with_slope(value, -2 * jnp.linalg.slogdet(design.rotation)[1])


def _parts(posterior: Any, design: Design, coef: Array, log_evidence: Array) -> EvidenceParts:
    given = posterior.given
    penalty = jnp.sum((coef * jnp.where(jnp.isinf(design.scale), 0, design.scale)) ** 2) / jnp.where(
        given.prior_variance == 0, 1, given.prior_variance
    )
    width = LOG_2PI + jnp.log(given.noise_variance / design.weight) if design.intercept else jnp.zeros_like(penalty)
    occam = (width - penalty - _log_narrowing(design, given)) / 2
    return EvidenceParts(
        jnp.where(given.noise_variance == 0, jnp.inf, log_evidence - occam), occam, width / 2, log_evidence
    )
