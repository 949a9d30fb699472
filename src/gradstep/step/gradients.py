"""The gradients of one step, and their accumulation."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from gradstep.compat.dtensor import copy_all
from gradstep.kernels.checks import TensorGuard
from gradstep.kernels.element import new_like

_layout, _device = attrgetter("layout"), attrgetter("device")


class Buffers:
    """Room for each parameter's sum, kept from step to step: fresh pages cost more than the sum."""

    def __init__(self) -> None:
        self._rooms: dict[int, Tensor] = {}  # by the id of their owner
        self._owners: list[Tensor] = []
        self._watch = TensorGuard([])

    def like(self, parameters: list[Tensor]) -> list[Tensor]:
        if not self._watch.holds():
            self._rooms, self._owners = {}, []
        if new := [p for p in parameters if id(p) not in self._rooms]:
            with torch.inference_mode(False):
                self._rooms.update(zip(map(id, new), map(new_like, new), strict=True))
            self._owners += new
            self._watch = TensorGuard(self._owners)
        return list(map(self._rooms.__getitem__, map(id, parameters)))

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Buffers, ()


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
    lent: bool = False  # whether they are the user's, as `.grad` is
    spreads: list[Tensor | None] | None = None  # see `spread_of`
    buffers: Buffers | None = None  # where sums may go

    @classmethod
    def empty_like(cls, other: "Gradients") -> "Gradients":
        return cls(other.parameters, [None] * len(other.tensors), other.unit, 0, owned=True)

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

    def own(self) -> None:
        """Autograd may hand one tensor to two parameters, or write it again in its next pass."""
        if not self.owned:
            self._take(self.tensors, _present(self.tensors))
            self.owned = True

    @torch.no_grad()
    def add(self, new: "Gradients") -> None:
        """Adds in float32 or wider."""
        self.align(new.parameters)
        self.own()
        ratio, sums, terms = new.unit / self.unit, self.tensors, new.tensors
        rows = _present(terms)
        if later := [i for i in rows if sums[i] is not None]:
            totals: list[Any] = [sums[i] for i in later]
            torch._foreach_add_(totals, _alike([terms[i] for i in later], totals), alpha=ratio)
        if len(later) < len(rows):
            firsts = self._take(terms, [i for i in rows if sums[i] is None])
            if ratio != 1:
                torch._foreach_mul_(firsts, ratio)
        self.examples += new.examples
        self.loss_scale = new.loss_scale or self.loss_scale

    def copies(self) -> list[Tensor | None]:
        """Dense, and in float32 or wider."""
        copy = Gradients(self.parameters, list(self.tensors))
        copy.own()
        return copy.tensors

    @torch.no_grad()
    def _take(self, tensors: list[Tensor | None], rows: list[int]) -> list[Tensor]:
        """Makes copies of these rows of `tensors` our own."""
        parameters = [self.parameters[i] for i in rows]
        rooms = self.buffers.like(parameters) if self.buffers else list(map(new_like, parameters))
        copy_all(rooms, _alike([tensors[i] for i in rows], rooms))
        for i, room in zip(rows, rooms, strict=True):
            self.tensors[i] = room
        return rooms


def spread_of(total: Tensor, squares: Tensor, examples: float) -> Tensor:
    """The weighted deviation of the replicas' gradients from their mean, in the unit of `total`.

    `squares`, which is overwritten, is the sum of each replica's own sum squared, over its own
    examples. The mean of the replicas' squares is then the mean's square plus the spread's.
    """
    return squares.mul_(examples).sub_(total.double().square()).clamp_(min=0).sqrt_()


@torch.no_grad()
def spreads_of(total: Gradients, replicas: Sequence[Gradients]) -> list[Tensor | None]:
    total.own()
    for replica in replicas:
        replica.align(total.parameters)
    spreads: list[Tensor | None] = [None] * len(total.tensors)
    for i, whole in enumerate(total.tensors):
        if whole is not None:
            squares = torch.zeros_like(whole, dtype=torch.float64)
            for replica in replicas:
                if (own := replica.tensors[i]) is not None and replica.examples:
                    factor = (replica.unit / total.unit) ** 2 / replica.examples
                    squares.add_(own.to(squares).square(), alpha=factor)
            spreads[i] = spread_of(whole, squares, total.examples)
    return spreads


def _present(tensors: list[Tensor | None]) -> list[int]:
    return [i for i, tensor in enumerate(tensors) if tensor is not None]


def _alike(tensors: list[Any], sums: list[Tensor]) -> list[Tensor]:
    """Dense, and on the devices of the sums."""
    are_dense = set(map(_layout, tensors)) == {torch.strided}
    if are_dense and list(map(_device, tensors)) == list(map(_device, sums)):
        return tensors
    return [tensor.to(total).to_dense() for tensor, total in zip(tensors, sums, strict=True)]
