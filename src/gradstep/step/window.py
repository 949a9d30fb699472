"""The gradients between a first `backward` and the step, and what `.grad` shows of them.

`.grad` shows the true, averaged gradient, so that clipping, logging and `zero_grad` work as they do
in torch. After a single unscaled pass, that is autograd's own tensor. Otherwise it would cost a
pass over memory, so `.grad` holds a placeholder, and the first use of any placeholder pays for it.
"""

import weakref
from collections.abc import Sequence
from itertools import compress, count, repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor

from gradstep.compat import dtensor
from gradstep.compat.internals import foreach_mul_, make_wrapper_subclass, tree_map_only, version_of
from gradstep.step.backward import any_tensor, grad_of, restore_grads, set_grads
from gradstep.step.gradients import Gradients
from gradstep.step.parameters import Parameters
from gradstep.step.players import Registry

_CONTENDED = "two optimizers have each accumulated a gradient for it"
_UNCOUNTED = "no backward call has counted its examples yet"


class Placeholder(Tensor):
    """Stands in `.grad`, and turns into the true gradient when anything is done with it."""

    window: "weakref.ref[Window]"
    row: int

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Placeholder, _resolve, (args, kwargs or {}))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return cls.__torch_function__(function, types, args, kwargs)


class Window:
    """`refusal` says why `.grad` can never show these gradients, if that is so."""

    def __init__(self, parameters: Parameters, refusal: str | None = None) -> None:
        self.parameters, self._refusal = parameters, refusal
        self.gradients: Gradients | None = None
        self.shown: list[Tensor | None] = []  # what we put in each `.grad`. Empty while hidden.
        self._is_real = False  # whether those are the gradients themselves
        self._versions = 0  # their sum, when they were shown
        self._foreign: set[int] = set()  # where `.grad` is another optimizer's
        self._placeholders: list[Placeholder] = []

    def rivals(self) -> list["Window"]:
        """The other optimizers' open windows on any of our parameters."""
        if len(open_windows.members) <= (id(self) in open_windows.members):
            return []
        return [window for window in windows_on(self.parameters) if window is not self]

    def vacate(self) -> Sequence["Window"]:
        """Takes this window and its rivals out of `.grad`. Returns them, for `reopen`."""
        was_edited = self.was_edited()
        hidden = hide_all([self, *self.rivals()])
        # `zero_grad(set_to_none=False)` starts afresh, too.
        if was_edited and self.gradients and _are_zero(self.gradients.tensors):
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
        now = list(map(grad_of, gradients.parameters))
        for i in self._foreign:
            now[i] = None
        if all(map(is_, now, self.shown)):
            return gradients
        if not self._is_real and any(type(x) not in (Placeholder, type(None)) for x in now):
            self.reveal()  # a gradient that the user has put there is a true one
            return self.read()
        had_any = any_tensor(gradients.tensors)
        for i, grad in enumerate(now):
            if i not in self._foreign and (self._is_real or grad is None):
                gradients.tensors[i] = grad
        self.shown = now
        if had_any and not any_tensor(gradients.tensors):
            self.gradients, self.shown, self._is_real = None, [], False
            open_windows.discard(self)
        return self.gradients

    @torch.no_grad()
    def reveal(self) -> None:
        """Puts the true gradients in the place of the placeholders."""
        gradients = self.gradients
        if gradients is None or not self.shown:
            raise RuntimeError("this .grad was cleared by a step: clone it to keep it")
        if self._is_real:
            return
        if reason := self._obstacle(gradients):
            raise RuntimeError(
                f"a .grad cannot be used between this opt.backward and its step, because {reason}. "
                "To clip, pass clip_norm= to the optimizer. To log, read opt.report after the "
                "step. To differentiate another loss, use opt.backward."
            )
        now = list(map(grad_of, gradients.parameters))
        gradients.own()
        if tensors := [tensor for tensor in gradients.tensors if tensor is not None]:
            foreach_mul_(tensors, gradients.unscale())
        gradients.unit = gradients.examples
        gradients.give_up_buffers()
        for i, (parameter, grad) in enumerate(zip(gradients.parameters, now, strict=True)):
            if isinstance(grad, Placeholder):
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
        if gradients.unit == gradients.examples and not (
            gradients.owned or self._obstacle(gradients)
        ):
            self._mark_real(gradients)
            ours = [tensor is not None for tensor in self.shown]
            return restore_grads(compress(parameters, ours), compress(self.shown, ours))
        wanted = [t is not None and i not in self._foreign for i, t in enumerate(gradients.tensors)]
        try:
            self._place(wanted)
        except (RuntimeError, ValueError):  # parameters were added, unfrozen, moved or cast
            self._placeholders = list(map(self._new_placeholder, count(), wanted))
            self._place(wanted)

    def _place(self, wanted: list[bool]) -> None:
        pairs = zip(self._placeholders, wanted, strict=True)
        self.shown = [placeholder if here else None for placeholder, here in pairs]
        placeholders = list(compress(self.shown, wanted))
        if any(map(is_, placeholders, repeat(None))):
            raise ValueError("a parameter has no placeholder yet")
        set_grads(compress(self.parameters.tensors, wanted), placeholders)

    def _new_placeholder(self, index: int, is_wanted: bool) -> Any:
        like = self.parameters.tensors[index]
        if not is_wanted and (torch.nn.parameter.is_lazy(like) or not like.requires_grad):
            return None
        dtype = like.grad_dtype or like.dtype
        placeholder = make_wrapper_subclass(
            Placeholder, like.shape, dtype=dtype, device=like.device
        )
        placeholder.window, placeholder.row = weakref.ref(self), index
        return placeholder

    def _mark_real(self, gradients: Gradients) -> None:
        self.shown = list(gradients.tensors)
        for i in self._foreign:
            self.shown[i] = None
        gradients.borrowed, gradients.owned = True, False
        self._is_real, self._versions = True, _sum_of_versions(self.shown)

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
    for window in shown:
        window.read()
    for window in shown:
        window.hide()
    return shown


def windows_on(parameters: Parameters) -> list[Window]:
    if not open_windows.members:
        return []
    return [w for w in open_windows.others() if not parameters.ids.isdisjoint(w.parameters.ids)]


def _resolve(placeholder: Placeholder) -> Tensor | None:
    window = placeholder.window() or Window(Parameters())
    window.reveal()
    return window.shown[placeholder.row]


def _assign(parameter: Tensor, gradient: Any) -> Any:
    """Returns the new `.grad`."""
    gradient = gradient.to(parameter.dtype) if dtensor.is_sharded(parameter) else gradient
    restore_grads([parameter], [gradient])
    return gradient


def _sum_of_versions(tensors: list[Tensor | None]) -> int:
    return sum(map(version_of, [tensor for tensor in tensors if tensor is not None]))


def _are_zero(tensors: list[Tensor | None]) -> bool:
    return not any(dtensor.local(x).to_dense().any() for x in tensors if x is not None)
