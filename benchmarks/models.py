"""The parameter shapes and models that steps are timed on."""

from itertools import pairwise

import torch
from torch import Tensor, nn

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def transformer(width: int, layers: int, vocabulary: int) -> list[tuple[int, ...]]:
    sizes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    block = [shape for size in sizes for shape in (size, size[:1])] + [(width,)] * 4
    return [(vocabulary, width), *block * layers]


def mlp(*widths: int) -> list[tuple[int, ...]]:
    return [shape for a, b in pairwise(widths) for shape in ((b, a), (b,))]


def convnet(*channels: int) -> list[tuple[int, ...]]:
    return [shape for a, b in pairwise(channels) for shape in ((b, a, 3, 3), (b,), (b,))]


MODELS = {
    "40M": transformer(512, 8, 30_000),
    "600 tensors": mlp(*[64] * 301),
    "30k": mlp(100, 128, 128, 10),
}
# Shapes that nothing was tuned on: odd sizes, and the sizes in between.
OTHER_MODELS = {
    "25M convnet": convnet(3, 67, 131, *[263] * 8, *[521] * 9),
    "3M": transformer(200, 5, 3001),
    "1500 tensors": convnet(*[7, 19, 13, 30] * 125, 7),
    "5k": mlp(33, 71, 37, 3),
}
LARGEST = transformer(2048, 18, 50_000)  # about a billion parameters


def parameters(shapes: list, dtype: torch.dtype, device: str = "cpu") -> list[nn.Parameter]:
    torch.manual_seed(0)
    return [nn.Parameter((0.02 * torch.randn(shape, device=device)).to(dtype)) for shape in shapes]


class Stack(nn.Module):
    """Residual layers of one width. It returns its own loss."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x.float().square().mean()


class Feed:
    """Stands in for a backward pass: writes the gradients anew, into memory that stays mapped."""

    def __init__(self, weights: list[nn.Parameter]) -> None:
        self.weights = weights
        self._true = [0.01 * torch.randn_like(weight) for weight in weights]
        self._gradients = [torch.empty_like(weight) for weight in weights]

    def gradients(self, scale: float = 1) -> list[Tensor]:
        for true, gradient in zip(self._true, self._gradients, strict=True):
            torch.mul(true, scale, out=gradient)
        return self._gradients

    def fill_grad(self, scale: float = 1) -> None:
        for weight, gradient in zip(self.weights, self.gradients(scale), strict=True):
            weight.grad = gradient

    def loss(self) -> Tensor:
        return _Loss.apply(self, *self.weights)


class Fed(Stack):
    """The same weights, with `Feed` in the place of both passes."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__(width, layers)
        self.feed = Feed(list(self.parameters()))

    def forward(self, x: Tensor) -> Tensor:
        return self.feed.loss()


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(context, feed, *weights):
        context.feed = feed
        return weights[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(context, scale):
        # As new objects, they can become `.grad` without a copy, as a real pass's can.
        return None, *map(Tensor.detach, context.feed.gradients(float(scale)))
