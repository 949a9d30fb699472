"""`gs.AllReduce`: one process for each replica, on `torch.distributed`."""

import secrets
import weakref
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gradstep.distributed import model_tensors
from gradstep.distributed.all_reduce import model_sync
from gradstep.distributed.all_reduce.overlap import Overlapped, is_worth_overlapping
from gradstep.distributed.all_reduce.partition import Partition
from gradstep.distributed.all_reduce.protocol import Exchange, Header, agree
from gradstep.distributed.all_reduce.reducer import Reducer
from gradstep.distributed.ranks import (
    Ranks,
    SharedError,
    as_message,
    digest,
    has_group,
    join_torchrun,
)
from gradstep.kernels import checks
from gradstep.kernels.measurement import join_shards
from gradstep.optim.hyperparameters import Hyperparameters
from gradstep.optim.optimizer import Optimizer
from gradstep.step.accumulator import Backward, Outline, Overlap, Source
from gradstep.step.gradients import Gradients
from gradstep.step.state import Entries
from gradstep.step.strategy import Strategy

Batch = TypeVar("Batch")

_TOLD = "The other ranks raise too, and none has taken this step."
_COMPARE_EVERY = 256  # updates between two checks that all ranks have the same weights


class AllReduce:
    """Averages gradients over the ranks of a process group, weighted by their examples.

    Every rank builds the same optimizers and calls `step` for each, with or without a loss.
    Training starts from rank 0's model.

    Args:
        group: The default is all ranks. If no group is initialised, torchrun's is joined.
        shard: Splits the rule's state, the masters and the average over the ranks. `averaged`
            and `state_dict` must then be called on every rank.
        shared_memory: For CPU ranks on one Linux machine. They read each other's gradients in
            place, which is much faster than Gloo's sockets.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        shard: bool = False,
        *,
        shared_memory: bool = False,
    ) -> None:
        if not has_group():
            join_torchrun()
        self._ranks, self.shard = Ranks(group), bool(shard)
        self.shared_memory = bool(shared_memory)
        self.rank, self.size = self._ranks.rank, self._ranks.size

    def padded(self, batches: Iterable[Batch]) -> Iterator[Batch | None]:
        """This rank's batches, and then None for as long as another rank has more."""
        for batch in batches:
            self._any_has_more(True)
            yield batch
        while self._any_has_more(False):
            yield None

    def replica(self, optimizer: Optimizer) -> Strategy:
        """Called by an optimizer, for its place among the ranks."""
        return _Rank(self, optimizer)

    def __reduce__(self) -> NoReturn:
        raise TypeError("gs.AllReduce cannot be copied or pickled: use the optimizer's state_dict")

    def _any_has_more(self, has_more: bool) -> bool:
        headers = agree(self._ranks, Header(digest("padded"), 0, 0, 0, 0, False, has_more))
        return any(header.has_gradients for header in headers)


