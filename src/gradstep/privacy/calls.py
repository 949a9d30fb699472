"""Notes what a model's layers were given: how many rows, or no data at all."""

import threading
import weakref
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradstep.interop import untraced

_sequence_number = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]


class _Call(NamedTuple):
    start: int  # autograd numbers its nodes in order, so these two say which nodes a call made
    stop: int
    rows: tuple[int, ...]


class _Log(threading.local):
    def __init__(self) -> None:
        self.open = deque[int](maxlen=256)
        self.outermost = deque[_Call](maxlen=1024)
        self.without_data = deque[range](maxlen=1024)


_log = _Log()


def listen(root: nn.Module, owner: object) -> None:
    """For as long as `owner` lives. Users may call any part of a model, so all parts report."""
    for module in root.modules():
        if next(module.parameters(), None) is not None and not isinstance(
            module, torch.jit.ScriptModule
        ):
            weakref.finalize(owner, module.register_forward_pre_hook(_enter).remove)
            leave = module.register_forward_hook(_leave, with_kwargs=True, always_call=True)
            weakref.finalize(owner, leave.remove)


def rows_given(nodes: Iterable[Any]) -> set[int]:
    """The rows of the outermost calls that made any of these autograd nodes."""
    numbers, rows = sorted(node._sequence_nr() for node in nodes), set[int]()
    for call in reversed(_log.outermost):
        if not numbers or call.stop <= numbers[0]:
            break
        if bisect_left(numbers, call.start) < bisect_left(numbers, call.stop):
            rows.update(call.rows)
    return rows


def saw_no_data(node: Any) -> bool:
    """Whether a layer made this node from sizes and flags alone, as a table of positions is."""
    number = node._sequence_nr()
    return any(number in made for made in _log.without_data)


@untraced
def _enter(module: nn.Module, args: Any) -> None:
    _log.open.append(_sequence_number())


@untraced
def _leave(module: nn.Module, args: Any, *rest: Any) -> None:
    """`rest` is the keyword arguments and the output, or after an exception the output alone."""
    if not _log.open:
        return
    start, stop, calls = _log.open.pop(), _sequence_number(), _log.outermost
    if start == stop:
        return
    if (batch := _first_tensor((args, *rest[:-1]))) is None:
        # An outermost call with no arguments must have its batch from elsewhere.
        if _log.open and len(rest) == 2 and all(map(_is_setting, (*args, *rest[0].values()))):
            _log.without_data.append(range(start, stop))
        return
    while calls and calls[-1].start >= start:
        calls.pop()
    calls.append(_Call(start, stop, tuple(batch.shape[: 2 if _takes_time_first(module) else 1])))


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple):  # the sides of an image or a volume
        return len(value) <= 3 and all(isinstance(side, int) for side in value)
    return value is None or isinstance(value, int | float | torch.dtype | torch.device)


def _takes_time_first(module: nn.Module) -> bool:
    if getattr(module, "batch_first", None) is False:
        return True
    return any(child is not None and _takes_time_first(child) for child in module._modules.values())


def _first_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value if value.dim() else None
    if isinstance(value, nn.utils.rnn.PackedSequence):
        return torch.empty(int(value.batch_sizes[0]), device="meta")
    items = value.values() if isinstance(value, Mapping) else value
    if isinstance(value, Mapping | list | tuple):
        for item in items:
            if (found := _first_tensor(item)) is not None:
                return found
    return None
