"""What must hold for a tensor before its address goes to a kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradstep.compat.internals import TensorGuards, is_wrapper_subclass, is_zero_tensor


def is_addressable(tensor: Tensor) -> bool:
    """Whether `numel` values in a row, starting at `data_ptr`, are exactly the tensor's values."""
    if not _is_plain(tensor) or tensor.is_neg() or _overruns(tensor):
        return False
    if not tensor.is_contiguous():
        expected = 1
        for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            if size > 1 and stride != expected:
                return False
            expected *= size
    return tensor.data_ptr() % tensor.element_size() == 0


def lost_storage(tensor: Tensor) -> bool:
    """Whether the storage was shrunk or freed under the tensor, as offloading code does."""
    return _is_plain(tensor) and _overruns(tensor)


def span(tensor: Tensor) -> int:
    """The elements of storage from the tensor's first to its last, gaps included."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))


def _overruns(tensor: Tensor) -> bool:
    end = (int(tensor.storage_offset()) + span(tensor)) * tensor.element_size()
    return end > tensor.untyped_storage().nbytes() and tensor.numel() > 0


def lines_up(tensor: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether the same offset means the same element in `tensor` and in `weight`."""
    return is_addressable(tensor) and is_shaped_like(tensor, weight, dtype)


def is_shaped_like(tensor: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    return (
        tensor.dtype is dtype
        and tensor.device == weight.device
        and tensor.shape == weight.shape
        and (tensor.stride() == weight.stride() or _strides(tensor) == _strides(weight))
    )


def sharing_memory(tensors: Sequence[Tensor]) -> set[int]:
    """The ids of those addressable tensors that overlap another."""
    shared: set[int] = set()
    reach, furthest = 0, 0
    for start, size, identity in sorted((t.data_ptr(), t.nbytes, id(t)) for t in tensors):
        if size and start < reach:
            shared |= {identity, furthest}
        if start + size > reach:
            reach, furthest = start + size, identity
    return shared


def guard(tensors: Sequence[Tensor]) -> Any:
    """Its `check(*others)` tells whether others match in type, dtype, device, size and strides.

    This is the test that `torch.compile` applies to its inputs: all of the above, lazy negation
    and the layout, in a fifth of the time that reading those attributes takes in Python.
    """
    sizes: Any = [list(tensor.shape) for tensor in tensors]
    strides: Any = list(map(_strides, tensors))
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)


class TensorGuard:
    """Tells whether tensors still have their dtype, device, size, strides and address."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = list(filter(_is_plain, tensors))
        self._guard = guard(self._tensors)
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def holds(self) -> bool:
        tensors = self._tensors
        return self._guard.check(*tensors) and [*map(Tensor.data_ptr, tensors)] == self._addresses


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (
        is_wrapper_subclass(tensor) or tensor.is_meta or is_zero_tensor(tensor)
    )


def _strides(tensor: Tensor) -> list[int | None]:
    """The strides that matter: one along a single element is arbitrary."""
    sizes = tensor.shape
    if 1 not in sizes and 0 not in sizes:
        return [*tensor.stride()]
    return [stride if sizes[i] > 1 else None for i, stride in enumerate(tensor.stride())]
