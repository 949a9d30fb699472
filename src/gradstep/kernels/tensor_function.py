"""Plain torch code that a rule calls on whole tensors, between two of its fused stages."""

from collections.abc import Callable, Mapping
from functools import update_wrapper
from typing import Any, NamedTuple

from torch import Tensor

from gradstep.compat.internals import version_of
from gradstep.kernels.trace import Program, Value, as_number

Shape = tuple[int, ...]
StateShapes = Callable[[Shape], Mapping[str, Shape]]


class TensorFunction:
    """What `gs.ops.on_tensors` makes of a function. Calling it on traced values records a call."""

    def __init__(
        self,
        function: Callable[..., Tensor],
        state: StateShapes | None,
        costly: bool,
        ndim: int,
        flat: bool,
    ) -> None:
        update_wrapper(self, function)
        self.function, self.state, self.costly, self.ndim = function, state, costly, ndim
        self.flat = flat and not state

    def __call__(self, first: Value, *others: Value, **settings: Any) -> Value:
        tensors = tuple(map(as_number, (first, *others)))
        for name, value in settings.items():
            if isinstance(value, Value) and value.per_element:
                raise TypeError(f"{name} is a tensor, so pass it by position and not by keyword")
        return Value("call", tensors, (self, settings), column=True)

    def run(
        self, stacks: list[Tensor], keywords: dict[str, Any], old: dict[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Its result and its new state, both checked."""
        name, shape, state = self.function.__name__, stacks[0].shape, dict(old)
        versions = list(map(version_of, old.values()))
        result = self.function(*stacks, **keywords, **{"state": state} if self.state else {})
        if not isinstance(result, Tensor) or not _broadcasts(result.shape, shape):
            raise TypeError(
                f"{name} must return a tensor that broadcasts to its first argument, of shape "
                f"{(*shape,)}, and has as many dimensions"
            )
        if not old:
            return result, state
        if versions != list(map(version_of, old.values())):
            raise TypeError(f"{name} wrote into its state. Assign a new tensor: state[key] = ...")
        if _shapes(state) != _shapes(old):
            raise TypeError(
                f"the state of {name} must keep the shapes {_shapes(old)}, not {_shapes(state)}"
            )
        return result, state

    def __reduce__(self) -> str:
        """By name, as functions are."""
        return self.function.__qualname__


def _broadcasts(shape: Shape, to: Shape) -> bool:
    return shape == to or (
        len(shape) == len(to) and all(a in (1, b) for a, b in zip(shape, to, strict=True))
    )


def _shapes(state: dict[str, Tensor]) -> dict[str, Any]:
    return {key: (*x.shape,) if isinstance(x, Tensor) else x for key, x in state.items()}


class Call(NamedTuple):
    """One call of a tensor function. Its result takes the place of its first argument."""

    callee: TensorFunction
    columns: range  # where a kernel puts its arguments
    settings: dict[str, Any]  # its keyword arguments that are known when the rule is traced
    names: tuple[str, ...]  # of the others,
    numbers: Program  # which this computes
