"""Evaluates on the host those parts of a program that are the same for all elements."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gradstep.kernels.trace import Program

Operations = dict[str, Callable[..., Any]]

OPERATORS: Operations = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "pow")},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
    "div": operator.truediv,
}
_ON_SCALARS: Operations = OPERATORS | {"sqrt": np.sqrt, "where": np.where, "floor": np.floor}


@np.errstate(all="ignore")  # a branch that `where` does not take may divide by zero
def evaluate(program: Program, leaves: Mapping[str, Any]) -> dict[int, Any]:
    """By instruction, in float64. `leaves` may hold an array for a number, to do many rows."""
    values: dict[int, Any] = {}
    for i, (op, operands, literal, per_element, *_) in enumerate(program.instructions):
        if op in leaves:
            values[i] = leaves[op] if literal is None else leaves[op][literal]
        elif op == "constant":
            values[i] = np.float64(literal)
        elif not per_element:
            values[i] = _ON_SCALARS[op](*map(values.__getitem__, operands))
    return values


def results(program: Program, leaves: Mapping[str, Any]) -> list[Any]:
    """What a program without elements stores."""
    values = evaluate(program, leaves)
    return [values[i] for _, i in program.stores]
