"""Sums and means of statistics over ranks."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gradstep.compat.wrappers import has_process_group
from gradstep.distributed.header import ROOM, Header, agree, telling
from gradstep.distributed.ranks import Ranks, as_message, digest
from gradstep.kernels.element import working_dtype
from gradstep.ranges import NOT_NEGATIVE

Statistics = TypeVar("Statistics", bound=Tensor | float | Mapping[Any, Tensor | float])


def all_sum(x: Statistics, group: dist.ProcessGroup | None = None) -> Statistics:
    """The sum over all ranks of a tensor, a number, or each value of a dict of them.

    It adds in float64 and has no gradient. Up to 12 numbers take one collective, and more take two.
    With no process group, this process is the only rank.
    """
    return _reduce(x, 1, group, is_sum=True)  # type: ignore[no-any-return]


def all_mean(
    x: Statistics, weight: float = 1, group: dist.ProcessGroup | None = None
) -> Statistics:
    """As `all_sum`, for sum(weight * x) / sum(weight). Weight 0 adds nothing, not even a NaN."""
    return _reduce(x, weight, group, is_sum=False)  # type: ignore[no-any-return]


@torch.no_grad()
def _reduce(x: Any, weight: float, group: dist.ProcessGroup | None, is_sum: bool) -> Any:
    if not isinstance(x, Mapping):
        return _reduce({"the value": x}, weight, group, is_sum)["the value"]
    ranks = Ranks(group) if has_process_group() else None
    with telling(ranks):
        weight = NOT_NEGATIVE.check("weight", weight)
        tensors = {key: _as_tensor(key, x[key]) for key in sorted(x, key=str)}
        # Not on the values' device: one rank may pass a GPU's loss, and an idle one a plain zero.
        # And MPS has no float64.
        pieces = [t.cpu().double().reshape(-1) for t in tensors.values()]
        flat = torch.cat([as_message([]), *pieces])
        flat = flat * weight if weight else flat.zero_()
    sizes = [tensor.numel() for tensor in tensors.values()]
    if ranks is not None:
        call = digest("all_sum" if is_sum else "all_mean")
        header = Header(call, travelling=digest((list(map(str, tensors)), sizes)), examples=weight)
        flat, weight = _sum_over(ranks, header, flat)
    parts = dict(zip(tensors, (flat if is_sum else flat / weight).split(sizes), strict=True))
    return {key: _like(value, parts[key], is_sum) for key, value in x.items()}


def _sum_over(ranks: Ranks, header: Header, flat: Tensor) -> tuple[Tensor, float]:
    """The sums of the values and of the weights."""
    fits = len(flat) <= ROOM
    headers = agree(ranks, header._replace(values=flat.tolist()) if fits else header)
    if any(each.travelling != header.travelling for each in headers):
        raise ValueError("the ranks passed statistics with different keys or sizes")
    if fits:
        flat = torch.stack([as_message(each.values[: len(flat)]) for each in headers]).sum(0)
    else:
        dist.all_reduce(flat := ranks.sendable(flat), group=ranks.group)
        flat = flat.cpu()
    return flat, sum(each.examples for each in headers)


def _as_tensor(key: object, value: object) -> Tensor:
    if isinstance(value, Real):
        return as_message([float(value)])
    if not isinstance(value, Tensor) or value.is_complex():
        raise TypeError(f"{key} must be a real number or tensor, not {value!r}")
    return value


def _like(given: Tensor | float, flat: Tensor, is_sum: bool) -> Tensor | float:
    if not isinstance(given, Tensor):
        return int(flat) if is_sum and isinstance(given, int) else float(flat)
    whole_numbers = torch.int64 if is_sum else torch.get_default_dtype()
    dtype = working_dtype(given.dtype) if given.is_floating_point() else whole_numbers
    return flat.view(given.shape).to(dtype).to(given.device)
