"""Every example's gradient for one tensor, in whichever form is cheapest to hold."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from gradstep.kernels.element import upcast

CACHE = 2**19  # elements that a chunk of examples may take up
_ON_A_DEVICE = 2**26  # and there, where launches cost more than a miss of the cache
_LARGEST = 2**28  # elements of one tensor's example gradients that are ever held together
_KEEP = 4  # example gradients are kept if at most so many times larger than what they replace
_HAS_WIDE_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def finite(x: Tensor, dirty: bool) -> Tensor:
    """An example that is not finite gets the factor 0, but 0 * NaN would still spoil the sum."""
    return x.nan_to_num(0, 0, 0) if dirty else x


def chunk_size(elements: int, device: torch.device) -> int:
    """How many to take at a time of things that are so large."""
    return max((CACHE if device.type == "cpu" else _ON_A_DEVICE) // max(elements, 1), 1)


def joined(chunks: list[Tensor]) -> Tensor:
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks)


def norms_of(x: Tensor) -> Tensor:
    dims = tuple(range(1, x.dim()))
    return torch.linalg.vector_norm(x, dim=dims) if dims else x.abs()


class Summand(Protocol):
    def add_to(self, total: Tensor, factors: Tensor, dirty: bool) -> None:
        """Adds each example's gradient times its factor. `dirty` says that some are not finite."""


