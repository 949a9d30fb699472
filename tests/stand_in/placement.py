"""Takes a test that was written for the CPU to a device."""

import weakref
from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

import gradstep as gs
from stand_in import checks


class Placement(TorchFunctionMode):
    """Tensors that the test makes go to the device, with the values that they have on the CPU.

    Those that gradstep makes do not. A default device would hide it if they lacked their `device=`.
    """

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_placed = function in _device_constructors() and kwargs.get("device") is None
        if not is_placed or checks.is_in_library():
            return function(*args, **kwargs)
        made = function(*args, **kwargs)
        if not made.is_cpu:
            return made
        return made.detach().to(self.device).requires_grad_(made.requires_grad)


@contextmanager
def float64_only_for_float64_weights():
    """A test may use it for its references, but gradstep only if it was given such weights."""
    optimizers, add = weakref.WeakSet(), gs.Optimizer.add_param_group

    def add_param_group(optimizer, group):
        optimizers.add(optimizer)
        return add(optimizer, group)

    def is_allowed():
        weights = (p for each in optimizers for g in each.param_groups for p in g["params"])
        return not checks.is_in_library() or any(p.dtype is torch.float64 for p in weights)

    watch = mock.patch.object(gs.Optimizer, "add_param_group", add_param_group)
    with watch, checks.without_float64(unless=is_allowed):
        yield
