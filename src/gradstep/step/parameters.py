"""An optimizer's parameters in one flat order, with their names, groups and modules."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradstep.compat import dtensor
from gradstep.compat.internals import is_wrapper_subclass
from gradstep.kernels.element import TRAINABLE
from gradstep.step.players import Registry
from gradstep.step.running_statistics import StatisticsGuard

# What torch.compile and checkpoint_wrapper add to a name. A checkpoint should not depend on them.
_WRAPPER_COMPONENTS = ("_orig_mod", "_checkpoint_wrapped_module")


class Parameters:
    """Every cache that depends on which parameters there are follows `version`."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.names: list[str] = []  # a parameter without a name is called by its position
        self.groups: list[int] = []
        self.ids = frozenset[int]()
        self.version = 0
        self.roots: list[nn.Module] = []  # the models that they are part of
        self.layers: list[nn.Module] = []  # the modules that own them, or buffers beside them
        self.statistics = StatisticsGuard(())
        self.thread = threading.get_ident()  # which used them last
        every_player.add(self)

    def assign(self, tensors: list[Tensor], names: Sequence[str], groups: Sequence[int]) -> None:
        self.tensors, self.names, self.groups = tensors, list(names), list(groups)
        self.ids, self.version = frozenset(map(id, tensors)), self.version + 1

    def name_of(self, parameter: Tensor) -> str:
        return self.names[list(map(id, self.tensors)).index(id(parameter))]

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self.assign(self.tensors, self.names, self.groups)
        every_player.add(self)


every_player = Registry[Parameters]()


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_COMPONENTS)


def check_trainable(parameter: Tensor, name: str) -> None:
    """A frozen parameter may be anything, such as quantised."""
    if parameter.dtype not in TRAINABLE:
        raise TypeError(
            f"{name} is {parameter.dtype}, and gradstep trains float16, bfloat16, float32 and "
            "float64. Store a complex parameter as torch.view_as_real does."
        )
    if parameter.layout is not torch.strided or parameter.is_nested:
        raise TypeError(
            f"{name} has the layout {parameter.layout}, and gradstep trains dense parameters. "
            "Train its values as a dense parameter, and build the sparse tensor from that."
        )
    if is_wrapper_subclass(parameter) and not dtensor.is_sharded(parameter):
        raise TypeError(
            f"{name} is a {type(parameter).__name__}, a tensor subclass that handles operations "
            "itself, and gradstep trains only plain tensors and DTensors. Freeze it, or give it "
            "to an optimizer of torch's."
        )
