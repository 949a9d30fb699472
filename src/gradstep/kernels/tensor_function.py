"""Plain torch code that a rule calls on whole tensors, between two of its fused stages."""

from collections.abc import Callable, Mapping
from functools import update_wrapper
from typing import Any, NamedTuple

from torch import Tensor

from gradstep.kernels.trace import Program, Value, as_number

Shape = tuple[int, ...]
StateShapes = Callable[[Shape], Mapping[str, Shape]]


class TensorFunction:
    """What `gs.ops.on_tensors` makes of a function. Calling it on traced values records a call."""

    def __init__(
        self, function: Callable[..., Tensor], state: StateShapes | None, costly: bool, ndim: int
    ) -> None:
        update_wrapper(self, function)
        self.function, self.state, self.costly, self.ndim = function, state, costly, ndim

    def __call__(self, first: Value, *others: Value, **settings: Any) -> Value:
        tensors = tuple(map(as_number, (first, *others)))
        for name, value in settings.items():
            if isinstance(value, Value) and value.per_element:
                raise TypeError(f"{name} is a tensor, so pass it by position and not by keyword")
        return Value("call", tensors, (self, settings), column=True)

    def __reduce__(self) -> str:
        """By name, as functions are."""
        return self.function.__qualname__


class Call(NamedTuple):
    """One call of a tensor function. Its result takes the place of its first argument."""

    callee: TensorFunction
    columns: range  # where a kernel puts its arguments
    settings: dict[str, Any]  # its keyword arguments that are known when the rule is traced
    names: tuple[str, ...]  # of the others,
    numbers: Program  # which this computes
