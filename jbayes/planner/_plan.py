"""``jb.plan``."""

from __future__ import annotations

import copyreg
import dataclasses
import textwrap
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jbayes._core.precision import entry_point, float_dtype, tracing
from jbayes.errors import ModelError
from jbayes.mcmc import Adaptation, Gibbs, HmcMap, Info, Kernel, Schedule, Targets, VectorizedKernel, gibbs, keyed_moves
from jbayes.models import Batch, Model, Target, Values, member_of, suggest
from jbayes.planner._analysis.graph import graph_of, signature_of
from jbayes.planner._rules import derived, revised, shortcut_for
from jbayes.planner._updates.base import Block, Update, summarized
from jbayes.planner._updates.draft import Draft

if TYPE_CHECKING:
    from jaxtyping import Array

# The sweep of each draft that has passed the guard, in and out of a batch.
_sweeps: weakref.WeakKeyDictionary[Draft, dict[bool, tuple[Block, ...]]] = weakref.WeakKeyDictionary()


class _OwnBlock(Block):
    """A block that the caller gave."""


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
    if not isinstance(target, Batch):
        return _plan(target, replace, batched=False)
    found = _plan(member := member_of(target), replace, batched=True)
    if replace or not (first := shortcut_for(member, found.schedule(member))):
        return found
    shortcut = f"Each data set {first.update}. Where {first.reason}, it gets:"
    return Plan(found._sweep, dataclasses.replace(found._label, shortcut=shortcut))


def _plan(target: Target, replace: Mapping[Any, Any] | None, batched: bool) -> Plan:
    require_latent(target, "plan")
    graph, own = graph_of(target), [] if replace is None else _own_blocks(target, replace)
    draft = derived(graph, tuple(name for name in graph.latent if not any(name in block.names for block in own)))
    if (blocks := _sweeps.get(draft, {}).get(batched)) is None:
        blocks = revised(draft, target, batched)
        if not tracing():
            _sweeps.setdefault(draft, {})[batched] = blocks
    blocks = (*blocks, *own)
    label = _Label(tuple(_bare(block) for block in blocks), graph.signature, batched)
    return label.with_kernels([block.kernel for block in blocks])


def ready(kernel: Kernel | None, target: Target | Batch) -> Kernel:
    """The plan if there is no kernel. Otherwise the kernel, whole, with the user's code keyed on what it computes."""
    if kernel is None:
        return plan(target, dtype=float_dtype())
    member, batched = member_of(target), isinstance(target, Batch)
    if not isinstance(kernel, Plan):
        return keyed_moves(kernel, member, batched)
    blocks = kernel.blocks
    if any(block.kernel is None for block in blocks):
        again = {(b.names, b.update): b for b in plan(target, replace=kernel._own, dtype=float_dtype()).blocks}
        blocks = tuple(block if block.kernel else again.get((block.names, block.update), block) for block in blocks)
    if any(block.kernel is None for block in blocks):
        raise ModelError("This pickled plan was made for another model. Call jb.plan on this target.")
    return kernel._label.with_kernels([keyed_moves(block.kernel, member, batched, block.names) for block in blocks])


def kernels_for(kernel: Kernel, member: Target) -> tuple[Kernel | None, Kernel]:
    """For one bucket of a batch: the kernel to try first, if any, and the one that is sure to serve."""
    if not isinstance(kernel, Plan):
        return None, kernel
    label = kernel._label
    if label.signature != signature_of(member) and label.signature[0].model == member.program.model:
        kernel = _plan(member, kernel._own, label.batched)
    first = shortcut_for(member, kernel.schedule(member)) if label.shortcut else None
    return first.kernel if first else None, kernel


def is_linear(target: Target) -> bool:
    """Whether the model is one linear-Gaussian set of variables, with nothing beside it but scales and the like."""
    graph = graph_of(target)
    draft = derived(graph, graph.latent)
    return draft.linear and not draft.free and not any(graph.variables[name].discrete for name in graph.latent)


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
    return [_OwnBlock(*block, "your own kernel", "") for block in zip(sweep.names, sweep.kernels, strict=True)]


def _bare(block: Block) -> Block:
    return dataclasses.replace(block, kernel=None)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class _Label:
    """A plan without its kernels: what it prints, and the targets that it serves."""

    steps: tuple[Block, ...]
    signature: Any
    batched: bool
    shortcut: str = ""

    def with_kernels(self, kernels: Sequence[Any]) -> Plan:
        names = tuple(step.names for step in self.steps)
        return Plan(Gibbs(names, tuple(kernels), False) if len(kernels) > 1 else kernels[0], self)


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
        return tuple(dataclasses.replace(step, kernel=kernel) for step, kernel in zip(steps, kernels, strict=True))

    @property
    def _own(self) -> dict[tuple[str, ...], Kernel]:
        return {block.names: block.kernel for block in self.blocks if isinstance(block, _OwnBlock)}

    def prepare(self, target: Target) -> Kernel:
        self._check(target)
        kernels = summarized([block.kernel for block in self.blocks], target)
        return self._label.with_kernels([k if isinstance(k, Update) else k.prepare(target) for k in kernels])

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
        for step in self._label.steps:
            lines.append(f"{', '.join(step.names)}: {step.update}")
            lines += textwrap.wrap(step.reason, 100, initial_indent=" " * 4, subsequent_indent=" " * 4)
        if static := self._label.signature[0].static_arrays:
            lines.append(f"The model needs the values of {', '.join(static)}, so other values compile it again.")
        return "\n".join(lines)


def _reduce(whole: Plan) -> tuple[Any, ...]:
    """A derived update holds JAX's primitives, which cannot be pickled. So :func:`ready` derives it again."""
    bare = whole._label.with_kernels([None if isinstance(b.kernel, Update) else b.kernel for b in whole.blocks])
    return Plan, (bare._sweep, bare._label)


copyreg.pickle(Plan, _reduce)
