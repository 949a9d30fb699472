"""Example gradients that are made of several terms: of many uses, or of parts of one tensor."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradstep.kernels.element import upcast
from gradstep.privacy.per_example.gradients import (
    Dense,
    ExampleGradients,
    Lookup,
    Outer,
    Summand,
    chunk_size,
    in_chunks,
    resolve_doubts,
)


class View(NamedTuple):
    """Some elements of a contiguous tensor, each once."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def is_contiguous(self) -> bool:
        expected = 1
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if size > 1 and stride != expected:
                return False
            expected *= size
        return True

    @property
    def end(self) -> int:
        return self.offset + 1 + sum((n - 1) * s for n, s in zip(*self[:2], strict=True))

    def of(self, flat: Tensor) -> Tensor:
        """Within the last dimension."""
        shape, strides = flat.shape[:-1] + self.shape, flat.stride()[:-1] + self.strides
        return flat.as_strided(shape, strides, flat.storage_offset() + self.offset)


class _Composite(ExampleGradients):
    def __init__(self, terms: Sequence[ExampleGradients], shape: tuple[int, ...]) -> None:
        self.count, self.device, self.shape = terms[0].count, terms[0].device, shape
        self.footprint = sum(term.footprint for term in terms)
        self._working_set = max(math.prod(shape), *(term.working_set() for term in terms))

    def working_set(self) -> int:
        return self._working_set


class Parts(_Composite):
    """Each term is the gradient of one view of the tensor."""

    def __init__(self, terms: Mapping[View, ExampleGradients], shape: tuple[int, ...]) -> None:
        super().__init__(list(terms.values()), shape)
        self.terms = terms

    def examples(self, start: int, stop: int) -> Tensor:
        flat = None
        for view, term in self.terms.items():
            values = term.examples(start, stop).reshape(stop - start, *view.shape)
            flat = values.new_zeros(len(values), math.prod(self.shape)) if flat is None else flat
            view.of(flat).add_(values)
        assert flat is not None
        return flat.view(stop - start, *self.shape)

    def measure(self) -> tuple[Tensor, Summand]:
        views = sorted(self.terms, key=lambda view: view.offset)
        if any(a.end > b.offset for a, b in pairwise(views)):  # they may overlap
            return super().measure()
        norms, summands = zip(*(term.measure() for term in self.terms.values()), strict=True)
        total = torch.linalg.vector_norm(torch.stack(norms), dim=0)
        return total, _PartSums(dict(zip(self.terms, summands, strict=True)))

    def add_to(self, total: Tensor, factors: Tensor, dirty: bool) -> None:
        _PartSums(self.terms).add_to(total, factors, dirty)


class _PartSums(NamedTuple):
    summands: Mapping[View, Summand]

    def add_to(self, total: Tensor, factors: Tensor, dirty: bool) -> None:
        for view, summand in self.summands.items():
            part = view.of(total.view(-1))
            if view.is_contiguous:
                summand.add_to(part, factors, dirty)
            else:
                summand.add_to(own := part.new_zeros(view.shape), factors, dirty)
                part.add_(own)


class Stack(Parts):
    """The gradients of some matrices of a stack, by their index in it."""

    def __init__(self, terms: Mapping[int, Outer], shape: tuple[int, ...]) -> None:
        views = (View(shape[1:], (shape[2], 1), i * shape[1] * shape[2]) for i in terms)
        super().__init__(dict(zip(views, terms.values(), strict=True)), shape)
        self.matrices = terms


def placed(view: View, shape: tuple[int, ...], term: ExampleGradients) -> ExampleGradients:
    """Takes the gradient of a view to that of the tensor of `shape` that it is a view of."""
    if view.is_contiguous and math.prod(view.shape) == math.prod(shape):
        return term
    if isinstance(term, Stack) and term.shape == view.shape:
        (_, *sides), (step, *strides), offset = view
        return join(
            [
                placed(View(tuple(sides), tuple(strides), offset + i * step), shape, matrix)
                for i, matrix in term.matrices.items()
            ]
        )
    if isinstance(term, Outer) and term.shape == view.shape and view.strides[0] < view.strides[1]:
        return placed(
            View(view.shape[::-1], view.strides[::-1], view.offset), shape, term.transposed()
        )
    return Parts({view: term}, shape)


