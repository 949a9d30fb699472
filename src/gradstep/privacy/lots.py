"""A Poisson sample of a data set, served in batches."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import TensorDataset, default_collate

Collate = Callable[[list[Any]], Any]


class Lot:
    """Iterate it for its batches. It has no `len`, because its size is not for publishing."""

    def __init__(
        self, dataset: Any, indices: list[int], batch_size: int | None, collate: Collate | None
    ) -> None:
        self._dataset, self._indices, self._collate = dataset, indices, collate
        self._batch_size = batch_size or max(len(indices), 1)
        # These are the library's own.
        self._size = len(indices)
        self._served = not indices  # whether each of its examples was handed out
        self._releases = 0
        self._superseded = False

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, self._size, self._batch_size):
            if self._superseded:
                raise RuntimeError(
                    "this lot was closed when the next one was drawn, and a step now counts "
                    "against that one. Finish each lot before asking for the next."
                )
            batch = self._fetch(self._indices[start : start + self._batch_size])
            self._served = self._served or start + self._batch_size >= self._size
            yield batch

    def _fetch(self, indices: list[int]) -> Any:
        dataset = self._dataset
        if type(dataset) is TensorDataset and self._collate is None:
            return [
                x.index_select(0, torch.tensor(indices, device=x.device)) for x in dataset.tensors
            ]
        fetch_many = getattr(dataset, "__getitems__", None)  # as a DataLoader would use it
        examples = fetch_many(indices) if fetch_many else [dataset[i] for i in indices]
        return (self._collate or default_collate)(examples)
