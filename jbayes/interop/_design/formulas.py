"""Parsing formulas, so that they hold only columns, arithmetic and known functions.

A term is read as Python, where a column called ``class``, ``log`` or ``Sepal.Length`` means something else.
So each name is replaced by a placeholder first, and no text from a file is ever part of the code.
"""

from __future__ import annotations

import ast
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import formulaic
import numpy as np
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import Token
from formulaic.transforms import TRANSFORMS, stateful_transform

from jbayes import basis
from jbayes._tables import Column, Table, quoted, read_column, tidy
from jbayes.errors import ModelError
from jbayes.models import suggest


def inputs_among(arguments: Sequence[Any]) -> np.ndarray:
    """The leading arguments of a call, which are columns, side by side."""
    columns = itertools.takewhile(lambda value: hasattr(value, "shape"), arguments)
    return np.column_stack([np.asarray(column * 1.0, float) for column in columns])


def _basis_term(factory: Callable[..., basis.Basis]) -> Any:
    """The leading arguments are columns, and the rest are the factory's. The state holds the learned basis."""

    @stateful_transform
    def term(*arguments: Any, _state: Any = None, **options: Any) -> dict[int, np.ndarray]:
        x = inputs_among(arguments)
        if "basis" not in _state:
            _state["basis"] = factory(*arguments[x.shape[1] :], **options).learn(x)
        return dict(enumerate(np.asarray(_state["basis"](x)).T))

    return term


# The bases of jbayes as functions of formulas, such as bspline(x, 8).
_BASIS_NAMES = "bspline", "fourier", "gaussian", "polynomial", "sigmoid", "wavelet"
BASES = {name: _basis_term(getattr(basis, name)) for name in _BASIS_NAMES}
_ELEMENTWISE = ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos", "tan", "tanh")
# These look at all the rows, so they must see only the rows that are used.
_LEARNED = ("center", "scale", "standardize", "poly", "bs", "cr", "cc", "C", "Treatment", "Sum")
FUNCTIONS = {name: getattr(np, name) for name in _ELEMENTWISE} | {name: TRANSFORMS[name] for name in ("I", *_LEARNED)}
FUNCTIONS |= BASES
# The bases, whose functions are shrunk one by one; and all the functions that keep what they have learned.
SHRUNK = frozenset(("bs", "cr", "cc", *BASES))
STATEFUL = SHRUNK | {"center", "scale", "standardize", "poly"}

# R's functions that have another name here.
_FROM_R = dict.fromkeys(("factor", "as.factor", "as.character", "as.ordered", "ordered"), "For categories, write C({})")
_FROM_R |= dict.fromkeys(("as.numeric", "as.integer", "as.double"), "Convert the column in the frame, and write {}")
_FROM_R |= {
    "relevel": "For another baseline, write C({}, Treatment('name'))",
    "ns": "For a natural spline, write cr({}, df=5)",
    "interaction": "For an interaction, write a:b",
}
_CONSTANTS = {"True": "True", "False": "False", "None": "None", "np.pi": f"({np.pi!r})"}
_SYNTAX = (ast.Expression, ast.Call, ast.keyword, ast.Name, ast.Load, ast.Constant, ast.List, ast.Tuple)
_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop)
_TOKEN = re.compile(
    r"""
      (?P<literal> "[^"]*" | '[^']*' | %in% | (\d+\.?\d*|\.\d+)([eE][-+]?\d+)?(?![\w.]) )
    | (?P<function> [\w.]+ ) \s* (?=\()
    | (?P<keyword> \w+ ) (?=\s*=[^=])
    | `(?P<quoted> [^`]+ )`
    | (?P<name> [\w.]+ )
    """,
    re.VERBOSE,
)
_PLACEHOLDER = re.compile(r"_jbayes_\d+_(?:levels_)?")
_AT_CODING = re.compile(r"\bC ?\((?:[^()]|\([^()]*\))*(, ?|contrasts ?= ?)$")
_EXAMPLE = "Write it as in 'y ~ x + log(z)', with backticks around a name that has spaces or signs."


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """A formula as it was typed, and its parts in terms of the placeholders that ``columns`` maps.

    ``logical`` is that of :class:`Encoding`. If only some terms of ``text`` were parsed, ``part`` has them as typed.
    """

    text: str
    response: str
    terms: Any
    columns: dict[str, Column]
    logical: bool = False
    part: str | None = None

    @property
    def intercept(self) -> bool:
        return any(term.degree == 0 for term in self.terms)

    @property
    def factors(self) -> list[list[str]]:
        """The factors of each term but the intercept."""
        return [[factor.expr for factor in term.factors] for term in self.terms if term.degree]

    def show(self, code: str) -> str:
        """``code`` with the columns' own names."""
        if code in self.columns:
            return self.columns[code].name
        return _PLACEHOLDER.sub(lambda m: self.columns[m[0]].name if m[0] in self.columns else m[0], code)

    def pointwise_parts(self, response: bool = True) -> Iterator[str]:
        """Each expression whose value in a row depends on that row alone, inner ones first."""
        for code in [self.response] * response + [factor for term in self.factors for factor in term]:
            for node in reversed(list(ast.walk(ast.parse(code, mode="eval")))):
                names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
                is_value = isinstance(node, ast.Name | ast.Call | ast.BinOp)
                if is_value and names & self.columns.keys() and names.isdisjoint((*_LEARNED, *BASES)):
                    yield ast.unparse(node)


