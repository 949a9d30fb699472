"""A copy of a model that follows the original."""

import copy
import threading
from collections.abc import Iterator
from functools import partial
from itertools import compress, repeat
from operator import is_not
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gradstep.compat.compile import untraced
from gradstep.compat.internals import (
    NormBase,
    accumulate_hooks_of,
    buffers_of,
    children_of,
    gradient_hooks_of,
    parameters_of,
    share_hooks,
    version_of,
)
from gradstep.distributed.towers import hooks, spectral_norm
from gradstep.distributed.towers.attributes import Attributes, Devices
from gradstep.distributed.towers.hooks import SharedHooks
from gradstep.distributed.towers.weights import Weights, is_like
from gradstep.step.identity import same_objects
from gradstep.step.parameters import Parameters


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


class _Herald:
    """Tells a replica when a module of the model begins and ends a pass."""

    def __init__(self, replica: "DeviceReplica", module: nn.Module, original: nn.Module) -> None:
        self.before_pass = partial(replica.before_first_tower, module)
        self.after_pass = replica.after_first_tower
        self._hooks = hooks.observe(original, self)


class DeviceReplica:
    """Whenever a module of the copy is called from outside, it first takes its original's values.

    So a load, a clamp through `.data`, `eval()` or a new dropout rate needs no word to the copies.

    A copy between devices waits for all that is queued on them, so one that came after the first
    tower's pass would make the towers take turns. The values therefore leave when that pass begins.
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
        self._iterations = [x.iteration for x in self._layers.values() if x.iteration is not None]
        self._parents = {child: each for each in self._layers for child in each.children()}
        sources: list[Tensor] = list(model.parameters())
        self._counterparts = dict(zip(map(id, sources), self.copy.parameters(), strict=True))
        self._weights = Weights(list(self._counterparts.values()), sources)
        self._is_elsewhere = torch.empty(0, device=self._device).device != devices[0]
        self._heralds: dict[nn.Module, _Herald] = {}  # for the modules that have been called
        self._first_tower_depth = 0
        # Since the last backward pass: the modules that were called, and for those that have yet
        # to be, the marks of the originals that were sent ahead, by the id of their targets.
        self._called: set[nn.Module] = set()
        self._sent: dict[nn.Module, dict[int, object]] = {}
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

    def after_backward(self) -> None:
        self._called.clear()
        self._sent.clear()

    def after_step(self) -> None:
        for iteration in self._iterations:
            iteration.restart()
        self.after_backward()
        self._weights.notice_writes()

    def catch_up(self) -> None:
        """For code that reads the copy without a call."""
        for layer in self._layers.values():
            layer.follow()
        self._weights.notice_writes()

    def before_first_tower(self, root: nn.Module) -> None:
        self._first_tower_depth += 1
        if self._first_tower_depth > 1 or root in self._called or not torch.is_grad_enabled():
            return
        pairs = [pair for pair in self._pairs(root) if is_like(*pair)]
        self._weights.copy([target for target, _ in pairs], [source for _, source in pairs])
        self._sent[root] = {id(target): _mark(source) for target, source in pairs}

    def after_first_tower(self) -> None:
        self._first_tower_depth = max(0, self._first_tower_depth - 1)

    def _pairs(self, root: nn.Module) -> Iterator[tuple[Any, Any]]:
        """Each tensor of the copy, with its original. A power iteration sees to its own."""
        for module in root.modules():
            layer = self._layers[module]
            for tensors_of in parameters_of, buffers_of:
                for name, source in tensors_of(layer.original).items():
                    if layer.iteration is None or name not in layer.iteration.names:
                        yield tensors_of(module).get(name), source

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
        if self._layers[root].follow():
            raise RuntimeError(
                f"a new pre-hook of {self._layers[root].name} came too late for this call of its "
                "copy. Read towers.models again after adding one."
            )
        caller = root  # its parents may have been entered through a method, which runs no hook
        while caller in self._parents:
            self._layers[caller := self._parents[caller]].follow()
        targets: list[Any] = []
        sources: list[Any] = []
        buffers: list[tuple[Tensor, Tensor]] = []
        sent = self._sent.pop(root, {})
        for module in root.modules():
            layer = self._layers[module]
            if module is not root:
                layer.follow()
            if parameters := parameters_of(layer.original):
                targets += map(parameters_of(module).get, parameters)
                sources += parameters.values()
            if buffers_of(layer.original):
                buffers += self._follow_buffers(module, sent)
        if not all(present := list(map(is_not, sources, repeat(None)))):
            targets, sources = [*compress(targets, present)], [*compress(sources, present)]
        self._weights.follow(root, targets, sources)
        targets += (target for target, _ in buffers)
        sources += (source for _, source in buffers)
        if sent:
            is_due = [sent.get(id(x)) != _mark(y) for x, y in zip(targets, sources, strict=True)]
            targets, sources = [*compress(targets, is_due)], [*compress(sources, is_due)]
        self._weights.copy(targets, sources)
        self._called.add(root)
        # Not before its first call: a layer may set its weights from the first batch that it sees.
        if self._is_elsewhere and root not in self._heralds:
            self._heralds[root] = _Herald(self, root, self._layers[root].original)

    def _follow_buffers(
        self, module: nn.Module, sent: dict[int, object]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Replaces those that have come, gone or grown. Yields the others, with their originals."""
        layer, own = self._layers[module], buffers_of(module)
        buffers = buffers_of(layer.original)
        if (iteration := layer.iteration) is not None:
            buffers = {k: v for k, v in buffers.items() if k not in iteration.names}
            buffers |= iteration.take()
        # The first tower's pass moves its running statistics, which this pass does not need.
        are_statistics = isinstance(module, NormBase) and module.training
        for name, buffer in buffers.items():
            target = own.get(name)
            if is_like(target, buffer) and target.requires_grad == buffer.requires_grad:
                if not (are_statistics and id(target) in sent):
                    yield target, buffer
            else:  # such as a cache that the first tower has filled
                own[name] = None if buffer is None else buffer.to(self._device, copy=True)


def _mark(tensor: Tensor) -> object:
    """Equals a later one, unless the tensor was replaced or written to."""
    return object() if tensor.is_inference() else (id(tensor), version_of(tensor))
