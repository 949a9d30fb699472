"""When the contract is checked: at first, whenever something is new, and then at random.

A trial follows the real batch that called for it, and comes before that lot's release. So a loop
that only looks at a batch never meets a trial, and lazy initialisation gets real random numbers.
"""

import random
import time
from collections.abc import Callable, Generator, Hashable
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from gradstep.kernels.element import HALF
from gradstep.privacy.checks import errors
from gradstep.privacy.checks.draws import FINE_LEVELS, LEVELS
from gradstep.privacy.checks.dry_run import Recording, forked_generators
from gradstep.privacy.checks.model_state import ModelState, Slot, slots_of
from gradstep.privacy.checks.trial import Trial, copy_example
from gradstep.privacy.checks.write_guard import WriteGuard
from gradstep.privacy.generators import drawing_apart
from gradstep.privacy.lots import Batch, Sample, size_of
from gradstep.privacy.per_example.batch_layout import BatchLayout
from gradstep.privacy.per_example.clipping import Clipped, Clipper
from gradstep.privacy.per_example.graph import Edge, Graph
from gradstep.step.parameters import Parameters

SHARE_OF_TIME = 0.015  # that random trials take
_SHARED = "shared tensors"
_random = random.SystemRandom()

Function = Callable[[Any], Any]


