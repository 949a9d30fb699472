"""Where in memory torch keeps what describes a tensor: its dtype, sizes, strides and address.

No offset is written down here. They are found by looking for the values of a sample tensor, and if
one is not where it should be, the caller does without.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gradstep.compat.internals import find, storage_id

Span = tuple[int, int]  # an address or an offset, and a number of 64-bit words

_WORD = 8
_INLINE_DIMENSIONS = 5  # torch keeps the sizes of a tensor with more in another place
_dispatch_keys = find("._C:_dispatch_keys")


def spans_of(tensors: Sequence[Any]) -> NDArray[np.int64] | None:
    """The memory that describes these plain tensors, with a row for each span.

    While it stays the same, so do they. A span may be read as long as the tensors live, and all
    earlier spans are unchanged.
    """
    if (offsets := _offsets()) is None or any(t.ndim > _INLINE_DIMENSIONS for t in tensors):
        return None
    bases = [*map(id, tensors), *(t._cdata for t in tensors), *map(storage_id, tensors)]
    spans = np.repeat(np.array(offsets, np.int64), len(tensors), axis=0)
    spans[:, 0] += np.array(bases, np.int64)
    return spans


@cache
def _offsets() -> tuple[Span, Span, Span] | None:
    """In the Python object, in its `TensorImpl`, and in that one's `StorageImpl`."""
    whole = torch.empty(70_001, dtype=torch.uint8, device="cpu")
    sizes, strides, start = (2, 3, 4, 6, 7), (9001, 2003, 401, 53, 8), 13
    sample: Any = whole.as_strided(sizes, strides, start)
    try:
        # The dtype and the device stand between the number of elements and the dispatch keys.
        fields = *sizes, *strides, start, sample.numel(), _dispatch_keys(sample).raw_repr()
        return (
            _covering(id(sample), (id(type(sample)), sample._cdata), 4),
            _covering(sample._cdata, (storage_id(sample), *fields), 24),
            _covering(storage_id(sample), (whole.data_ptr(), whole.nbytes), 8),
        )
    except (AttributeError, RuntimeError, ValueError):
        return None


def _covering(address: int, values: Sequence[int], most: int) -> Span:
    """The words from the first of these values to the last. It reads no further than that."""
    places: list[int] = []
    for i in range(most):
        if ctypes.c_uint64.from_address(address + i * _WORD).value == values[len(places)]:
            places.append(i)
            if len(places) == len(values):
                return places[0] * _WORD, i + 1 - places[0]
    raise ValueError("torch has changed how it lays out a tensor")