def has_response(text: str) -> bool:
    """Of a formula that has been parsed before. A ~ may also be in a name, or negate in a call."""
    return any(token.kind is Token.Kind.OPERATOR and "~" in token.token for token in tokenize(text))


def placeholders(code: str) -> list[str]:
    return _PLACEHOLDER.findall(code)


def parse_formula(text: str, table: Table, known: dict[str, Column]) -> Formula:
    """Parse ``text``, reading the columns that it names. ``known`` holds those read so far, and gains the new ones."""
    parsed = _parsed(text, text, table)
    sides = getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)
    if not all(isinstance(side, formulaic.SimpleFormula) for side in sides):
        raise ModelError(f"{text!r} needs a response, one ~ and the terms, with no | outside brackets. {_EXAMPLE}")
    if len(parsed.lhs) != 1 or len(parsed.lhs[0].factors) != 1 or not placeholders(str(parsed.lhs)):
        raise ModelError(f"{text!r} must have one response before the ~. For arithmetic there, write I(a + b).")
    return _formula(text, parsed.lhs[0].factors[0].expr, parsed.rhs, table, known)


def parse_terms(terms: str, table: Table, known: dict[str, Column], text: str) -> Formula:
    """Parse some ``terms`` with no response. Errors quote ``text``, the formula that they are a part of."""
    parsed = _parsed(terms, text, table)
    if not isinstance(parsed, formulaic.SimpleFormula):
        raise ModelError(f"{text!r} needs a response, one ~ and the terms, with no | outside brackets. {_EXAMPLE}")
    return dataclasses.replace(_formula(text, "", parsed, table, known), part=terms)


def _parsed(source: str, text: str, table: Table) -> Any:
    code = _with_placeholders(source, text, table)
    try:
        tokens = [token.token for token in DefaultFormulaParser().get_tokens(code)]
        parsed = formulaic.Formula(code)
    except (FormulaicError, SyntaxError, ValueError, TypeError, AttributeError):
        raise ModelError(f"{text!r} is not a formula. {_EXAMPLE}") from None
    for before, token in itertools.pairwise(tokens):
        if token in ("^", "**") and before != ")":
            raise ModelError(f"In {text!r}, {token} crosses terms and is no power. Write I(x**2) or poly(x, 2).")
    return parsed


def _formula(text: str, response: str, terms: Any, table: Table, known: dict[str, Column]) -> Formula:
    used = placeholders(f"{response} {terms}")
    for name in used:
        if name not in known:
            known[name] = read_column(table, int(name.split("_")[2]), name.endswith("levels_"))
    formula = Formula(text, response, terms, {name: known[name] for name in used})
    for factor in filter(None, [response, *(factor for term in formula.factors for factor in term)]):
        _require_plain(formula, factor)
    return formula


def _with_placeholders(source: str, text: str, table: Table) -> str:
    source = tidy(source)
    in_response: set[int] = set()

    def replace(token: re.Match[str]) -> str:
        before, after = source[: token.start()], source[token.end() :]
        if token["function"]:
            return _function(token["function"], after, text, table)
        if token["keyword"] == "levels":
            raise ModelError(f"In {text!r}, levels= is not supported. For a baseline, write C(x, Treatment('name')).")
        if token["literal"] or token["keyword"] or token["name"] in _CONSTANTS:
            return _CONSTANTS.get(token[0], token[0])
        if token["name"] in ("Sum", "Treatment") and _AT_CODING.search(before):
            return token[0]
        if token["name"] == ".":
            others = [table.find(name) for k, name in enumerate(table.names) if name and k not in in_response]
            return f"({' + '.join(f'_jbayes_{index}_' for index in others) or 1})"
        index = table.find(token["quoted"] or token["name"])
        if "~" not in before:
            in_response.add(index)
        marked = re.search(r"\bC ?\( ?$", before) and re.match(r" ?[,)]", after)
        return f"_jbayes_{index}_" + "levels_" * bool(marked)

    return _TOKEN.sub(replace, source)


def _function(name: str, after: str, text: str, table: Table) -> str:
    """``after`` is the text from the call's opening bracket on."""
    if name.removeprefix("np.") in FUNCTIONS:
        return name.removeprefix("np.")
    for column in table.names:
        if "(" in column and column in text:
            raise ModelError(f"In {text!r}, the name {column!r} needs backticks: write {quoted(column)}.")
    argument = re.match(r"\( ?(`[^`]+`|[\w.]+) ?[,)]", after)
    hint = f"{_FROM_R[name].format(argument[1] if argument else 'x')}." if name in _FROM_R else suggest(name, FUNCTIONS)
    raise ModelError(f"{text!r} calls {name!r}, which is not a function of formulas. {hint}")


def _require_plain(formula: Formula, factor: str) -> None:
    shown = f"In {formula.text!r}, {formula.show(factor)}"
    if not placeholders(factor):
        raise ModelError(f"{shown} names no column. For arithmetic, write I(2 * x). A name goes in backticks.")
    for node in ast.walk(ast.parse(factor, mode="eval")):
        if isinstance(node, ast.keyword) and (node.arg or "_").startswith("_"):
            raise ModelError(f"{shown} has an argument that no function of formulas takes.")
        if isinstance(node, ast.BitXor):
            raise ModelError(f"{shown} has ^, but a power is written **.")
        unknown = isinstance(node, ast.Name) and node.id not in FUNCTIONS and node.id not in formula.columns
        if unknown or not isinstance(node, _SYNTAX + _ARITHMETIC):
            raise ModelError(f"{shown} is not allowed. A term holds columns, arithmetic, comparisons and functions.")
