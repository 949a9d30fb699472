"""Drawing a Poisson sample and collating it, against Opacus's data loader."""

from itertools import chain, repeat

import torch
from opacus.data_loader import DPDataLoader
from race import Contestant, duration, print_header, print_row, race
from torch.utils.data import Subset, TensorDataset

import gradstep as gs

SIZES = (900, 30), (50_000, 2000), (3_000_000, 4000)  # examples, and the size of a lot


def compare(dataset, lot_size: int) -> list[float]:
    loader = DPDataLoader(dataset, sample_rate=lot_size / len(dataset))
    batches = chain.from_iterable(repeat(loader))
    lots = gs.Privacy(len(dataset), lot_size, clip=1, noise=1).lots(dataset, steps=10**9)
    draws = {"Opacus": lambda: next(batches), "gradstep": lambda: list(next(lots))}
    return list(race({name: Contestant(draw) for name, draw in draws.items()}, 1).values())


if __name__ == "__main__":
    print_header("examples", "lot", "a TensorDataset", "any other data set")
    for examples, lot_size in SIZES:
        tensors = TensorDataset(torch.rand(examples, 24), torch.randint(10, (examples,)))
        times = [compare(x, lot_size) for x in (tensors, Subset(tensors, range(examples)))]
        cells = (f"{duration(own)} ({theirs / own:.2f}x)" for theirs, own in times)
        print_row(f"{examples:,}", lot_size, *cells)
