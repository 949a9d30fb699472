"""Walks autograd's graph without making a Python object for each node, which is the dear part."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import carray, njit, types

from gradstep.compat.structs import node_layout
from gradstep.kernels.cpu.loops import cached
from gradstep.kernels.cpu.simd import pointer

_HAS_PYTHON, _NO_ROOM = -1, -2


def outliner() -> Callable[[Any], bytes | None] | None:
    """A function from a built-in node to the outline of its graph.

    That is whether the graph holds fp16, and the ids of its leaves. One in which a node runs Python
    has no outline.
    """
    if (layout := node_layout()) is None:
        return None
    kernel, offsets, room = _kernel(), np.array(layout), np.empty(256, np.int64)

    def outline(root: Any) -> bytes | None:
        nonlocal room
        while (count := kernel(id(root), offsets, room)) == _NO_ROOM:
            room = np.empty(4 * len(room), np.int64)
        return None if count == _HAS_PYTHON else room[:count].tobytes()

    return outline


@cache
def _kernel() -> Any:
    return cached(njit, _walk, (types.int64, types.int64[::1], types.int64[::1]))


def _walk(root: int, layout: Any, room: Any) -> int:
    """Writes the outline into `room`, whose size is a power of two, and returns its length."""
    inside, edges, edge_size, metadata, dtype, half, leaf, python, variable, python_object = layout

    def word(address: int) -> Any:
        return carray(pointer(address), 1, np.int64)[0]

    quarter = len(room) // 4
    queue, seen = room[quarter : 2 * quarter], room[2 * quarter :]
    seen[:] = room[0] = 0
    queue[0], queued, visited, length = word(root + inside), 1, 0, 1
    while visited < queued:
        node, visited = queue[visited], visited + 1
        if word(node) == python:
            return _HAS_PYTHON
        room[0] |= carray(pointer(word(node + metadata) + dtype), 1, np.uint16)[0] == half
        if word(node) == leaf:
            room[length], length = word(word(node + variable) + python_object), length + 1
        for edge in range(word(node + edges), word(node + edges + 8), edge_size):
            child = word(edge)
            slot = (child * 0x1E3779B97F4A7C15 >> 32) & (len(seen) - 1)
            while seen[slot] != 0 and seen[slot] != child:
                slot = (slot + 1) & (len(seen) - 1)
            if child != 0 and seen[slot] == 0:
                if queued == quarter - 1:
                    return _NO_ROOM
                seen[slot] = queue[queued] = child
                queued += 1
    return length
