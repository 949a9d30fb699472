"""The quickest way to learn that nothing about thousands of tensors has changed.

Asking torch costs several cache misses for each tensor, one after the other. Comparing the words
that describe them with a copy lets the CPU wait for many at once.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numba import carray, types
from torch import Tensor

from gradstep.compat.structs import spans_of
from gradstep.kernels.cpu.loops import compile_kernel
from gradstep.kernels.cpu.simd import pointer

_HOLDING_THE_GIL = ctypes.PYFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)


def snapshot(tensors: Sequence[Tensor]) -> Callable[[], bool]:
    """A function that says True only while these plain tensors are just as they are now.

    It may also say False for a change that does not matter.
    """
    if (spans := spans_of(tensors)) is None:
        return bool
    copy = np.empty(spans[:, 1].sum(), np.int64)
    job = np.array([spans.ctypes.data, len(spans), copy.ctypes.data, len(copy), False])
    compare = partial(_HOLDING_THE_GIL(_kernel().address), ctypes.c_void_p(job.ctypes.data))
    vars(compare)["kept_alive"] = tuple(tensors), spans, copy, job
    compare()
    return compare


@cache
def _kernel() -> Any:
    def compare(context: Any) -> bool:
        """The first call takes the copy."""
        job = carray(context, 5, np.int64)
        spans = carray(pointer(job[0]), (job[1], 2), np.int64)
        copy, has_copy, at = carray(pointer(job[2]), job[3], np.int64), job[4], np.uint64(0)
        for k in range(len(spans)):
            difference = 0
            for word in carray(pointer(spans[k, 0]), spans[k, 1], np.int64):
                if not has_copy:
                    copy[at] = word
                difference |= copy[at] ^ word
                at += np.uint64(1)
            if difference:  # then later spans may have been freed
                return False
        job[4] = True
        return True

    return compile_kernel(compare, types.boolean(types.voidptr))
