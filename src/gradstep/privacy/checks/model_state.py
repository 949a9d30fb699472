"""What a forward pass writes into the modules that it calls, and how to take it back."""

import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gradstep.compat.internals import (
    buffers_of,
    parameters_of,
    storage_id,
    tree_map_only,
    unsaved_buffers_of,
)
from gradstep.step.backward import restore_grads
from gradstep.step.parameters import plain_name

_EXTRA = "_extra_state"


class Slot(NamedTuple):
    """The place of one tensor of a module's `state_dict`."""

    module: nn.Module
    name: str

    @property
    def is_buffer(self) -> bool:
        return self.name in buffers_of(self.module)

    def set(self, buffer: Any, values: Tensor) -> None:
        """A graph may still hold the present values, so they are replaced and not overwritten."""
        buffers_of(self.module)[self.name], buffer.data = buffer, values.clone()

    def get(self) -> Tensor | None:
        if self.name == _EXTRA:  # which may be anything, so a digest stands for it
            text = repr(tree_map_only(Tensor, Tensor.tolist, self.module.get_extra_state()))
            return torch.tensor(zlib.crc32(text.encode()))
        holder = buffers_of(self.module) if self.is_buffer else parameters_of(self.module)
        return holder[self.name] if self.name in holder else None  # noqa: SIM401


# For each slot that a run changed, its new value and the indices of the rows that were written.
Writes = dict[Slot, list[Tensor]]


def slots_of(module: nn.Module) -> Iterator[Slot]:
    left_out = unsaved_buffers_of(module)
    for name, _ in (*parameters_of(module).items(), *buffers_of(module).items()):
        if name not in left_out:
            yield Slot(module, name)
    if type(module).get_extra_state is not nn.Module.get_extra_state:
        yield Slot(module, _EXTRA)


def address(tensor: Any) -> int | None:
    """Identifies the storage, which a tensor shares with its views and its `.data`."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return storage_id(tensor) if is_plain else None


class _Snapshot:
    """One module's attributes. The values of its tensors are copied only when they are written."""

    def __init__(self, module: nn.Module) -> None:
        holders: list[Any] = [vars(module), parameters_of(module), buffers_of(module)]
        self.holders = [(each, dict(each)) for each in holders if isinstance(each, dict)]
        self.queues = [(x, list(x)) for x in vars(module).values() if isinstance(x, list | deque)]
        values = (value for each in holders for value in each.values())
        self.slots = {slot: slot.get() for slot in slots_of(module)}  # which refreshes a twin
        self.tensors = [(x, x.data, key) for x in values if (key := address(x))]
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
        self._hides_gradients = False
        for root in roots:
            self.add(root)
        self.own = set(self._snapshots)  # the modules of `roots`

    @property
    def modules(self) -> list[nn.Module]:
        return list(self._snapshots)

    def add(self, root: nn.Module) -> None:
        if root in self._snapshots:
            return
        for name, module in root.named_modules():
            # A lazy module initialises itself in its first call, which has to stand.
            tensors = (*parameters_of(module).values(), *buffers_of(module).values())
            if module not in self._snapshots and not any(map(is_lazy, tensors)):
                snapshot = self._snapshots[module] = _Snapshot(module)
                self._names[module] = plain_name(name)
                self._watched.update(key for _, _, key in snapshot.tensors)
                self._hide_gradients_of(module)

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
        name = f"{self._names.get(slot.module, '')}.{slot.name}".lstrip(".")
        return f"{name} ({type(slot.module).__name__})"

    def changed(self) -> set[Slot]:
        """What a real batch has changed. That stays, and `rewound` can look behind it."""
        writes = self._read_writes()
        with self.rewound():
            return {slot for slot, values in writes.items() if not are_equal(values, [slot.get()])}

    def take_writes(self) -> tuple[Writes, set[Slot]]:
        """What the last dry run changed, and all that it wrote to. Those modules are put back.

        The others keep their attributes, so that data in a cache or a queue shows in the next loss.
        """
        writes = self._read_writes()
        self._restore(self._snapshots[module] for module in {slot.module for slot in writes})
        return {k: v for k, v in writes.items() if not are_equal(v, [k.get()])}, set(writes)

    def restore_modules(self) -> None:
        self._restore(self._snapshots.values())

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Inside, the modules are as they were at first. After an error, they stay so."""
        now = list(map(_Snapshot, self._snapshots))
        values = [(storage, storage.clone()) for storage, _ in self._originals.values()]
        self.restore_modules()
        try:
            yield
        finally:
            self.restore_modules()
        self._restore(now)
        for storage, copy in values:
            _overwrite(storage, copy)

    @contextmanager
    def without_gradients(self) -> Iterator[None]:
        """Inside, no parameter starts with a `.grad`. Afterwards each has its own again."""
        self._hides_gradients = True
        try:
            for module in self._snapshots:
                self._hide_gradients_of(module)
            yield
        finally:
            for parameter, gradient in self._gradients.items():
                restore_grads([parameter], [gradient])
            self._hides_gradients, self._gradients = False, {}

    def _hide_gradients_of(self, module: nn.Module) -> None:
        if self._hides_gradients:
            self.hide_gradients(p for p in parameters_of(module).values() if p is not None)

    def _read_writes(self) -> Writes:
        writes: Writes = {}
        for module, snapshot in self._snapshots.items():
            for slot in slots_of(module):
                tensor, key = slot.get(), snapshot.addresses.get(slot)
                is_same = tensor is snapshot.slots.get(slot) and address(tensor) == key
                if tensor is not None and (key in self._indices or not is_same):
                    writes[slot] = [tensor.detach().clone(), *self._indices.get(key or 0, ())]
        self._indices.clear()
        return writes

    def _restore(self, snapshots: Iterable[_Snapshot]) -> None:
        for snapshot in snapshots:
            for holder, contents in snapshot.holders:
                holder.clear()
                holder.update(contents)
            for queue, items in snapshot.queues:
                queue.clear()
                queue.extend(items)
            for tensor, data, key in snapshot.tensors:
                if not tensor.is_set_to(data):
                    tensor.data = data
                if key in self._originals:
                    _overwrite(*self._originals[key])


def _overwrite(storage: Any, values: Any) -> None:
    if storage.nbytes() != values.nbytes():  # an observer grew it
        storage.resize_(values.nbytes())
    storage.copy_(values)


def are_equal(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(
        y is not None
        and (x.shape, x.device) == (y.shape, y.device)
        and (x.equal(y) or bool(((x == y) | ((x != x) & (y != y))).all()))
        for x, y in zip(a, b, strict=True)
    )
