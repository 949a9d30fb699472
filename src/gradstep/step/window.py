"""The gradients between a first `backward` and the step, and what `.grad` shows of them.

`.grad` shows the true, averaged gradient, so that clipping, logging and `zero_grad` work as they do
in torch. After a single unscaled pass on the CPU, that is autograd's own tensor. Otherwise it would
cost a pass over memory, or a wait for the device to learn whether the user has zeroed it. So
`.grad` holds a placeholder, and the first use of any placeholder pays for it.
"""

from collections.abc import Sequence
from itertools import compress, repeat
from operator import attrgetter, is_, is_not
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from gradstep.compat import dtensor
from gradstep.compat.internals import foreach_mul_, version_of
from gradstep.kernels.sparse import stored_values
from gradstep.step.backward import any_tensor, grad_of, restore_grads
from gradstep.step.gradients import Gradients
from gradstep.step.parameters import Parameters
from gradstep.step.placeholder import Placeholder, Placeholders
from gradstep.step.players import Registry

_CONTENDED = "two optimizers have each accumulated a gradient for it"
_UNCOUNTED = "no backward call has counted its examples yet"
_EDITED = -1  # no sum of versions
_is_cpu = attrgetter("is_cpu")


class Window:
    """`refusal` says why `.grad` can never show these gradients, if that is so."""

    def __init__(self, parameters: Parameters, refusal: str | None = None) -> None:
        self.parameters, self._refusal = parameters, refusal
        self.gradients: Gradients | None = None
        self.shown: list[Tensor | None] = []  # what we put in each `.grad`. Empty while hidden.
        self._is_real = False  # whether those are the gradients themselves
        self._versions = 0  # their sum, when they were shown
        self._had_values: bool | Tensor = False  # and whether any was not zero
        self._foreign: set[int] = set()  # where `.grad` is another optimizer's
        self._placeholders = Placeholders()

    def rivals(self) -> list["Window"]:
        """The other optimizers' open windows on any of our parameters."""
        if len(open_windows.members) <= (id(self) in open_windows.members):
            return []
        return [window for window in windows_on(self.parameters) if window is not self]

    def vacate(self) -> Sequence["Window"]:
        """Takes this window and its rivals out of `.grad`. Returns them, for `reopen`."""
        self.read()
        was_real, was_edited = self._is_real, self.was_edited()
        hidden = hide_all([self, *self.rivals()])
        # Zeroing starts afresh, too. No version counts a write through `.data`.
        is_zero = was_real and self.gradients and not _has_values(self.gradients.tensors)
        if is_zero and (was_edited or self._had_values):
            self.gradients = None
        return hidden

    def reopen(self, hidden: Sequence["Window"], show: bool = True) -> None:
        if (show or self in hidden) and self.gradients is not None:
            open_windows.add(self)
            self.show()
        else:
            open_windows.discard(self)
        for window in hidden:
            if window is not self:
                window.show()

    def clear(self) -> None:
        members = open_windows.members
        if members:
            members.pop(id(self), None)
            rivals = hide_all(self.rivals()) if members else ()
            self.hide()
            for window in rivals:
                window.show()
        self.gradients = None

    def was_edited(self) -> bool:
        return self._is_real and _sum_of_versions(self.shown) != self._versions

    def read(self) -> Gradients | None:
        """Takes in what the user has done to `.grad`."""
        gradients = self.gradients
        if gradients is None or not self.shown:
            return gradients
        if gradients.parameters is not self.parameters.tensors:
            self._follow_added_parameters(gradients)
        now = list(map(grad_of, gradients.parameters))
        for i in self._foreign:
            now[i] = None
        if all(map(is_, now, self.shown)):
            return gradients
        pairs = enumerate(zip(gradients.parameters, now, strict=True))
        if moved := {p: grad for i, (p, grad) in pairs if self._was_moved(grad, p, i)}:
            restore_grads(moved, [placeholder.resolve() for placeholder in moved.values()])
            return self.read()
        if not self._is_real and any(type(x) not in (Placeholder, type(None)) for x in now):
            self._reveal(gradients)  # a gradient that the user has put there is a true one
            return self.read()
        had_any = any_tensor(gradients.tensors)
        for i, grad in enumerate(now):
            if i not in self._foreign and (self._is_real or grad is None):
                gradients.tensors[i] = grad
        self.shown, self._versions = now, _EDITED
        if had_any and not any_tensor(gradients.tensors):
            self.gradients, self.shown, self._is_real = None, [], False
            open_windows.discard(self)
        return self.gradients

    def _follow_added_parameters(self, gradients: Gradients) -> None:
        added = len(self.parameters.tensors) - len(gradients.parameters)
        if added >= 0 and all(map(is_, gradients.parameters, self.parameters.tensors)):
            gradients.align(self.parameters.tensors)
            self.shown += [None] * added

    def _was_moved(self, grad: Any, parameter: Tensor, row: int) -> bool:
        """Whether it is a placeholder that the user has assigned, and no window."""
        if type(grad) is not Placeholder or grad is self.shown[row]:
            return False
        return grad.owner != id(parameter) or grad.maker == id(self._placeholders)

    def _lookup(self, row: int) -> Tensor | None:
        if self.gradients is None or not self.shown:
            return None
        if not self._is_real:
            self._reveal(self.gradients)
        return self.shown[row]

    @torch.no_grad()
    def _reveal(self, gradients: Gradients) -> None:
        """Puts the true gradients in the place of the placeholders."""
        if reason := self._obstacle(gradients):
            raise RuntimeError(
                f"a .grad cannot be used between this opt.backward and its step, because {reason}. "
                "To clip, pass clip_norm= to the optimizer. To log, read opt.report after the "
                "step. To differentiate another loss, use opt.backward."
            )
        now = list(map(grad_of, gradients.parameters))
        if not _is_true(gradients):
            gradients.own()
            if tensors := [tensor for tensor in gradients.tensors if tensor is not None]:
                foreach_mul_(tensors, gradients.unscale())
        gradients.unit = gradients.examples
        gradients.give_up_buffers()
        for i, (parameter, grad) in enumerate(zip(gradients.parameters, now, strict=True)):
            if type(grad) is Placeholder and not self._was_moved(grad, parameter, i):
                gradients.tensors[i] = _assign(parameter, gradients.tensors[i])
        self._mark_real(gradients)

    def __getstate__(self) -> dict[str, Any]:
        """Copied parameters have no `.grad`, so a copy's gradients are hidden."""
        return vars(Window(self.parameters, self._refusal)) | {"gradients": self.read()}

    def _obstacle(self, gradients: Gradients) -> str | None:
        if self._refusal or self.rivals():
            return self._refusal or _CONTENDED
        return None if gradients.examples else _UNCOUNTED

    def show(self) -> None:
        if (gradients := self.gradients) is None:
            return
        gradients.align(parameters := self.parameters.tensors)
        self._foreign = set()
        if any_tensor(now := list(map(grad_of, parameters))):
            self._foreign = {
                i for i, x in enumerate(now) if type(x) not in (Placeholder, type(None))
            }
        if _is_true(gradients) and all(map(_is_cpu, parameters)) and not self._obstacle(gradients):
            self._mark_real(gradients)
            ours = [tensor is not None for tensor in self.shown]
            return restore_grads(compress(parameters, ours), compress(self.shown, ours))
        wanted = list(map(is_not, gradients.tensors, repeat(None)))
        for i in self._foreign:
            wanted[i] = False
        self.shown = self._placeholders.place(parameters, wanted, self._lookup)

    def _mark_real(self, gradients: Gradients) -> None:
        self.shown = list(gradients.tensors)
        for i in self._foreign:
            self.shown[i] = None
        gradients.borrowed, gradients.owned = True, False
        self._is_real, self._versions = True, _sum_of_versions(self.shown)
        self._had_values = _has_values(gradients.tensors)

    def hide(self) -> None:
        if self.shown and self.gradients is not None:
            parameters = self.gradients.parameters
            if self._foreign:
                parameters = [p for i, p in enumerate(parameters) if i not in self._foreign]
            for parameter in parameters:
                parameter.grad = None
        self.shown, self._is_real = [], False


