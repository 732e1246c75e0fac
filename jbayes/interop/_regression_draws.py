"""A linear regression's result as a ``Posterior``, so that it has the summary, effects and export of any other fit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jbayes.diagnostics import Convergence
from jbayes.interop._encoding import Encoding
from jbayes.interop._multilevel.effects import Coefficients
from jbayes.interop._multilevel.families import Likelihood
from jbayes.interop._multilevel.posterior import Posterior
from jbayes.regression import scale_of

# An exact posterior's independent draws are laid out as chains, which is what diagnostics take.
_CHAINS, _DRAWS = 4, 1000


def posterior_of(result: Any, encoding: Encoding, source: Any, to_columns: Callable[[Any], Any]) -> Posterior:
    """``to_columns`` maps the weights of an exact ``result``, along a first axis, to coefficients."""
    likelihood, chains, superchains = Likelihood("gaussian", "identity"), _CHAINS, None
    if hasattr(result, "sample"):
        draws = result.sample(jax.random.key(0) if source is None else source.key, _CHAINS * _DRAWS)
        coef, sigma = to_columns(draws["coef"].T).T, np.broadcast_to(draws.get("beta", result.beta), len(draws["coef"]))
        intercept, sigma = draws.get("intercept"), scale_of("gaussian", sigma)
    elif source is not None:
        likelihood, superchains = source.likelihood, source.superchains
        draws = source.regression.restated_draws(source.sampled)
        chains, sigma = len(draws["beta"]), scale_of(likelihood.noise, draws["beta"].ravel())
        coef, intercept = draws["coef"].reshape(len(sigma), len(encoding.names)), draws.get("intercept")
    else:
        # A file has only the draws that predictions mix, in no order.
        likelihood, chains = Likelihood("gaussian", "identity", "student_t", float(result._dof)), 1
        intercept, coef, sigma = result._members[:, 0], result._members[:, 1:], result._noise_scale
    effect = Coefficients(encoding, None if intercept is None else intercept.reshape(-1, 1), coef[:, None])
    verdict = Convergence(bool(result.converged))
    return Posterior(encoding.formula, likelihood, (), None, (effect,), {"sigma": sigma}, chains, superchains, verdict)
