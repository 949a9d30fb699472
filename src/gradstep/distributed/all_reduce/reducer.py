"""The buckets of one optimizer, in the order in which a backward pass fills them."""

from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import compress

import torch
from torch import Tensor

from gradstep.distributed.all_reduce.buckets import Bucket, runs
from gradstep.distributed.all_reduce.heap import Heap
from gradstep.distributed.all_reduce.partition import ShardSpec
from gradstep.distributed.all_reduce.shared_memory import SharedBucket
from gradstep.distributed.all_reduce.sparse import gather_stored
from gradstep.distributed.ranks import Ranks
from gradstep.distributed.spread import spread_of
from gradstep.kernels.element import HALF, working_dtype
from gradstep.step.gradients import Gradients


class Reducer:
    """Carries the gradients of the parameters that are `travelling`, and their new weights back.

    The `tables`, which are expected to get sparse gradients, are in no bucket. If each rank has
    one gradient that `is_narrow`, it travels in half precision where that saves bytes.
    """

    @torch.inference_mode(False)  # the buffers outlive an evaluation
    def __init__(
        self,
        parameters: list[Tensor],
        travelling: Sequence[bool],
        ranks: Ranks,
        specs: Mapping[Tensor, ShardSpec] | None,
        reads_spread: Sequence[bool],
        tables: Collection[int],
        is_narrow: bool,
        shared_memory: bool,
    ) -> None:
        self.parameters, self.reads_spread = parameters, reads_spread
        self._ranks, self._specs, with_squares = ranks, specs, any(reads_spread)
        self.unbucketed = [i for i in sorted(tables) if travelling[i] and not reads_spread[i]]
        self._spares: dict[tuple[int, torch.dtype], Bucket] = {}
        self._stored: dict[int, Tensor | None] = {}  # indices of this step's tables; None is all
        kind = SharedBucket if shared_memory else Bucket
        self._meet = ranks.meet if shared_memory else lambda: None
        self.buckets: list[Bucket] = []
        self._squares: list[Bucket] = []
        self._weights: list[Bucket] = []
        carried = compress(enumerate(parameters), travelling)
        last_first = reversed([(i, p) for i, p in carried if i not in self.unbucketed])
        for run in runs(last_first, sharded=specs is not None):
            like, dtype = {i: parameters[i] for i in run}, parameters[run[0]].dtype
            # Among more ranks the sums would travel too, and on a GPU the room would double.
            is_pair = ranks.size == 2 and parameters[run[0]].is_cpu
            pays = shared_memory or specs is not None or is_pair
            widens = is_narrow and dtype in HALF and pays and not with_squares
            bucket = kind(like, dtype if widens else working_dtype(dtype), ranks, specs, widens)
            self.buckets.append(bucket)
            if with_squares:  # float32 could not hold the square of every finite gradient
                self._squares.append(kind(like, torch.float64, ranks, specs))
            if specs is not None:
                is_alike = dtype is bucket.flat.dtype
                self._weights.append(bucket if is_alike else kind(like, dtype, ranks, specs))
        self.is_narrow = any(x.flat.dtype in HALF for x in self.buckets)
        self.devices = {p.device for p in parameters}
        self.heap = Heap()
        self._under_way = deque[Bucket]()
        self._sums = self._own_views(self.buckets)
        self._spreads = self._own_views(self._squares) if with_squares else None

    @torch.no_grad()
    def send(
        self, number: int, terms: Sequence[Gradients], unit: float, factors: Sequence[float]
    ) -> None:
        """Starts to sum one bucket over the ranks, in multiples of `unit`."""
        bucket = self.buckets[number]
        packed = bucket.pack([(term.tensors, term.unit / unit) for term in terms])
        if self._squares:
            examples, squares = sum(term.examples for term in terms), self._squares[number]
            squares.start_sum(squares.flat.copy_(packed).square_().mul_(examples and 1 / examples))
        bucket.start_sum(packed)
        # Until a bucket is finished, the gradient that it was sent from cannot be freed.
        self._under_way.append(bucket)
        while self._under_way and self._under_way[0].has_arrived():
            self._under_way.popleft().finish_sum(factors)

    @torch.no_grad()
    def wait(self, factors: Sequence[float], examples: float, has_failed: bool) -> None:
        """Comes after the trailers, by which all ranks have packed their buckets."""
        self._under_way.clear()
        for bucket in self.buckets + self._squares:
            bucket.finish_sum(factors)
        for bucket, squares in zip(self.buckets, self._squares, strict=False):
            spread_of(bucket.summed_here, squares.summed_here, examples)
        # Each rank has summed its stretch for all. After Ctrl-C, some may have left already.
        if self._specs is None and not has_failed:
            self._meet()

    @torch.no_grad()
    def sum_unbucketed(
        self, is_dense: Sequence[float], terms: Sequence[Gradients], unit: float
    ) -> None:
        """A table may get a dense gradient after all, as when it is tied to the output layer."""
        for row in self.unbucketed:
            if is_dense[row]:
                bucket = self._spare(row, working_dtype(self.parameters[row].dtype))
                bucket.start_sum(bucket.pack([(x.tensors, x.unit / unit) for x in terms]))
                bucket.finish_sum()
                self._sums[row] = self._own_views([bucket])[row]

    @torch.no_grad()
    def total(
        self, is_dense: Sequence[float], sparse: Mapping[int, Tensor], unit: float, examples: float
    ) -> Gradients:
        tensors = [x if here else None for x, here in zip(self._sums, is_dense, strict=True)]
        self._stored = {
            row: None if is_dense[row] else sparse[row].indices()
            for row in self.unbucketed
            if is_dense[row] or row in sparse
        }
        for row, own in sparse.items():
            if self._specs is not None:
                own = self._specs[self.parameters[row]].piece(own, self._ranks.rank)
            dense = tensors[row]  # which other ranks may be reading
            tensors[row] = own if dense is None else dense.add(own.to(dense.device))
        return Gradients(self.parameters, tensors, unit, examples, spreads=self._spreads)

    @torch.no_grad()
    def gather_weights(self, is_sparse: Callable[[Tensor], bool]) -> None:
        """`is_sparse` tells whether a parameter's rule moves only what its gradient stores."""
        assert self._specs is not None
        for bucket in self._weights:
            bucket.start_gather(self.parameters)
        self._meet()
        for bucket in self._weights:
            bucket.finish_gather(self.parameters)
        for row, indices in self._stored.items():
            if is_sparse(table := self.parameters[row]) and indices is not None:
                gather_stored(self._ranks, table, indices, self._specs[table])
            else:
                (bucket := self._spare(row, table.dtype)).start_gather(self.parameters)
                bucket.finish_gather(self.parameters)

    @torch.inference_mode(False)
    def _spare(self, row: int, dtype: torch.dtype) -> Bucket:
        if (row, dtype) not in self._spares:
            like = {row: self.parameters[row]}
            self._spares[row, dtype] = Bucket(like, dtype, self._ranks, self._specs)
        return self._spares[row, dtype]

    def _own_views(self, buckets: list[Bucket]) -> list[Tensor | None]:
        """By index. A tensor that another rank owns is an empty one here."""
        views: list[Tensor | None] = [None] * len(self.parameters)
        for bucket in buckets:
            own = bucket.totals()
            for index in bucket.rows:
                views[index] = own[index] if index in own else bucket.total.new_empty(0)
        return views
