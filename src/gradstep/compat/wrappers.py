"""Finds wrappers that reduce gradients through `.grad`, which `opt.backward` would bypass."""

import gc
from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from weakref import WeakKeyDictionary, WeakSet

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from gradstep.compat import dtensor
from gradstep.step.parameters import Parameters

# DDP leaves no mark on its parameters. So we search the heap once for each parameter's sake,
# which finds copied and unpickled wrappers too, and listen for those that are built later.
_wrappers = WeakSet[nn.Module]()
_searched = WeakIdKeyDictionary()
_cleared = WeakKeyDictionary[Parameters, list[Tensor]]()  # lists of which all were searched for
_hooks = attrgetter("_post_accumulate_grad_hooks")


def refuse_wrapped(roster: Parameters) -> None:
    if not (dist.is_available() and dist.is_initialized()):
        return
    parameters, names = roster.parameters, roster.names
    if _cleared.get(roster) is not parameters:
        if not all(parameter in _searched for parameter in parameters):
            _listen()
            _wrappers.update(_search())
            _searched.update(dict.fromkeys(parameters))
        _cleared[roster] = parameters
    if _first_reduced(parameters, names) is None:
        return
    gc.collect()  # a wrapper that was dropped may linger in a cycle
    if (found := _first_reduced(parameters, names)) is not None:
        raise RuntimeError(
            f"the gradient of {found[0]} is reduced over ranks by {found[1]}, which opt.backward "
            "and minimize would bypass. Use loss.backward() and opt.step()."
        )


def _first_reduced(parameters: Sequence[Tensor], names: Sequence[str]) -> tuple[str, str] | None:
    """A parameter's name, and what reduces its gradient."""
    replicated = {id(p) for wrapper in _wrappers for p in wrapper.parameters()}
    # Between forward and backward, FSDP's modules hold plain tensors in the place of the shards.
    gathered = {id(p) for module in dtensor.fsdp_modules() for p in module.parameters()}
    is_plain = set(map(type, parameters)) <= {Tensor, nn.Parameter}
    is_marked = any(map(_hooks, parameters)) or any(map(vars, parameters))
    if is_plain and not is_marked and (replicated | gathered).isdisjoint(map(id, parameters)):
        return None  # the usual answer, without a loop in Python
    for parameter, name in zip(parameters, names, strict=True):
        if id(parameter) in replicated:
            return name, "DistributedDataParallel (DDP)"
        if (
            id(parameter) in gathered
            or dtensor.is_sharded(parameter)
            or getattr(parameter, "_fsdp_flattened", False)
        ):
            return name, "FSDP or DTensor"
        if parameter._post_accumulate_grad_hooks:
            return name, "a post-accumulate hook"
    return None


def _search() -> list[nn.Module]:
    # `isinstance` would ask each object for its `__class__`, which proxies answer with warnings.
    return [x for x in gc.get_objects() if issubclass(type(x), DistributedDataParallel)]


@cache
def _listen() -> None:
    def notice(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(parent, DistributedDataParallel):
            _wrappers.add(parent)

    register_module_module_registration_hook(notice)
