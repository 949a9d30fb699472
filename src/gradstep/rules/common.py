"""What several rules do."""

from gradstep import ops
from gradstep.ops import Value

norms = ops.norm.function  # of each tensor in a stack


def descent(g: Value, w: Value, weight_decay: Value | float, maximize: bool) -> Value:
    """The gradient to go down, with its L2 term. Without decay, an infinite weight adds no NaN."""
    g = -g if maximize else g
    return ops.where(weight_decay == 0, g, g + weight_decay * w)


def decayed(
    w: Value, g: Value, lr: Value, weight_decay: Value, decoupled: bool, maximize: bool
) -> tuple[Value, Value]:
    """The weight and the gradient, one of which takes the weight decay."""
    if decoupled:
        return (1 - lr * weight_decay) * w, -g if maximize else g
    return w, descent(g, w, weight_decay, maximize)
