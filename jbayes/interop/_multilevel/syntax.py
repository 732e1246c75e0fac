"""Taking group terms, offsets, splines and latent series out of a formula, by formulaic's tokens.

What is left, and each expression inside them, is an ordinary formula, which is checked as any other is.
"""

from __future__ import annotations

import ast
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from formulaic.errors import FormulaicError
from formulaic.parser.algos.tokenize import tokenize

from jbayes._tables import quoted, tidy
from jbayes.errors import ModelError

# The calls that are terms of their own, each with its options and their defaults.
_OPTIONS: dict[str, dict[str, Any]] = {"offset": {}, "s": {"k": 20}, "rw": {"shared": False}, "ar": {"shared": False}}
_CALL = re.compile(r"(\w+) ?\((.*)\)", re.S)
_NAME = re.compile(r"`([^`]+)`|(?![\d.]+$)([\w.]+)")
_PIECE = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'|.""", re.S)


@dataclasses.dataclass(frozen=True)
class GroupTerm:
    """``(slopes | a:b)``, where ``columns`` names a and b."""

    slopes: str
    columns: tuple[str, ...]
    correlated: bool


@dataclasses.dataclass(frozen=True)
class CallTerm:
    """``function(argument, **options)``."""

    function: str
    argument: str
    options: dict[str, Any]

    @property
    def name(self) -> str:
        return f"{self.function}({self.argument.replace('`', '')})"


@dataclasses.dataclass(frozen=True)
class Syntax:
    """A formula's ``text`` in parts. ``fixed`` has the ordinary terms."""

    text: str
    response: str
    fixed: str
    groups: tuple[GroupTerm, ...] = ()
    calls: tuple[CallTerm, ...] = ()

    @property
    def is_ordinary(self) -> bool:
        return not (self.groups or self.calls or call_in(self.response)[0] in ("cbind", "ordered"))


def call_in(text: str) -> tuple[str, list[str]]:
    """The function and the arguments of ``text`` if it is one call, and otherwise an empty name."""
    if not (found := _CALL.fullmatch(text.strip())):
        return "", []
    arguments, depth = [""], 0
    for piece in _PIECE.findall(found[2]):
        depth += (piece in ("(", "[")) - (piece in (")", "]"))
        if depth < 0:
            return "", []
        if piece == "," and not depth:
            arguments.append("")
        else:
            arguments[-1] += piece
    return found[1], [argument.strip() for argument in arguments]


def column_in(text: str) -> str | None:
    """The name of a column, if ``text`` is no more than that, bare or in ``C()``."""
    function, arguments = call_in(text)
    found = _NAME.fullmatch(arguments[0] if function == "C" and len(arguments) == 1 else text.strip())
    return found and (found[1] or found[2])


def literal(code: str, text: str) -> Any:
    try:
        return ast.literal_eval(code.strip())
    except (ValueError, SyntaxError):
        raise ModelError(f"In {text!r}, {code.strip()} must be a plain value, such as 3, True or 'low'.") from None


def split(text: str) -> Syntax:
    """Text that is no formula at all comes back whole, for ``parse_formula`` to explain."""
    source = tidy(text)
    try:
        tokens: list[Any] = list(tokenize(source))
    except FormulaicError:
        return Syntax(text, "", source)
    tilde = next((k for k, token in enumerate(tokens) if _operator(token).startswith("~")), None)
    if tilde is None:
        return Syntax(text, "", source)
    groups, calls, fixed, start = list[GroupTerm](), [], "", tokens[tilde].source_start + 1
    for first, last in _special_spans(tokens, tilde, text):
        begin, end = tokens[first].source_start, tokens[last].source_end + 1
        if first == last:
            calls.append(_call_term(source[begin:end], text))
        else:
            groups += _group_terms(tokens[first : last + 1], source, text)
        before = source[start:begin].rstrip()
        fixed, start = fixed + (before[:-1] if before.endswith("+") else "1"), end
    response = source[: tokens[tilde].source_start].strip()
    return Syntax(text, response, (fixed + source[start:]).strip(), tuple(groups), tuple(calls))


def with_dot_expanded(terms: str, names: Sequence[str]) -> str:
    """``terms`` with these columns in place of a dot."""
    for token in reversed(list[Any](tokenize(terms))):
        if token.token == "." and terms[token.source_start] == ".":
            others = " + ".join(map(quoted, names)) or "1"
            terms = f"{terms[: token.source_start]}({others}){terms[token.source_end + 1 :]}"
    return terms


def _operator(token: Any) -> str:
    return token.token if token.kind.value == "operator" else ""


def _special_spans(tokens: list[Any], tilde: int, text: str) -> Iterator[tuple[int, int]]:
    """The first and the last token of each group term and special call."""
    opened, barred = [], set()
    for k, token in enumerate(tokens[tilde + 1 :], tilde + 1):
        kind, first = token.kind.value, None
        if kind == "context" and token.token == "(":
            opened.append(k)
        elif kind == "context" and opened:
            first = start if (start := opened.pop()) in barred else None
        elif "|" in _operator(token) and opened:
            barred.add(opened[-1])
        elif kind == "python" and call_in(token.token)[0] in _OPTIONS:
            first = k
        if first is None:
            continue
        added = _operator(tokens[first - 1]) in ("+", "~", "~+")
        if opened or not added or (k + 1 < len(tokens) and _operator(tokens[k + 1])[:1] not in ("+", "-")):
            shown = token.token if first == k else "a group term"
            raise ModelError(f"In {text!r}, {shown} must stand on its own, joined to the other terms by +.")
        yield first, k


def _group_terms(tokens: list[Any], source: str, text: str) -> list[GroupTerm]:
    """``(1 | a/b)`` is ``(1 | a) + (1 | a:b)``."""
    at = next(k for k, token in enumerate(tokens) if "|" in _operator(token))
    bar, factors = tokens[at], tokens[at + 1 : -1]
    slopes, signs = source[tokens[0].source_start + 1 : bar.source_start].strip(), list(map(_operator, factors[1::2]))
    names: list[Any] = [token.token if token.kind.value == "name" else column_in(token.token) for token in factors[::2]]
    if not (slopes and bar.token in ("|", "||") and len(factors) % 2 and all(names) and {*signs} <= {":", "/"}):
        shown = source[tokens[0].source_start : tokens[-1].source_end + 1]
        raise ModelError(
            f"In {text!r}, {shown} is no group term. Write (1 | g), (x | g), (x || g), (1 | a/b) or (1 | a:b), where "
            "g, a and b are the bare names of columns."
        )
    ends = [k + 1 for k, sign in enumerate([*signs, "/"]) if sign == "/"]
    return [GroupTerm(slopes, tuple(names[:end]), bar.token == "|") for end in ends]


def _call_term(call: str, text: str) -> CallTerm:
    function, (argument, *others) = call_in(call)
    options = dict(_OPTIONS[function])
    usage = f"{function}({', '.join(itertools.chain('x', (f'{name}={value}' for name, value in options.items())))})"
    for other in others:
        name, equals, code = (part.strip() for part in other.partition("="))
        if not equals or name not in options or type(value := literal(code, text)) is not type(options[name]):
            raise ModelError(f"In {text!r}, {call} cannot take {other!r}. It is written {usage}.")
        options[name] = value
    if not argument:
        raise ModelError(f"In {text!r}, {call} needs a column. It is written {usage}.")
    return CallTerm(function, argument, options)
