"""The fast paths: one function for each kind of autograd node at which weights meet examples.

A function is asked about one input of its node, before the backward pass frees what the node saved.
It returns None if it cannot serve that input. Otherwise it returns a function that takes the
gradient of the node's output to each example's gradient of that input.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradstep.compat.internals import has_saved, saved
from gradstep.kernels.element import upcast
from gradstep.privacy.per_example.convolution import Geometry, Patches
from gradstep.privacy.per_example.gradients import ExampleGradients, Lookup, Outer
from gradstep.privacy.per_example.row_layout import Layout

Maker = Callable[[Tensor], ExampleGradients | Tensor]


@dataclass(frozen=True)
class Site:
    """One use of a weight."""

    node: Any
    index: int  # of the node's input that is the weight
    shape: tuple[int, ...]  # of that input
    output_shape: tuple[int, ...]
    layout: Layout
    examples: int

    def by_example(self, x: Tensor) -> Tensor:
        """Puts a dimension of examples before those of a tensor that is laid out as the output."""
        dim, outer, inner = self.layout
        if dim == 0 and outer == 1:  # the usual layout, in one call for three
            return x.view(self.examples, inner, *x.shape[1:])
        parts: Tensor = x.unflatten(dim, (outer, self.examples, inner)).movedim(dim + 1, 0)
        return parts.flatten(dim + 1, dim + 2)

    def rows(self, x: Tensor, features: int) -> Tensor:
        """Examples x rows x features."""
        return self.by_example(x).reshape(self.examples, -1, features)

    def summed(self, x: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
        """Each example's sum over the dimensions along which a weight of `shape` is broadcast."""
        shape = self.shape if shape is None else shape
        padded = (1,) * (x.dim() - len(shape)) + shape
        sums = self.by_example(upcast(x)).sum_to_size(self.examples, *padded)
        return sums.reshape(self.examples, *self.shape)

    @property
    def is_broadcast(self) -> bool:
        """Whether the weight is the same all along the dimension of the examples."""
        from_end = len(self.output_shape) - self.layout.dim
        return from_end > len(self.shape) or self.shape[-from_end] == 1


Kind = Callable[[Site], Maker | None]
KINDS: dict[str, Kind] = {}


def layer_kind(*node_names: str) -> Callable[[Kind], Kind]:
    """Registers a fast path for the autograd nodes whose classes have these names."""

    def register(function: Kind) -> Kind:
        KINDS.update(dict.fromkeys(node_names, function))
        return function

    return register


@layer_kind("MmBackward0", "AddmmBackward0")
def linear(site: Site) -> Maker | None:
    """Also Hugging Face's Conv1D, attention's projections and the cells of recurrent layers."""
    node, has_bias = site.node, has_saved(site.node, "beta")
    if site.layout.dim != 0 or (has_bias and (saved(node, "alpha"), saved(node, "beta")) != (1, 1)):
        return None
    if has_bias and site.index == 0:
        return site.summed if site.is_broadcast else None
    if site.index != 1 + has_bias:
        return None
    x = (saved(node, "mat1") if has_bias else saved(node, "self")).detach().to_dense()
    return lambda g: Outer(site.rows(x, site.shape[0]), site.rows(g, site.shape[1]))


