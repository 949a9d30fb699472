"""An optimizer whose state, and whose step, are on parameter servers."""

import copy
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradstep.distributed import model_tensors
from gradstep.distributed.parameter_server.connection import Connection
from gradstep.distributed.parameter_server.messages import (
    Books,
    Packed,
    Parcel,
    Player,
    Push,
    Ref,
    Reply,
    Terms,
    Timetable,
    Writes,
    pack_entry,
    unpack_entry,
)
from gradstep.distributed.parameter_server.weights import Weights
from gradstep.optim.hyperparameters import Hyperparameters
from gradstep.optim.optimizer import Optimizer
from gradstep.step.accumulator import Source
from gradstep.step.averaging import is_swapped
from gradstep.step.gradients import Gradients
from gradstep.step.identity import same_objects
from gradstep.step.parameters import Parameters
from gradstep.step.state import Entries
from gradstep.step.strategy import Strategy


class Worker(Strategy):
    """`reduce` sends the gradient and leaves nothing to apply here. `publish` takes the reply."""

    def __init__(
        self,
        replicas: Any,
        terms: Terms,
        connect: Callable[[], Connection],
        local: Strategy,
        optimizer: Optimizer,
    ) -> None:
        self.replicas, self.count, self._terms = replicas, terms.aggregate, terms
        self._connect, self._local = connect, local  # `local` may be a set of towers
        self._optimizer: Optimizer = weakref.proxy(optimizer)
        self._parameters: list[Tensor] = []
        self._has_pushed = False  # since it joined, or loaded a checkpoint
        self._joined_late = False
        self._checkpoint: tuple[Books, Entries] | None = None  # until the first push after a load
        self._reply: Reply | None = None
        # A GradScaler would otherwise leave out the step that the other workers wait for.
        optimizer._step_supports_amp_scaling = True  # type: ignore[attr-defined]

    def source(self, roster: Parameters, must_scale: bool) -> Source:
        return self._local.source(roster, must_scale)

    def check_private(self) -> None:
        raise ValueError(
            "a private optimizer cannot use a parameter server, where the workers that count "
            "depend on their speed, and so on their data: use gs.AllReduce"
        )

    @torch.no_grad()
    def admit(self) -> None:
        optimizer, roster = self._optimizer, self._optimizer._roster
        if self._parameters:
            raise ValueError("under a parameter server, give all groups to the constructor")
        if optimizer._rule.reads_spread and self._local.count > 1:
            raise ValueError(
                f"{optimizer.rule_name()} reads each replica's own gradient, so it takes towers or "
                "a parameter server, and not both"
            )
        self._local.admit()
        tensors = model_tensors.model_tensors(roster)
        connection = self._connection = self._connect()
        self._number, self._parameters = connection.players, roster.parameters
        self._places = connection.deal(self._parameters)
        rest = [tensor for tensor in tensors if tensor not in connection.places]
        description = [
            *(model_tensors.describe(tensor, name, False) for tensor, name in tensors.items()),
            f"{optimizer.rule_name()} with groups of {np.bincount(roster.groups).tolist()} tensors",
            f"the places {self._places}",
        ]
        while not (reply := connection.call("join", connection.worker, self._number, description)):
            weights = self._put(lambda rows: {r: Packed.of(self._parameters[r]) for r in rows})
            player = self._as_player(description)
            connection.call("add_player", self._number, player, weights, [*map(Packed.of, rest)])
        connection.count_player()
        model_tensors.overwrite(rest, map(Packed.tensor, reply.asked_for[0]))
        optimizer._guard.remember()
        self._weights = Weights(self._parameters, roster.names, connection.loaded)
        # Another player may have loaded some, and the program have written to them since.
        self._adopt(reply, spared=self._weights.all_writes())
        self._weights.changing.clear()
        self._joined_late, optimizer.report = reply.version > 0, reply.report

    # The step

    def reduce(self, source: Source, reading: Hyperparameters) -> None:
        optimizer, parameters = self._optimizer, self._parameters
        if not same_objects(optimizer._roster.parameters, parameters):
            raise RuntimeError("under a parameter server, param_groups must keep their parameters")
        found = source.take_with_others(optimizer) or Gradients(parameters, [], examples=0)
        gradients = {row: g for row, g in enumerate(found.tensors) if g is not None}
        if gradients:
            found.unscale()  # which raises if no example was counted
        self._amend_load()
        writes = self._weights.likely_writes(gradients)
        parcels = self._put(lambda rows: self._parcel(rows, gradients, writes))
        version, timetable = self._claimed_version(writes), self._timetable(reading)
        push = Push(version, found.unit, found.examples, found.loss_scale, timetable, parcels)
        self._has_pushed, self._checkpoint = True, None
        source.spend()  # so that an interrupt cannot make the gradient count twice
        self._reply = self._connection.call("push", self._connection.worker, self._number, push)

    def publish(self) -> None:
        optimizer, reply, self._reply = self._optimizer, self._reply, None
        assert reply is not None
        self._adopt(reply)
        report = optimizer.report = reply.report
        summaries, roster = optimizer._summaries, optimizer._roster
        if summaries and summaries.is_due(report.updates):
            elsewhere = Gradients(self._parameters, [None] * len(self._parameters))
            summaries.write(optimizer._prefix, report, reply.rates, elsewhere, roster)
        if not report.applied and report.tensors:
            optimizer._progress.check(report)

    def _adopt(self, reply: Reply, spared: Collection[int] = ()) -> None:
        """Takes the servers' counters and weights. All of those are of one update."""
        self._weights.take(reply.weights, spared)
        self._local.publish()
        self._version = reply.version
        self._optimizer._settings.show(reply.rates)
        for ours, theirs in zip(self._books(), reply.books, strict=True):
            vars(ours).update(vars(theirs))

    def _claimed_version(self, writes: Writes) -> int | None:
        """What a program does to its model at start-up must not replace the others' training."""
        if self._has_pushed or not (writes or self._checkpoint):
            return None if self._terms.asynchronous else self._version
        if writes and self._joined_late:
            warnings.warn(
                "this worker wrote to its weights after joining a run that is under way, and the "
                "servers' replace them. To go back to a checkpoint, load the optimizer too.",
                stacklevel=5,
            )
            return -1
        return self._version

    def _parcel(self, rows: list[int], gradients: dict[int, Tensor], writes: Writes) -> Parcel:
        return Parcel(
            {row: Packed.of(gradients[row]) for row in rows if row in gradients},
            {row for row in rows if self._parameters[row].requires_grad},
            {row: writes[row] for row in rows if row in writes},
        )

    def _put(self, message: Callable[[list[int]], object]) -> dict[int, Ref]:
        """Stores, for each server, the message about its rows."""
        rows = defaultdict(list)
        for row, place in enumerate(self._places):
            rows[place.server].append(row)
        return {server: self._connection.put(message(own)) for server, own in rows.items()}

    def _timetable(self, reading: Hyperparameters) -> Timetable:
        if not self._terms.asynchronous:
            return Timetable(reading)
        optimizer = self._optimizer
        rates = [each.schedule for each in optimizer._settings.follow(optimizer.param_groups)]
        return Timetable(reading, rates, optimizer.average if callable(optimizer.average) else None)

    def _books(self) -> Books:
        return Books(self._optimizer._progress, self._optimizer._scaler)

    def _as_player(self, description: list[str]) -> Player:
        optimizer, roster = self._optimizer, self._optimizer._roster
        backend = "eager" if optimizer._backend == "eager" else "auto"  # servers use their CPUs
        sizes = [parameter.numel() for parameter in self._parameters]
        rows = self._places, roster.names, roster.groups, sizes
        return Player(description, optimizer._rule, backend, *rows, self._books())

    # State

    def whole(self, entries: Entries, keys: Collection[str] | None = None) -> Entries:
        """Also brings the model up to date, so that it and the state are of one update."""
        source = self._optimizer._source
        if keys is None:
            source.refuse_kept("the servers do not know of this worker's gradients")
        self._amend_load()
        reply = self._connection.call("read_state", self._number, keys)
        # A gradient, or the weights that averaged() holds, must stay with their own version.
        if source.is_empty() and not source.any_grad() and not is_swapped(self._optimizer._roster):
            self._adopt(reply._replace(weights=[]) if reply.version == self._version else reply)
        rows = (item for part in reply.asked_for for item in part.items())
        return {self._parameters[row]: unpack_entry(entry) for row, entry in rows}

    def loaded(self) -> None:
        optimizer = self._optimizer
        self._checkpoint = copy.deepcopy(self._books()), optimizer.state
        optimizer.state, self._has_pushed = defaultdict(dict), False
        if not self._send_checkpoint(amends=False):
            optimizer._source.clear()  # or what one process kept would count for each worker

    def _amend_load(self) -> None:
        """If the model was loaded after the optimizer, the servers got the wrong weights."""
        is_open = self._checkpoint is not None and not is_swapped(self._optimizer._roster)
        if is_open and self._weights.all_writes():
            self._send_checkpoint(amends=True)

    def _send_checkpoint(self, amends: bool) -> bool:
        """Returns whether this worker was the first to do so."""
        assert self._checkpoint is not None
        (books, entries), parameters, connection = (
            self._checkpoint,
            self._parameters,
            self._connection,
        )
        writes = self._weights.hand_over()

        def message(rows: list[int]) -> object:
            state = {
                r: pack_entry(entries[parameters[r]]) for r in rows if parameters[r] in entries
            }
            return self._parcel(rows, {}, writes), state

        self._version, is_first = connection.call(
            "write_state", connection.worker, self._number, books, self._put(message), amends
        )
        return bool(is_first)

    def __reduce__(self) -> Any:
        raise TypeError("an optimizer on parameter servers cannot be copied: use its state_dict")
