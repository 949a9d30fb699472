"""Adam as TensorFlow 1 has it, and Glow's variants (Kingma and Dhariwal 2018).

Both bias corrections go into the rate, so `eps` is added to the uncorrected deviation. No constant
`eps` makes that equal to torch's Adam.
"""

from typing import Any

from gradstep import ops
from gradstep.aliases import Group, Rate
from gradstep.ops import Value
from gradstep.optim.optimizer import Optimizer
from gradstep.ranges import Range


def tf_adam(
    w: Value, g: Value, exp_avg: Value, exp_avg_sq: Value, *,
    lr: Value, beta1: Value, beta2: Value, eps: Value, weight_multiplier: Value, step: Value,
) -> tuple[Value, ...]:  # fmt: skip
    exp_avg = beta1 * exp_avg + (1 - beta1) * g
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * g * g
    rate = _corrected(lr, beta1, beta2, step)
    w = weight_multiplier * w - rate * exp_avg / (ops.sqrt(exp_avg_sq) + eps)
    return w, exp_avg, exp_avg_sq


def glow_adam2(
    w: Value, g: Value, exp_avg: Value, exp_avg_sq: Value, *,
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
    w: Value, g: Value, exp_avg: Value, exp_inf: Value, *,
    lr: Value, beta1: Value, beta2: Value, eps: Value, weight_multiplier: Value, step: Value,
) -> tuple[Value, ...]:  # fmt: skip
    exp_avg = beta1 * exp_avg + (1 - beta1) * g
    exp_inf = ops.maximum(beta2 * exp_inf, abs(g))
    # A maximum has no bias to correct, but Glow keeps the root, and it acts as a warm-up.
    rate = _corrected(lr, beta1, beta2, step)
    return weight_multiplier * w - rate * exp_avg / (exp_inf + eps), exp_avg, exp_inf


def _corrected(lr: Value, beta1: Value, beta2: Value, step: Value) -> Value:
    return lr * ops.sqrt(1 - beta2**step) / (1 - beta1**step)


class TFAdam(Optimizer):
    """TensorFlow 1's Adam, and Glow's adam.

    Each update multiplies the weights by `weight_multiplier`. Glow calls that weight decay, but 1
    turns it off, and 0 would erase the model.
    """

    rule = tf_adam
    ranges = {"weight_multiplier": Range(0, 1, "(]")}

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_multiplier: float = 1,
        **options: Any,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_multiplier=weight_multiplier)
        super().__init__(params, defaults, **options)

    def initial_state(self, group: Group) -> dict[str, float]:
        state = super().initial_state(group)
        if not group["betas"][0]:
            del state["exp_avg"]
        return state


class GlowAdamax(TFAdam):
    """Glow's adamax."""

    rule = glow_adamax  # type: ignore[assignment]


class GlowAdam2(TFAdam):
    """Glow's adam2 and, with `scale_beta2`, its adam2_old.

    Its second moment averages the mean of each replica's own squared gradient, and `scale_beta2`
    puts max(0, 1 - replicas * (1 - beta2)) in the place of beta2. For a single replica both come
    to `TFAdam`.
    """

    rule = glow_adam2  # type: ignore[assignment]

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_multiplier: float = 1,
        scale_beta2: bool = False,
        **options: Any,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_multiplier=weight_multiplier)
        Optimizer.__init__(self, params, defaults | {"scale_beta2": scale_beta2}, **options)
