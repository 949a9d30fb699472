"""Where a step's gradients come from: `backward`, the caller, or `.grad`."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from gradstep.kernels.gradient_column import check_gradient
from gradstep.ranges import NOT_NEGATIVE
from gradstep.step import backward
from gradstep.step.gradients import Buffers, Gradients
from gradstep.step.loss_scale import LossScaler
from gradstep.step.parameters import Parameters

ScaleFor = Callable[[list[Tensor]], float | None]
Backward = Callable[[], list[Tensor | None]]
# Takes a step's last loss, its backward pass, what was kept, and the term that the pass is to fill.
Overlap = Callable[[Tensor, Backward, Gradients | None, Gradients], None]

_grad = attrgetter("grad")
_MIXED = (
    "this optimizer {}, and cannot mix that with {}: one of the gradients would be dropped. "
    "Use one way throughout. If the .grad is another optimizer's, clear it with zero_grad()."
)


@runtime_checkable
class Plugin(Protocol):
    """What `privacy=` takes."""

    def source(self, roster: Parameters, scaler: LossScaler, rank: int, ranks: int) -> "Source": ...


class Outline(NamedTuple):
    """What a rank tells the others of its gradients before any travel."""

    has_gradients: bool = False
    unit: float = 0
    examples: float = 0
    loss_scale: float | None = None
    tensors: Sequence[Tensor | None] = ()
    terms: object = None  # what must be the same on all ranks


class Source:
    """Holds an optimizer to one way of getting gradients, so that none is dropped in silence.

    These methods are all that the step knows of gradients. Privacy plugs in by overriding them.
    """

    def __init__(self, roster: Parameters, must_scale: bool) -> None:
        self.roster, self._must_scale = roster, must_scale
        self.privacy: Plugin | None = None
        self.kept: Gradients | None = None
        self.supplied: Gradients | None = None  # during `apply`
        self.probed = False  # whether the next `zero_grad` is the end of a probe
        self._way: str | None = None  # "backward" or "grad", once one was used
        self._buffers = Buffers()
        self._grad_was_clear = True  # when the kept window opened

    def admit(self, items: Sequence[object]) -> None:
        """Sees the selections and parameters of a group before it joins."""

    def complete(self, from_first_rank: Callable[[int], int]) -> None:
        """Called once the constructor's groups have all joined."""

    def accumulate_lot(
        self, function: Callable[[Any], Any], lot: Any, backward: Callable[[Any], None]
    ) -> None:
        raise TypeError("lot= is for private training: pass privacy= to the optimizer")

    def rehearse(self, loss: Any, weight: Any, count: bool, scale_for: ScaleFor) -> None:
        """Stands in for `differentiate` and `keep` while optimizers are suspended."""

    def differentiate(
        self,
        loss: Any,
        weight: Any,
        count: bool,
        retain_graph: bool,
        scale_for: ScaleFor,
        overlap: Overlap | None = None,
    ) -> Any:
        """Returns what `keep` takes. Until then, the next step is as it was."""
        loss = backward.check_loss(backward.only_loss(loss))
        weight = NOT_NEGATIVE.check("weight", weight)
        if self._way == "grad":
            raise RuntimeError(_MIXED.format("has stepped from .grad", "opt.backward"))
        if weight == 0:
            return None
        scale, roster = scale_for([loss]), self.roster
        self._own_kept()
        loss, parameters = backward.scaled(loss, scale), roster.parameters
        new = Gradients(parameters, [], weight / (scale or 1), weight if count else 0, scale)
        run = partial(backward.differentiate, loss, parameters, retain_graph, roster)
        if overlap is not None and not self.any_grad():  # which `keep` has to see
            return overlap(loss, run, self.kept, new)
        new.tensors = run()
        return new

    def keep(self, new: Any) -> None:
        self._way = "backward"
        if new is None:
            return
        if self.kept is not None:
            return self.kept.add(new)
        self._grad_was_clear = not self.any_grad()
        if not self._grad_was_clear:
            warnings.warn(
                "some parameters hold a .grad, which opt.backward neither reads nor changes. "
                "That is right if another optimizer owns it. If it is meant for this one, pass "
                "its loss to opt.backward too.",
                stacklevel=4,
            )
        self.kept, new.buffers = new, self._buffers

    def take(self) -> Gradients | None:
        """What a step is to apply. It stays ours until `spend`."""
        if self.supplied is not None:
            return self.supplied
        if self._way == "backward":
            if (self.kept is None or self._grad_was_clear) and self.any_grad():
                raise RuntimeError(_MIXED.format("uses opt.backward", "loss.backward() and .grad"))
        elif self._must_scale and self.any_grad():
            raise RuntimeError(
                "loss_scale would go unused, because loss.backward() left the gradients in .grad. "
                "Use opt.backward(loss) or opt.minimize(loss), or leave loss_scale out."
            )
        return self._current()

    def spend(self) -> None:
        self.kept = None
        if self._way is None and self.supplied is None and self.any_grad():
            self._way = "grad"

    def outline(self, optimizer: Any) -> Outline:
        """Makes the checks of `take`, and changes nothing."""
        found = self.take_with_others(optimizer)
        if found is None:
            return Outline()
        return Outline(True, found.unit, found.examples, found.loss_scale, found.tensors)

    def take_with_others(self, optimizer: Any) -> Gradients | None:
        """This replica's part in a step, or None if it has no gradient."""
        found = self.take()
        if found is None or all(tensor is None for tensor in found.tensors):
            return None
        if found.lent:
            rows = zip(found.tensors, found.parameters, self.roster.names, strict=True)
            for gradient, parameter, name in rows:
                if gradient is not None:
                    check_gradient(gradient, parameter, name)
        # A GradScaler that leaves the skip to `step` also leaves it the unscaling.
        scale = getattr(optimizer, "grad_scale", None)
        return found if scale is None else replace(found, unit=found.unit / float(scale))

    def refuse_kept(self, reason: str) -> None:
        if self.kept is not None:
            raise RuntimeError(f"cannot save between backward and step, because {reason}")

    def is_empty(self) -> bool:
        return self.kept is None

    def clear(self) -> None:
        self.kept = None

    def save(self) -> str | None:
        """The privacy ledger."""
        return None

    def check_saved(self, ledger: str | None, has_gradients: bool) -> None:
        if ledger is not None:
            raise ValueError(
                "the state was saved by a private optimizer, and its ledger would be lost: pass "
                "privacy= to this one too"
            )

    def restart(self, kept: Gradients | None, ledger: str | None) -> None:
        """After a checkpoint was loaded, either way is open again."""
        self.clear()
        self._way = None
        if kept is not None:
            self.keep(kept)

    @contextmanager
    def supplying(
        self, given: Mapping[str, Tensor | None], loss_scale: float | None
    ) -> Iterator[None]:
        """They stand for the kept gradients, so an overflow in them still moves the loss scale."""
        tensors = _from_caller(given, self.roster)
        if self.kept is not None:
            loss_scale = self.kept.loss_scale
        weight = (self.kept and self.kept.examples) or 1.0  # among replicas
        parameters = self.roster.parameters
        self.supplied = Gradients(parameters, tensors, weight, weight, loss_scale, lent=True)
        try:
            yield
            self.kept = None
        finally:
            self.supplied = None

    def by_name(self) -> dict[str, Tensor]:
        if (found := self._current()) is None:
            return {}
        unscale, copies = found.unscale(), zip(self.roster.names, found.copies(), strict=True)
        return {name: copy.mul_(unscale) for name, copy in copies if copy is not None}

    def any_grad(self) -> bool:
        return any(map(is_not, map(_grad, self.roster.parameters), repeat(None)))

    def _own_kept(self) -> None:
        if self.kept is not None:
            self.kept.align(self.roster.parameters)
            self.kept.own()

    def _current(self) -> Gradients | None:
        parameters = self.roster.parameters
        if self._way != "backward":
            return Gradients(parameters, list(map(_grad, parameters)), lent=True)
        if self.kept is not None:
            self.kept.align(parameters)
        return self.kept


def _from_caller(given: Mapping[str, Tensor | None], roster: Parameters) -> list[Tensor | None]:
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
