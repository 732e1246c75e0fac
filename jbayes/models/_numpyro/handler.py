"""What the handlers of a whole NumPyro model and of one step of a scan have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax.extend.core import get_opaque_trace_state
from numpyro.primitives import Messenger

from jbayes._core.inputs import as_array
from jbayes.errors import ModelError
from jbayes.models._numpyro.arguments import Column, Frame
from jbayes.models.distributions import Weighted, unwrap

if TYPE_CHECKING:
    from jaxtyping import Array

Message = dict[str, Any]

# The type of a message that asks what the model's own handlers, such as a scope, make of a name.
RENAME = "jbayes_name"

_UNSUPPORTED = {
    "param": "numpyro.param({name!r}) has no prior. Make it a sample site, or pass its value as an argument.",
    "mutable": "numpyro.mutable({name!r}) holds state, but a density must be pure. Pass its value as an argument.",
    "prng_key": (
        "The model asks for a random key, through numpyro.prng_key or a latent site hidden by handlers.block, so its "
        "density is not a pure function. Make that randomness a sample site, or pass it as an argument."
    ),
}


class Handler(Messenger):
    """Refuses what has no density, and sorts the other messages. None gets past it to the handlers of the caller."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()
        self.level = get_opaque_trace_state()

    def process_message(self, msg: Message) -> None:
        msg["stop"], kind, name = True, msg["type"], msg.get("name")
        if kind in _UNSUPPORTED and not _is_constant(msg):
            raise ModelError(_UNSUPPORTED[kind].format(name=name))
        if kind == "plate" and msg["args"][1] not in (None, msg["args"][0]):
            raise ModelError(f"The plate {name!r} subsamples, so the density is only estimated. Drop subsample_size.")
        if kind == RENAME:
            msg["value"] = msg.pop("name")
        if kind == "control_flow":
            if "history" not in msg["kwargs"]:
                raise ModelError(
                    "numpyro.contrib.control_flow.cond is not supported. Choose the parameters with jnp.where, or "
                    "give each branch its own site under handlers.mask."
                )
            self.scan(msg)
        if kind not in ("sample", "deterministic"):
            return
        if name in self.names:
            raise ModelError(f"Two sites are named {name!r}. Give each its own name, or use a plate or a scan.")
        if get_opaque_trace_state() != self.level:
            raise ModelError(
                f"The site {name!r} lies inside a JAX transformation, such as jit, vmap, lax.scan or lax.cond. "
                "Move it outside, or use a plate or numpyro.contrib.control_flow.scan."
            )
        self.names.add(msg["name"])
        if kind == "deterministic":
            self.deterministic(msg["name"], numbers(f"The deterministic site {name!r}", msg["value"]))
        elif not isinstance(msg["fn"], dist.Distribution):
            raise ModelError(f"The site {name!r} needs a NumPyro distribution, not a {type(msg['fn']).__name__}.")
        elif type(unwrap(msg["fn"])) is dist.Delta and msg["value"] is None:
            point = distribution_of({**msg, "scale": None})
            msg["value"] = value = jnp.broadcast_to(unwrap(point).v, point.shape())
            self.deterministic(msg["name"], value)
            self.sample({**msg, "name": f"the log density of {name}", "fn": dist.Unit(point.log_prob(msg["value"]))})
        else:
            self.sample(msg)

    def sample(self, msg: Message) -> None:
        raise NotImplementedError

    def deterministic(self, name: str, value: Array) -> None:
        raise NotImplementedError

    def scan(self, msg: Message) -> None:
        raise NotImplementedError


def _is_constant(msg: Message) -> bool:
    """Whether a site is a parameter that was given a value, or the ``centered`` of a ``LocScaleReparam()``.

    That one moves no posterior, and keeps its initial value of ½, as it does in NumPyro's MCMC.
    """
    if msg["type"] != "param":
        return False
    centering = msg["name"].endswith("_centered") and msg["kwargs"].get("constraint") is dist.constraints.unit_interval
    return centering or msg["value"] is not None


def numbers(what: str, value: Any) -> Array:
    return jnp.asarray(value.values if isinstance(value, Column | Frame) else as_array(what, value))


def distribution_of(msg: Message) -> Any:
    """A site's distribution with its sample shape and scale, or a ``Unit`` if the site is only a term."""
    distribution, scale, shape = msg["fn"], msg["scale"], msg["kwargs"].get("sample_shape", ())
    if shape and msg["value"] is None:
        distribution = distribution.expand_by(shape)
    if isinstance(unwrap(distribution), dist.Unit):
        term = distribution.log_prob(jnp.zeros(distribution.shape()))
        return dist.Unit(term if scale is None else scale * term)
    if scale is None or (isinstance(scale, int | float) and scale == 1):
        return distribution
    return Weighted(distribution, scale)


def observation_of(msg: Message, distribution: Any) -> Array:
    """A site's given value. A single number stands for every entry; no other value is broadcast."""
    value = numbers(msg["name"], msg["value"])
    single = value.size == 1 and value.ndim <= len(distribution.shape())
    return jnp.broadcast_to(value, distribution.shape()) if single else value
