"""The CUDA back end. It only queues work: the norm, the clip and the skip stay on the device."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradstep.kernels.cuda import kernels
from gradstep.kernels.cuda.source import span_function, triton_dtype
from gradstep.kernels.executor import NORM, Executor, Inputs, Launch, Row
from gradstep.kernels.trace import Program

MOST_REGISTERS = 128  # for a thread. With more, under a quarter of a card's threads run at once.
# With no fused multiply-add, each operation rounds as it does on the CPU.
OPTIONS: dict[str, Any] = {"num_warps": kernels.WARPS, "enable_fp_fusion": False}


def update_options(program: Program) -> dict[str, Any]:
    """Decoding and coding two float64 elements at once would not fit a thread's registers."""
    is_heavy = program.work is torch.float64 and bool(program.scales)
    limit = {} if torch.version.hip else {"maxnreg": MOST_REGISTERS}
    return OPTIONS | limit | {"num_warps": kernels.WARPS * (2 if is_heavy else 1)}


class TritonExecutor(Executor):
    def __init__(self, rows: dict[int, Row], inputs: Inputs, is_stage: bool = False) -> None:
        super().__init__(rows, inputs, is_stage)
        self._device = next(iter(rows.values())).weight.device
        self._runtime = torch.get_device_module(self._device)
        layout, owners = self._lay_out()
        self._width = layout.shape[1]
        self._layout, self._owners = self._upload(layout), self._upload(owners)
        self._updates: dict[tuple[bool, bool], list[tuple[Any, ...]]] = {}

    def measure(self) -> tuple[Tensor, Tensor]:
        layout, width = self._layout, self._width
        with self._on_device():
            self._refuse_capture()
            self._keep_alive()
            inputs = self.inputs.uploaded[self._device] = self._upload(self.inputs.block)
            partials = layout.new_empty((len(self._owners), 3), dtype=torch.float64)
            statistics = partials.new_empty((len(layout), 3))
            for variant, (first, count) in self._chunks.items():
                dtype = triton_dtype(self.inputs.gradient_dtype(variant.dtype))
                kernels.measure[(count,)](
                    layout, width, self._owners, first, inputs, partials, dtype, **OPTIONS
                )
            kernels.total[(len(layout),)](layout, width, partials, statistics, **OPTIONS)
        return statistics[-1, NORM], statistics[:-1]

    def launches(self, norm: float | Tensor) -> list[Launch]:
        key = self.inputs.widened, self.inputs.some_idle
        if key not in self._updates:
            self._updates[key] = [
                (*self._chunks[variant], span_function(program), moves, update_options(program))
                for variant, moves in self.passes()
                if variant in self._chunks
                for program in [self.program(variant, moves)]
            ]
        norm = torch.as_tensor(norm, dtype=torch.float64).to(self._device, non_blocking=True)
        return [partial(self._update, self._updates[key], norm)]

    def _update(self, updates: list[tuple[Any, ...]], norm: Tensor) -> None:
        table = self._layout, self._width, self._owners
        inputs = self.inputs.uploaded[self._device]
        with self._on_device():
            for first, count, span, moves, options in updates:
                kernels.update[(count,)](*table, first, inputs, norm, span, moves, **options)

    def _lay_out(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The kernels' `layout`, and the row that owns each chunk. A variant's chunks adjoin."""
        addresses, inputs = self.addresses(), self.inputs
        layout = np.zeros(
            (len(addresses) + 1, kernels.ADDRESSES.value + addresses.shape[1]), np.int64
        )
        layout[:-1, kernels.ADDRESSES.value :] = addresses
        self._chunks, end = {}, 0
        for variant, indices in self.variants.items():
            start = end
            for i in indices:
                size, first = self.rows[i].weight.numel(), end
                end += -(-size // kernels.CHUNK_SIZE.value)
                aligned = not (addresses[i] % 16).any()
                places = inputs.places(i, self.rows[i].group)
                layout[i, : kernels.ADDRESSES.value] = first, end, size, *places, aligned
            if end > start:
                self._chunks[variant] = start, end - start
        layout[-1, kernels.END_CHUNK.value] = end
        order = [i for indices in self.variants.values() for i in indices]
        counts = layout[order, kernels.END_CHUNK.value] - layout[order, kernels.FIRST_CHUNK.value]
        return layout, np.repeat(np.array(order, np.int64), counts)

    def _upload(self, array: NDArray[np.int64]) -> Tensor:
        """From a pinned copy, which torch does not reuse before the transfer is done."""
        if self._device.type == "cpu":
            return torch.tensor(array)
        return torch.from_numpy(array).pin_memory().to(self._device, non_blocking=True)

    def _refuse_capture(self) -> None:
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a step cannot be captured in a CUDA graph: its counts, rates and loss scale live "
                "on the host, and would stand still. Capture the forward and backward passes only."
            )

    def _keep_alive(self) -> None:
        """Gradients are let go before the kernels run, and may come from another stream's pool."""
        if self._device.type != "cpu":
            stream = self._runtime.current_stream()
            gradients = map(self.inputs.gradients.__getitem__, self.rows)
            for tensor in (self._layout, self._owners, *gradients):
                if tensor is not None:
                    tensor.record_stream(stream)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """Triton launches on the current device. Its interpreter is NumPy, which warns of NaNs."""
        is_cpu = self._device.type == "cpu"
        with (
            nullcontext() if is_cpu else self._runtime.device(self._device),
            np.errstate(all="ignore"),
        ):
            yield
