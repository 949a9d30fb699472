"""Clip + AdamW + average, against torch's fastest assembly of the same work.

In half precision both sides keep float32 masters, and in fp16 both unscale and check.
"""

import argparse
import statistics

import torch
from models import DTYPES, MODELS, OTHER_MODELS, Feed, parameters
from race import Contestant, duration, print_header, print_row, race

import gradstep as gs

CLIP, DECAY = 1.0, 0.999


def ours(weights: list) -> Contestant:
    optimizer, feed = gs.AdamW(weights, clip_norm=CLIP, average=DECAY), Feed(weights)

    def prepare() -> None:
        assert optimizer.report.skips == 0, "a skipped step would be no fair race"
        optimizer.backward(feed.loss())

    return Contestant(optimizer.step, prepare)


def assembly(weights: list) -> Contestant:
    feed, dtype = Feed(weights), weights[0].dtype
    is_half = dtype is not torch.float32
    masters = [weight.detach().float() for weight in weights] if is_half else weights
    averages = [master.detach().clone() for master in masters]
    optimizer = torch.optim.AdamW(masters, fused=True)
    scaler = torch.amp.GradScaler(weights[0].device.type, enabled=dtype is torch.float16)
    scaler.scale(weights[0].new_ones(()))
    wide_gradients = [torch.zeros_like(master) for master in masters] if is_half else []
    for master, gradient in zip(masters, wide_gradients, strict=False):
        master.grad = gradient

    @torch.no_grad()
    def step() -> None:
        if is_half:
            torch._foreach_copy_(wide_gradients, [weight.grad for weight in weights])
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(masters, CLIP, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        if is_half:
            torch._foreach_copy_(weights, masters)
        torch._foreach_lerp_(averages, masters, 1 - DECAY)

    return Contestant(step, lambda: feed.fill_grad(scaler.get_scale()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", action="store_true", help="shapes that nothing was tuned on")
    parser.add_argument("--seconds", type=float, default=4, help="for each cell")
    arguments = parser.parse_args()

    print_header("model", "dtype", "torch", "gradstep", "ratio")
    ratios = []
    for model, shapes in (OTHER_MODELS if arguments.other else MODELS).items():
        for name, dtype in DTYPES.items():
            makers = {"torch": assembly, "gradstep": ours}
            contestants = {key: make(parameters(shapes, dtype)) for key, make in makers.items()}
            times = race(contestants, arguments.seconds)
            ratios.append(times["torch"] / times["gradstep"])
            print_row(model, name, *map(duration, times.values()), f"{ratios[-1]:.2f}x")
    print(f"\ngeometric mean: {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
