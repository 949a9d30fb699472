"""Adam and Adamax (Kingma and Ba 2015), AMSGrad (Reddi et al. 2018), AdamW (Loshchilov 2019),
NAdam (Dozat 2016) and RAdam (Liu et al. 2020).
"""

from gradstep import ops
from gradstep.aliases import Group
from gradstep.ops import Magnitude, Scalar, Signed, Square, Value
from gradstep.rules.common import decayed, descent


def adam(
    w: Value, g: Value, exp_avg: Signed, exp_avg_sq: Square, max_exp_avg_sq: Square, *,
    lr: Value, beta1: Value, beta2: Value, eps: Value, weight_decay: Value,
    amsgrad: bool, maximize: bool, decoupled_weight_decay: bool, step: Value,
) -> tuple[Value, ...]:  # fmt: skip
    w, g = decayed(w, g, lr, weight_decay, decoupled_weight_decay, maximize)
    exp_avg = beta1 * exp_avg + (1 - beta1) * g
    exp_avg_sq = v = beta2 * exp_avg_sq + (1 - beta2) * g * g
    if amsgrad:
        max_exp_avg_sq = v = ops.maximum(exp_avg_sq, max_exp_avg_sq)
    deviation = ops.sqrt(v) * (1 - beta2**step) ** -0.5
    w = w - lr / (1 - beta1**step) * exp_avg / (deviation + eps)
    return w, exp_avg, exp_avg_sq, max_exp_avg_sq


def adamax(
    w: Value, g: Value, exp_avg: Signed, exp_inf: Magnitude, *,
    lr: Value, beta1: Value, beta2: Value, eps: Value, weight_decay: Value,
    maximize: bool, step: Value,
) -> tuple[Value, ...]:  # fmt: skip
    g = descent(g, w, weight_decay, maximize)
    exp_avg = beta1 * exp_avg + (1 - beta1) * g
    exp_inf = ops.maximum(beta2 * exp_inf, abs(g) + eps)  # eps is torch's addition to the paper
    return w - lr / (1 - beta1**step) * exp_avg / exp_inf, exp_avg, exp_inf


def nadam(
    w: Value, g: Value, exp_avg: Signed, exp_avg_sq: Square, mu_product: Scalar, *,
    lr: Value, beta1: Value, beta2: Value, eps: Value, weight_decay: Value, momentum_decay: Value,
    maximize: bool, decoupled_weight_decay: bool, step: Value,
) -> tuple[Value, ...]:  # fmt: skip
    w, g = decayed(w, g, lr, weight_decay, decoupled_weight_decay, maximize)
    mu, mu_next = (beta1 * (1 - 0.5 * 0.96 ** (t * momentum_decay)) for t in (step, step + 1))
    mu_product = mu_product * mu
    exp_avg = beta1 * exp_avg + (1 - beta1) * g
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * g * g
    ahead = (1 - mu) / (1 - mu_product) * g + mu_next / (1 - mu_product * mu_next) * exp_avg
    deviation = ops.sqrt(exp_avg_sq) * (1 - beta2**step) ** -0.5
    return w - lr * ahead / (deviation + eps), exp_avg, exp_avg_sq, mu_product


def radam(
    w: Value, g: Value, exp_avg: Signed, exp_avg_sq: Square, *,
    lr: Value, beta1: Value, beta2: Value, eps: Value, weight_decay: Value,
    maximize: bool, decoupled_weight_decay: bool, step: Value,
) -> tuple[Value, ...]:  # fmt: skip
    w, g = decayed(w, g, lr, weight_decay, decoupled_weight_decay, maximize)
    exp_avg = beta1 * exp_avg + (1 - beta1) * g
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * g * g
    rho_inf = 2 / (1 - beta2) - 1
    rho = rho_inf - 2 * step * beta2**step / (1 - beta2**step)
    rectifier = ops.sqrt((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho))
    adaptive = rectifier * ops.sqrt(1 - beta2**step) / (ops.sqrt(exp_avg_sq) + eps)
    # The paper's threshold is 4. Its authors' code, and torch, take 5.
    w = w - lr / (1 - beta1**step) * exp_avg * ops.where(rho > 5, adaptive, 1)
    return w, exp_avg, exp_avg_sq


def initial_state(group: Group) -> dict[str, float]:
    return {"exp_avg": 0, "exp_avg_sq": 0} | ({"max_exp_avg_sq": 0} if group["amsgrad"] else {})
