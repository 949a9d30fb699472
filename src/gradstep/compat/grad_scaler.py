"""A `GradScaler` that was left in a loop which now lets gradstep scale the loss."""

from typing import Any

import torch
from torch import Tensor

from gradstep.compat.heap import live_objects
from gradstep.compat.internals import node_class

_PRODUCT = node_class("MulBackward0")


class LeftoverScalers:
    """It looks for scalers once, when a loss first has the form of `scaler.scale(loss)`."""

    def __init__(self) -> None:
        self._scalers: list[Any] | None = None

    def refuse(self, loss: Tensor) -> None:
        node: Any = loss.grad_fn
        if type(node) is not _PRODUCT or node.next_functions[1][0] is not None:
            return
        factor = node._saved_other
        if factor is None or factor.dtype is not torch.float32 or factor.dim():
            return
        if self._scalers is None:
            self._scalers = live_objects(torch.amp.GradScaler)
        if any(getattr(scaler, "_scale", None) is factor for scaler in self._scalers):
            raise RuntimeError(
                "this loss comes from scaler.scale(loss), and that factor would stay in the "
                "gradient, or be applied twice. Remove the GradScaler, since opt.backward and "
                "opt.minimize scale an fp16 loss themselves. Or keep scaler.scale(loss).backward()."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return LeftoverScalers, ()
