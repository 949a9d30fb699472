"""Glow (Kingma and Dhariwal 2018): a normalising flow, trained by likelihood.

    model = Glow(shape=(1, 28, 28))
    initialise(model, first_pixels, first_labels)
    optimizer = make_optimizer(model, updates_per_epoch=60_000 / 64)
    for pixels, labels in batches:
        train_step(model, optimizer, pixels, labels)
    with optimizer.averaged():
        images = sample(model, labels, temperature=0.7)

Pixels are bytes. Unlike the paper's, this flow starts with a logit, and its coupling networks have
no actnorm of their own. Both save time on a CPU.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gradstep as gs
from gradstep.recipes import flows
from gradstep.recipes.layers import Linear, Shape, halvings, padding, smallest_grid

WARMUP = 100  # updates
# In updates. A second moment that forgets faster than the first lets a step grow without bound.
SHORTEST_MEMORY = 100

# Under the names that Glow gives them.
RULES: dict[str, Callable[..., gs.Optimizer]] = {
    "adamax": gs.GlowAdamax,
    "adam": gs.TFAdam,
    "adam2": gs.GlowAdam2,
    "adam2_old": partial(gs.GlowAdam2, scale_beta2=True),
}


class Encoding(NamedTuple):
    latents: list[Tensor]  # standardised, one for each level, and the top one last
    logdet: Tensor  # of the whole map from an image to its latents
    top: Tensor  # the top latent before it was standardised, so with its class still in it


class Glow(nn.Module):
    """With `classes`, the top prior depends on the label, and a classifier reads the top latent."""

    def __init__(
        self, shape: Shape, classes: int = 0, depth: int = 8, width: int = 64, bits: int = 8
    ) -> None:
        super().__init__()
        self.shape, self.classes, self.bits = shape, classes, bits
        self.bins = 1 << bits
        self.pad, self.logit = padding(shape), flows.Logit()
        # A squeeze makes four times the channels, and a split sets half of them aside.
        channels = [4 * shape[0] * 2**level for level in range(halvings(shape))]
        self.levels = nn.ModuleList(flows.Level(count, depth, width) for count in channels)
        self.split_priors = nn.ModuleList(
            flows.Predictor(inputs=count // 2, channels=count // 2) for count in channels[:-1]
        )
        self.top_shape = (channels[-1], *smallest_grid(shape))
        self.top_prior = nn.Parameter(torch.zeros(classes or 1, 2, *self.top_shape))
        if classes:
            self.classifier = Linear(channels[-1], classes)

    def forward(self, x: Tensor, labels: Tensor) -> Encoding:
        """Encodes images that `dequantise` made."""
        x, logdet = self.logit(x)
        latents, logdets = [], [logdet]
        for index, level in enumerate(self.levels):
            x, logdet = level(x)
            if index < len(self.split_priors):
                x, z = x.chunk(2, dim=1)
                prior = self.split_priors[index](x)
            else:
                z, prior = x, self._top_prior(labels, x.dtype)
            latent, prior_logdet = flows.standardise(z, *prior)
            latents.append(latent)
            logdets += [logdet, prior_logdet]
        return Encoding(latents, torch.stack(logdets).sum(0), x)

    def inverse(self, latents: Sequence[Tensor], labels: Tensor, temperature: float = 0) -> Tensor:
        """Decodes the topmost `latents`. Any others are drawn, with the deviation `temperature`."""
        *lower, top = latents
        x = flows.unstandardise(top, *self._top_prior(labels, top.dtype))
        for index in reversed(range(len(self.levels))):
            if index < len(self.split_priors):
                latent = lower.pop() if lower else temperature * torch.randn_like(x)
                x = torch.cat([x, flows.unstandardise(latent, *self.split_priors[index](x))], dim=1)
            x = self.levels[index].inverse(x)  # type: ignore[operator]
        return self.logit.inverse(x)

    def classify(self, top: Tensor) -> Tensor:
        """Logits, from the spatial mean of the top latent."""
        logits: Tensor = self.classifier(top.mean((2, 3)).to(self.top_prior.dtype))
        return logits.float()

    def dequantise(self, pixels: Tensor, noise: bool = True) -> Tensor:
        """Bytes to [-0.5, 0.5): a random point in each pixel's bin, or else its middle."""
        bins: Tensor = self.pad(pixels >> (8 - self.bits)).float()
        within = torch.rand_like(bins) if noise else 0.5
        return (bins + within) / self.bins - 0.5

    def quantise(self, x: Tensor) -> Tensor:
        """The way back, to images in [0, 1]."""
        bins = torch.floor((x[..., : self.shape[1], : self.shape[2]] + 0.5) * self.bins)
        return (bins.nan_to_num() / (self.bins - 1)).clamp(0, 1)

    def _top_prior(self, labels: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
        rows = self.top_prior.index_select(0, labels) if self.classes else self.top_prior
        return rows.to(dtype).unbind(1)


@torch.no_grad()
def initialise(model: Glow, pixels: Tensor, labels: Tensor, pool: flows.Pool = gs.all_mean) -> None:
    """Sets each actnorm from what reaches it. Call it once, and not after a resume."""
    hooks = [
        layer.register_forward_pre_hook(lambda norm, inputs: norm.initialise(*inputs, pool))
        for layer in model.modules()
        if isinstance(layer, flows.ActNorm)
    ]
    try:
        model(model.dequantise(pixels), labels)
    finally:
        for hook in hooks:
            hook.remove()


def statistics(
    model: Glow, pixels: Tensor, labels: Tensor, weight_y: float = 0.01
) -> tuple[dict[str, Tensor], Tensor]:
    """The batch's loss, bits_x, bits_y and error rate, and its standardised top latents."""
    x = model.dequantise(pixels)
    latents, logdet, top = model(x, labels)
    log_p = logdet + sum(map(flows.log_density, latents))
    # Padding is paid for but not counted as pixels, so this stays an upper bound.
    bits_x = (x[0].numel() * model.bits - log_p.mean() / math.log(2)) / pixels[0].numel()
    bits_y = error = torch.zeros_like(bits_x)
    if model.classes:
        logits = model.classify(top)
        bits_y = F.cross_entropy(logits, labels) / math.log(2)
        error = (logits.argmax(1) != labels).float().mean()
    loss = bits_x + weight_y * bits_y
    return {"loss": loss, "bits_x": bits_x, "bits_y": bits_y, "error": error}, latents[-1]


def make_optimizer(
    model: Glow,
    updates_per_epoch: float,
    rule: str = "adamax",
    lr: float = 1e-3,
    polyak_epochs: float = 1,
    **options: Any,
) -> gs.Optimizer:
    """One decay serves the second moment and the average, as in Glow.

    The average's is warmed up, or a run of a few epochs would be judged by its first weights.
    """
    decay = 1 - 1 / max(SHORTEST_MEMORY, updates_per_epoch * polyak_epochs)
    return RULES[rule](
        model,
        lr=gs.schedules.warmup(lr, WARMUP),
        betas=(0.9, decay),
        average=gs.schedules.average_warmup(decay),
        **options,
    )


def train_step(
    model: Glow, optimizer: gs.Optimizer, pixels: Tensor, labels: Tensor, weight_y: float = 0.01
) -> dict[str, float]:
    """Returns this replica's four statistics, which `gs.all_mean` averages in one call."""
    found, _ = statistics(model, pixels, labels, weight_y)
    optimizer.minimize(found["loss"])
    return {name: value.item() for name, value in found.items()}


@torch.no_grad()
def sample(model: Glow, labels: Tensor, temperature: float = 0.7) -> Tensor:
    """An image in [0, 1] for each label. An unconditional model only counts them."""
    top = temperature * torch.randn(len(labels), *model.top_shape, device=labels.device)
    return model.quantise(model.inverse([top], labels, temperature))
