"""Adagrad (Duchi et al. 2011)."""

from gradstep import ops
from gradstep.aliases import Group
from gradstep.ops import Square, Value
from gradstep.ranges import NOT_NEGATIVE
from gradstep.rules.common import descent


def adagrad(
    w: Value, g: Value, sum: Square, *,
    lr: Value, lr_decay: Value, weight_decay: Value, eps: Value, maximize: bool, step: Value,
) -> tuple[Value, ...]:  # fmt: skip
    g = descent(g, w, weight_decay, maximize)
    sum = sum + g * g
    return w - lr / (1 + (step - 1) * lr_decay) * g / (ops.sqrt(sum) + eps), sum


def initial_state(group: Group) -> dict[str, float]:
    start = group["initial_accumulator_value"]
    return {"sum": NOT_NEGATIVE.check("initial_accumulator_value", start)}
