"""Puts the Polyak average in the place of the weights for a while."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from gradstep.compat import dtensor
from gradstep.step.parameters import Parameters
from gradstep.step.state import Entries

# The parameters of each `averaged()` that is open, whichever optimizer opened it.
open_swaps: dict[object, set[int]] = {}


@contextmanager
def swapped(parameters: Sequence[Tensor], entries: Entries) -> Iterator[None]:
    token, averaged, averages = object(), [], []
    for parameter in parameters:
        if (average := entries.get(parameter, {}).get("average")) is not None:
            if (largest := torch.finfo(parameter.dtype).max) < torch.finfo(average.dtype).max:
                average = average.clamp(-largest, largest)
            averaged.append(parameter)
            averages.append(average)
    with torch.no_grad():
        live = list(map(Tensor.clone, averaged))
    open_swaps[token] = set(map(id, parameters))
    try:
        _write(averaged, averages)
        yield
    finally:
        _write(averaged, live)
        del open_swaps[token]


@torch.no_grad()
def _write(parameters: list[Tensor], values: list[Tensor]) -> None:
    dtensor.copy_all(parameters, values)
    dtensor.drop_gathered(parameters)
    torch.clear_autocast_cache()


def is_swapped(parameters: Parameters) -> bool:
    return any(not swap.isdisjoint(map(id, parameters.tensors)) for swap in [*open_swaps.values()])


def refuse_while_swapped(parameters: Parameters, action: str) -> None:
    if is_swapped(parameters):
        raise RuntimeError(
            f"cannot {action} inside averaged(), because the model then holds the average and "
            "not the weights that are being trained"
        )
