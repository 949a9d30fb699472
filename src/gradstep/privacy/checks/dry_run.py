"""Runs the user's code under watch: as it is, or so that it leaves no trace."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradstep.compat.compile import uncompiled
from gradstep.compat.internals import DispatchMode, schema_arguments
from gradstep.kernels.element import HALF
from gradstep.privacy.checks.draws import Draws, forked_other_generators, is_random
from gradstep.privacy.checks.model_state import ModelState
from gradstep.privacy.per_example.precision import without_tf32
from gradstep.privacy.shared_context import SharedContext
from gradstep.step.suspension import suspension

_uncompiled = SharedContext(uncompiled)  # the compiler's stance is one for all threads


class Recording(DispatchMode):
    """Changes nothing, and tells `state` of each module that is called and each write."""

    def __init__(self, state: ModelState) -> None:
        super().__init__()
        self.state = state

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.get_ident()

        def before_forward(module: nn.Module, args: Any) -> None:
            if threading.get_ident() == thread:
                self.state.add(module)

        with _uncompiled, register_module_forward_pre_hook(before_forward), self:
            yield

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, schema = kwargs or {}, _schema_of(operation)
        if schema.written:
            arguments = dict(zip(schema.names, args, strict=False)) | kwargs
            if arguments.get("training", arguments.get("train")) is not False:
                indices = list(_tensors(map(arguments.get, ("index", "indices"))))
                for tensor in _tensors(map(arguments.get, schema.written)):
                    self.state.before_write(tensor, indices)
        return self.run(operation, schema, args, kwargs)

    def run(self, operation: Any, schema: "_Schema", args: Any, kwargs: Any) -> Any:
        return operation(*args, **kwargs)


class DryRun(Recording):
    """Also holds random numbers constant, and keeps every optimizer still.

    With `upcasts`, what would run in half precision runs in float32, where less mixing shows.
    """

    def __init__(self, state: ModelState, draws: Draws, upcasts: bool) -> None:
        super().__init__(state)
        self.draws, self._upcasts = draws, upcasts
        self.saw_half_precision = False

    @contextmanager
    def running(self) -> Iterator[None]:
        def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
            if suspension.active:
                self.state.hide_gradients(p for g in optimizer.param_groups for p in g["params"])

        with ExitStack() as stack:
            stack.enter_context(register_optimizer_step_pre_hook(before_step))
            stack.enter_context(self.draws.holding_other_generators())
            stack.enter_context(without_tf32)
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            stack.callback(setattr, suspension, "active", False)
            suspension.active = True
            stack.enter_context(super().running())
            yield

    def run(self, operation: Any, schema: "_Schema", args: Any, kwargs: Any) -> Any:
        if self._upcasts and schema.may_upcast:
            args = [x.float() if isinstance(x, Tensor) and x.dtype in HALF else x for x in args]
            kwargs = kwargs | ({"dtype": torch.float32} if kwargs.get("dtype") in HALF else {})
        if schema.is_random:
            return self.draws.hold(operation, dict(zip(schema.names, args, strict=False)) | kwargs)
        result = operation(*args, **kwargs)
        if isinstance(result, Tensor) and result.dtype in HALF:
            self.saw_half_precision |= schema.may_upcast or not self._upcasts
        return result


@contextmanager
def forked_generators(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Puts back the global random generators, on the CPU and on the devices of `tensors`."""
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
    kind = next((device.type for device in devices), "cuda")
    with (
        torch.random.fork_rng([x.index for x in devices], device_type=kind),
        forked_other_generators(),
    ):
        yield


class _Schema(NamedTuple):
    names: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    is_random: bool = False
    may_upcast: bool = False


@cache
def _schema_of(operation: Any) -> _Schema:
    if not (arguments := schema_arguments(operation)):
        return _Schema()
    # Batch norm does not declare that it writes its running statistics.
    written = tuple(x.name for x in arguments if x.is_write or x.name.startswith("running_"))
    is_pure = operation.namespace == "aten" and not any(x.alias_info for x in arguments)
    return _Schema(tuple(x.name for x in arguments), written, is_random(operation), is_pure)


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        yield from filter(torch.is_tensor, value if isinstance(value, list) else [value])
