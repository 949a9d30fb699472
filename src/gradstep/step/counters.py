"""The numbers that each parameter keeps for itself: its `step`, and a rule's `Scalar` state."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradstep.kernels import scalars
from gradstep.kernels.executor import Row
from gradstep.kernels.table import Table


class Counters:
    """Each one in `opt.state` becomes a view of the table's array, so that all advance at once.

    A step in shared memory stays there, for other processes to count in too.
    """

    def __init__(self, table: Table, rows: Sequence[Row], entries: list[dict[str, Any]]) -> None:
        self._inputs = inputs = table.inputs
        self._shared: dict[int, Tensor] = {}
        self._running: dict[int, list[int]] = defaultdict(list)  # rows by group
        views = torch.from_numpy(inputs.counters).view(-1).unbind()
        watched, width = [], inputs.counters.shape[1]
        for i, (row, entry) in enumerate(zip(rows, entries, strict=True)):
            for k, name in enumerate(row.variant.rule.counters):
                if (value := entry.get(name)) is not None:
                    inputs.counters[i, k] = float(value)
                    if not k and isinstance(value, Tensor) and value.is_cpu and value.is_shared():
                        self._shared[i] = value
                    else:
                        entry[name] = views[i * width + k]
                    watched.append(entry[name])
            if len(row.variant.rule.counters) > 1:
                self._running[row.group].append(i)
        self._programs = {
            g: rows[i].variant.trace().counters for g, (i, *_) in self._running.items()
        }
        self._increments = np.zeros(len(rows))
        self._is_counted = False
        self._next: Any = None  # all counters, as they will be if the step is applied
        table.watch(watched)

    def expect(self, present: list[bool]) -> None:
        """Only a parameter with a gradient counts."""
        self._increments = increments = np.array(present, np.float64)
        moving = {g: [i for i in rows if increments[i]] for g, rows in self._running.items()}
        self._moving = {group: np.array(rows) for group, rows in moving.items() if rows}

    def advance(self) -> None:
        """A rule sees its step already counted, and its other counters as they were."""
        inputs, self._is_counted = self._inputs, True
        inputs.steps += self._increments
        if self._shared:
            self._count_shared(1)
        if self._running:
            self._next = counters = inputs.counters.copy()
            for group, rows in self._moving.items():
                leaves = inputs.leaves(rows, group)
                own = leaves["counter"]
                # Most often all are equal, and one row is much quicker than an array.
                is_uniform = own.tobytes() == own[0].tobytes() * len(own)
                leaves["counter"] = own[0] if is_uniform else own.T
                for k, value in enumerate(scalars.results(self._programs[group], leaves), 1):
                    counters[rows, k] = value

    def commit(self) -> None:
        if self._next is not None:
            self._inputs.counters[:] = self._next
        self._is_counted, self._next = False, None

    def roll_back(self) -> None:
        if self._is_counted:
            self._is_counted, self._next = False, None
            self._inputs.steps -= self._increments
            self._count_shared(-1)

    def _count_shared(self, sign: int) -> None:
        for i, step in self._shared.items():
            self._inputs.steps[i] = float(step.add_(sign * self._increments[i]))
