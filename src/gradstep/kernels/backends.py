"""Chooses the executor for a tensor. A compiler is imported only when a tensor needs it."""

from collections.abc import Iterable

import torch

from gradstep.kernels.eager import EagerExecutor
from gradstep.kernels.executor import Executor

BACKENDS = ("numba", "eager")


def resolve(requested: str, device: torch.device) -> str:
    """The back end that serves `device`. One that was asked for and cannot do so raises."""
    if requested == "auto":
        return "numba" if device.type == "cpu" else "eager"
    if requested not in BACKENDS:
        raise ValueError(f"backend must be 'auto' or one of {BACKENDS}, not {requested!r}")
    if requested == "numba" and device.type != "cpu":
        raise ValueError(f"backend='numba' runs on the CPU, but a parameter is on {device}")
    return requested


def name_in_use(requested: str, devices: Iterable[torch.device]) -> str:
    """For a model on several kinds of device, the most specialised of their back ends."""
    names = {resolve(requested, device) for device in set(devices)}
    return min(names, key=BACKENDS.index, default="eager")


def executor_class(backend: str, dtype: torch.dtype) -> type[Executor]:
    if backend == "numba":
        from gradstep.kernels.numba_executor import NumbaExecutor
        from gradstep.kernels.numba_kernels import supports

        if supports(dtype):
            return NumbaExecutor
    return EagerExecutor
