"""A worker's copy of the servers' weights, and what the program has written to it."""

from collections.abc import Collection, Iterable

import numpy as np
import torch
from torch import Tensor

from gradstep.compat.internals import foreach_copy_, version_of
from gradstep.distributed.model_tensors import bits
from gradstep.distributed.parameter_server.messages import Packed, Writes

_SLICE = 2**14  # elements of each frozen weight that a step compares


class Weights:
    def __init__(
        self, parameters: list[Tensor], names: list[str], loaded: dict[Tensor, Packed]
    ) -> None:
        """`loaded` has each weight as the servers last had it, and is shared by all players."""
        self._parameters, self._names, self._loaded = parameters, names, loaded
        self.changing: set[int] = set()  # the rows that snapshots have brought
        self._versions: list[int] = []
        self._turn = 0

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
        """Of a large frozen weight, a step reads one slice, unless its version has moved."""
        rows, self._turn = {*trained, *self.changing}, self._turn + 1
        for row, (parameter, seen) in enumerate(zip(self._parameters, self._versions, strict=True)):
            if row not in rows and (version_of(parameter) != seen or self._differs(parameter)):
                rows.add(row)
        return self._writes(rows)

    def _differs(self, parameter: Tensor) -> bool:
        before = self._loaded[parameter].tensor()
        if (parameter.shape, parameter.dtype) != (before.shape, before.dtype):
            return True
        now = parameter.detach().to_dense()
        if now.numel() > _SLICE:
            slices = min(len(now), now.numel() // _SLICE)
            now, before = (x[self._turn % slices :: slices] for x in (now, before))
        return not torch.equal(bits(now.cpu()), bits(before))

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
