"""A Poisson sample of a data set, and the batches in which it is served."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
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
            index = torch.from_numpy(np.array(indices, np.int64))
            rows = [x.index_select(0, index.to(x.device)) for x in dataset.tensors]
            return Batch(rows, indices, [])
        examples = self.examples(indices)
        # The default stacks tensors, which must be of one size. It passes text on as it is.
        may_differ = self.collate_fn is not None or _holds_text(examples[0])
        sizes = list(map(size_of, examples)) if may_differ else []
        return Batch(self.collate(examples), indices, sizes)

    def examples(self, indices: list[int]) -> Any:
        fetch_many = getattr(self.dataset, "__getitems__", None)  # as a DataLoader would use it
        return fetch_many(indices) if fetch_many else [self.dataset[i] for i in indices]

    def listed_examples(self, indices: list[int]) -> list[Any]:
        examples = self.examples(indices)
        if not isinstance(examples, list | tuple) or len(examples) != len(indices):
            raise TypeError(
                "the data set's __getitems__ must return a list of examples, so that each can be "
                "collated alone. Stack them in collate_fn."
            )
        return list(examples)

    def collate(self, examples: list[Any]) -> Any:
        return (self.collate_fn or default_collate)(examples)


@dataclass(eq=False)
class Sample:
    """The library's side of a lot: its examples, and what has become of them."""

    fetcher: Fetcher
    indices: list[int]
    batch_size: int | None
    next_seed: Callable[[], int]  # a secret one, for each pass over it
    prefetched: Iterator[Batch] | None = None  # for the first pass over it
    is_read: bool = False  # whether each of its examples was handed out
    is_closed: bool = False
    has_failed: bool = False  # whether we have raised an error over it
    was_interrupted: bool = False  # whether any other error ended `minimize`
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
    if isinstance(x, np.ndarray | str | bytes):
        return x.size if isinstance(x, np.ndarray) else len(x)
    return _size_of_object(x)


def _size_of_object(x: Any) -> int:
    """Such as a dataclass. It does not follow further objects, which may be the whole data set."""
    values = (
        [getattr(x, f.name) for f in fields(x)]
        if is_dataclass(x)
        else getattr(x, "__dict__", {}).values()
    )
    kinds = Tensor, np.ndarray, str, bytes, list, tuple
    return 1 + sum(size_of(v) for v in values if isinstance(v, kinds) or is_dataclass(v))


def _holds_text(x: Any) -> bool:
    if isinstance(x, Mapping | list | tuple):
        return any(map(_holds_text, x.values() if isinstance(x, Mapping) else x))
    return isinstance(x, str | bytes)
