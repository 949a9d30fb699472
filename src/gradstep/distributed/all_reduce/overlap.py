"""A backward pass that sends each bucket off as soon as it is full."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from functools import lru_cache, partial

import torch
from torch import Tensor

from gradstep.distributed.all_reduce import buckets, heap
from gradstep.distributed.all_reduce.protocol import Exchange
from gradstep.step.accumulator import Backward
from gradstep.step.gradients import Gradients

_backward_pass_id = torch._C._current_graph_task_id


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
        self._hooked: set[int] = set()
        self._lock = threading.Lock()  # each device has a thread
        self._pass_id: int | None = None

    def run(self, loss: Tensor, backward: Backward) -> None:
        with ExitStack() as hooks:
            if self._missing and loss.requires_grad:
                hooks.enter_context(loss.register_hook(self._begin))
                for missing in self._missing:
                    for row in missing:
                        hook = partial(self._arrive, missing, row)
                        hooks.enter_context(self._reducer.parameters[row].register_hook(hook))
            for row, gradient in enumerate(backward()):
                if row not in self._hooked:
                    self._arrived[row] = gradient
        self._exchange.send_rest(self._terms)

    def _begin(self, gradient: Tensor) -> None:
        self._pass_id = _backward_pass_id()

    def _arrive(self, missing: set[int], row: int, gradient: Tensor | None) -> Tensor | None:
        # A function that calls autograd within its backward sees only part of the gradient.
        if _backward_pass_id() != self._pass_id:
            return None
        exchange, stand_in = self._exchange, None
        with self._lock:
            if self._frees and gradient is not None and not gradient.is_sparse:
                stand_in = _stand_in(gradient.shape, gradient.dtype, gradient.device)
                gradient = self._reducer.heap.tidy(gradient, row) if gradient.is_cpu else gradient
            self._arrived[row] = gradient
            self._hooked.add(row)
            missing.discard(row)
            while exchange.sent < len(self._missing) and not self._missing[exchange.sent]:
                for sent in exchange.send_next(self._terms):
                    self._arrived[sent] = None
        return stand_in


@lru_cache(maxsize=1024)
def _stand_in(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """What autograd keeps in a gradient's place. It takes no memory."""
    return torch.zeros((), dtype=dtype, device=device).expand(shape)
