"""The entries of one fit's report, as plain data. A whole table and each group of one get theirs in the same way."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import softmax

from jbayes import diagnostics
from jbayes.errors import ConvergenceWarning, JbayesWarning
from jbayes.interop.formula import Design, Designs, Regression, Settings
from jbayes.regression import sampled, scale_of
from jbayes.validation import Crosscheck

# A note that starts so makes the result untrustworthy, for the exit status and in a saved fit.
DISTRUST = "Do not trust"
# The standard error of an estimated log evidence, which then moves a probability by half a percent at most.
EVIDENCE_TOLERANCE = 0.02
# NUTS checks the first group, and some others at even steps.
_CHECKED_GROUPS = 4
# The library's own warning names arguments that the command does not have.
NOISELESS = (
    DISTRUST + " {!r}: it can fit the response exactly or nearly so. The noise is not identified, and its evidence is "
    "unreliable."
)


@dataclasses.dataclass(frozen=True)
class Options:
    """``step`` is told what is about to be done."""

    noise: Any
    prior: Any
    by: str | None
    seed: int
    crosscheck: bool
    step: Callable[[str], None]
    priors: str | None = None
    family: str = "gaussian"
    link: str | None = None

    @property
    def exact(self) -> bool:
        return self.noise == self.prior == "gaussian"

    @property
    def model(self) -> dict[str, Any]:
        return {"noise": self.noise, "prior": self.prior}

    @property
    def settings(self) -> Settings:
        key, model = jax.random.key(self.seed), self.model
        return Settings(self.family, self.link, self.priors, self.by, key=key, progress=False, **model)

    def checked(self, count: int) -> set[int]:
        """Which of so many groups NUTS checks."""
        return set(np.linspace(0, count - 1, _CHECKED_GROUPS * self.crosscheck).astype(int).tolist())

    def regression(self, data: Designs, design: Design, rows: Any = slice(None)) -> Regression:
        return Regression(design, data.y[rows], data.intercept, self.noise, self.prior, self.priors, rows)


class Fitted(NamedTuple):
    """The best regression for a table or a group, its result, and the entries of its report."""

    model: Regression
    result: Any
    entries: dict[str, Any]


@contextlib.contextmanager
def noting(notes: list[str], prefix: str = "") -> Iterator[None]:
    with warnings.catch_warnings(record=True, action="always", category=JbayesWarning) as caught:
        yield
    notes += dict.fromkeys(as_note(warning, prefix) for warning in caught or ())


def as_note(warning: warnings.WarningMessage, prefix: str = "") -> str:
    return f"{DISTRUST} this result. " * issubclass(warning.category, ConvergenceWarning) + f"{prefix}{warning.message}"


def doubts(entries: dict[str, Any]) -> list[str]:
    """Why one fit's result cannot be trusted, if it cannot. An inconclusive cross-check is no reason."""
    found = ["the chains have not converged"] * (not entries["convergence"]["converged"])
    found += ["NUTS disagrees"] * bool(entries["crosscheck"] and entries["crosscheck"]["verdict"] == "disagrees")
    return found + ["a note says why"] * any(note.startswith(DISTRUST) for note in entries["notes"])


def ranked(designs: list[Design], optimized: Any, integrated: Any, errors: Any) -> tuple[list[dict[str, Any]], int]:
    """The entries, best first, and the best one's index. All formulas are equally likely beforehand."""
    evidences = np.asarray(integrated, float)
    order, probabilities = np.argsort(-evidences, kind="stable"), softmax(evidences) if len(designs) > 1 else [1]
    entries = [
        {
            "formula": designs[k].formula,
            "columns": len(designs[k].names),
            "optimized_log_evidence": float(optimized[k]),
            "integrated_log_evidence": float(evidences[k]),
            "se": float(errors[k]),
            "probability": float(probabilities[k]),
        }
        for k in order
    ]
    return entries, int(order[0])


class Run(NamedTuple):
    """Draws of a regression's target, and how they were made."""

    draws: Mapping[str, Any]
    verdict: diagnostics.Convergence
    method: str
    superchains: Any = None


def fitted(
    model: Regression, exact: Any, ranking: Any, run: Run, check_key: Any, options: Options, notes: list[str]
) -> Fitted:
    """The result is the ``exact`` fit, or else one made of the draws. With a ``check_key``, NUTS checks them."""
    design, compared = model.design, None
    with noting(notes):
        draws, verdict = model.restated_draws(run.draws), model.restated_reasons(run.verdict)
        posterior = _posterior(draws, design, options.noise, run)
        if check_key is not None:
            options.step("Running NUTS")
            compared = comparison(model.crosscheck(check_key, run.draws), design.names)
    convergence = {"converged": bool(verdict), "reasons": [_named(reason, design.names) for reason in verdict.reasons]}
    entries = dict(ranking=ranking, posterior=posterior, convergence=convergence, crosscheck=compared, notes=notes)
    return Fitted(model, exact if options.exact else sampled(draws, bool(verdict), options.noise, None), entries)


def _named(text: str, names: Sequence[str]) -> str:
    """``text`` with each coefficient's name in place of its index."""
    return re.sub(r"\bcoef\[(\d+)\]", lambda found: names[int(found[1])], text) if names else text


def _posterior(draws: Mapping[str, Any], design: Design, noise: str, run: Run) -> dict[str, Any]:
    arrays = {name: draws[name] for name in ("intercept", "coef") if name in draws and draws[name].size}
    scale = scale_of(noise, draws["beta"])
    table = diagnostics.summary({**arrays, "noise_sd": scale}, run.superchains).to_dict("index")
    return {
        "formula": design.formula,
        "method": run.method,
        "num_chains": scale.shape[0],
        "num_draws": scale.shape[1],
        "intercept": table.get("intercept"),
        "coefficients": [{"name": name, **table[f"coef[{k}]"]} for k, name in enumerate(design.names)],
        "parameters": [],
        "noise_sd": table["noise_sd"],
    }


def comparison(result: Crosscheck, names: Sequence[str] = ()) -> dict[str, Any]:
    rows = result.table.to_dict("index")
    return {
        "verdict": result.verdict,
        "reasons": [_named(reason, names) for reason in result.reasons],
        "threshold": result.threshold,
        "divergences": int(result.divergences),
        "parameters": [{"name": _named(name, names), "variable": name, **row} for name, row in rows.items()],
    }
