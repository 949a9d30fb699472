"""What per-tensor statistics add to a step of clip + AdamW + average.

Pass 1 always takes them. Here they are also made use of: by summaries, on the steps between two
that write, and by reading every tensor's report after every step.
"""

import tempfile

import torch
from models import MODELS, Feed, parameters
from race import Contestant, duration, print_header, print_row, race

import gradstep as gs


def stepping(shapes: list, summaries: gs.TensorBoard | None, reads: bool = False) -> Contestant:
    feed = Feed(parameters(shapes, torch.float32))
    optimizer = gs.AdamW(feed.weights, clip_norm=1, average=0.999, summaries=summaries)

    def step() -> object:
        optimizer.step()
        return reads and optimizer.report.tensors

    return Contestant(step, lambda: optimizer.backward(feed.loss()))


if __name__ == "__main__":
    print_header("model", "step", "with summaries", "reading all", "a step that writes")
    with tempfile.TemporaryDirectory() as folder:
        rarely, always = gs.TensorBoard(folder, every=10**9), gs.TensorBoard(folder, every=1)
        for model, shapes in MODELS.items():
            uses = {"plain": (None,), "summaries": (rarely,), "reads": (None, True)}
            plain, *others = race({k: stepping(shapes, *x) for k, x in uses.items()}, 5).values()
            (writing,) = race({"writes": stepping(shapes, always)}, 0).values()
            shares = (f"{time / plain - 1:+.0%}" for time in others)
            print_row(model, duration(plain), *shares, duration(writing))
        rarely.close()
        always.close()
