"""The memory in which gradients are added up."""

from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any, Protocol

import torch
from torch import Tensor

from gradstep.kernels.checks import TensorGuard
from gradstep.kernels.element import new_like
from gradstep.kernels.summation import Summation
from gradstep.step.identity import same_objects

_is_sparse = attrgetter("is_sparse")


class Term(Protocol):
    """The gradients of one backward pass."""

    parameters: list[Tensor]
    tensors: list[Tensor | None]
    borrowed: bool


class Buffers:
    """Room for each parameter's sum, kept from step to step: fresh pages cost more than the sum."""

    _sums: list[Tensor | None]  # those that the kernel adds to, by row
    _summation: Summation | None

    def __init__(self, backend: str = "auto") -> None:
        self._backend = backend
        self.clear()

    def clear(self) -> None:
        self._rooms: dict[int, Tensor] = {}  # by the id of their owner
        self._owners: list[Tensor] = []
        self._watch = TensorGuard([])
        self._expect([], [])

    def like(self, parameters: list[Tensor]) -> list[Tensor]:
        if not self._watch.holds():
            self.clear()
        if new := [p for p in parameters if id(p) not in self._rooms]:
            with torch.inference_mode(False):
                self._rooms.update(zip(map(id, new), map(new_like, new), strict=True))
            self._owners += new
            self._watch = TensorGuard(self._owners)
        return list(map(self._rooms.__getitem__, map(id, parameters)))

    def add_in_bulk(self, sums: list[Any] | None, new: Term, ratio: float) -> list[Any]:
        """The sums plus `ratio` times `new`, or an empty list if a kernel cannot add them.

        One is set up once two steps in a row have begun with gradients for the same parameters.
        """
        present = list(map(is_not, new.tensors, repeat(None)))
        if new.parameters is not self._parameters or present != self._present:
            if sums is None:
                self._expect(new.parameters, present)
            return []
        terms: list[Any] = list(compress(new.tensors, present))
        if any(map(_is_sparse, terms)) or (sums is None and not self._watch.holds()):
            return []
        if sums is None and not self._sums:
            owners = list(compress(new.parameters, present))
            self._summation = Summation.of(rooms := self.like(owners), owners, self._backend)
            each = iter(rooms)
            self._sums = [next(each) if here else None for here in present]
        if self._summation is None or not (sums is None or same_objects(sums, self._sums)):
            return []
        is_added = self._summation.add(terms, ratio, sums is not None, new.borrowed)
        return list(self._sums) if is_added else []

    def _expect(self, parameters: list[Tensor], present: list[bool]) -> None:
        self._parameters, self._present = parameters, present
        self._sums, self._summation = [], None

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Buffers, (self._backend,)
