"""Epochs of lots, whose batches worker processes may load ahead of time."""

import math
from collections.abc import Iterator
from itertools import tee
from typing import Any

import torch
from torch.utils.data import DataLoader

from gradstep.privacy.lots import Batch, Fetcher, Lot, Sample, split
from gradstep.privacy.sampling import Sampler


class Loader:
    """Each pass gives ceil(examples / lot_size) new lots. `Privacy.loader` builds it."""

    def __init__(
        self, sampler: Sampler, fetcher: Fetcher, batch_size: int | None, num_workers: int
    ) -> None:
        self._sampler, self._fetcher = sampler, fetcher
        self.dataset, self.batch_size, self.num_workers = fetcher.dataset, batch_size, num_workers
        self._saved_draws = 0

    def __len__(self) -> int:
        return math.ceil(self._sampler.mechanism.examples / self._sampler.mechanism.lot_size)

    def __iter__(self) -> Iterator[Lot]:
        self._sampler.take_back_interrupted()
        samples = self._prefetching() if self.num_workers else self._drawing(len(self))
        return self._sampler.open_in_turn(samples)

    def state_dict(self) -> dict[str, int]:
        """The place in the run is saved with the optimizer. This only shows if that was lost."""
        return {"draws": self._sampler.mechanism.ledger.draws}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._saved_draws = state["draws"]

    def _drawing(self, count: int) -> Iterator[Sample]:
        for _ in range(count):
            yield self._draw(self._sampler.mechanism.ledger.lots + 1)

    def _draw(self, number: int) -> Sample:
        if self._sampler.mechanism.ledger.draws < self._saved_draws:
            raise RuntimeError(
                "this loader was resumed, but its gs.Privacy has forgotten what that run spent. "
                "Load the optimizer's state too, and give both the same gs.Privacy."
            )
        return self._sampler.draw(self._fetcher, self.batch_size, number)

    def _prefetching(self) -> Iterator[Sample]:
        ledger = self._sampler.mechanism.ledger
        numbers = range(ledger.lots + 1, ledger.lots + 1 + len(self))
        ahead, samples = tee(map(self._draw, numbers))
        chunks = (chunk for sample in ahead for chunk in split(sample.indices, self.batch_size))
        dataset: Any = self._fetcher
        secret = torch.Generator().manual_seed(self._sampler.seeds("workers", numbers[0])())
        options: Any = dict(num_workers=self.num_workers, collate_fn=_unchanged, generator=secret)
        workers = iter(DataLoader(dataset, batch_size=None, sampler=chunks, **options))
        for done, (number, sample) in enumerate(zip(numbers, samples, strict=True)):
            if number != ledger.lots + 1:  # after a load, the lots drawn ahead are not the next
                yield from self._drawing(len(self) - done)
                return
            sample.prefetched = batches = _take(
                workers, len(split(sample.indices, self.batch_size))
            )
            yield sample
            for _ in batches:  # those that were not read must not reach the next lot
                pass


def _take(workers: Iterator[Batch], count: int) -> Iterator[Batch]:
    """Unlike a generator, it goes on after a worker's error, and so stays in step."""
    return map(lambda _: next(workers), range(count))  # noqa: C417


def _unchanged(batch: Any) -> Any:
    return batch
