"""Buffers named `running_*`, such as batch norm's: kept finite, or held still."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary, finalize

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gradstep.compat.internals import buffers_of, flatten_tensors, foreach_copy_
from gradstep.step.identity import same_objects


@contextmanager
def hold_statistics(*modules: nn.Module) -> Iterator[None]:
    """Inside, these modules still normalise by the batch, but their running statistics stay.

    The usual use is a generator's pass through the discriminator.
    """
    for module in modules:
        if not isinstance(module, nn.Module):
            raise TypeError(f"hold_statistics takes modules, not a {type(module).__name__}")
    layers = {layer for module in modules for layer in module.modules()}
    held = [
        (layer, name, buffer)
        for layer in layers
        for name, buffer in layer.named_buffers(recurse=False)
        if (name.startswith("running_") or name == "num_batches_tracked") and not is_lazy(buffer)
    ]
    try:
        # The layers move stand-ins, so that nothing that autograd saved is overwritten later.
        for layer, name, buffer in held:
            buffers_of(layer)[name] = buffer.clone()
        yield
    finally:
        for layer, name, buffer in held:
            buffers_of(layer)[name] = buffer


class _LastFinite:
    """One layer's last finite statistics, shared by all optimizers that selected the layer."""

    def __init__(self, layer: nn.Module, names: list[str]) -> None:
        self.layer, self.names = layer, names
        self.values: dict[str, Tensor] = {}
        self.remember()
        finalize(self, layer.register_load_state_dict_post_hook(_after_load).remove)

    def remember(self) -> None:
        live = {name: buffers_of(self.layer)[name] for name in self.names}
        for name, buffer in live.items():
            if _is_readable(buffer) and buffer.isfinite().all():
                self.like(name, buffer).copy_(buffer.detach())

    @torch.inference_mode(False)
    def like(self, name: str, buffer: Tensor) -> Tensor:
        """The remembered value, which follows its buffer to another device or dtype."""
        value = self.values.get(name)
        if value is None or value.shape != buffer.shape:
            value = torch.full_like(buffer, 1 if "var" in name else 0)
        value = self.values[name] = value.to(buffer.device, buffer.dtype)
        return value


_last_finite = WeakValueDictionary[int, _LastFinite]()


def _after_load(layer: nn.Module, incompatible_keys: Any) -> None:
    if (record := _last_finite.get(id(layer))) is not None:
        record.remember()


def _is_readable(buffer: Tensor | None) -> bool:
    return buffer is not None and not is_lazy(buffer) and not buffer.is_meta


class StatisticsGuard:
    """Puts a layer's statistics back if any of them is not finite.

    They are checked at every step, since a variance can overflow while the gradient does not.
    """

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        self._records = []
        for layer in layers:
            names = [
                name
                for name, buffer in layer.named_buffers(recurse=False)
                if name.startswith("running_") and buffer.is_floating_point()
            ]
            if names and not isinstance(layer, torch.jit.ScriptModule):
                record = _last_finite.get(id(layer)) or _LastFinite(layer, names)
                self._records.append(_last_finite.setdefault(id(layer), record))
        self._places = [(record, name) for record in self._records for name in record.names]
        self._buffers: list[Any] = []
        self._batches: list[_Batch] = []
        self._stepped = False

    def remember(self) -> None:
        for record in self._records:
            record.remember()

    def at_step(self) -> None:
        if self._places:
            self._protect()
            self._stepped = True

    def at_zero_grad(self) -> None:
        """A `GradScaler` that finds an overflow does not call `step` at all."""
        if self._places and not self._stepped:
            self._protect()
        self._stepped = False

    def buffers(self) -> list[Tensor]:
        return [buffer for buffer in self._look_up() if _is_readable(buffer)]

    def overwrite(self, values: list[Tensor]) -> None:
        """Gives `buffers()` new values, which become the ones to go back to."""
        foreach_copy_([buffer.data for buffer in self.buffers()], values)
        self._protect()

    def _look_up(self) -> list[Any]:
        return [buffers_of(record.layer).get(name) for record, name in self._places]

    def _protect(self) -> None:
        buffers = self._look_up()
        if not (same_objects(buffers, self._buffers) and all(map(_Batch.holds, self._batches))):
            kinds = defaultdict(list)
            for (record, name), buffer in zip(self._places, buffers, strict=True):
                if buffer is not None and _is_readable(buffer):
                    kinds[buffer.device, buffer.dtype].append((record, name, buffer))
            self._batches = [_Batch(members) for members in kinds.values()]
            self._buffers = buffers if all(map(_is_readable, buffers)) else []
        for batch in self._batches:
            batch.protect()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts from the statistics of the copied layers."""
        return StatisticsGuard, ([record.layer for record in self._records],)


class _Batch:
    """The statistics of one device and dtype, checked in a fixed number of operations."""

    def __init__(self, members: list[tuple[_LastFinite, str, Tensor]]) -> None:
        # Through .data no version counter moves, which would break another player's graph.
        self._buffers = [buffer for _, _, buffer in members]
        self._live = [buffer.data for buffer in self._buffers]
        self._addresses = list(map(Tensor.data_ptr, self._live))
        self._saved = [record.like(name, buffer) for record, name, buffer in members]
        self._sizes = [buffer.numel() for buffer in self._live]
        layers = {record: i for i, (record, _, _) in enumerate(members)}
        owners = torch.tensor([layers[record] for record, _, _ in members])
        self._owners = owners.repeat_interleave(torch.tensor(self._sizes)).to(members[0][2].device)

    def holds(self) -> bool:
        return list(map(Tensor.data_ptr, self._buffers)) == self._addresses

    def protect(self) -> None:
        live = flatten_tensors(self._live)
        # On a GPU, asking would make the step wait.
        if not (live.is_cpu and math.isfinite(live.sum())):
            faults = live.new_zeros(len(self._live), dtype=torch.int32)
            faults.index_add_(0, self._owners, live.isfinite().logical_not().int())
            good = torch.where(faults[self._owners] > 0, flatten_tensors(self._saved), live)
            pieces = zip(good.split(self._sizes), self._live, strict=True)
            foreach_copy_(self._live, [piece.view_as(like) for piece, like in pieces])
        foreach_copy_(self._saved, self._live)
