"""Has an LSTM on the CPU run as matrix products, which have a fast path, and not as one node."""

import weakref
from typing import Any

import torch
from torch import nn

from gradstep.compat.optimizer_hooks import untraced

_earlier: list[bool] = []


def unfuse(root: nn.Module, owner: object) -> None:
    """For as long as `owner` lives."""
    for module in root.modules():
        if isinstance(module, nn.LSTM):
            weakref.finalize(owner, module.register_forward_pre_hook(_enter).remove)
            weakref.finalize(owner, module.register_forward_hook(_leave, always_call=True).remove)


@untraced
def _enter(module: nn.Module, args: Any) -> None:
    _earlier.append(torch._C._get_mkldnn_enabled())
    if torch.is_grad_enabled():
        torch._C._set_mkldnn_enabled(False)


@untraced
def _leave(module: nn.Module, args: Any, output: Any) -> None:
    if _earlier:
        torch._C._set_mkldnn_enabled(_earlier.pop())
