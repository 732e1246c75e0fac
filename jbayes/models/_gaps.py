"""A program whose observed variables have missing entries.

Where nothing reads such a variable, a mask leaves them out of the density. Otherwise they are a latent variable too.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from numpyro.primitives import Messenger

from jbayes.errors import ModelError
from jbayes.models._program import Known, Program, Values, Visitor, Wrapper, Written
from jbayes.models._traced import traced_within
from jbayes.models.distributions import UnseenGivenSeen, core, seen_part, some_events

if TYPE_CHECKING:
    from jaxtyping import Array

# Starts the key, in a target's data, of the flags of the entries of a masked array that are not masked.
SEEN = "the seen entries of "


class Gap(NamedTuple):
    """An observed variable with missing entries. ``flags`` is the key of those that were seen, in the target's data.

    ``sources`` name the masked arrays that it comes from, and ``own_shape`` and ``event_dim`` are those of its
    distribution. It is ``partial`` if an event was seen in part, and ``read`` if some term or derived quantity depends
    on it. Then ``size`` events are missing, or that many numbers if it is partial.
    """

    name: str
    flags: str
    sources: tuple[str, ...]
    own_shape: tuple[int, ...]
    event_dim: int
    partial: bool
    read: bool
    size: int

    @property
    def latent(self) -> str | None:
        """The name of the latent variable that its missing entries make."""
        return f"{self.name}_missing" if self.read and self.size else None

    @property
    def index_key(self) -> str:
        """The key of the flat positions of the missing events."""
        return f"the missing entries of {self.name}"

    @property
    def slots_key(self) -> str:
        """The key of each event's position among the missing ones."""
        return f"the slots of {self.name}"


class Parts:
    """The two parts of one variable in one run."""

    def __init__(self, gap: Gap, data: Values) -> None:
        self.gap, self.data, self.seen = gap, data, jnp.asarray(data[gap.flags])
        self.batch = self.seen.shape[: self.seen.ndim - gap.event_dim * (not gap.partial)]
        self.event = self.seen.shape[len(self.batch) :]

    def seen_part(self, distribution: Any) -> Any:
        return seen_part(distribution, self.seen, self.gap.partial)

    def missing_part(self, distribution: Any, value: Array) -> Any:
        index = self.data[self.gap.index_key]
        if self.gap.partial:
            return UnseenGivenSeen(core(distribution), value, self.seen, index)
        return some_events(distribution, self.batch, index)

    def joined(self, value: Array, missing: Array) -> Array:
        return jnp.where(self.seen, value, missing[self.data[self.gap.slots_key]])

    def missing_of(self, whole: Array) -> Array:
        return whole.reshape(-1, *self.event)[self.data[self.gap.index_key]]


@dataclasses.dataclass(frozen=True)
class WithGaps(Wrapper, Written):
    """``added`` are the keys of the data that were worked out for the ``gaps``, and that the user did not give."""

    inner: Written
    gaps: tuple[Gap, ...]
    added: tuple[str, ...]

    @property
    def functions(self) -> Iterable[Any]:
        return self.inner.functions

    @property
    def structure(self) -> Hashable:
        return self.inner.structure, self.gaps, self.added

    @property
    def static_values(self) -> Mapping[str, Any]:
        return self.inner.static_values

    def as_written(self) -> Written:
        return dataclasses.replace(self, inner=self.inner.as_written())

    @property
    def _latent(self) -> dict[str, str]:
        return {gap.name: gap.latent for gap in self.gaps if gap.latent}

    @property
    def random_names(self) -> Collection[str]:
        return [*self.inner.random_names, *self._latent.values()]

    @property
    def parents(self) -> Mapping[str, Collection[str]]:
        latent, own = self._latent, self.inner.parents
        parents = {name: [*read, *(latent[n] for n in read if n in latent)] for name, read in own.items()}
        return parents | {missing: parents[name] for name, missing in latent.items()}

    def check_names(self, given: Collection[str]) -> None:
        self.inner.check_names([name for name in given if name not in self._latent.values()])

    def without_observations(self, names: Collection[str]) -> Program:
        gaps = tuple(gap for gap in self.gaps if gap.name not in names)
        return dataclasses.replace(self, inner=self.inner.without_observations(names), gaps=gaps)  # type: ignore[arg-type]

    def run(self, data: Values, visit: Visitor) -> dict[str, Array]:
        parts, latent = {gap.name: Parts(gap, data) for gap in self.gaps}, self._latent
        chosen: dict[str, tuple[Array, Array]] = {}

        def choose(name: str, distribution: Any) -> Array:
            if name not in parts:
                return visit.choose(name, distribution)
            value = visit.choose(name, parts[name].seen_part(distribution))
            if name not in latent:
                return value
            chosen[name] = value, visit.choose(latent[name], parts[name].missing_part(distribution, value))
            return parts[name].joined(*chosen[name])

        def record(name: str, distribution: Any, whole: Array) -> Array:
            if name not in parts:
                return visit.record(name, distribution, whole)
            own, seen = parts[name], parts[name].seen_part(distribution)
            if name not in latent:
                return visit.record(name, seen, whole)
            # A scan has drawn the missing entries itself if they were not chosen.
            value, missing = chosen.get(name) or (visit.choose(name, seen), own.missing_of(whole))
            missing = visit.record(latent[name], own.missing_part(distribution, value), missing)
            return own.joined(visit.record(name, seen, value), missing)

        keys = {name: visit.keys[missing] for name, missing in latent.items() if missing in visit.keys}
        known = {name: Known(jnp.asarray(data[name]), parts[name].seen) for name in keys}
        return self.inner.run(data, Visitor(choose, record, {**visit.keys, **keys}, {**visit.known, **known}))

    def run_in_numpyro(self, data: Values, repeats: Mapping[str, tuple[int, ...]]) -> None:
        if not self.inner.layout.names:
            return super().run_in_numpyro(data, repeats)
        if latent := self._latent:
            raise ModelError(
                f"{min(latent)} has missing entries that the model reads, which NumPyro cannot be told from outside. "
                "Give that site an obs_mask in place of the masked array."
            )
        with _Hiding({gap.name: Parts(gap, data) for gap in self.gaps}):
            return self.inner.run_in_numpyro(data, repeats)


class _Hiding(Messenger):
    """Masks the missing entries of a NumPyro model's sites."""

    def __init__(self, parts: Mapping[str, Parts]) -> None:
        super().__init__()
        self.parts = parts

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"] in self.parts:
            msg["fn"] = self.parts[msg["name"]].seen_part(msg["fn"])


def gaps_of(program: Program) -> dict[str, Gap]:
    inner = own.inner if (own := traced_within(program)) else program
    return {gap.name: gap for gap in inner.gaps} if isinstance(inner, WithGaps) else {}


def without_gaps(program: Program, data: Values) -> tuple[Program, dict[str, Any]]:
    """The user's program, and the data that the user gave."""
    if not isinstance(program, WithGaps):
        return program, dict(data)
    return program.inner, {key: value for key, value in data.items() if key not in program.added}