class Checker:
    """What trials have shown about one private optimizer's program.

    Each trait of a batch or its graph has a size. One that no trial has reached is pending. Once a
    batch with such a trait has been clipped, no step is taken until a trial has passed.
    """

    def __init__(self, parameters: Parameters) -> None:
        self.parameters, self.clipper, self.guard = parameters, Clipper(), WriteGuard()
        self.is_satisfied = True
        self.was_called = False  # whether backward ran on the batch that was served last
        self.has_custom_nodes = False  # whose kernels may insist on half precision
        self.recording: _RealRun | None = None  # of that batch's forward pass
        self.unexplained = set[Slot]()  # what real batches wrote, and trials have yet to repeat
        self._others = WeakSet[nn.Module]()  # the modules outside `roots` that the program calls
        self._program: Hashable = None
        self._passed: dict[Hashable, dict[Hashable, float]] = {}  # by program
        self._pending: dict[Hashable, float] = {}
        self._shared_in_trial = 0
        self._saw_padding = False
        self._scalar: dict[Hashable, bool] = {}  # by function
        self._seconds_to_next: float | None = None  # of training, until the next random trial

    @property
    def roots(self) -> list[nn.Module]:
        return self.parameters.roots

    @property
    def is_new(self) -> bool:
        """Whether no trial has passed on this function in these modes."""
        return self._program not in self._passed or "failed" in self._pending

    @property
    def may_upcast(self) -> bool:
        is_half = any(p.dtype in HALF and p.requires_grad for p in self.parameters.tensors)
        return not (is_half or self.has_custom_nodes)

    def is_due(self, seconds: float) -> bool:
        """After a real batch that took so long."""
        if self._seconds_to_next is not None:
            self._seconds_to_next -= seconds
        return bool(self._pending) or (self._seconds_to_next or 0) <= 0

    def note_batch(self, batch: Batch, code: Hashable, is_first: bool) -> None:
        self._program, self.was_called = (code, self._modes()), False
        if self.is_new:
            self._watch()
        self.guard.before_batch(is_first)
        self._note("examples", len(batch.indices).bit_length())
        if batch.sizes:  # one long example among thousands pads a whole batch
            self._note("longest", max(batch.sizes), is_length=True)
            self._note("spread", max(batch.sizes) - min(batch.sizes), is_length=True)
            self._note("width", size_of(batch.value) / len(batch.indices), is_length=True)

    def after_forward(self) -> None:
        written = self.guard.writes()
        if self.recording is not None:
            own = self._own_modules()
            written = {x for x in self.recording.stop() if x.is_buffer or x.module in own}
        if written:
            self.unexplained |= written
            self._pending["written"], self.is_satisfied = 1, False

    def note_graph(self, graph: Graph, layout: BatchLayout, in_trial: bool) -> None:
        self._note(frozenset(graph.kinds), 1)
        self._note(_SHARED, len(layout.suspects))
        rows = sum(sum(graph.shape(Edge(i, 0))[1:]) + x.rows for i, x in layout.layouts.items())
        self._note("rows", rows, is_length=True)  # for padding that only the model sees
        if in_trial:
            self._shared_in_trial = max(self._shared_in_trial, len(layout.suspects))

    def note_backward(self, graph: Graph, layout: BatchLayout, clipped: Clipped) -> None:
        self.note_graph(graph, layout, in_trial=False)
        # An example with a finite loss and no finite gradient may have been spoiled by another.
        if clipped.dropped > 1 and clipped.dropped > (bad := int((~graph.losses.isfinite()).sum())):
            self._note("dropped", 1)
            if bad:
                self._pending["dropped"] = 1
        self.was_called, self.is_satisfied = True, not self._pending
        self._shared_in_trial = 0

    def distrust(self) -> None:
        self._pending, self.unexplained, self.is_satisfied = {"failed": 1}, set(), False

    def returns_scalar(self, function: Function, sample: Sample) -> bool:
        """Tries a pair of copies, which collate whatever their lengths, and if that fails, one."""
        if (code := code_of(function)) not in self._scalar:
            try:
                self._scalar[code] = self._is_scalar(function, sample, copies=2)
            except Exception:
                if not self._is_scalar(function, sample, copies=1):
                    raise
                self._scalar[code] = True
        return self._scalar[code]

    def forget_result(self, function: Function) -> None:
        """For a function that returns a scalar at some times, and a vector at others."""
        self._scalar.pop(code_of(function), None)

    def pass_trial(self, trial: Trial, code: Hashable, seconds: float) -> None:
        if self._pending.get(_SHARED, 0) > self._shared_in_trial:
            raise errors.mixing()  # the real batch shared tensors that no trial accounts for
        for slot in self.unexplained - trial.changed:
            if slot.is_buffer or slot not in trial.touched:
                is_restored = self.recording is not None or self.guard.can_restore(slot)
                raise errors.written(trial.state.describe(slot), is_restored)
        own = self._own_modules()
        self._others.update(module for module in trial.state.modules if module not in own)
        self._program = code, self._modes()
        passed = self._passed.setdefault(self._program, {})
        passed.update((key, max(size, passed.get(key, 0))) for key, size in self._pending.items())
        self._pending, self.unexplained, self.is_satisfied = {}, set(), True
        self._saw_padding |= trial.saw_padding
        self.guard.excuse(trial.changed, trial.touched, own)
        self._watch()
        # The second batch is checked too, since the first may have been a lucky one.
        wait = _random.uniform(0, 2) * seconds / SHARE_OF_TIME
        self._seconds_to_next = 1e-9 if self._seconds_to_next is None else wait

    def _is_scalar(self, function: Function, sample: Sample, copies: int) -> bool:
        state = ModelState(self.roots)
        try:
            with forked_generators(self.parameters.tensors), Recording(state).running():
                (example,) = sample.fetcher.listed_examples(sample.indices[:1])
                with torch.enable_grad():
                    result = function(
                        sample.fetcher.collate([copy_example(example) for _ in range(copies)])
                    )
            self.unexplained |= state.changed() & {
                x for m in self._own_modules() for x in slots_of(m)
            }
        finally:
            state.restore_modules()
        return not isinstance(result, Tensor) or result.dim() == 0

    def _note(self, trait: Hashable, size: float, is_length: bool = False) -> None:
        # Once padding has been seen to do no harm, only far longer batches are new.
        margin = 2 if is_length and self._saw_padding else 1
        if size > margin * self._passed.get(self._program, {}).get(trait, 0):
            self._pending[trait] = max(size, self._pending.get(trait, 0))

    def _own_modules(self) -> set[nn.Module]:
        return {module for root in self.roots for module in root.modules()}

    def _watch(self) -> None:
        own = self._own_modules()
        self.guard.watch((x for module in (*own, *self._others) for x in slots_of(module)), own)

    def _modes(self) -> Hashable:
        """`model.train()` after an evaluation also wakes a batch norm that was frozen."""
        own = tuple(module.training for root in self.roots for module in root.modules())
        return own, frozenset(id(module) for module in self._others if not module.training)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy checks its own model."""
        return Checker, (self.parameters,)


class _RealRun:
    """Records what a real batch's forward pass writes, so that it can be taken back."""

    def __init__(self, roots: list[nn.Module]) -> None:
        self.state, self._stack = ModelState(roots), ExitStack()
        self._changed: set[Slot] | None = None
        self._stack.enter_context(Recording(self.state).running())

    def stop(self) -> set[Slot]:
        if self._changed is None:
            self._stack.close()
            self._changed = self.state.changed()
        return self._changed


