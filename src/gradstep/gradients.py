"""The gradients of one step, and their accumulation."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gradstep.state import new_like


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
                self.tensors[i] = _own_copy(self.tensors[i], parameter)
            self.owned = True

    @torch.no_grad()
    def add(self, new: "Gradients") -> None:
        """Adds in float32 or wider."""
        self.align(new.parameters)
        self.own()
        ratio, sums = new.unit / self.unit, self.tensors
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
    return new_like(parameter).copy_(gradient.detach().to_dense())
