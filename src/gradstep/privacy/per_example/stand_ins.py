"""Changes what a graph saved, for a while, where its true values would hide something."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from gradstep.compat.internals import is_zero_tensor, saved_records
from gradstep.kernels.checks import span
from gradstep.privacy.per_example.graph import Graph

_ONLY_COMPARE = ("Minimum", "Maximum", "Clamp", "Hardtanh", "Threshold")


@contextmanager
def finite_saved_tensors(graph: Graph) -> Iterator[None]:
    """Finite numbers stand in for NaNs and infinities.

    The stand-ins reach only the gradient of the example that they belong to. A mask of -inf, which
    a sound example may have, works as before.
    """
    with ExitStack() as undo:
        for node, kind in zip(graph.nodes, graph.kinds, strict=True):
            for name, saved in () if kind.startswith(_ONLY_COMPARE) else saved_tensors(node):
                memory = _memory(saved)
                if not (memory.sum().isfinite() or memory.isfinite().all()):
                    undo.callback(memory.copy_, memory.clone())
                    memory.nan_to_num_(*_finite(kind, name))
        yield


@contextmanager
def zeros_filled(graph: Graph) -> Iterator[bool]:
    """Uneven numbers stand in for trainable factors that are all zero. Says if there are any."""
    with ExitStack() as undo:
        found = False
        for node in graph.nodes:
            for _, saved in saved_tensors(node):
                if saved.requires_grad and _is_zero(memory := _memory(saved)):
                    undo.callback(memory.copy_, memory.clone())
                    memory.copy_(torch.arange(len(memory), device=memory.device).cos() / 8)
                    found = True
        yield found


def _is_zero(memory: Tensor) -> bool:
    return not (memory[0].item() or memory.any())


def _memory(saved: Tensor) -> Tensor:
    """As plain memory, which an expanded tensor is not. `.data` has no version counter."""
    return saved.data.as_strided((span(saved),), (1,))


def _finite(kind: str, name: str) -> tuple[float, float, float]:
    """For NaN, inf and -inf. Ones are safe to divide by, but attention would exponentiate them."""
    if "Attention" not in kind:
        return 1, 1e4, -1e4
    return 0, 0, -1e4 if name.endswith(("mask", "bias")) else 0


def saved_tensors(node: Any) -> Iterator[tuple[str, Tensor]]:
    for name, record in saved_records(node):
        x = record.data
        is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout is torch.strided
        if is_plain and x.is_floating_point() and x.numel() and not is_zero_tensor(x):
            is_python_number = x.dtype is torch.float64 and not (x.dim() or x.requires_grad)
            yield from [] if is_python_number else [(name, x)]
