"""A backward pass that sends each bucket off as soon as it is full."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from torch import Tensor

from gradstep.distributed.all_reduce import buckets, heap
from gradstep.distributed.all_reduce.protocol import Exchange
from gradstep.distributed.all_reduce.streams import Streams
from gradstep.step.gradients import Gradients


def is_worth_overlapping(parameters: Sequence[Tensor]) -> bool:
    """For one bucket of small tensors, meeting before the pass would only add a wait."""
    return sum(map(Tensor.numel, parameters)) >= buckets.BUCKET_SIZE or _are_large(parameters)


def _are_large(parameters: Sequence[Tensor]) -> bool:
    """On average. A hook on a gradient costs as much as sending a small one."""
    return sum(map(Tensor.numel, parameters)) > heap.SMALL * len(parameters)


class Overlapped:
    """Fills the last of `terms`, and frees its gradients as they go.

    Holding them all beside the buckets would double their memory.
    """

    def __init__(self, exchange: Exchange, terms: Sequence[Gradients]) -> None:
        self._exchange, self._terms, self._reducer = exchange, terms, exchange.reducer
        parameters, in_order = self._reducer.parameters, self._reducer.buckets
        self._arrived: list[Tensor | None] = [None] * len(parameters)
        terms[-1].tensors = self._arrived
        # The last bucket is full only when the pass ends, so its hooks would only free memory.
        self._frees = _are_large([parameters[row] for bucket in in_order for row in bucket.rows])
        self._missing = [
            {row for row in bucket.rows if parameters[row].requires_grad}
            for bucket in (in_order if self._frees else in_order[:-1])
        ]
        self._streams = Streams(self._reducer.devices)
        self._lock = threading.Lock()  # each device has a thread

    def run(self, backward: Callable[[], list[Tensor | None]]) -> None:
        with ExitStack() as hooks:
            for bucket, missing in enumerate(self._missing):
                for row in missing:
                    register = self._reducer.parameters[row].register_post_accumulate_grad_hook
                    hooks.enter_context(register(partial(self._arrive, bucket, row)))
            for row, gradient in enumerate(backward()):
                if gradient is not None:
                    self._arrived[row] = gradient
        while self._exchange.sent < len(self._reducer.buckets):
            self._send_next()
        self._exchange.send_rest(self._terms)

    def _arrive(self, bucket: int, row: int, parameter: Tensor) -> None:
        exchange, gradient, parameter.grad = self._exchange, parameter.grad, None
        missing = self._missing[bucket]
        with self._lock:
            if row not in missing:
                raise RuntimeError(
                    "a custom autograd function has reached a weight that the rest of the graph "
                    "uses too, so its gradient was sent too early. Call opt.backward and opt.step "
                    "in the place of opt.minimize."
                )
            if gradient is not None:
                self._streams.note(gradient, bucket)
                if self._frees and gradient.is_cpu and not gradient.is_sparse:
                    gradient = self._reducer.heap.tidy(gradient, row)
            self._arrived[row] = gradient
            missing.discard(row)
            while exchange.sent < len(self._missing) and not self._missing[exchange.sent]:
                self._send_next()

    def _send_next(self) -> None:
        with self._streams.packing(self._exchange.sent):
            for row in self._exchange.send_next(self._terms):
                self._arrived[row] = None