@layer_kind("ConvolutionBackward0")
def convolution(site: Site) -> Maker | None:
    node, sides = site.node, len(site.output_shape) - 2
    if site.layout.dim != 0 or site.index == 0:
        return None
    if site.index == 2:
        return lambda g: site.summed(g, site.shape + (1,) * sides)
    settings = saved(node, "stride"), saved(node, "padding"), saved(node, "dilation")
    stride, padding, dilation = (tuple(x) * (sides // len(x)) for x in settings)
    geometry = Geometry(stride, padding, dilation, saved(node, "groups"))
    x = saved(node, "input").detach()
    if not saved(node, "transposed"):
        return lambda g: Patches(site.by_example(x), site.by_example(g), site.shape, geometry)
    # A transposed convolution is the backward pass of one that takes its output to its input.
    if any(
        extra >= step for extra, step in zip(saved(node, "output_padding"), stride, strict=False)
    ):
        return None
    return lambda g: Patches(site.by_example(g), site.by_example(x), site.shape, geometry)


@layer_kind("EmbeddingBackward0")
def embedding(site: Site) -> Maker | None:
    if site.layout.dim >= len(site.output_shape) - 1:
        return None
    lookup = lookup_of(site.node, site.shape)
    indices = site.by_example(saved(site.node, "indices")).flatten(1)
    return lambda g: lookup(indices, site.rows(g, site.shape[1]))


def lookup_of(node: Any, shape: tuple[int, ...]) -> Callable[[Tensor, Tensor], Lookup]:
    if saved(node, "scale_grad_by_freq"):
        raise RuntimeError(
            "the examples mix: scale_grad_by_freq counts tokens over the whole batch"
        )
    padding = saved(node, "padding_idx")  # -1, for none, comes back unsigned

    def lookup(indices: Tensor, values: Tensor) -> Lookup:
        if 0 <= padding < shape[0]:
            values = values.masked_fill((indices == padding)[..., None], 0)
        return Lookup(indices, values, shape[0])

    return lookup


@layer_kind("NativeLayerNormBackward0", "FusedRmsNormBackward0")
def layer_norm(site: Site) -> Maker | None:
    if site.index == 0 or not site.is_broadcast:
        return None
    if site.index == 2:
        return site.summed
    node, x = site.node, saved(site.node, "input").detach()
    is_centred = has_saved(node, "result2")
    mean, rstd = (
        (saved(node, "result1"), saved(node, "result2"))
        if is_centred
        else (None, saved(node, "result1"))
    )
    return lambda g: site.summed(_normalised(x, mean, rstd).mul_(g))


@layer_kind("NativeGroupNormBackward0")
def group_norm(site: Site) -> Maker | None:
    if site.index == 0 or site.layout.dim != 0:
        return None
    node, channels = site.node, site.shape + (1,) * (len(site.output_shape) - 2)
    if site.index == 2:
        return lambda g: site.summed(g, channels)
    x, mean, rstd = saved(node, "input").detach(), saved(node, "result1"), saved(node, "result2")
    return lambda g: site.summed(_normalised(x, mean, rstd).mul_(g), channels)


@layer_kind("NativeBatchNormBackward0", "CudnnBatchNormBackward0", "MiopenBatchNormBackward0")
def frozen_batch_norm(site: Site) -> Maker | None:
    """In eval mode, where it normalises by constants."""
    node = site.node
    if saved(node, "training") or site.index == 0 or site.layout.dim != 0:
        return None
    channels = site.shape + (1,) * (len(site.output_shape) - 2)
    if site.index == 2:
        return lambda g: site.summed(g, channels)
    x, mean = saved(node, "input").detach(), upcast(saved(node, "running_mean")).view(channels)
    eps = saved(node, "eps") if has_saved(node, "eps") else saved(node, "epsilon")
    rstd = (upcast(saved(node, "running_var")) + eps).rsqrt().view(channels)
    return lambda g: site.summed((x - mean).mul_(rstd).mul_(g), channels)


def _normalised(x: Tensor, mean: Tensor | None, rstd: Tensor) -> Tensor:
    rows, rstd = upcast(x).reshape(rstd.numel(), -1), rstd.reshape(-1, 1)
    return (rows * rstd if mean is None else (rows - mean.reshape(-1, 1)).mul_(rstd)).view(x.shape)


@layer_kind("AddBackward0", "SubBackward0", "ExpandBackward0")
def shift(site: Site) -> Maker | None:
    """Biases, tables of positions, class tokens, and a regulariser added to every loss."""
    sign = -1 if type(site.node).__name__ == "SubBackward0" else 1
    gain = sign * saved(site.node, "alpha") if site.index == 1 else 1
    if not site.is_broadcast:
        return None
    return site.summed if gain == 1 else lambda g: gain * site.summed(g)


@layer_kind("MulBackward0")
def gain(site: Site) -> Maker | None:
    """RMS norm wherever it is not fused, layer scales and gates."""
    if not site.is_broadcast:
        return None
    other = (saved(site.node, "self") if site.index == 1 else saved(site.node, "other")).detach()
    return lambda g: site.summed(upcast(g) * other)


@layer_kind("RepeatBackward0")
def repeat(site: Site) -> Maker | None:
    """Instance norm's weights, and class tokens."""
    first, *others = saved(site.node, "repeats")
    whole_copies = site.layout.inner % (site.output_shape[0] // first) == 0
    if site.layout.dim != 0 or set(others) - {1} or not whole_copies:
        return None
    return lambda g: site.rows(upcast(g), math.prod(site.shape)).sum(1).view(-1, *site.shape)
