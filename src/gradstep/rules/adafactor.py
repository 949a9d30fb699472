"""Adafactor (Shazeer and Stern 2018), as torch has it."""

import math

import torch
from torch import Tensor

from gradstep import ops
from gradstep.aliases import Group
from gradstep.ops import Setting, Value
from gradstep.ranges import NOT_NEGATIVE
from gradstep.rules.common import norms


def adafactor(
    w: Value, g: Value, *,
    lr: Value, beta2_decay: Value, eps: Setting, d: Value, weight_decay: Value, maximize: bool,
    step: Value,
) -> Value:  # fmt: skip
    u = relative_update(-g if maximize else g, w, beta2=1 - step**beta2_decay, eps=eps, d=d)
    return (1 - lr * weight_decay) * w - ops.minimum(lr, step**-0.5) * u


def _factors(shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    if len(shape) < 2:
        return {"variance": shape}
    return {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, shape[-1])}


@ops.on_tensors(state=_factors)
def relative_update(
    g: Tensor, w: Tensor, *,
    state: dict[str, Tensor], beta2: float, eps: tuple[float | None, float], d: float,
) -> Tensor:  # fmt: skip
    # torch takes this from the weight's dtype, which in bf16 all but stops a small gradient.
    floor = torch.finfo(g.dtype).eps if eps[0] is None else eps[0]
    squares = g * g
    if "variance" in state:
        state["variance"] = state["variance"].lerp(squares, 1 - beta2)
        deviation = torch.sqrt(state["variance"], out=squares)
    else:
        rows = state["row_var"] = state["row_var"].lerp(squares.mean(-1, True), 1 - beta2)
        columns = state["col_var"] = state["col_var"].lerp(squares.mean(-2, True), 1 - beta2)
        rows = rows / rows.mean(-2, True).clamp_(min=floor)
        deviation = torch.mul(rows.sqrt_(), columns.sqrt(), out=squares)
    u = g.div_(deviation.clamp_(min=max(floor, torch.finfo(g.dtype).tiny)))
    # The root mean squares of the weights and of the update share their divisor, which cancels.
    root = math.sqrt(math.prod(g.shape[1:]))
    return u.mul_(norms(w).clamp_(min=eps[1] * root) / (norms(u) / d).clamp_(min=root))


def check(group: Group) -> None:
    eps = group["eps"]
    if not hasattr(eps, "__len__") or len(eps) != 2:
        raise ValueError(f"Adafactor's eps must be a pair, such as (None, 1e-3), not {eps!r}")
    NOT_NEGATIVE.check("eps[0]", 0 if eps[0] is None else eps[0])
    NOT_NEGATIVE.check("eps[1]", eps[1])
