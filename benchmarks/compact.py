"""`compact=True`: its bytes, its distance from the wide path, and its time beside its peers."""

import argparse
from functools import partial

import torch
from models import DTYPES, MODELS, OTHER_MODELS, parameters
from race import duration, print_header, print_row, race
from rules import stepping
from torch import nn

import gradstep as gs

STEPS = 300


def bytes_each(optimizer: torch.optim.Optimizer, with_buffer: bool = True) -> float:
    """Of weights, gradients and state, for each parameter. The buffer is what Muon works in."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    state = sum(x.nbytes for entry in optimizer.state.values() for x in entry.values())
    if (
        with_buffer
        and isinstance(optimizer, gs.Optimizer)
        and (batches := optimizer._engine.state._layout.table._batches)
    ):
        state += 4 * max(batch.room_needed for each, _ in batches._rounds for batch in each)
    return (2 * sum(w.nbytes for w in weights) + state) / sum(w.numel() for w in weights)


def memory() -> None:
    print_header("bytes for each parameter in bf16", "wide", "compact", "with its buffer")
    for kind in gs.AdamW, gs.Muon:
        shapes = [shape for shape in MODELS["40M"][1:] if len(shape) == 2]
        cells = []
        for compact in False, True:
            weights = parameters(shapes if kind is gs.Muon else MODELS["40M"], torch.bfloat16)
            contestant = stepping(optimizer := kind(weights, compact=compact))
            contestant.prepare(), contestant.run()
            cells.append(f"{bytes_each(optimizer, with_buffer=False):.2f}")
        print_row(kind.__name__, *cells, f"{bytes_each(optimizer):.2f}")


def distance(size: float, spread: float, drift: float) -> float:
    """From the wide path, as a share of the way that it has travelled."""
    torch.manual_seed(0)
    sizes, direction = size * spread ** -torch.rand(2**16), drift * torch.randn(2**16)
    wide, compact = (nn.Parameter(torch.zeros(2**16)) for _ in range(2))
    optimizers = gs.AdamW([wide]), gs.AdamW([compact], compact=True)
    for _ in range(STEPS):
        gradient = sizes * (direction + torch.randn(2**16))
        for optimizer in optimizers:
            optimizer.apply({"0": gradient})
    return ((compact - wide).norm() / wide.norm()).item()


def distances() -> None:
    drifts = {"noise": 0, "noise and a drift as large": 1, "a drift ten times the noise": 10}
    print_header("sizes within a block", *drifts)
    for label, spread in ("equal", 1), ("differ a hundredfold", 100):
        worst = (
            max(distance(10.0**-k, spread, x) for k in range(0, 9, 2)) for x in drifts.values()
        )
        print_row(label, *(f"{each:.1%}" for each in worst))


def times(models: dict, seconds: float) -> None:
    import bitsandbytes
    import torchao.optim

    kinds = {
        "compact": partial(gs.AdamW, compact=True),
        "wide": gs.AdamW,
        "bitsandbytes": bitsandbytes.optim.AdamW8bit,
        "torchao": torchao.optim.AdamW8bit,
    }
    print_header("model", "dtype", *kinds)
    for model, shapes in models.items():
        for name in "bf16", "fp32":
            built = {label: kind(parameters(shapes, DTYPES[name])) for label, kind in kinds.items()}
            found = race({label: stepping(each) for label, each in built.items()}, seconds)
            ours = found.pop("compact")
            cells = (f"{duration(time)}, {time / ours:.2f}x" for time in found.values())
            print_row(model, name, duration(ours), *cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="for each cell")
    seconds = parser.parse_args().seconds
    memory()
    print()
    distances()
    print()
    times({"40M": MODELS["40M"], "3M": OTHER_MODELS["3M"]}, seconds)
