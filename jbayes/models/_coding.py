"""Turning labels into codes: those of a fit's inputs, and those of new inputs in the same way."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from jbayes.errors import DataError, ModelError
from jbayes.models import _evaluate
from jbayes.models._axes import dimensions
from jbayes.models._conditioned import Conditioned, T
from jbayes.models._conditioning import condition
from jbayes.models._labels import Column, Labels, as_column, count_name, is_text, labels_of, relabelled
from jbayes.models._program import Values, suggest

# An error lists up to this many labels.
_LISTED_LABELS = 20


def coded(target: T, values: Values, example: Callable[[Values], Values] = dict) -> tuple[T, dict[str, Any]]:
    """The target with the labels of its inputs, and the ``values`` with codes in their place.

    ``example(values)`` gives those of one data set.
    """
    inputs = target.program.labelled_inputs
    columns = {name: as_column(name, value) for name, value in values.items() if name in inputs and is_text(value)}
    earlier = {name: Column(target.data[name], own) for name, own in labels_of(target).items() if name not in values}
    target = relabelled(target, dict.fromkeys(labels_of(target).keys() & values.keys()))
    if not (columns or earlier):
        return target, dict(values)

    def under(labels: Mapping[str, Labels]) -> tuple[T, dict[str, Any]]:
        moved = {name: column.under(labels[name]) for name, column in earlier.items() if column.labels != labels[name]}
        counts = _counts(target, {name: labels[name] for name in (*columns, *moved)}, values)
        own = dataclasses.replace(target, constants=tuple({**dict(target.constants), **counts}.items()))
        codes = {name: column.under(labels[name]) for name, column in columns.items()}
        return relabelled(_evaluate.observe(own, moved), labels), {**values, **codes}

    labels = {name: column.labels for name, column in (earlier | columns).items()}
    draft, plain = under(labels)
    for group in dimensions(condition(draft, example(plain), checked=False)).groups:
        labels |= dict.fromkeys(group, _union([labels[name] for name in group]))
    return under(labels)


def _counts(target: Conditioned, labels: Mapping[str, Labels], given: Collection[str]) -> dict[str, int]:
    """The numbers of labels that the model takes as inputs, unless they are given."""
    wanted = {*target.program.labelled_inputs} - {*given}
    return {count_name(name): len(own.values) for name, own in labels.items() if count_name(name) in wanted}


def _union(each: Sequence[Labels]) -> Labels:
    """In the order of any that holds them all, and otherwise sorted."""
    longest = max(each, key=lambda own: len(own.values))
    whole = longest.joined(value for own in each for value in own.values)
    with contextlib.suppress(TypeError):
        return longest if whole == longest else Labels(tuple(sorted(whole.values)))
    return whole


def recoded(
    target: Conditioned, inputs: Values, kept: Collection[str], lengthen: Collection[str]
) -> tuple[dict[str, Any], dict[str, Labels]]:
    """New inputs with the target's codes in the place of labels; and the labels, with any new ones last.

    A new label is an error unless each ``kept`` variable that it indexes is to be lengthened.
    """
    known, plain = labels_of(target), dict(inputs)
    for name in inputs.keys() - known.keys():
        if name in target.program.labelled_inputs and is_text(inputs[name]):
            raise DataError(f"{name} held numbers in the fit, so it takes no labels now. Give it the same codes.")
    columns = {name: as_column(name, value) for name, value in inputs.items() if name in known}
    if not columns:
        return plain, known
    found, labels = dimensions(target), dict(known)
    for group in found.groups:
        indexed = [name for name, axes in found.of.items() if group[0] in axes and name in target.latent]
        needed = [name for name in indexed if name in kept and name not in lengthen]
        each = []
        for name in (name for name in group if name in columns):
            if new := [value for value in columns[name].used if value not in known[name].codes]:
                _require_room(name, new[0], known[name], needed, bool(indexed or lengthen), lengthen)
                each.append(Labels(tuple(new)))
        if each:
            labels |= dict.fromkeys(group, known[group[0]].joined(_union(each).values))
    grown = {name: own for name, own in labels.items() if own != known[name]}
    codes = {name: column.under(labels[name]) for name, column in columns.items()}
    return {**plain, **codes, **_counts(target, grown, inputs)}, labels


def _require_room(
    name: str, new: Any, known: Labels, needed: list[str], provided: bool, lengthen: Collection[str]
) -> None:
    if isinstance(new, str) != isinstance(known.values[0], str):
        raise DataError(f"{name} is {new!r}, but in the fit it held labels such as {known.values[0]!r}. Give labels.")
    if needed or not provided:
        hint = suggest(str(new), list(map(str, known.values)))
        hint = hint if hint.startswith("Did") or len(known.values) <= _LISTED_LABELS else "See target.coords."
        option = f"lengthen={[*lengthen, *needed]}" if needed else f"in lengthen= the variables that {name} indexes"
        raise DataError(
            f"{name} has the label {new!r}, which the fit has not seen. {hint} For a new group, pass {option}."
        )


def require_entries(fitted: Conditioned, target: Conditioned, labels: Mapping[str, Labels]) -> None:
    """Raise an error if a latent variable of the ``target`` at new inputs has no entry for a new label."""
    known = labels_of(fitted)
    for name, axes in dimensions(fitted).of.items():
        for dim, size in zip(axes, target.variables[name].shape, strict=False) if name in target.latent else ():
            if dim and labels[dim] != known[dim] and size < len(labels[dim].values):
                raise ModelError(
                    f"{name} has {size} entries, but {dim} now has {len(labels[dim].values)} labels. Take its size "
                    f"from an argument named {count_name(dim)}, which is the number of labels."
                )
