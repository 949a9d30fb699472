"""What torch's rules do to a gradient first."""

from gradstep import ops
from gradstep.ops import Value


def descent(g: Value, w: Value, weight_decay: Value | float, maximize: bool) -> Value:
    """The gradient to go down, with its L2 term. Without decay, an infinite weight adds no NaN."""
    g = -g if maximize else g
    return ops.where(weight_decay == 0, g, g + weight_decay * w)
