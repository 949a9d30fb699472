"""What a module holds beside its parameters and buffers, and how its copy follows that."""

import copy
import zlib
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradstep.compat.internals import version_of
from gradstep.distributed.model_tensors import bit_sum
from gradstep.distributed.towers import hooks
from gradstep.kernels import checks
from gradstep.step.identity import same_objects

_PLAIN = {bool, int, float, str}
_TORCHS_OWN = {*vars(nn.Module()), "_compiled_call_impl"} - {"training"}
_OBJECT_DEPTH = 2  # reaches a nested configuration, and not all that a trainer refers to

Devices = tuple[torch.device, torch.device]  # the model's, and the copy's
Mark = Callable[[Tensor], object]  # which changes when its tensor is written to


class _Snapshot:
    """Equals a later one unless the value was replaced, or changed inside."""

    def __init__(self, value: Any, followed: Collection[int], mark: Mark) -> None:
        """`followed` has the ids of the modules and tensors that copies follow anyway."""
        self.objects: list[Any] = []  # compared by identity
        self._values: list[Any] = []
        self._mark = mark
        self._visit(value, _OBJECT_DEPTH, followed, set())

    def __eq__(self, other: Any) -> bool:
        is_alike = isinstance(other, _Snapshot) and self._values == other._values
        return is_alike and same_objects(self.objects, other.objects)

    def _visit(self, value: Any, depth: int, followed: Collection[int], seen: set[int]) -> None:
        if type(value) in _PLAIN:
            return self._values.append(value)
        self.objects.append(value)
        if id(value) in followed or id(value) in seen or isinstance(value, type):
            return
        seen.add(id(value))
        parts: list[Any] = []
        if isinstance(value, Tensor):
            self._values.append(self._mark(value))
        elif isinstance(value, np.ndarray):
            self._values.append(zlib.crc32(value.tobytes()))
        elif isinstance(value, dict):
            parts = [*value, *value.values()]
        elif isinstance(value, list | tuple | set | deque):
            parts = list(value)
        elif depth and isinstance(fields := getattr(value, "__dict__", None), dict):
            parts, depth = [*fields, *fields.values()], depth - 1
        if set(map(type, parts)) <= _PLAIN:  # as a vocabulary is
            return self._values.append(parts)
        self._values.append(len(parts))
        for part in parts:
            self._visit(part, depth, followed, seen)


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else version_of(tensor)


def _version_and_values(tensor: Tensor) -> object:
    """Only its values show a write through `.data`. Reading them would wait for a GPU."""
    version = _version(tensor)
    if not checks.is_addressable(tensor) or tensor.is_quantized or tensor.is_conj():
        return version
    return version, tensor.data_ptr(), tensor.is_cpu and tensor.is_leaf and bit_sum(tensor)


class _Side:
    """One module's attributes, as they were when last looked at."""

    def __init__(self, module: nn.Module, followed: Collection[int], mark: Mark) -> None:
        self.fields, self._followed, self._mark = vars(module), followed, mark
        self.seen: dict[str, Any] = {}
        self._plain: list[Any] = []  # all of its fields, if none of them can change inside
        self.look()

    def look(self) -> set[str]:
        """Returns the names that have changed, come or gone since the last look."""
        before, fields = self.seen, self.fields
        if same_objects(values := list(fields.values()), self._plain):
            return set()
        self.seen = now = {
            name: value
            if type(value := fields[name]) in _PLAIN
            else _Snapshot(value, self._followed, self._mark)
            for name in fields.keys() - _TORCHS_OWN
        }
        self._plain = [] if _Snapshot in map(type, now.values()) else values
        if now == before:
            return set()
        return {name for name in now.keys() | before.keys() if now.get(name) != before.get(name)}


class Attributes:
    """A change that the program makes to the original reaches the copy, unless it made one there.

    What a forward pass stores, such as a hidden state or a further loss, stays with its tower.
    """

    def __init__(
        self, original: nn.Module, twin: nn.Module, twins: dict[int, Any], devices: Devices
    ) -> None:
        """`twins` has the copy of each module and parameter of the model, by the id of either."""
        self._original, self._twins, self._devices = original, twins, devices
        self._theirs = _Side(original, twins, _version_and_values)
        self._ours = _Side(twin, twins, _version)
        self._is_called = False  # the copy, after each of whose passes `_ours` is looked at
        self._own: set[str] = set()  # numbers that describe what a pass stored, as a cache's length
        self._hooks: object = None
        self._is_in_pass = False  # the original, perhaps in another thread
        self._observe()
        for name, seen in self._theirs.seen.items():
            if type(seen) is _Snapshot and self._loose_tensors(seen):
                self._take(name)  # `Module.to` has left them on the model's device
        self._ours.look()

    def follow(self) -> None:
        theirs, ours = self._theirs, self._ours
        if self._is_in_pass:
            return
        if changed := theirs.look():
            for name in (changed := changed - ours.look()):
                self._take(name)
            self._observe()
        for name, value in theirs.seen.items():
            if type(value) in _PLAIN and name not in self._own:
                ours.fields[name] = value
        if changed or (self._hooks and not self._is_called):
            ours.look()

    def before_pass(self) -> None:
        self.follow()
        self._is_in_pass = True

    def after_pass(self) -> None:
        changed, seen = self._theirs.look(), self._theirs.seen
        if any(type(seen.get(name)) is _Snapshot for name in changed):
            self._own |= changed
        self._is_in_pass = False

    def after_own_pass(self) -> None:
        if self._hooks:
            self._is_called = True
            self._ours.look()

    def _observe(self) -> None:
        """torch's own layers store nothing in a pass, so most modules need no hook."""
        if self._hooks or type(self._original).__module__.startswith("torch.nn."):
            return
        if _Snapshot in map(type, self._theirs.seen.values()):
            self._hooks = hooks.observe(self._original, self)

    @torch.inference_mode(False)  # the copy outlives an evaluation
    def _take(self, name: str) -> None:
        if name not in self._theirs.seen:
            self._ours.fields.pop(name, None)
            return
        value = self._ours.fields[name] = self._theirs.fields[name]
        if type(value) in _PLAIN:
            return
        memo, (source, target) = dict(self._twins), self._devices
        for tensor in self._loose_tensors(self._theirs.seen[name]):
            with torch.enable_grad():  # one that is in a graph still leads to its weights
                memo[id(tensor)] = tensor.to(target if tensor.device == source else None, copy=True)
        with suppress(TypeError, RuntimeError):  # the towers share what has no copy, as a file
            self._ours.fields[name] = copy.deepcopy(value, memo)

    def _loose_tensors(self, snapshot: _Snapshot) -> list[Tensor]:
        return [x for x in snapshot.objects if isinstance(x, Tensor) and id(x) not in self._twins]
