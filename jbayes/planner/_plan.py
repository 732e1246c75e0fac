"""``jb.plan``."""

from __future__ import annotations

import dataclasses
import functools
import textwrap
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes._core.precision import entry_point, float_dtype, tracing
from jbayes.errors import ModelError
from jbayes.mcmc import (
    Adaptation,
    Gibbs,
    HmcMap,
    Info,
    Kernel,
    Schedule,
    Targets,
    VectorizedKernel,
    general_kernel,
    gibbs,
    integer_walk,
)
from jbayes.models import Batch, Model, Target, Values, member_of, observe, suggest
from jbayes.planner._analysis.graph import Graph, graph_of, signature_of
from jbayes.planner._guard import failures
from jbayes.planner._rules import Assignment, assign
from jbayes.planner._shortcut import describe, shortcut_for
from jbayes.planner._updates.base import Block, Update
from jbayes.planner._updates.label_swaps import swap_block

if TYPE_CHECKING:
    from jaxtyping import Array

_OWN = "your own kernel"
# The blocks of each assignment that has passed the guard, with a general kernel for what is left in or out of a batch.
_completed: weakref.WeakKeyDictionary[Assignment, dict[bool, list[Block]]] = weakref.WeakKeyDictionary()


@entry_point
def plan(target: Target | Batch, *, replace: Mapping[Any, Any] | None = None, dtype: Any = None) -> Plan:
    """The update that each latent variable gets, and why. It is the default kernel of ``jb.sample``.

    Args:
        target: The plan serves every target of the same model whose data have the same shapes and types. A batch has
            one plan, in which a small, smooth model first tries a cheaper kernel than the sweep.
        replace: Your own blocks, as for :func:`jbayes.mcmc.gibbs`. The other variables are planned around them.
        dtype: ``np.float32`` for a plan that samples in single precision.

    >>> model = jb.Model(rate=dist.Gamma(2.0, 1.0), y=lambda rate: dist.Poisson(rate))
    >>> target = model.condition(y=[3, 5, 4])
    >>> jb.plan(target)
    rate: exact Gamma draw of rate
        its powers scale y ~ Poisson
    >>> jb.plan(target, replace={"rate": jb.mcmc.hmc()}).blocks[0].update
    'your own kernel'
    """
    if isinstance(target, Batch):
        found = _plan(member := member_of(target), replace, batched=True)
        shortcut = "" if replace else describe(shortcut_for(member, found.schedule(member)))
        return Plan(found._sweep, dataclasses.replace(found._label, shortcut=shortcut))
    return _plan(target, replace, batched=False)


def _plan(target: Target, replace: Mapping[Any, Any] | None, batched: bool) -> Plan:
    require_latent(target, "plan")
    graph, own = graph_of(target), [] if replace is None else _own_blocks(target, replace)
    names = tuple(name for name in graph.latent if not any(name in block.names for block in own))
    assignment = assign(graph, names)
    if (blocks := _completed.get(assignment, {}).get(batched)) is None:
        blocks = _complete(target, graph, assignment, batched)
        if not tracing():
            _completed.setdefault(assignment, {})[batched] = blocks
    blocks = [*blocks, *own]
    sweep = Gibbs(tuple(block.names for block in blocks), tuple(block.kernel for block in blocks), False)
    steps = tuple((block.names, block.update, block.reason) for block in blocks)
    return Plan(sweep if len(blocks) > 1 else blocks[0].kernel, _Label(steps, graph.signature, batched))


def kernels_for(kernel: Kernel, member: Target) -> tuple[Kernel | None, Kernel]:
    """For one bucket of a batch: the kernel to try first, if any, and the one that is sure to serve."""
    if not isinstance(kernel, Plan):
        return None, kernel
    label = kernel._label
    if label.signature != signature_of(member) and label.signature[0].model == member.program.model:
        own = {block.names: block.kernel for block in kernel.blocks if block.update == _OWN}
        kernel = _plan(member, own, label.batched)
    return shortcut_for(member, kernel.schedule(member)) if label.shortcut else None, kernel


def is_linear(target: Target) -> bool:
    """Whether the model is one linear-Gaussian set of variables, with nothing beside it but scales and the like."""
    graph = graph_of(target)
    return assign(graph, graph.latent).linear


def require_target(target: Any, caller: str) -> None:
    if not isinstance(target, Target):
        hint = " Call model.condition(...) first." if isinstance(target, Model) else ""
        hint = " Take one data set's, as batch[0]." if isinstance(target, Batch) else hint
        raise ModelError(f"{caller} needs a Target, not a {type(target).__name__}.{hint}")


def require_latent(target: Any, caller: str) -> None:
    require_target(target, caller)
    if not target.latent:
        raise ModelError("The target has no latent variable to sample. Leave one unconditioned.")


