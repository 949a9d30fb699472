"""A copy of a model that follows the original."""

import copy
import threading
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gradstep.compat.compile import untraced
from gradstep.compat.internals import (
    accumulate_hooks_of,
    buffers_of,
    children_of,
    foreach_copy_,
    gradient_hooks_of,
    parameters_of,
    share_hooks,
    version_of,
)
from gradstep.distributed.towers import spectral_norm
from gradstep.distributed.towers.attributes import Attributes, Devices
from gradstep.distributed.towers.hooks import SharedHooks
from gradstep.step.identity import same_objects
from gradstep.step.parameters import Parameters

_kind = attrgetter("shape", "dtype", "requires_grad")


class _Layer:
    """A module of the model, and what keeps its copy like it."""

    def __init__(
        self, name: str, original: nn.Module, twins: dict[int, Any], devices: Devices
    ) -> None:
        self.name, self.original, twin = name or "the model", original, twins[id(original)]
        self.attributes = Attributes(original, twin, twins, devices)
        self.hooks = SharedHooks(original, twin)
        has_vectors = spectral_norm.vectors_of(original)
        self.iteration = spectral_norm.PowerIteration(original) if has_vectors else None
        self._children = list(children_of(original).values())

    def follow(self) -> bool:
        """Returns whether the copy has got a new hook that runs before its pass."""
        if not same_objects(list(children_of(self.original).values()), self._children):
            raise RuntimeError(
                f"a layer of {self.name} was added, removed or replaced after gs.Towers copied it. "
                "Build the towers afterwards."
            )
        self.attributes.follow()
        return self.hooks.follow()


class DeviceReplica:
    """Whenever a module of the copy is called from outside, it first takes its original's values.

    So a load, a clamp through `.data`, `eval()` or a new dropout rate needs no word to the copies.
    """

    def __init__(self, model: nn.Module, devices: Devices) -> None:
        for name, parameter in model.named_parameters():
            if is_lazy(parameter):
                raise ValueError(f"{name} has no values yet: run the model once before copying it")
        self._device = devices[1]
        self.copy = copy.deepcopy(model).to(self._device)
        self.copy.zero_grad()
        pairs = [
            *zip(model.modules(), self.copy.modules(), strict=True),
            *zip(model.parameters(), self.copy.parameters(), strict=True),
        ]
        twins: dict[int, Any] = {id(each): pair[1] for pair in pairs for each in pair}
        self._layers: dict[nn.Module, _Layer] = {
            twins[id(module)]: _Layer(name, module, twins, devices)
            for name, module in model.named_modules()
        }
        self._parents = {child: each for each in self._layers for child in each.children()}
        self._sources: list[Tensor] = list(model.parameters())
        self._counterparts = dict(zip(map(id, self._sources), self.copy.parameters(), strict=True))
        self._seen = list(map(_mark, self._sources))
        self._depths: dict[int, int] = {}  # of calls, by thread
        for module in self.copy.modules():
            module.register_forward_pre_hook(self._enter, prepend=True)
            module.register_forward_hook(self._leave, always_call=True)

    def counterparts(self, parameters: Parameters) -> list[Tensor]:
        found: list[Any] = list(map(self._counterparts.get, map(id, parameters.tensors)))
        if not all(map(is_not, found, repeat(None))):
            name = parameters.names[[x is None for x in found].index(True)]
            raise ValueError(
                f"{name} was not in the model that gs.Towers copied. Build the optimizer on that "
                "model, and the towers after any change to its layers."
            )
        tensors = parameters.tensors
        # A copy loses its original's hooks, such as a pruning mask.
        if any(map(gradient_hooks_of, tensors)) or any(map(accumulate_hooks_of, tensors)):
            for original, counterpart in zip(tensors, found, strict=True):
                share_hooks(original, counterpart)
        return found

    def after_step(self) -> None:
        for layer in self._layers.values():
            if layer.iteration is not None:
                layer.iteration.restart()
        self._catch_up_weights()

    def catch_up(self) -> None:
        """For code that reads the copy without a call."""
        for layer in self._layers.values():
            layer.follow()
        self._catch_up_weights()

    @torch.no_grad()
    def _catch_up_weights(self) -> None:
        """Takes the weights whose versions have moved.

        This write is one that autograd sees, so a graph of the old weights raises.
        """
        marks = list(map(_mark, self._sources))
        if marks == self._seen:
            return
        targets: list[Tensor] = list(self._counterparts.values())
        _follow(targets, self._sources)
        written = [now[0] != before[0] for now, before in zip(marks, self._seen, strict=True)]
        if any(written):
            foreach_copy_([*compress(targets, written)], [*compress(self._sources, written)])
        self._seen = marks

    @untraced
    def _enter(self, module: nn.Module, arguments: Any) -> None:
        thread = threading.get_ident()
        self._depths[thread] = depth = self._depths.get(thread, 0) + 1
        if depth == 1:
            self._refresh(module)

    @untraced
    def _leave(self, module: nn.Module, arguments: Any, output: Any) -> None:
        self._layers[module].attributes.after_own_pass()
        thread = threading.get_ident()
        if (depth := self._depths.pop(thread, 1) - 1) > 0:
            self._depths[thread] = depth

    @torch.no_grad()
    def _refresh(self, root: nn.Module) -> None:
        targets: list[Any] = []
        sources: list[Any] = []
        if self._layers[root].follow():
            raise RuntimeError(
                f"a new pre-hook of {self._layers[root].name} came too late for this call of its "
                "copy. Read towers.models again after adding one."
            )
        caller = root  # its parents may have been entered through a method, which runs no hook
        while caller in self._parents:
            self._layers[caller := self._parents[caller]].follow()
        for module in root.modules():
            layer = self._layers[module]
            original = layer.original
            if module is not root:
                layer.follow()
            buffers = buffers_of(original)
            if (iteration := layer.iteration) is not None:
                buffers = {k: v for k, v in buffers.items() if k not in iteration.names}
                buffers |= iteration.take()
            for name, source in parameters_of(original).items():
                if source is not None:
                    targets.append(parameters_of(module).get(name))
                    sources.append(source)
            for name, buffer in buffers.items():
                own = buffers_of(module).get(name)
                if own is not None and buffer is not None and _kind(own) == _kind(buffer):
                    targets.append(own)
                    sources.append(buffer)
                elif buffer is not None:  # a cache that the first tower has filled or grown
                    buffers_of(module)[name] = buffer.to(self._device, copy=True)
                else:
                    buffers_of(module)[name] = None
        if targets:
            _follow(targets, sources)
            # Through .data, an earlier forward pass of this step keeps its graph.
            foreach_copy_([target.data for target in targets], sources)


def _mark(tensor: Tensor) -> tuple[int, bool]:
    return version_of(tensor), tensor.requires_grad


def _follow(targets: list[Any], sources: list[Tensor]) -> None:
    """Freezes and unfreezes as the originals are. Any other change of theirs is refused."""
    if all(map(is_not, targets, repeat(None))) and [*map(_kind, targets)] == [*map(_kind, sources)]:
        return
    for target, source in zip(targets, sources, strict=True):
        if target is None or (target.shape, target.dtype) != (source.shape, source.dtype):
            raise RuntimeError(
                f"the model's {source.dtype} tensor of shape {tuple(source.shape)} was added, "
                "resized or cast after gs.Towers copied it. Build the towers afterwards."
            )
        if isinstance(target, nn.Parameter):
            target.requires_grad_(source.requires_grad)
