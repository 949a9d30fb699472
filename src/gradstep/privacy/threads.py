"""Runs Python code that releases the GIL on torch's own threads, which are awake already."""

import ctypes
from collections.abc import Callable

from gradstep.kernels.cpu.executor import parallel_for

_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


def share_out(function: Callable[[int, int], None], count: int) -> None:
    """Calls `function(first, end)` on ranges that together make up `range(count)`."""
    if count <= 2:
        return function(0, count)
    done: list[int] = []
    errors: list[BaseException] = []

    def run(first: int, end: int, context: int) -> None:
        try:
            function(first, end)
            done.append(end - first)
        except BaseException as error:
            errors.append(error)

    parallel_for(*map(ctypes.c_int64, (0, count, 1)), _CALLBACK(run), None)
    # ctypes swallows what a callback raises, and a range that was left out would have no noise.
    if sum(done) != count:
        raise errors[0] if errors else KeyboardInterrupt
