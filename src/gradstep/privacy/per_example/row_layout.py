"""The regular ways in which the rows of a tensor can belong to the examples."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradstep.privacy.per_example.probe import NOBODY, SEVERAL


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


def fitting(owners: Sequence[Tensor], examples: int) -> list[Layout]:
    """The layouts that agree with what a probe saw along each dimension, the simplest first."""
    found = []
    for dim, along in enumerate(owners):
        rows, rest = divmod(len(along), examples)
        if rest or (along == SEVERAL).any():
            continue
        for inner in (n for n in range(rows, 0, -1) if rows % n == 0):
            layout = Layout(dim, rows // inner, inner)
            if ((along == NOBODY) | (along == layout.owners(examples))).all():
                found.append(layout)
    return found


def tells_apart(along: Tensor) -> bool:
    """One example alone cannot show that the others keep to their own rows."""
    return len(along[along >= 0].unique()) > 1
