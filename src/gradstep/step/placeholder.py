"""What stands in `.grad` for a gradient that would cost a pass over memory to show."""

import sys
import weakref
from collections.abc import Callable
from itertools import compress, count, repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor

from gradstep.compat.internals import make_subclass, tree_map_only
from gradstep.compat.wrappers import has_process_group
from gradstep.step.backward import set_grads

# Gives the true gradient of the parameter at an index, or None if it is gone.
Lookup = Callable[[int], Tensor | None]


class Placeholder(Tensor):
    """Turns into the true gradient when anything is done with it."""

    lookup: Callable[[], Lookup | None]  # a weak reference
    row: int
    owner: int  # the id of its parameter
    maker: int  # and that of its `Placeholders`

    def resolve(self) -> Tensor:
        if (lookup := self.lookup()) is None or (gradient := lookup(self.row)) is None:
            raise RuntimeError(
                "this .grad was kept past a step, a zero_grad or a later opt.backward, and its "
                "values are gone: clone a .grad to keep it"
            )
        return gradient

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Placeholder, Placeholder.resolve, (args, kwargs or {}))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return cls.__torch_function__(function, types, args, kwargs)


class Placeholders:
    """One for each parameter. They are dear to make, so they serve until the user keeps one."""

    def __init__(self) -> None:
        self._rows: list[Any] = []
        self._made: list[Placeholder] = []
        self._references = 0

    def place(
        self, parameters: list[Tensor], wanted: list[bool], lookup: Lookup
    ) -> list[Tensor | None]:
        """Fills the wanted `.grad`, and returns what it put into each."""
        try:
            if self._count_references() == self._references:
                return self._place(parameters, wanted)
        except (RuntimeError, ValueError):  # parameters were added, unfrozen, moved or cast
            pass
        for old in self._made:
            old.lookup = lambda: None
        self._rows = list(map(self._new, parameters, wanted, count(), repeat(lookup)))
        self._made = [each for each in self._rows if each is not None]
        self._references = self._count_references()
        return self._place(parameters, wanted)

    def _place(self, parameters: list[Tensor], wanted: list[bool]) -> list[Tensor | None]:
        if len(self._made) == len(wanted) == len(self._rows) and all(wanted):  # as most often
            set_grads(parameters, self._rows)
            return list(self._rows)
        shown = [each if here else None for each, here in zip(self._rows, wanted, strict=True)]
        if any(map(is_, compress(shown, wanted), repeat(None))):
            raise ValueError("a parameter has no placeholder yet")
        set_grads(compress(parameters, wanted), compress(shown, wanted))
        return shown

    def _count_references(self) -> int:
        return sum(map(sys.getrefcount, self._made))

    def _new(self, like: Tensor, is_wanted: bool, row: int, lookup: Lookup) -> Placeholder | None:
        if not is_wanted and (torch.nn.parameter.is_lazy(like) or not like.requires_grad):
            return None
        new: Placeholder = make_subclass(Placeholder, _stand_in(like))
        new.lookup, new.row = weakref.WeakMethod(lookup), row
        new.owner, new.maker = id(like), id(self)
        return new


def _stand_in(like: Tensor) -> Tensor:
    """What the few calls that go around a subclass find, such as `x.data = p.grad`.

    torch refuses a sparse tensor there. Other devices have none, and DDP compares the memory of a
    `.grad` with that of its buckets, so these get memory that holds a NaN.
    """
    options: dict[str, Any] = {"dtype": like.grad_dtype or like.dtype, "device": like.device}
    if (like.is_cpu or like.is_cuda) and not has_process_group():
        return torch.empty(like.shape, layout=torch.sparse_coo, **options)
    return torch.full((), torch.nan, **options).expand(like.shape)
