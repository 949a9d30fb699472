"""Watches the model between trials, for writes that start after a warm-up or with rare data."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from gradstep.compat.internals import version_of
from gradstep.privacy.checks.model_state import Slot, address, are_equal

_Mark = tuple[int, int, int | None]
_COMPARED = 2**20  # elements. A larger buffer is watched by its version counter, as parameters are.


class WriteGuard:
    """Trials show that some writes hold no data, as spectral norm's do.

    These would still count the batches of a lot, so each batch starts from the same values.
    """

    def __init__(self) -> None:
        self.rewound = set[Slot]()  # the private model's buffers that are written without data
        self._ignored = set[Slot]()
        self._watched: list[Slot] = []
        self._marks: list[_Mark] = []
        self._copies: dict[Slot, tuple[Tensor, Tensor]] = {}  # of buffers, with their values

    def watch(self, slots: Iterable[Slot], own: Collection[nn.Module]) -> None:
        """Leaves out the parameters of other models, which their own optimizers may step."""
        slots = (slot for slot in slots if slot not in self._ignored)
        self._watched, self._marks = [x for x in slots if x.module in own or x.is_buffer], []

    def excuse(self, changed: set[Slot], touched: set[Slot], own: Collection[nn.Module]) -> None:
        """A buffer that a trial wrote and left as it was, such as a maximum, stays under watch."""
        self.rewound |= {slot for slot in changed if slot.is_buffer and slot.module in own}
        self._ignored |= changed | {slot for slot in touched if not slot.is_buffer}

    def before_batch(self, is_first: bool) -> None:
        for slot in self.rewound:
            self._copy(slot) if is_first else self._put_back(slot)
        self._marks = list(map(_mark, self._watched))
        for slot in self._watched:
            if slot.is_buffer and not self._holds(slot):
                self._copy(slot)

    def writes(self) -> set[Slot]:
        """Since `before_batch`. Call it after the batch's forward pass."""
        marks, self._marks = self._marks, []
        return {
            slot
            for slot, mark in zip(self._watched, marks, strict=False)
            if (not self._holds(slot) if slot in self._copies else _mark(slot) != mark)
        }

    @contextmanager
    def before_writes(self, slots: set[Slot]) -> Iterator[None]:
        """Inside, the buffers among `slots` are as they were. After an error, they stay so."""
        now = {slot: slot.get() for slot in slots & self._copies.keys()}
        values = {slot: x.detach().clone() for slot, x in now.items() if x is not None}
        for slot in now:
            self._put_back(slot)
        yield
        for slot, value in values.items():
            slot.set(now[slot], value)

    def can_restore(self, slot: Slot) -> bool:
        return slot in self._copies

    def _holds(self, slot: Slot) -> bool:
        tensor, values = self._copies.get(slot, (None, None))
        return values is not None and slot.get() is tensor and are_equal([values], [tensor])

    def _copy(self, slot: Slot) -> None:
        tensor = slot.get()
        if (
            tensor is not None
            and address(tensor)
            and (slot in self.rewound or tensor.numel() <= _COMPARED)
        ):
            self._copies[slot] = tensor, tensor.detach().clone()

    def _put_back(self, slot: Slot) -> None:
        if slot in self._copies:
            slot.set(*self._copies[slot])


def _mark(slot: Slot) -> _Mark:
    tensor = slot.get()
    version = 0 if tensor is None or tensor.is_inference() else version_of(tensor)
    return id(tensor), version, address(tensor)
