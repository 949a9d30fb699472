"""Runs the rules that call tensor functions, on batches of parameters with equal shapes.

Kernels write a call's arguments into a stack, torch runs the function on it, and the last kernel
finishes the update. Batches take turns in the same memory, which is small enough for the cache.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import repeat
from operator import is_
from typing import Any, Protocol

import torch
from torch import Tensor

from gradstep.compat import dtensor
from gradstep.compat.internals import foreach_copy_, storage_id
from gradstep.kernels import scalars
from gradstep.kernels.element import working_dtype
from gradstep.kernels.executor import Executor, Inputs, Launch, Row
from gradstep.kernels.tensor_function import Call

BATCH_SIZE = {True: 2**21, False: 2**25}  # elements, by whether they are on a CPU
_SMALL = 2**17  # elements of a stack that costs less to pad than to run in parts
_ALIGNMENT = 16  # elements

# The keyword arguments of calls in this step, by the call's id, the group and the counters.
Keywords = dict[tuple[int, int, bytes], dict[str, Any]]


class Team(Protocol):
    """Ranks that all hold the same rows, and divide the costly calls among them."""

    rank: int
    size: int
    rounds_alike: bool  # whether torch gives the same bits on all of them

    def share(self, results: Sequence[tuple[Tensor, int]]) -> None:
        """Gives each flat tensor the values that it has on its rank. Raises if one has failed."""


class Batch:
    def __init__(self, rows: dict[int, Row], kind: type[Executor], inputs: Inputs) -> None:
        self._rows, self._indices, self._kind, self._inputs = rows, list(rows), kind, inputs
        self._first = first = next(iter(rows.values()))
        self.calls, weight = first.variant.trace().calls, first.weight
        self._is_padded = (
            len({(row.weight.shape, row.weight.stride()) for row in rows.values()}) > 1
        )
        self._size = max(row.weight.numel() for row in rows.values())
        self._length = -(-len(rows) * self._size // _ALIGNMENT) * _ALIGNMENT  # of a stack
        self.room_needed = self._length * sum(len(call.columns) for call in self.calls)
        self.device_type = weight.device.type
        self.room_kind = weight.device, working_dtype(weight.dtype)
        self._is_sharded = dtensor.is_sharded(first.parameter)
        states = (call.callee.state for call in self.calls)
        names = (list(state((*first.parameter.shape,))) if state else [] for state in states)
        self._state_names = dict(zip(map(id, self.calls), names, strict=True))
        self.can_be_shared = _can_be_shared(first)
        shape = first.parameter.shape  # not the shard's, so that all ranks take one order
        self.cost = len(rows) * shape.numel() * min(shape[:1].numel(), shape[1:].numel())

    def settle_in(self, room: Tensor) -> None:
        rows, weight = self._rows, self._first.weight
        columns = [column for call in self.calls for column in call.columns]
        self.flat = {c: room[i * self._length :][: self._length] for i, c in enumerate(columns)}
        shape, strides = ((self._size,), (1,)) if self._is_padded else _layout(weight)
        layout = (len(rows), *shape), (self._size, *strides)
        self._stacks = {column: flat.as_strided(*layout) for column, flat in self.flat.items()}
        self._room, wide = room[: self.room_needed], {}
        for place, (i, row) in enumerate(rows.items()):
            own = _layout(row.weight)
            extra = (flat[place * self._size :].as_strided(*own) for flat in self.flat.values())
            wide[i] = row._replace(tensors=(*row.tensors, *extra))
        variant, last = self._first.variant, len(self.calls)
        stages = (
            variant._replace(stage=stage, averaged=variant.averaged and stage == last)
            for stage in range(last + 1)
        )
        self._stages = [
            self._kind({i: row._replace(variant=v) for i, row in wide.items()}, self._inputs, True)
            for v in stages
        ]

    def is_idle(self) -> bool:
        return all(map(is_, map(self._inputs.gradients.__getitem__, self._rows), repeat(None)))

    def call(self, norm: float | Tensor, known: Keywords) -> None:
        """Leaves each call's result in its first column. Nothing else changes before `finish`."""
        inputs, cohorts = self._inputs, defaultdict(list)
        self._changes: list[tuple[Tensor, Tensor]] = []
        if self._is_padded:
            self._room.zero_()
        for place, i in enumerate(self._rows):
            if inputs.gradients[i] is not None:
                cohorts[inputs.counters[i].tobytes()].append(place)
        for call, stage in zip(self.calls, self._stages, strict=False):
            for launch in stage.launches(norm):
                launch()
            for counters, places in cohorts.items():
                if (key := (id(call), group := self._first.group, counters)) not in known:
                    leaves = inputs.leaves(self._indices[places[0]], group)
                    numbers = map(float, scalars.results(call.numbers, leaves))
                    known[key] = call.settings | dict(zip(call.names, numbers, strict=True))
                self._call_on(call, places, known[key])

    def finish(self, norm: float | Tensor) -> None:
        for launch in self._stages[-1].launches(norm):
            launch()
        if changes := vars(self).pop("_changes", ()):
            foreach_copy_(*zip(*changes, strict=True))

    def _call_on(self, call: Call, places: list[int], keywords: dict[str, Any]) -> None:
        rows, first = [self._rows[self._indices[place]] for place in places], self._first
        stacks = [self._stacks[column] for column in call.columns]
        is_all = len(places) == len(self._rows)
        arguments = stacks if is_all else [stack[places] for stack in stacks]
        if self._is_sharded:
            arguments = [dtensor.gather_stack(x, first.parameter) for x in arguments]
        names = self._state_names[id(call)]
        old = {name: _stack([row.own_state[name] for row in rows]) for name in names}
        result, state = call.callee.run(arguments, keywords, old)
        overwritten = set(map(storage_id, (stacks[0], *old.values())))  # before they are read
        for name, before in old.items():
            if (after := state[name]) is not before:
                is_apart = storage_id(after) not in overwritten
                if not (is_apart and after.is_cpu and math.isfinite(after.sum())):
                    after = torch.where(after.isfinite(), after, before)
                if len(rows) == 1:  # then `before` is a view of the state
                    self._changes.append((before, after))
                else:
                    self._changes += zip(
                        (x.own_state[name] for x in rows), after.unbind(), strict=True
                    )
        if self._is_sharded:
            result = dtensor.shard_stack(result, first.parameter)
        if not is_all:
            stacks[0][places] = result
        elif not result.is_set_to(stacks[0]):
            stacks[0].copy_(result.clone() if storage_id(result) in overwritten else result)


