"""An auxiliary-classifier GAN (Odena et al. 2017): three players whose parameters overlap.

To train it in fp16:

    model = ACGAN(shape=(1, 28, 28), classes=10).half()
    optimizers = make_optimizers(model)
    for images, labels in batches:
        train_step(model, optimizers, images.half(), labels)
"""

import math
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gradstep as gs
from gradstep.recipes.layers import Double, Halve, Linear, Shape, halvings, padding, smallest_grid

NOISE = 62
FEATURES = 1024
LEAK = 0.2


def pyramid(shape: Shape) -> tuple[list[int], Shape]:
    """The channels after each halving of an image, and the shape that is left."""
    return [64] + [128] * (halvings(shape) - 1), (128, *smallest_grid(shape))


class Generator(nn.Module):
    """Labels to images in [0, 1], from fresh noise at each call."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.shape, self.classes = shape, classes
        channels, top = pyramid(shape)
        self.layers = nn.Sequential(
            Linear(NOISE + classes, FEATURES, bias=False),
            nn.BatchNorm1d(FEATURES),
            nn.ReLU(),
            Linear(FEATURES, math.prod(top), bias=False),
            nn.BatchNorm1d(math.prod(top)),
            nn.ReLU(),
            nn.Unflatten(1, top),
        )
        for wide, narrow in pairwise(reversed(channels)):
            self.layers.extend(
                [Double(wide, narrow, bias=False), nn.BatchNorm2d(narrow), nn.ReLU()]
            )
        self.layers.extend([Double(channels[0], shape[0]), nn.Sigmoid()])

    def forward(self, labels: Tensor) -> Tensor:
        noise = torch.rand(len(labels), NOISE, device=labels.device) * 2 - 1
        code = torch.cat([noise, F.one_hot(labels, self.classes)], dim=1)
        images: Tensor = self.layers(code.to(next(self.parameters()).dtype))
        return images[..., : self.shape[1], : self.shape[2]]


class Discriminator(nn.Module):
    """Images to the logit that they are real, and to the features that the classifier reads."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        channels, top = pyramid(shape)
        self.body = nn.Sequential(
            padding(shape),
            Halve(shape[0], channels[0]),
            nn.LeakyReLU(LEAK),
        )
        for narrow, wide in pairwise(channels):
            self.body.extend(
                [Halve(narrow, wide, bias=False), nn.BatchNorm2d(wide), nn.LeakyReLU(LEAK)]
            )
        self.body.extend(
            [
                nn.Flatten(),
                Linear(math.prod(top), FEATURES, bias=False),
                nn.BatchNorm1d(FEATURES),
                nn.LeakyReLU(LEAK),
            ]
        )
        self.head = Linear(FEATURES, 1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.body(images)
        return self.head(features), features


class ACGAN(nn.Module):
    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.generator = Generator(shape, classes)
        self.discriminator = Discriminator(shape)
        self.classifier = nn.Sequential(
            Linear(FEATURES, 128, bias=False),
            nn.BatchNorm1d(128),
            nn.LeakyReLU(LEAK),
            Linear(128, classes),
        )
        for layer in self.modules():
            if isinstance(layer, Linear | Halve | Double):
                nn.init.normal_(layer.weight, std=0.02)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)


# Every loss is taken in fp32: a loss scale of 65,536 is itself too large for fp16.


def discriminator_loss(model: ACGAN, images: Tensor, labels: Tensor) -> Tensor:
    """D's loss: tell real images from generated ones."""
    with torch.no_grad():
        fakes = model.generator(labels)
    real, _ = model.discriminator(images)
    fake, _ = model.discriminator(fakes)
    return F.softplus(-real.float()).mean() + F.softplus(fake.float()).mean()


def generator_losses(model: ACGAN, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """G's loss (pass for real) and Q's (name the class of any image), from one forward pass."""
    _, real_features = model.discriminator(images)
    fake, fake_features = model.discriminator(model.generator(labels))
    on_real = F.cross_entropy(model.classifier(real_features).float(), labels)
    on_fake = F.cross_entropy(model.classifier(fake_features).float(), labels)
    return F.softplus(-fake.float()).mean(), on_real + on_fake


def make_optimizers(
    model: ACGAN,
    loss_scale: Literal["auto"] | float | gs.DynamicScale | None = "auto",
    **options: Any,
) -> dict[str, gs.Optimizer]:
    """One optimizer for each player. Each keeps its own gradients and its own loss scale."""

    def player(*parts: str, lr: float) -> gs.Optimizer:
        own = gs.select(model, *parts)
        return gs.TFAdam(own, lr=lr, betas=(0.5, 0.999), loss_scale=loss_scale, **options)

    return {
        "D": player("discriminator", lr=2e-4),
        "G": player("generator", lr=1e-3),
        "Q": player("discriminator", "classifier", "generator", lr=1e-3),
    }


def train_step(
    model: ACGAN, optimizers: dict[str, gs.Optimizer], images: Tensor, labels: Tensor
) -> dict[str, float]:
    """Updates D, then G and Q together against the new D. Returns each player's loss."""
    d_loss = discriminator_loss(model, images, labels)
    optimizers["D"].minimize(d_loss)

    g_loss, q_loss = generator_losses(model, images, labels)
    gs.minimize({optimizers["G"]: g_loss, optimizers["Q"]: q_loss})

    return {"D": d_loss.item(), "G": g_loss.item(), "Q": q_loss.item()}
