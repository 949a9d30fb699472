"""Whole iterations (forward, backward, step) against the same loop in plain torch."""

import torch
import torch.nn.functional as F
from race import Contestant, duration, print_header, print_row, race
from torch import nn

import gradstep as gs
from gradstep.recipes import acgan


def small_mlp(clip_and_average: bool) -> dict[str, Contestant]:
    def build() -> nn.Module:
        layers = nn.Linear(100, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
        return nn.Sequential(*layers)

    x, y = torch.randn(32, 100), torch.randint(10, (32,))
    theirs, ours = build(), build()
    weights = list(theirs.parameters())
    averages = [weight.detach().clone() for weight in weights]
    # A small rate, so that gradients do not shrink to denormals while the race runs.
    their_opt = torch.optim.AdamW(weights, lr=1e-6, fused=True)
    options = dict(clip_norm=1, average=0.999) if clip_and_average else {}
    our_opt = gs.AdamW(ours, lr=1e-6, **options)

    def plain() -> None:
        their_opt.zero_grad()
        F.cross_entropy(theirs(x), y).backward()
        if clip_and_average:
            nn.utils.clip_grad_norm_(weights, 1, foreach=True)
        their_opt.step()
        if clip_and_average:
            with torch.no_grad():
                torch._foreach_lerp_(averages, weights, 0.001)

    fused = Contestant(lambda: our_opt.minimize(F.cross_entropy(ours(x), y)))
    return {"torch": Contestant(plain), "gradstep": fused}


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


LOOPS = {
    "small MLP": lambda: small_mlp(False),
    "small MLP, clip and average": lambda: small_mlp(True),
    "ACGAN 8x8, fp32": lambda: gan(8, torch.float32),
    "ACGAN 8x8, bf16": lambda: gan(8, torch.bfloat16),
    "ACGAN 28x28, fp32": lambda: gan(28, torch.float32),
    "ACGAN 28x28, bf16": lambda: gan(28, torch.bfloat16),
}

if __name__ == "__main__":
    print_header("loop", "torch", "gradstep", "ratio")
    for name, make in LOOPS.items():
        times = race(make(), seconds=20 if "28" in name else 5)
        print_row(
            name, *map(duration, times.values()), f"{times['torch'] / times['gradstep']:.2f}x"
        )
