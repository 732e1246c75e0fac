"""The value of a formula's factor in each row.

formulaic's own evaluation will not do. It hands a learned call its state only once in a factor, so that a second copy
learns again from new rows, and it leaves booleans to NumPy, where + is a logical or.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError

from jbayes._tables import as_numbers
from jbayes.errors import ModelError
from jbayes.interop._design.formulas import FUNCTIONS, STATEFUL, Formula

_Operators = dict[type[ast.AST], Callable[..., Any]]
_ARITHMETIC: _Operators = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, exponent: (1.0 * base) ** exponent,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_COMPARISONS: _Operators = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_LOGIC: _Operators = {ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.Invert: operator.invert}


@contextlib.contextmanager
def computing(formula: Formula, code: str) -> Iterator[None]:
    """Explain a failure of the user's expression. Values that are not finite are looked for afterwards."""
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            yield
    except (FormulaicError, ArithmeticError, LookupError, TypeError, ValueError, AttributeError) as error:
        cause = formula.show(str(error.__cause__ or error).partition("\n")[0]).rstrip(".")
        if isinstance(error.__cause__ or error, TypeError):
            texts = [c.name for name, c in formula.columns.items() if c.is_categorical and name in code]
            cause = f"{texts[0]!r} holds categories, not numbers" if texts else cause
        raise ModelError(f"Cannot compute {formula.text!r}: {cause}.") from None


def evaluate(formula: Formula, code: str, frame: pd.DataFrame, states: dict[str, Any] | None = None) -> Any:
    """The value of an expression that ``parse_formula`` has checked.

    ``states`` has what each learned call has learned, by its text. A call that is not among them learns from these
    rows, and is added.
    """
    with computing(formula, code):
        return _Evaluator(frame, {} if states is None else states, formula.logical)(ast.parse(code, mode="eval").body)


def as_number(value: Any) -> Any:
    """Booleans as 0 and 1, and anything else as it is."""
    numbers = as_numbers(value)
    return numbers.astype(int) if numbers is not value or pd.api.types.is_bool_dtype(value) else value


def _as_truth(value: Any) -> Any:
    number = as_number(value)
    return number != 0 if pd.api.types.is_numeric_dtype(number) else value


class _Evaluator:
    def __init__(self, frame: pd.DataFrame, states: dict[str, Any], logical: bool) -> None:
        self.frame, self.states, self.logical = frame, states, logical

    def __call__(self, node: ast.AST) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.frame[name] if name in self.frame else FUNCTIONS[name]
            case ast.List(parts) | ast.Tuple(parts):
                return list(map(self, parts))
            case ast.UnaryOp(sign, operand):
                return self._apply(sign, self(operand))
            case ast.BinOp(left, sign, right):
                return self._apply(sign, self(left), self(right))
            case ast.Compare(left, signs, others):
                values = [self(left), *map(self, others)]
                return functools.reduce(operator.and_, map(self._apply, signs, values, values[1:]))
            case ast.Call(ast.Name(name)):
                return self._call(name, node)
        raise ValueError(f"{ast.unparse(node)} is no column, number or call of a function")

    def _converted(self, convert: Callable[[Any], Any], values: Any) -> list[Any]:
        return list(values if self.logical else map(convert, values))

    def _apply(self, sign: ast.AST, *operands: Any) -> Any:
        kind = type(sign)
        if kind in _ARITHMETIC:
            return _ARITHMETIC[kind](*self._converted(as_number, operands))
        if kind in _LOGIC:
            return _LOGIC[kind](*self._converted(_as_truth, operands))
        if kind in _COMPARISONS:
            of_labels = any(isinstance(operand, str) for operand in operands)
            return _COMPARISONS[kind](*(operands if of_labels else self._converted(as_number, operands)))
        raise ValueError("its operators must be among + - * / // % ** == != < <= > >= & | ~")

    def _call(self, name: str, node: ast.Call) -> Any:
        arguments, options = list(map(self, node.args)), {str(word.arg): self(word.value) for word in node.keywords}
        if name not in ("C", "I"):
            arguments = self._converted(as_number, arguments)
        if name in STATEFUL:
            options["_state"] = self.states.setdefault(ast.unparse(node), {})
        values = FUNCTIONS[name](*arguments, **options)
        if name == "poly":
            # formulaic's splines keep their range under these names, and its polynomials keep none.
            options["_state"].setdefault("lower_bound", float(np.min(arguments[0])))
            options["_state"].setdefault("upper_bound", float(np.max(arguments[0])))
        return values
