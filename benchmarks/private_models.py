"""The models of the private benchmark, each with a batch. Opacus can run them all."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn


def mlp(*widths: int) -> nn.Module:
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def prelu_mlp(*widths: int) -> nn.Module:
    return nn.Sequential(*(nn.PReLU() if type(x) is nn.ReLU else x for x in mlp(*widths)))


def small_cnn() -> nn.Module:
    """Tramer and Boneh's."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, 2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )


def vgg(*stages: int, side: int = 32, norm: bool = False) -> nn.Module:
    layers = []
    for a, b in pairwise((3, *stages)):
        for channels in a, b:
            layers += [
                nn.Conv2d(channels, b, 3, padding=1),
                *[nn.GroupNorm(8, b)] * norm,
                nn.ReLU(),
            ]
        layers.append(nn.AvgPool2d(2))
    features = stages[-1] * (side >> len(stages)) ** 2
    return nn.Sequential(*layers, nn.Flatten(), mlp(features, 128, 10))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.feed = nn.Sequential(nn.LayerNorm(width), mlp(width, 4 * width, width))

    def forward(self, x):
        heads = self.mix(x).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Transformer(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int, depth: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Linear(width, 10)

    def forward(self, tokens):
        places = torch.arange(tokens.shape[1]).repeat(len(tokens), 1)
        return self.head(self.blocks(self.words(tokens) + self.places(places)).mean(1))


MODELS = {
    "MLP": lambda: (mlp(784, 1024, 1024, 10), torch.randn(256, 784)),
    "small CNN": lambda: (small_cnn(), torch.rand(256, 1, 28, 28)),
    "CIFAR-sized CNN": lambda: (vgg(32, 64, 128), torch.randn(64, 3, 32, 32)),
    "small transformer": lambda: (Transformer(8000, 64, 256, 4), torch.randint(8000, (32, 64))),
}
OTHER_MODELS = {
    "deep narrow MLP": lambda: (mlp(50, *[200] * 8, 10), torch.randn(500, 50)),
    "CNN with group norm": lambda: (vgg(24, 48, side=40, norm=True), torch.randn(50, 3, 40, 40)),
    "wide CNN on few pixels": lambda: (vgg(96, 192, side=8), torch.randn(100, 3, 8, 8)),
    "narrow transformer": lambda: (Transformer(500, 150, 96, 3), torch.randint(500, (20, 150))),
}
# PReLU has no fast path, in gradstep or in Opacus.
GENERAL_MODELS = {
    "small MLP with PReLU": lambda: (prelu_mlp(30, 60, 60, 10), torch.randn(16, 30)),
    "MLP with PReLU": lambda: (prelu_mlp(500, 700, 700, 10), torch.randn(128, 500)),
}
