"""Walks autograd's graph without making a Python object for each node, which is the dear part."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import carray, njit, types
from torch.autograd.function import BackwardCFunction

from gradstep.compat.structs import node_layout
from gradstep.kernels.cpu.loops import cached
from gradstep.kernels.cpu.simd import pointer

_NO_ROOM = -1

# Whether a graph holds fp16 and the ids of its leaves, as bytes, and its nodes that run Python.
Outline = tuple[bytes, list[Any]]


def outliner() -> Callable[[Any], Outline] | None:
    """A function from a node to the outline of its graph."""
    if (layout := node_layout()) is None:
        return None
    kernel, offsets, room = _kernel(), np.array(layout), np.empty(256, np.int64)

    def outline(root: Any) -> Outline:
        nonlocal room
        inside = layout.custom_node if isinstance(root, BackwardCFunction) else layout.node
        while (counts := kernel(id(root) + inside, offsets, room))[0] == _NO_ROOM:
            room = np.empty(4 * len(room), np.int64)
        length, contexts = counts
        ids = room[len(room) - contexts :].tolist() if contexts else ()
        return room[:length].tobytes(), [ctypes.cast(x, ctypes.py_object).value for x in ids]

    return outline


@cache
def _kernel() -> Any:
    return cached(njit, _walk, (types.int64, types.int64[::1], types.int64[::1]))


def _walk(root: int, layout: Any, room: Any) -> tuple[int, int]:
    """Leaves the outline's two parts at the two ends of `room`, and returns their lengths."""
    _, _, edges, edge_size, metadata, dtype, half, leaf, python, variable, in_impl, in_node = layout

    def word(address: int) -> Any:
        return carray(pointer(address), 1, np.int64)[0]

    size = len(room) // 8  # a power of two
    queue, seen = room[size : 2 * size], room[2 * size : 6 * size]
    room[0] = 0
    for slot in range(len(seen)):  # an assignment to the slice would take long to compile
        seen[slot] = 0
    queue[0], queued, visited, length, contexts = word(root), 1, 0, 1, 0
    while visited < queued:
        node, visited = queue[visited], visited + 1
        room[0] |= carray(pointer(word(node + metadata) + dtype), 1, np.uint16)[0] == half
        if word(node) == leaf:
            room[length], length = word(word(node + variable) + in_impl), length + 1
        elif word(node) == python:
            room[len(room) - 1 - contexts], contexts = word(node + in_node), contexts + 1
        for edge in range(word(node + edges), word(node + edges + 8), edge_size):
            child = word(edge)
            slot = (child * 0x1E3779B97F4A7C15 >> 32) & (len(seen) - 1)
            while seen[slot] != 0 and seen[slot] != child:
                slot = (slot + 1) & (len(seen) - 1)
            if child != 0 and seen[slot] == 0:
                if queued == size - 1:
                    return _NO_ROOM, 0
                seen[slot] = queue[queued] = child
                queued += 1
    return length, contexts
