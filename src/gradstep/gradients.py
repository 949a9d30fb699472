"""Where a step's gradients come from: `backward`, the caller, or `.grad`."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter

import torch
from torch import Tensor

from gradstep.kernels.element import working_dtype
from gradstep.roster import Roster

_grad = attrgetter("grad")


@dataclass(slots=True)
class Gradients:
    """The weighted sum of a window's gradients is `unit * tensors`, over `examples` examples.

    Holding the unit apart lets a single `backward` keep autograd's own tensors, with no copy.
    """

    parameters: list[Tensor]
    tensors: list[Tensor | None]
    unit: float = 1.0
    examples: float = 1.0
    loss_scale: float | None = None
    owned: bool = False  # whether the tensors are sums of our own, which we may add to in place

    def unscale(self) -> float:
        """The factor that turns the tensors into the true, averaged gradient."""
        if self.examples == 0:
            raise RuntimeError(
                "every backward of this step had count=False or weight=0, so there is no number "
                "of examples to average over. Count them in one of the calls."
            )
        return self.unit / self.examples

    def align(self, parameters: list[Tensor]) -> None:
        """Follows a change of the optimizer's parameters in mid-window."""
        if parameters is not self.parameters:
            known = dict(zip(self.parameters, self.tensors, strict=True))
            self.parameters, self.tensors = parameters, [known.get(p) for p in parameters]

    @torch.no_grad()
    def add(self, new: "Gradients") -> None:
        """Adds in float32 or wider, and uses up `new`."""
        self.align(new.parameters)
        ratio, sums = new.unit / self.unit, self.tensors
        if not self.owned:
            # Autograd may hand one tensor to two parameters, or a view of the caller's own.
            for i, parameter in enumerate(self.parameters):
                sums[i] = _own_copy(sums[i], parameter)
            self.owned = True
        for i, (total, term) in enumerate(zip(sums, new.tensors, strict=True)):
            if total is not None and term is not None:
                total.add_(term.to(total.dtype) if term.is_sparse else term, alpha=ratio)
            elif (first := _own_copy(term, self.parameters[i])) is not None:
                sums[i] = first.mul_(ratio)
        self.examples += new.examples
        self.loss_scale = new.loss_scale or self.loss_scale

    def copies(self) -> list[Tensor | None]:
        """Dense, and in float32 or wider."""
        return list(map(_own_copy, self.tensors, self.parameters))


def _own_copy(gradient: Tensor | None, parameter: Tensor) -> Tensor | None:
    if gradient is None:
        return None
    copy = torch.empty_like(parameter, dtype=working_dtype(parameter.dtype))
    return copy.copy_(gradient.detach().to_dense())


class Source:
    """Holds an optimizer to one way of getting gradients, so that none is dropped in silence."""

    def __init__(self) -> None:
        self.way: str | None = None  # "backward" or "grad", once one was used
        self.kept: Gradients | None = None
        self.supplied: Gradients | None = None  # during `apply`
        self.probed = False  # whether the next `zero_grad` is the end of a probe
        self._grad_was_clear = True  # when the kept window opened

    def check_backward(self) -> None:
        if self.way == "grad":
            raise RuntimeError(_MIXED.format("has stepped from .grad", "opt.backward"))

    def keep(self, new: Gradients | None, roster: Roster) -> None:
        """None is a `backward` of weight 0."""
        self.way = "backward"
        if new is None:
            return
        if self.kept is not None:
            return self.kept.add(new)
        self._grad_was_clear = not _any_grad(roster)
        if not self._grad_was_clear:
            warnings.warn(
                "some parameters hold a .grad, which opt.backward neither reads nor changes. "
                "That is right if another optimizer owns it. If it is meant for this one, pass "
                "its loss to opt.backward too.",
                stacklevel=3,
            )
        self.kept = new

    def let_go(self) -> None:
        if not self.probed:
            self.kept = None
        self.probed = False

    def take_kept(self, roster: Roster) -> Gradients | None:
        if (self.kept is None or self._grad_was_clear) and _any_grad(roster):
            raise RuntimeError(_MIXED.format("uses opt.backward", "loss.backward() and .grad"))
        if self.kept is not None:
            self.kept.align(roster.parameters)
        return self.kept

    def read_grad(self, roster: Roster, has_loss_scale: bool) -> Gradients:
        if has_loss_scale and _any_grad(roster):
            raise RuntimeError(
                "loss_scale would go unused, because loss.backward() left the gradients in .grad. "
                "Use opt.backward(loss) or opt.minimize(loss), or leave loss_scale out."
            )
        return Gradients(roster.parameters, list(map(_grad, roster.parameters)))

    @contextmanager
    def supplying(
        self, given: Mapping[str, Tensor | None], roster: Roster, loss_scale: float | None
    ) -> Iterator[None]:
        """They stand for the kept gradients, so an overflow in them still moves the loss scale."""
        tensors = _from_caller(given, roster)
        if self.kept is not None:
            loss_scale = self.kept.loss_scale
        self.supplied = Gradients(roster.parameters, tensors, loss_scale=loss_scale)
        try:
            yield
            self.kept = None
        finally:
            self.supplied = None

    def by_name(self, roster: Roster) -> dict[str, Tensor]:
        found = self.kept if self.way == "backward" else self.read_grad(roster, False)
        if found is None:
            return {}
        found.align(roster.parameters)
        unscale, copies = found.unscale(), zip(roster.names, found.copies(), strict=True)
        return {name: copy.mul_(unscale) for name, copy in copies if copy is not None}


_MIXED = (
    "this optimizer {}, and cannot mix that with {}: one of the gradients would be dropped. "
    "Use one way throughout. If the .grad is another optimizer's, clear it with zero_grad()."
)


def _any_grad(roster: Roster) -> bool:
    return any(gradient is not None for gradient in map(_grad, roster.parameters))


def _from_caller(given: Mapping[str, Tensor | None], roster: Roster) -> list[Tensor | None]:
    if not isinstance(given, Mapping):
        raise TypeError(f"apply takes a dict of gradients by name, not a {type(given).__name__}")
    if unknown := given.keys() - set(roster.names):
        raise ValueError(
            f"apply got a gradient for {min(map(repr, unknown))}, which is no parameter of this "
            f"optimizer. Its names are like {roster.names[0]!r}."
        )
    for name, gradient in given.items():
        if gradient is not None and not (
            isinstance(gradient, Tensor) and gradient.is_floating_point()
        ):
            kind = gradient.dtype if isinstance(gradient, Tensor) else type(gradient).__name__
            raise TypeError(f"the gradient of {name} must be a floating-point tensor, not {kind}")
    pairs = zip(roster.names, roster.parameters, strict=True)
    return [given.get(name) if parameter.requires_grad else None for name, parameter in pairs]
