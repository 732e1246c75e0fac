"""The places in a jaxpr where an index may be out of range, and what each index depends on.

JAX clamps such an index, or fills in or drops its entry, and raises nothing.
"""

from __future__ import annotations

import dataclasses
import dis
import itertools
import linecache
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import jax
import numpyro
from jax.extend.core import JaxprEqn, Literal
from jax.lax import GatherScatterMode

from jbayes._tracing.jaxprs import callee, interpret, opened, propagate, propagate_inside
from jbayes.models._outline import COUNT, OTHER

# The position of an equation, after those of the equations and programs that it lies in.
Place = tuple[int, ...]
# The data, and the marks of the latent variables, that a value depends on.
Labels = frozenset[str]
_StackFrame = tuple[CodeType, int]

_JAX = str(Path(jax.__file__).parent) + os.sep
_HELPERS = tuple(str(folder) + os.sep for folder in (Path(numpyro.__file__).parent, Path(__file__).parents[2]))
# JAX's own functions in these packages go out of range on purpose, apart from the files that do a caller's indexing.
_ALGORITHMS, _INDEXING = {"numpy", "scipy", "nn", "image", "random.py"}, {"indexing.py", "array_methods.py"}
_EXPLICIT = ("mode", "fill_value")

# Starts a label that says that a value holds entries of an input as they are.
COPY = "copy of "
# The primitives whose result holds entries of these operands.
_COPIED = {
    **dict.fromkeys(["gather", "dynamic_slice", "slice", "squeeze", "reshape", "transpose", "rev"], slice(1)),
    **dict.fromkeys(["broadcast_in_dim", "convert_element_type", "copy", "device_put", "stage"], slice(1)),
    **dict.fromkeys(["concatenate", "stack"], slice(None)),
    "select_n": slice(1, None),
}


@dataclasses.dataclass(frozen=True)
class Lookup:
    """One index of an equation, its ``component``-th, which must lie between 0 and ``last`` on an axis of ``size``.

    ``drops_negative`` says that a negative index means no entry, as it does for ``segment_sum``, and ``single`` that
    the index is one number.
    """

    path: Place
    component: int
    size: int
    last: int
    labels: Labels
    single: bool
    drops_negative: bool
    source: str = dataclasses.field(compare=False)


def lookups(program: Any, labels: Sequence[Labels], constants: Mapping[int, Labels] | None = None) -> list[Lookup]:
    """Those whose index no continuous variable moves, and whose author did not say what is to happen out of range.

    ``labels`` are those of the program's arguments, and ``constants`` has those of its constants by their ids.
    """
    found: dict[tuple[Place, int], Lookup] = {}
    known = constants or {}
    interpret(program, labels, _follower((), None, found), lambda value, _: known.get(id(value), Labels()))
    return [lookup for lookup in found.values() if not any(label.startswith(OTHER) for label in lookup.labels)]


def _follower(path: Place, caller: JaxprEqn | None, found: Any) -> Callable[[JaxprEqn, list[Labels]], list[Labels]]:
    """The rule for the labels in the program at ``path``, which adds its lookups to ``found``.

    Inside a jitted function of JAX's such as ``take``, ``caller`` is its call.
    """
    numbers = itertools.count()
    joined: dict[Any, list[Labels]] = {}

    def rule(equation: JaxprEqn, given: list[Labels]) -> list[Labels]:
        name, here, axes = equation.primitive.name, (*path, next(numbers)), list(_axes(equation))
        if name == "name" and equation.params["name"].startswith((COUNT, OTHER)):
            return [Labels([equation.params["name"]])]
        if name == "concatenate":
            joined[equation.outvars[0]] = given
        for component, (operand, size, last) in enumerate(axes):
            atom = equation.invars[operand]
            parts = [] if isinstance(atom, Literal) else joined.get(atom, [])
            if size > 0 and (origin := _origin(equation, caller or equation)) is not None:
                single = math.prod(getattr(atom.aval, "shape", ())) == 1
                labels = parts[component] if len(parts) == len(axes) else given[operand]
                if not (isinstance(atom, Literal) and single and 0 <= atom.val <= last):
                    found[here, component] = Lookup(here, component, size, last, labels, single, *origin)

        def enter(inner: Any, inputs: list[Labels], number: int) -> list[Labels]:
            indexes = callee(equation) is not None and _INDEXING & _parts(opened(inner).debug_info.func_filename or "")
            # The condition of a loop is not watched.
            kept = {} if (name, number) == ("while", 1) else found
            return propagate(inner, inputs, _follower((*here, number), caller or (equation if indexes else None), kept))

        if (results := propagate_inside(equation, given, enter)) is not None:
            return results
        depends = Labels(label for labels in given for label in labels if not label.startswith(COPY))
        return [depends.union(*given[_COPIED.get(name, slice(0))])] * len(equation.outvars)

    return rule


