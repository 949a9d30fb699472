"""Matrix products whose result is known to be symmetric, at little more than half the work."""

import torch
from torch import Tensor

_BAND = 128  # rows. With fewer, a product is too small to run at full speed.


def symmetric_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for stacks of matrices. It computes bands of the upper half, and mirrors them."""
    size = a.shape[1]
    if size < 2 * _BAND or not a.is_cpu:  # a GPU would lose more in launches than it gains
        return a @ b
    result, band = a.new_empty(len(a), size, size), 16 * -(-size // min(8, size // _BAND) // 16)
    for start in range(0, size, band):
        stop = start + band
        upper = result[:, start:stop, start:] = torch.bmm(a[:, start:stop], b[:, :, start:])
        result[:, stop:, start:stop] = upper[:, :, band:].mT
    return result
