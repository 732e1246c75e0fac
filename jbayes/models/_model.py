"""Models written as named distributions and functions."""

from __future__ import annotations

import graphlib
import importlib
import sys
import traceback
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from jbayes._core.conversions import on_fresh_views
from jbayes._core.inputs import as_float, is_tracer, warn
from jbayes.errors import ModelError, PrecisionWarning
from jbayes.models._batches.batch import Batch
from jbayes.models._program import Values, Visitor, Written, arguments, require_known, suggest
from jbayes.models._target import Target
from jbayes.models.distributions import map_parameters, unwrap

if TYPE_CHECKING:
    from jaxtyping import Array


class Model:
    """A joint distribution, one keyword for each variable, in any order.

    A variable is a NumPyro distribution, or a function that returns one. The function's arguments are matched by name
    to other variables, and those that name none are inputs. A function that returns an array defines a derived
    quantity.

    Gamma, inverse Gamma, Beta and Dirichlet variables are drawn in logs, and a draw that would underflow becomes the
    smallest positive number. A variable with a circular support is an angle in [-π, π], but observed angles may lie on
    any turn.

    >>> model = jb.Model(mu=dist.Normal(0.0, 1.0), y=lambda mu, noise: dist.Normal(mu, noise))
    >>> target = model.condition(noise=0.5, y=[0.2, 0.4])
    >>> round(float(target.log_density({"mu": 0.3})), 4)
    -1.4555
    """

    def __init__(self, /, **variables: Any) -> None:
        self._graph = _Graph(variables)

    def condition(self, /, **values: Any) -> Target:
        """Give the inputs and the observed variables. Every other variable stays latent."""
        return Target(self._graph).condition(**values)

    def condition_each(self, groups: Any = None, /, **values: Any) -> Batch[Target]:
        """A batch of data sets that share nothing. See :meth:`Target.condition_each`."""
        return Target(self._graph).condition_each(groups, **values)

    def __repr__(self) -> str:
        terms = (f"{name} | {', '.join(needs)}" if needs else name for name, needs in self._graph.arguments.items())
        return f"Model({'; '.join(terms)})"


class _Graph(Written):
    def __init__(self, nodes: dict[str, Any]) -> None:
        if not nodes:
            raise ModelError("A model needs at least one variable, such as Model(mu=dist.Normal(0.0, 1.0)).")
        self.nodes = nodes
        self.arguments = {name: _arguments_of(name, node) for name, node in nodes.items()}
        self.inputs = list(dict.fromkeys(a for needs in self.arguments.values() for a in needs if a not in nodes))
        try:
            self.order = tuple(graphlib.TopologicalSorter(self.parents).static_order())
        except graphlib.CycleError as error:
            raise ModelError(
                f"The model has a cycle: {' -> '.join(error.args[1])}. "
                "Remove one of these arguments, or rename it if it is meant to be an input."
            ) from None

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Lambdas cannot be pickled, so a model of them is pickled as a function is: by its name in its module."""
        lambdas = [node for node in self.nodes.values() if "<" in getattr(node, "__qualname__", "")]
        # These two send lambdas whole, to processes that may not have the module.
        senders = {frame.f_globals.get("__name__", "").split(".")[-1] for frame, _ in traceback.walk_stack(None)}
        if lambdas and senders.isdisjoint({"cloudpickle", "_dill"}):
            for module in filter(None, (sys.modules.get(node.__module__) for node in lambdas)):
                for name, value in list(vars(module).items()):
                    if isinstance(value, Model) and value._graph is self:
                        return _graph_named, (module.__name__, name)
        return super().__reduce_ex__(protocol)

    @property
    def functions(self) -> Iterable[Any]:
        return self.nodes.values()

    @property
    def structure(self) -> Hashable:
        return tuple((name, tuple(needs.items())) for name, needs in self.arguments.items())

    @property
    def parents(self) -> Mapping[str, Collection[str]]:
        return {name: [a for a in needs if a in self.nodes] for name, needs in self.arguments.items()}

    @property
    def random_names(self) -> Collection[str]:
        return self.nodes

    @property
    def labelled_inputs(self) -> Collection[str]:
        return self.inputs

    def run(self, data: Values, visit: Visitor) -> dict[str, Array]:
        known, derived = dict(data), {}
        for name in self.order:
            result = self._evaluate(name, known)
            if isinstance(result, Distribution):
                known[name] = visit(name, result)
            elif name in data:
                raise ModelError(f"{name} is a derived quantity, so it cannot be observed. Give it a distribution.")
            elif isinstance(result, jax.Array | np.ndarray | np.generic | float | int):
                known[name] = derived[name] = jnp.asarray(result)
            else:
                raise ModelError(f"The function for {name} must return a distribution or an array, not {result!r:.60}.")
        return derived

    def _evaluate(self, name: str, known: Values) -> Any:
        node = on_fresh_views(self.nodes[name])
        if isinstance(node, Distribution):
            # It was built outside the precision scope, so its arrays may be of another float type.
            return map_parameters(lambda leaf: jnp.asarray(as_float(name, leaf)) if _is_float(leaf) else leaf, node)
        given = {argument: known[argument] for argument in self.arguments[name] if argument in known}
        try:
            return node(**given)
        except (TypeError, ValueError, IndexError) as error:
            shapes = ", ".join(f"{argument}: {getattr(value, 'shape', value)}" for argument, value in given.items())
            raise ModelError(
                f"The function for {name} failed on arguments with shapes {{{shapes}}}: "
                f"{str(error).partition(chr(10))[0].rstrip('.')}. "
                "Check that the shapes fit, and that it uses jax.numpy and no Python branch on an array."
            ) from error

    def check_names(self, given: Collection[str]) -> None:
        require_known(given, [*self.nodes, *self.inputs], "The model has no variable or input named")

    def missing_inputs(self, given: Collection[str]) -> list[str]:
        return [
            f"{name} needs {argument!r}, which is neither a variable nor a given input: pass "
            f"condition({argument}=...), or correct the name. {suggest(argument, dict.fromkeys([*self.nodes, *given]))}"
            for name, needs in self.arguments.items()
            for argument, required in needs.items()
            if required and argument not in self.nodes and argument not in given
        ]


def _graph_named(module: str, name: str) -> _Graph:
    return getattr(importlib.import_module(module), name)._graph


def _is_float(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def _arguments_of(name: str, node: Any) -> dict[str, bool]:
    if isinstance(node, Distribution):
        factor = vars(unwrap(node)).get("scale_tril")
        if factor is not None and factor.dtype == np.float32 and not is_tracer(factor):
            warn(
                f"The distribution of {name} holds a float32 Cholesky factor, which limits it to about 7 digits. "
                f"Write {name}=lambda: dist...., so that it is built in float64.",
                PrecisionWarning,
            )
        return {}
    if not callable(node) or isinstance(node, type):
        raise ModelError(
            f"{name} must be a NumPyro distribution, such as dist.Normal(0.0, 1.0), or a function, not {node!r:.60}. "
            "Pass data and constants to condition()."
        )
    return arguments(name, node)
