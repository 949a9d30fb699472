"""Puts the Polyak average in the place of a model's tensors for a while."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, repeat
from operator import attrgetter, call, setitem
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gradstep.compat import dtensor
from gradstep.compat.internals import (
    buffers_of,
    increment_versions,
    is_wrapper_subclass,
    unsaved_buffers_of,
)
from gradstep.step.parameters import Parameters

# The parameters of each `averaged()` that is open, whichever optimizer opened it.
open_swaps: dict[object, frozenset[int]] = {}
_data, _kind = attrgetter("data"), attrgetter("dtype", "device")


@contextmanager
def swapped(
    parameters: Parameters, values: Mapping[Tensor, Tensor], on_leaving: Callable[[], None]
) -> Iterator[None]:
    """Inside, each tensor in `values` has the memory of its value.

    So nothing is copied, and one call, which Ctrl-C cannot part, puts everything back. FSDP keeps
    views of its shards, so those are written instead.
    """
    token, tensors = object(), [*parameters.tensors, *values]
    tensors, shards = list(dict(zip(map(id, tensors), tensors, strict=True)).values()), {}
    if not dtensor.all_plain(tensors):
        shards = {x: value for x, value in values.items() if dtensor.is_sharded(x)}
        tensors = list(filter(_can_be_rebound, tensors))
    rebound = {x: value for x, value in values.items() if x not in shards} if shards else values
    writes = [dtensor.local(shard).data.copy_ for shard in shards]
    announce: list[Callable[[], Any]] = [
        partial(increment_versions, list(values)),
        torch.clear_autocast_cache,
    ]
    restore: list[Callable[[], Any]] = [
        *_reassignments(parameters.layers),
        *map(partial, writes, [dtensor.local(shard).data.clone() for shard in shards]),
        *announce,
        partial(open_swaps.pop, token, None),
        partial(dtensor.drop_gathered, list(shards)),
    ]
    rebind: Iterator[Any] = map(setattr, tensors, repeat("data"), list(map(_data, tensors)))
    undo = chain(rebind, map(call, restore))
    try:
        try:
            open_swaps[token] = parameters.ids
            list(map(setattr, rebound, repeat("data"), rebound.values()))
            list(map(call, writes, map(dtensor.local, shards.values())))
            list(map(call, announce))
            dtensor.drop_gathered(list(shards))
            yield
            on_leaving()
        finally:
            list(undo)
    finally:
        list(undo)  # in case Ctrl-C came just before the first


def as_dtypes_of(averages: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """`as_dtype_of` for each."""
    if list(map(_kind, averages)) == list(map(_kind, averages.values())):
        return dict(averages)
    return {tensor: as_dtype_of(tensor, average) for tensor, average in averages.items()}


def as_dtype_of(tensor: Tensor, average: Tensor) -> Tensor:
    """The average itself if it has the tensor's dtype and device."""
    cast = average.to(tensor.device, tensor.dtype)
    if cast.dtype is torch.float16 and cast is not average:  # a master may be beyond its range
        largest = torch.finfo(torch.float16).max
        cast = torch.where(average.isinf().to(cast.device), cast, cast.clamp(-largest, largest))
    return cast


def replace_inference_buffers(layers: Sequence[nn.Module]) -> None:
    """One that was made under `inference_mode`, as a table that grew then, cannot be rebound."""
    copies: dict[Tensor, Tensor] = {}
    for layer in layers:
        for name, buffer in saved_buffers(layer) if buffers_of(layer) else ():
            if buffer.is_inference():
                buffers_of(layer)[name] = copies.setdefault(buffer, buffer.clone())


def _can_be_rebound(tensor: Tensor) -> bool:
    return not (is_lazy(tensor) or dtensor.is_sharded(tensor) or is_wrapper_subclass(tensor))


def _reassignments(layers: Sequence[nn.Module]) -> Iterator[Callable[[], None]]:
    """A module may put another tensor in the place of a buffer, as `to` does."""
    for layer in layers:
        for name, buffer in saved_buffers(layer):
            yield partial(setitem, buffers_of(layer), name, buffer)


def saved_buffers(layer: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Those of the layer's own `state_dict`. The others are caches, which it looks after."""
    for name, buffer in buffers_of(layer).items():
        is_plain = buffer is not None and _can_be_rebound(buffer) and not buffer.is_meta
        if is_plain and buffer.layout is torch.strided and name not in unsaved_buffers_of(layer):
            yield name, buffer


def is_swapped(parameters: Parameters) -> bool:
    return any(not swap.isdisjoint(map(id, parameters.tensors)) for swap in [*open_swaps.values()])


def refuse_while_swapped(parameters: Parameters, action: str) -> None:
    if is_swapped(parameters):
        raise RuntimeError(
            f"cannot {action} inside averaged(), because the model then holds the average and "
            "not the weights that are being trained"
        )
