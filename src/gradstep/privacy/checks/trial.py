"""One check of the contract: dry runs of a batch, and of some of its examples alone.

A trial is a generator of batches. Whoever iterates it computes their losses and calls `backward`,
which ends up in `TrialRun.observe`. So the same trial serves `minimize` and a user's own loop.
"""

import copy
import math
import random
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradstep.kernels.element import new_like, upcast
from gradstep.privacy.checks import errors
from gradstep.privacy.checks.comparison import HALF, SINGLE, Outcome, Reference
from gradstep.privacy.checks.draws import LEVELS, Draws, rewinding_own_generators
from gradstep.privacy.checks.dry_run import DryRun, forked_generators
from gradstep.privacy.checks.model_state import ModelState, Slot, Writes, are_equal
from gradstep.privacy.lots import Sample, size_of
from gradstep.privacy.per_example.batch_layout import BatchLayout
from gradstep.privacy.per_example.clipping import Bound, Clipper
from gradstep.privacy.per_example.graph import Edge, Graph
from gradstep.step.parameters import Parameters

_random = random.SystemRandom()  # which leaves the user's generator alone


class Player(Protocol):
    """One private optimizer, as a trial sees it."""

    parameters: Parameters
    clipper: Clipper

    @property
    def may_upcast(self) -> bool: ...

    def note_graph(self, graph: Graph, batch_layout: BatchLayout, in_trial: bool) -> None: ...


Key = tuple[Player, int]  # with the number of its earlier steps on the batch


class TrialRun:
    """Clips the examples at `picks` as a step would. With None, it runs plain autograd."""

    def __init__(self, rows: int, picks: Sequence[int] | None) -> None:
        self.rows, self._picks = rows, picks
        self.outcomes: dict[Key, Outcome] = {}
        self.writes: Writes = {}
        self.width = 0.0  # values in the batch, for each example
        self._counts: dict[Player, int] = {}

    @torch.no_grad()
    def observe(self, player: Player, graph: Graph, bound: Bound) -> None:
        # A loop may split the batch over several backward calls, or step on it several times.
        turn, start = divmod(self._counts.get(player, 0), self.rows)
        self._counts[player] = self._counts.get(player, 0) + graph.examples
        if start + graph.examples > self.rows:
            raise errors.miscount(self.rows, self._counts[player])
        outcome = self.outcomes.setdefault((player, turn), Outcome(bound))
        outcome.losses += (graph.losses / bound.scale).tolist()
        if self._picks is None:
            seeds = torch.full_like(graph.losses, 1 / self.rows)
            gradients = list(graph.backward(seeds, list(graph.parameters.values())))
            for i in reversed(graph.parameters):  # each is freed as it is copied
                if (gradient := gradients.pop()) is not None:
                    gradient = upcast(gradient.to_dense()) / bound.scale
                    outcome.gradient[i] = gradient.add_(outcome.gradient.get(i, 0))
            return
        batch_layout = player.clipper.survey(graph, player.parameters.roots)
        player.note_graph(graph, batch_layout, in_trial=True)
        outcome.shared.update(
            (graph.kinds[i], graph.shape(Edge(i, 0))) for i in batch_layout.suspects
        )
        if self._picks:
            player.clipper.find_hooks(graph, batch_layout)
            only = [start + i in self._picks for i in range(graph.examples)]
            clipped = player.clipper.clip(graph, batch_layout, bound, True, only)
            for i in graph.parameters.keys() - outcome.gradient.keys():
                outcome.gradient[i] = new_like(graph.parameters[i]).contiguous().zero_()
            clipped.add_to(outcome.gradient)
            outcome.dropped += clipped.dropped
            norms = (clipped.norms.T / bound.scale).tolist()
            outcome.norms += (dict(zip(graph.parameters, row, strict=True)) for row in norms)

    def check_counts(self) -> None:
        for count in self._counts.values():
            if count % self.rows:
                raise errors.miscount(self.rows, count)


Runs = Generator[Any, None, TrialRun]


