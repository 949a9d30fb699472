"""Has recurrent layers run as matrix products, which have a fast path, and not as one node."""

import weakref
from typing import Any

import torch
from torch import nn

from gradstep.compat.compile import untraced

_earlier: list[tuple[Any, bool]] = []


def unfuse(root: nn.Module, owner: object) -> None:
    """For as long as `owner` lives."""
    for module in root.modules():
        if isinstance(module, nn.RNNBase):
            weakref.finalize(owner, module.register_forward_pre_hook(_enter).remove)
            weakref.finalize(owner, module.register_forward_hook(_leave, always_call=True).remove)


@untraced
def _enter(module: nn.Module, args: Any) -> None:
    is_cpu = all(parameter.is_cpu for parameter in module.parameters())
    library: Any = torch.backends.mkldnn if is_cpu else torch.backends.cudnn
    _earlier.append((library, library.enabled))
    if torch.is_grad_enabled():
        library.enabled = False


@untraced
def _leave(module: nn.Module, args: Any, output: Any) -> None:
    if _earlier:
        library, was_enabled = _earlier.pop()
        library.enabled = was_enabled
