"""The fast paths: one function for each kind of autograd node at which weights meet examples.

Those that read rows of a table are in `lookups`.
"""

import math
from itertools import pairwise

from torch import Tensor

from gradstep.compat.internals import find, has_saved, saved
from gradstep.kernels.element import upcast
from gradstep.privacy.per_example.composite import Stack
from gradstep.privacy.per_example.convolution import Geometry, Patches
from gradstep.privacy.per_example.gradients import Outer
from gradstep.privacy.per_example.row_layout import Layout, Ragged
from gradstep.privacy.per_example.site import ALL_OUTPUTS, Maker, Site, layer_kind

_LSTM_BACKWARD = find(".ops:aten._thnn_fused_lstm_cell_backward_impl")
_GRU_BACKWARD = find(".ops:aten._thnn_fused_gru_cell_backward")


@layer_kind("MmBackward0", "AddmmBackward0")
def linear(site: Site) -> Maker | None:
    """Also Hugging Face's Conv1D, attention's projections and the cells of recurrent layers."""
    node, has_bias = site.node, has_saved(site.node, "beta")
    if has_bias and (saved(node, "alpha"), saved(node, "beta")) != (1, 1):
        return None
    if has_bias and site.index == 0:
        return site.summed if site.is_broadcast else None
    rows, columns = site.shape
    if (site.index - has_bias, site.layout.dim) == (0, 1):  # the weight is on the left
        y = saved(node, "mat2").detach().to_dense()
        return lambda g: Outer(site.by_example(g).mT, site.by_example(y).mT)
    if (site.index - has_bias, site.layout.dim) != (1, 0):
        return None
    x = (saved(node, "mat1") if has_bias else saved(node, "self")).detach().to_dense()
    return lambda g: Outer(site.rows(x, rows), site.rows(g, columns))


@layer_kind("BmmBackward0")
def batched_linear(site: Site) -> Maker | None:
    """What `einsum` runs, with a matrix for each head or expert."""
    if (site.index, site.layout.dim) != (1, 1):
        return None
    x = saved(site.node, "self").detach()
    return lambda g: Stack(
        dict(enumerate(map(Outer, site.by_example(x).unbind(1), site.by_example(g).unbind(1)))),
        site.shape,
    )


@layer_kind("GroupedMmBackward0")
def experts(site: Site) -> Maker | None:
    """Each matrix takes its own run of rows."""
    if (site.index, site.layout.dim, len(site.shape), len(site.output_shape)) != (1, 0, 3, 2):
        return None
    x, owners = saved(site.node, "self").detach(), site.layout.owners(site.examples)
    bounds = pairwise([0, *saved(site.node, "offs").tolist()])
    runs = {expert: slice(*ends) for expert, ends in enumerate(bounds) if ends[0] < ends[1]}

    def of_run(g: Tensor, run: slice) -> Outer:
        layout = Ragged(0, owners[run])
        return Outer(*(layout.by_example(each[run], site.examples) for each in (x, g)))

    return (
        (lambda g: Stack({i: of_run(g, run) for i, run in runs.items()}, site.shape))
        if runs
        else None
    )


@layer_kind("ThnnFusedLstmCellBackward0")
def lstm_cell(site: Site) -> Maker | None:
    """On an accelerator, a recurrent cell adds its biases itself."""
    if site.index < 3 or site.layout.dim != 0:
        return None
    kept = [saved(site.node, name).detach() for name in ("cx", "result1", "result2")]
    return lambda h, c, *_: site.summed(_LSTM_BACKWARD(h, c, *kept, False)[0])


ALL_OUTPUTS.add(lstm_cell)


@layer_kind("ThnnFusedGruCellBackward0")
def gru_cell(site: Site) -> Maker | None:
    if site.index < 3 or site.layout.dim != 0:
        return None
    workspace = saved(site.node, "result1").detach()
    return lambda g: site.summed(_GRU_BACKWARD(g, workspace, False)[site.index - 3])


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
    other = saved(site.node, "self") if site.index == 1 else saved(site.node, "other")
    return lambda g: site.summed(upcast(g) * other)


@layer_kind("WhereBackward0")
def masked(site: Site) -> Maker | None:
    """An attention bias under a mask of padding, and the tokens that stand for masked ones."""
    if not site.is_broadcast:
        return None
    condition = saved(site.node, "condition")
    return lambda g: site.summed(g.masked_fill(condition if site.index else ~condition, 0))


@layer_kind("RepeatBackward0")
def repeat(site: Site) -> Maker | None:
    """Instance norm's weights, and class tokens."""
    first, *others = saved(site.node, "repeats")
    if not isinstance(site.layout, Layout):
        return None
    whole_copies = site.layout.inner % (site.output_shape[0] // first) == 0
    if site.layout.dim != 0 or set(others) - {1} or not whole_copies:
        return None
    return lambda g: site.rows(upcast(g), math.prod(site.shape)).sum(1).view(-1, *site.shape)
