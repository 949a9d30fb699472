"""Adagrad (Duchi et al. 2011)."""

from typing import Any

from gradstep import ops
from gradstep.aliases import Group, Rate
from gradstep.ops import Value
from gradstep.optim.optimizer import Optimizer
from gradstep.ranges import NOT_NEGATIVE
from gradstep.rules.common import descent


def adagrad(
    w: Value, g: Value, sum: Value, *,
    lr: Value, lr_decay: Value, weight_decay: Value, eps: Value, maximize: bool, step: Value,
) -> tuple[Value, ...]:  # fmt: skip
    g = descent(g, w, weight_decay, maximize)
    sum = sum + g * g
    return w - lr / (1 + (step - 1) * lr_decay) * g / (ops.sqrt(sum) + eps), sum


class Adagrad(Optimizer):
    """`torch.optim.Adagrad`."""

    rule = adagrad
    ranges = {"lr_decay": NOT_NEGATIVE}

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        defaults = dict(
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            maximize=maximize,
        )
        super().__init__(params, defaults, **options)

    def initial_state(self, group: Group) -> dict[str, float]:
        start = group["initial_accumulator_value"]
        return {"sum": NOT_NEGATIVE.check("initial_accumulator_value", start)}
