"""Draws lots, one open at a time, and sees to it that each of them gets a step."""

from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import Any
from weakref import WeakSet

from gradstep.privacy.checks.checker import Checker, checked_batches
from gradstep.privacy.lots import Fetcher, Lot, Sample
from gradstep.privacy.mechanism import Mechanism
from gradstep.privacy.randomness import Stream
from gradstep.step.source import Place

SKIPPED = (
    "a lot was passed over with no step. Which lots are skipped depends on their data, as when one "
    "is empty or holds a NaN, and the number of updates would show it. Step once on every lot: an "
    "example that is not finite counts as zero by itself."
)


class Sampler:
    """Each rank draws only the examples whose index is `rank` modulo `ranks`."""

    def __init__(self, mechanism: Mechanism) -> None:
        self.mechanism = mechanism
        self.rank, self.ranks = 0, 1
        self.has_optimizer = False
        self.has_drawn = False  # since the last load
        self.checkers = WeakSet[Checker]()
        self.lot: Lot | None = None  # the open one
        self.sample: Sample | None = None  # and its contents
        self._interrupted: dict[int, list[int]] = {}  # a lot to serve again, by its number
        self._passes = WeakSet[Generator[Any, None, None]]()

    def assign_rank(self, place: Place) -> None:
        rank, ranks, token = place
        if (rank, ranks) != (self.rank, self.ranks) and (self.has_optimizer or self.lot):
            raise ValueError(
                "the ranks divide the examples of a gs.Privacy among them. So all of its "
                "optimizers need the same replicas, and the first must be built before a lot is "
                "drawn."
            )
        if ranks > 1 and self.mechanism.seed is None and not self.has_optimizer:
            self.mechanism.name = token  # so that each rank knows a checkpoint for its own past
        self.rank, self.ranks, self.has_optimizer = rank, ranks, True

    def draw(self, fetcher: Fetcher, batch_size: int | None, number: int) -> Sample:
        """Nothing is spent, or counted, until the sample is opened."""
        mechanism = self.mechanism
        self.check_size(fetcher.dataset)
        if (indices := self._interrupted.pop(number, None)) is None:
            stream = Stream(mechanism.seed, "lot", number)
            indices = stream.sample(mechanism.examples, float(mechanism.lot_size))
            if self.ranks > 1:
                indices = [index for index in indices if index % self.ranks == self.rank]
        seeds = self.seeds("passes", number)
        return Sample(fetcher, indices, batch_size, seeds, is_read=not indices)

    def seeds(self, purpose: str, number: int) -> Callable[[], int]:
        """Secret ones, for the generators that the user's code draws from."""
        return Stream(self.mechanism.seed, f"{purpose} of rank {self.rank}", number).integer

    def open_in_turn(self, samples: Iterable[Sample]) -> Iterator[Lot]:
        follows_a_skip = False
        for sample in samples:
            # An earlier loop may have left a lot open. If it ended in an error, this one goes on.
            if self.sample is not None:
                self._close(excused=self.sample.has_failed)
            self.mechanism.ledger.lots += 1
            self.has_drawn, sample.follows_a_skip = True, follows_a_skip
            self.lot, self.sample = Lot(partial(self._serve, sample)), sample
            yield self.lot
            if self.sample is sample:
                follows_a_skip |= self._close(excused=False)
        self.has_drawn = True

    def take_back_interrupted(self) -> None:
        """A lot whose function raised is served again, so that an error cannot skip it."""
        sample, ledger = self.sample, self.mechanism.ledger
        if sample and sample.was_interrupted and not (sample.has_failed or sample.noises):
            if self.ranks == 1:
                self._interrupted, ledger.lots = {ledger.lots: sample.indices}, ledger.lots - 1
            self._close(excused=True)

    def loaded(self) -> None:
        self.has_drawn, self._interrupted = False, {}
        if self.sample is not None:
            self.sample.unstepped.clear()
            self.sample.has_failed = True  # so that a new loop may leave it behind

    def check_size(self, dataset: Any) -> None:
        if len(dataset) != self.mechanism.examples:
            raise ValueError(
                f"the data set has {len(dataset)} examples, but Privacy was told "
                f"examples={self.mechanism.examples}, so the sampling rate would be wrong"
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sampler":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle gets neither the open lot nor the optimizers."""
        return Sampler, (self.mechanism,)

    def _serve(self, sample: Sample) -> Iterator[Any]:
        batches = checked_batches(sample, list(self.checkers), sample.batch_size)
        self._passes.add(batches)
        return batches

    def _close(self, excused: bool) -> bool:
        """Says whether the lot got no step. Before training has begun, lots may be inspected."""
        sample, self.lot, self.sample = self.sample, None, None
        assert sample is not None
        sample.is_closed = True
        if sample.run is not None:  # an iterator was put aside in the middle of a trial
            for batches in list(self._passes):
                batches.close()
        is_skipped = not sample.noises
        if not excused and (sample.unstepped or (is_skipped and self.mechanism.ledger.draws)):
            raise RuntimeError(SKIPPED)
        return is_skipped
