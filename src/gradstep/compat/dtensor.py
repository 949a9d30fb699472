"""Parameters that are DTensors, as under FSDP2: each rank steps its shard, under one norm."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradstep.kernels.measurement import join_shards

_PLAIN = {Tensor, torch.nn.Parameter}


def is_sharded(tensor: Tensor | None) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and rarely in use
    return module is not None and isinstance(tensor, module.DTensor)


def any_sharded(tensors: Sequence[Tensor]) -> bool:
    return not set(map(type, tensors)) <= _PLAIN and any(map(is_sharded, tensors))


def local(tensor: Any) -> Any:
    """This rank's part."""
    return tensor._local_tensor if is_sharded(tensor) else tensor


def local_gradient(gradient: Any, parameter: Any) -> Tensor | None:
    if is_sharded(gradient) and gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
    return local(gradient)  # type: ignore[no-any-return]


def fsdp_modules() -> list[Any]:
    """Every live module that `fully_shard` was applied to."""
    registry = sys.modules.get("torch.distributed._composable_state")
    modules = () if registry is None else registry._module_state_mapping
    return [module for module in modules if hasattr(module, "reshard")]


def copy_all(targets: list[Tensor], values: list[Tensor]) -> None:
    if any_sharded(targets):  # which have no bulk copy
        for target, value in zip(targets, values, strict=True):
            target.copy_(value)
    elif targets:
        torch._foreach_copy_(targets, values)


def drop_gathered(parameters: Sequence[Tensor]) -> None:
    """After a forward pass with no backward, FSDP goes on using the weights that it gathered.

    Call this after a write to the shards, so that the next forward pass sees it.
    """
    if any_sharded(parameters):
        for module in fsdp_modules():
            module.reshard()


def reducer(parameters: Sequence[Any]) -> Callable[[Tensor], Tensor] | None:
    """A function that turns statistics of local shards into those of whole tensors."""
    rows: dict[tuple[int, Any], list[int]] = defaultdict(list)
    for i, parameter in enumerate(parameters):
        if is_sharded(parameter):
            for axis, placement in enumerate(parameter.placements):
                if not placement.is_replicate():
                    rows[axis, parameter.device_mesh].append(i)
    if not any_sharded(parameters):
        return None

    @cache
    def selections(device: torch.device) -> list[Tensor]:
        """Indexing with a list would copy it to a GPU at every step, and wait for that."""
        return [torch.tensor(indices, device=device) for indices in rows.values()]

    def reduce(statistics: Tensor) -> Tensor:
        for (axis, mesh), indices in zip(rows, selections(statistics.device), strict=True):
            mine = statistics.index_select(0, indices).to(mesh.device_type)
            # Gathering, unlike a reduction, gives every rank the same bits and keeps a NaN.
            shards = [torch.empty_like(mine) for _ in range(mesh.size(axis))]
            dist.all_gather(shards, mine, group=mesh.get_group(axis))
            whole = join_shards(torch.stack(shards).to(statistics.device))
            statistics.index_copy_(0, indices, whole)
        return statistics

    return reduce
