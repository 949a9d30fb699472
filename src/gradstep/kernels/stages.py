"""Cuts a traced rule into stages, at its calls of tensor functions."""

from typing import NamedTuple

import torch

from gradstep.kernels.tensor_function import Call
from gradstep.kernels.trace import Program, Value, ancestors, record


class Trace(NamedTuple):
    """A rule that has been run on symbolic values.

    Each stage but the last only writes the arguments of one call. So a rule changes nothing until
    its last stage, which is the only one of most rules.
    """

    stages: list[dict[int, Value]]  # what each stores, by column
    calls: list[Call]
    counters: Program  # stores the next value of each counter but the step
    squares_gradient: bool


def cut(stores: dict[int, Value], counters: dict[int, Value], gradient: int, free: int) -> Trace:
    """Gives each call a stage that stores its arguments, and makes its result a load.

    `gradient` is the gradient's column, and `free` the first that a call may take.
    """
    values = ancestors(stores.values())
    squares, stages, calls = _squares(values, gradient), [], []
    for value in values:
        if value.op == "call":
            callee, keywords = value.literal
            columns = range(free, free := free + len(value.operands))
            traced = {name: x for name, x in keywords.items() if isinstance(x, Value)}
            settings = {name: x for name, x in keywords.items() if name not in traced}
            numbers = record(dict(enumerate(traced.values())), (), torch.float64)
            stages.append(dict(zip(columns, value.operands, strict=True)))
            calls.append(Call(callee, columns, settings, tuple(traced), numbers))
            value.op, value.operands, value.literal = "load", (), columns[0]
    return Trace([*stages, stores], calls, record(counters, (), torch.float64), squares)


def _squares(values: list[Value], column: int) -> bool:
    """Whether they square that column. We cannot look into a function, and most take a norm."""
    from_column = set()
    for x in values:
        count = sum(id(operand) in from_column for operand in x.operands)
        if count or (x.op, x.literal) == ("load", column):
            from_column.add(id(x))
        if (x.op, count) == ("mul", 2) or (count and x.op in ("pow", "call")):
            return True
    return False
