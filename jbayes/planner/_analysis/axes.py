"""The axes along which an operation treats entries apart."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from jbayes.planner._analysis.nodes import Node

# For each axis of an operand, the axis of the result that runs along with it, or None if all its entries may be read.
Ties = tuple[int | None, ...]

ENTRYWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    convert_element_type cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt igamma igammac integer_pow
    is_finite le lgamma log log1p log2 logistic lt max min mul ne neg nextafter not one_minus_square or polygamma pow
    regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin
    sinh sqrt square sub tan tanh xor zeta""".split()  # noqa: SIM905
)
_REDUCTIONS = frozenset(["argmax", "argmin", *(f"reduce_{op}" for op in ("sum", "prod", "max", "min", "and", "or"))])
_RUNNING = frozenset(["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"])


def ties(node: Node) -> list[Ties]:
    """The ties of each operand. An entry of the result reads only entries at its own place along the tied axes.

    A tied axis of length 1 is broadcast. An operation that is not listed here ties nothing.
    """
    op, params, ranks = node.op, node.params, [len(operand.shape) for operand in node.inputs]
    if op in ENTRYWISE:
        return [tuple(range(rank)) for rank in ranks]
    if op in _REDUCTIONS or op == "squeeze":
        return [_place(ranks[0], _without(ranks[0], params["dimensions" if op == "squeeze" else "axes"]))]
    if op in _RUNNING or op in ("sort", "concatenate", "rev"):
        along = params["dimensions"] if op == "rev" else [params["axis" if op in _RUNNING else "dimension"]]
        return [tuple(None if axis in along else axis for axis in range(rank)) for rank in ranks]
    if op == "stack":
        return [tuple(_without(rank + 1, [params["axis"]])) for rank in ranks]
    if op == "broadcast_in_dim":
        return [tuple(params["broadcast_dimensions"])]
    if op == "transpose":
        return [_place(ranks[0], params["permutation"])]
    if op == "reshape" and params["dimensions"] is None:
        old, new = ([axis for axis, n in enumerate(x.shape) if n != 1] for x in (node.inputs[0], node))
        if [node.inputs[0].shape[axis] for axis in old] == [node.shape[axis] for axis in new]:
            return [_place(ranks[0], old, new)]
    if op == "dot_general":
        summed, batch = params["dimension_numbers"]
        left, right = (_without(rank, [*summed[k], *batch[k]]) for k, rank in enumerate(ranks))
        count = len(batch[0])
        places = [*range(count), *range(count + len(left), len(node.shape))]
        return [_place(ranks[0], [*batch[0], *left]), _place(ranks[1], [*batch[1], *right], places)]
    if op == "gather":
        return _gather_ties(node)
    if op in ("cholesky", "eigh", "lu"):
        return [_place(ranks[0], range(ranks[0] - 2))]
    if op == "triangular_solve":
        matrices = range(ranks[1] - 2)
        apart = [*matrices, ranks[1] - (1 if params["left_side"] else 2)]
        return [_place(ranks[0], matrices), _place(ranks[1], apart, apart)]
    return [(None,) * rank for rank in ranks]


def _gather_ties(node: Node) -> list[Ties]:
    (operand, indices), numbers = node.inputs, node.params["dimension_numbers"]
    rows = _without(len(node.shape), numbers.offset_dims)
    paired = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    tied = {axis: rows[row] for axis, row in paired}
    sliced = _without(len(operand.shape), [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims])
    for axis, place in zip(sliced, numbers.offset_dims, strict=True):
        if axis not in numbers.start_index_map and node.shape[place] == operand.shape[axis]:
            tied[axis] = place
    return [tuple(map(tied.get, range(len(operand.shape)))), (*rows, None)[: len(indices.shape)]]


def _without(rank: int, axes: Collection[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def _place(rank: int, axes: Sequence[int], places: Sequence[int] | None = None) -> Ties:
    """The ties that put these axes at these places, by default the first ones."""
    return tuple(map(dict(zip(axes, range(len(axes)) if places is None else places, strict=True)).get, range(rank)))
