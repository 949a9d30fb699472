"""Steps on an embedding table with sparse gradients, against torch's namesakes."""

from functools import partial

import torch
from race import Contestant, duration, print_header, print_row, race
from torch import nn

import gradstep as gs

# Rows and columns of the table, and lookups in a batch. Nothing was tuned on the last two.
TABLES = [(1_000_000, 32, 256), (1_000_000, 32, 65_536), (50_000, 300, 4000), (2000, 7, 19)]


def contestants(kind: type, height: int, width: int, lookups: int) -> tuple[Contestant, Contestant]:
    """The step alone, and a whole iteration."""
    table = nn.Embedding(height, width, sparse=True)
    optimizer, weights = kind(table.parameters()), torch.randn(lookups, width)

    def backward() -> None:
        optimizer.zero_grad()
        (table(torch.randint(height, (lookups,))) * weights).sum().backward()

    return Contestant(optimizer.step, backward), Contestant(lambda: (backward(), optimizer.step()))


def main() -> None:
    print_header("table, lookups", "rule", "torch", "gradstep", "ratio", "whole iteration")
    for sizes in TABLES:
        for rule in "SGD", "Adagrad", "SparseAdam":
            ours, theirs = (contestants(getattr(x, rule), *sizes) for x in (gs, torch.optim))
            compare = partial(race, seconds=0.5)
            step, whole = (
                compare({"ours": a, "torch": b}) for a, b in zip(ours, theirs, strict=True)
            )
            ratios = (f"{times['torch'] / times['ours']:.2f}x" for times in (step, whole))
            label = "{:,} x {}, {:,}".format(*sizes)
            print_row(label, rule, duration(step["torch"]), duration(step["ours"]), *ratios)


if __name__ == "__main__":
    torch.sparse.check_sparse_tensor_invariants.disable()
    main()
