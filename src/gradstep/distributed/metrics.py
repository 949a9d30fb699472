"""Sums and means of statistics over ranks."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gradstep.compat.wrappers import has_process_group
from gradstep.distributed.ranks import Ranks, as_message, digest
from gradstep.kernels.element import working_dtype
from gradstep.ranges import NOT_NEGATIVE

Statistics = TypeVar("Statistics", bound=Tensor | float | Mapping[Any, Tensor | float])


def all_sum(x: Statistics, group: dist.ProcessGroup | None = None) -> Statistics:
    """The sum over all ranks of a tensor, a number, or each value of a dict of them.

    It takes one collective, adds in float64 and has no gradient. With no process group, this
    process is the only rank.
    """
    return _reduce(x, None, group)  # type: ignore[no-any-return]


def all_mean(
    x: Statistics, weight: float = 1, group: dist.ProcessGroup | None = None
) -> Statistics:
    """As `all_sum`, for sum(weight * x) / sum(weight). Weight 0 adds nothing, not even a NaN."""
    return _reduce(x, NOT_NEGATIVE.check("weight", weight), group)  # type: ignore[no-any-return]


@torch.no_grad()
def _reduce(x: Any, weight: float | None, group: dist.ProcessGroup | None) -> Any:
    if not isinstance(x, Mapping):
        return _reduce({"the value": x}, weight, group)["the value"]
    tensors = {key: _as_tensor(key, x[key]) for key in sorted(x, key=str)}
    signature = digest([(str(key), tensor.numel()) for key, tensor in tensors.items()])
    head = as_message([signature, weight or 0])
    # Not on the values' device: one rank may pass a GPU's loss, and an idle one a plain zero.
    flat = torch.cat([t.to("cpu", torch.float64).reshape(-1) for t in (head, *tensors.values())])
    if weight is not None:
        flat[2:] = flat[2:] * weight if weight else 0
    if has_process_group():
        ranks = Ranks(group)
        dist.all_reduce(flat := ranks.sendable(flat), group=group)
        if flat[0] != signature * ranks.size:
            raise ValueError("the ranks passed statistics with different keys or sizes")
    values = flat[2:] if weight is None else flat[2:] / flat[1]
    parts = dict(zip(tensors, values.split([t.numel() for t in tensors.values()]), strict=True))
    return {key: _like(value, parts[key], is_sum=weight is None) for key, value in x.items()}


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
    return flat.view(given.shape).to(given.device, dtype)
