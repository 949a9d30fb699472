"""A Poisson sample of a data set, and the batches in which it is served."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate

Collate = Callable[[list[Any]], Any]


class Lot:
    """Iterate it for its batches. It has no `len`, because its size is not for publishing."""

    def __init__(self, batches: Callable[[], Iterator[Any]]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches()


class Batch(NamedTuple):
    value: Any  # as the user gets it
    indices: list[int]
    sizes: list[int]  # of its examples, where they may differ


@dataclass(frozen=True)
class Fetcher:
    """Reads and collates examples, in this process or in a data loader's worker."""

    dataset: Any
    collate_fn: Collate | None

    def __getitem__(self, indices: list[int]) -> Batch:
        dataset = self.dataset
        if type(dataset) is TensorDataset and self.collate_fn is None:
            rows = [
                x.index_select(0, torch.tensor(indices, device=x.device)) for x in dataset.tensors
            ]
            return Batch(rows, indices, [])
        examples = self.examples(indices)
        # The default stacks tensors, which must be of one size. It passes text on as it is.
        may_differ = self.collate_fn is not None or _holds_text(examples[0])
        sizes = list(map(size_of, examples)) if may_differ else []
        return Batch(self.collate(examples), indices, sizes)

    def examples(self, indices: list[int]) -> Any:
        fetch_many = getattr(self.dataset, "__getitems__", None)  # as a DataLoader would use it
        return fetch_many(indices) if fetch_many else [self.dataset[i] for i in indices]

    def collate(self, examples: list[Any]) -> Any:
        return (self.collate_fn or default_collate)(examples)


@dataclass(eq=False)
class Sample:
    """The library's side of a lot: its examples, and what has become of them."""

    fetcher: Fetcher
    indices: list[int]
    batch_size: int | None
    prefetched: Iterator[Batch] | None = None  # for the first pass over it
    is_read: bool = False  # whether each of its examples was handed out
    is_closed: bool = False
    has_failed: bool = False  # whether the user has been shown an error over it
    follows_a_skip: bool = False  # whether an earlier lot of the same loop got no step
    noises: Counter[float] = field(default_factory=Counter)  # of its releases
    unstepped: set[int] = field(default_factory=set)  # the ids of sources that have begun on it
    run: Any = None  # the trial run that is under way

    def batches(self, batch_size: int | None) -> Iterator[Batch]:
        chunks = split(self.indices, batch_size)
        prefetched = self.prefetched if batch_size == self.batch_size else None
        self.prefetched = None
        for chunk in chunks:
            if self.is_closed:
                raise RuntimeError(
                    "this lot was closed when the next one was drawn, and a step now counts "
                    "against that one. Finish each lot before asking for the next."
                )
            batch = self.fetcher[chunk] if prefetched is None else next(prefetched)
            self.is_read = self.is_read or chunk is chunks[-1]
            yield batch


def split(indices: list[int], batch_size: int | None) -> list[list[int]]:
    size = batch_size or max(len(indices), 1)
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def size_of(x: Any) -> int:
    """The number of values in an example or a batch."""
    if isinstance(x, Tensor):
        return x.numel()
    if isinstance(x, list | tuple):
        is_flat = bool(x) and isinstance(x[0], int | float) and isinstance(x[-1], int | float)
        return len(x) if is_flat else sum(map(size_of, x))
    if isinstance(x, Mapping):
        return sum(map(size_of, x.values()))
    return x.size if isinstance(x, np.ndarray) else len(x) if isinstance(x, str | bytes) else 1


def _holds_text(x: Any) -> bool:
    if isinstance(x, Mapping | list | tuple):
        return any(map(_holds_text, x.values() if isinstance(x, Mapping) else x))
    return isinstance(x, str | bytes)
