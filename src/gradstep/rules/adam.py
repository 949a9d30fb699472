"""Adam and Adamax (Kingma and Ba 2015), AMSGrad (Reddi et al. 2018), AdamW (Loshchilov 2019)."""

from gradstep import ops
from gradstep.aliases import Group
from gradstep.ops import Value
from gradstep.rules.common import descent


def adam(
    w: Value, g: Value, exp_avg: Value, exp_avg_sq: Value, max_exp_avg_sq: Value, *,
    lr: Value, beta1: Value, beta2: Value, eps: Value, weight_decay: Value,
    amsgrad: bool, maximize: bool, decoupled_weight_decay: bool, step: Value,
) -> tuple[Value, ...]:  # fmt: skip
    if decoupled_weight_decay:
        w, g = (1 - lr * weight_decay) * w, -g if maximize else g
    else:
        g = descent(g, w, weight_decay, maximize)
    exp_avg = beta1 * exp_avg + (1 - beta1) * g
    exp_avg_sq = v = beta2 * exp_avg_sq + (1 - beta2) * g * g
    if amsgrad:
        max_exp_avg_sq = v = ops.maximum(exp_avg_sq, max_exp_avg_sq)
    deviation = ops.sqrt(v) * (1 - beta2**step) ** -0.5
    w = w - lr / (1 - beta1**step) * exp_avg / (deviation + eps)
    return w, exp_avg, exp_avg_sq, max_exp_avg_sq


def adamax(
    w: Value, g: Value, exp_avg: Value, exp_inf: Value, *,
    lr: Value, beta1: Value, beta2: Value, eps: Value, weight_decay: Value,
    maximize: bool, step: Value,
) -> tuple[Value, ...]:  # fmt: skip
    g = descent(g, w, weight_decay, maximize)
    exp_avg = beta1 * exp_avg + (1 - beta1) * g
    exp_inf = ops.maximum(beta2 * exp_inf, abs(g) + eps)  # eps is torch's addition to the paper
    return w - lr / (1 - beta1**step) * exp_avg / exp_inf, exp_avg, exp_inf


def initial_state(group: Group) -> dict[str, float]:
    return {"exp_avg": 0, "exp_avg_sq": 0} | ({"max_exp_avg_sq": 0} if group["amsgrad"] else {})