open_windows = Registry[Window]()


def hide_all(windows: list[Window]) -> list[Window]:
    """Returns those that were shown. Rivals share places, so all read before any is taken out."""
    shown = [window for window in windows if window.shown]
    for window in shown:  # a rival's rivals would lose the places that they share with it
        shown += [rival for rival in window.rivals() if rival.shown and rival not in shown]
    shown = [window for window in shown if window.read() is not None]
    for window in shown:
        window.hide()
    return shown


def windows_on(parameters: Parameters) -> list[Window]:
    if not open_windows.members:
        return []
    return [w for w in open_windows.others() if not parameters.ids.isdisjoint(w.parameters.ids)]


def _assign(parameter: Tensor, gradient: Any) -> Any:
    """Returns the new `.grad`."""
    gradient = gradient.to(parameter.dtype) if dtensor.is_sharded(parameter) else gradient
    restore_grads([parameter], [gradient])
    return gradient


def _sum_of_versions(tensors: list[Tensor | None]) -> int:
    return sum(map(version_of, [tensor for tensor in tensors if tensor is not None]))


def _is_true(gradients: Gradients) -> bool:
    """Whether autograd's own tensors are the true gradient."""
    return gradients.unit == gradients.examples and not gradients.owned


def _has_values(tensors: list[Tensor | None]) -> bool | Tensor:
    """On the CPU the smallest tensor nearly always answers. A device answers without a wait."""
    present = [tensor for tensor in tensors if tensor is not None]
    if all(map(_is_cpu, present)):
        return any(stored_values(dtensor.local(x)).any() for x in sorted(present, key=Tensor.numel))
    return get_total_norm([stored_values(dtensor.local(x)).detach() for x in present], 1) != 0
