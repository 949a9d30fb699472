"""Where in memory torch keeps what describes a tensor, or a node of autograd's graph.

Kernels read these places, and never write them, to learn quickly that nothing has changed. No
offset is written down here. Each is found by looking for the values of a sample, and if one is
missing, or torch is newer than any that we have tested, the callers ask torch in Python.
"""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradstep.compat.internals import find, storage_id

T = TypeVar("T")
Span = tuple[int, int]  # an offset in bytes, and a number of 64-bit words

_FIRST_UNTESTED = "2.17.dev0"
_WORD = 8
_INLINE_DIMENSIONS = 5  # torch keeps the sizes of a tensor with more in another place
_HALF, _FLOAT = 5, 6  # in c10::ScalarType
_dispatch_keys = find("._C:_dispatch_keys")


class NodeLayout(NamedTuple):
    """Offsets in bytes, and the values to look for."""

    node: int  # in the Python object of a built-in node
    custom_node: int  # and in that of a custom function
    edges: int  # in a node: where its vector of edges begins, and in the next word ends
    edge_size: int  # an edge begins with its node
    metadata: int  # in a node: where the description of its first output is
    dtype: int  # in that description
    half: int
    leaf_class: int  # a node begins with the address of its class's methods
    python_class: int
    variable: int  # in a leaf's node: its `TensorImpl`
    python_object: int  # in that
    context: int  # in a custom function's node: its Python object


def _probe(look: Callable[[], T]) -> Callable[[], T | None]:
    @cache
    def probe() -> T | None:
        if torch.__version__ >= _FIRST_UNTESTED:
            return None
        try:
            with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
                return look()
        except (AttributeError, RuntimeError, StopIteration):
            return None

    return probe


def spans_of(tensors: Sequence[Any]) -> NDArray[np.int64] | None:
    """The memory that describes these plain tensors: rows of an address and a number of words.

    While it stays the same, so do they. A span may be read as long as the tensors live, and all
    earlier spans are unchanged.
    """
    if (layout := _tensor_layout()) is None or any(t.ndim > _INLINE_DIMENSIONS for t in tensors):
        return None
    bases = [*map(id, tensors), *(t._cdata for t in tensors), *map(storage_id, tensors)]
    spans = np.repeat(np.array(layout, np.int64), len(tensors), axis=0)
    spans[:, 0] += np.array(bases, np.int64)
    return spans


@_probe
def _tensor_layout() -> tuple[Span, Span, Span]:
    """In the Python object, in its `TensorImpl`, and in that one's `StorageImpl`."""
    whole = torch.empty(70_001, dtype=torch.uint8)
    sizes, strides, start = (2, 3, 4, 6, 7), (9001, 2003, 401, 53, 8), 13
    sample: Any = whole.as_strided(sizes, strides, start)
    # The dtype and the device stand between the number of elements and the dispatch keys.
    fields = *sizes, *strides, start, sample.numel(), _dispatch_keys(sample).raw_repr()
    return (
        _covering(id(sample), (id(type(sample)), sample._cdata), 4),
        _covering(sample._cdata, (storage_id(sample), *fields), 24),
        _covering(storage_id(sample), (whole.data_ptr(), whole.nbytes), 8),
    )


@_probe
def node_layout() -> NodeLayout:
    # A node has room that is never initialised, so one sample's value could stand there by chance.
    leaves: list[Any] = [torch.ones(1, dtype=torch.float32, requires_grad=True) for _ in range(8)]
    roots: list[Any] = [(_Identity.apply(leaf) + leaf).grad_fn for leaf in leaves]
    casts = [leaf.half().grad_fn for leaf in leaves]
    customs, leaf_nodes = ([root.next_functions[i][0] for root in roots] for i in range(2))
    inside, impls = object.__basicsize__, [leaf._cdata for leaf in leaves]
    at_roots, at_casts, at_leaves = (
        [_word(id(node) + inside) for node in nodes] for nodes in (roots, casts, leaf_nodes)
    )

    def is_two_edges(at: int, second: int) -> bool:
        size = _word(at + _WORD) - _word(at)
        return size in (32, 48) and _word(at) > 2**16 and _word(_word(at) + size // 2) == second

    edges = _offset(at_roots, at_leaves, 24, is_two_edges)
    at_customs = [_word(_word(root + edges)) for root in at_roots]
    # A small vector points at the room that follows its own two words.
    metadata = _offset(at_roots, at_roots, 64, lambda at, _: _word(at) == at + 2 * _WORD)
    outputs = [_word(node + metadata) for node in (*at_casts, *at_roots)]
    dtypes = [_HALF] * len(casts) + [_FLOAT] * len(roots)
    return NodeLayout(
        node=inside,
        custom_node=_offset(map(id, customs), at_customs, 64),
        edges=edges,
        edge_size=(_word(at_roots[0] + edges + _WORD) - _word(at_roots[0] + edges)) // 2,
        metadata=metadata,
        dtype=_offset(outputs, dtypes, 1, lambda at, dtype: _short(at) == dtype, step=2),
        half=_HALF,
        leaf_class=_word(at_leaves[0]),
        python_class=_word(at_customs[0]),
        variable=_offset(at_leaves, impls, 128),
        python_object=_offset(impls, map(id, leaves), 12),
        context=_offset(at_customs, map(id, customs), 128),
    )


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        return x.clone()


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _short(address: int) -> int:
    return ctypes.c_uint16.from_address(address).value


def _offset(
    samples: Iterable[int],
    values: Iterable[int],
    words: int,
    holds: Callable[[int, int], bool] = lambda address, value: _word(address) == value,
    step: int = _WORD,
) -> int:
    """The first at which each sample holds its own value. It reads no further than that."""
    pairs = list(zip(samples, values, strict=True))
    offsets = range(0, words * _WORD, step)
    return next(i for i in offsets if all(holds(at + i, value) for at, value in pairs))


def _covering(address: int, values: Sequence[int], words: int) -> Span:
    """From the first of these values to the last, which stand in this order."""
    offsets, at = [], 0
    for value in values:
        offsets.append(at := at + _offset([address + at], [value], words - at // _WORD))
        at += _WORD
    return offsets[0], (at - offsets[0]) // _WORD
