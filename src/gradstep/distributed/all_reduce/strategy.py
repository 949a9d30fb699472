"""`gs.AllReduce`: one process for each replica, on `torch.distributed`."""

import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradstep.compat.wrappers import has_process_group
from gradstep.distributed import model_tensors
from gradstep.distributed.all_reduce import model_sync
from gradstep.distributed.all_reduce.checksums import WeightChecksums
from gradstep.distributed.all_reduce.overlap import Overlapped, is_worth_overlapping
from gradstep.distributed.all_reduce.partition import Partition
from gradstep.distributed.all_reduce.protocol import Exchange
from gradstep.distributed.all_reduce.reducer import Reducer
from gradstep.distributed.all_reduce.shared_memory import NoSharedMemory
from gradstep.distributed.all_reduce.team import RankTeam
from gradstep.distributed.header import TOLD, Header, agree, tell, telling
from gradstep.distributed.ranks import Ranks, as_message, digest, join_torchrun
from gradstep.kernels import checks
from gradstep.kernels.element import HALF
from gradstep.kernels.gradient_column import check_gradients
from gradstep.keywords import suggests_keywords
from gradstep.step import packing
from gradstep.step.accumulator import PER_REPLICA, Accumulator
from gradstep.step.backward import requires_grad
from gradstep.step.engine import Engine
from gradstep.step.gradients import Gradients
from gradstep.step.hyperparameters import GroupSpec, Hyperparameters
from gradstep.step.sharding import Sharding
from gradstep.step.source import GradientSource, Place
from gradstep.step.state import Entries
from gradstep.step.strategy import Capability, NamedRule, Strategy

Batch = TypeVar("Batch")
_TABLES = nn.Embedding, nn.EmbeddingBag


@suggests_keywords
class AllReduce:
    """Averages gradients over the ranks of a process group, weighted by their examples.

    Every rank builds the same optimizers and calls `step` for each, with or without a loss.
    Training starts from rank 0's model.

    Args:
        group: The default is all ranks. If no group is initialised, torchrun's is joined.
        shard: Splits the rule's state, the masters and the average over the ranks. `averaged`
            and `state_dict` must then be called on every rank.
        shared_memory: By default, CPU ranks on one Linux machine read each other's gradients in
            place, and all others send them through the process group. True raises an error where
            memory cannot be shared, and False always uses the process group.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        shard: bool = False,
        *,
        shared_memory: bool | None = None,
    ) -> None:
        if not has_process_group():
            join_torchrun()
        self._ranks, self.shard = Ranks(group), bool(shard)
        self.shared_memory = None if shared_memory is None else bool(shared_memory)
        self.rank, self.size = self._ranks.rank, self._ranks.size
        self._versions: dict[int, int] = {}  # of the weights by id, when the ranks last agreed

    def padded(self, batches: Iterable[Batch]) -> Iterator[Batch | None]:
        """This rank's batches, and then None for as long as another rank has more."""
        for batch in batches:
            self._any_has_more(True)
            yield batch
        while self._any_has_more(False):
            yield None

    def strategy(self) -> Strategy:
        """Called by an optimizer, for its place among the ranks."""
        return _Rank(self, self._ranks, self._versions)

    def __repr__(self) -> str:
        return f"AllReduce(shard={self.shard}, shared_memory={self.shared_memory})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("gs.AllReduce cannot be copied or pickled: use the optimizer's state_dict")

    def _any_has_more(self, has_more: bool) -> bool:
        headers = agree(self._ranks, Header(digest("padded"), has_gradients=has_more))
        return any(header.has_gradients for header in headers)