class Batches:
    """All batches of a table. A round has a batch for each rank of the team, or else one."""

    @torch.inference_mode(False)
    def __init__(
        self, rows: Mapping[int, tuple[Row, type[Executor]]], inputs: Inputs, team: Team | None
    ) -> None:
        self._inputs, self._team = inputs, team
        ranks = team.size if team else 1
        batches = sorted(_split(rows, inputs, team), key=lambda batch: -batch.cost)
        shared = [batch for batch in batches if team and batch.can_be_shared]
        self._rounds = [(shared[i : i + ranks], True) for i in range(0, len(shared), ranks)]
        self._rounds += [([batch], False) for batch in batches if batch not in shared]
        self._has_state = any(call.callee.state for batch in batches for call in batch.calls)
        sizes: dict[tuple[Any, ...], int] = defaultdict(int)
        places = {
            b: (seat, *b.room_kind) for each, _ in self._rounds for seat, b in enumerate(each)
        }
        for batch, place in places.items():
            sizes[place] = max(sizes[place], batch.room_needed)
        rooms = {at: torch.zeros(size, device=at[1], dtype=at[2]) for at, size in sizes.items()}
        for batch, place in places.items():
            batch.settle_in(rooms[place])

    @torch.inference_mode(False)  # whose tensors would not show a write
    @torch.no_grad()
    def update(self, norm: float | Tensor, begin: Launch) -> None:
        """Calls `begin` before it changes anything."""
        # Kernels on a GPU skip by themselves, but only the host can keep a function's state still.
        team = self._team
        follows_first = team is not None and not team.rounds_alike  # or their weights would drift
        must_know = self._has_state or follows_first or type(norm) is float
        if must_know and not float(norm) <= self._inputs.limit[0]:
            return
        known: Keywords = {}
        for batches, is_shared in self._rounds:
            active = {seat: batch for seat, batch in enumerate(batches) if not batch.is_idle()}
            with _without_autocast(batches[0].device_type):
                for seat, batch in active.items():
                    if not (is_shared and team) or seat == team.rank:
                        batch.call(norm, known)
            if team and active and (is_shared or follows_first):
                team.share(
                    [(b.flat[c.columns[0]], seat) for seat, b in active.items() for c in b.calls]
                )
            begin()
            for batch in active.values():
                batch.finish(norm)


def _split(
    rows: Mapping[int, tuple[Row, type[Executor]]], inputs: Inputs, team: Team | None
) -> list[Batch]:
    alike: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    small = {i: row.weight.numel() for i, (row, _) in rows.items() if _is_flat(row)}
    while len(small) * max(small.values(), default=0) > _SMALL:
        largest = max(small.values())
        small = {i: size for i, size in small.items() if size < largest}
    for i, (row, kind) in rows.items():
        weight = row.weight
        form = i in small or dtensor.form(row.parameter) or (weight.shape, weight.stride())
        alike[row.group, row.variant, weight.device, form, kind].append(i)
    batches, total = [], sum(row.parameter.numel() for row, _ in rows.values())
    for indices in alike.values():
        row, kind = rows[indices[0]]
        size = BATCH_SIZE[row.weight.is_cpu or bool(team and not team.rounds_alike)]
        size *= 4 if _can_be_shared(row) else 1  # threads divide a stack of products best
        if row.variant.packed:  # a stack must not take back what 8 bits have saved
            size = min(size, total // 3, max(2**18, total // 64))
        most = max(1, size // max(1, row.parameter.numel()))
        ranks = team.size if team and _can_be_shared(row) else 1
        count = min(len(indices), math.ceil(len(indices) / most / ranks) * ranks)
        parts = [indices[first::count] for first in range(count)]
        if ranks == 1 and _can_be_shared(row) and row.parameter.numel() >= _SMALL // 2:
            # An odd one would keep one thread busy while the other waits.
            parts += [[part.pop()] for part in parts if len(part) > 1 and len(part) % 2]
        batches += [Batch({i: rows[i][0] for i in part}, kind, inputs) for part in parts]
    return batches


def _is_flat(row: Row) -> bool:
    calls = row.variant.trace().calls
    return all(call.callee.flat for call in calls) and not dtensor.is_sharded(row.parameter)


def _layout(weight: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return weight.shape, torch.empty_like(weight, device="meta").stride()


def _without_autocast(device: str) -> AbstractContextManager[Any]:
    return (
        torch.autocast(device, enabled=False)
        if torch.is_autocast_enabled(device)
        else nullcontext()
    )


def _can_be_shared(row: Row) -> bool:
    """A function with state of its own must run wherever that state is."""
    return all(c.callee.costly and not c.callee.state for c in row.variant.trace().calls)


def _stack(tensors: list[Tensor]) -> Tensor:
    return tensors[0].unsqueeze(0) if len(tensors) == 1 else torch.stack(tensors)