def _own_blocks(target: Target, replace: Mapping[Any, Any]) -> list[Block]:
    if not isinstance(replace, Mapping):
        raise ModelError('replace takes a dict of blocks, such as {"sigma": jb.mcmc.random_walk()}.')
    if not replace:
        return []
    sweep: Any = gibbs(replace)
    for name in (name for names in sweep.names for name in names if name not in target.latent):
        raise ModelError(f"replace names {name!r}, which is not latent here. {suggest(name, target.latent)}")
    return [Block(*block, _OWN, "") for block in zip(sweep.names, sweep.kernels, strict=True)]


def _prepared(kernels: Sequence[Kernel], target: Target) -> tuple[Any, ...]:
    summary_of = functools.cache(lambda source: source.summarize(target.data))
    return tuple(k.summarized(summary_of) if isinstance(k, Update) else k.prepare(target) for k in kernels)


def _complete(target: Target, graph: Graph, assignment: Assignment, batched: bool) -> list[Block]:
    blocks, misses = list(assignment.blocks), dict(assignment.misses)
    failed = [] if tracing() or not blocks else failures(target, blocks, _prepared([b.kernel for b in blocks], target))
    left = {*assignment.left, *(name for block in failed for name in block.names)}
    for block in failed:
        blocks.remove(block)
        misses[block.names[0]] = f"the {block.update} failed a numerical check against the joint density"
    for name in sorted(name for name in left if graph.variables[name].discrete):
        blocks.append(Block((name,), integer_walk(), "integer walk", misses.pop(name)))
    if names := tuple(name for name in graph.latent if name in left and not graph.variables[name].discrete):
        variables = {name: graph.variables[name] for name in graph.latent if name not in names}
        given = observe(
            target, {n: np.zeros(v.shape, int if v.discrete else float_dtype()) for n, v in variables.items()}
        )
        kernel, update = general_kernel(given, alone=not variables, batched=batched)
        reason = "; ".join(dict.fromkeys(misses.values())) or "no exact update is known for its prior"
        blocks.insert(
            sum(not graph.variables[b.names[0]].discrete for b in blocks), Block(names, kernel, update, reason)
        )
    free = [name for name in graph.latent if any(name in block.names for block in blocks)]
    return [*blocks, *filter(None, (swap_block(graph, name, free) for name in free if graph.variables[name].discrete))]


@dataclasses.dataclass(frozen=True)
class _Label:
    """What a plan prints, and the targets that it serves."""

    steps: tuple[tuple[tuple[str, ...], str, str], ...]
    signature: Any
    batched: bool
    shortcut: str = ""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plan(VectorizedKernel):
    """A sweep chosen by :func:`plan`. Print it, read its ``blocks``, or pass it to ``jb.sample`` as ``kernel=``."""

    _sweep: Any
    _label: _Label

    @property
    def blocks(self) -> tuple[Block, ...]:
        """The steps in order, each with its ``names``, ``kernel``, ``update`` and ``reason``."""
        steps = self._label.steps
        kernels = self._sweep.kernels if len(steps) > 1 else [self._sweep]
        return tuple(Block(names, kernel, *words) for (names, *words), kernel in zip(steps, kernels, strict=True))

    def prepare(self, target: Target) -> Kernel:
        self._check(target)
        kernels = _prepared([block.kernel for block in self.blocks], target)
        return Plan(dataclasses.replace(self._sweep, kernels=kernels) if len(kernels) > 1 else kernels[0], self._label)

    def _map_hmc(self, function: HmcMap, names: tuple[str, ...]) -> Kernel:
        return Plan(self._sweep._map_hmc(function, names), self._label)

    def _check(self, target: Target) -> None:
        if signature_of(target) != self._label.signature:
            raise ModelError(
                "This plan was made for another model, for data of other shapes or types, or for another dtype. "
                "Call jb.plan on this target."
            )

    def init(self, target: Target, values: Values) -> Any:
        return self._sweep.init(target, values)

    def values(self, target: Target, state: Any) -> Values:
        return self._sweep.values(target, state)

    def step_all(self, key: Array, targets: Targets, states: Any, tuning: Any) -> tuple[Any, Info]:
        return self._sweep.step_all(key, targets, states, tuning)

    @property
    def adaptation(self) -> Adaptation:
        return self._sweep.adaptation

    def schedule(self, target: Target) -> Schedule:
        self._check(target)
        return self._sweep.schedule(target)

    def __repr__(self) -> str:
        lines = textwrap.wrap(self._label.shortcut, 104)
        for names, update, reason in self._label.steps:
            lines.append(f"{', '.join(names)}: {update}")
            lines += textwrap.wrap(reason, 100, initial_indent=" " * 4, subsequent_indent=" " * 4)
        if static := self._label.signature[0].static_arrays:
            lines.append(f"The model needs the values of {', '.join(static)}, so other values compile it again.")
        return "\n".join(lines)
