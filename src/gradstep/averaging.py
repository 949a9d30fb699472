"""Puts the Polyak average in the place of the weights for a while."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from gradstep import sharded
from gradstep.roster import Roster
from gradstep.state import Entries

# The parameters of each `averaged()` that is open, whichever optimizer opened it.
open_swaps: dict[object, set[int]] = {}


@contextmanager
def swapped(parameters: Sequence[Tensor], entries: Entries) -> Iterator[None]:
    token = object()
    open_swaps[token] = set(map(id, parameters))
    live: list[tuple[Tensor, Tensor]] = []
    try:
        with torch.no_grad():
            for parameter in parameters:
                if (average := entries.get(parameter, {}).get("average")) is not None:
                    live.append((parameter, parameter.clone()))
                    if average.dtype is not parameter.dtype:
                        largest = torch.finfo(parameter.dtype).max
                        average = average.clamp(-largest, largest)
                    parameter.copy_(average)
        _drop_stale_copies(parameters)
        yield
    finally:
        with torch.no_grad():
            # In reverse, in case two parameters share memory.
            for parameter, weights in reversed(live):
                parameter.copy_(weights)
        _drop_stale_copies(parameters)
        del open_swaps[token]


def _drop_stale_copies(parameters: Sequence[Tensor]) -> None:
    torch.clear_autocast_cache()
    sharded.drop_gathered(parameters)


def refuse_while_swapped(roster: Roster, action: str) -> None:
    for swap in list(open_swaps.values()):
        if not swap.isdisjoint(map(id, roster.parameters)):
            raise RuntimeError(
                f"cannot {action} inside averaged(), because the model then holds the average "
                "and not the weights that are being trained"
            )
