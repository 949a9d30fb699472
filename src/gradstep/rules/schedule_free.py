"""Schedule-free AdamW (Defazio et al. 2024).

The model holds the paper's y, where gradients are taken. It lies between the iterate z and the
running mean x of all iterates, so x, which is the one to evaluate, need not be stored.
"""

from collections.abc import Mapping

from torch import Tensor

from gradstep import ops
from gradstep.aliases import Group
from gradstep.ops import Scalar, Square, Value


def schedule_free_adamw(
    w: Value, g: Value, z: Value, exp_avg_sq: Square, lr_max: Scalar, weight_sum: Scalar, *,
    lr: Value, beta1: Value, beta2: Value, eps: Value, weight_decay: Value, warmup_steps: Value,
    step: Value,
) -> tuple[Value, ...]:  # fmt: skip
    lr = lr * ops.where(step < warmup_steps, step / warmup_steps, 1)
    lr_max = ops.maximum(lr_max, lr)
    weight_sum = weight_sum + lr_max**2
    c = ops.where(weight_sum > 0, lr_max**2 / weight_sum, 0)  # the new iterate's share of x
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * g * g
    u = g / (ops.sqrt(exp_avg_sq) * (1 - beta2**step) ** -0.5 + eps) + weight_decay * w
    z = ops.where(step > 1, z, w)
    w = w + c * (z - w) - lr * (1 - beta1 * (1 - c)) * u
    return w, z - lr * u, exp_avg_sq, lr_max, weight_sum


def evaluation_weights(w: Tensor, state: Mapping[str, Tensor], group: Group) -> Tensor:
    return w.lerp_(state["z"].to(w), 1 - 1 / float(group["betas"][0]))
