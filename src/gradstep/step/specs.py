"""State specs: each describes one tensor of a parameter's state, and alone handles its memory.

`weight` is always the part of the parameter that this process updates.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradstep.compat import dtensor
from gradstep.kernels import checks, recoding
from gradstep.kernels.element import HALF, new_like, working_dtype
from gradstep.kernels.trace import BLOCK
from gradstep.step.huge_pages import on_huge_pages


@dataclass(frozen=True)
class StateSpec:
    """A tensor with the weight's shape and strides, in float32 or wider."""

    name: str
    start: float = 0.0

    def applies_to(self, weight: Tensor) -> bool:
        return True

    def allocate(self, weight: Tensor, master: Tensor | None) -> Tensor:
        """`master` is the weight's master in any optimizer, if it has one."""
        return self.empty(weight).fill_(self.start)

    def empty(self, weight: Tensor) -> Tensor:
        return on_huge_pages(torch.empty_like(weight, dtype=self.dtype(weight)))

    def dtype(self, weight: Tensor) -> torch.dtype:
        return working_dtype(weight.dtype)

    def whole_shape(self, parameter: Tensor) -> tuple[int, ...]:
        return tuple(parameter.shape)

    def fits(self, tensor: Any, weight: Tensor) -> bool:
        """Whether the kernels can walk it beside its weight."""
        if not isinstance(tensor, Tensor) or tensor.shape != weight.shape:
            return False
        tensor, weight = dtensor.local(tensor), dtensor.local(weight)
        dtype = self.dtype(weight)
        if checks.is_addressable(weight):
            return checks.lines_up(tensor, weight, dtype)
        is_alike = (tensor.dtype, tensor.device) == (dtype, weight.device)
        return is_alike and not checks.lost_storage(tensor)

    def conform(self, tensor: Any, weight: Tensor, name: str) -> Tensor:
        """A copy for a parameter that has moved to another device, dtype or memory format."""
        if not isinstance(tensor, Tensor) or checks.lost_storage(dtensor.local(tensor)):
            raise RuntimeError(f"the {self.name} of {name} is no longer a tensor with storage")
        if tensor.shape != (copy := self.empty(weight)).shape:
            raise RuntimeError(
                f"{name} has shape {tuple(weight.shape)}, but its {self.name} has shape "
                f"{tuple(tensor.shape)}. After a change of shape, build a new optimizer or "
                "delete the parameter's entry in opt.state."
            )
        return copy.copy_(tensor)

    def check_saved(self, value: Any, parameter: Tensor, name: str, may_be_half: bool) -> Tensor:
        """A checkpoint's tensor for the whole parameter. All but a gradient are made dense."""
        label = f"the saved {self.name} of {name}"
        dtype = self.dtype(parameter)
        kind = "floating-point" if dtype.is_floating_point else str(dtype)
        if not isinstance(value, Tensor) or kind != _kind_of(value):
            raise ValueError(f"{label} is damaged: it is no {kind} tensor")
        if value.shape != (shape := self.whole_shape(parameter)):
            raise ValueError(f"{label} has shape {(*value.shape,)}, not {shape}")
        if value.dtype in HALF and not may_be_half:
            raise ValueError(f"{label} was cast to the dtype {value.dtype}, and lost its digits")
        if self is GRADIENT:
            return value
        local = dtensor.local(value := value.to_dense())
        # The sum is much the quicker test, but infinities of both signs fail it too.
        if dtype.is_floating_point and math.isnan(local.sum()) and local.isnan().any():
            raise ValueError(f"{label} is damaged: it holds a NaN")
        return value  # type: ignore[no-any-return]


@dataclass(frozen=True)
class ShapedSpec(StateSpec):
    """What a tensor function keeps. It is never cut: a process holds all of it, or none."""

    shape: tuple[int, ...] = ()

    def fits(self, tensor: Any, weight: Tensor) -> bool:
        wanted = self._shape_for(weight), working_dtype(weight.dtype), weight.device
        return type(tensor) is Tensor and (tensor.shape, tensor.dtype, tensor.device) == wanted

    def whole_shape(self, parameter: Tensor) -> tuple[int, ...]:
        return self._shape_for(parameter)

    def empty(self, weight: Tensor) -> Tensor:
        dtype = working_dtype(weight.dtype)
        return torch.empty(self._shape_for(weight), dtype=dtype, device=weight.device)

    def _shape_for(self, weight: Tensor) -> tuple[int, ...]:
        return self.shape if weight.numel() else (0,)


@dataclass(frozen=True)
class CodeSpec(StateSpec):
    """State in 8 bits."""

    stored_as: torch.dtype = torch.int8

    def dtype(self, weight: Tensor) -> torch.dtype:
        return self.stored_as

    def applies_to(self, weight: Tensor) -> bool:
        return self.name != "master" or weight.dtype in HALF


class ScaleSpec(StateSpec):
    """A number for each block of codes. Where rows are whole blocks, it can be cut as they are."""

    def whole_shape(self, parameter: Tensor) -> tuple[int, ...]:
        if has_whole_blocks(parameter):
            return len(parameter), parameter.shape[1:].numel() // BLOCK
        return (-(-parameter.numel() // BLOCK),)

    def empty(self, weight: Tensor) -> Tensor:
        return dtensor.empty_beside(weight, self.whole_shape(weight), self.dtype(weight))

    def fits(self, tensor: Any, weight: Tensor) -> bool:
        if not isinstance(tensor, Tensor) or not checks.is_addressable(dtensor.local(tensor)):
            return False
        wanted = self.whole_shape(weight), self.dtype(weight), weight.device
        return (tensor.shape, tensor.dtype, tensor.device) == wanted and tensor.is_contiguous()


def has_whole_blocks(parameter: Tensor) -> bool:
    """Whether each of its rows has."""
    return parameter.ndim > 1 and parameter.shape[1:].numel() % BLOCK == 0


def _kind_of(tensor: Tensor) -> str:
    return "floating-point" if tensor.is_floating_point() else str(tensor.dtype)


class _Average(StateSpec):
    def allocate(self, weight: Tensor, master: Tensor | None) -> Tensor:
        return precise_copy(weight, master)


class _Master(StateSpec):
    def applies_to(self, weight: Tensor) -> bool:
        return weight.dtype in HALF

    def allocate(self, weight: Tensor, master: Tensor | None) -> Tensor:
        """Optimizers that share a weight share its master."""
        return master if self.fits(master, weight) else precise_copy(weight, master)  # type: ignore[return-value]


MASTER, AVERAGE = _Master("master"), _Average("average")
EXTRA_BITS = CodeSpec("master")  # which make a master of a half-precision weight
GRADIENT = StateSpec("gradient")  # in a checkpoint from between backward and step


def precise_copy(weight: Tensor, master: Tensor | None) -> Tensor:
    """In float32 or wider. As in the kernels, a master counts where it rounds to its weight."""
    copy = on_huge_pages(new_like(weight)).copy_(weight)
    if master is not None and master.shape == weight.shape and not master.is_floating_point():
        recoding.extend(*map(dtensor.local, (weight, master.to(weight.device), copy)))
    elif master is not None and master.shape == weight.shape:
        master = master.to(copy)
        copy.copy_(torch.where(master.to(weight.dtype) == weight, master, copy))
    return copy
