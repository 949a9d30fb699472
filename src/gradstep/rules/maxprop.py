"""sugartensor's MaxProp and, with momentum, its AdaMax."""

from typing import Any

from gradstep import ops
from gradstep.aliases import Group, Rate
from gradstep.ops import Value
from gradstep.optim.optimizer import Optimizer
from gradstep.ranges import BELOW_ONE


def maxprop(
    w: Value, g: Value, exp_avg: Value, exp_inf: Value, *, lr: Value, beta2: Value, momentum: Value
) -> tuple[Value, ...]:
    exp_avg = momentum * exp_avg + (1 - momentum) * g
    exp_inf = ops.maximum(beta2 * exp_inf + 1e-8, abs(g))
    return w - lr * exp_avg / exp_inf, exp_avg, exp_inf


class MaxProp(Optimizer):
    """Divides by a decaying maximum of the gradient's size. It has no bias correction."""

    rule = maxprop
    ranges = {"momentum": BELOW_ONE}

    def __init__(
        self, params: Any, lr: Rate = 1e-3, beta2: float = 0.99, momentum: float = 0, **options: Any
    ) -> None:
        super().__init__(params, dict(lr=lr, beta2=beta2, momentum=momentum), **options)

    def initial_state(self, group: Group) -> dict[str, float]:
        return {"exp_inf": 0} | ({"exp_avg": 0} if group["momentum"] else {})
