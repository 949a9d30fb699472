"""The buckets of one optimizer, in the order in which a backward pass fills them."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import compress

import torch
from torch import Tensor

from gradstep.distributed.all_reduce.buckets import Bucket, runs
from gradstep.distributed.all_reduce.heap import Heap
from gradstep.distributed.all_reduce.partition import ShardSpec
from gradstep.distributed.all_reduce.shared_memory import SharedBucket
from gradstep.distributed.ranks import Ranks
from gradstep.distributed.spread import spread_of
from gradstep.kernels.element import working_dtype
from gradstep.step.gradients import Gradients


class Reducer:
    """Carries the gradients of the parameters that are `travelling`, and their new weights back."""

    @torch.inference_mode(False)  # the buffers outlive an evaluation
    def __init__(
        self,
        parameters: list[Tensor],
        travelling: Sequence[bool],
        ranks: Ranks,
        specs: Mapping[Tensor, ShardSpec] | None,
        with_squares: bool,
        shared_memory: bool,
    ) -> None:
        self.parameters = parameters
        kind = SharedBucket if shared_memory else Bucket
        self._meet = ranks.meet if shared_memory else lambda: None
        self.buckets: list[Bucket] = []
        self._squares: list[Bucket] = []
        self._weights: list[Bucket] = []
        last_first = reversed(list(compress(enumerate(parameters), travelling)))
        for run in runs(last_first, sharded=specs is not None):
            like, dtype = {i: parameters[i] for i in run}, parameters[run[0]].dtype
            self.buckets.append(bucket := kind(like, working_dtype(dtype), ranks, specs))
            if with_squares:  # float32 could not hold the square of every finite gradient
                self._squares.append(kind(like, torch.float64, ranks, specs))
            if specs is not None:
                is_wide = dtype is bucket.flat.dtype
                self._weights.append(bucket if is_wide else kind(like, dtype, ranks, specs))
        self.heap = Heap()
        self._under_way = deque[Bucket]()
        self._sums = self._own_views(self.buckets)
        self._spreads = self._own_views(self._squares) if with_squares else None

    @torch.no_grad()
    def send(self, number: int, terms: Sequence[Gradients], unit: float) -> None:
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
            self._under_way.popleft().finish_sum()

    @torch.no_grad()
    def wait(self) -> None:
        self._under_way.clear()
        self._meet()
        for bucket in self.buckets + self._squares:
            bucket.finish_sum()
        if not self._weights:  # each rank has summed its stretch for all
            self._meet()

    @torch.no_grad()
    def total(self, present: Sequence[bool], unit: float, examples: float) -> Gradients:
        for bucket, squares in zip(self.buckets, self._squares, strict=False):
            spread_of(bucket.own, squares.own, examples)
        tensors = [total if here else None for total, here in zip(self._sums, present, strict=True)]
        return Gradients(self.parameters, tensors, unit, examples, spreads=self._spreads)

    @torch.no_grad()
    def gather_weights(self) -> None:
        for bucket in self._weights:
            bucket.start_gather(self.parameters)
        self._meet()
        for bucket in self._weights:
            bucket.finish_gather(self.parameters)

    def _own_views(self, buckets: list[Bucket]) -> list[Tensor | None]:
        """By index. A tensor that another rank owns is an empty one here."""
        views: list[Tensor | None] = [None] * len(self.parameters)
        for bucket in buckets:
            own = bucket.own_views()
            for index in bucket.rows:
                views[index] = own[index] if index in own else bucket.flat.new_empty(0)
        return views
