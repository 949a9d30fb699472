"""The gradients of one step, and their accumulation."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradstep.kernels.checks import is_shaped_like
from gradstep.kernels.element import new_like, working_dtype


class Buffers(dict[Tensor, Tensor]):
    """Room for each parameter's sum, kept from step to step: fresh pages cost more than the sum."""

    def like(self, parameter: Tensor) -> Tensor:
        buffer = self.get(parameter)
        if buffer is None or not is_shaped_like(buffer, parameter, working_dtype(parameter.dtype)):
            with torch.inference_mode(False):
                buffer = self[parameter] = new_like(parameter)
        return buffer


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
            for i, parameter in enumerate(self.parameters):
                self.tensors[i] = _own_copy(self.tensors[i], parameter, self.buffers)
            self.owned = True

    @torch.no_grad()
    def add(self, new: "Gradients") -> None:
        """Adds in float32 or wider."""
        self.align(new.parameters)
        self.own()
        ratio, sums = new.unit / self.unit, self.tensors
        for i, (total, term) in enumerate(zip(sums, new.tensors, strict=True)):
            if total is not None and term is not None:
                total.add_(term.to(total if term.is_sparse else total.device), alpha=ratio)
            elif (first := _own_copy(term, self.parameters[i], self.buffers)) is not None:
                sums[i] = first if ratio == 1 else first.mul_(ratio)
        self.examples += new.examples
        self.loss_scale = new.loss_scale or self.loss_scale

    def copies(self) -> list[Tensor | None]:
        """Dense, and in float32 or wider."""
        return list(map(_own_copy, self.tensors, self.parameters))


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


def _own_copy(
    gradient: Tensor | None, parameter: Tensor, buffers: Buffers | None = None
) -> Tensor | None:
    if gradient is None:
        return None
    room = new_like(parameter) if buffers is None else buffers.like(parameter)
    return room.copy_(gradient.detach().to_dense())
