"""LAMB (You et al. 2020): Adam's update, scaled in each tensor to the size of its weights."""

import torch
from torch import Tensor

from gradstep import ops
from gradstep.ops import Signed, Square, Value
from gradstep.rules.common import norms


def lamb(
    w: Value, g: Value, exp_avg: Signed, exp_avg_sq: Square, *,
    lr: Value, beta1: Value, beta2: Value, eps: Value, weight_decay: Value, step: Value,
) -> tuple[Value, ...]:  # fmt: skip
    exp_avg = beta1 * exp_avg + (1 - beta1) * g
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * g * g
    deviation = ops.sqrt(exp_avg_sq) * (1 - beta2**step) ** -0.5
    u = exp_avg * (1 / (1 - beta1**step)) / (deviation + eps) + weight_decay * w
    return w - lr * trusted(u, w, weight_decay=weight_decay), exp_avg, exp_avg_sq


@ops.on_tensors(flat=True)
def trusted(u: Tensor, w: Tensor, *, weight_decay: float) -> Tensor:
    """As in the authors' code, what is spared the weight decay is spared the trust ratio too."""
    if weight_decay == 0:
        return u
    w_norm, u_norm = norms(w), norms(u)
    return u.mul_(torch.where((w_norm > 0) & (u_norm > 0), w_norm / u_norm, 1))
