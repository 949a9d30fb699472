"""Joint Glow (pix2pix-flow): two flows on paired images, pulled towards one code.

model = JointGlow(Glow(shape), Glow(shape))
for flow, pixels in (model.a, first_a), (model.b, first_b):
    glow.initialise(flow, pixels, first_labels)
optimizers = make_optimizers(model, updates_per_epoch=60_000 / 64)
for a, b, labels in batches:
    train_step(model, optimizers, a, b, labels)
with optimizers["A"].averaged(), optimizers["B"].averaged():
    translated = translate(model, a)
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gradstep as gs
from gradstep.recipes import glow


class JointGlow(nn.Module):
    def __init__(self, a: glow.Glow, b: glow.Glow) -> None:
        super().__init__()
        self.a, self.b = a, b


def statistics(
    model: JointGlow,
    a: Tensor,
    b: Tensor,
    labels: Tensor,
    code_loss_scale: float = 1,
    mle_loss_scale: float = 1,
    weight_y: float = 0.01,
) -> dict[str, Tensor]:
    """Each flow's four statistics, and the code loss. At a scale of 0 the flows train apart."""
    of_a, code_a = glow.statistics(model.a, a, labels)
    of_b, code_b = glow.statistics(model.b, b, labels)
    found = {"code_loss": F.mse_loss(code_a, code_b)}
    for flow, own in {"A": of_a, "B": of_b}.items():
        own["loss"] = mle_loss_scale * own["bits_x"] + weight_y * own["bits_y"]
        if code_loss_scale:  # or one flow's NaN would reach the other
            own["loss"] = own["loss"] + code_loss_scale * found["code_loss"]
        found |= {f"{name}_{flow}": value for name, value in own.items()}
    return found


def make_optimizers(model: JointGlow, **options: Any) -> dict[str, gs.Optimizer]:
    """Each flow has its own optimizer and its own average."""
    return {
        "A": glow.make_optimizer(model.a, **options),
        "B": glow.make_optimizer(model.b, **options),
    }


def train_step(
    model: JointGlow,
    optimizers: dict[str, gs.Optimizer],
    a: Tensor,
    b: Tensor,
    labels: Tensor,
    **scales: float,
) -> dict[str, float]:
    """Steps both flows from one forward pass. Summing their losses would count the code twice."""
    found = statistics(model, a, b, labels, **scales)
    gs.minimize({optimizers["A"]: found["loss_A"], optimizers["B"]: found["loss_B"]})
    return {name: value.item() for name, value in found.items()}


@torch.no_grad()
def translate(model: JointGlow, a: Tensor, temperature: float = 0) -> Tensor:
    """From A's bytes to B's images in [0, 1]. Only the top latent is shared, so only it crosses."""
    x = model.a.dequantise(a, noise=False)
    labels = torch.zeros(len(a), dtype=torch.int64, device=a.device)
    if model.a.classes:  # the code depends on the class, so A's classifier names it first
        labels = model.a.classify(model.a(x, labels).top).argmax(1)
    code = model.a(x, labels).latents[-1]
    return model.b.quantise(model.b.inverse([code], labels, temperature))
