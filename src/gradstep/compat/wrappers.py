"""DDP and FSDP, which average gradients over ranks during the backward pass."""

import gc
from collections.abc import Collection, Sequence
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from gradstep.compat import dtensor
from gradstep.compat.compile import untraced
from gradstep.compat.heap import live_objects


class _Next(Enum):
    """What DDP does with the gradients of the next backward pass."""

    REDUCES = auto()
    KEEPS = auto()  # under `no_sync`
    MISSES = auto()  # it reduces one backward pass for each forward pass


# DDP leaves no mark on its parameters. So we search the heap once for each list of parameters,
# which finds copied and unpickled wrappers too, and listen for those that are built later.
_wrappers = WeakSet[DistributedDataParallel]()
_members = WeakKeyDictionary[nn.Module, frozenset[int]]()
_next = WeakKeyDictionary[nn.Module, _Next]()


class Wrapping(NamedTuple):
    """The wrappers of one optimizer's parameters."""

    replicated: list[DistributedDataParallel]
    sharded: Any  # a parameter under FSDP, which shows other tensors in its place to autograd
    is_shared: bool  # whether they also reduce parameters of others

    def begin_backward(self, reached: Collection[int]) -> list[Any]:
        """The process groups over which this pass, to the ids in `reached`, will be averaged."""
        if self.sharded is not None:
            mesh = getattr(self.sharded, "device_mesh", None)
            return [None] if mesh is None else list(mesh.get_all_groups())
        active = [each for each in self.replicated if not _members[each].isdisjoint(reached)]
        if any(_next[each] is _Next.MISSES for each in active):
            raise RuntimeError(
                "DistributedDataParallel would leave this gradient unreduced, since it reduces one "
                "backward pass for each of its forward passes. Call the wrapper and not its "
                "module, and add up the losses of one forward pass."
            )
        reducing = [each for each in active if _next[each] is _Next.REDUCES]
        _next.update(dict.fromkeys(reducing, _Next.MISSES))
        return [each.process_group for each in reducing[:1]]


class Wrappers:
    """Follows the wrappers of one optimizer's parameters."""

    def __init__(self) -> None:
        self._searched = -1

    def find(self, optimized: Any) -> Wrapping | None:
        """For the optimizer's `Parameters`, once there is a process group."""
        parameters, ids, version = optimized.tensors, optimized.ids, optimized.version
        if version != self._searched:
            _listen()
            _wrappers.update(live_objects(DistributedDataParallel))
            gathered = (p for module in dtensor.fsdp_modules() for p in module.parameters())
            if any(id(p) in ids and not dtensor.is_sharded(p) for p in gathered):
                raise RuntimeError(
                    "the optimizer holds weights that FSDP had gathered for a forward pass, and "
                    "not their shards. Build it before that pass, or after model.reshard()."
                )
            self._searched = version
        if any(_next[each] is _Next.MISSES for each in _wrapping(ids)):
            gc.collect()  # a wrapper that was dropped may linger in a cycle
        replicated, sharded = _wrapping(ids), None
        if set(map(type, parameters)) != {nn.Parameter}:
            sharded = next(filter(_is_under_fsdp, parameters), None)
        if not replicated and sharded is None:
            return None
        others = (p for each in replicated for p in each.parameters() if id(p) not in ids)
        return Wrapping(replicated, sharded, any(p.requires_grad for p in others))

    def __reduce__(self) -> tuple[Any, ...]:
        return Wrappers, ()


has_process_group = dist.is_initialized if dist.is_available() else bool


def mean_over(groups: Sequence[Any], number: float, device: torch.device) -> float:
    total = torch.tensor([number], dtype=torch.float64, device=device)
    for group in groups:
        dist.all_reduce(total, group=group)
        total /= dist.get_world_size(group)
    return total.item()


def _wrapping(ids: frozenset[int]) -> list[DistributedDataParallel]:
    for wrapper in _wrappers:
        # A constructor that raised leaves no reducer.
        if wrapper not in _members and hasattr(wrapper, "reducer"):
            _members[wrapper] = frozenset(map(id, wrapper.parameters()))
            _next[wrapper] = _Next.REDUCES if wrapper.require_forward_param_sync else _Next.KEEPS
            wrapper.register_forward_pre_hook(_before_forward)
    return [wrapper for wrapper, members in _members.items() if not members.isdisjoint(ids)]  # type: ignore[misc]


@untraced
def _before_forward(wrapper: Any, args: Any) -> None:
    if torch.is_grad_enabled():
        _next[wrapper] = _Next.REDUCES if wrapper.require_backward_grad_sync else _Next.KEEPS


def _is_under_fsdp(parameter: Tensor) -> bool:
    return dtensor.is_sharded(parameter) or getattr(parameter, "_is_flat_param", False)


@cache
def _listen() -> None:
    def notice(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(parent, DistributedDataParallel):
            _wrappers.add(parent)

    register_module_module_registration_hook(notice)
