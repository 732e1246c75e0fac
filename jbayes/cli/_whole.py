"""Fitting all the rows of a table together."""

from __future__ import annotations

import warnings
from typing import Any

import jax
import numpy as np

from jbayes import evidence, regression
from jbayes.cli import _entries
from jbayes.cli._entries import EVIDENCE_TOLERANCE, Fitted, Options, Run, noting
from jbayes.errors import JbayesWarning, ModelCheckWarning
from jbayes.interop.formula import Designs, Regression

# A design of up to this many numbers takes longer to compile for than to fit.
_SMALL_DESIGN = 1_000_000


def fit_whole(data: Designs, options: Options, keeps_result: bool) -> Fitted:
    notes, key = list(data.notes), jax.random.key(options.seed)
    sample_key, check_key = jax.random.split(key)
    models = [options.regression(data, design) for design in data.designs]
    options.step(f"Weighing {len(data.designs)} formula(s)")
    ranking, best = _rank_exactly(models, notes) if options.exact else _rank_by_estimates(key, models, notes)
    model, exact = models[best], None
    options.step(f"Sampling {model.design.formula}")
    with noting(notes):
        warnings.filterwarnings("ignore", "The chains have not converged")
        draws = model.sample(sample_key, progress=False)
    if draws.interrupted:
        raise KeyboardInterrupt
    if keeps_result and options.exact:
        # The ranking has noted whatever this would warn of.
        with noting([]):
            exact = model.integrate()
    run = Run(draws, draws.convergence, "Gibbs" if options.exact else "MCMC", draws.superchains)
    return _entries.fitted(model, exact, ranking, run, check_key if options.crosscheck else None, options, notes)


def _rank_exactly(models: list[Regression], notes: list[str]) -> tuple[list[dict[str, Any]], int]:
    """With α and β integrated out by quadrature."""
    evidences, doubts = list[Any](), list[tuple[int, str, Any]]()
    for k, (model, x) in enumerate(zip(models, _of_one_width([model.columns for model in models]), strict=True)):
        with warnings.catch_warnings(record=True, action="always", category=JbayesWarning) as caught:
            warnings.filterwarnings("ignore", "The noise is not identified")
            with warnings.catch_warnings(action="ignore", category=ModelCheckWarning):
                optimized = regression.fit(x, model.response, **model.options)
            integrated = regression.integrate(x, model.response, **model.options)
        text = model.design.formula
        doubts += ((k, _entries.as_note(found, f"For {text!r}: "), found.category) for found in caught or ())
        if not (optimized.noise_identified and integrated.noise_identified):
            notes.append(_entries.NOISELESS.format(text))
        evidences.append((optimized.log_evidence, integrated.log_evidence, 0))
    ranking, best = _entries.ranked([model.design for model in models], *np.transpose(evidences))
    # A formula that loses is expected to leave a pattern in its residuals.
    notes += dict.fromkeys(note for k, note, kind in doubts if k == best or kind is not ModelCheckWarning)
    return ranking, best


def _rank_by_estimates(key: Any, models: list[Regression], notes: list[str]) -> tuple[list[dict[str, Any]], int]:
    """A lone formula needs no evidence, which is costly here."""
    found = np.full((3, len(models)), np.nan)
    for k, model in enumerate(models if len(models) > 1 else ()):
        with noting(notes, f"For {model.design.formula!r}: "):
            estimate = evidence.compute(jax.random.fold_in(key, 2 + k), model.target(), tolerance=EVIDENCE_TOLERANCE)
        found[1:, k] = estimate.log_evidence, estimate.se
    return _entries.ranked([model.design for model in models], *found)


def _of_one_width(designs: list[np.ndarray]) -> list[np.ndarray]:
    """Columns of zeros change neither evidence, and let small designs share one set of compiled programs."""
    widest = max((x.shape[1] for x in designs if x.size <= _SMALL_DESIGN), default=0)
    return [np.pad(x, [(0, 0), (0, max(widest - x.shape[1], 0))]) for x in designs]
