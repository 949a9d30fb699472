"""Adadelta (Zeiler 2012)."""

from gradstep import ops
from gradstep.ops import Square, Value
from gradstep.rules.common import descent


def adadelta(
    w: Value, g: Value, square_avg: Square, acc_delta: Square, *,
    lr: Value, rho: Value, eps: Value, weight_decay: Value, maximize: bool,
) -> tuple[Value, ...]:  # fmt: skip
    g = descent(g, w, weight_decay, maximize)
    square_avg = rho * square_avg + (1 - rho) * g * g
    delta = ops.sqrt((acc_delta + eps) / (square_avg + eps)) * g
    return w - lr * delta, square_avg, rho * acc_delta + (1 - rho) * delta * delta
