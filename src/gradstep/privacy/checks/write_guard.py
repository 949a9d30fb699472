"""Watches the model between trials, through its tensors' identities and version counters."""

from collections.abc import Collection, Iterable

from torch import Tensor, nn

from gradstep.privacy.checks import errors
from gradstep.privacy.checks.model_state import Slot, address

_Mark = tuple[int, int, int | None]


class WriteGuard:
    """Raises at a write that no trial has seen, such as one that starts after a warm-up.

    Trials show that some writes hold no data, as spectral norm's do. These would still count the
    batches of a lot, so each batch starts from the same values.
    """

    def __init__(self) -> None:
        self._harmless = set[Slot]()
        self._watched: list[Slot] = []
        self._marks: list[_Mark] = []
        self._copies: dict[Slot, tuple[_Mark, Tensor, Tensor]] = {}  # of buffers

    def watch(self, slots: Iterable[Slot], harmless: set[Slot], own: Collection[nn.Module]) -> None:
        """Leaves out the parameters of other models, which their own optimizers may step."""
        self._harmless |= harmless
        self._watched = [
            slot
            for slot in slots
            if slot not in self._harmless and (slot.module in own or slot.is_buffer)
        ]
        self._marks = []

    def before_batch(self, is_first: bool) -> None:
        for slot in self._harmless:
            self._copy(slot) if is_first or slot not in self._copies else self._put_back(slot)
        self._marks = marks = list(map(_mark, self._watched))
        for slot, mark in zip(self._watched, marks, strict=True):
            if slot.is_buffer and self._copies.get(slot, [None])[0] != mark:
                self._copy(slot)

    def disarm(self) -> None:
        self._marks = []

    def check(self) -> None:
        """Call it after the batch's forward pass."""
        marks, self._marks = self._marks, []
        if marks and marks != (now := list(map(_mark, self._watched))):
            rows = zip(self._watched, marks, now, strict=True)
            written = [slot for slot, before, after in rows if before != after]
            for slot in written:
                self._put_back(slot)
            name = f"{written[0].name} ({type(written[0].module).__name__})"
            raise errors.written(name, all(slot in self._copies for slot in written))

    def _copy(self, slot: Slot) -> None:
        if slot.is_buffer and (tensor := slot.get()) is not None:
            self._copies[slot] = _mark(slot), tensor, tensor.detach().clone()

    def _put_back(self, slot: Slot) -> None:
        if slot in self._copies:
            _, tensor, values = self._copies[slot]
            slot.module._buffers[slot.name] = tensor
            tensor.data = values.clone()


def _mark(slot: Slot) -> _Mark:
    tensor = slot.get()
    version = 0 if tensor is None or tensor.is_inference() else tensor._version
    return id(tensor), version, address(tensor)
