"""Full float32 precision for per-example norms and for the clipped sum.

By default cuDNN rounds a convolution's operands to TF32. If a norm is exact and the sum is rounded,
an example whose terms nearly cancel can pass its bound several times over.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from gradstep.privacy.shared_context import SharedContext

_backends: Any = torch.backends
_OPERATIONS = (
    *(_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn),
    *(_backends.mkldnn.matmul, _backends.mkldnn.conv, _backends.mkldnn.rnn),
)


@SharedContext
@contextmanager
def without_tf32() -> Iterator[None]:
    """Also without bfloat16 products, which `set_float32_matmul_precision` can allow."""
    before = [operation.fp32_precision for operation in _OPERATIONS]
    with ExitStack() as undo:
        undo.callback(_set_precisions, before)
        # torch has an older pair of switches, which raise when read unless they agree with these.
        with suppress(RuntimeError):
            undo.callback(setattr, _backends.cudnn, "allow_tf32", _backends.cudnn.allow_tf32)
            _backends.cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        _set_precisions(["ieee"] * len(before))
        yield


@contextmanager
def full_precision(tensors: Iterable[Tensor]) -> Iterator[None]:
    """No TF32, and no autocast on the devices of `tensors`."""
    with without_tf32, ExitStack() as stack:
        for device in {device.type for device in {tensor.device for tensor in tensors}}:
            if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield


def _set_precisions(precisions: list[str]) -> None:
    for operation, precision in zip(_OPERATIONS, precisions, strict=True):
        if operation.fp32_precision != precision:
            operation.fp32_precision = precision
