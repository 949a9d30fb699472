"""The general path's short cut: each example is replayed through one node, not the whole graph.

Only an example's own loss reaches its rows of the node's output. So the node, given those rows of
the output's gradient and zeros in the others, returns that example's gradient of the weight. That
takes time as the square of the batch, so two linear ways are tried first. Either is taken only if
the examples' gradients, under uneven weights, add up to what the node returns for those weights.
"""

import math
import re
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from gradstep.compat.compile import is_compiled_region
from gradstep.compat.internals import outputs_of, saved, saved_records
from gradstep.kernels.element import upcast
from gradstep.privacy.per_example.gradients import Dense, ExampleGradients, norms_of
from gradstep.privacy.per_example.site import Site

_ROOM = 2**26  # elements, for the example gradients that are kept, of all uses together
_HARMLESS = bool, float, str, torch.dtype, torch.device, type(None)
_SIZE = re.compile("_saved_(.*size.*|.*numel.*|N|max_[qk])")


def can_replay(node: Any) -> bool:
    if isinstance(node, BackwardCFunction) and (
        is_compiled_region(node) or len(outputs_of(node)) > 1
    ):
        return False
    # Under checkpointing, each call would compute its whole block again.
    hooks = (record.unpack_hook for _, record in saved_records(node))
    return all(hook is None or isinstance(hook, _Swap) for hook in hooks)


class NodeReplay:
    """For one batch. Call it after the backward pass, in which a node leaves out its weight."""

    def __init__(self) -> None:
        self._room = _ROOM

    def term(self, site: Site, gradient: Tensor) -> tuple[ExampleGradients, bool] | None:
        """Also says if that took a call for each example. None if it needs the whole graph."""
        if gradient.layout is not torch.strided:
            return None
        weights = (
            torch.arange(site.examples, device="cpu").mul(2.4).cos().add(1.5).to(gradient.dtype)
        )
        along = weights[site.layout.owners(site.examples)].to(gradient.device)
        along = along.view(-1, *[1] * (gradient.dim() - site.layout.dim - 1))
        # Zero times one example's NaN spoils the others, here or further on. `Replay` handles that.
        if (mixed := _run(site, gradient * along)) is None or not _is_finite(gradient, mixed):
            return None
        agrees = partial(_agrees, upcast(weights).to(mixed.device), mixed.sum_to_size(site.shape))
        tolerance = max(1e-4, 4 * torch.finfo(gradient.dtype).eps)
        # A node that broadcasts its weight leaves the sum over the rows to autograd's engine.
        if site.is_broadcast and mixed.shape == gradient.shape:
            unsummed = _run(site, gradient)
            if unsummed is not None and agrees(term := Dense(site.summed(unsummed)), tolerance):
                return term, False
        size = site.examples * math.prod(site.shape)
        fits = size <= self._room
        self._room -= size * fits
        if sliced := _sliced(site, gradient):
            with suppress(Exception):  # its formula holds the size of the batch
                found = Dense(sliced.examples(0, site.examples)) if fits else sliced
                if agrees(found, tolerance):
                    return found, True
        values = _masked(site, gradient) if fits else None
        return None if values is None else (Dense(values), True)


def _run(site: Site, gradient: Tensor) -> Tensor | None:
    """The node's gradient for its weight, which may still be broadcast."""
    node, index = site.node, site.index
    if isinstance(node, BackwardCFunction):
        results = node.apply(gradient.clone())  # some kernels write over it
        # It returns one for each argument, but has an edge only for each tensor.
        earlier = sum(edge is not None for edge, _ in node.next_functions[:index])
        index = [i for i, is_needed in enumerate(node.needs_input_grad) if is_needed][earlier]
    else:
        results = node(gradient, *[None] * (len(outputs_of(node)) - 1))
    result = results[index] if isinstance(results, tuple) else results
    return None if result is None else upcast(result.to_dense())


def _is_finite(*tensors: Tensor) -> bool:
    return all(x.sum().isfinite() or x.isfinite().all() for x in tensors)