class _Rank(Strategy):
    steps_together = True

    def __init__(self, replicas: AllReduce, ranks: Ranks, versions: dict[int, int]) -> None:
        self.replicas, self._ranks, self._versions = replicas, ranks, versions
        self._partition = Partition(ranks)
        self.sharding = self._partition if replicas.shard else Sharding(ranks.size)
        self._team = RankTeam(ranks, replicas.shared_memory is not False)
        if ranks.size > 1:
            self.sharding.team = None if replicas.shard else self._team
            self.cannot = {Capability.SAVED_GRADIENTS: "be saved, since each rank has its own"}
        self._version, self._guard, self._layout = -1, checks.TensorGuard([]), 0
        self._groups: tuple[int, list[GroupSpec]] = -1, []  # with the version that they are for
        self._group_of: dict[Tensor, GroupSpec] = {}
        self._reducer: Reducer | None = None
        self._travelling: list[bool] = []  # which parameters the reducer carries
        self._exchange: Exchange | None = None  # from the header to the trailer
        self._has_new_weights = self._has_loaded = self._must_compare = False
        self._frozen: dict[Tensor, str] = {}  # the model's frozen parts, selected or not

    def setup(self, engine: Engine, rules: Sequence[NamedRule]) -> None:
        super().setup(engine, rules)
        ranks, parameters = self._ranks, engine.parameters
        ranks.gpu = next((p.device for p in parameters.tensors if p.is_cuda), ranks.gpu)
        with telling(ranks):
            tensors = model_tensors.model_tensors(parameters)
        agree(ranks, Header(digest("setup")))
        memory = self.replicas.shared_memory
        names = "+".join(dict.fromkeys(rule.name for rule in rules))
        kind = f"{names} on {len(parameters.tensors)} tensors with shard={self.replicas.shard}"
        lines = [model_tensors.describe(*item) for item in tensors.items()]
        model_sync.check_same(ranks, [*lines, f"{kind} and shared_memory={memory}"])
        model_sync.start_from_first(ranks, list(tensors))
        parameters.statistics.remember()
        may_share = memory is not False and any(p.is_cpu for p in parameters.tensors)
        own = [secrets.randbits(48), may_share, *map(_is_frozen, tensors)]
        (token, *_), *_ = rows = ranks.gather_numbers(own)
        _, may_share, *everywhere = map(all, zip(*rows, strict=True))
        if may_share:
            ranks.connect()
        self._frozen = dict(compress(tensors.items(), everywhere))
        self.place, self._must_compare = Place(ranks.rank, ranks.size, int(token)), True
        self._team.compare_machines(parameters.tensors)
        self._version = -1
        self._follow_groups([rule.spec for rule in rules])
        self._follow_parameters()

    def source(self) -> GradientSource:
        return Accumulator(self.engine, PER_REPLICA if self._ranks.size > 1 else None)

    # The step

    def overlap(
        self, backward: Callable[[], Any], earlier: Gradients | None, new: Gradients
    ) -> None:
        if earlier is not None:
            earlier.align(new.parameters)
        terms = [new] if earlier is None else [earlier, new]
        unit, examples = max(term.unit for term in terms), sum(term.examples for term in terms)
        loss_scale = new.loss_scale or terms[0].loss_scale
        self._follow_parameters()
        is_narrow = earlier is None and all(p.grad_dtype is p.dtype for p in self._halves.values())
        exchange = self._open(Gradients([], [], unit, examples, loss_scale), is_narrow)
        assert exchange is not None
        Overlapped(exchange, terms).run(backward)

    def reduce(self, gradients: Gradients | None, hyper: Hyperparameters) -> Gradients | None:
        parameters = self.engine.parameters
        if (parameters.version, hyper.groups) != self._groups:
            self._follow_groups(hyper.groups)
        if gradients is not None and gradients.borrowed:
            check_gradients(gradients.tensors, parameters.tensors, parameters.names)
        if (exchange := self._exchange) is None:
            self._follow_parameters()
            if (exchange := self._open(gradients, self._is_narrow(gradients))) is None:
                return None
        groups = [(group.rule.keywords, group.flags, group.state) for group in hyper.groups]
        settings = digest((hyper.scalars, groups, hyper.averaged, hyper.skip_spikes))
        progress, was_written = self.engine.progress, any(x.was_written for x in exchange.headers)
        checksum = self._checksums.checksum(progress.updates + progress.skips, was_written)
        total = exchange.finish(gradients and gradients.release(), settings, checksum)
        if exchange.weights_differ:
            self._checksums.compare(self._ranks)
        total.consume = gradients.consume if gradients else total.consume
        weights = [header.examples for header in exchange.headers]
        model_sync.average_statistics(self._ranks, parameters.statistics, weights)
        self._exchange, self._must_compare, self._has_loaded = None, False, False
        if all(tensor is None for tensor in total.tensors):
            total.consume()  # they were all frozen after their backward pass
            self._checksums.accept()
            return None
        self._has_new_weights, self._partition.owes_statistics = True, self.replicas.shard
        return total

    def sync(self) -> None:
        if self._has_new_weights:
            assert self._reducer is not None
            self._has_new_weights = False
            if self.replicas.shard:
                self._reducer.gather_weights(lambda p: self._group(p).is_sparse)
            self._checksums.accept()

    def abort(self, error: BaseException) -> None:
        """Sends what the others still wait for in this step, and tells them of the failure."""
        exchange, self._exchange = self._exchange, None
        self._must_compare = True  # the update may have reached some weights and not others
        with suppress(RuntimeError):  # a broken group must not hide the first error
            if exchange is not None and not exchange.is_over:
                error.add_note(TOLD)
                exchange.fail()
            self._partition.call_off(self.engine.parameters.tensors)
            self.sync()
        tell(self._ranks, error)

    def _is_narrow(self, gradients: Gradients | None) -> bool:
        """Whether the gradients of half-precision weights have their weights' dtypes."""
        if gradients is None or gradients.withheld is not None:
            return gradients is None
        pairs = ((gradients.tensors[row], p) for row, p in self._halves.items())
        return all(x is None or x.dtype is p.dtype for x, p in pairs)

    def _open(self, gradients: Gradients | None, is_narrow: bool) -> Exchange | None:
        """Swaps headers. Returns None if no rank has a gradient."""
        parameters, own = self.engine.parameters.tensors, gradients or Gradients([], [], 0, 0)
        travelling = list(map(requires_grad, parameters))  # so none that is frozen by now moves
        header = self._header("step")._replace(
            privacy=digest(own.terms),
            travelling=digest(bytes(travelling)),
            has_gradients=gradients is not None,
            unit=own.unit,
            examples=own.examples,
            loss_scale=own.loss_scale or 0,
            needs_buckets=self._reducer is None,
            is_narrow=is_narrow,
            was_written=self._must_compare or self._checksums.was_written(),
        )
        headers = agree(self._ranks, header)
        if not any(each.has_gradients for each in headers):
            return None
        if any(each.travelling != header.travelling for each in headers):
            travelling = self._ranks.gather(as_message(travelling)).any(0).tolist()
        # All ranks build them together, since they may have to map each other's.
        is_narrow = all(each.is_narrow for each in headers)
        if (
            self._reducer is None
            or any(each.needs_buckets for each in headers)
            or self._travelling != travelling
            or (self._reducer.is_narrow and not is_narrow)
        ):
            self._reducer, self._travelling = None, travelling  # which frees the old buckets first
            self._reducer = self._new_reducer(is_narrow)
        self._exchange = Exchange(self._ranks, headers, self._reducer, self.engine.parameters.names)
        return self._exchange

    def _new_reducer(self, is_narrow: bool) -> Reducer:
        ranks, parameters = self._ranks, self.engine.parameters.tensors
        specs = self._partition.specs if self.replicas.shard else None
        spreads = [ranks.size > 1 and self._group(p).rule.reads_spread for p in parameters]
        arguments = parameters, self._travelling, ranks, specs, spreads, self._tables, is_narrow
        if self.replicas.shared_memory is not False:
            try:
                return Reducer(*arguments, shared_memory=True)
            except NoSharedMemory:
                if self.replicas.shared_memory:
                    raise
        return Reducer(*arguments, shared_memory=False)

    def _header(self, call: str) -> Header:
        progress, statistics = self.engine.progress, self.engine.parameters.statistics
        counts = progress.updates, progress.skips, progress.scaler.scale, self._has_loaded
        layout = self._layout, [buffer.numel() for buffer in statistics.buffers()]
        return Header(digest((self.place.token, call)), digest(counts), digest(layout))

    def _follow_parameters(self) -> None:
        parameters, partition = self.engine.parameters, self._partition
        if parameters.version == self._version and self._guard.holds():
            return
        tensors = parameters.tensors
        for tensor, name in zip(tensors, parameters.names, strict=True):
            is_resized = tensor in partition.specs and not partition.knows(tensor)
            if self.replicas.shard and is_resized and self.engine.state.entries.get(tensor):
                raise RuntimeError(f"{name} has changed its shape: build a new optimizer")
        self._version, self._guard = parameters.version, checks.TensorGuard(tensors)
        self._halves = {row: p for row, p in enumerate(tensors) if p.dtype in HALF}
        partition.admit(tensors)
        # It depends on the sizes alone, so that a resumed run adds in the same order.
        self._reducer, self.overlaps = None, is_worth_overlapping(tensors)
        specs = [partition.specs[p] for p in tensors] if self.replicas.shard else None
        # They are known by their layers, and not by their gradients, for the same reason.
        tables = {x.weight for x in parameters.layers if isinstance(x, _TABLES) and x.sparse}
        self._tables = [row for row, tensor in enumerate(tensors) if tensor in tables]
        lines = list(map(model_tensors.describe, tensors, parameters.names))
        self._layout = digest((lines, specs, self._tables))
        names = self._frozen | dict(zip(tensors, parameters.names, strict=True))
        dense = {tensor: name for tensor, name in names.items() if tensor.layout is torch.strided}
        self._checksums = WeightChecksums(dense, self._versions)

    def _follow_groups(self, groups: list[GroupSpec]) -> None:
        parameters = self.engine.parameters
        group_of = {
            p: groups[i] for p, i in zip(parameters.tensors, parameters.groups, strict=True)
        }
        if self.replicas.shard:
            names = zip(parameters.tensors, parameters.names, strict=True)
            self._partition.keep_whole(
                {p: x for p, x in names if self._partition.must_be_whole(p, group_of[p])}
            )
        self._groups, self._group_of = (parameters.version, groups), group_of

    def _group(self, parameter: Tensor) -> GroupSpec:
        """One that was put into `param_groups` by hand has none until its first step."""
        return self._group_of.get(parameter, self.rules[0].spec)

    # Checkpoints

    def full_state(self, keys: Collection[str] | None, is_idle: bool) -> Entries:
        entries = self.engine.state.entries
        if not self.replicas.shard:
            return entries
        with telling(self._ranks):
            self._follow_parameters()
        parameters, wanted, stored = self.engine.parameters, [], []
        held = {p: entries[p] for p in parameters.tensors if p in entries}
        for row, p in enumerate(parameters.tensors):
            if (entry := held.get(p)) is None:
                continue
            group = self._group(p)
            for key, spec in (packing.specs_held(entry, group) | group.shaped(p)).items():
                if entry.get(key) is not None and (not keys or key in keys):
                    wanted.append((p, spec))
                    stored.append((row, key, entry[key].dtype))
        header = self._header(f"gather {keys}")
        agree(self._ranks, header._replace(layout=digest((header.layout, stored))))
        return model_sync.gather_state(self._ranks, self._partition.specs, held, wanted)

    def after_load(self) -> bool:
        self._has_loaded = self._must_compare = True
        return self._ranks.rank == 0


def _is_frozen(tensor: Tensor) -> bool:
    """A buffer is not: it stays with its rank."""
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad
