"""Fitting and ranking formulas that have a family, group effects, splines or latent series."""

from __future__ import annotations

import math
import warnings
from typing import Any

import jax

from jbayes.cli._entries import Options, comparison, noting
from jbayes.errors import DataError, FitWarning, ModelError
from jbayes.interop import FormulaFit, GroupFits
from jbayes.interop.formula import compare_fits, fit_model


def fit_and_rank(specifications: list[Any], options: Options) -> tuple[dict[Any, tuple[FormulaFit, Any]], list[str]]:
    """The best fit and its report's entries, for each label of ``--by`` or for None; and the notes on the table."""
    texts, fits, notes = [own.text for own in specifications], list[dict[Any, FormulaFit]](), list[str]()
    if len(set(texts)) < len(texts):
        raise ModelError(f"{max(texts, key=texts.count)!r} is given twice, and would count twice. Give it once.")
    for specification in specifications:
        options.step(f"Sampling {specification.text}")
        # Each fit's verdict, and each subset that is left out, has its own place in the report.
        with noting(notes):
            warnings.filterwarnings("ignore", "The (chains have|fit has) not converged")
            warnings.filterwarnings("ignore", ".* is left out", FitWarning)
            found = fit_model(specification, None, options.settings)
        if isinstance(found, FormulaFit) and found.draws.interrupted:
            raise KeyboardInterrupt
        notes += found.notes if isinstance(found, GroupFits) else ()
        fits.append(found.fits if isinstance(found, GroupFits) else {None: found})
    if not (labels := [label for label in fits[0] if all(label in own for own in fits)]):
        raise DataError(f"No group can be fitted by all the formulas. {notes[0]}")
    checked = options.checked(len(labels))
    rivals = ({text: own[label] for text, own in zip(texts, fits, strict=True)} for label in labels)
    best = (_best(own, options, number if number in checked else None) for number, own in enumerate(rivals))
    return dict(zip(labels, best, strict=True)), list(dict.fromkeys(notes))


def _best(fits: dict[str, FormulaFit], options: Options, check: int | None) -> tuple[FormulaFit, dict[str, Any]]:
    """NUTS checks it if there is a number for that ``check``."""
    notes, compared = list(dict.fromkeys(note for fit in fits.values() for note in fit.notes)), None
    with noting(notes):
        ranking = _ranking(fits, options)
        fit = fits[ranking[0]["formula"]]
        posterior = _posterior(fit)
        if check is not None:
            options.step("Running NUTS")
            key = jax.random.fold_in(jax.random.split(jax.random.key(options.seed))[1], check)
            compared = comparison(fit._source.crosscheck(key))
    convergence = {"converged": fit.converged, "reasons": list(fit.result.convergence.reasons)}
    return fit, dict(ranking=ranking, posterior=posterior, convergence=convergence, crosscheck=compared, notes=notes)


def _ranking(fits: dict[str, FormulaFit], options: Options) -> list[dict[str, Any]]:
    """A lone formula needs no evidence, which is costly here."""
    rows = {text: {"probability": 1.0} for text in fits}
    if len(fits) > 1:
        options.step(f"Weighing {len(fits)} formulas")
        rows = compare_fits(fits).summary().to_dict("index")
    return [
        {
            "formula": text,
            "columns": len(fits[text].coef),
            "optimized_log_evidence": math.nan,
            "integrated_log_evidence": row.get("log_evidence", math.nan),
            **{
                name: row.get(name, math.nan) for name in ("se", "probability", "log_bayes_factor", "halved", "doubled")
            },
        }
        for text, row in rows.items()
    ]


def _posterior(fit: FormulaFit) -> dict[str, Any]:
    table, chains = fit.summary().to_dict("index"), fit.result.num_chains
    coefficients = [{"name": name, **table.pop(name)} for name in fit.coef.index]
    intercept, sigma = table.pop("intercept", None), table.pop("sigma", None)
    return {
        "formula": fit.formula,
        "method": "MCMC",
        "num_chains": chains,
        "num_draws": fit.result.num_draws // chains,
        "intercept": intercept,
        "coefficients": coefficients,
        "parameters": [{"name": name, **row} for name, row in table.items()],
        "noise_sd": sigma,
    }
