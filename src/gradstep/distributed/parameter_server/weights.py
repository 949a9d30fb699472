"""A worker's copy of the servers' weights, and what the program has written to it."""

from collections.abc import Collection, Iterable

import numpy as np
import torch
from torch import Tensor

from gradstep.compat.internals import foreach_copy_, version_of
from gradstep.distributed.parameter_server.messages import Packed, Writes


class Weights:
    def __init__(
        self, parameters: list[Tensor], names: list[str], loaded: dict[Tensor, Packed]
    ) -> None:
        """`loaded` has each weight as the servers last had it, and is shared by all players."""
        self._parameters, self._names, self._loaded = parameters, names, loaded
        self.changing: set[int] = set()  # the rows that snapshots have brought
        self._versions: list[int] = []

    @torch.no_grad()
    def take(self, snapshots: list[dict[int, Packed]], spared: Collection[int]) -> None:
        new = {
            self._parameters[row]: packed
            for snapshot in snapshots
            for row, packed in snapshot.items()
            if row not in spared
        }
        if new:
            foreach_copy_(list(new), [packed.tensor() for packed in new.values()])
            torch.clear_autocast_cache()
        self._loaded.update(new)
        self.changing.update(*snapshots)
        if snapshots:
            self._versions = [version_of(parameter) for parameter in self._parameters]

    def hand_over(self) -> Writes:
        """All of the weights, to replace the servers'."""
        copies = [Packed.of(parameter.detach().clone()) for parameter in self._parameters]
        self._loaded.update(zip(self._parameters, copies, strict=True))
        return {row: (None, copy) for row, copy in enumerate(copies)}

    def all_writes(self) -> Writes:
        return self._writes(row for row, p in enumerate(self._parameters) if p in self._loaded)

    def likely_writes(self, trained: Iterable[int]) -> Writes:
        """A large frozen part is not read at every step, unless its version counter has moved."""
        pairs = enumerate(zip(self._parameters, self._versions, strict=True))
        touched = (row for row, (parameter, seen) in pairs if version_of(parameter) != seen)
        return self._writes({*trained, *self.changing, *touched})

    def _writes(self, rows: Iterable[int]) -> Writes:
        """Comparing values finds those through `.data` too."""
        writes: Writes = {}
        for row in rows:
            now, before = Packed.of(self._parameters[row]), self._loaded[self._parameters[row]]
            if (now.dtype, now.bits.shape) != (before.dtype, before.bits.shape):
                raise RuntimeError(
                    f"{self._names[row]} has changed its dtype or shape since the servers took "
                    "it. Cast the model before building the optimizer."
                )
            if (where := np.asarray(now.bits != before.bits)).any():
                writes[row] = Packed(where, torch.bool), Packed(now.bits[where], now.dtype)
        return writes
