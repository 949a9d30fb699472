"""The functions that a rule may use, besides arithmetic, `**`, comparisons, `&` and `|`."""

from collections.abc import Callable

import torch
from torch import Tensor

from gradstep.kernels.tensor_function import StateShapes, TensorFunction
from gradstep.kernels.trace import (
    Magnitude,
    Normalized,
    Scalar,
    Setting,
    Signed,
    Square,
    Value,
    apply,
    lift,
)

__all__ = [
    "Magnitude", "Normalized", "Scalar", "Setting", "Signed", "Square", "Value",
    "abs", "maximum", "minimum", "norm", "on_tensors", "sign", "sqrt", "where",
]  # fmt: skip


def where(condition: Value | bool, a: Value | float, b: Value | float) -> Value:
    """`a` where the condition holds, and `b` elsewhere."""
    return apply("where", condition, a, b)


def sqrt(x: Value | float) -> Value:
    """The square root."""
    return apply("sqrt", x)


def abs(x: Value | float) -> Value:
    """The absolute value."""
    return apply("abs", x)


def maximum(a: Value | float, b: Value | float) -> Value:
    """The larger one. A NaN in `a` is passed on."""
    return where(lift(a) < b, b, a)


def minimum(a: Value | float, b: Value | float) -> Value:
    """The smaller one. A NaN in `a` is passed on."""
    return where(lift(a) > b, b, a)


def sign(x: Value) -> Value:
    """1, -1 or 0."""
    return where(x > 0, 1, where(x < 0, -1, 0))


def on_tensors(
    *, state: StateShapes | None = None, costly: bool = False, ndim: int = 0, flat: bool = False
) -> Callable[[Callable[..., Tensor]], TensorFunction]:
    """Lets a rule call a function of whole tensors, which is written in plain torch.

    The function gets each positional argument as a stack `[n, *shape]` for n parameters of one
    shape, which it may overwrite, and keyword arguments as plain numbers. It returns a tensor that
    broadcasts to that stack.

    Args:
        state: Gives, for a parameter's shape, the names and shapes of tensors that the function
            keeps. They start at zero. It gets their stacks in the dict `state`, where it replaces
            those that change. It must not write into them.
        costly: Whether it takes longer than sending its result. Under all-reduce, one rank then
            computes each result for all.
        ndim: A parameter with fewer dimensions is refused.
        flat: Whether it may get its tensors flattened and padded with zeros, as a norm may. Small
            parameters of all shapes then make one stack.
    """
    return lambda function: TensorFunction(function, state, costly, ndim, flat)


@on_tensors(flat=True)
def norm(x: Tensor) -> Tensor:
    """The Euclidean norm of the whole tensor that an element belongs to."""
    return torch.linalg.vector_norm(x, 2, (*range(1, x.ndim),), True) if x.ndim > 1 else x.abs()
