"""Gradient descent, with heavy-ball or Nesterov momentum (Sutskever et al. 2013)."""

from gradstep import ops
from gradstep.aliases import Group
from gradstep.ops import Signed, Value
from gradstep.rules.common import descent


def sgd(
    w: Value, g: Value, momentum_buffer: Signed, *,
    lr: Value, momentum: Value, dampening: Value, weight_decay: Value,
    nesterov: bool, maximize: bool, step: Value,
) -> tuple[Value, ...]:  # fmt: skip
    g = descent(g, w, weight_decay, maximize)
    # As in torch, the buffer starts as the first gradient, undamped.
    gain = ops.where((step > 1) & (momentum > 0), 1 - dampening, 1)
    momentum_buffer = momentum * momentum_buffer + gain * g
    direction = g + momentum * momentum_buffer if nesterov else momentum_buffer
    return w - lr * direction, momentum_buffer


def initial_state(group: Group) -> dict[str, float]:
    return {"momentum_buffer": 0} if group["momentum"] else {}