def _axes(equation: JaxprEqn) -> Iterator[tuple[int, int, int]]:
    """For each index of an equation: which operand holds it, the size of its axis, and its last valid value."""
    name, params = equation.primitive.name, equation.params
    shapes = [getattr(atom.aval, "shape", ()) for atom in equation.invars]
    if name in ("dynamic_slice", "dynamic_update_slice"):
        first, window = (1, params["slice_sizes"]) if name == "dynamic_slice" else (2, shapes[1])
        yield from ((first + axis, size, size - window[axis]) for axis, size in enumerate(shapes[0]))
    elif name == "gather":
        axes = params["dimension_numbers"].start_index_map
        yield from ((1, shapes[0][axis], shapes[0][axis] - params["slice_sizes"][axis]) for axis in axes)
    elif name.startswith("scatter"):
        numbers = params["dimension_numbers"]
        single = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
        wide = (axis for axis in range(len(shapes[0])) if axis not in single)
        window = {axis: shapes[2][own] for axis, own in zip(wide, numbers.update_window_dims, strict=True)}
        axes = numbers.scatter_dims_to_operand_dims
        yield from ((1, shapes[0][axis], shapes[0][axis] - window.get(axis, 1)) for axis in axes)


def _origin(equation: JaxprEqn, call: JaxprEqn) -> tuple[bool, str] | None:
    """Whether the indexing drops negative indices, and its line of source; None if it may go out of range.

    A jaxpr does not tell ``mode="drop"`` from the default, so this is read from the call that made the equation.
    """
    traceback = call.source_info.traceback
    frames: list[_StackFrame] = list(zip(*traceback.raw_frames(), strict=True)) if traceback else []
    files = [
        _parts(code.co_filename) for code, _ in itertools.takewhile(lambda frame: _parts(frame[0].co_filename), frames)
    ]
    depth = len(files)
    if any(parts & _ALGORITHMS and not parts & _INDEXING for parts in files):
        return None
    functions = [code.co_name for code, _ in frames[:depth]]
    # Under vmap, a dynamic slice becomes a gather that clips.
    if equation.params.get("mode") == GatherScatterMode.CLIP and not any("dynamic_" in name for name in functions):
        return None
    if depth < len(frames) and _says_what_happens(*frames[depth]):
        return None
    own = (frame for frame in frames if not frame[0].co_filename.startswith((_JAX, *_HELPERS)))
    return any(name.startswith("segment_") for name in functions), next(itertools.starmap(_source, own), "")


def _source(code: CodeType, offset: int) -> str:
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None) or 0
    text = linecache.getline(code.co_filename, line).strip()
    return f"line {line} of {Path(code.co_filename).name}" + (f" ({text:.100})" if text else "")


def _parts(file: str) -> set[str]:
    """The folders and the name of one of JAX's files, and nothing for any other file."""
    return {*file.removeprefix(_JAX).split(os.sep)} if file.startswith(_JAX) else set()


def _says_what_happens(code: CodeType, offset: int) -> bool:
    """Whether the call at this offset has one of the ``_EXPLICIT`` keywords, whose names come just before it."""
    if not any(isinstance(names, tuple) and not {*_EXPLICIT}.isdisjoint(map(str, names)) for names in code.co_consts):
        return False
    steps = [step for step in dis.get_instructions(code) if step.offset <= offset and step.opname != "EXTENDED_ARG"]
    for call in (("CALL", "CALL_KW"), ("PRECALL",)):
        steps = steps[:-1] if steps and steps[-1].opname in call else steps
    names = code.co_consts[steps[-1].arg or 0] if steps and steps[-1].opcode in dis.hasconst else ()
    return isinstance(names, tuple) and any(name in names for name in _EXPLICIT)
