"""Draws as ArviZ takes them."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro

from jbayes._core import variates
from jbayes._core.extras import optional
from jbayes._core.inputs import warn
from jbayes._core.precision import precision_scope
from jbayes.errors import DataError, ThinningWarning
from jbayes.models import Target, gaps_of, member_of, suggest, untraced, without_gaps

# By default, the groups with a number for each draw and observation are thinned to this many numbers each.
MAX_SIZE = 1 << 26


def to_arviz(
    draws: Any, key: Any, dims: Mapping[str, Sequence[str]], coords: Mapping[str, Any], pointwise: bool, max_size: int
) -> Any:
    arviz = optional("arviz", "arviz", "to_arviz")
    if not draws._stored:
        raise DataError("No draws were kept, so there is nothing for ArviZ. Name some variables in keep=.")
    import xarray

    every = {} if draws.target is None else member_of(draws.target).variables
    known = [*draws, *(name for name, variable in every.items() if variable.role == "observed")]
    for name in (name for name in dims if name not in known):
        raise DataError(f"dims names {name!r}, which is no variable of these draws. {suggest(str(name), known)}")
    given = {name: [own] if isinstance(own, str) else list(own) for name, own in dims.items()}
    named = _plates(draws.target) | draws.dims | given
    labels = {"data_set": list(draws.labels or ()), **draws.coords, **coords}

    def dataset(arrays: Mapping[str, Any], numbers: Any) -> xarray.Dataset:
        sampled = [] if numbers is None else ["chain", "draw"]
        leading, variables = ["data_set"] * draws.batched + sampled, {}
        for name, array in arrays.items():
            # A pointwise log density lacks the axes of an event.
            own = [*named.get(name, []), *[None] * np.ndim(array)][: np.ndim(array) - len(leading)]
            variables[name] = [*leading, *(dim or f"{name}_dim_{k}" for k, dim in enumerate(own))], np.asarray(array)
        data = xarray.Dataset(variables)
        ticks = {dim: numbers if dim == "draw" else labels.get(f"{dim}", range(n)) for dim, n in data.sizes.items()}
        data = data.assign_coords({dim: np.asarray(values) for dim, values in ticks.items()})
        return data.transpose(*sampled, ...).assign_attrs(inference_library="jbayes")

    used: list[str] = []
    datasets, thinning = {}, _Thinning(draws, max_size)
    for group, arrays, numbers, hidden in _groups(draws, key, pointwise, thinning):
        try:
            data = dataset(arrays, numbers)
        except ValueError as error:
            raise DataError(f"dims or coords do not fit the shapes of the variables: {error}") from None
        used += map(str, data.dims)
        if arrays:
            datasets[group] = _without_hidden(data, hidden, draws.batched) if hidden else data
        # What has been copied is let go before the next group is computed.
        arrays.clear()
        del data
    for dim in (dim for dim in coords if dim not in used):
        raise DataError(f"coords names {dim!r}, which is no dimension. Give it in dims too. {suggest(str(dim), used)}")
    if thinning.sentences:
        advice = "Raise max_size for more."
        warn(
            " ".join([f"Some groups would hold over {max_size:,} numbers.", *thinning.sentences, advice]),
            ThinningWarning,
        )
    tree = xarray.DataTree.from_dict(datasets)
    return arviz.from_datatree(tree) if arviz.__version__.startswith("0.") else tree


def _without_hidden(data: Any, hidden: Mapping[str, Any], batched: bool) -> Any:
    """A data set of pointwise log densities without the masked points, which ArviZ would count as observations.

    Points on several axes are put on one. A point that is masked in only some data sets of a batch stays.
    """
    arrays = {name: data[name] for name in data}
    for name, flags in hidden.items():
        array, flags = arrays.pop(name), flags.all(0) if batched else flags
        axes = array.dims[array.ndim - flags.ndim :]
        if len(axes) > 1 and flags.any():
            array = array.stack({f"{name}_point": axes}).reset_index(f"{name}_point")
            array = array.rename({axis: f"{name}_{axis}" for axis in axes})
        if axes and flags.any():
            array = array.isel({(axis := array.dims[-1]): ~flags.ravel()})
            # Variables that share an axis must have the same points on it.
            others = (other for other in arrays.values() if axis in other.dims)
            if any(not other[axis].equals(array[axis]) for other in others):
                array = array.rename({axis: f"{name}_{axis}"})
        if not flags.all():
            arrays[name] = array
    return type(data)(arrays, attrs=data.attrs)


def _hidden_points(target: Any, log_likelihood: Mapping[str, Any], batched: bool) -> dict[str, np.ndarray]:
    """For each variable with masked points, which they are: those that count 0 in every draw."""
    variables, sampled = member_of(target).variables, (int(batched), 1 + batched)
    flags = {name: (terms == 0).all(sampled) for name, terms in log_likelihood.items() if variables[name].masked}
    return {name: own for name, own in flags.items() if own.any()}


def _blanked(array: Any, flags: np.ndarray) -> np.ndarray:
    """With NaN where the flags of its leading axes are set, and in the masked entries of a masked array."""
    flags = np.expand_dims(flags, tuple(range(flags.ndim, np.ndim(array)))) | np.ma.getmask(array)
    return np.where(flags, np.nan, np.ma.getdata(array))


class _Thinning:
    """Evenly thinned draws for what is too large, and the sentences that say so."""

    def __init__(self, draws: Any, max_size: int) -> None:
        self.draws, self.max_size = draws, max_size
        self.shape = next(iter(draws._stored.values())).shape[: 2 + draws.batched]
        self.sentences: list[str] = []

    def stride(self, size: int) -> int:
        """For what has ``size`` numbers in each draw of each data set."""
        most = max(1, self.max_size // max(1, math.prod(self.shape[:-1]) * size))
        return -(-self.shape[-1] // most)

    def latent(self, stride: int) -> dict[str, Any]:
        index = (slice(None),) * (1 + self.draws.batched) + (np.s_[::stride],)
        return {name: self.draws[name][index] for name in self.draws.target.latent}

    def numbers(self, stride: int, what: str) -> np.ndarray:
        numbers = np.arange(0, self.shape[-1], stride)
        self.sentences += [f"{what} {len(numbers):,} of each chain's {self.shape[-1]:,} draws."] * (stride > 1)
        return numbers


class _Group(NamedTuple):
    """``numbers`` are those of its draws, and ``hidden`` flags the points that are to be left out of it."""

    name: str
    arrays: dict[str, Any]
    numbers: np.ndarray | None
    hidden: Mapping[str, np.ndarray] | None = None


def _groups(draws: Any, key: Any, pointwise: bool, thinning: _Thinning) -> Iterator[_Group]:
    """The smallest derived quantities join the stored draws, for as long as they fit."""
    target, numbers = draws.target, np.arange(thinning.shape[-1])
    sizes = {name: member_of(target).variables[name].size for name in draws if name not in draws._stored}
    ordered = sorted(sizes, key=sizes.__getitem__)
    totals = itertools.accumulate(sizes[name] for name in ordered)
    large = [name for name, total in zip(ordered, totals, strict=True) if thinning.stride(total) > 1]
    yield _Group("posterior", {name: draws[name] for name in draws if name not in large}, numbers)
    means = {
        "acceptance_rate": draws.acceptance_rate,
        "divergence_rate": draws.num_divergent / np.fmax(draws._steps, 1),
    }
    statistics = {name: np.broadcast_to(mean[..., None], thinning.shape) for name, mean in means.items()}
    if target is not None and not draws._running:
        statistics["lp"] = target.log_density(thinning.latent(1))
    yield _Group("sample_stats", statistics, numbers)
    if target is not None:
        yield from _of_observations(draws, key, pointwise, thinning)
    if large:
        stride = thinning.stride(sum(sizes.values()))
        numbers = thinning.numbers(stride, f"The group derived has {', '.join(large)}, in place of posterior, for")
        yield _Group("derived", target.derived(thinning.latent(stride), *large), numbers)


def _of_observations(draws: Any, key: Any, pointwise: bool, thinning: _Thinning) -> Iterator[_Group]:
    target, variables = draws.target, member_of(draws.target).variables
    observed = {n: _blanked(x, np.zeros((), bool)) if np.ma.isMA(x) else x for n, x in target.observations.items()}
    if observed and not draws._running and (pointwise or any(variables[name].masked for name in observed)):
        stride = thinning.stride(sum(own.size for own in variables.values() if own.role == "observed"))
        some = thinning.latent(stride if pointwise else thinning.shape[-1])
        terms = target.log_likelihood(some)
        hidden = _hidden_points(target, terms, draws.batched)
        for name, flags in hidden.items():
            np.copyto(terms[name], np.nan, where=np.expand_dims(flags, (int(draws.batched), 1 + draws.batched)))
            if name in observed:
                observed[name] = _blanked(observed[name], flags)
        if pointwise:
            numbers = thinning.numbers(stride, "log_likelihood and posterior_predictive are for")
            yield _Group("log_likelihood", terms, numbers, hidden)
            if key is None:
                key = (
                    variates.fold_in(variates.as_key(draws._sequel.key), 2**31 - 1)
                    if draws._sequel
                    else jax.random.key(0)
                )
            yield _Group("posterior_predictive", target.predict(key, some, *observed), numbers)
    yield _Group("observed_data", observed, None)


def _plates(target: Any) -> dict[str, list[Any]]:
    """For each site of a NumPyro model, the name of the plate along each axis, or None."""
    found: dict[str, list[Any]] = {}
    if not isinstance(target, Target):
        return found
    # Missing entries change no plate, and NumPyro cannot be told of all of them.
    program, data = without_gaps(untraced(target.program), target.data)
    if gaps_of(target.program):
        target = dataclasses.replace(target, program=program, data=data)
    variables = target.variables

    def run() -> None:
        blanks = {n: jax.numpy.ones(variables[n].shape, int if variables[n].discrete else float) for n in target.latent}
        sites = numpyro.handlers.trace(numpyro.handlers.substitute(target.to_numpyro(), blanks)).get_trace()
        for name, site in ((name, site) for name, site in sites.items() if name in variables):
            shape, events = variables[name].shape, site["fn"].event_dim if "fn" in site else 0
            plates = {len(shape) - events + plate.dim: plate for plate in site.get("cond_indep_stack", ())}
            # A dimension cannot share its name with a variable.
            fitting = {
                k: p.name for k, p in plates.items() if k >= 0 and shape[k] == p.size and p.name not in variables
            }
            found[name] = [fitting.get(axis) for axis in range(len(shape))]

    with precision_scope(np.float64):
        jax.eval_shape(run)
    return found