class _Rank(Strategy):
    def __init__(self, replicas: AllReduce, optimizer: Optimizer) -> None:
        self.replicas, self._ranks = replicas, replicas._ranks
        self.rank, self.count, self.sharded = replicas.rank, replicas.size, replicas.shard
        self._optimizer: Optimizer = weakref.proxy(optimizer)
        self._partition = Partition(self.count)
        self._player = 0  # what all ranks call this optimizer
        self._parameters: list[Tensor] = []
        self._watch, self._layout = checks.TensorGuard([]), 0
        self._reducer: Reducer | None = None
        self._travelling: list[bool] = []  # which parameters the reducer carries
        self._exchange: Exchange | None = None  # from the header to the trailer
        self._has_new_weights = self._must_compare = self._overlaps = False
        # A GradScaler would otherwise leave out the step on the one rank that overflowed.
        optimizer._step_supports_amp_scaling = True  # type: ignore[attr-defined]

    def admit(self) -> None:
        optimizer, ranks = self._optimizer, self._ranks
        roster = optimizer._roster
        ranks.gpu = next((p.device for p in roster.parameters if p.is_cuda), ranks.gpu)
        tensors = model_tensors.model_tensors(roster)
        kind = f"{optimizer.rule_name()} on {len(roster.parameters)} tensors"
        memory = "shared" if self.replicas.shared_memory else "private"
        lines = [model_tensors.describe(*item) for item in tensors.items()]
        model_sync.check_same(
            ranks, [*lines, f"{kind} with shard={self.sharded} and {memory} memory"]
        )
        model_sync.start_from_first(ranks, list(tensors))
        optimizer._guard.remember()
        self._player = self.from_first_rank(secrets.randbits(32))
        self._must_compare = True
        self._follow_parameters()

    def from_first_rank(self, number: int) -> int:
        return int(self._ranks.gather_numbers([number])[0][0])

    # The step

    @property
    def overlap(self) -> Overlap | None:  # type: ignore[override]
        return self._overlap if self._overlaps else None

    def _overlap(
        self, loss: Tensor, backward: Backward, kept: Gradients | None, new: Gradients
    ) -> None:
        terms = [new] if kept is None else [kept, new]
        unit, examples = max(term.unit for term in terms), sum(term.examples for term in terms)
        loss_scale = new.loss_scale or terms[0].loss_scale
        exchange = self._open(Outline(True, unit, examples, loss_scale, terms[0].tensors))
        assert exchange is not None
        Overlapped(exchange, terms).run(loss, backward)

    def reduce(self, source: Source, reading: Hyperparameters) -> Gradients | None:
        optimizer = self._optimizer
        if (exchange := self._exchange or self._open(source.outline(optimizer))) is None:
            return None
        settings = digest((reading.scalars, reading.layouts, reading.averaged))
        total = exchange.finish(
            source.take_with_others(optimizer), settings, self._weights_digest()
        )
        weights = [header.examples for header in exchange.headers]
        model_sync.average_statistics(self._ranks, optimizer._guard, weights)
        self._exchange, self._has_new_weights, self._must_compare = None, self.sharded, False
        return total

    def publish(self) -> None:
        if self._has_new_weights:
            assert self._reducer is not None
            self._has_new_weights = False
            self._reducer.gather_weights()

    def abandon(self, error: BaseException) -> None:
        """Sends the failure in the place of the header or trailer that the others await."""
        exchange, self._exchange = self._exchange, None
        # An error may pass through several steps, as when one is taken in another's closure.
        was_told = isinstance(error, SharedError) or _TOLD in getattr(error, "__notes__", ())
        if not was_told:
            error.add_note(_TOLD)
        with suppress(RuntimeError):  # a broken group must not hide the first error
            if exchange is not None:
                if not exchange.is_over:
                    exchange.fail()
            elif isinstance(error, Exception) and not was_told:
                agree(self._ranks, Header(0, 0, 0, 0, 0, failed=True))

    def _open(self, outline: Outline) -> Exchange | None:
        """Swaps headers. Returns None if no rank has a gradient."""
        self._follow_parameters()
        parameters = self._parameters
        travelling = [p.requires_grad for p in parameters]
        if not all(travelling):  # one may have been frozen since its backward pass
            for i, tensor in enumerate(outline.tensors):
                travelling[i] = travelling[i] or tensor is not None
        header = self._header("step")._replace(
            privacy=digest(outline.terms),
            travelling=digest(bytes(travelling)),
            has_gradients=outline.has_gradients,
            unit=outline.unit,
            examples=outline.examples,
            loss_scale=outline.loss_scale or 0,
            needs_buckets=self._reducer is None,
        )
        headers = agree(self._ranks, header)
        if not any(each.has_gradients for each in headers):
            return None
        if any(each.travelling != header.travelling for each in headers):
            travelling = self._ranks.gather(as_message(travelling)).any(0).tolist()
        # All ranks build them together, since they may have to map each other's.
        if any(each.needs_buckets for each in headers) or self._travelling != travelling:
            self._reducer, self._travelling = None, travelling
        if self._reducer is None:
            specs = self._partition.specs if self.sharded else None
            squares = self._optimizer._rule.reads_spread and self.count > 1
            self._reducer = Reducer(
                parameters, travelling, self._ranks, specs, squares, self.replicas.shared_memory
            )
        self._exchange = Exchange(self._ranks, headers, self._reducer)
        return self._exchange

    def _header(self, call: str) -> Header:
        optimizer = self._optimizer
        progress = optimizer._progress.updates, optimizer._progress.skips, optimizer._scaler.scale
        layout = self._layout, [buffer.numel() for buffer in optimizer._guard.buffers()]
        return Header(digest((self._player, call)), digest(progress), digest(layout), 0, 0, False)

    def _follow_parameters(self) -> None:
        roster = self._optimizer._roster
        if roster.parameters is self._parameters and self._watch.holds():
            return
        parameters = self._parameters = roster.parameters
        self._watch, self._reducer = checks.TensorGuard(parameters), None
        for parameter, name in zip(parameters, roster.names, strict=True):
            is_resized = parameter in self._partition.specs and not self._partition.knows(parameter)
            if self.sharded and is_resized and self._optimizer._entries.get(parameter):
                self._parameters = []
                raise RuntimeError(f"{name} has changed its shape: build a new optimizer")
        self._partition.admit(parameters, [p.requires_grad for p in parameters])
        # It depends on the sizes alone, so that a resumed run adds in the same order.
        self._overlaps = is_worth_overlapping(parameters)
        specs = [self._partition.specs[p] for p in parameters] if self.sharded else None
        self._layout = digest((list(map(model_tensors.describe, parameters, roster.names)), specs))

    def _weights_digest(self) -> int:
        if not self._must_compare and self._optimizer._progress.updates % _COMPARE_EVERY:
            return -1
        views = [model_tensors.bits(p) for p in self._parameters if p.layout is torch.strided]
        return digest([int(view.sum(dtype=view.dtype)) for view in views])

    # Sharded state

    def held(self, parameter: Tensor, tensor: Tensor) -> Tensor:
        if not self.sharded:
            return tensor
        if not self._partition.knows(parameter):
            self._follow_parameters()
        return self._partition.specs[parameter].piece(tensor.detach(), self.rank)

    @property
    def join_statistics(self) -> Any:  # type: ignore[override]
        ranks = self._ranks
        # The same on every rank, whichever of the rows it owns.
        device = ranks.gpu if any(p.is_cuda for p in self._parameters) else "cpu"
        return (lambda rows: join_shards(ranks.gather(rows.to(device)))) if self.sharded else None

    def whole(self, entries: Entries, keys: Collection[str] | None = None) -> Entries:
        if not self.sharded:
            self._check_can_save(keys)
            return entries
        try:
            self._check_can_save(keys)
        except RuntimeError as error:
            self.abandon(error)
            raise
        self._follow_parameters()
        agree(self._ranks, self._header(f"gather {keys}"))
        keys = keys or ("master", "average", *self._optimizer._rule.states)
        held = {p: entries[p] for p in self._parameters if p in entries}
        return model_sync.gather_state(self._ranks, self._partition.specs, held, keys)

    def loaded(self) -> None:
        self._must_compare = True
        if self.rank:  # or gradients that one process kept would count once for each rank
            self._optimizer._source.clear()

    def _check_can_save(self, keys: Collection[str] | None) -> None:
        if keys is None and self.count > 1:
            self._optimizer._source.refuse_kept("each rank has kept gradients of its own")
