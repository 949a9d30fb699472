"""The messages of one step: a header, the buckets in their order, and a trailer.

Every rank sends the same sequence, whatever it computed, and whether or not it sends during its
backward pass. A fault on one rank travels in the header or the trailer, so that all ranks raise.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from gradstep.distributed.all_reduce.reducer import Reducer
from gradstep.distributed.ranks import Ranks, SharedError, as_message
from gradstep.step.gradients import Gradients


class Header(NamedTuple):
    """It has one size for every optimizer and call, so ranks that are out of step can say so."""

    call: float  # these five are digests
    progress: float
    layout: float
    privacy: float
    travelling: float
    failed: float
    has_gradients: float = 0
    unit: float = 0
    examples: float = 0
    loss_scale: float = 0
    needs_buckets: float = 0


_IF_DIFFERENT = {
    "call": "is in another optimizer's step, or in another collective call. Every rank must make "
    "the same calls in the same order, with or without a loss.",
    "progress": "has another count of updates or another loss scale. Load a checkpoint on every "
    "rank.",
    "layout": "has parameters or running statistics of other shapes, dtypes or strides",
    "privacy": "differs in its gs.Privacy, its ledger, its open lot or its frozen parameters",
    "settings": "has other hyperparameters. A scheduler must be called on every rank, and one that "
    "follows a loss needs gs.all_mean of it.",
    "weights": "has other weights. After the optimizer is built, write or load the same weights "
    "on every rank.",
}


def agree(ranks: Ranks, header: Header) -> list[Header]:
    """Every rank's header. Raises if they do not fit together, unless the fault is our own."""
    headers = list(map(Header._make, ranks.gather_numbers(header)))
    if not header.failed:
        _check_rows([each._asdict() for each in headers])
    return headers


def _check_rows(rows: Sequence[Mapping[str, float]]) -> None:
    for rank, row in enumerate(rows):
        if row["failed"]:
            raise SharedError(f"no rank went on, because rank {rank} raised: see its error")
    for topic, meaning in _IF_DIFFERENT.items():
        # A rank that did not look into a topic sends -1.
        values = [(rank, row[topic]) for rank, row in enumerate(rows) if row.get(topic, -1) >= 0]
        for rank, value in values:
            if value != values[0][1]:
                raise SharedError(f"compared with rank {values[0][0]}, rank {rank} {meaning}")


class Exchange:
    """What follows headers that announced gradients."""

    def __init__(self, ranks: Ranks, headers: list[Header], reducer: Reducer) -> None:
        self.headers, self._ranks, self.reducer = headers, ranks, reducer
        # Where all ranks have one weight and scale, as is usual, nothing has to be multiplied.
        self._unit = max(header.unit for header in headers)
        self.sent, self.is_over = 0, False
        self._present = [False] * len(reducer.parameters)

    def finish(self, found: Gradients | None, settings: int, weights: int) -> Gradients:
        """The sums, for each parameter that has a gradient on some rank."""
        self.send_rest([] if found is None else [found])
        rows = self._trailers([0, settings, weights])
        topics = "failed", "settings", "weights"
        _check_rows([dict(zip(topics, row, strict=True)) for row in rows[:, :3].tolist()])
        examples = sum(header.examples for header in self.headers)
        total = self.reducer.total(rows[:, 3:].any(0).tolist(), self._unit, examples)
        total.loss_scale = max(header.loss_scale for header in self.headers) or None
        return total

    def fail(self) -> None:
        """Sends all that the others wait for, and tells them to drop it."""
        self.send_rest([])
        self._trailers([1, -1, -1])

    def send_rest(self, terms: Sequence[Gradients]) -> None:
        while self.sent < len(self.reducer.buckets):
            self.send_next(terms)

    def send_next(self, terms: Sequence[Gradients]) -> list[int]:
        """Returns the rows of the bucket."""
        rows = self.reducer.buckets[self.sent].rows
        self.reducer.send(self.sent, terms, self._unit)
        self.sent += 1
        for term in terms:
            for row in rows:
                self._present[row] |= term.tensors[row] is not None
        return rows

    def _trailers(self, head: list[int]) -> Tensor:
        self.is_over = True
        trailers = self._ranks.start_gather(as_message(head + self._present))
        self.reducer.wait()
        return trailers()
