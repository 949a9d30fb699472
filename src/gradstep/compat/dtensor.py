"""Parameters that are DTensors, as under FSDP2: each rank steps its shard, under one norm."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradstep.compat.internals import foreach_copy_

_PLAIN = {Tensor, torch.nn.Parameter}


def is_sharded(tensor: Tensor | None) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and rarely in use
    return module is not None and isinstance(tensor, module.DTensor)


def any_sharded(tensors: Sequence[Tensor]) -> bool:
    return not all_plain(tensors) and any(map(is_sharded, tensors))


def all_plain(tensors: Iterable[Tensor]) -> bool:
    """Whether none is of a subclass, but for `Parameter`."""
    return set(map(type, tensors)) <= _PLAIN


def local(tensor: Any) -> Any:
    """This rank's part."""
    return tensor._local_tensor if is_sharded(tensor) else tensor


def local_gradient(gradient: Any, parameter: Any) -> Tensor | None:
    if is_sharded(gradient) and gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
    return local(gradient)  # type: ignore[no-any-return]


def empty_beside(parameter: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """On the parameter's device, and sharded as that is."""
    if not is_sharded(parameter):
        return torch.empty(shape, dtype=dtype, device=parameter.device)
    from torch.distributed.tensor import empty

    return empty(
        shape, dtype=dtype, device_mesh=parameter.device_mesh, placements=parameter.placements
    )


def is_cut_by_rows(parameter: Any) -> bool:
    return all(each.is_replicate() or each.is_shard(0) for each in parameter.placements)


def form(parameter: Any) -> object:
    """Equal for DTensors that are cut alike, and on all ranks. None for a plain tensor."""
    if not is_sharded(parameter):
        return None
    return parameter.shape, parameter.stride(), parameter.device_mesh, parameter.placements


def gather_stack(shards: Tensor, parameter: Any) -> Tensor:
    """A stack of whole tensors, from one of this rank's shards of tensors like `parameter`."""
    if not is_sharded(parameter):
        return shards
    join, where = type(parameter).from_local, (parameter.device_mesh, parameter.placements)
    whole = {"shape": parameter.shape, "stride": parameter.stride()}
    return torch.stack([join(shard, *where, **whole).full_tensor() for shard in shards])


def shard_stack(wholes: Tensor, parameter: Any) -> Tensor:
    """The reverse of `gather_stack`. It sends nothing."""
    if not is_sharded(parameter):
        return wholes
    from torch.distributed.tensor import distribute_tensor

    where = parameter.device_mesh, parameter.placements
    wholes = wholes.expand(-1, *parameter.shape)
    return torch.stack([local(distribute_tensor(x, *where, src_data_rank=None)) for x in wholes])


def fsdp_modules() -> list[Any]:
    """Every live module that `fully_shard` was applied to."""
    registry = sys.modules.get("torch.distributed._composable_state")
    modules = () if registry is None else registry._module_state_mapping
    return [module for module in modules if hasattr(module, "reshard")]


def is_under_fsdp(module: torch.nn.Module) -> bool:
    return not set(fsdp_modules()).isdisjoint(module.modules())


def copy_all(targets: list[Tensor], values: list[Tensor]) -> None:
    if any_sharded(targets):  # which have no bulk copy
        for target, value in zip(targets, values, strict=True):
            target.copy_(value)
    elif targets:
        foreach_copy_(targets, values)


def drop_gathered(parameters: Sequence[Tensor]) -> None:
    """After a forward pass with no backward, FSDP goes on using the weights that it gathered.

    Call this after a write to the shards, so that the next forward pass sees it.
    """
    if any_sharded(parameters):
        for module in fsdp_modules():
            module.reshard()
