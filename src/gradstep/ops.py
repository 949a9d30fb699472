"""The functions that a rule may use, besides arithmetic, `**`, comparisons, `&` and `|`."""

from gradstep.kernels.trace import Value, apply, lift

__all__ = ["Value", "abs", "maximum", "minimum", "sign", "sqrt", "where"]


def where(condition: Value | bool, a: Value | float, b: Value | float) -> Value:
    return apply("where", condition, a, b)


def sqrt(x: Value | float) -> Value:
    return apply("sqrt", x)


def abs(x: Value | float) -> Value:
    return apply("abs", x)


def maximum(a: Value | float, b: Value | float) -> Value:
    """The larger one. A NaN in `a` is passed on."""
    return where(lift(a) < b, b, a)


def minimum(a: Value | float, b: Value | float) -> Value:
    """The smaller one. A NaN in `a` is passed on."""
    return where(lift(a) > b, b, a)


def sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, 0))
