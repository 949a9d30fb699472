"""Lion (Chen et al. 2023)."""

from typing import Any

from gradstep import ops
from gradstep.aliases import Group, Rate
from gradstep.ops import Value
from gradstep.optim.optimizer import Optimizer


def lion(
    w: Value, g: Value, exp_avg: Value, *,
    lr: Value, beta1: Value, beta2: Value, weight_decay: Value,
) -> tuple[Value, ...]:  # fmt: skip
    w = (1 - lr * weight_decay) * w - lr * ops.sign(beta1 * exp_avg + (1 - beta1) * g)
    return w, beta2 * exp_avg + (1 - beta2) * g


class Lion(Optimizer):
    """Moves every weight by the whole rate, so it wants a smaller one than AdamW does."""

    rule = lion

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        **options: Any,
    ) -> None:
        super().__init__(params, dict(lr=lr, betas=betas, weight_decay=weight_decay), **options)

    def initial_state(self, group: Group) -> dict[str, float]:
        return {"exp_avg": 0} if group["betas"][0] else {}
