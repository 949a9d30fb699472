"""Working beside `torch.compile`."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from typing import Any, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch.compiler import is_dynamo_compiling

from gradstep.compat.internals import find, function_of, sparse_parts, storage_holders

P = ParamSpec("P")
R = TypeVar("R")

# Set inside a compiled function, also in the frames that it runs as they are. Their callees would
# be compiled, although `is_dynamo_compiling` says no.
frame_compiler = find("._C._dynamo.eval_frame:get_eval_frame_callback", lambda: None)
_disable = find("._compile:_disable_dynamo", lambda function: torch.compiler.disable(function))
_casting_regions = WeakKeyDictionary[type, bool]()


def untraced(function: Callable[P, R]) -> Callable[P, R]:
    """Keeps `torch.compile` out, without importing it into a program that does not use it."""
    disabled = _disable(function)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        compiled = is_dynamo_compiling() or frame_compiler() is not None
        return (disabled if compiled else function)(*args, **kwargs)

    return call


def run_when_traced(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@contextmanager
def uncompiled() -> Iterator[None]:
    """Inside, compiled code runs as it was written."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
            with suppress(RuntimeError):  # inside a compiled function, which gives way by itself
                stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def is_compiled_region(node: Any) -> bool:
    return hasattr(function_of(node), "_lazy_backward_info")


def may_be_written_again(gradient: torch.Tensor | None) -> bool:
    """Whether its memory may be another's, such as a static output of a CUDA graph."""
    if type(gradient) is not torch.Tensor:
        return False
    if not gradient.is_cpu and "torch._inductor.cudagraph_trees" in sys.modules:
        return True  # which takes memory back without being one of its holders
    values = sparse_parts(gradient)[1] if gradient.is_sparse else gradient
    storage = values.untyped_storage()
    # This tensor and `storage` hold it, and for a sparse one its own values too.
    return not storage.resizable() or storage_holders([values])[0] > 2 + gradient.is_sparse


def casts_to_fp16(node: Any) -> bool:
    """A compiled region that recomputes saves no fp16, so we read its backward program, once."""
    region = function_of(node)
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


def saves_fp16(node: Any) -> bool:
    """A compiled region is a single node, which may take and give float32 only."""
    # Unpacking would run the hooks of checkpointing and offloading.
    saved = (tensor.data for tensor in node._raw_saved_tensors)
    return any(isinstance(x, torch.Tensor) and x.dtype is torch.float16 for x in saved)
