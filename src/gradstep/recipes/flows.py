"""Glow's invertible layers.

Each `forward` returns its output and each image's log-determinant. Whatever the type of the
weights, the image stays in fp32 or wider, or rounding would spoil the inverse. Only the networks
that compute shifts and scales run in half precision.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradstep.recipes.layers import Conv2d

Pool = Callable[[Tensor], Tensor]  # from one replica's statistic to the mean over all


class Logit(nn.Module):
    """Stretches [-0.5, 0.5] over the real line, as RealNVP does (Dinh et al. 2017).

    Pure black and white are narrow spikes of density, which the other layers take very long to fit.
    """

    MARGIN = 1e-3  # keeps the ends finite

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        slope = 1 - 2 * self.MARGIN
        above, below = torch.log(0.5 + slope * x), torch.log(0.5 - slope * x)
        return above - below, (math.log(slope) - above - below).sum((1, 2, 3))

    def inverse(self, y: Tensor) -> Tensor:
        return (y.sigmoid() - 0.5) / (1 - 2 * self.MARGIN)


class ActNorm(nn.Module):
    """y = (x + bias) exp(3 log_scale), for each channel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(channels, 1, 1))
        self.log_scale = nn.Parameter(torch.zeros(channels, 1, 1))

    @torch.no_grad()
    def initialise(self, x: Tensor, pool: Pool) -> None:
        """Gives the replicas' joined batch zero mean and unit deviation. All must be as large."""
        mean = pool(x.mean((0, 2, 3)))[:, None, None]
        variance = pool((x - mean).square().mean((0, 2, 3)))[:, None, None]
        self.bias.copy_(-mean)
        self.log_scale.copy_(-torch.log(variance.sqrt() + 1e-6) / 3)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        log_scale = 3 * self.log_scale.to(x.dtype)
        return (x + self.bias) * log_scale.exp(), _area(x) * log_scale.sum()

    def inverse(self, y: Tensor) -> Tensor:
        return y * torch.exp(-3 * self.log_scale.to(y.dtype)) - self.bias


class ChannelMix(nn.Module):
    """An invertible 1x1 convolution, which starts as a rotation."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.orthogonal_(torch.empty(channels, channels)))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        weight = self.weight.to(x.dtype)
        return _mix(weight, x), _area(x) * torch.linalg.slogdet(weight).logabsdet

    def inverse(self, y: Tensor) -> Tensor:
        return _mix(torch.linalg.inv(self.weight.to(y.dtype)), y)


class Predictor(nn.Sequential):
    """Layers that end in a zero convolution, and predict two numbers for each of `channels`."""

    def __init__(self, *layers: nn.Module, inputs: int, channels: int) -> None:
        last = Conv2d(inputs, 2 * channels, 3, padding=1)
        for parameter in last.parameters():
            nn.init.zeros_(parameter)
        super().__init__(*layers, last)
        self.log_gain = nn.Parameter(torch.zeros(2 * channels, 1, 1))

    def forward(self, input: Tensor) -> tuple[Tensor, ...]:
        narrow = input.to(self.log_gain.dtype, memory_format=torch.channels_last)
        found: Tensor = super().forward(narrow).to(input.dtype).contiguous()
        return (found * torch.exp(3 * self.log_gain.to(input.dtype))).chunk(2, dim=1)


class Coupling(nn.Module):
    """Shifts and scales half of the channels, by amounts that the other half decides."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for hidden in Conv2d(channels // 2, width, 3, padding=1), Conv2d(width, width, 1):
            # This keeps the variance, as the paper's actnorm does.
            nn.init.kaiming_normal_(hidden.weight)
            layers += [hidden, nn.ReLU(inplace=True)]
        self.predictor = Predictor(*layers, inputs=width, channels=channels // 2)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        kept, changed = x.chunk(2, dim=1)
        shift, log_scale = self._amounts(kept)
        y = torch.cat([kept, (changed + shift) * log_scale.exp()], dim=1)
        return y, log_scale.sum((1, 2, 3))

    def inverse(self, y: Tensor) -> Tensor:
        kept, changed = y.chunk(2, dim=1)
        shift, log_scale = self._amounts(kept)
        return torch.cat([kept, changed * torch.exp(-log_scale) - shift], dim=1)

    def _amounts(self, kept: Tensor) -> tuple[Tensor, Tensor]:
        shift, logit = self.predictor(kept)
        return shift, F.logsigmoid(logit + 2)


class Level(nn.Module):
    """A squeeze of each 2x2 patch into channels, then `depth` steps of flow."""

    def __init__(self, channels: int, depth: int, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        for _ in range(depth):
            self.layers.extend([ActNorm(channels), ChannelMix(channels), Coupling(channels, width)])

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x, total = F.pixel_unshuffle(x, 2), x.new_zeros(len(x))
        for layer in self.layers:
            x, logdet = layer(x)
            total = total + logdet
        return x, total

    def inverse(self, y: Tensor) -> Tensor:
        for layer in reversed(self.layers):
            y = layer.inverse(y)  # type: ignore[operator]
        return F.pixel_shuffle(y, 2)


def standardise(z: Tensor, mean: Tensor, log_deviation: Tensor) -> tuple[Tensor, Tensor]:
    """A Gaussian prior as one more layer, after which every latent is standard normal."""
    return (z - mean) * torch.exp(-log_deviation), -log_deviation.expand_as(z).sum((1, 2, 3))


def unstandardise(latent: Tensor, mean: Tensor, log_deviation: Tensor) -> Tensor:
    return mean + latent * log_deviation.exp()


def log_density(latent: Tensor) -> Tensor:
    """Of each image's latent, under the standard normal."""
    return -0.5 * (latent.square() + math.log(2 * math.pi)).sum((1, 2, 3))


def _mix(weight: Tensor, x: Tensor) -> Tensor:
    # Not a convolution, which a GPU would round to TF32.
    return (weight.expand(len(x), -1, -1) @ x.flatten(2)).view_as(x)


def _area(x: Tensor) -> int:
    return x.shape[2] * x.shape[3]
