"""What a fast path is given, and how it is registered.

A fast path is asked about one input of its node, before the backward pass frees what the node
saved. It returns None if it cannot serve that input. Otherwise it returns a function that takes
the gradient of the node's output to each example's gradient of that input.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradstep.kernels.element import upcast
from gradstep.privacy.per_example.gradients import ExampleGradients
from gradstep.privacy.per_example.row_layout import Layout, Ragged

Maker = Callable[..., ExampleGradients | Tensor]


@dataclass(slots=True)
class Site:
    """One use of a weight."""

    node: Any
    index: int  # of the node's input that is the weight
    shape: tuple[int, ...]  # of that input
    output_shape: tuple[int, ...]
    layout: Layout | Ragged
    examples: int

    def by_example(self, x: Tensor) -> Tensor:
        """Puts a dimension of examples before those of a tensor that is laid out as the output."""
        return self.layout.by_example(x, self.examples)

    def rows(self, x: Tensor, features: int) -> Tensor:
        """Examples x rows x features."""
        return (x if self._is_in_order else self.by_example(x)).reshape(self.examples, -1, features)

    def summed(self, x: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
        """Each example's sum over the dimensions along which a weight of `shape` is broadcast."""
        shape = self.shape if shape is None else shape
        if self._is_in_order and x.shape[x.dim() - len(self.shape) :] == shape == self.shape:
            if x.shape[1:] == shape and self.layout == (0, 1, 1):
                return upcast(x)
            if x.dim() > len(shape):
                return upcast(x).reshape(self.examples, -1, *shape).sum(1)
        padded = (1,) * (x.dim() - len(shape)) + shape
        sums = self.by_example(upcast(x)).sum_to_size(self.examples, *padded)
        return sums.reshape(self.examples, *self.shape)

    @property
    def _is_in_order(self) -> bool:
        """The usual layout, which takes fewer calls: one example after another."""
        return isinstance(self.layout, Layout) and self.layout[:2] == (0, 1)

    @property
    def is_broadcast(self) -> bool:
        """Whether the weight is the same all along the dimension of the examples."""
        from_end = len(self.output_shape) - self.layout.dim
        return from_end > len(self.shape) or self.shape[-from_end] == 1


Kind = Callable[[Site], Maker | None]
KINDS: dict[str, Kind] = {}
ALL_OUTPUTS = set[Kind]()  # those whose function takes the gradient of each output, or None


def layer_kind(*node_names: str) -> Callable[[Kind], Kind]:
    """Registers a fast path for the autograd nodes whose classes have these names."""

    def register(function: Kind) -> Kind:
        KINDS.update(dict.fromkeys(node_names, function))
        return function

    return register
