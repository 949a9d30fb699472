"""What a forward pass writes into the modules that it calls, and how to take it back."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gradstep.optim.selection import plain_name


class Slot(NamedTuple):
    """The place of one tensor of a module's `state_dict`."""

    module: nn.Module
    name: str

    @property
    def is_buffer(self) -> bool:
        return self.name in self.module._buffers

    def get(self) -> Tensor | None:
        holder = self.module._buffers if self.is_buffer else self.module._parameters
        return holder[self.name] if self.name in holder else None  # noqa: SIM401


# For each slot that a run changed, its new value and the indices of the rows that were written.
Writes = dict[Slot, list[Tensor]]


def slots_of(module: nn.Module) -> Iterator[Slot]:
    left_out = module._non_persistent_buffers_set
    for name, _ in (*module._parameters.items(), *module._buffers.items()):
        if name not in left_out:
            yield Slot(module, name)


def address(tensor: Any) -> int | None:
    """Identifies the storage, which a tensor shares with its views and its `.data`."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return tensor.untyped_storage()._cdata if is_plain else None


class _Snapshot:
    """One module's attributes. The values of its tensors are copied only when they are written."""

    def __init__(self, module: nn.Module) -> None:
        holders: list[Any] = [vars(module), module._parameters, module._buffers]
        self.holders = [(each, dict(each)) for each in holders if isinstance(each, dict)]
        self.queues = [(x, list(x)) for x in vars(module).values() if isinstance(x, list | deque)]
        values = (value for each in holders for value in each.values())
        self.tensors = [(x, x.data, key) for x in values if (key := address(x))]
        self.slots = {slot: slot.get() for slot in slots_of(module)}
        self.addresses = {slot: address(tensor) for slot, tensor in self.slots.items()}


class ModelState:
    """The modules that dry runs have called, as they were before the first of them."""

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        self._snapshots: dict[nn.Module, _Snapshot] = {}
        self._watched: set[int | None] = set()
        self._originals: dict[int, tuple[Any, Any]] = {}  # by address: a storage, and its copy
        self._indices: dict[int, list[Tensor]] = {}  # by address, of this run's writes
        self._gradients: dict[Tensor, Tensor | None] = {}
        self._names: dict[nn.Module, str] = {}
        for root in roots:
            self.add(root)

    @property
    def modules(self) -> list[nn.Module]:
        return list(self._snapshots)

    def add(self, root: nn.Module) -> None:
        if root in self._snapshots:
            return
        for name, module in root.named_modules():
            # A lazy module initialises itself in its first call, which has to stand.
            tensors = (*module._parameters.values(), *module._buffers.values())
            if module not in self._snapshots and not any(map(is_lazy, tensors)):
                snapshot = self._snapshots[module] = _Snapshot(module)
                self._names[module] = plain_name(name)
                self._watched.update(key for _, _, key in snapshot.tensors)
                self.hide_gradients(filter(lambda p: p is not None, module._parameters.values()))

    def hide_gradients(self, parameters: Iterable[Any]) -> None:
        """torch's optimizers pass over a parameter that has no `.grad`."""
        for parameter in parameters:
            if parameter.is_leaf:
                self._gradients.setdefault(parameter, parameter.grad)
                parameter.grad = None

    def before_write(self, tensor: Tensor, indices: list[Tensor]) -> None:
        if (key := address(tensor)) and key in self._watched:
            if key not in self._originals:
                storage = tensor.untyped_storage()
                self._originals[key] = storage, storage.clone()
            self._indices.setdefault(key, []).extend(each.unique() for each in indices)

    def describe(self, slot: Slot) -> str:
        module = slot.module
        return f"{self._names[module]}.{slot.name}".lstrip(".") + f" ({type(module).__name__})"

    def take_writes(self) -> tuple[Writes, set[Slot]]:
        """What the last run changed, and all that it wrote to. Those modules are put back.

        The others keep their attributes, so that data in a cache or a queue shows in the next loss.
        """
        writes: Writes = {}
        touched = set[Slot]()
        for module, snapshot in self._snapshots.items():
            for slot in slots_of(module):
                tensor, key = slot.get(), snapshot.addresses.get(slot)
                is_same = tensor is snapshot.slots.get(slot) and address(tensor) == key
                if tensor is not None and (key in self._indices or not is_same):
                    touched.add(slot)
                    writes[slot] = [tensor.detach().clone(), *self._indices.get(key or 0, ())]
        self._indices.clear()
        self._restore({slot.module for slot in touched})
        changed = {k: v for k, v in writes.items() if not are_equal(v, [k.get()])}
        return changed, touched

    def restore_modules(self) -> bool:
        """Says whether any tensor had been written."""
        self._restore(self._snapshots)
        return bool(self._originals)

    def restore_gradients(self) -> bool:
        """Says whether a backward pass had left any."""
        found = any(parameter.grad is not None for parameter in self._gradients)
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient
        return found

    def _restore(self, modules: Iterable[nn.Module]) -> None:
        for snapshot in map(self._snapshots.__getitem__, modules):
            for holder, contents in snapshot.holders:
                holder.clear()
                holder.update(contents)
            for queue, items in snapshot.queues:
                queue.clear()
                queue.extend(items)
            for tensor, data, key in snapshot.tensors:
                if not tensor.is_set_to(data):
                    tensor.data = data
                if original := self._originals.get(key):
                    storage, values = original
                    if storage.nbytes() != values.nbytes():  # an observer grew it
                        storage.resize_(values.nbytes())
                    storage.copy_(values)


def are_equal(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(
        y is not None and x.shape == y.shape and bool(((x == y) | ((x != x) & (y != y))).all())
        for x, y in zip(a, b, strict=True)
    )
