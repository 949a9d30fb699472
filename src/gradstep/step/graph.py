"""What a loss's autograd graph shows before it is differentiated."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

_NODES: Any = torch._C._functions
_LEAF = _NODES.AccumulateGrad
# Asking a node for its dtype is the dear part of the walk. These common ones have their input's.
_KEEP_DTYPE = {
    getattr(_NODES, f"{name}Backward0")
    for name in (
        *("Addmm", "Mm", "Bmm", "Convolution", "Relu", "Gelu", "Tanh", "NllLoss"),
        *("T", "Transpose", "View", "UnsafeView", "Expand", "Clone"),
    )
}
_casting_regions = WeakKeyDictionary[type, bool]()


def inspect_graph(outputs: Iterable[Tensor], find_fp16: bool) -> bool:
    """Refuses a graph that hides parameters. With `find_fp16`, says whether it holds fp16."""
    nodes: list[Any] = [output.grad_fn for output in outputs if output.grad_fn is not None]
    seen = {None, *nodes}
    found = False
    for node in nodes:
        if (kind := type(node)) is _LEAF:
            found = found or node.variable.dtype is torch.float16
            continue
        if kind not in _KEEP_DTYPE:
            if isinstance(node, BackwardCFunction):
                _refuse_reentrant(node._forward_cls)  # type: ignore[attr-defined]
                found = found or (find_fp16 and (_saves_fp16(node) or _casts_to_fp16(node)))
            if find_fp16 and not found:
                found = any(each.dtype is torch.float16 for each in node._input_metadata)
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    return found and find_fp16


def _refuse_reentrant(function: type[torch.autograd.Function]) -> None:
    """A backward that recomputes and calls `backward` itself leaves its gradients in `.grad`."""
    method: Any = function.backward
    while hasattr(method, "__wrapped__"):
        method = method.__wrapped__
    names = method.__code__.co_names if hasattr(method, "__code__") else ()
    if "backward" in names and "enable_grad" in names:
        raise RuntimeError(
            f"the loss passes through reentrant checkpointing ({function.__name__}), which hides "
            "its parameters from opt.backward. Pass use_reentrant=False to checkpoint, or use "
            "loss.backward() and opt.step()."
        )


def _saves_fp16(node: Any) -> bool:
    """A compiled region is a single node, which may take and give float32 only."""
    # Unpacking would run the hooks of checkpointing and offloading.
    saved = (tensor.data for tensor in node._raw_saved_tensors)
    return any(isinstance(x, Tensor) and x.dtype is torch.float16 for x in saved)


def _casts_to_fp16(node: Any) -> bool:
    """A compiled region that recomputes saves no fp16, so we read its backward program, once."""
    region = node._forward_cls
    info: Any = getattr(region, "_lazy_backward_info", None)
    if info is None:
        return False
    if region not in _casting_regions:
        # A region that came from the compiler's cache has to unpack its program.
        program = info.bw_module if hasattr(info, "bw_module") else info.bw_module_fn()
        _casting_regions[region] = any(
            argument is torch.float16
            for module in program.modules()  # branches of control flow are submodules
            if isinstance(module, torch.fx.GraphModule)
            for call in module.graph.nodes
            for argument in (*call.args, *call.kwargs.values())
        )
    return _casting_regions[region]