class Trial:
    """Use it as a context, which puts back the model and the random generators."""

    def __init__(
        self, sample: Sample, indices: list[int], state: ModelState, players: Sequence[Player]
    ) -> None:
        self._sample, self._indices, self.state, self._players = sample, indices, state, players
        self.changed, self.touched = set[Slot](), set[Slot]()  # by writes that hold no data
        self.saw_padding = False  # whether an example took less room alone than in the batch
        self.level_matters = self.draws_gates = False  # as in `Draws`
        self._upcasts = all(player.may_upcast for player in players)
        self._tolerance = SINGLE

    def __enter__(self) -> "Trial":
        with ExitStack() as stack:
            tensors = (x for player in self._players for x in player.parameters.tensors)
            stack.enter_context(forked_generators(tensors))
            stack.enter_context(self.state.rewound())
            stack.enter_context(self.state.without_gradients())
            # A data set may augment at random, so examples are read once, with real draws.
            self._examples = self._sample.fetcher.listed_examples(self._indices)
            self._undo = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        # A loop that is left in the middle of a trial has found no fault.
        self._undo.__exit__(*((None,) * 3 if error[0] is GeneratorExit else error))

    def writes_of_one_batch(self) -> Generator[Any, None, Writes]:
        return (yield from self._run(self._examples, LEVELS[0], ())).writes

    def check(self, level: float) -> Generator[Any, None, None]:
        """Raises if the contract is broken."""
        picks = self._pick()
        whole = yield from self._run(self._examples, level, picks)
        if not all((player, 0) in whole.outcomes for player in self._players):
            raise errors.miscount(whole.rows, 0)
        if whole.rows == 1:
            return (yield from self._check_single(whole, level))
        references = yield from self._run_alone(whole, picks, None, level)
        # One example that is not finite may have spoiled others, which only they alone can show.
        if any(map(_may_have_spread, whole.outcomes.values())) or not self._agree(
            whole, references
        ):
            del references
            yield from self._check_all(whole, picks, level)
        if any(outcome.shared for outcome in whole.outcomes.values()):
            yield from self._check_shared(level)

    def _pick(self) -> list[int]:
        """The last example is the first to lose out in a queue, and the shortest is padded most."""
        count = len(self._examples)
        places = _random.sample(range(count - 1), count - 1)
        return [*sorted(places, key=lambda i: size_of(self._examples[i]))[:1], count - 1]

    def _run_alone(
        self, whole: TrialRun, places: Sequence[int], summed: Sequence[int] | None, level: float
    ) -> Generator[Any, None, dict[Key, Reference]]:
        """With no `summed`, all are taken off the sum of `whole`, which saves a copy."""
        # Much code fails on a batch of one, so an example is "alone" beside a copy of itself.
        copies = 2 if whole.rows > 2 else 1
        references = {
            key: Reference(x.gradient if summed is None else {})
            for key, x in whole.outcomes.items()
        }
        runs: list[TrialRun] = []
        for place in places:
            alone = yield from self._run([self._examples[place]] * copies, level, None)
            self._compare_writes(whole, runs := [*runs[:1], alone])
            self.saw_padding |= alone.width < whole.width
            for key, reference in references.items():
                reference.add(place, _same_call(alone, key), summed is None or place in summed)
        return references

    def _agree(
        self, run: TrialRun, references: dict[Key, Reference], order: list[int] | None = None
    ) -> bool:
        pairs = references.items()
        return all(each.agrees(_same_call(run, key), self._tolerance, order) for key, each in pairs)

    def _check_all(
        self, whole: TrialRun, picks: list[int], level: float
    ) -> Generator[Any, None, None]:
        """Tells a broken contract from an outlier, and from a batch that was only reordered."""
        order = list(range(whole.rows))
        # Mixup keeps the sum over all examples nearly as it is, but not that over half of them.
        half = sorted({*picks, *_random.sample(order, whole.rows // 2)})
        references = yield from self._run_alone(whole, order, half, level)
        for key, reference in references.items():
            if reference.lost_more(whole.outcomes[key], self._tolerance):
                raise errors.spread_nan()
        if not self._agree((yield from self._run(self._examples, level, half)), references, order):
            key, reference = next(iter(references.items()))
            order = reference.likeliest_order(whole.outcomes[key])
            again = yield from self._run(self._examples, level, [order[i] for i in half])
            if not self._agree(again, references, order):
                raise errors.dependence()

    def _check_single(self, first: TrialRun, level: float) -> Generator[Any, None, None]:
        """A single example has nothing to mix with, but it may still leave data behind."""
        fetcher = self._sample.fetcher
        population = range(len(fetcher.dataset))
        drawn = _random.sample(population, min(len(population), 4))
        others = fetcher.listed_examples([i for i in drawn if i not in self._indices] or drawn)
        for other in others:
            self._compare_writes(first, [(yield from self._run([other], level, ()))])
        if _have_same_losses(first, (yield from self._run(self._examples, level, ()))):
            return
        # The loss may only have drawn from a generator of the user's own.
        with rewinding_own_generators():
            first = yield from self._run(self._examples, level, ())
            yield from self._run(others[:1], level, ())
        with rewinding_own_generators():
            if not _have_same_losses(first, (yield from self._run(self._examples, level, ()))):
                raise errors.memory()

    def _check_shared(self, level: float) -> Generator[Any, None, None]:
        """Autograd shows tensors that reach several losses. Those made of examples' rows mix them.

        One more copy of an example makes these grow, and leaves a table of positions as it is.
        """
        examples = self._examples[: max(len(self._examples) - 1, 2)]
        before = yield from self._run(examples, level, ())
        after = yield from self._run([*examples, examples[0]], level, ())
        for key, outcome in before.outcomes.items():
            grown = _same_call(after, key).shared
            if any(grown[node] != count for node, count in outcome.shared.items()):
                raise errors.mixing()

    def _compare_writes(self, whole: TrialRun, others: list[TrialRun]) -> None:
        """`others` are batches of one size.

        Outside the private model a write may depend on that size, as a generator's batch norm does.
        """
        for slot in set(whole.writes).union(*(run.writes for run in others)):
            first, *rest = (run.writes.get(slot, []) for run in (whole, *others))
            reference = (
                first if slot.module in self.state.own or not (first and rest[0]) else rest[0]
            )
            if not all(are_equal(reference, each) for each in rest):
                raise errors.written(self.state.describe(slot))

    def _run(self, examples: list[Any], level: float, picks: Sequence[int] | None) -> Runs:
        with self._running(examples, level, picks) as (run, batch):
            yield batch
        run.check_counts()
        return run

    @contextmanager
    def _running(
        self, examples: list[Any], level: float, picks: Sequence[int] | None
    ) -> Iterator[tuple[TrialRun, Any]]:
        run, draws = TrialRun(len(examples), picks), Draws(level, len(examples), size_of(examples))
        dry_run = DryRun(self.state, draws, self._upcasts)
        copies = list(map(copy_example, examples))  # a collate function may change them in place
        self._sample.run = run
        try:
            with dry_run.running():
                batch = self._sample.fetcher.collate(copies)
                run.width = size_of(batch) / len(examples)
                yield run, batch
        finally:
            self._sample.run = None
        run.writes, touched = self.state.take_writes()
        self.changed, self.touched = self.changed | run.writes.keys(), self.touched | touched
        self._tolerance = HALF if dry_run.saw_half_precision else self._tolerance
        self.level_matters |= draws.level_matters
        self.draws_gates |= draws.has_gates


def _have_same_losses(a: TrialRun, b: TrialRun) -> bool:
    pairs = ((outcome.losses, _same_call(b, key).losses) for key, outcome in a.outcomes.items())
    return all(np.allclose(x, y, 1e-5, 1e-7, equal_nan=True) for x, y in pairs)


def _same_call(run: TrialRun, key: Key) -> Outcome:
    if key not in run.outcomes:
        raise errors.miscount(run.rows, 0)
    return run.outcomes[key]


def _may_have_spread(outcome: Outcome) -> bool:
    return outcome.dropped > max(sum(not math.isfinite(x) for x in outcome.losses), 1)


class _CopyingOnlyViews(TorchFunctionMode):
    """`deepcopy` would copy the whole data set behind a tensor that is a view of it."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__:
            return args[0].detach().clone()
        return function(*args, **kwargs or {})


def copy_example(example: Any) -> Any:
    with suppress(TypeError), _CopyingOnlyViews():  # such as an open file, which is shared
        return copy.deepcopy(example)
    return example
