"""The ways in which the rows of a tensor can belong to the examples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradstep.privacy.per_example.probe import NOBODY, SEVERAL

_MOST_PADDED = 2**26  # elements


class Layout(NamedTuple):
    """Along `dim`, a tensor runs through `outer` blocks, each of `inner` rows for each example."""

    dim: int
    outer: int
    inner: int

    @property
    def rows(self) -> int:
        """Of each example."""
        return self.outer * self.inner

    def owners(self, examples: int) -> Tensor:
        return torch.arange(self.rows * examples, device="cpu") // self.inner % examples

    def by_example(self, x: Tensor, examples: int) -> Tensor:
        """Puts a dimension of examples before those of `x`."""
        dim, outer, inner = self
        if dim == 0 and outer == 1:  # the usual layout, in one call for three
            return x.view(examples, inner, *x.shape[1:])
        parts: Tensor = x.unflatten(dim, (outer, examples, inner)).movedim(dim + 1, 0)
        return parts.flatten(dim + 1, dim + 2)


class Ragged:
    """Any example may own any rows along `dim`, as after packing, sorting or routing to experts."""

    def __init__(self, dim: int, owners: Tensor) -> None:
        self.dim, self._owners = dim, owners
        self._slots: tuple[Tensor, Tensor] | None = None
        seen = owners.numpy()
        self.rows = int(np.bincount(seen[seen >= 0], minlength=1).max())  # of the largest example

    def is_lopsided(self, examples: int, width: int) -> bool:
        """Whether padding rows of this width would take far more memory than the batch has."""
        padded = examples * self.rows
        return padded > 8 * len(self._owners) and padded * width > _MOST_PADDED

    def owners(self, examples: int) -> Tensor:
        return self._owners

    def by_example(self, x: Tensor, examples: int) -> Tensor:
        """Pads each example's rows with zeros, to as many as the largest has."""
        if self._slots is None:
            slots = torch.from_numpy(_slots(self._owners.numpy(), examples)).flatten()
            self._slots = slots.clamp(min=0), (slots < 0).nonzero()[:, 0]
        rows, padding = self._slots = self._slots[0].to(x.device), self._slots[1].to(x.device)
        padded = x.index_select(self.dim, rows).index_fill_(self.dim, padding, 0)
        return Layout(self.dim, 1, len(rows) // examples).by_example(padded, examples)


def _slots(owners: NDArray[np.int64], examples: int) -> NDArray[np.int64]:
    """The rows of each example, followed by -1."""
    counts = np.bincount(owners[owners >= 0], minlength=examples)
    slots = np.full((examples, max(counts.max(), 1)), -1)
    rows = np.argsort(owners, kind="stable")[len(owners) - counts.sum() :]
    slots[np.arange(slots.shape[1]) < counts[:, None]] = rows
    return slots


def fitting(owners: Sequence[Tensor], examples: int) -> list[Layout]:
    """The layouts that agree with what a probe saw along each dimension, the simplest first."""
    found = []
    for dim, along in enumerate(owners):
        rows, rest = divmod(len(along), examples)
        seen = along.numpy()
        if rest or (seen == SEVERAL).any():
            continue
        (places,) = (seen != NOBODY).nonzero()
        for inner in (n for n in range(rows, 0, -1) if rows % n == 0):
            if (seen[places] == places // inner % examples).all():
                found.append(Layout(dim, rows // inner, inner))
    return found


def tells_apart(along: Tensor) -> bool:
    """One example alone cannot show that the others keep to their own rows."""
    return len(along[along >= 0].unique()) > 1
