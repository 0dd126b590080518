"""The expressions of ${eval:...}: arithmetic at a bounded cost, and nothing else."""

import ast
import math
import operator
from typing import Any

import simpleeval

MAX_BITS = 1024
MAX_EXPRESSION_CHARACTERS = 2_000
_ALLOWED = "It takes arithmetic, comparisons, `a if test else b`, and min, max, round, abs, int, float, len and sum"
_SYNTAX = (
    *(ast.Expression, ast.Constant, ast.Name, ast.Load, ast.Call, ast.List, ast.Tuple),
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow),
    *(ast.UnaryOp, ast.UAdd, ast.USub, ast.Not, ast.BoolOp, ast.boolop, ast.Compare, ast.cmpop, ast.IfExp),
)


def evaluate(expression: object) -> Any:
    """Raises ValueError."""
    text = str(expression).strip()
    if len(text) > MAX_EXPRESSION_CHARACTERS:
        raise ValueError(f"the expression is past the limit of {MAX_EXPRESSION_CHARACTERS:,} characters")
    try:
        tree = ast.parse(text, mode="eval")
        if not all(isinstance(node, _SYNTAX) for node in ast.walk(tree)):
            raise simpleeval.FeatureNotAvailable
        evaluator = simpleeval.EvalWithCompoundTypes(dict(_OPERATORS), dict(_FUNCTIONS), names={})
        return _plain(evaluator.eval(text, previously_parsed=tree.body))
    except (SyntaxError, simpleeval.InvalidExpression, RecursionError, MemoryError):
        raise ValueError(f"eval does not run {text[:80]!r}. {_ALLOWED}") from None
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ValueError(f"{text[:80]!r} cannot be computed: {error}") from None


def divide_up(dividend: Any, divisor: Any) -> Any:
    if not all(isinstance(value, int | float) for value in (dividend, divisor)) or divisor == 0:
        raise ValueError(f"div_up cannot divide {dividend!r} by {divisor!r}")
    return (dividend + divisor - 1) // divisor


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if not isinstance(value, int | float | str | None):
        raise ValueError("the result is not a real number")
    return value


def _of_numbers(operation: Any) -> Any:
    """On text and lists, `*` and `%` can fill the memory."""

    def apply(left: Any, right: Any) -> Any:
        if not (isinstance(left, int | float) and isinstance(right, int | float)):
            raise TypeError(f"{left!r} and {right!r} are not both numbers")
        return operation(left, right)

    return apply


def _power(base: float, exponent: float) -> Any:
    if base and exponent * math.log2(abs(base)) > MAX_BITS:
        raise OverflowError(f"the result is past the limit of {MAX_BITS} bits")
    return base**exponent


def _multiply(left: float, right: float) -> float:
    product = left * right
    if isinstance(product, int) and product.bit_length() > MAX_BITS:
        raise OverflowError(f"the result is past the limit of {MAX_BITS} bits")
    return product


def _round(number: float, digits: int | None = None) -> float:
    if digits is not None and abs(digits) > MAX_BITS:
        raise OverflowError("too many digits to round to")
    return round(number, digits)


_OPERATORS = simpleeval.DEFAULT_OPERATORS | {
    ast.Pow: _of_numbers(_power),
    ast.Mult: _of_numbers(_multiply),
    ast.Mod: _of_numbers(operator.mod),
}
_FUNCTIONS = {"min": min, "max": max, "round": _round, "abs": abs, "int": int, "float": float, "len": len, "sum": sum}
