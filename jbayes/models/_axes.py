"""Which axes of a target's variables its labelled inputs index. It is read from the outline's jaxpr.

Axes that an operation pairs entry by entry are joined into one dimension, and a dimension that is indexed by the codes
of an input takes that input's labels.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jbayes._core.inputs import is_tracer
from jbayes._tracing.jaxprs import callee, interpret, scan_operands
from jbayes.errors import DataError
from jbayes.models._conditioned import Conditioned
from jbayes.models._gaps import gaps_of
from jbayes.models._labels import labels_of
from jbayes.models._outline import Point
from jbayes.models._traced import Traced, traced_within

V = TypeVar("V")

# An axis of these operations' results is that of their operands, wherever it has the same size.
_ALIGNED = frozenset(
    """abs acos add add_any and asin atan atan2 cbrt ceil clamp concatenate convert_element_type copy cos cosh cummax
    cummin cumlogsumexp cumprod cumsum device_put digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow
    le lgamma log log1p logistic lt max min mul name ne neg not or pad pow rem round rsqrt select_n sign sin sinh slice
    split sqrt square stage stop_gradient sub tan tanh""".split()  # noqa: SIM905
)
# The results of these hold entries of their first operand as they are.
_COPIES = frozenset(
    """broadcast_in_dim convert_element_type copy device_put dynamic_slice gather reshape rev slice squeeze stage
    stop_gradient transpose""".split()  # noqa: SIM905
)


class _Axis:
    """One axis of one array, in a disjoint-set forest."""

    def __init__(self, size: int) -> None:
        self.size, self.parent = size, self

    @property
    def root(self) -> _Axis:
        axis = self
        while axis.parent is not axis:
            axis.parent, axis = axis.parent.parent, axis.parent.parent
        return axis


@dataclasses.dataclass(frozen=True)
class _Array:
    """``codes`` names the input whose codes it holds; for an index with several components, that of each."""

    axes: tuple[_Axis, ...]
    codes: tuple[str | None, ...] = (None,)


def _blank(aval: Any) -> _Array:
    return _Array(tuple(map(_Axis, getattr(aval, "shape", ()))))


def _join(these: Iterable[_Axis], those: Iterable[_Axis]) -> None:
    for one, other in zip(these, those, strict=False):
        if one.size == other.size:
            one.root.parent = other.root


def _without(axes: Sequence[_Axis], *dropped: Iterable[int]) -> list[_Axis]:
    return [axis for number, axis in enumerate(axes) if not any(number in own for own in dropped)]


class _Walk:
    def __init__(self) -> None:
        self.indexed: list[tuple[str, _Axis]] = []
        self.as_numbers: set[str] = set()

    def enter(self, program: Any, inputs: Sequence[_Array]) -> list[_Array]:
        return interpret(program, inputs, self.rule, lambda value, aval: _blank(aval))

    def rule(self, equation: JaxprEqn, operands: list[_Array]) -> list[_Array]:
        name, results = equation.primitive.name, [_blank(out.aval) for out in equation.outvars]
        if (inner := callee(equation)) is not None:
            return self.enter(inner, operands)
        if name == "scan":
            constants, carry, xs = scan_operands(equation, operands)
            steps = [dataclasses.replace(x, axes=x.axes[1:]) for x in xs]
            found = self.enter(equation.params["jaxpr"], [*constants, *carry, *steps])
            for old, new in zip(carry, found, strict=False):
                _join(old.axes, new.axes)
            for result, own in zip(results, found, strict=True):
                _join(result.axes[::-1], own.axes[::-1])
            return results
        if name == "cond":
            for branch in equation.params["branches"]:
                for result, own in zip(results, self.enter(branch, operands[1:]), strict=True):
                    _join(result.axes, own.axes)
            return results
        if not operands:
            return results
        for result in results:
            self.pair(name, equation.params, operands, result.axes)
        return [dataclasses.replace(result, codes=self.codes(equation, operands)) for result in results]

    def pair(self, name: str, params: Any, operands: list[_Array], result: Sequence[_Axis]) -> None:
        first = operands[0].axes
        if name in _ALIGNED:
            for operand in operands:
                _join(operand.axes, result)
        elif name == "broadcast_in_dim":
            _join(first, (result[number] for number in params["broadcast_dimensions"]))
        elif name == "transpose":
            _join((first[number] for number in params["permutation"]), result)
        elif name in ("reshape", "squeeze"):
            before, after = ([axis for axis in axes if axis.size != 1] for axes in (first, result))
            if [axis.size for axis in before] == [axis.size for axis in after]:
                _join(before, after)
        elif name.startswith("reduce_") and "axes" in params:
            _join(_without(first, params["axes"]), result)
        elif name in ("stack", "unstack"):
            for operand in operands:
                long, short = (result, operand.axes) if name == "stack" else (operand.axes, result)
                _join(_without(long, [params["axis"]]), short)
        elif name == "dot_general":
            (left, right), (left_batch, right_batch) = params["dimension_numbers"]
            second = operands[1].axes
            _join((first[k] for k in (*left, *left_batch)), (second[k] for k in (*right, *right_batch)))
            free = *_without(first, left, left_batch), *_without(second, right, right_batch)
            _join([*(first[k] for k in left_batch), *free], result)
        elif name == "dynamic_slice":
            _join(first, result)
            self.index(first, [index.codes[0] for index in operands[1:]])
        elif name == "gather":
            numbers = params["dimension_numbers"]
            kept = _without(first, numbers.collapsed_slice_dims, numbers.operand_batching_dims)
            _join(kept, (result[number] for number in numbers.offset_dims))
            _join(operands[1].axes[:-1], _without(result, numbers.offset_dims))
            self.index([first[number] for number in numbers.start_index_map], operands[1].codes)
        elif name.startswith("scatter"):
            _join(first, result)
            self.index([first[k] for k in params["dimension_numbers"].scatter_dims_to_operand_dims], operands[1].codes)

    def index(self, axes: Sequence[_Axis], codes: Sequence[str | None]) -> None:
        if len(axes) == len(codes):
            self.indexed += [(name, axis) for name, axis in zip(codes, axes, strict=True) if name]

    def codes(self, equation: JaxprEqn, operands: list[_Array]) -> tuple[str | None, ...]:
        name, first = equation.primitive.name, operands[0]
        if name == "convert_element_type" and jnp.issubdtype(equation.params["new_dtype"], jnp.floating):
            self.as_numbers.update(filter(None, first.codes))
            return (None,)
        if name == "select_n":
            # JAX adds the size to a negative index in this way.
            return operands[1].codes
        side_by_side = name == "concatenate" and equation.params["dimension"] == len(first.axes) - 1
        if side_by_side and all(operand.axes[-1].size == 1 for operand in operands):
            return tuple(operand.codes[0] for operand in operands)
        return first.codes if name in _COPIES else (None,)


class Dimensions(NamedTuple):
    """``of`` has, for each axis of a variable, an input that indexes it, or None.

    The inputs of each of the ``groups`` index one dimension, so they must share their labels. ``along`` has, for a
    variable with one axis, the inputs that lie along it.
    """

    of: dict[str, tuple[str | None, ...]]
    groups: tuple[tuple[str, ...], ...]
    along: dict[str, tuple[str, ...]]


def dimensions(target: Conditioned) -> Dimensions:
    """It raises an error if the model computes with the codes of a labelled input."""
    names, program = tuple(labels_of(target)), traced_within(target.program)
    return _dimensions(program, names) if names and program else Dimensions({}, tuple((name,) for name in names), {})


def arrays_along(target: Conditioned) -> dict[str, tuple[tuple[str, ...], ...]]:
    """For each axis of each variable, the keys of the data whose first axis it is."""
    if (program := traced_within(target.program)) is None:
        return {}
    _, inputs, values = _walked(program, ())
    rows = {key: array.axes[0].root for key, array in inputs.items() if array.axes}
    return {
        name: tuple(tuple(key for key in rows if rows[key] is axis.root) for axis in array.axes)
        for name, array in values.items()
    }


def _walked(program: Traced, names: tuple[str, ...]) -> tuple[_Walk, dict[str, _Array], dict[str, _Array]]:
    """The walk, and the axes of the data and of the variables. The inputs with these ``names`` hold codes."""
    outline, walk = program.current(), _Walk()
    inputs = {
        name: _Array(tuple(map(_Axis, shape)), (name if name in names else None,))
        for name, shape, _ in program.signature.arrays
    }
    results = walk.enter(outline.jaxpr, [*inputs.values(), *[_Array(())] * len(Point._fields)])
    values = {}
    for site in jax.tree.unflatten(jax.tree.structure(outline.sites), results):
        if site.arrays:
            values[site.name], *others = site.arrays
            walk.as_numbers.update(name for other in others for name in other.codes if name)
            for other in others:
                if [axis.size for axis in other.axes] == [axis.size for axis in values[site.name].axes]:
                    _join(other.axes, values[site.name].axes)
    return walk, inputs, values


@functools.lru_cache(maxsize=256)
def _dimensions(program: Traced, names: tuple[str, ...]) -> Dimensions:
    walk, inputs, values = _walked(program, names)
    for name in sorted(walk.as_numbers):
        raise DataError(
            f"{name} holds labels, but the model computes with it as with numbers. Use it as an index, as in "
            f"effect[{name}], or convert it to numbers first."
        )
    own = {name: _Axis(0) for name in names}
    first: dict[_Axis, str] = {}
    for name, axis in walk.indexed:
        _join([own[name]], [own[first.setdefault(axis.root, name)]])
    group = {name: tuple(other for other in names if own[other].root is own[name].root) for name in names}
    of = {
        name: tuple(group[first[a.root]][0] if a.root in first else None for a in x.axes) for name, x in values.items()
    }
    roots = {name: [axis.root for axis in inputs[name].axes] for name in names if name in inputs}
    along = {
        variable: tuple(name for name in roots if roots[name] == [x.axes[0].root])
        for variable, x in values.items()
        if len(x.axes) == 1
    }
    return Dimensions(
        {name: axes for name, axes in of.items() if any(axes)}, tuple(dict.fromkeys(group.values())), along
    )


def dims_and_coords(target: Conditioned) -> tuple[dict[str, tuple[str | None, ...]], dict[str, tuple[Any, ...]]]:
    """For the variables that have labels: the dimension along each axis, or None. And each dimension's labels.

    The labels of a variable's missing entries are their positions in it.
    """
    coords, dims = {name: own.values for name, own in labels_of(target).items()}, {}
    for name, axes in dimensions(target).of.items():
        pairs = zip(axes, target.variables[name].shape, strict=True) if name in target.variables else ()
        if any(own := tuple(dim if dim and len(coords[dim]) == size else None for dim, size in pairs)):
            dims[name] = own
    for gap in gaps_of(target.program).values():
        if gap.latent and not is_tracer(index := target.data[gap.index_key]):
            places = np.column_stack(np.unravel_index(index, target.data[gap.slots_key].shape or (1,))).tolist()
            coords[dim := f"{gap.latent}_at"] = tuple(", ".join(map(str, at)) if at[1:] else at[0] for at in places)
            dims[gap.latent] = (dim, *[None] * (len(target.variables[gap.latent].shape) - 1))
    return dims, coords


def labelled_alike(target: Conditioned, draws: V) -> V:
    """The draws, unless they say that their entries have other labels than the target's."""
    theirs: Any = getattr(draws, "coords", None)
    for dim, labels in dims_and_coords(target)[1].items() if theirs else ():
        if dim in theirs and theirs[dim] != labels:
            remedy = f"Give {dim} as a categorical column with the categories draws.coords[{dim!r}]."
            raise DataError(
                f"The draws have other labels along {dim} than this target, so their entries are not its entries. "
                + (remedy if dim in labels_of(target) else "Give the new data to predict on the draws' own target.")
            )
    return draws