def _agrees(weights: Tensor, expected: Tensor, term: ExampleGradients, tolerance: float) -> bool:
    difference, squares = -expected.reshape(-1), expected.square().sum()
    for start, stop in [(0, term.count)] if isinstance(term, Dense) else term.chunks():
        values = term.examples(start, stop).reshape(stop - start, -1).to(difference.dtype)
        difference.addmv_(values.T, weights[start:stop].to(values.dtype))
        squares += norms_of(values).square().sum()
    return bool(squares.isfinite() & (difference.square().sum() <= tolerance**2 * squares))


class _Swap:
    """An unpack hook, through which a node reads what it saved, or a stand-in for that."""

    stand_in: Tensor | None = None

    def __call__(self, original: Tensor) -> Tensor:
        return original if self.stand_in is None else self.stand_in


class _Sliced(ExampleGradients):
    """Runs the node on one example's rows of the gradient, and of all that it saved."""

    def __init__(self, site: Site, gradient: Tensor, cut: dict[_Swap, Tensor]) -> None:
        self._site, self._gradient = site, site.by_example(gradient)
        self._cut = {swap: site.by_example(x) for swap, x in cut.items()}
        self.count, self.shape, self.device = site.examples, site.shape, gradient.device
        self.footprint = self._gradient[0].numel()

    def examples(self, start: int, stop: int) -> Tensor:
        values = None
        try:
            for i in range(start, stop):
                for swap, x in self._cut.items():
                    swap.stand_in = x[i].contiguous()
                result = _run(self._site, self._gradient[i].contiguous())
                if result is None:
                    raise ValueError("the node returned no gradient for its weight")
                values = result.new_empty(stop - start, *self.shape) if values is None else values
                values[i - start] = result.sum_to_size(self.shape)
        finally:
            for swap in self._cut:
                swap.stand_in = None
        assert values is not None
        return values


def _sliced(site: Site, gradient: Tensor) -> _Sliced | None:
    """None if the node keeps anything by which a kernel might read beyond the slices."""
    node, dim = site.node, site.layout.dim
    shared = slice(dim, dim + 1)  # the sizes by which a saved tensor is known to hold examples
    if is_custom := isinstance(node, BackwardCFunction):  # whose kernels may check no shapes
        shared = slice(max(gradient.dim() - 1, dim + 1))
        if not all(isinstance(x, _HARMLESS) for x in vars(node).values()):
            return None
    elif any(saved(node, name) != site.shape for name in _sizes_of(node.__class__)):
        return None
    weight, cut = node.next_functions[site.index][0], []
    for _, record in saved_records(node):
        x = record.data
        if x is None or isinstance(x, nn.Parameter) or x.grad_fn is weight or not x.dim():
            continue
        if x.layout is torch.strided and x.shape[shared] == gradient.shape[shared]:
            cut.append(record)
        elif is_custom or not x.is_floating_point():
            return None
    for record in cut:
        if record.unpack_hook is None:
            record.register_hooks(Tensor.detach, _Swap())
    return _Sliced(site, gradient, {record.unpack_hook: record.data.detach() for record in cut})


@cache
def _sizes_of(kind: type) -> list[str]:
    return [found[1] for found in map(_SIZE.fullmatch, dir(kind)) if found]


def _masked(site: Site, gradient: Tensor) -> Tensor | None:
    dim, given = site.layout.dim, torch.zeros_like(gradient, memory_format=torch.contiguous_format)
    if (of_nobody := _run(site, given)) is None or of_nobody.count_nonzero():
        return None
    values, owners = (
        of_nobody.new_empty(site.examples, *site.shape),
        site.layout.owners(site.examples),
    )
    for example in range(site.examples):
        rows = (owners == example).nonzero()[:, 0].to(gradient.device)
        given.zero_().index_copy_(dim, rows, gradient.index_select(dim, rows))
        if (result := _run(site, given)) is None:
            return None
        values[example] = result.sum_to_size(site.shape)
    return values
