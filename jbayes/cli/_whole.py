"""Fitting all the rows of a table together."""

from __future__ import annotations

import warnings
from typing import Any

import jax
import numpy as np

from jbayes import evidence, regression
from jbayes.cli import _parts
from jbayes.cli._parts import Fitted, Options, noting
from jbayes.errors import JbayesWarning, ModelCheckWarning
from jbayes.interop._designs import Designs
from jbayes.regression._sampled import sampled
from jbayes.validation import crosscheck

# A design of up to this many numbers takes longer to compile for than to fit.
_SMALL_DESIGN = 1_000_000


def fit_whole(data: Designs, options: Options, keeps_result: bool) -> Fitted:
    notes, key = list(data.notes), jax.random.key(options.seed)
    (sample_key, check_key), settings = jax.random.split(key), {"intercept": data.intercept, **options.model}
    options.step(f"Weighing {len(data.designs)} formula(s)")
    ranking, best = _rank_exactly(data, notes) if options.exact else _rank_by_estimates(key, data, settings, notes)
    design, compared = data.designs[best], None
    options.step(f"Sampling {design.formula}")
    with noting(notes):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The chains have not converged")
            draws = regression.sample(sample_key, design.x, data.y, progress=False, **settings)
        if draws.interrupted:
            raise KeyboardInterrupt
        posterior = _parts.posterior(draws, design, options.noise, "Gibbs" if options.exact else "MCMC")
        if options.crosscheck:
            options.step("Running NUTS")
            compared = _parts.comparison(crosscheck(check_key, draws.target, draws), design)
    result: Any = None
    if keeps_result and options.exact:
        # The ranking has noted whatever this would warn of.
        with noting([]):
            result = regression.integrate(design.x, data.y, intercept=data.intercept)
    elif keeps_result:
        result = sampled(draws, draws.converged, options.noise, None)
    verdict = _parts.convergence(draws.convergence, design)
    entries = dict(ranking=ranking, posterior=posterior, convergence=verdict, crosscheck=compared, notes=notes)
    return Fitted(design, result, entries)


def _rank_exactly(data: Designs, notes: list[str]) -> tuple[list[dict[str, Any]], int]:
    """With α and β integrated out by quadrature."""
    evidences, doubts = list[Any](), list[tuple[int, str, Any]]()
    for k, (design, x) in enumerate(zip(data.designs, of_one_width([d.x for d in data.designs]), strict=True)):
        with warnings.catch_warnings(record=True, action="always", category=JbayesWarning) as caught:
            warnings.filterwarnings("ignore", "The noise is not identified")
            with warnings.catch_warnings(action="ignore", category=ModelCheckWarning):
                optimized = regression.fit(x, data.y, intercept=data.intercept)
            integrated = regression.integrate(x, data.y, intercept=data.intercept)
        doubts += ((k, f"For {design.formula!r}: {found.message}", found.category) for found in caught or ())
        if not (optimized.noise_identified and integrated.noise_identified):
            notes.append(_parts.NOISELESS.format(design.formula))
        evidences.append((optimized.log_evidence, integrated.log_evidence, 0))
    ranking, best = _parts.ranked(data.designs, *np.transpose(evidences))
    # A formula that loses is expected to leave a pattern in its residuals.
    notes += dict.fromkeys(note for k, note, kind in doubts if k == best or kind is not ModelCheckWarning)
    return ranking, best


def _rank_by_estimates(key: Any, data: Designs, settings: Any, notes: list[str]) -> tuple[list[dict[str, Any]], int]:
    """A lone formula needs no evidence, which is costly here."""
    found = np.full((3, len(data.designs)), np.nan)
    for k, design in enumerate(data.designs if len(data.designs) > 1 else ()):
        with noting(notes, f"For {design.formula!r}: "):
            target = regression.target(design.x, data.y, **settings)
            estimate = evidence.compute(jax.random.fold_in(key, 2 + k), target, tolerance=0.02)
        found[1:, k] = estimate.log_evidence, estimate.se
    return _parts.ranked(data.designs, *found)


def of_one_width(designs: list[np.ndarray]) -> list[np.ndarray]:
    """Columns of zeros change neither evidence, and let small designs share one set of compiled programs."""
    widest = max((x.shape[1] for x in designs if x.size <= _SMALL_DESIGN), default=0)
    return [np.pad(x, [(0, 0), (0, max(widest - x.shape[1], 0))]) for x in designs]
