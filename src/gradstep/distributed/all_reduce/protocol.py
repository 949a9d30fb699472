"""The messages of one step: a header, the buckets in their order, and a trailer.

The trailer announces what follows it: sparse gradients, and whatever else is in no bucket.

Every rank sends the same sequence, whatever it computed, and whether or not it sends during its
backward pass. A fault on one rank travels in the header or the trailer, so that all ranks raise.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from gradstep.distributed.all_reduce.reducer import Reducer
from gradstep.distributed.all_reduce.sparse import SparseTerms
from gradstep.distributed.header import Header, check_rows
from gradstep.distributed.ranks import Ranks
from gradstep.kernels.element import upcast
from gradstep.step.gradients import Gradients


class Exchange:
    """What follows headers that announced gradients."""

    def __init__(
        self, ranks: Ranks, headers: list[Header], reducer: Reducer, names: Sequence[str]
    ) -> None:
        self.headers, self._ranks, self.reducer = headers, ranks, reducer
        # Where all ranks have one weight and scale, as is usual, nothing has to be multiplied.
        self._unit = max(header.unit for header in headers)
        self._factors = [x.unit / self._unit if x.has_gradients else 1 for x in headers]
        self._examples = sum(header.examples for header in headers)
        self.sent, self.is_over, self.weights_differ = 0, False, False
        self._is_dense = bytearray(len(reducer.parameters))
        self._sparse = SparseTerms(ranks, reducer.parameters, names)
        self._unbucketed: list[Gradients] | None = None  # the terms, for the rows in no bucket

    def finish(self, found: Gradients | None, settings: int, weights: int) -> Gradients:
        """The sums, for each parameter that has a gradient on some rank."""
        self.send_rest([] if found is None else [found])
        rows = self._trailers([0, settings, weights])
        heads = rows[:, :3].tolist()
        check_rows([{"failed": failed, "settings": theirs} for failed, theirs, _ in heads])
        self.weights_differ = any(theirs != weights for _, _, theirs in heads)
        codes, sparse = rows[:, 3:], {}
        if (sizes := codes >> 1).any():
            for row in np.flatnonzero(sizes.any(0)).tolist():
                sparse[row] = self._sparse.total(row, sizes[:, row].tolist())
        is_dense = (codes & 1).max(0).tolist()
        self.reducer.sum_unbucketed(is_dense, self._unbucketed or [], self._unit)
        total = self.reducer.total(is_dense, sparse, self._unit, self._examples)
        total.loss_scale = max(header.loss_scale for header in self.headers) or None
        return total

    def fail(self) -> None:
        """Sends all that the others wait for, and tells them to drop it."""
        self.send_rest([])
        self._trailers([1, 0, 0])

    def send_rest(self, terms: Sequence[Gradients]) -> None:
        while self.sent < len(self.reducer.buckets):
            self.send_next(terms)
        if self._unbucketed is None:
            self._unbucketed = self._without_sparse(terms, self.reducer.unbucketed)

    def send_next(self, terms: Sequence[Gradients]) -> list[int]:
        """Returns the rows of the bucket."""
        rows = self.reducer.buckets[self.sent].rows
        self.reducer.send(self.sent, self._without_sparse(terms, rows), self._unit, self._factors)
        self.sent += 1
        return rows

    def _without_sparse(self, terms: Sequence[Gradients], rows: Sequence[int]) -> list[Gradients]:
        """Keeps the sparse gradients in these rows back, and notes the dense ones."""
        result = list(terms)
        for position, term in enumerate(terms):
            for row in rows:
                if (tensor := term.tensors[row]) is None:
                    continue
                if not tensor.is_sparse:
                    self._is_dense[row] = True
                    continue
                if result[position] is term:
                    result[position] = replace(term, tensors=list(term.tensors))
                if self.reducer.reads_spread[row]:
                    self._is_dense[row], dense = True, upcast(tensor).to_dense()
                else:
                    self._sparse.add(row, tensor, term.unit / self._unit)
                    dense = None
                result[position].tensors[row] = dense
        return result

    def _trailers(self, head: list[int]) -> NDArray[np.int64]:
        codes = np.frombuffer(self._is_dense, np.uint8).astype(np.int64)
        for row, size in self._sparse.sizes().items():
            codes[row] += 2 * size
        self.is_over = True
        trailers = self._ranks.gather_array(np.concatenate([head, codes]))
        self.reducer.wait(self._factors, self._examples, has_failed=bool(trailers[:, 0].any()))
        return trailers
