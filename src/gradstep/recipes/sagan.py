"""A self-attention GAN (Zhang et al. 2019): two players, stepped in turn or at once.

    model = SAGAN(shape=(1, 28, 28), classes=10)
    optimizers = make_optimizers(model)
    for images, labels in batches:
        alternating_step(model, optimizers, images, labels)

The paper's residual blocks are plain strided convolutions here, so that it trains on a CPU.
"""

import math
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

import gradstep as gs
from gradstep.recipes.layers import (
    Conv2d,
    Double,
    Halve,
    Linear,
    Shape,
    halvings,
    padding,
    smallest_grid,
)

NOISE = 64
FEATURES = 256
LEAK = 0.1
SIMULTANEOUS_SCALE = 5
DECAY, DECAY_DELAY = 2e-5, 100_000


def widths(shape: Shape) -> list[int]:
    """The channels after each halving of an image."""
    return [32] + [64] * (halvings(shape) - 1)


def normalised(layer: nn.Module) -> nn.Module:
    """Spectral norm cancels a weight's scale, so starting small only makes each step count more."""
    nn.init.normal_(layer.get_parameter("weight"), std=0.02)
    return spectral_norm(layer)


class SelfAttention(nn.Module):
    """Each position attends to a pooled map of all the others. It starts as the identity."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query = normalised(Conv2d(channels, channels // 8, 1, bias=False))
        self.key = normalised(Conv2d(channels, channels // 8, 1, bias=False))
        self.value = normalised(Conv2d(channels, channels // 2, 1, bias=False))
        self.out = normalised(Conv2d(channels // 2, channels, 1, bias=False))
        self.gain = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        query = self.query(x).flatten(2).float()
        key = F.max_pool2d(self.key(x), 2).flatten(2).float()
        value = F.max_pool2d(self.value(x), 2).flatten(2).float()
        attended = (query.mT @ key).softmax(-1) @ value.mT
        found: Tensor = self.out(attended.mT.unflatten(2, x.shape[2:]).to(x.dtype))
        return x + self.gain * found


class ConditionalNorm(nn.Module):
    """Batch norm with a gain and a bias for each class."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels, affine=False)
        # Classes start apart: at G's rate, equal rows would take thousands of steps to part.
        self.gain = nn.Parameter(torch.normal(1, 0.3, (classes, channels, 1, 1)))
        self.bias = nn.Parameter(torch.normal(0, 0.3, (classes, channels, 1, 1)))

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        # Not gain[labels], whose gradient is summed in an order that varies from run to run.
        gain, bias = self.gain.index_select(0, labels), self.bias.index_select(0, labels)
        return torch.addcmul(bias, gain, self.norm(x))


