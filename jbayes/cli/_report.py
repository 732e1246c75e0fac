"""The work of ``jbayes fit``. Its result is plain data, from which both the tables and the JSON are made."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from scipy.special import softmax

from jbayes import diagnostics, regression
from jbayes.errors import JbayesWarning, ModelCheckWarning
from jbayes.interop._designs import Design, Designs, build_designs
from jbayes.interop._tables import Table
from jbayes.sampling import Draws
from jbayes.validation import Crosscheck, crosscheck

# It changes only if a field is removed or changes its meaning.
_SCHEMA = 1
# A design of up to this many numbers takes longer to compile for than to fit.
_SMALL_DESIGN = 1_000_000
# The library's own warning names arguments that the command does not have.
_NOISELESS = (
    "it can fit the response exactly or nearly so. The noise is not identified, and its evidence is unreliable."
)


def fit_report(file: str, table: Table, formulas: Sequence[str], seed: int, check: bool) -> dict[str, Any]:
    """Rank the formulas and sample the best, in the layout of ``--json``."""
    data = build_designs(table, formulas)
    notes = list(data.notes)
    ranking, best = _rank(data, notes)
    sample_key, check_key = jax.random.split(jax.random.key(seed))
    with _noting(notes):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The chains have not converged")
            draws = regression.sample(sample_key, best.x, data.y, intercept=data.intercept)
        posterior = _posterior(draws, best)
        comparison = _comparison(crosscheck(check_key, draws.target, draws), best) if check else None
    reasons = [_named(reason, best) for reason in draws.convergence.reasons]
    fit = {
        "group": None,
        "rows": _rows(table, data),
        "ranking": ranking,
        "posterior": posterior,
        "convergence": {"converged": bool(draws.converged), "reasons": reasons},
        "crosscheck": comparison,
        "notes": notes,
    }
    return {"schema": _SCHEMA, "file": file, "response": data.response, "seed": seed, "fits": [fit]}


@contextlib.contextmanager
def _noting(notes: list[str], prefix: str = "") -> Iterator[None]:
    with warnings.catch_warnings(record=True, action="always", category=JbayesWarning) as caught:
        yield
    notes += dict.fromkeys(f"{prefix}{warning.message}" for warning in caught or ())


def _rows(table: Table, data: Designs) -> dict[str, Any]:
    reasons = [
        {"reason": reason, "count": len(rows), "positions": table.positions[rows].tolist()}
        for reason, rows in data.dropped.items()
    ]
    used = len(data.y)
    return {"read": len(table), "used": used, "dropped": len(table) - used, "unit": table.unit, "reasons": reasons}


def _rank(data: Designs, notes: list[str]) -> tuple[list[dict[str, Any]], Design]:
    """p(formula | y) ∝ p(y | formula), with α and β integrated out and all formulas equally likely beforehand."""
    entries: list[dict[str, Any]] = []
    doubts: list[list[str]] = [[] for _ in data.designs]
    for design, x, own in zip(data.designs, _of_one_width([d.x for d in data.designs]), doubts, strict=True):
        with _noting(own, f"For {design.formula!r}: "):
            warnings.filterwarnings("ignore", "The noise is not identified")
            warnings.filterwarnings("ignore", category=ModelCheckWarning)
            optimized = regression.fit(x, data.y, intercept=data.intercept)
            warnings.filterwarnings("always", category=ModelCheckWarning)
            integrated = regression.integrate(x, data.y, intercept=data.intercept)
        if not (optimized.noise_identified and integrated.noise_identified):
            notes.append(f"Do not trust {design.formula!r}: {_NOISELESS}")
        entries.append(
            {
                "formula": design.formula,
                "columns": len(design.names),
                "optimized_log_evidence": float(optimized.log_evidence),
                "integrated_log_evidence": float(integrated.log_evidence),
            }
        )
    evidences = np.array([entry["integrated_log_evidence"] for entry in entries])
    order, probabilities = np.argsort(-evidences, kind="stable"), softmax(evidences)
    # A formula that loses is expected to leave a pattern in its residuals.
    notes += (note for k, own in enumerate(doubts) for note in own if k == order[0] or "residuals" not in note)
    return [{**entries[k], "probability": float(probabilities[k])} for k in order], data.designs[order[0]]


def _of_one_width(designs: list[np.ndarray]) -> list[np.ndarray]:
    """Columns of zeros change neither evidence, and let small designs share one set of compiled programs."""
    widest = max((x.shape[1] for x in designs if x.size <= _SMALL_DESIGN), default=0)
    return [np.pad(x, [(0, 0), (0, max(widest - x.shape[1], 0))]) for x in designs]


def _named(text: str, design: Design) -> str:
    """``text`` with each coefficient's name in place of its index."""
    return re.sub(r"\bcoef\[(\d+)\]", lambda found: design.names[int(found[1])], text)


def _posterior(draws: Draws, design: Design) -> dict[str, Any]:
    arrays = {name: draws[name] for name in ("intercept", "coef") if name in draws and draws[name].size}
    table = diagnostics.summary({**arrays, "noise_sd": draws["beta"] ** -0.5}, draws.superchains).to_dict("index")
    num_chains, num_draws = draws["beta"].shape
    return {
        "formula": design.formula,
        "num_chains": num_chains,
        "num_draws": num_draws,
        "intercept": table.get("intercept"),
        "coefficients": [{"name": name, **table[f"coef[{k}]"]} for k, name in enumerate(design.names)],
        "noise_sd": table["noise_sd"],
    }


def _comparison(result: Crosscheck, design: Design) -> dict[str, Any]:
    rows = result.table.to_dict("index")
    return {
        "verdict": result.verdict,
        "reasons": [_named(reason, design) for reason in result.reasons],
        "threshold": result.threshold,
        "divergences": int(result.divergences),
        "parameters": [{"name": _named(name, design), "variable": name, **row} for name, row in rows.items()],
    }
