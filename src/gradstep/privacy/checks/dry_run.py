"""Runs the user's code with constant random numbers, and so that it leaves no trace."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from gradstep.kernels.element import HALF
from gradstep.privacy.checks.draws import Draws, is_random
from gradstep.privacy.checks.model_state import ModelState
from gradstep.privacy.per_example.precision import without_tf32
from gradstep.step.suspension import suspension


class DryRun(TorchDispatchMode):
    """Sees each of torch's operations: holds its draws, and tells `state` of its writes."""

    supports_higher_order_operators = True

    def __init__(self, state: ModelState, level: float) -> None:
        super().__init__()
        self.state, self.draws = state, Draws(level)
        self.saw_half_precision = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.get_ident()

        def before_forward(module: nn.Module, args: Any) -> None:
            if threading.get_ident() == thread:
                self.state.add(module)

        def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
            if suspension.intercepts():
                self.state.hide_gradients(p for g in optimizer.param_groups for p in g["params"])

        with ExitStack() as stack:
            stack.enter_context(register_module_forward_pre_hook(before_forward))
            stack.enter_context(register_optimizer_step_pre_hook(before_step))
            stack.enter_context(self.draws.holding_other_generators())
            stack.enter_context(without_tf32)
            stack.callback(torch.clear_autocast_cache)
            stack.callback(setattr, suspension, "active", False)
            suspension.active = True
            with self:
                yield

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        schema = _schema_of(operation)
        if schema.written or schema.is_random:
            arguments = dict(zip(schema.names, args, strict=False)) | kwargs
            indices = list(_tensors(map(arguments.get, ("index", "indices"))))
            is_frozen = arguments.get("training", arguments.get("train")) is False
            for tensor in () if is_frozen else _tensors(map(arguments.get, schema.written)):
                self.state.before_write(tensor, indices)
            # A draw into a parameter is a lazy module's initialisation, which has to stand.
            if schema.is_random and not isinstance(arguments.get("self"), nn.Parameter):
                return self.draws.hold(operation, arguments)
        result = operation(*args, **kwargs)
        if isinstance(result, Tensor) and result.dtype in HALF:
            self.saw_half_precision = True
        return result


@contextmanager
def forked_generators(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Puts torch's generators back, on the CPU and on the devices of `tensors`."""
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
    kind = next((device.type for device in devices), "cuda")
    with torch.random.fork_rng([device.index for device in devices], device_type=kind):
        yield


class _Schema(NamedTuple):
    names: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    is_random: bool = False


@cache
def _schema_of(operation: Any) -> _Schema:
    if not isinstance(operation, torch._ops.OpOverload):
        return _Schema()
    arguments = operation._schema.arguments
    # Batch norm does not declare that it writes its running statistics.
    written = (x.name for x in arguments if x.is_write or x.name.startswith("running_"))
    return _Schema(tuple(x.name for x in arguments), tuple(written), is_random(operation))


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        yield from (
            x for x in (value if isinstance(value, list) else [value]) if torch.is_tensor(x)
        )
