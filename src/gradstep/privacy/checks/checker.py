"""When the contract is checked: at first, whenever something is new, and then at random."""

import random
import time
from collections.abc import Callable, Generator, Hashable
from typing import Any
from weakref import WeakSet

from torch import nn

from gradstep.privacy.checks import errors
from gradstep.privacy.checks.draws import LEVELS
from gradstep.privacy.checks.model_state import slots_of
from gradstep.privacy.checks.trial import Trial
from gradstep.privacy.checks.write_guard import WriteGuard
from gradstep.privacy.lots import Batch, Sample, size_of
from gradstep.privacy.per_example.batch_layout import BatchLayout
from gradstep.privacy.per_example.clipping import Clipped, Clipper
from gradstep.privacy.per_example.graph import Edge, Graph

SHARE_OF_TIME = 0.015  # that random trials take
_SHARED = "shared tensors"
_random = random.SystemRandom()

Function = Callable[[Any], Any]


class Checker:
    """What trials have shown about one private optimizer's program.

    Each trait of a batch or its graph has a size. One that no trial has reached is pending. Once a
    batch with such a trait has been clipped, no step is taken until a trial has passed.
    """

    def __init__(self, roots: list[nn.Module]) -> None:
        self.roots, self.clipper = roots, Clipper()
        self.guard = WriteGuard()
        self.is_satisfied = True
        self.was_called = False  # whether backward ran on the batch that was served last
        self._others = WeakSet[nn.Module]()  # the modules outside `roots` that the program calls
        self._program: Hashable = None
        self._passed: dict[Hashable, dict[Hashable, float]] = {}  # by program
        self._pending: dict[Hashable, float] = {}
        self._shared_in_trial = 0
        self._saw_padding = False
        self._scalar: dict[Hashable, bool] = {}  # by function
        self._seconds_to_next: float | None = None  # of training, until the next random trial

    @property
    def is_due(self) -> bool:
        return bool(self._pending) or (self._seconds_to_next or 0) <= 0

    def note_batch(self, batch: Batch, code: Hashable) -> None:
        self._program = code, self._modes()
        self._note("examples", len(batch.indices).bit_length())
        if batch.sizes:  # one long example among thousands pads a whole batch
            self._note("longest", max(batch.sizes), is_length=True)
            self._note("spread", max(batch.sizes) - min(batch.sizes), is_length=True)
            self._note("width", size_of(batch.value) / len(batch.indices), is_length=True)

    def note_graph(self, graph: Graph, batch_layout: BatchLayout, in_trial: bool) -> None:
        self._note(frozenset(graph.kinds), 1)
        self._note(_SHARED, len(batch_layout.suspects))
        rows = sum(
            sum(graph.shape(Edge(i, 0))[1:]) + x.rows for i, x in batch_layout.layouts.items()
        )
        self._note("rows", rows, is_length=True)  # for padding that only the model sees
        if in_trial:
            self._shared_in_trial = max(self._shared_in_trial, len(batch_layout.suspects))

    def note_backward(self, graph: Graph, batch_layout: BatchLayout, clipped: Clipped) -> None:
        self.note_graph(graph, batch_layout, in_trial=False)
        # An example with a finite loss and no finite gradient may have been spoiled by another.
        if clipped.dropped > 1 and clipped.dropped > (bad := int((~graph.losses.isfinite()).sum())):
            self._note("dropped", 1)
            if bad:
                self._pending["dropped"] = 1
        self.was_called, self.is_satisfied = True, not self._pending

    def note_time(self, seconds: float) -> None:
        if self._seconds_to_next is not None:
            self._seconds_to_next -= seconds

    def distrust(self) -> None:
        self._pending, self.is_satisfied = {"failed": 1}, False

    def returns_scalar(self, function: Function, sample: Sample) -> bool:
        if (code := code_of(function)) not in self._scalar:
            with Trial(sample, sample.indices[:2], self.roots) as trial:
                self._scalar[code] = trial.returns_scalar(function, LEVELS[0])
        return self._scalar[code]

    def forget_result(self, function: Function) -> None:
        """For a function that returns a scalar at some times, and a vector at others."""
        self._scalar.pop(code_of(function), None)

    def begin_trial(self) -> bool:
        """Says whether the trial is for something new, and so has to be thorough."""
        self._shared_in_trial = 0
        return bool(self._pending)

    def pass_trial(self, trial: Trial, code: Hashable, seconds: float) -> None:
        if self._pending.get(_SHARED, 0) > self._shared_in_trial:
            raise errors.mixing()  # the real batch shared tensors that no trial accounts for
        own = {module for root in self.roots for module in root.modules()}
        self._others.update(module for module in trial.state.modules if module not in own)
        self._program = code, self._modes()
        passed = self._passed.setdefault(self._program, {})
        passed.update((key, max(size, passed.get(key, 0))) for key, size in self._pending.items())
        self._pending, self.is_satisfied = {}, True
        self._saw_padding |= trial.saw_padding
        slots = (slot for module in (*own, *self._others) for slot in slots_of(module))
        self.guard.watch(slots, trial.harmless, own)
        # The second batch is checked too, since the first may have been a lucky one.
        wait = _random.uniform(0, 2) * seconds / SHARE_OF_TIME
        self._seconds_to_next = 1e-9 if self._seconds_to_next is None else wait

    def _note(self, trait: Hashable, size: float, is_length: bool = False) -> None:
        # Once padding has been seen to do no harm, only far longer batches are new.
        margin = 2 if is_length and self._saw_padding else 1
        if size > margin * self._passed.get(self._program, {}).get(trait, 0):
            self._pending[trait] = max(size, self._pending.get(trait, 0))

    def _modes(self) -> Hashable:
        """`model.train()` after an evaluation also wakes a batch norm that was frozen."""
        own = tuple(module.training for root in self.roots for module in root.modules())
        return own, frozenset(id(module) for module in self._others if not module.training)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy checks its own model."""
        return Checker, (self.roots,)


def code_of(function: Any) -> Hashable:
    """The same for every closure or `partial` that is made from one piece of code."""
    code: Any = getattr(getattr(function, "func", function), "__code__", None)
    return code or type(function).__qualname__


def checked_batches(
    sample: Sample, checkers: list[Checker], batch_size: int | None, function: Any = None
) -> Generator[Any, None, None]:
    """A lot's batches, and around them those of any trial that is due."""
    code = code_of(function), code_of(sample.fetcher.collate_fn)
    expected, started = checkers, time.perf_counter()
    for number, batch in enumerate(sample.batches(batch_size)):
        for checker in checkers:
            checker.note_batch(batch, code)
        if due := [checker for checker in expected if checker.is_due]:
            trial = yield from _try(sample, batch, checkers, due, code)
            expected = [each for each in expected if each in trial.players or each not in due]
            if not (trial.players or trial.disturbed):
                continue  # a loop that only reads the batches has had this one
            started = time.perf_counter()
        for checker in checkers:
            checker.was_called = False
            checker.guard.before_batch(is_first=number == 0)
        yield batch.value
        called = [checker for checker in checkers if checker.was_called]
        for checker in called:
            checker.note_time(time.perf_counter() - started)
        if due := [checker for checker in called if not checker.is_satisfied]:
            yield from _try(sample, batch, checkers, due, code)
        started = time.perf_counter()


def _try(
    sample: Sample, batch: Batch, checkers: list[Checker], due: list[Checker], code: Hashable
) -> Generator[Any, None, Trial]:
    started, roots = time.perf_counter(), [root for each in checkers for root in each.roots]
    is_new = [checker.begin_trial() for checker in due]
    first, *others = LEVELS if any(is_new) else [_random.choice(LEVELS)]
    try:
        with Trial(sample, batch.indices, roots) as trial:
            if (yield from trial.check(first, set(due))) and trial.level_matters:
                for level in others:
                    started = time.perf_counter()
                    yield from trial.check(level, set(due))
        for checker in due:
            if checker in trial.players:
                checker.pass_trial(trial, code, time.perf_counter() - started)
    except Exception:
        sample.has_failed = True
        for checker in due:
            checker.distrust()
        raise
    return trial
