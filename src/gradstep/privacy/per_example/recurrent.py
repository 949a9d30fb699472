"""Has an LSTM on the CPU run as matrix products, which have a fast path, and not as one node."""

import weakref
from typing import Any

import torch
from torch import nn

from gradstep.compat.compile import untraced

_mkldnn: Any = torch.backends.mkldnn
_earlier: list[bool] = []


def unfuse(root: nn.Module, owner: object) -> None:
    """For as long as `owner` lives."""
    for module in root.modules():
        if isinstance(module, nn.LSTM):
            weakref.finalize(owner, module.register_forward_pre_hook(_enter).remove)
            weakref.finalize(owner, module.register_forward_hook(_leave, always_call=True).remove)


@untraced
def _enter(module: nn.Module, args: Any) -> None:
    _earlier.append(_mkldnn.enabled)
    if torch.is_grad_enabled():
        _mkldnn.enabled = False


@untraced
def _leave(module: nn.Module, args: Any, output: Any) -> None:
    if _earlier:
        _mkldnn.enabled = _earlier.pop()
