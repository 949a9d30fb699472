"""Adam as TensorFlow 1 has it, and Glow's variants (Kingma and Dhariwal 2018).

Both bias corrections go into the rate, so `eps` is added to the uncorrected deviation. No constant
`eps` makes that equal to torch's Adam.
"""

from collections.abc import Iterable

from gradstep import ops
from gradstep.aliases import Group
from gradstep.ops import Magnitude, Signed, Square, Value


def tf_adam(
    w: Value, g: Value, exp_avg: Signed, exp_avg_sq: Square, *,
    lr: Value, beta1: Value, beta2: Value, eps: Value, weight_multiplier: Value | float,
    step: Value,
) -> tuple[Value, ...]:  # fmt: skip
    exp_avg = beta1 * exp_avg + (1 - beta1) * g
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * g * g
    rate = _corrected(lr, beta1, beta2, step)
    w = weight_multiplier * w - rate * exp_avg / (ops.sqrt(exp_avg_sq) + eps)
    return w, exp_avg, exp_avg_sq


def sparse_adam(
    w: Value, g: Value, exp_avg: Signed, exp_avg_sq: Square, *,
    lr: Value, beta1: Value, beta2: Value, eps: Value, maximize: bool, step: Value,
) -> tuple[Value, ...]:  # fmt: skip
    """torch's SparseAdam, if only the stored rows of a gradient get here."""
    return tf_adam(
        w, -g if maximize else g, exp_avg, exp_avg_sq,
        lr=lr, beta1=beta1, beta2=beta2, eps=eps, weight_multiplier=1, step=step,
    )  # fmt: skip


def glow_adam2(
    w: Value, g: Value, exp_avg: Signed, exp_avg_sq: Square, *,
    lr: Value, beta1: Value, beta2: Value, eps: Value, weight_multiplier: Value, step: Value,
    spread: Value, replicas: Value, scale_beta2: bool,
) -> tuple[Value, ...]:  # fmt: skip
    if scale_beta2:
        beta2 = ops.maximum(0, 1 - replicas * (1 - beta2))
    exp_avg = beta1 * exp_avg + (1 - beta1) * g
    # The mean of the replicas' own squares is the square of their mean plus that of their spread.
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * g * g + (1 - beta2) * spread * spread
    rate = _corrected(lr, beta1, beta2, step)
    w = weight_multiplier * w - rate * exp_avg / (ops.sqrt(exp_avg_sq) + eps)
    return w, exp_avg, exp_avg_sq


def glow_adamax(
    w: Value, g: Value, exp_avg: Signed, exp_inf: Magnitude, *,
    lr: Value, beta1: Value, beta2: Value, eps: Value, weight_multiplier: Value, step: Value,
) -> tuple[Value, ...]:  # fmt: skip
    exp_avg = beta1 * exp_avg + (1 - beta1) * g
    exp_inf = ops.maximum(beta2 * exp_inf, abs(g))
    # A maximum has no bias to correct, but Glow keeps the root, and it acts as a warm-up.
    rate = _corrected(lr, beta1, beta2, step)
    return weight_multiplier * w - rate * exp_avg / (exp_inf + eps), exp_avg, exp_inf


def _corrected(lr: Value, beta1: Value, beta2: Value, step: Value) -> Value:
    return lr * ops.sqrt(1 - beta2**step) / (1 - beta1**step)


def initial_state(group: Group, states: Iterable[str]) -> dict[str, float]:
    return {name: 0 for name in states if name != "exp_avg" or group["betas"][0]}
