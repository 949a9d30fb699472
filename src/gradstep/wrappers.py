"""Finds wrappers that reduce gradients through `.grad`, which `opt.backward` would bypass."""

import gc
from collections.abc import Sequence
from functools import cache
from weakref import WeakSet

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from gradstep.sharded import is_sharded


def refuse_wrapped(parameters: Sequence[Tensor], names: Sequence[str]) -> None:
    if not (dist.is_available() and dist.is_initialized()):
        return
    replicated = {id(p) for wrapper in _wrappers() for p in wrapper.parameters()}
    for parameter, name in zip(parameters, names, strict=True):
        if id(parameter) in replicated:
            reducer = "DistributedDataParallel (DDP)"
        elif is_sharded(parameter) or getattr(parameter, "_fsdp_flattened", False):
            reducer = "FSDP or DTensor"
        elif parameter._post_accumulate_grad_hooks:
            reducer = "a post-accumulate hook"
        else:
            continue
        raise RuntimeError(
            f"the gradient of {name} is reduced over ranks by {reducer}, which opt.backward and "
            "minimize would bypass. Use loss.backward() and opt.step()."
        )


@cache
def _wrappers() -> WeakSet[nn.Module]:
    """Every live DDP. It leaves no mark on its parameters, so we look for it once, then listen."""
    found = WeakSet[nn.Module](
        x for x in gc.get_objects() if issubclass(type(x), DistributedDataParallel)
    )

    def notice(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(parent, DistributedDataParallel):
            found.add(parent)

    register_module_module_registration_hook(notice)
    return found
