"""The NumPyro effect handler that turns a model's sites into visits."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np
import numpyro.distributions as dist

from jbayes._core.inputs import is_tracer
from jbayes.errors import ModelError
from jbayes.models._distributions import Weighted
from jbayes.models._handler import Handler, Message, distribution_of, observation_of
from jbayes.models._program import Values, Visitor
from jbayes.models._scan import CHOSEN, Scan

if TYPE_CHECKING:
    from jaxtyping import Array


class Sites(Handler):
    """Visits the sites of a model.

    A value in ``data`` replaces a site's own observation, and ``freed`` sites have theirs ignored. The observations of
    ``tied`` sites depend on latent variables. With ``eager``, an observation that is concrete stays so.
    """

    def __init__(
        self, visit: Visitor, data: Values, freed: Collection[str], tied: Collection[str], eager: bool
    ) -> None:
        super().__init__()
        self.visit, self.data, self.freed, self.tied, self.eager = visit, data, freed, tied, eager
        self.derived: dict[str, Array] = {}

    def observes(self, name: str, msg: Message) -> bool:
        return msg["value"] is not None and not msg.get(CHOSEN) and name not in self.data and name not in self.freed

    def deterministic(self, name: str, value: Array) -> None:
        if name in self.data:
            raise ModelError(f"{name} is a derived quantity, so it cannot be observed. Give it a distribution.")
        self.derived[name] = value

    def sample(self, msg: Message) -> None:
        name, distribution = msg["name"], distribution_of(msg)
        if isinstance(distribution, dist.Unit):
            msg["value"] = self.visit(name, distribution)
        elif self.observes(name, msg):
            # Such a site is not its distribution's child in the usual sense, so it must not look like one.
            shown = Weighted(distribution, 1.0) if name in self.tied else distribution
            value = self.visit(name, shown, observation_of(msg, distribution))
            # The model goes on with the visitor's copy, which shows what depends on this site.
            if (is_tracer(msg["value"]) or not self.eager) and value.shape == np.shape(msg["value"]):
                msg["value"] = value
        else:
            msg["value"] = self.visit(name, distribution, msg["value"] if msg.get(CHOSEN) else None)

    def scan(self, msg: Message) -> None:
        msg["value"] = Scan(msg, self.visit, self.observes).run()
