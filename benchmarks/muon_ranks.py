"""Muon's step on two ranks of one thread each, against the same step on a rank that is alone.

Both ranks' figures include averaging the gradients, which a plain SGD step shows by itself.
"""

import torch
import torch.distributed as dist
from group import launch, race_together
from models import Feed, parameters, transformer
from race import duration, print_header, print_row

import gradstep as gs

WIDTHS = {192: 4, 512: 2}  # and the layers of each


def stepping(kind: type, shapes: list, **options: object):
    weights = parameters(shapes, torch.float32)
    optimizer = kind(weights, **options)
    Feed(weights).fill_grad()
    return optimizer.step


def main() -> None:
    modes = {"two ranks": {}, "sharded": {"shard": True}}
    if dist.get_rank() == 0:
        print_header("width", "alone", *modes, "SGD on two ranks")
    for width, layers in WIDTHS.items():
        shapes = [shape for shape in transformer(width, layers, 1)[1:] if len(shape) == 2]
        steps = {"alone": stepping(gs.Muon, shapes)}
        steps |= {
            n: stepping(gs.Muon, shapes, replicas=gs.AllReduce(**x)) for n, x in modes.items()
        }
        steps["SGD"] = stepping(gs.SGD, shapes, replicas=gs.AllReduce())
        times = race_together(steps, 2)
        alone, sending = times.pop("alone"), times.pop("SGD")
        if dist.get_rank() == 0:
            cells = (f"{duration(time)}, {time / alone:.0%}" for time in times.values())
            print_row(width, duration(alone), *cells, duration(sending))


if __name__ == "__main__":
    launch(main)
