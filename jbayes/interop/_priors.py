"""A formula's priors as plain data in the user's units, which print, pickle and save."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpyro.distributions as dist

from jbayes._core.inputs import as_float, require_finite
from jbayes._core.records import format_table
from jbayes.errors import DataError
from jbayes.models import suggest
from jbayes.regression import FAMILIES, Marginal

INDEPENDENT = "independent"
_EXAMPLE = "Write it as in priors={'x': dist.Normal(0, 1)}."


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Priors(Mapping[str, Marginal]):
    """The prior of each parameter on its own, in the data's units, under its name in the summary.

    Each has a ``family`` and ``parameters``. ``given`` names those that were set, and ``note`` says how the others
    depend on each other. Passed as ``priors=``, it sets the same priors again, and leaves the rest to the same default.

    **A linear regression** has a flat intercept. The prior of ``sigma`` is proper, but flat in its logarithm over any
    realistic range.

    - Plain columns are numbers, categories, their functions and interactions, and ``poly``. Their p coefficients are
      jointly Cauchy with the scale matrix var(y) (XᵀX/n)⁻¹/p, for centred columns X, so all shrink by one factor that
      the data choose. Zellner and Siow (1980) have the noise variance in place of var(y)/p, under which the curve as a
      whole varies about as much as y.
    - The functions of a basis, ``bs``, ``cr`` or ``cc`` are each scaled to sd 1 and get independent weights, as in
      ``jb.regression.integrate``. What they multiply, as in ``bspline(x, 6) * site``, is treated as plain columns are.
    - With both kinds, each has half of the curve's prior variance, and the data learn one scale for both.
    - Where columns are combinations of each other, the evidence is that of the formula without the spare ones. What the
      data cannot tell apart keeps a wide prior, which does depend on the coding, and the fit's ``notes`` say so.
    - ``ard=True`` and a sparse ``prior`` are meant to prune single effects. They put one weight on each number and each
      level, the baseline included, and an interaction or a power counts only for what its simpler terms do not explain.
      So they too depend on no origin or baseline. The same weights serve where there are enough plain columns to fit
      any response. Under ``ard``, ``result.coef`` and ``result.alpha`` are of these weights, while ``coef`` is
      always of the columns.
    - ``priors="independent"`` treats every column as a basis function. That can predict better from very many
      correlated columns, but it depends on origin and baseline, and can erase an interaction.

    **Any other formula** has priors with one scale, u. Under the identity link it is the sd of the response, under the
    logit 2.5, and under the probit and cloglog 1.5. Under the log it is 1, or for counts and ``gamma`` the sd of the
    response's logarithm if that is more.

    - The intercept, where every column is at its mean, is normal about the link of the mean response, with sd 2u.
    - Coefficients are N(0, u² (XᵀX/n)⁻¹), so one sd of a column has an effect of about u. Those of a basis are normal
      with a scale ``sd(coefficients)`` that is HalfNormal(u).
    - Correlated group effects have uniform correlations, and HalfNormal(u) sds for the intercept and for centred,
      scaled slopes. Uncorrelated ones have HalfNormal(u / the column's root mean square).
    - ``sd(s(x))`` is HalfCauchy(u). ``sd(rw(t))`` and ``sd(ar(t))`` are HalfNormal(u), and ``rho(ar(t))`` is
      Uniform(-1, 1).
    - ``sigma`` is HalfNormal(the response's sd), ``shape`` and ``precision`` are LogNormal(2, 2.5), and
      ``zero_inflation`` is Beta(1, 1).
    - The m ``cutpoint gaps`` are exponential with mean 2u/√m, and the intercept is minus the cutpoints' mean.
    """

    _marginals: dict[str, Marginal]
    given: tuple[str, ...]
    note: str
    _independent: bool

    def __getitem__(self, name: str) -> Marginal:
        return self._marginals[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._marginals)

    def __len__(self) -> int:
        return len(self._marginals)

    def __repr__(self) -> str:
        rows = [(name, prior, "set" if name in self.given else "default") for name, prior in self.items()]
        return "\n".join(filter(None, [format_table(["term", "prior", "source"], rows, limit=40), self.note]))


@dataclasses.dataclass(frozen=True)
class Request:
    """What ``priors=`` asks for. ``coef`` is keyed by the design's column."""

    coef: dict[int, Marginal] = dataclasses.field(default_factory=dict)
    intercept: Marginal | None = None
    sigma: Marginal | None = None
    independent: bool = False

    @property
    def sets_any(self) -> bool:
        return bool(self.coef or self.intercept or self.sigma)


def read_request(priors: Any, names: Sequence[str], terms: Mapping[str, list[int]], intercept: bool) -> Request:
    """``terms`` has the columns of each term. A coefficient's own name counts before that of its term."""
    chosen = chosen_priors(priors)
    columns = {**terms, **{name: [k] for k, name in enumerate(names)}}
    spellings, others = {spelling(name): name for name in columns}, ["intercept"] * intercept + ["sigma"]
    coef, special = dict[int, Marginal](), dict[str, Marginal]()
    found = {name: name if name in columns else spellings.get(spelling(str(name))) for name in chosen}
    for name in sorted(chosen, key=lambda name: found[name] in names):
        if (own := found[name]) is not None:
            coef |= zip(columns[own], marginals_of(name, chosen[name], len(columns[own])), strict=True)
        elif str(name).lower() in others:
            (special[name.lower()],) = marginals_of(name, chosen[name], 1)
        else:
            hint = suggest(str(name), [*columns, *others])
            raise DataError(f"priors names {name!r}, which is no term or coefficient of the formula. {hint}")
    if "sigma" in special and not special["sigma"].is_positive:
        raise DataError(f"The prior of sigma is {special['sigma']}, but sigma is positive. Try dist.HalfNormal.")
    return Request(coef, special.get("intercept"), special.get("sigma"), is_independent(priors))


def is_independent(priors: Any) -> bool:
    return priors._independent if isinstance(priors, Priors) else isinstance(priors, str) and priors == INDEPENDENT


def chosen_priors(priors: Any) -> Mapping[str, Any]:
    """The distributions that ``priors=`` sets, by name."""
    if isinstance(priors, Priors):
        return {name: priors[name] for name in priors.given}
    if priors is None or is_independent(priors):
        return {}
    if not isinstance(priors, Mapping):
        raise DataError(f"priors must be a dict of distributions or {INDEPENDENT!r}, not {priors!r:.60}. {_EXAMPLE}")
    return priors


def rescaled(prior: Marginal, factor: float) -> Marginal:
    """So many times as wide: about its centre, or about 0 if it is positive. A Beta has no scale."""
    family, own = prior.family, dict(prior.parameters)
    if family == "LogNormal":
        own["loc"] += math.log(factor)
    elif family == "Uniform":
        center = 0 if prior.is_positive else (own["low"] + own["high"]) / 2
        own = {end: center + factor * (value - center) for end, value in own.items()}
    elif "rate" in own:
        own["rate"] *= factor if family == "InverseGamma" else 1 / factor
    elif "scale" in own:
        own["scale"] *= factor
    return Marginal(family, own)


def spelling(name: str) -> tuple[str, ...]:
    """The same for a:b and b:a, whatever the spaces, quotation marks and np. in front of functions."""
    return tuple(sorted(name.translate(str.maketrans('"', "'", " `")).replace("np.", "").split(":")))


def marginals_of(name: str, prior: Any, count: int) -> list[Marginal]:
    """One for each of a term's ``count`` coefficients."""
    if isinstance(prior, Marginal) and prior.family in FAMILIES:
        return [prior] * count
    family = type(prior).__name__
    if family not in FAMILIES or type(prior) is not getattr(dist, family):
        raise DataError(
            f"The prior of {name!r} must be one of NumPyro's {', '.join(FAMILIES)}, not {prior!r:.60}. {_EXAMPLE}"
        )
    if prior.batch_shape not in ((), (1,), (count,)):
        raise DataError(f"The prior of {name!r} has shape {prior.batch_shape}, but there are {count} coefficient(s).")
    values = {field: as_float(f"The {field} of {name}'s prior", getattr(prior, field)) for field in FAMILIES[family]}
    for field, value in values.items():
        require_finite(f"The {field} of {name}'s prior", value)
    rows = np.broadcast_arrays(*values.values(), np.empty(count))[:-1]
    return [Marginal(family, dict(zip(values, map(float, row), strict=True))) for row in zip(*rows, strict=True)]
