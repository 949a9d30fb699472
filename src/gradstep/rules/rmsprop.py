"""RMSProp (Tieleman and Hinton 2012; centered, Graves 2013), as torch and TensorFlow 1 have it."""

from gradstep import ops
from gradstep.aliases import Group
from gradstep.ops import Normalized, Square, Value
from gradstep.rules.common import descent


def rmsprop(
    w: Value, g: Value, square_avg: Square, grad_avg: Value, momentum_buffer: Normalized, *,
    lr: Value, alpha: Value, eps: Value, weight_decay: Value, momentum: Value,
    centered: bool, maximize: bool,
) -> tuple[Value, ...]:  # fmt: skip
    g = descent(g, w, weight_decay, maximize)
    square_avg, grad_avg, variance = _moments(g, square_avg, grad_avg, alpha, centered)
    momentum_buffer = momentum * momentum_buffer + g / (ops.sqrt(variance) + eps)
    return w - lr * momentum_buffer, square_avg, grad_avg, momentum_buffer


def tf_rmsprop(
    w: Value, g: Value, square_avg: Square, grad_avg: Value, momentum_buffer: Normalized, *,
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


def initial_state(group: Group, square_avg: float) -> dict[str, float]:
    optional = {"grad_avg": group["centered"], "momentum_buffer": group["momentum"]}
    return {"square_avg": square_avg} | {name: 0 for name, used in optional.items() if used}


def wide_state(group: Group) -> list[str]:
    """A centered variance is the small difference of two moments, which 8 bits would lose."""
    return ["square_avg"] * bool(group["centered"])
