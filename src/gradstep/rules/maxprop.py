"""sugartensor's MaxProp and, with momentum, its AdaMax."""

from gradstep import ops
from gradstep.aliases import Group
from gradstep.ops import Magnitude, Signed, Value


def maxprop(
    w: Value,
    g: Value,
    exp_avg: Signed,
    exp_inf: Magnitude,
    *,
    lr: Value,
    beta2: Value,
    momentum: Value,
) -> tuple[Value, ...]:
    exp_avg = momentum * exp_avg + (1 - momentum) * g
    exp_inf = ops.maximum(beta2 * exp_inf + 1e-8, abs(g))
    return w - lr * exp_avg / exp_inf, exp_avg, exp_inf


def initial_state(group: Group) -> dict[str, float]:
    return {"exp_inf": 0} | ({"exp_avg": 0} if group["momentum"] else {})