class Generator(nn.Module):
    """Labels to images in [0, 1], from fresh noise at each call."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.shape = shape
        channels = widths(shape)[::-1]
        self.top = (channels[0], *smallest_grid(shape))
        self.project = normalised(Linear(NOISE, math.prod(self.top)))
        self.norms = nn.ModuleList(ConditionalNorm(width, classes) for width in channels)
        blocks = [
            nn.Sequential(
                nn.ReLU(),
                normalised(Conv2d(wide, wide, 3, padding=1)),
                nn.ReLU(),
                normalised(Double(wide, narrow, bias=False)),
            )
            for wide, narrow in pairwise(channels)
        ]
        blocks[0].append(SelfAttention(channels[1]))
        blocks.append(nn.Sequential(nn.ReLU(), normalised(Double(channels[-1], shape[0]))))
        self.blocks = nn.ModuleList(blocks)

    def forward(self, labels: Tensor) -> Tensor:
        noise = torch.randn(len(labels), NOISE, device=labels.device)
        x = self.project(noise.to(next(self.parameters()).dtype)).unflatten(1, self.top)
        x = x.contiguous(memory_format=torch.channels_last)  # the faster layout for convolutions
        for norm, block in zip(self.norms, self.blocks, strict=True):
            x = block(norm(x, labels))
        return (torch.tanh(x[..., : self.shape[1], : self.shape[2]]) + 1) / 2


class Discriminator(nn.Module):
    """Scores an image as real, and by projection (Miyato and Koyama 2018) as one of its class."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        channels = widths(shape)
        self.body = nn.Sequential(padding(shape))
        for narrow, wide in pairwise([shape[0], *channels]):
            self.body.extend([normalised(Halve(narrow, wide)), nn.LeakyReLU(LEAK)])
        self.body.insert(len(self.body) - 2, SelfAttention(channels[-2]))
        inputs = channels[-1] * math.prod(smallest_grid(shape))
        self.body.extend([nn.Flatten(), normalised(Linear(inputs, FEATURES)), nn.LeakyReLU(LEAK)])
        self.head = normalised(Linear(FEATURES, 1))
        self.embedding = normalised(nn.Embedding(classes, FEATURES))

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        """Scores in fp32, in which the losses are then taken."""
        features = self.body((images * 2 - 1).to(memory_format=torch.channels_last))
        scores: Tensor = self.head(features).squeeze(1).float()
        return scores + torch.sum(self.embedding(labels) * features, 1, dtype=torch.float32)


class SAGAN(nn.Module):
    def __init__(self, shape: Shape, classes: int, simultaneous: bool = False) -> None:
        super().__init__()
        self.generator = Generator(shape, classes)
        self.discriminator = Discriminator(shape, classes)
        if simultaneous:
            # At D's rate, G outruns D and collapses. Under the norm, larger weights turn slower.
            for name, weight in self.generator.named_parameters():
                if name.endswith("weight.original"):
                    weight.data *= SIMULTANEOUS_SCALE


def hinge_losses(
    model: SAGAN, images: Tensor, fakes: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """D's loss and G's. D has no batch norm, so real and fake can share one pass."""
    real, fake = model.discriminator(torch.cat([images, fakes]), labels.repeat(2)).chunk(2)
    return F.relu(1 - real).mean() + F.relu(1 + fake).mean(), -fake.mean()


def make_optimizers(
    model: SAGAN, simultaneous: bool = False, **options: Any
) -> dict[str, gs.Optimizer]:
    """SAGAN's two rates, or the one of Salimans et al. 2016. Each decays by its own counter."""

    def player(part: str, lr: float) -> gs.Optimizer:
        rate = gs.schedules.inverse_time(lr, DECAY, DECAY_DELAY, floor=lr / 4)
        betas = (0.5 if simultaneous else 0, 0.999)
        return gs.TFAdam(gs.select(model, part), lr=rate, betas=betas, **options)

    return {
        "D": player("discriminator", 4e-4),
        "G": player("generator", 4e-4 if simultaneous else 1e-4),
    }


def alternating_step(
    model: SAGAN, optimizers: dict[str, gs.Optimizer], images: Tensor, labels: Tensor
) -> dict[str, float]:
    """Updates D, then G against the new D. G has not moved, so its images serve both turns."""
    fakes = model.generator(labels)
    d_loss, _ = hinge_losses(model, images, fakes.detach(), labels)
    optimizers["D"].minimize(d_loss)

    g_loss = -model.discriminator(fakes, labels).mean()
    optimizers["G"].minimize(g_loss)
    return {"D": d_loss.item(), "G": g_loss.item()}


def simultaneous_step(
    model: SAGAN, optimizers: dict[str, gs.Optimizer], images: Tensor, labels: Tensor
) -> dict[str, float]:
    """Updates both players from one forward pass."""
    d_loss, g_loss = hinge_losses(model, images, model.generator(labels), labels)
    gs.minimize({optimizers["D"]: d_loss, optimizers["G"]: g_loss})
    return {"D": d_loss.item(), "G": g_loss.item()}