def code_of(function: Any, depth: int = 3) -> Hashable:
    """The same for every closure or `partial` of one piece of code with the same switches."""
    if isinstance(function, partial):
        parts = [function.func, *function.args, *function.keywords.values()]
    else:
        cells = [
            cell
            for cell in getattr(function, "__closure__", None) or ()
            if "empty" not in repr(cell)
        ]
        parts = [
            *(cell.cell_contents for cell in cells),
            *(getattr(function, "__defaults__", None) or ()),
        ]
    inner = [
        part if isinstance(part, bool) else code_of(part, depth - 1)
        for part in parts
        if isinstance(part, bool)
        or (depth and (isinstance(part, partial) or hasattr(part, "__code__")))
    ]
    return getattr(function, "__code__", None) or type(function).__qualname__, *inner


def checked_batches(
    sample: Sample, checkers: list[Checker], batch_size: int | None, function: Any = None
) -> Generator[Any, None, None]:
    """A lot's batches, each followed by those of a trial if one is due."""
    tensors = (tensor for checker in checkers for tensor in checker.parameters.tensors)
    with drawing_apart(tensors, sample.next_seed()):
        yield from _with_trials(sample, checkers, batch_size, function)


def _with_trials(
    sample: Sample, checkers: list[Checker], batch_size: int | None, function: Any
) -> Generator[Any, None, None]:
    code = code_of(function), code_of(sample.fetcher.collate_fn)
    expected, started = checkers, time.perf_counter()
    for number, batch in enumerate(sample.batches(batch_size)):
        for checker in checkers:
            checker.note_batch(batch, code, is_first=number == 0)
        roots = [root for checker in checkers for root in checker.roots]
        recording = _RealRun(roots) if any(checker.is_new for checker in expected) else None
        try:
            for checker in checkers:
                checker.recording = recording
            yield batch.value
            if recording is not None:
                recording.stop()
            seconds = time.perf_counter() - started
            expected = [checker for checker in checkers if checker.was_called]
            if due := [checker for checker in expected if checker.is_due(seconds)]:
                yield from _try(sample, batch.indices, due, code)
        finally:
            if recording is not None:
                recording.stop()
            for checker in checkers:
                checker.recording = None
        started = time.perf_counter()
    if not sample.indices and (writers := [each for each in checkers if each.guard.rewound]):
        # Or a counter in the model would show how many lots were empty.
        state = ModelState(root for checker in writers for root in checker.roots)
        with Trial(sample, [0], state, writers) as trial:
            writes = yield from trial.writes_of_one_batch()
        for slot in writes.keys() & set().union(*(each.guard.rewound for each in writers)):
            slot.set(slot.get(), writes[slot][0])


def _try(
    sample: Sample, indices: list[int], due: list[Checker], code: Hashable
) -> Generator[Any, None, None]:
    is_random, is_new = all(each.is_satisfied for each in due), any(each.is_new for each in due)
    first, *others = [_random.uniform(0.005, 0.995)] if is_random else LEVELS
    try:
        with ExitStack() as stack:
            for checker in due:
                stack.enter_context(
                    checker.guard.before_writes(set() if checker.recording else checker.unexplained)
                )
            recording = due[0].recording
            state = recording.state if recording else ModelState(x for c in due for x in c.roots)
            trial = stack.enter_context(Trial(sample, indices, state, due))
            started = time.perf_counter()
            yield from trial.check(first)
            seconds = time.perf_counter() - started
            others += FINE_LEVELS if is_new and trial.draws_gates else ()
            for level in others if trial.level_matters else ():
                yield from trial.check(level)
            for checker in due:
                checker.pass_trial(trial, code, seconds)
    except Exception:
        sample.has_failed = True
        for checker in due:
            checker.distrust()
        raise