class Sum(_Composite):
    """Several uses of one tensor, which must add up before their norm is taken."""

    def __init__(self, terms: Sequence[ExampleGradients]) -> None:
        super().__init__(terms, terms[0].shape)
        self._terms = terms

    def examples(self, start: int, stop: int) -> Tensor:
        first, *others = (term.examples(start, stop) for term in self._terms)
        for other in others:
            first = first + other.reshape(first.shape)
        return first

    def add_to(self, total: Tensor, factors: Tensor, dirty: bool) -> None:
        for term in self._terms:
            term.add_to(total, factors, dirty)


class Tied(Sum):
    """An embedding that is the output layer too, and so too large to write out for each example."""

    def __init__(self, product: Outer, lookup: Lookup) -> None:
        super().__init__([product, lookup])
        self._product, self._lookup = product, lookup

    def measure(self) -> tuple[Tensor, Summand]:
        product, lookup = self._product, self._lookup
        (a, kept), (b, _) = product.measure(), lookup.measure()
        operands = product.left, product.right, lookup.indices, lookup.values
        size = chunk_size(product.left.shape[1] * lookup.indices.shape[1], self.device)
        overlaps = []
        for left, right, indices, values in in_chunks(operands, size):
            read = left.gather(2, indices[:, None].expand(-1, left.shape[1], -1))
            overlaps.append((upcast(right) @ upcast(values).mT).mul_(read).sum((1, 2)))
        # The product's own square is only as exact as the terms that cancelled in it.
        squares, uncancelled = a.square() + b.square() + 2 * torch.cat(overlaps), (a + b).square()
        norms = torch.where(squares < uncancelled / 4, -1, squares.sqrt())
        return resolve_doubts(norms, self), _InTurn((kept, lookup))


class _InTurn(NamedTuple):
    summands: Sequence[Summand]

    def add_to(self, total: Tensor, factors: Tensor, dirty: bool) -> None:
        for summand in self.summands:
            summand.add_to(total, factors, dirty)


def join(terms: Sequence[ExampleGradients]) -> ExampleGradients:
    """One term for all uses of a tensor. A layer that runs twice just has twice the rows."""
    if len(terms) == 1:
        return terms[0]
    alike = defaultdict(list)
    for term in terms:
        alike[Parts if isinstance(term, Parts) else type(term), term.shape].append(term)
    joined = [x for (kind, _), each in alike.items() for x in _join_alike(kind, each)]
    match sorted(joined, key=lambda term: isinstance(term, Lookup)):
        case [term]:
            return term
        case [Outer() as product, Lookup() as lookup] if product.shape == lookup.shape:
            return Tied(product, lookup)
    return Sum(joined)


def _join_alike(kind: type, terms: list[Any]) -> list[ExampleGradients]:
    if len(terms) == 1:
        return terms
    if kind is Outer:
        return [Outer(*(_cat(getattr(x, side) for x in terms) for side in ("left", "right")))]
    if kind is Lookup:
        indices, values = _cat(x.indices for x in terms), _cat(x.values for x in terms)
        return [Lookup(indices, values, terms[0].shape[0])]
    if kind is Dense:
        return [Dense(reduce(torch.add, (term.values for term in terms)))]
    if kind is not Parts:
        return terms
    by_view = defaultdict(list)
    for view, term in (pair for parts in terms for pair in parts.terms.items()):
        by_view[view].append(term)
    return [Parts({view: join(each) for view, each in by_view.items()}, terms[0].shape)]


def _cat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat(list(tensors), 1)
