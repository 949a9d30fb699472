"""How a copy's parameters and buffers come to hold the model's values.

On the model's own device, a parameter shares its original's memory. Elsewhere it is copied as late
as can be, since a write through `.data` leaves no trace, and an earlier copy would need a second.
"""

from collections.abc import Callable
from itertools import compress
from operator import ne, not_
from typing import Any

import torch
from torch import Tensor, nn

from gradstep.compat.compile import untraced
from gradstep.compat.internals import foreach_copy_, increment_versions, version_of
from gradstep.kernels import checks
from gradstep.step.backward import requires_grad
from gradstep.step.identity import same_objects

_WITHOUT_VALUES = {"grad", "grad_dtype", "requires_grad", "shape", "dtype", "device", "is_leaf"}


class Weights:
    """A `target` is a tensor of the copy, and a `source` its original."""

    def __init__(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        self._targets, self._versions = targets, list(map(version_of, sources))
        self._source_of = dict(zip(map(id, targets), sources, strict=True))
        pairs = zip(targets, sources, strict=True)
        self._sharing = {id(target) for target, source in pairs if _can_share(target, source)}
        self._stale: dict[int, Tensor] = {}  # the targets that will be copied when they are used
        self._stale_class = _parameter_that_calls(self._copy_stale)
        self._checked: dict[object, tuple[list[Tensor], list[bool], checks.TensorGuard]] = {}
        self.follow(None, targets, sources)

    def follow(self, part: object, targets: list[Any], sources: list[Tensor]) -> None:
        """The parameters of a `part` of the model freeze, unfreeze and move as their originals."""
        tensors, trainable = targets + sources, list(map(requires_grad, sources))
        if part in self._checked:
            known, was_trainable, guard = self._checked[part]
            if same_objects(tensors, known) and trainable == was_trainable and guard.holds():
                return
        shared = []
        for target, source in zip(targets, sources, strict=True):
            is_shared = id(target) in self._sharing
            if not is_like(target, source) or (is_shared and target.device != source.device):
                raise RuntimeError(
                    f"the model's {source.dtype} tensor of shape {tuple(source.shape)} was added, "
                    "resized, cast or moved after gs.Towers copied it. Build the towers afterwards."
                )
            if id(target) in self._source_of:
                self._source_of[id(target)], target.requires_grad = source, source.requires_grad
            if is_shared:
                target.data = source
                shared.append(target)
        watched = {id(tensor): tensor for tensor in sources + shared}  # weights may be tied
        self._checked[part] = tensors, trainable, checks.TensorGuard(list(watched.values()))

    def notice_writes(self) -> None:
        """Follows the weights whose versions have moved. A graph of the old ones will raise."""
        self.follow(None, self._targets, sources := list(self._source_of.values()))
        if (versions := list(map(version_of, sources))) == self._versions:
            return
        written = list(compress(self._targets, map(ne, versions, self._versions)))
        increment_versions(written)
        self._versions = versions
        for target in [x for x in written if id(x) not in self._sharing]:
            if type(target) is nn.Parameter:
                self._stale[id(target)], target.__class__ = target, self._stale_class
            elif id(target) not in self._stale:
                self.copy([target], [self._source_of[id(target)]])

    @torch.no_grad()
    def copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        """Through `.data`, so that an earlier forward pass of this step keeps its graph."""
        if self._sharing:
            is_apart = list(map(not_, map(self._sharing.__contains__, map(id, targets))))
            targets, sources = [*compress(targets, is_apart)], [*compress(sources, is_apart)]
        for target in targets:
            if self._stale.pop(id(target), None) is not None:
                target.__class__ = nn.Parameter
        if targets:
            foreach_copy_([target.data for target in targets], sources)

    def __reduce__(self) -> tuple[Any, ...]:
        return Weights, (self._targets, list(self._source_of.values()))

    def _copy_stale(self) -> None:
        self.copy(list(self._stale.values()), [self._source_of[key] for key in self._stale])


def is_like(target: Tensor | None, source: Tensor | None) -> bool:
    if target is None or source is None:
        return False
    return (target.shape, target.dtype) == (source.shape, source.dtype)


def _can_share(target: Tensor, source: Tensor) -> bool:
    is_plain = type(source) is nn.Parameter and checks.is_addressable(source)
    return is_plain and target.device == source.device


def _parameter_that_calls(refresh: Callable[[], None]) -> type[nn.Parameter]:
    """For code that reads a copy's weights without calling it, as a penalty on them does."""

    @untraced
    def on_use(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        attribute = getattr(getattr(function, "__self__", None), "__name__", None)
        if attribute not in _WITHOUT_VALUES:
            refresh()
        with torch.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    def deep_copy(self: nn.Parameter, memo: dict[int, Any]) -> Any:
        refresh()
        return nn.Parameter.__deepcopy__(self, memo)

    members = {"__torch_function__": classmethod(on_use), "__deepcopy__": deep_copy}
    return type("Parameter", (nn.Parameter,), members)
