"""The table's column of gradients, which are new tensors at every step."""

from collections.abc import Callable, Sequence
from itertools import compress
from operator import and_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradstep.kernels import checks
from gradstep.kernels.element import HALF
from gradstep.kernels.executor import AddressReader, Inputs, Row
from gradstep.kernels.sparse import summed

_NULL = bytes(8)


class GradientColumn:
    """Checks each gradient one by one the first time, and in bulk while they keep their layouts."""

    def __init__(
        self, rows: Sequence[Row], inputs: Inputs, reader: Callable[[int], AddressReader]
    ) -> None:
        self._rows, self._inputs, self._reader = rows, inputs, reader
        self._has_address = [
            row.weight.numel() > 0 and checks.is_addressable(row.weight) for row in rows
        ]
        self._buffer = inputs.gradient_addresses.data.cast("B")
        self._present: list[bool] = []
        self._guard: Any = None
        self._addresses = b""
        self._identities: list[int] = []
        self._has_offsets = False
        self._odd: list[int] = []  # the rows that needed a copy last time

    def fill(self, gradients: list[Tensor | None], present: list[bool], borrowed: bool) -> None:
        """Gradients are read where they lie. Only one that lies unlike its weight is copied.

        Those that are `borrowed` were in the user's hands, who may have shrunk their storage.
        """
        if present != self._present:
            self._expect(present)
        elif self._guard is not None:
            taken = list(gradients) if self._odd else gradients
            for i in self._odd:
                taken[i] = self._line_up(i, gradients[i])
            given = taken if self._positions is None else compress(taken, present)
            if self._guard.check(*given) and self._point_at(taken, borrowed):
                return
        self._inspect(gradients)

    def _expect(self, present: list[bool]) -> None:
        self._present, self._guard = present, None
        self._pointed = list(map(and_, present, self._has_address))
        self._positions = None if all(self._pointed) else np.flatnonzero(self._pointed)
        self._read_addresses = self._reader(sum(self._pointed))
        self._inputs.gradient_addresses[:] = 0
        self._inputs.some_idle = any(
            row.variant.averaged and not here for row, here in zip(self._rows, present, strict=True)
        )

    def _point_at(self, gradients: list[Any], borrowed: bool) -> bool:
        """Returns False if some storage is too small. One that is resized also moves."""
        inputs, positions = self._inputs, self._positions
        pointed = gradients if positions is None else list(compress(gradients, self._pointed))
        addresses = self._read_addresses(pointed)
        if borrowed and addresses != self._addresses:
            # A freed tensor that starts its storage has the address 0. Others take a closer look.
            identities, self._identities = self._identities, list(map(id, pointed))
            doubtful = self._has_offsets or _NULL in addresses or identities == self._identities
            if doubtful and any(map(checks.lost_storage, pointed)):
                return False
        if positions is None:
            self._buffer[:] = addresses
        elif addresses:
            inputs.gradient_addresses[positions] = np.frombuffer(addresses, np.int64)
        self._addresses = addresses
        inputs.gradients = gradients  # keeps the memory behind the addresses alive
        return True

    def _inspect(self, gradients: list[Tensor | None]) -> None:
        self._guard, self._odd = None, []
        rows, inputs = self._rows, self._inputs
        given = {i: gradient for i, gradient in enumerate(gradients) if gradient is not None}
        inputs.widened = any(
            rows[i].variant.dtype in HALF and gradient.dtype is not rows[i].variant.dtype
            for i, gradient in given.items()
        )
        taken, seen = list(gradients), set()
        for i, gradient in given.items():
            dtype = inputs.gradient_dtype(rows[i].variant.dtype)
            taken[i] = given[i] = self._line_up(i, gradient, dtype)
            if id(gradient) in seen:  # a guard wants distinct objects
                taken[i] = given[i] = given[i].detach()
            seen.add(id(gradient))
            if given[i] is not gradient:
                self._odd.append(i)
        self._point_at(taken, borrowed=False)
        self._identities = [id(gradient) for gradient in compress(taken, self._pointed)]
        self._has_offsets = any(gradient.storage_offset() for gradient in given.values())
        self._guard = checks.guard(list(given.values()))

    def _line_up(self, index: int, gradient: Any, dtype: torch.dtype | None = None) -> Tensor:
        """With no `dtype` the gradient keeps its own, for the guard to judge."""
        name, weight = self._rows[index].name, self._rows[index].weight
        if checks.lines_up(gradient, weight, dtype or gradient.dtype):
            return gradient if dtype else gradient.detach()  # type: ignore[no-any-return]
        check_gradient(gradient, weight, name)
        copy = torch.empty_like(weight, dtype=dtype or gradient.dtype)
        gradient = summed(gradient, name) if gradient.is_sparse else gradient.detach()
        return copy.copy_(gradient.to_dense())


def check_gradients(gradients: Sequence[Any], weights: Sequence[Tensor], names: list[str]) -> None:
    for gradient, weight, name in zip(gradients, weights, names, strict=True):
        if gradient is not None:
            check_gradient(gradient, weight, name)


def check_gradient(gradient: Tensor, weight: Tensor, name: str) -> None:
    if checks.lost_storage(gradient):
        raise RuntimeError(f"the storage of the gradient of {name} was freed")
    if gradient.shape != weight.shape:
        raise ValueError(
            f"the gradient of {name} has shape {tuple(gradient.shape)}, "
            f"but the parameter has shape {tuple(weight.shape)}"
        )
