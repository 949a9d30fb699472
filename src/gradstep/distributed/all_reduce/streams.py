"""Orders the streams on which a backward pass makes gradients with the one that sends them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from gradstep.compat.internals import sparse_parts


def current_stream(device: torch.device) -> torch.Stream | None:
    accelerator = torch.accelerator.current_accelerator()
    is_on_it = accelerator is not None and device.type == accelerator.type
    return torch.accelerator.current_stream(device) if is_on_it else None


class Streams:
    """Autograd runs a layer's backward pass, and its hooks, on the stream of its forward pass.

    Buckets are packed on the caller's streams, where the last step read them, and where earlier
    gradients were accumulated.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        found = {device: current_stream(device) for device in devices}
        self._callers = {device: x for device, x in found.items() if x is not None}
        self._arrivals = defaultdict[int, list[tuple[torch.Stream, torch.Event]]](list)

    def note(self, gradient: Tensor, bucket: int) -> None:
        """Called on the stream that has made the gradient."""
        if (caller := self._callers.get(gradient.device)) is None:
            return
        if (own := current_stream(gradient.device)) is not None and own != caller:
            self._arrivals[bucket].append((caller, own.record_event()))
            # Or its stream would use the memory again once it is freed, before it has been packed.
            for part in sparse_parts(gradient) if gradient.is_sparse else [gradient]:
                part.record_stream(caller)

    @contextmanager
    def packing(self, bucket: int) -> Iterator[None]:
        with ExitStack() as streams:
            for caller in self._callers.values():
                streams.enter_context(caller)
            for caller, arrival in self._arrivals.pop(bucket, ()):
                caller.wait_event(arrival)
            yield
