"""What pass 1 found."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradstep.kernels.executor import NORM, Statistics

Part = tuple[float | Tensor, Statistics]


class Measurement:
    """The global norm and each row's statistics, left on their device until someone reads them."""

    __slots__ = ("_arrived", "_host_norm", "_statistics", "limit", "norm", "ready")

    def __init__(self, norm: float | Tensor, statistics: Statistics, limit: float) -> None:
        """A step is skipped unless `norm` is at most `limit`, which is finite."""
        self.limit = limit
        self.norm = self._host_norm = norm
        self._statistics = statistics
        self._arrived: torch.Event | None = None
        self.ready = type(norm) is float  # whether reading needs no wait
        if not self.ready and isinstance(norm, Tensor) and not norm.is_cpu:
            # Reading the device's copy would also wait for whatever is queued after this step.
            self._host_norm = norm.to("cpu", non_blocking=True)
            self._arrived = torch.accelerator.current_stream(norm.device).record_event()

    def read_norm(self) -> float:
        if self._arrived is not None:
            self._arrived.synchronize()
            self._arrived = None
        return float(self._host_norm)

    def is_accepted(self) -> bool:
        return (self.norm if self.ready else self.read_norm()) <= self.limit  # type: ignore[return-value]

    def read_statistics(self) -> NDArray[np.float64]:
        self.read_norm()  # the reader may be on another stream
        statistics = _as_array(self._statistics)
        return statistics.cpu().numpy() if isinstance(statistics, Tensor) else statistics

    def __reduce__(self) -> tuple[Any, ...]:
        """An event cannot be copied."""
        return Measurement, (self.read_norm(), self.read_statistics(), self.limit)


def merge(parts: Sequence[Part], reduce: Callable[[Tensor], Tensor] | None) -> Part:
    """Joins the findings of several executors and then, through `reduce`, of several ranks."""
    norms: list[Any] = [norm for norm, _ in parts]
    if reduce is None and all(type(norm) is float for norm in norms):
        return math.hypot(*norms), sum(_as_array(statistics) for _, statistics in parts)  # type: ignore[return-value]
    found = [torch.as_tensor(_as_array(statistics)) for _, statistics in parts]
    device = max((statistics.device for statistics in found), key=lambda d: d.type != "cpu")
    statistics = torch.stack([x.to(device, non_blocking=True) for x in found]).sum(0)
    if reduce is not None:
        statistics = reduce(statistics)
    norm = safe_norm(statistics[:, NORM])
    return norm.item() if norm.is_cpu else norm, statistics


def _as_array(statistics: Statistics) -> NDArray[np.float64] | Tensor:
    if isinstance(statistics, bytes):
        return np.frombuffer(bytearray(statistics)).reshape(-1, 3)
    return statistics


def join_shards(statistics: Tensor) -> Tensor:
    """The statistics of whole tensors, from those of their shards along the first dimension."""
    norms, sums, maxima = statistics.unbind(2)
    return torch.stack([safe_norm(norms), sums.sum(0), maxima.amax(0)], 1)


def safe_norm(x: Tensor) -> Tensor:
    """The norm along the first dimension of numbers that are not negative, without overflow."""
    largest = x.amax(0).nan_to_num(1.0, 1.0).clamp(min=torch.finfo(x.dtype).tiny)
    return torch.linalg.vector_norm(x / largest, dim=0) * largest  # type: ignore[no-any-return]
