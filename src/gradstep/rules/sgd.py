"""Gradient descent, with heavy-ball or Nesterov momentum (Sutskever et al. 2013)."""

from typing import Any

from gradstep import ops
from gradstep.aliases import Group, Rate
from gradstep.ops import Value
from gradstep.optim.optimizer import Optimizer
from gradstep.rules.common import descent


def sgd(
    w: Value, g: Value, momentum_buffer: Value, *,
    lr: Value, momentum: Value, dampening: Value, weight_decay: Value,
    nesterov: bool, maximize: bool, step: Value,
) -> tuple[Value, ...]:  # fmt: skip
    g = descent(g, w, weight_decay, maximize)
    # As in torch, the buffer starts as the first gradient, undamped.
    gain = ops.where((step > 1) & (momentum > 0), 1 - dampening, 1)
    momentum_buffer = momentum * momentum_buffer + gain * g
    direction = g + momentum * momentum_buffer if nesterov else momentum_buffer
    return w - lr * direction, momentum_buffer


class SGD(Optimizer):
    """`torch.optim.SGD`."""

    rule = sgd

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("nesterov needs a momentum above 0, and no dampening")
        defaults = dict(
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
        )
        super().__init__(params, defaults, **options)

    def initial_state(self, group: Group) -> dict[str, float]:
        return {"momentum_buffer": 0} if group["momentum"] else {}
