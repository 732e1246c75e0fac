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
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import jax
import numpyro
from jax.extend.core import JaxprEqn, Literal
from jax.lax import GatherScatterMode

from jbayes._backend.cpu.batch_last import CALLS
from jbayes.models._outline import COUNT, OTHER

# The position of an equation, after those of the equations and programs that it lies in.
Place = tuple[int, ...]
# The data, and the marks of the latent variables, that a value depends on.
Labels = frozenset[str]
Frame = tuple[CodeType, int]

_JAX = str(Path(jax.__file__).parent) + os.sep
_HELPERS = tuple(str(folder) + os.sep for folder in (Path(numpyro.__file__).parent, Path(__file__).parents[1]))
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


def lookups(program: Any, labels: Sequence[Labels]) -> list[Lookup]:
    """Those whose index no continuous variable moves, and whose author did not say what is to happen out of range.

    ``labels`` are those of the program's arguments, after those of its constants if it gives them too.
    """
    found: dict[tuple[Place, int], Lookup] = {}
    _follow(program, labels, (), None, found)
    return [lookup for lookup in found.values() if not any(label.startswith(OTHER) for label in lookup.labels)]


def scan_sizes(equation: JaxprEqn) -> tuple[int, int]:
    """How many constants and carries a scan has. They are the arrays that have no axis of steps."""
    body = equation.params["jaxpr"]
    whole, carries = (
        sum(a.aval.ndim == b.ndim for a, b in zip(outer, inner, strict=True))  # type: ignore[attr-defined]
        for outer, inner in ((equation.invars, body.in_avals), (equation.outvars, body.out_avals))
    )
    return whole - carries, carries


def _follow(program: Any, inputs: Sequence[Labels], path: Place, caller: JaxprEqn | None, found: Any) -> list[Labels]:
    """The labels of the results. Inside a jitted function of JAX's such as ``take``, ``caller`` is its call."""
    jaxpr = getattr(program, "jaxpr", program)
    known: dict[Any, Labels] = dict(zip([*jaxpr.constvars, *jaxpr.invars][::-1], inputs[::-1], strict=False))
    joined: dict[Any, list[Labels]] = {}

    def read(atom: Any) -> Labels:
        return Labels() if isinstance(atom, Literal) else known.get(atom, Labels())

    for number, equation in enumerate(jaxpr.eqns):
        name, given, here = equation.primitive.name, list(map(read, equation.invars)), (*path, number)
        if name == "name" and equation.params["name"].startswith((COUNT, OTHER)):
            results = [Labels([equation.params["name"]])]
        else:
            results = _inside(equation, given, here, caller, found)
        known.update(zip(equation.outvars, results, strict=True))
        if name == "concatenate":
            joined[equation.outvars[0]] = given
        axes = list(_axes(equation))
        for component, (operand, size, last) in enumerate(axes):
            atom = equation.invars[operand]
            parts = [] if isinstance(atom, Literal) else joined.get(atom, [])
            if size > 0 and (origin := _origin(equation, caller or equation)) is not None:
                single = math.prod(getattr(atom.aval, "shape", ())) == 1
                labels = parts[component] if len(parts) == len(axes) else read(atom)
                if not (isinstance(atom, Literal) and single and 0 <= atom.val <= last):
                    found[here, component] = Lookup(here, component, size, last, labels, single, *origin)
    return list(map(read, jaxpr.outvars))


def _inside(equation: JaxprEqn, given: list[Labels], path: Place, caller: JaxprEqn | None, found: Any) -> list[Labels]:
    """The labels of an equation's results, by way of any programs in it."""
    name, params = equation.primitive.name, equation.params

    def loop(body: Any, before: list[Labels], carry: list[Labels], after: list[Labels]) -> list[Labels]:
        while True:
            results = _follow(body, [*before, *carry, *after], (*path, 0), caller, found)
            if (wider := [old | new for old, new in zip(carry, results, strict=False)]) == carry:
                return [*carry, *results[len(carry) :]]
            carry = wider

    if name in CALLS:
        inner = params[CALLS[name]]
        own = equation if _INDEXING & _parts(getattr(inner, "jaxpr", inner).debug_info.func_filename or "") else None
        return _follow(inner, given, (*path, 0), caller or own, found)
    if name == "scan":
        first, count = scan_sizes(equation)
        return loop(params["jaxpr"], given[:first], given[first : first + count], given[first + count :])
    if name == "while":
        middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = loop(params["body_jaxpr"], given[middle:end], given[end:], [])
        (test,) = _follow(params["cond_jaxpr"], [*given[:middle], *carry], (*path, 1), caller, {})
        return [labels | test for labels in carry]
    if name == "cond" and not params.get("branches_platforms"):
        each = [_follow(branch, given[1:], (*path, k), caller, found) for k, branch in enumerate(params["branches"])]
        return [given[0].union(*labels) for labels in zip(*each, strict=True)]
    depends = Labels(label for labels in given for label in labels if not label.startswith(COPY))
    return [depends.union(*given[_COPIED.get(name, slice(0))])] * len(equation.outvars)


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
    frames: list[Frame] = list(zip(*traceback.raw_frames(), strict=True)) if traceback else []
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
