"""The fast paths of nodes that read rows of a table."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradstep.compat.internals import saved
from gradstep.kernels.element import upcast
from gradstep.privacy.per_example.gradients import Lookup
from gradstep.privacy.per_example.graph import signed
from gradstep.privacy.per_example.row_layout import Ragged
from gradstep.privacy.per_example.site import Maker, Site, layer_kind

GATHERS = "EmbeddingBackward0", "IndexBackward0", "IndexSelectBackward0"
_MEAN, _MAX = 1, 2  # the modes of a bag


@layer_kind(*GATHERS)
def gather(site: Site) -> Maker | None:
    found = rows_read(site.node, site.shape)
    if found is None or site.layout.dim >= found[0].dim():
        return None
    indices, lookup = site.by_example(found[0]).flatten(1), found[1]
    return lambda g: lookup(indices, site.by_example(g))


def rows_read(
    node: Any, shape: tuple[int, ...]
) -> tuple[Tensor, Callable[[Tensor, Tensor], Lookup]] | None:
    """The indices of one of `GATHERS`, and what makes a term of each example's indices and values.

    It is None unless the node reads whole rows, which may be counted over several dimensions.
    """
    kind, leading, padding = type(node).__name__, 1, -1
    if kind == "EmbeddingBackward0":
        indices, padding = saved(node, "indices"), _padding_of(node)
    elif kind == "IndexSelectBackward0":
        if not shape or signed(saved(node, "dim")) % len(shape):
            return None
        indices = saved(node, "index")
    else:
        each = saved(node, "indices")
        if not all(x is not None and x.element_size() > 1 for x in each):
            return None
        indices, leading = 0, len(each)
        for x, size in zip(each, shape, strict=False):
            indices = indices * size + x.long().remainder(size)
    rows, width = math.prod(shape[:leading]), math.prod(shape[leading:])

    def lookup(indices: Tensor, values: Tensor) -> Lookup:
        indices, values = indices.to(values.device), values.reshape(*indices.shape, width)
        if 0 <= padding < rows:
            values = values.masked_fill((indices == padding)[..., None], 0)
        return Lookup(indices, values, rows)

    return indices.contiguous(), lookup


@layer_kind("EmbeddingBagBackward0")
def embedding_bag(site: Site) -> Maker | None:
    if site.index != 0 or site.layout.dim != 0:
        return None
    node, (rows, width), bags = site.node, site.shape, site.output_shape[0]
    indices, mode, padding = saved(node, "indices"), saved(node, "mode"), _padding_of(node)
    if not len(indices):
        return None
    places = torch.arange(len(indices), device=indices.device)
    bag = torch.searchsorted(saved(node, "offsets").long().contiguous(), places, right=True) - 1
    counts = (bag < bags) & (indices != min(padding, rows))
    bag = bag.clamp_(max=bags - 1)
    sizes = places.new_zeros(bags).index_add_(0, bag, counts.long())
    if mode == _MAX:  # each column has a row of its own
        cells = saved(node, "result3").long().clamp(min=0) * width + torch.arange(width).to(places)
        cells, is_empty = site.by_example(cells).flatten(1), sizes[:, None] == 0
        return lambda g: Lookup(cells, site.rows(g.masked_fill(is_empty, 0), 1), rows * width)
    owners = site.layout.owners(site.examples)[bag.cpu()].masked_fill(~counts.cpu(), -1)
    layout, shares = Ragged(0, owners), saved(node, "per_sample_weights")
    if layout.is_lopsided(site.examples, width):
        return None

    def make(g: Tensor) -> Lookup:
        values = (upcast(g) / sizes[:, None].clamp(min=1) if mode == _MEAN else upcast(g))[bag]
        values = values if shares is None else values.mul_(shares.detach()[:, None])
        return Lookup(
            layout.by_example(indices, site.examples),
            layout.by_example(values, site.examples),
            rows,
        )

    return make


def _padding_of(node: Any) -> int:
    if saved(node, "scale_grad_by_freq"):
        raise RuntimeError(
            "the examples mix: scale_grad_by_freq counts tokens over the whole batch"
        )
    return int(saved(node, "padding_idx"))  # -1, for none, comes back unsigned
