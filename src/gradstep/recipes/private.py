"""An image classifier trained by DP-SGD: the tanh network of Tramer and Boneh 2021.

To repeat their run on Fashion-MNIST:

    model = make_model(shape=(1, 28, 28), classes=10)
    privacy = gs.Privacy(examples=60_000, lot_size=2048, clip=0.1, noise=2.15)
    optimizer = make_optimizer(model, privacy, lr=4)
    for lot in privacy.lots(TensorDataset(pixels, labels), steps=1160, batch_size=BATCH_SIZE):
        train_step(model, optimizer, lot)
    print(accuracy(model, test_pixels, test_labels), privacy.epsilon(delta=1e-5))
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gradstep as gs
from gradstep.recipes.layers import Conv2d, Linear, Shape

BATCH_SIZE = 256  # bounds the memory, and has no bearing on epsilon
MOMENTUM = 0.9
SIDE = 28


def make_model(shape: Shape, classes: int) -> nn.Module:
    """Images of other sizes are rescaled, because every further weight would bring more noise."""
    channels, height, width = shape
    return nn.Sequential(
        nn.Identity() if height == width == SIDE else nn.AdaptiveAvgPool2d(SIDE),
        Conv2d(channels, 16, 8, stride=2, padding=2),
        nn.Tanh(),
        nn.MaxPool2d(2, stride=1),
        Conv2d(16, 32, 4, stride=2),
        nn.Tanh(),
        nn.MaxPool2d(2, stride=1),
        nn.Flatten(),
        Linear(512, 32),
        nn.Tanh(),
        Linear(32, classes),
    )


def make_optimizer(
    model: nn.Module, privacy: gs.Privacy, lr: float, **options: Any
) -> gs.Optimizer:
    return gs.SGD(model, lr=lr, momentum=MOMENTUM, privacy=privacy, **options)


def train_step(model: nn.Module, optimizer: gs.Optimizer, lot: Iterable[Sequence[Tensor]]) -> None:
    """One noisy update. It returns no loss, which has had no noise and so is not private."""

    def losses(batch: Sequence[Tensor]) -> Tensor:
        scores = logits(model, batch[0])
        return F.cross_entropy(
            scores, batch[1].to(scores.device), reduction="none", ignore_index=-1
        )

    optimizer.minimize(losses, lot=lot)


def logits(model: nn.Module, pixels: Tensor) -> Tensor:
    """From bytes, by a fixed scale. The data's own mean and deviation would be a leak."""
    scores: Tensor = model((pixels / 255).to(next(model.parameters())))
    return scores.float()


@torch.no_grad()
def accuracy(model: nn.Module, pixels: Tensor, labels: Tensor) -> float:
    """For held-out images only. The result is exact, so it does not protect them."""
    guesses = torch.cat([logits(model, batch).argmax(1) for batch in pixels.split(BATCH_SIZE)])
    return int((guesses.cpu() == labels).sum()) / len(labels)


@torch.no_grad()
def mean_loss(model: nn.Module, pixels: Tensor, labels: Tensor) -> float:
    """For held-out images only, like `accuracy`."""
    scores = torch.cat([logits(model, batch) for batch in pixels.split(BATCH_SIZE)])
    return F.cross_entropy(scores.cpu(), labels).item()
