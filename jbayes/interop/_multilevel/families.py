"""The table of families. Each is a distribution of the response twice over: in NumPyro to fit, in NumPy to predict."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy.special import expit, log_softmax

from jbayes.errors import ModelError
from jbayes.interop._multilevel.laws import Finite, ZeroInflated, from_scipy
from jbayes.interop._multilevel.links import LINKS, log_share, log_shares
from jbayes.models import suggest
from jbayes.regression import Marginal

_PROBABILITY = ("logit", "probit", "cloglog")
# With 95% of its mass from 0.05 to 1,000, it spans a variation of 3% to several times the mean.
_SHAPE = Marginal("LogNormal", {"loc": 2.0, "scale": 2.5})


@dataclasses.dataclass(frozen=True)
class Family:
    """The first of ``links`` is the default. ``priors`` has the family's own parameters whose priors need no data.

    ``distribution`` and ``law`` take the inverse link of η, and then the parameters by name. An ordinal family's take
    η and the link. ``support`` tests a response, and ``allowed`` words that test.
    """

    links: tuple[str, ...]
    distribution: Callable[..., dist.Distribution]
    law: Callable[..., Any]
    allowed: str = ""
    support: Callable[[np.ndarray], np.ndarray] = np.isfinite
    discrete: bool = False
    priors: dict[str, Marginal] = dataclasses.field(default_factory=dict)


def _is_count(y: np.ndarray) -> np.ndarray:
    return (y >= 0) & (y == np.round(y))


def _counts(distribution: Callable[..., Any], law: Callable[..., Any], **priors: Marginal) -> Family:
    return Family(("log",), distribution, law, "whole numbers from 0 up", _is_count, True, priors)


def _noise(numpyro: Any, scipy: str) -> Family:
    def distribution(mean: Any, sigma: Any, **df: Any) -> dist.Distribution:
        return numpyro(loc=mean, scale=sigma, **df)

    return Family(("identity", "log"), distribution, lambda m, sigma, **df: from_scipy(scipy, loc=m, scale=sigma, **df))


def _binomial(odds: Any, trials: Any = None) -> dist.Distribution:
    return dist.Bernoulli(logits=odds) if trials is None else dist.Binomial(trials, logits=odds)


class Ordinal(dist.CategoricalLogits):
    """Its density applies the link only to the two cutpoints about each value, however many categories there are."""

    pytree_data_fields = ("eta", "cutpoints")
    pytree_aux_fields = ("link",)

    def __init__(self, eta: Any, link: str, cutpoints: Any) -> None:
        self.eta, self.link, self.cutpoints = eta, link, cutpoints
        super().__init__(log_shares(link, eta, cutpoints), validate_args=False)

    def log_prob(self, value: Any) -> Any:
        return log_share(self.link, self.eta, self.cutpoints, value)


def _with_baseline(odds: Any, xp: Any) -> Any:
    """From the log odds against the first category, shaped (..., category, row), to logits with categories last."""
    return xp.swapaxes(xp.concatenate([xp.zeros_like(odds[..., :1, :]), odds], axis=-2), -1, -2)


# The Gaussian family under each other ``noise=``.
NOISES = {
    "student_t": _noise(dist.StudentT, "t"),
    "laplace": _noise(dist.Laplace, "laplace"),
    "cauchy": _noise(dist.Cauchy, "cauchy"),
}
FAMILIES = {
    "gaussian": _noise(dist.Normal, "norm"),
    "binomial": Family(
        _PROBABILITY,
        _binomial,
        lambda odds, trials=1: from_scipy("binom", trials, expit(odds)),
        "0 or 1, or counts written as cbind(successes, failures)",
        lambda y: (y == 0) | (y == 1),
        discrete=True,
    ),
    "poisson": _counts(dist.Poisson, lambda mean: from_scipy("poisson", mean)),
    "negative_binomial": _counts(
        lambda mean, shape: dist.NegativeBinomialLogits(shape, jnp.log(mean / shape)),
        lambda mean, shape: from_scipy("nbinom", shape, shape / (shape + mean)),
        shape=_SHAPE,
    ),
    "zero_inflated_poisson": _counts(
        lambda rate, zero_inflation: dist.ZeroInflatedPoisson(zero_inflation, rate),
        lambda rate, zero_inflation: ZeroInflated(zero_inflation, from_scipy("poisson", rate)),
        zero_inflation=Marginal("Beta", {"concentration1": 1.0, "concentration0": 1.0}),
    ),
    "gamma": Family(
        ("log",),
        lambda mean, shape: dist.Gamma(shape, shape / mean),
        lambda mean, shape: from_scipy("gamma", shape, scale=mean / shape),
        "numbers above 0",
        lambda y: y > 0,
        priors={"shape": _SHAPE},
    ),
    "beta": Family(
        _PROBABILITY,
        lambda odds, precision: dist.Beta(precision * jax.nn.sigmoid(odds), precision * jax.nn.sigmoid(-odds)),
        lambda odds, precision: from_scipy("beta", precision * expit(odds), precision * expit(-odds)),
        "numbers strictly between 0 and 1",
        lambda y: (y > 0) & (y < 1),
        priors={"precision": _SHAPE},
    ),
    "ordinal": Family(
        _PROBABILITY, Ordinal, lambda eta, link, cutpoints: Finite(log_shares(link, eta, cutpoints)), discrete=True
    ),
    "categorical": Family(
        ("logit",),
        lambda odds: dist.Categorical(logits=_with_baseline(odds, jnp)),
        lambda odds: Finite(log_softmax(_with_baseline(odds, np), axis=-1)),
        discrete=True,
    ),
}


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """A family with its link. ``noise`` is the Gaussian family's, and ``noise_df`` that of Student-t noise."""

    family: str
    link: str
    noise: str = "gaussian"
    noise_df: float | None = None

    @property
    def entry(self) -> Family:
        return NOISES.get(self.noise) or FAMILIES[self.family]

    @property
    def has_categories(self) -> bool:
        return self.family in ("ordinal", "categorical")

    def distribution(self, eta: Any, **parameters: Any) -> dist.Distribution:
        return self._apply(self.entry.distribution, eta, parameters)

    def law(self, eta: np.ndarray, **parameters: Any) -> Any:
        with np.errstate(over="ignore", divide="ignore"):
            return self._apply(self.entry.law, eta, parameters)

    def _apply(self, function: Callable[..., Any], eta: Any, parameters: dict[str, Any]) -> Any:
        if self.family == "ordinal":
            return function(eta, self.link, **parameters)
        df = {"df": self.noise_df} if self.noise == "student_t" else {}
        return function(LINKS[self.link].inverse(eta), **parameters, **df)


def checked_link(family: Any, link: Any) -> str:
    """The link that is asked for, or else the family's default."""
    if not isinstance(family, str) or family not in FAMILIES:
        raise ModelError(f"There is no family {family!r:.60}. {suggest(str(family).lower(), FAMILIES)}")
    links = FAMILIES[family].links
    if link is not None and (not isinstance(link, str) or link not in links):
        raise ModelError(f"The {family} family takes the link {' or '.join(map(repr, links))}, not {link!r:.60}.")
    return link or links[0]
