"""RMSProp (Tieleman and Hinton 2012; centered, Graves 2013), as torch and TensorFlow 1 have it."""

from typing import Any

from gradstep import ops
from gradstep.aliases import Group, Rate
from gradstep.ops import Value
from gradstep.optim.optimizer import Optimizer
from gradstep.ranges import FRACTION
from gradstep.rules.common import descent


def rmsprop(
    w: Value, g: Value, square_avg: Value, grad_avg: Value, momentum_buffer: Value, *,
    lr: Value, alpha: Value, eps: Value, weight_decay: Value, momentum: Value,
    centered: bool, maximize: bool,
) -> tuple[Value, ...]:  # fmt: skip
    g = descent(g, w, weight_decay, maximize)
    square_avg, grad_avg, variance = _moments(g, square_avg, grad_avg, alpha, centered)
    momentum_buffer = momentum * momentum_buffer + g / (ops.sqrt(variance) + eps)
    return w - lr * momentum_buffer, square_avg, grad_avg, momentum_buffer


def tf_rmsprop(
    w: Value, g: Value, square_avg: Value, grad_avg: Value, momentum_buffer: Value, *,
    lr: Value, decay: Value, momentum: Value, eps: Value, centered: bool,
) -> tuple[Value, ...]:  # fmt: skip
    square_avg, grad_avg, variance = _moments(g, square_avg, grad_avg, decay, centered)
    momentum_buffer = momentum * momentum_buffer + lr * g / ops.sqrt(variance + eps)
    return w - momentum_buffer, square_avg, grad_avg, momentum_buffer


def _moments(
    g: Value, square_avg: Value, grad_avg: Value, decay: Value, centered: bool
) -> tuple[Value, Value, Value]:
    square_avg = variance = decay * square_avg + (1 - decay) * g * g
    if centered:
        grad_avg = decay * grad_avg + (1 - decay) * g
        # Under a steady gradient, rounding takes this below zero, where the originals give NaN.
        variance = ops.maximum(square_avg - grad_avg**2, 0)
    return square_avg, grad_avg, variance


def _initial_state(group: Group, square_avg: float) -> dict[str, float]:
    optional = {"grad_avg": group["centered"], "momentum_buffer": group["momentum"]}
    return {"square_avg": square_avg} | {name: 0 for name, used in optional.items() if used}


class RMSprop(Optimizer):
    """`torch.optim.RMSprop`."""

    rule = rmsprop
    ranges = {"alpha": FRACTION}

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        defaults = dict(
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            maximize=maximize,
        )
        super().__init__(params, defaults, **options)

    def initial_state(self, group: Group) -> dict[str, float]:
        return _initial_state(group, square_avg=0)


class TFRMSprop(Optimizer):
    """TensorFlow 1's RMSProp: the mean square starts at 1, so the first steps are small.

    `eps` stands under the root, and the rate inside the momentum.
    """

    rule = tf_rmsprop
    ranges = {"decay": FRACTION}

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        decay: float = 0.9,
        momentum: float = 0,
        eps: float = 1e-10,
        centered: bool = False,
        **options: Any,
    ) -> None:
        defaults = dict(lr=lr, decay=decay, momentum=momentum, eps=eps, centered=centered)
        super().__init__(params, defaults, **options)

    def initial_state(self, group: Group) -> dict[str, float]:
        return _initial_state(group, square_avg=1)
