"""Chooses the executor for a tensor. A compiler is imported only when a tensor needs it."""

import warnings
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec

import torch

from gradstep.kernels.eager import EagerExecutor, EagerSparseExecutor
from gradstep.kernels.executor import Executor

BACKENDS = ("triton", "numba", "eager")


def resolve(requested: str, device: torch.device) -> str:
    """The back end that serves `device`. One that was asked for and cannot do so raises."""
    if requested == "auto":
        if device.type == "cuda" and not _triton_obstacle(device):
            return "triton"
        return "numba" if numba_serves(device) else "eager"
    if requested not in BACKENDS:
        raise ValueError(f"backend must be 'auto' or one of {BACKENDS}, not {requested!r}")
    if requested == "numba" and device.type != "cpu":
        raise ValueError(f"backend='numba' runs on the CPU, but a parameter is on {device}")
    if requested == "numba" and not _numba_compiles():
        raise RuntimeError("backend='numba' cannot run while NUMBA_DISABLE_JIT is set")
    if requested == "triton" and (obstacle := _triton_obstacle(device)):
        raise RuntimeError(f"backend='triton' cannot run on {device}: {obstacle}")
    return requested


def numba_serves(device: torch.device) -> bool:
    """For the kernels beside the step's, which have no Triton form."""
    return device.type == "cpu" and _numba_compiles()


def name_in_use(requested: str, tensors: Iterable[torch.Tensor]) -> str:
    """For a model on several kinds of device, the most specialised of their back ends."""
    kinds = {
        (resolve(requested, at), dtype) for at, dtype in {(x.device, x.dtype) for x in tensors}
    }
    names = {name for name, dtype in kinds if executor_class(name, dtype) is not EagerExecutor}
    return min(names, key=BACKENDS.index, default="eager")


def executor_class(backend: str, dtype: torch.dtype) -> type[Executor]:
    if backend == "triton":
        from gradstep.kernels.cuda.executor import TritonExecutor

        return TritonExecutor
    if backend == "numba":
        from gradstep.kernels.cpu import target
        from gradstep.kernels.cpu.executor import NumbaExecutor

        if target.supports(dtype):
            return NumbaExecutor
    return EagerExecutor


def sparse_executor_class(dense: type[Executor], weight: torch.Tensor) -> type[Executor]:
    """For a parameter whose dense gradient would go to `dense`."""
    if dense.is_atomic and weight.is_contiguous():
        from gradstep.kernels.cpu.sparse import NumbaSparseExecutor

        return NumbaSparseExecutor
    return EagerSparseExecutor


def _numba_compiles() -> bool:
    from gradstep.kernels.cpu import target

    return target.compiles()


def _triton_obstacle(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return "it serves CUDA devices"
    if not _has_triton():
        return "Triton is not installed"
    if device.type == "cpu":
        return None if _is_interpreted() else "set TRITON_INTERPRET=1 before Triton is imported"
    if _is_interpreted():
        return "under TRITON_INTERPRET=1 it can reach only the CPU's memory"
    return _compiler_obstacle(device)


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


def _is_interpreted() -> bool:
    """Triton decides this for each function as it is defined, and its own come first."""
    import triton

    return not isinstance(triton.language.sum, triton.JITFunction)


@cache
def _compiler_obstacle(device: torch.device) -> str | None:
    if torch.cuda.get_device_capability(device) < (7, 0):
        return "the GPU is older than Triton supports"
    import triton

    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        obstacle = f"Triton, which needs a C compiler and Python's headers, cannot start: {error}"
        warnings.warn(f"{obstacle}. backend='auto' takes the slower eager one.", stacklevel=2)
        return obstacle
    return None
