"""Fresh memory costs a fault for each page, which is most of a first step and of a load."""

import ctypes
import mmap
import sys

from torch import Tensor

_LEAST = 4 * 2**20  # bytes, as NumPy has it


def on_huge_pages(empty: Tensor) -> Tensor:
    """Advises Linux to give large pages to a tensor that has yet to be written."""
    if (
        sys.platform == "linux"
        and type(empty) is Tensor
        and empty.is_cpu
        and empty.nbytes >= _LEAST
    ):
        start = -(-empty.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        span = ctypes.c_void_p(start), ctypes.c_size_t(empty.nbytes - mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(*span, mmap.MADV_HUGEPAGE)
    return empty
