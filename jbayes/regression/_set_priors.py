"""The regression hierarchy with priors of the user's own on some coefficients, the intercept or the noise."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jbayes.models import Model, Target
from jbayes.regression._hierarchy import Noise, Prior, variables_of

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# The NumPyro distributions that a prior may be, with their parameters. A file may name no others.
FAMILIES = {
    "Normal": ("loc", "scale"),
    "StudentT": ("df", "loc", "scale"),
    "Cauchy": ("loc", "scale"),
    "Laplace": ("loc", "scale"),
    "Logistic": ("loc", "scale"),
    "Uniform": ("low", "high"),
    "HalfNormal": ("scale",),
    "HalfCauchy": ("scale",),
    "Exponential": ("rate",),
    "Gamma": ("concentration", "rate"),
    "InverseGamma": ("concentration", "rate"),
    "LogNormal": ("loc", "scale"),
    "Beta": ("concentration1", "concentration0"),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Marginal:
    """The prior of one number."""

    family: str
    parameters: dict[str, float]

    @property
    def is_positive(self) -> bool:
        real = self.family in ("Normal", "StudentT", "Cauchy", "Laplace", "Logistic")
        return not real and self.parameters.get("low", 0) >= 0

    def __repr__(self) -> str:
        numbers = ", ".join(f"{value:.4g}" for value in self.parameters.values())
        return f"{self.family}({numbers})" if numbers else self.family


def with_set_priors(
    target: Target,
    noise: Noise,
    prior: Prior,
    columns: Float[np.ndarray, "row column"],
    marginals: Sequence[Marginal],
    intercept: Marginal | None,
    sigma: Marginal | None,
) -> Target:
    """A target of ``regression.target`` with further ``columns``, whose coefficients have these priors.

    A prior on ``intercept`` or on the noise's scale ``sigma`` takes the place of the default.
    """
    data, starts, groups = dict(target.data), dict(target.starts), _by_family(marginals)
    variables = variables_of(noise, prior, "intercept" in target.latent, "weights" in data)
    for name, index in groups.items():
        family = marginals[index[0]].family
        parameters = np.array([[marginals[k].parameters[field] for k in index] for field in FAMILIES[family]])
        variables[name] = _variable(family, parameters)
    if groups:
        variables["offset"] = _offset(list(groups))
        data["set_design"] = columns[:, np.concatenate(list(groups.values()))]
    for name, own in {"intercept": intercept, "sigma": sigma}.items():
        if own is not None:
            variables[name] = _variable(own.family, np.array([own.parameters[field] for field in FAMILIES[own.family]]))
            starts.pop(name, None)
    if sigma is not None:
        variables["beta"] = lambda sigma: 1 / sigma if noise == "laplace" else sigma**-2
        del data["beta_prior"], starts["beta"]
    return dataclasses.replace(Model(**variables).condition(**data, **dict(target.constants)), starts=starts)


def set_coefficients(draws: Mapping[str, Any], marginals: Sequence[Marginal]) -> Float[np.ndarray, "chain draw column"]:
    """The draws of the further coefficients, in the order of their priors."""
    found = np.empty((*np.shape(draws["coef"])[:-1], len(marginals)))
    for name, index in _by_family(marginals).items():
        found[..., index] = draws[name]
    return found


def _by_family(marginals: Sequence[Marginal]) -> dict[str, list[int]]:
    """Coefficients whose priors are of one family make one variable."""
    groups: dict[str, list[int]] = {}
    for k, marginal in enumerate(marginals):
        groups.setdefault(f"coef_{marginal.family}", []).append(k)
    return groups


def _variable(family: str, parameters: np.ndarray) -> Any:
    return lambda: getattr(dist, family)(*parameters)


def _offset(names: list[str]) -> Any:
    def offset(set_design: Array, **parts: Array) -> Array:
        return set_design @ jnp.concatenate([parts[name] for name in names])

    # A model reads a variable's parents from its signature.
    parents = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in ("set_design", *names)]
    offset.__signature__ = inspect.Signature(parents)  # type: ignore[attr-defined]
    return offset
