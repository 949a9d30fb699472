"""Lion (Chen et al. 2023)."""

from gradstep import ops
from gradstep.aliases import Group
from gradstep.ops import Signed, Value


def lion(
    w: Value, g: Value, exp_avg: Signed, *,
    lr: Value, beta1: Value, beta2: Value, weight_decay: Value,
) -> tuple[Value, ...]:  # fmt: skip
    w = (1 - lr * weight_decay) * w - lr * ops.sign(beta1 * exp_avg + (1 - beta1) * g)
    return w, beta2 * exp_avg + (1 - beta2) * g


def initial_state(group: Group) -> dict[str, float]:
    return {"exp_avg": 0} if group["betas"][0] else {}
