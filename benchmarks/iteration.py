"""Whole iterations (forward, backward, step) against the same loop in plain torch."""

import argparse
from itertools import pairwise, product

import torch
import torch.nn.functional as F
from models import DTYPES
from race import Contestant, duration, print_header, print_row, race
from torch import Tensor, nn

import gradstep as gs
from gradstep.recipes import acgan


class Unrolled(nn.Module):
    """Few parameters, and a graph of many small operations."""

    def __init__(self) -> None:
        super().__init__()
        self.cell, self.head = nn.GRUCell(24, 48), nn.Linear(48, 10)

    def forward(self, x: Tensor) -> Tensor:
        state = None
        for token in x.unbind(1):
            state = self.cell(token, state)
        return self.head(state)


def mlp(*widths: int) -> nn.Module:
    layers = (x for a, b in pairwise(widths) for x in (nn.Linear(a, b), nn.Tanh()))
    return nn.Sequential(*layers)[:-1]


def cnn() -> nn.Module:
    def block(a: int, b: int) -> list[nn.Module]:
        return [nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()]

    blocks = (layer for a, b in pairwise((3, 24, 48, 96)) for layer in block(a, b))
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(96 * 16, 10))


def transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(96, 4, 384, 0.0, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 4), nn.Flatten(), nn.Linear(96 * 24, 10))


# Each model, and the shape of its batch.
MODELS = {
    "small MLP": (lambda: mlp(100, 128, 128, 10), (32, 100)),
    "deep MLP": (lambda: mlp(*[40] * 60, 10), (16, 40)),
    "wide MLP": (lambda: mlp(1000, 2000, 2000, 2000, 10), (64, 1000)),
    "CNN with batch norm": (cnn, (16, 3, 32, 32)),
    "transformer": (transformer, (8, 24, 96)),
    "unrolled GRU": (Unrolled, (16, 30, 24)),
}


def bare(model_name: str, rule: str) -> dict[str, Contestant]:
    """torch's fused rule, ours in the same loop, and ours through `minimize`."""
    build, shape = MODELS[model_name]
    x, y = torch.randn(shape), torch.randint(10, shape[:1])
    # One model for all, since where its memory lies moves the time by more than the step does.
    model = build()

    def loop(optimizer: torch.optim.Optimizer) -> Contestant:
        def run() -> None:
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()

        return Contestant(run)

    # A small rate, so that gradients do not shrink to denormals while the race runs.
    ours = gs.optimizer(rule, model, lr=1e-6)
    return {
        "torch": loop(getattr(torch.optim, rule)(model.parameters(), lr=1e-6, fused=True)),
        "step": loop(ours),
        "minimize": Contestant(lambda: ours.minimize(F.cross_entropy(model(x), y))),
    }


def gan(side: int, dtype: torch.dtype) -> dict[str, Contestant]:
    """In half precision, torch keeps fp32 weights under autocast, as its manual advises."""
    images, labels = torch.rand(64, 1, side, side), torch.randint(10, (64,))
    theirs, ours = acgan.ACGAN((1, side, side), 10), acgan.ACGAN((1, side, side), 10).to(dtype)
    our_opts, our_images = acgan.make_optimizers(ours), images.to(dtype)
    d, g, q = (list(part.parameters()) for part in (theirs.discriminator, theirs.generator, theirs))
    d_opt, g_opt, q_opt = (
        torch.optim.Adam(weights, lr, betas=(0.5, 0.999), fused=True)
        for weights, lr in ((d, 2e-4), (g, 1e-3), (q, 1e-3))
    )
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=dtype is torch.bfloat16)

    def plain() -> None:
        with autocast:
            d_loss = acgan.discriminator_loss(theirs, images, labels)
        theirs.zero_grad()
        d_loss.backward(inputs=d)
        d_opt.step()
        with autocast:
            g_loss, q_loss = acgan.generator_losses(theirs, images, labels)
        g_gradients = torch.autograd.grad(g_loss, g, retain_graph=True)
        q_gradients = torch.autograd.grad(q_loss, q, allow_unused=True)
        for optimizer, weights, gradients in (g_opt, g, g_gradients), (q_opt, q, q_gradients):
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient
            optimizer.step()

    fused = Contestant(lambda: acgan.train_step(ours, our_opts, our_images, labels))
    return {"torch": Contestant(plain), "gradstep": fused}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, help="only these, and no GAN")
    parser.add_argument("--seconds", type=float, default=4, help="for each race")
    arguments = parser.parse_args()
    print_header("model", "rule", "torch", "`step`", "`minimize`")
    for name, rule in product(arguments.models or MODELS, ("SGD", "AdamW")):
        theirs, *ours = race(bare(name, rule), arguments.seconds).values()
        print_row(name, rule, duration(theirs), *(f"{theirs / own:.2f}x" for own in ours))
    if arguments.models:
        return
    print()
    print_header("three players", "torch", "gradstep", "ratio")
    # Without bf16 products in the CPU, the race would only time their emulation.
    dtypes = "fp32", *["bf16"] * torch.ops.mkldnn._is_mkldnn_bf16_supported()
    for side, name in product((8, 28), dtypes):
        theirs, own = race(gan(side, DTYPES[name]), side * arguments.seconds / 5).values()
        cells = duration(theirs), duration(own), f"{theirs / own:.2f}x"
        print_row(f"ACGAN {side}x{side}, {name}", *cells)


if __name__ == "__main__":
    main()
