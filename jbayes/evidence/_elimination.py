"""Which variables are integrated out exactly. Blocks that share no term of the density integrate one by one."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Collection, Iterator, Sequence

from numpyro.distributions import constraints

from jbayes.evidence._integrals import Integral, integral_of
from jbayes.mcmc import states_of
from jbayes.planner import (
    EVERYWHERE,
    MIXTURES,
    Block,
    Gaussian,
    Graph,
    Layout,
    Scales,
    System,
    Unproved,
    discrete_block,
    has_matrix_prior,
    has_proportion_prior,
    is_positive,
    layouts,
    matrix_block,
    proportion_block,
    prove_jointly_gaussian,
    require_affordable,
    scale_block,
)

# Discrete variables that are all that is left are summed over, up to this many joint states.
MOST_STATES = 2**16


def count_states(graph: Graph, names: Collection[str]) -> float:
    """The number of joint states of these variables, or ∞ if it is not finite or too large to sum over."""
    variables = [graph.variables[name] for name in names]
    if any(states_of(variable) is None for variable in variables):
        return math.inf
    bits = sum(variable.size * math.log2(len(states_of(variable) or ())) for variable in variables)
    return round(2**bits) if bits <= math.log2(MOST_STATES) else math.inf


@functools.lru_cache(maxsize=256)
def eliminate(graph: Graph, names: tuple[str, ...], keep_prior: bool, may_sum: bool) -> tuple[Integral, ...]:
    """The integrals over some of ``names`` that leave the least to do.

    With ``keep_prior``, no parent of a variable that is left goes, so the prior of what is left stays known. Without
    ``may_sum``, leaving a few discrete states is no better than leaving many.
    """
    by_size = sorted(names, key=lambda name: -graph.variables[name].size)
    discrete = [name for name in by_size if graph.variables[name].discrete]
    continuous = [name for name in by_size if name not in discrete]
    real = [name for name in continuous if graph.variables[name].support is constraints.real]
    orders = ([*discrete, *continuous], [*discrete, *real, *continuous], [*real, *continuous, *discrete], continuous)

    def cost(integrals: tuple[Integral, ...]) -> tuple[int, int]:
        left = _left(names, integrals)
        sampled = any(name in discrete for name in left)
        rank = 0 if not left or (may_sum and count_states(graph, left) < math.inf) else 1 + sampled
        return rank, sum(graph.variables[name].unconstrained_size or graph.variables[name].size for name in left)

    return min((_settled(graph, names, list(dict.fromkeys(order)), keep_prior) for order in orders), key=cost)


def _left(names: Sequence[str], integrals: Sequence[Integral]) -> list[str]:
    return [name for name in names if not any(name in integral.names for integral in integrals)]


def _settled(graph: Graph, names: Sequence[str], order: list[str], keep_prior: bool) -> tuple[Integral, ...]:
    """A variable stays if it moves the support of one that stays, or with ``keep_prior`` its prior."""
    while True:
        integrals = tuple(_greedily(graph, order))
        left = _left(names, integrals)
        needy = (name for name in left if keep_prior or graph.variables[name].support is None)
        if not (needed := {parent for name in needy for parent in graph.terms[name].parents} & {*names} - {*left}):
            return integrals
        order = [name for name in order if name not in needed]


def _greedily(graph: Graph, order: Sequence[str]) -> Iterator[Integral]:
    taken: set[str] = set()

    def is_free(name: str) -> bool:
        return taken.isdisjoint(term.name for term in graph.touching([name]))

    for name in order:
        if not is_free(name):
            continue
        found = []
        if system := _gaussian_system(graph, name, list(filter(is_free, order))):
            found.append(_integral(graph, Block(system.layout.names, Gaussian(system), "", "")))
            found += [_shared_scale(graph, system, other) for other in filter(is_free, order)]
        elif block := _single(graph, name):
            found.append(_integral(graph, block))
        for integral in list(filter(None, found))[:2]:
            taken.update(term.name for term in graph.touching(integral.names))
            yield integral


def _integral(graph: Graph, block: Block, spent: int = 0) -> Integral | None:
    shapes = {name: graph.variables[name].shape for name in block.names}
    return integral_of(block.kernel, shapes, spent)  # type: ignore[arg-type]


def _gaussian_system(graph: Graph, first: str, others: Sequence[str]) -> System | None:
    """The largest Gaussian block that grows from one variable."""
    layout: Layout | None = None
    chosen: list[str] = []
    for name in dict.fromkeys([first, *others]):
        real = graph.variables[name].support is constraints.real
        if real and not any(term.kind in MIXTURES for term in graph.touching([name])):
            with contextlib.suppress(Unproved):
                layout = _one_layout(graph, [*chosen, name])
                chosen.append(name)
        if layout is None:
            return None
    return None if layout is None else System(graph, layout)


def _one_layout(graph: Graph, names: list[str]) -> Layout:
    """Of crossed groupings, the largest stays sparse and the others become dense columns."""
    prove_jointly_gaussian(graph, names)
    first = layouts(graph, names)[0]
    dense = {name: graph.variables[name].shape for name in names if name not in first.grouped}
    require_affordable(graph, list(dense))
    return Layout(dense, first.grouped, first.sizes)


def _single(graph: Graph, name: str) -> Block | None:
    prior = graph.terms[name]
    with contextlib.suppress(Unproved):
        if graph.variables[name].discrete:
            return discrete_block(graph, name)
        if has_proportion_prior(prior):
            return proportion_block(graph, name)
        if has_matrix_prior(prior):
            return matrix_block(graph, name)
        if is_positive(graph.variables[name].support):
            return scale_block(graph, name, (), ())
    return None


def _shared_scale(graph: Graph, system: System, name: str) -> Integral | None:
    """The Gaussian-Gamma case: one number scales every term of the block, so it stays Gamma once the block is gone."""
    if graph.variables[name].size != 1 or not is_positive(graph.variables[name].support):
        return None
    if (block := _single(graph, name)) is None or not isinstance(block.kernel, Scales):
        return None
    terms = [factor.term for factor in system.factors]
    shares = [share for share in block.kernel.shares if share.term in terms]
    whole = all(share.power.route == EVERYWHERE for share in shares)
    spent = sum(system.layout.sizes[other] for other in system.layout.names)
    return _integral(graph, block, spent) if whole and len(shares) == len(terms) else None
