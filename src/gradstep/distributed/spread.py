"""The deviation of the replicas' gradients from their mean, for rules that read `spread`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradstep.distributed.model_tensors import float64_device
from gradstep.step.gradients import Gradients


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
            whole = whole.to(device := float64_device(whole.device)).to_dense()
            squares = torch.zeros_like(whole, dtype=torch.float64)
            for replica in replicas:
                if (own := replica.tensors[i]) is not None and replica.examples:
                    factor = (replica.unit / total.unit) ** 2 / replica.examples
                    squares.add_(own.to(device).double().to_dense().square(), alpha=factor)
            spreads[i] = spread_of(whole, squares, total.examples)
    return spreads