class ExampleGradients(ABC):
    """`shape` may be a reshaping of the parameter's."""

    count: int  # of examples
    shape: tuple[int, ...]
    device: torch.device
    footprint: int  # elements held for each example

    @abstractmethod
    def examples(self, start: int, stop: int) -> Tensor:
        """Their gradients, in float32 or wider."""

    def add_to(self, total: Tensor, factors: Tensor, dirty: bool) -> None:
        for start, stop in self.chunks():
            Pieces([self.examples(start, stop)]).add_to(total, factors[start:stop], dirty)

    def measure(self) -> tuple[Tensor, Summand]:
        """Each example's norm, and what to keep for the clipped sum."""
        keeps = self.is_kept()
        norms, pieces = [], []
        for start, stop in self.chunks():
            piece = self.examples(start, stop)
            norms.append(norms_of(piece))
            if keeps:
                pieces.append(piece)
        return joined(norms), Pieces(pieces) if keeps else self

    def is_kept(self) -> bool:
        return math.prod(self.shape) <= min(_KEEP * self.footprint, _LARGEST // self.count)

    def chunks(self) -> Iterator[tuple[int, int]]:
        elements = max(self.working_set(), 1)
        size = chunk_size(elements, self.device)
        size = max(size, min(torch.get_num_threads(), _ON_A_DEVICE // elements))
        return ((start, min(start + size, self.count)) for start in range(0, self.count, size))

    def working_set(self) -> int:
        return math.prod(self.shape)


class Pieces:
    def __init__(self, pieces: list[Tensor]) -> None:
        self._pieces = pieces

    def add_to(self, total: Tensor, factors: Tensor, dirty: bool) -> None:
        start, flat = 0, total.view(-1)
        for piece in self._pieces:
            stop = start + piece.shape[0]
            rows = _like(
                total, piece if piece.dim() == 2 else piece.reshape(stop - start, -1), dirty
            )
            flat.addmv_(rows.T, factors if len(self._pieces) == 1 else factors[start:stop])
            start = stop


def _like(total: Tensor, x: Tensor, dirty: bool) -> Tensor:
    return finite(x if x.dtype is total.dtype else x.to(total.dtype), dirty)


class Dense(ExampleGradients):
    """The gradients themselves."""

    def __init__(self, values: Tensor) -> None:
        self.values, self.count, self.shape = (
            upcast(values),
            values.shape[0],
            tuple(values.shape[1:]),
        )
        self.footprint, self.device = math.prod(self.shape), values.device

    def examples(self, start: int, stop: int) -> Tensor:
        return self.values[start:stop]

    def measure(self) -> tuple[Tensor, Summand]:
        return norms_of(self.values), self

    def add_to(self, total: Tensor, factors: Tensor, dirty: bool) -> None:
        Pieces([self.values]).add_to(total, factors, dirty)


class Outer(ExampleGradients):
    """`left[i].T @ right[i]`, a sum of outer products over the rows that example i has."""

    def __init__(self, left: Tensor, right: Tensor) -> None:
        self.left, self.right, self.count = left, right, left.shape[0]
        self.shape, self.device = (left.shape[2], right.shape[2]), left.device
        self.footprint = left.shape[1] * sum(self.shape)

    def examples(self, start: int, stop: int) -> Tensor:
        return upcast(self.left[start:stop]).mT @ upcast(self.right[start:stop])

    def transposed(self) -> "Outer":
        return Outer(self.right, self.left)

    def working_set(self) -> int:
        return max(math.prod(self.shape), self.footprint // 4)

    def measure(self) -> tuple[Tensor, Summand]:
        if self.left.shape[1] == 1:
            return norms_of(upcast(self.left)) * norms_of(upcast(self.right)), self
        # Gram matrices spare building the gradients, but then the sum needs a product of its own.
        is_cheaper = self.footprint <= math.prod(self.shape)
        if not (self._gram_is_cheap() if self.is_kept() else is_cheaper):
            return super().measure()
        norms = []
        size = chunk_size(max(self.left.shape[1] ** 2, self.footprint // 4), self.device)
        for left, right in in_chunks((self.left, self.right), size):
            left, right = upcast(left), upcast(right)
            norms.append(norms_from_grams(left @ left.mT, right @ right.mT))
        return resolve_doubts(joined(norms), self), self

    def _gram_is_cheap(self) -> bool:
        """Against the cost of writing each example's gradient out and reading it twice."""
        return self.left.shape[1] * self.footprint <= 32 * math.prod(self.shape)

    def add_to(self, total: Tensor, factors: Tensor, dirty: bool) -> None:
        size = max(_ON_A_DEVICE // max(self.footprint, 1), 1)  # which bounds the copies
        operands = self.left, self.right, factors.view(-1, 1, 1)
        for *sides, part in in_chunks(operands, size):
            left, right = (_like(total, x, dirty) for x in sides)
            if self.shape[0] <= self.shape[1]:
                left = left * part
            else:
                right = right * part
            _add_product(total.view(self.shape), left.flatten(0, 1), right.flatten(0, 1))


def in_chunks(tensors: Sequence[Tensor], size: int) -> Iterable[Sequence[Tensor]]:
    if tensors[0].shape[0] <= size:
        return [tensors]
    return zip(*(x.split(size) for x in tensors), strict=True)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds left.T @ right. On AMD's CPUs, oneDNN is twice as fast as the BLAS behind `addmm`."""
    # It must pay for copies of the operands, a pass over the result, and compiling for a new shape.
    may = _HAS_WIDE_ONEDNN and total.is_cpu and total.dtype is torch.float32
    if not may or min(*left.shape, right.shape[1]) < 64 or len(left) * total.numel() < 2**25:
        total.addmm_(left.T, right)
        return
    # It cannot add in place, so blocks bound the memory.
    size, right = max(CACHE // total.shape[1], 128), right.to_mkldnn()
    for block, part in zip(total.split(size), left.split(size, 1), strict=True):
        block.add_(torch.mkldnn_linear_backward_weights(part.to_mkldnn(), right, block, False)[0])


def norms_from_grams(a: Tensor, b: Tensor) -> Tensor:
    """The norm of L.T @ R from L @ L.T and R @ R.T. It is -1 where rounding may have eaten it."""
    squares = (a * b).sum((1, 2))
    uncancelled = (a.diagonal(dim1=1, dim2=2) * b.diagonal(dim1=1, dim2=2)).sqrt().sum(1).square()
    return torch.where(squares < 1e-4 * uncancelled, -1, squares.sqrt())


def resolve_doubts(norms: Tensor, term: ExampleGradients) -> Tensor:
    """Where an example's rows nearly cancel, only its gradient itself shows what is left."""
    for i in (norms < 0).nonzero().flatten().tolist():
        norms[i] = norms_of(term.examples(i, i + 1))[0]
    return norms


class Lookup(ExampleGradients):
    """`values[i, t]` goes to row `indices[i, t]` of a table."""

    def __init__(self, indices: Tensor, values: Tensor, rows: int) -> None:
        self.indices, self.values, self.count = indices.long(), values, len(values)
        self.shape, self.footprint = (rows, values.shape[2]), math.prod(values.shape[1:])
        self.device = values.device

    def examples(self, start: int, stop: int) -> Tensor:
        values, count = upcast(self.values[start:stop]), stop - start
        tables = values.new_zeros(count * self.shape[0], self.shape[1])
        return _add_rows(tables, self._keys(start, stop), values).view(count, *self.shape)

    def measure(self) -> tuple[Tensor, Summand]:
        # An example's repeats of a token add up before they are squared.
        keys, slots = self._keys(0, self.count).unique(return_inverse=True)
        values = upcast(self.values)
        rows = _add_rows(values.new_zeros(len(keys), self.shape[1]), slots, values)
        squares = norms_of(rows).square()[:, None]
        return _add_rows(rows.new_zeros(self.count, 1), keys // self.shape[0], squares).sqrt()[
            :, 0
        ], self

    def add_to(self, total: Tensor, factors: Tensor, dirty: bool) -> None:
        values = _like(total, self.values, dirty) * factors[:, None, None]
        _add_rows(total.view(self.shape), self.indices, values)

    def _keys(self, start: int, stop: int) -> Tensor:
        offsets = torch.arange(stop - start, device=self.indices.device) * self.shape[0]
        return self.indices[start:stop] + offsets[:, None]


def _add_rows(table: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    """In a fixed order, which each of these two keeps only on its own kind of device."""
    indices, rows = indices.flatten(), rows.reshape(-1, table.shape[1])
    if table.is_cpu:
        return table.index_add_(0, indices, rows)
    return table.index_put_((indices,), rows, accumulate=True)
