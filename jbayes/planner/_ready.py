"""From the kernel that a caller gave, or that was pickled, to the one that is run."""

from __future__ import annotations

import copyreg
import dataclasses
from typing import Any

from jbayes._core.precision import float_dtype
from jbayes.errors import ModelError
from jbayes.mcmc import Kernel, keyed_moves
from jbayes.models import Batch, Target, member_of
from jbayes.planner._plan import _OWN, Plan, plan


def ready(kernel: Kernel | None, target: Target | Batch) -> Kernel:
    """The plan if there is no kernel. Otherwise the kernel, whole, with the user's code keyed on what it computes."""
    if kernel is None:
        return plan(target, dtype=float_dtype())
    member, batched = member_of(target), isinstance(target, Batch)
    if not isinstance(kernel, Plan):
        return keyed_moves(kernel, member, batched)
    blocks, derived = kernel.blocks, {}
    if any(block.kernel is None for block in blocks):
        own = {block.names: block.kernel for block in blocks if block.update == _OWN}
        again = plan(target, replace=own, dtype=float_dtype()).blocks
        derived = {(block.names, block.update): block.kernel for block in again}
    kernels = [block.kernel or derived.get((block.names, block.update)) for block in blocks]
    if None in kernels:
        raise ModelError("This pickled plan was made for another model. Call jb.plan on this target.")
    pairs = zip(kernels, blocks, strict=True)
    return _with(kernel, [keyed_moves(own, member, batched, block.names) for own, block in pairs])  # type: ignore[arg-type]


def _with(whole: Plan, kernels: list[Any]) -> Plan:
    sweep = dataclasses.replace(whole._sweep, kernels=tuple(kernels)) if len(kernels) > 1 else kernels[0]
    return dataclasses.replace(whole, _sweep=sweep)


def _reduce(whole: Plan) -> tuple[Any, ...]:
    """A derived update holds JAX's primitives, which cannot be pickled. So :func:`ready` derives it again."""
    kernels = [block.kernel for block in whole.blocks]
    bare = _with(whole, [None if type(own).__module__.startswith("jbayes.planner.") else own for own in kernels])
    return Plan, tuple(getattr(bare, field.name) for field in dataclasses.fields(bare))


copyreg.pickle(Plan, _reduce)
