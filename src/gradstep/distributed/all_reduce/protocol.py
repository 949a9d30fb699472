"""The messages of one step: a header, the buckets in their order, and a trailer.

Every rank sends the same sequence, whatever it computed, and whether or not it sends during its
backward pass. A fault on one rank travels in the header or the trailer, so that all ranks raise.
"""

from collections.abc import Sequence

from torch import Tensor

from gradstep.distributed.all_reduce.reducer import Reducer
from gradstep.distributed.header import Header, check_rows
from gradstep.distributed.ranks import Ranks, as_message
from gradstep.step.gradients import Gradients


class Exchange:
    """What follows headers that announced gradients."""

    def __init__(self, ranks: Ranks, headers: list[Header], reducer: Reducer) -> None:
        self.headers, self._ranks, self.reducer = headers, ranks, reducer
        # Where all ranks have one weight and scale, as is usual, nothing has to be multiplied.
        self._unit = max(header.unit for header in headers)
        self.sent, self.is_over, self.weights_differ = 0, False, False
        self._present = [False] * len(reducer.parameters)

    def finish(self, found: Gradients | None, settings: int, weights: int) -> Gradients:
        """The sums, for each parameter that has a gradient on some rank."""
        self.send_rest([] if found is None else [found])
        rows = self._trailers([0, settings, weights])
        heads = rows[:, :3].tolist()
        check_rows([{"failed": failed, "settings": theirs} for failed, theirs, _ in heads])
        self.weights_differ = any(theirs != weights for _, _, theirs in heads)
        examples = sum(header.examples for header in self.headers)
        total = self.reducer.total(rows[:, 3:].any(0).tolist(), self._unit, examples)
        total.loss_scale = max(header.loss_scale for header in self.headers) or None
        return total

    def fail(self) -> None:
        """Sends all that the others wait for, and tells them to drop it."""
        self.send_rest([])
        self._trailers([1, 0, 0])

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
