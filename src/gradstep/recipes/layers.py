"""torch's linear and convolution layers, made usable in half precision on any CPU.

On a CPU without instructions for a half type, torch runs these layers through a fallback that is
tens of times slower than fp32. So on a CPU the layers below widen their operands, multiply and sum
in fp32, and round the result, which is what half-precision hardware does too. Weights, activations
and gradients stay in the half type, so they underflow and overflow as they would on a GPU.

On other devices these are torch's layers, with the same parameters.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Shape = tuple[int, int, int]  # channels, height, width


def halvings(shape: Shape) -> int:
    """How often a model halves an image: twice up to 32x32, and beyond that down to 8x8."""
    return max(2, math.ceil(math.log2(max(shape[1:]) / 8)))


def smallest_grid(shape: Shape) -> tuple[int, int]:
    """The height and width that are left after those halvings."""
    stride = 2 ** halvings(shape)
    return math.ceil(shape[1] / stride), math.ceil(shape[2] / stride)


def padding(shape: Shape) -> nn.ZeroPad2d:
    """Pads the right and the bottom, so that each halving comes out even."""
    stride = 2 ** halvings(shape)
    return nn.ZeroPad2d((0, -shape[2] % stride, 0, -shape[1] % stride))


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _product(F.linear, input, self.weight, self.bias)


class Conv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return _product(self._conv_forward, input, self.weight, self.bias)


class Halve(Conv2d):
    """A 4x4 convolution that halves the height and width."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool = True) -> None:
        super().__init__(in_channels, out_channels, 4, stride=2, padding=1, bias=bias)


class Double(nn.ConvTranspose2d):
    """A 4x4 transposed convolution that doubles the height and width."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool = True) -> None:
        super().__init__(in_channels, out_channels, 4, stride=2, padding=1, bias=bias)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if output_size is not None:
            raise ValueError("output_size cannot be chosen: it is twice the input's size")
        return _product(
            F.conv_transpose2d, input, self.weight, self.bias, self.stride, self.padding
        )


def _product(
    op: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    if x.is_cpu and _widens(weight.dtype):
        wide_bias = None if bias is None else bias.float()
        return op(x.float(), weight.float(), wide_bias, *options).to(weight.dtype)
    return op(x, weight, bias, *options)


@functools.cache
def _widens(dtype: torch.dtype) -> bool:
    """Only bf16 under AVX-512 is known to be fast in both passes. Widening is never very slow."""
    if dtype == torch.bfloat16:
        avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
        return not (avx512 and torch.backends.mkldnn.is_available())
    return dtype == torch.float16
